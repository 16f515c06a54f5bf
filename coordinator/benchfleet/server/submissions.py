"""Gives the scheduler work: new jobs, environment tasks, runs to measure again, and retries."""

import json
import time
from collections.abc import Collection
from dataclasses import replace

from benchfleet_protocol import messages, requests, serde
from benchfleet_protocol.errors import AccessRefused, BadInput, LabError
from benchfleet_protocol.messages import Assignment, Assignments, DeviceId
from benchfleet_protocol.requests import Plan
from benchfleet_protocol.util.files import new_id

from ..store import audit, files, jobs, queue
from ..store.changes import PILOT, Audited, JobSubmitted, OpenJob, OpenRun, Placed
from ..store.origin import JobOrigin, if_small
from .access import Caller
from .replies import PlacedRun, Submitted
from .scheduling import pilots
from .scheduling.environments import plan_task
from .scheduling.paired_runs import place_pairs
from .scheduling.placement import place
from .services import Services

MAX_PLAN = 512 << 20


def submit(services: Services, caller: Caller, request: requests.Submit) -> Submitted:
    """Places a plan on devices and queues its runs. A repeated request does nothing. The caller holds `jobs_lock`."""
    if jobs.exists(services.store, request.job):
        return Submitted([])
    _check_local(caller, request.local)
    plan = _read_plan(services, request)
    if any(point.task.environment_task for point in plan.points):
        raise AccessRefused("a job cannot change an environment; an admin does that with `benchfleet env`")
    placed, notes = (place_pairs if plan.gate else place)(plan, services.devices(request.local), new_id)
    if request.dry_run:
        return Submitted(
            notes, [PlacedRun(run.point, sorted(run.pool), run.repeat) for run in placed if run.repeat != PILOT]
        )
    for blob in {blob.sha256 for point in plan.points for blob in point.task.files.values()}:
        if not (services.store.blobs / blob).exists():
            raise LabError(f"the coordinator lacks blob {blob[:12]}; submit again", "not_found")
    job = OpenJob(request.job, caller.name, plan.priority, health_check=plan.health_check, attached=request.local)
    _enqueue(services, job, plan, placed)
    return Submitted(notes)


def change_environment(services: Services, caller: Caller, request: requests.ChangeEnvironment) -> None:
    """Queues an environment task on each chosen agent. The caller holds `jobs_lock`."""
    if jobs.exists(services.store, request.job):
        return
    _check_local(caller, request.local)
    plan, placed = plan_task(request, services.devices(request.local), new_id)
    task, agents = request.task, ", ".join(DeviceId.parse(min(run.pool)).agent for run in placed)
    detail = " ".join([*task.requirements, f"on {agents}, as job {request.job}"])
    entries = [] if task.action == "releases" else [Audited(caller.name, f"env {task.action}", task.name, detail)]
    _enqueue(services, OpenJob(request.job, caller.name, plan.priority, attached=request.local), plan, placed, *entries)


def _check_local(caller: Caller, local: bool) -> None:
    if local and not caller.owner:
        raise BadInput(
            "only the owner of the coordinator's home can run on its machine with `local=True`", "unsupported"
        )


def rerun(services: Services, caller: Caller, request: requests.Rerun) -> None:
    """Queues a new job that repeats runs of another on their devices. The caller holds `jobs_lock`."""
    if jobs.exists(services.store, request.job):
        return
    _check_repeatable(services, caller, request.source)
    places = jobs.points_and_devices(services.store, request.source, request.runs)
    head = jobs.head(services.store, request.source)
    if not 0 < len(places) * request.repeats <= requests.MAX_RUNS:
        raise BadInput(f"expected 1 to {requests.MAX_RUNS:,} runs of the job to measure again", "invalid_value")
    source, points = queue.job_and_points(services.store, request.source)
    tags = {**head["tags"], "repeats_job": source.id, **request.tags}
    plan = Plan(f"{head['name']}, again", points, head["spec"], tags)
    placed = [
        Placed(new_id(), point, frozenset([device]), repeat)
        for repeat in range(request.repeats)
        for point, device in places
    ]
    _enqueue(services, OpenJob(request.job, caller.name, source.priority, attached=source.attached), plan, placed)


def retry(services: Services, caller: Caller, request: requests.Retry) -> int:
    """Reads a job's unread journals again, and queues the runs that have still failed.

    Returns how many runs changed.
    """
    job = request.job

    def requeue() -> Collection[str]:
        if queued := queue.requeue(services.store, job, request.resume):
            audit.record(services.store, caller.name, "retry", job, f"runs queued again: {len(queued)}")
        return queued

    recovered = services.ingester.read_again(job)
    with services.jobs_lock:
        if recovered and not request.resume and "failed" not in jobs.counts(services.store, job):
            return recovered
        _check_repeatable(services, caller, job)
        failed, (info, runs) = services.durable.write(lambda: (requeue(), pilots.open_job(services.store, job)))
        services.durable.apply(
            lambda scheduler, now: scheduler.add(info, [run for run in runs if run.id in failed], now)
        ).result()
    return recovered + len(failed)


def _read_plan(services: Services, request: requests.Submit) -> Plan:
    path = services.store.blobs / request.plan.sha256
    if not path.exists() or path.stat().st_size > MAX_PLAN:
        raise BadInput("the job's plan was not uploaded, or is past the limit of 512 MiB", "too_large")
    if files.discard_if_damaged(path):
        raise LabError("the coordinator's copy of the job's plan was damaged; submit again", "damaged")
    try:
        plan = serde.load(Plan, json.loads(path.read_bytes()))
        # Whatever the store or the bus would choke on later is refused now.
        json.dumps(serde.dump(plan), ensure_ascii=False).encode()
        origin = {
            "job": {"name": plan.name, "tags": if_small(plan.tags), "spec": if_small(plan.spec), "gate": plan.gate}
        }
        for point in plan.points:
            assignment = Assignment(64 * "0", "cpu", point.task, {**origin, "run": [point.case, point.params]})
            messages.decode(messages.encode(Assignments(64 * "0", 2**62, [assignment], [64 * "0"] * 64, 0.0)))
    except (ValueError, OverflowError, RecursionError) as error:
        raise BadInput(f"the job's plan is malformed: {error}", "invalid_value") from None
    return plan


def _enqueue(services: Services, job: OpenJob, plan: Plan, placed: list[Placed], *entries: Audited) -> None:
    queued = pilots.shortened(OpenRun.new(run, plan.points[run.point]) for run in placed)
    origin = JobOrigin(
        id=job.id,
        name=plan.name,
        owner=job.owner,
        created=time.time(),
        runs=sum(run.repeat != PILOT for run in placed),
        tags=if_small(plan.tags),
        spec=if_small(plan.spec),
        gate=plan.gate,
        attached=job.attached,
    )
    job = replace(job, origin=origin)
    submitted = JobSubmitted(job, plan, placed, origin.created)
    services.durable.apply(lambda scheduler, now: [submitted, *entries, *scheduler.add(job, queued, now)]).result()


def _check_repeatable(services: Services, caller: Caller, job: str) -> None:
    jobs.require(services.store, job)
    if jobs.is_imported(services.store, job):
        raise BadInput("this job was imported, so there is nothing to run again", "unsupported")
    if jobs.changes_environment(services.store, job) and caller.role != "admin":
        raise AccessRefused(f"this job changes an environment, which needs the role admin, and {caller.name} lacks it")
    services.require_scheduler_for(job)
    if jobs.is_attached(services.store, job) and not services.devices(local=True):
        raise BadInput("this job ran on the coordinator's own machine; retry it there with `local=True`", "no_device")
