"""Tells clients how a job, or the whole fleet, is getting on."""

import time
from itertools import islice

from benchfleet_protocol import serde
from benchfleet_protocol.messages import AttemptStatus

from ..results import OPEN_STATES, Activity, Job, Overview, Progress, job_state
from ..store import jobs
from ..store.changes import PILOT
from ..store.database import Store
from .scheduling.scheduler import Scheduler
from .scheduling.state import Lease
from .services import Services

WATCH_S = 0.5
BUSY_RUNS = 200  # a job with more open runs is reported only every WATCH_S

_Active = list[tuple[Lease, AttemptStatus | None]]


def watch(services: Services, job: str) -> Progress:
    """Returns a job's progress once one of its runs has changed, or after `WATCH_S`."""
    store, durable = services.store, services.durable
    wait = durable.watch(job)
    if job_state(jobs.counts(store, job)) in OPEN_STATES:
        services.require_scheduler_for(job)
        started = time.monotonic()
        wait(WATCH_S)
        if durable.query(lambda scheduler, now: scheduler.open_runs(job)) > BUSY_RUNS:
            time.sleep(max(started + WATCH_S - time.monotonic(), 0))  # or each run's end would cost a count of all
    active, waiting = durable.query(
        lambda scheduler, now: (scheduler.active(job), list(islice(scheduler.waiting(job, now), 32)))
    )
    waiting = [*_disk_problems(services, [lease for lease, _ in active]), *waiting]
    counts = jobs.counts(store, job)
    state = job_state(counts)
    return Progress(
        "running" if active and state == "queued" else state, counts, _activities(store, active[:32]), waiting[:32]
    )


def with_reasons(services: Services, job: jobs.Json) -> jobs.Json:
    """Gives each queued run of a stored job the scheduler's reason why it waits."""
    if job["counts"].get("queued") and (services.public or jobs.is_attached(services.store, job["id"])):
        queues = services.durable.query(lambda scheduler, now: scheduler.queued_runs(job["id"], now))
        reasons = {id: reason for ids, wait in queues for id, reason in zip(ids, wait.reasons(), strict=False)}
        for run in job["runs"]:
            if run["state"] == "queued":  # the scheduler may be a step ahead of the store
                run["waiting"] = reasons.get(run["id"]) or services.durable.stalled or "it is about to start"
    return job


def overview(services: Services) -> Overview:
    """Returns the state of the fleet, with the first 50 of its open jobs."""
    store, durable = services.store, services.durable

    def look(scheduler: Scheduler, now: float) -> tuple[_Active, dict[str, list[str]], int]:
        waiting = {job: list(islice(scheduler.waiting(job, now), 3)) for job in scheduler.open_jobs()[:50]}
        return scheduler.active(), waiting, scheduler.queued()

    active, waiting, queued = durable.query(look)
    for job in waiting:
        waiting[job][:0] = _disk_problems(services, [lease for lease, _ in active if lease.run.job.info.id == job])[:3]
    if not durable.stalled:
        durable.apply(lambda scheduler, now: []).result()  # until the store has all that the scheduler has
    return Overview(
        queue=[serde.load(Job, jobs.head(store, job)) for job in waiting if jobs.exists(store, job)],
        active=_activities(store, active),
        devices=services.devices(),
        waiting=waiting,
        queued_runs=queued,
        open_jobs=durable.query(lambda scheduler, now: len(scheduler.open_jobs())),
        faults=dict(durable.faults),
        moved_bytes=services.transfers.moved(),
    )


def _disk_problems(services: Services, leases: list[Lease]) -> list[str]:
    """Says how the coordinator's own disk keeps these attempts from ending."""
    refusals = ((lease.device, services.transfers.refusal(lease.attempt)) for lease in leases)
    return [
        *filter(None, [services.durable.stalled]),
        *(f"{device} has its result, but {why}" for device, why in refusals if why),
    ]


def _activities(store: Store, active: _Active) -> list[Activity]:
    activities = []
    for lease, held in active:
        run = lease.run
        point = jobs.point_of(store, run.id)
        phase, progress = (held.phase, held.progress) if held else ("start", {})
        if phase == "timing" and run.origin and run.origin.repeat == PILOT:
            phase = "pilot"
        activities.append(
            Activity(run.id, lease.device, point["case"], point["params"], phase, progress, run.job.info.id)
        )
    return activities
