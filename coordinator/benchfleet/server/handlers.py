"""Answers clients' requests. Each method runs in a thread of its own, and may wait for the disk."""

import json
import threading
import time
from dataclasses import replace
from typing import Any

from benchfleet_protocol import messages, requests, serde
from benchfleet_protocol.errors import BadInput, LabError
from benchfleet_protocol.keys import Credential
from benchfleet_protocol.messages import Assignment, Assignments, AttemptStatus, Blob, Message
from benchfleet_protocol.requests import Plan
from benchfleet_protocol.util.files import new_id

from ..analysis.selector import select
from ..results import OPEN_STATES, Activity, Device, Job, Overview, Progress, job_state
from ..results.explanation import Explanation
from ..store import explanations, garbage, jobs, journals, keys, queue
from ..store.changes import JobSubmitted, OpenJob, OpenRun, Placed
from ..store.database import Store
from ..store.origin import JobOrigin, if_small
from . import queries
from .access import Caller
from .ingest.imports import import_runs
from .ingest.ingester import ResultIngester
from .ingest.transfers import Transfers
from .maintenance import Maintenance
from .replies import PlacedRun, PublicAddress, Submitted
from .scheduling.durable import DurableScheduler
from .scheduling.paired_runs import place_pairs
from .scheduling.placement import place
from .scheduling.scheduler import Scheduler
from .scheduling.state import Lease

WATCH_S, BUSY_RUNS = 0.5, 200
MAX_PLAN, MAX_EXPLANATION = 512 << 20, 64 << 20
YEAR_S = 365 * 86400


class RequestHandler:
    def __init__(self, store: Store, core: DurableScheduler, transfers: Transfers, ingester: ResultIngester) -> None:
        self._store, self._core, self._transfers, self._ingester = store, core, transfers, ingester
        self._jobs = threading.Lock()  # for whatever adds to, revives or deletes jobs and their files
        self.maintenance = Maintenance(store, core, transfers, ingester, self._jobs)
        self.public: Credential | None = None  # how others reach this coordinator

    def handle(self, caller: Caller, request: Message) -> Any:
        store, write = self._store, self._core.write
        if isinstance(request, queries.QUERIES):
            return queries.handle(store, request)
        match request:
            case requests.Watch(job):
                return self._watch(job)
            case requests.GetOverview():
                return self._overview() if self.public else None
            case requests.ListDevices(selector, local):
                devices = self._devices(local)
                return devices if selector == "all" else select(selector, devices)
            case requests.ChangeHold():
                return self._change_hold(caller, request)
            case requests.Invite():
                return self._invite(caller, request)
            case requests.Revoke(name):
                write(lambda: keys.revoke(store, name, time.time()))
                return self._core.apply(lambda scheduler, now: scheduler.remove(name, now)).result()
            case requests.CheckStore() | requests.Backup() | requests.CollectGarbage() | requests.Rebuild():
                return self.maintenance.answer(caller, request)
        if store.read_only:
            raise LabError(f"{store.home} is read-only")
        if self._core.stalled and not isinstance(request, requests.Cancel):
            raise LabError(self._core.stalled)
        # These two interpret journals, which may take minutes, before they take the lock.
        if isinstance(request, requests.Import):
            return import_runs(store, self._core, self._ingester, caller, request, self._jobs)
        if isinstance(request, requests.Retry):
            return self._retry(request.job)
        with self._jobs:
            return self._answer_alone(caller, request)

    def _answer_alone(self, caller: Caller, request: Message) -> Any:
        store, write = self._store, self._core.write
        match request:
            case requests.ClaimBlobs(job, blobs):
                return write(lambda: garbage.claim(store, job, blobs, time.time()))
            case requests.Submit():
                return self._submit(caller, request)
            case requests.Rerun():
                return self._again(caller, request)
            case requests.SaveExplanation(id, job, blob):
                document = self._read_explanation(blob)
                return write(lambda: explanations.save(store, id, job, document))
            case requests.Cancel(job):
                jobs.counts(store, job)
                return self._core.apply(lambda scheduler, now: scheduler.cancel(job, now)).result()
            case requests.Pin(job, alias, remove):
                return write(lambda: jobs.pin(store, job, alias, remove))
        raise BadInput(f"{type(request).__name__} is not a request")

    def _devices(self, local: bool = False) -> list[Device]:
        return self._core.query(lambda scheduler, now: scheduler.fleet.devices(now, local or not self.public))

    def _refuse_fleet_job(self, job: str) -> None:
        if not self.public and not jobs.is_attached(self._store, job):
            raise LabError("this job is a fleet's, and its coordinator is not running; start `benchfleet serve`")

    def _watch(self, job: str) -> Progress:
        wait = self._core.watch(job)
        if job_state(jobs.counts(self._store, job)) in OPEN_STATES:
            self._refuse_fleet_job(job)
            asked = time.monotonic()
            wait(WATCH_S)
            if self._core.query(lambda scheduler, now: scheduler.open_runs(job)) > BUSY_RUNS:
                time.sleep(max(asked + WATCH_S - time.monotonic(), 0))  # or each run's end would cost a count of all
        leases, waiting = self._core.query(lambda scheduler, now: (scheduler.active(job), scheduler.waiting(job, now)))
        waiting = [*self._held_up(leases), *waiting]
        counts = jobs.counts(self._store, job)
        return Progress(job_state(counts), counts, [self._activity(*each) for each in leases[:32]], waiting[:32])

    def _held_up(self, leases: list[tuple[Lease, AttemptStatus | None]]) -> list[str]:
        """Says how the coordinator's own disk keeps these attempts from ending."""
        refused = ((lease.device, self._transfers.refusal(lease.attempt)) for lease, _ in leases)
        return [
            *filter(None, [self._core.stalled]),
            *(f"{device} has its result, but {why}" for device, why in refused if why),
        ]

    def _activity(self, lease: Lease, held: AttemptStatus | None) -> Activity:
        point = jobs.point_of(self._store, lease.run.id)
        phase, progress = (held.phase, held.progress) if held else ("start", {})
        return Activity(
            lease.run.id, lease.device, point["case"], point["params"], phase, progress, lease.run.job.about.id
        )

    def _overview(self) -> Overview:
        def look(scheduler: Scheduler, now: float) -> Any:
            return (
                scheduler.active(),
                {job: scheduler.waiting(job, now)[:3] for job in scheduler.open_jobs()[:50]},
                scheduler.queued(),
            )

        leases, waiting, queued = self._core.query(look)
        for job in waiting:
            waiting[job][:0] = self._held_up([each for each in leases if each[0].run.job.about.id == job])[:3]
        if not self._core.stalled:
            self._core.apply(lambda scheduler, now: []).result()  # until the store has all that the scheduler has
        heads = [serde.load(Job, jobs.head(self._store, job)) for job in waiting if jobs.exists(self._store, job)]
        active = [self._activity(*each) for each in leases]
        return Overview(
            self._devices(), active, heads, waiting, queued, dict(self._core.faults), self._transfers.moved()
        )

    def _read_plan(self, request: requests.Submit) -> Plan:
        path = self._store.blobs / request.plan.sha256
        if not path.exists() or path.stat().st_size > MAX_PLAN:
            raise BadInput("the job's plan was not uploaded, or is past the limit of 512 MiB")
        if journals.discard_if_damaged(path):
            raise LabError("the coordinator's copy of the job's plan was damaged; submit again")
        try:
            plan = serde.load(Plan, json.loads(path.read_bytes()))
            # Whatever the store or the bus would choke on later is refused now.
            json.dumps(serde.dump(plan), ensure_ascii=False).encode()
            origin = {"job": {"name": plan.name, "tags": plan.tags, "spec": if_small(plan.spec), "gate": plan.gate}}
            for point in plan.points:
                order = Assignment(64 * "0", "cpu", point.task, {**origin, "run": [point.case, point.params]})
                messages.decode(messages.encode(Assignments(64 * "0", 2**62, [order], [64 * "0"] * 64, 0.0)))
        except (ValueError, OverflowError, RecursionError) as error:
            raise BadInput(f"the job's plan is malformed: {error}") from None
        return plan

    def _read_explanation(self, blob: Blob) -> Explanation:
        path = self._store.blobs / blob.sha256
        if not path.exists() or path.stat().st_size > MAX_EXPLANATION:
            raise BadInput("the explanation was not uploaded, or is past the limit of 64 MiB")
        try:
            return serde.load(Explanation, json.loads(path.read_bytes()))
        except (ValueError, RecursionError) as error:
            raise BadInput(f"the explanation is malformed: {error}") from None

    def _submit(self, caller: Caller, request: requests.Submit) -> Submitted:
        if jobs.exists(self._store, request.job):
            return Submitted([])
        if request.local and not caller.owner:
            raise BadInput("only the owner of the coordinator's home can run on its machine with --local")
        plan = self._read_plan(request)
        placed, notes = (place_pairs if plan.gate else place)(plan, self._devices(request.local), new_id)
        if request.dry_run:
            return Submitted(notes, [PlacedRun(run.point, sorted(run.pool), run.repeat) for run in placed])
        for blob in {blob.sha256 for point in plan.points for blob in point.task.files.values()}:
            if not (self._store.blobs / blob).exists():
                raise LabError(f"the coordinator lacks blob {blob[:12]}; submit again")
        self._enqueue(OpenJob(request.job, caller.name, plan.priority, plan.health_check, request.local), plan, placed)
        return Submitted(notes)

    def _enqueue(self, job: OpenJob, plan: Plan, placed: list[Placed]) -> None:
        queued = [OpenRun.new(run, plan.points[run.point]) for run in placed]
        created, about = time.time(), (plan.tags, if_small(plan.spec), plan.gate, job.attached)
        job = replace(job, origin=JobOrigin(job.id, plan.name, job.owner, created, len(placed), *about))
        submitted = JobSubmitted(job, plan, placed, created)
        self._core.apply(lambda scheduler, now: [submitted, *scheduler.add(job, queued, now)]).result()

    def _again(self, caller: Caller, request: requests.Rerun) -> None:
        if jobs.exists(self._store, request.job):
            return
        self._check_repeatable(request.source)
        places, head = jobs.places(self._store, request.source, request.runs), jobs.head(self._store, request.source)
        if not 0 < len(places) * request.repeats <= requests.MAX_RUNS:
            raise BadInput(f"expected 1 to {requests.MAX_RUNS:,} runs of the job to measure again")
        source, points = queue.job_and_points(self._store, request.source)
        plan = Plan(f"{head['name']}, again", points, head["spec"], {**head["tags"], "repeats_job": source.id})
        placed = [
            Placed(new_id(), point, frozenset([device]), repeat)
            for repeat in range(request.repeats)
            for point, device in places
        ]
        self._enqueue(OpenJob(request.job, caller.name, source.priority, attached=source.attached), plan, placed)

    def _check_repeatable(self, job: str) -> None:
        jobs.counts(self._store, job)
        if jobs.is_imported(self._store, job):
            raise BadInput("this job was imported, so there is nothing to run again")
        self._refuse_fleet_job(job)
        if jobs.is_attached(self._store, job) and not self._devices(local=True):
            raise BadInput("this job ran on the coordinator's own machine; retry it there with --local")

    def _retry(self, job: str) -> int:
        read = self._ingester.read_again(job)
        with self._jobs:
            if read and "failed" not in jobs.counts(self._store, job):
                return read
            self._check_repeatable(job)
            failed, (about, runs) = self._core.write(
                lambda: (queue.requeue_failed(self._store, job), queue.open_job(self._store, job))
            )
            self._core.apply(
                lambda scheduler, now: scheduler.add(about, [run for run in runs if run.id in failed], now)
            ).result()
        return read + len(failed)

    def _change_hold(self, caller: Caller, request: requests.ChangeHold) -> list[Device]:
        if request.action == "reserve" and not 0 < request.seconds <= YEAR_S:
            raise BadInput("a reservation lasts for more than no time and at most a year")
        names, admin = [device.name for device in select(request.selector, self._devices())], caller.role == "admin"
        self._core.apply(lambda scheduler, now: scheduler.hold(names, request, caller.name, admin, now)).result()
        return [device for device in self._devices() if device.name in names]

    def _invite(self, caller: Caller, request: requests.Invite) -> PublicAddress:
        if not self.public:
            raise LabError("no coordinator is serving this home; start `benchfleet serve`, then invite")
        if request.seconds > YEAR_S:
            raise BadInput("an invitation lasts for at most a year")
        self._core.write(lambda: keys.invite(self._store, request, caller.name, time.time()))
        return PublicAddress(self.public.address, self.public.server_key)
