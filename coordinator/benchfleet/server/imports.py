"""Stores a run that was measured elsewhere. It never meets the scheduler."""

import itertools
import threading
import time
from pathlib import Path

from benchfleet_protocol import typed
from benchfleet_protocol.errors import BadInput, LabError
from benchfleet_protocol.files import new_id, read_range
from benchfleet_protocol.journal import encode, first_header, intact_records
from benchfleet_protocol.messages import Blob, Task
from benchfleet_protocol.requests import Import, Plan, Point

from ..store import jobs, journals
from ..store.changes import AttemptChanged, AttemptStarted, JobSubmitted, OpenJob, Placed, RunChanged
from ..store.database import Store
from ..store.origin import JobOrigin, Origin, RunOrigin
from .access import Caller
from .core import Core
from .judge import Judge, split
from .scheduler import Action

DEVICE = "imported"


def import_run(store: Store, core: Core, judge: Judge, caller: Caller, request: Import, lock: threading.Lock) -> None:
    """`lock` is held by whatever adds or deletes jobs."""
    if jobs.exists(store, request.job):
        return
    uploaded = store.blobs / request.journal.sha256
    if not (uploaded.exists() and first_header(uploaded).get("imported")) or jobs.has_attempt(store, request.attempt):
        raise BadInput("the journal of this import was not uploaded, or is not that of a new import")
    error, result = split(answer := judge.workers.read(uploaded, request.attempt).result())
    if error and error.fault == "lab":
        raise LabError(f"the import failed: {answer.get('unread', error.message)}")

    point, spec = Point(Task(request.engine, {}, {}, 0, 0), [], ""), {"imported": request.origins}
    plan, run = Plan(request.name, [point], spec, request.tags), Placed(new_id(), 0, frozenset([DEVICE]), 0)
    job = JobOrigin(request.job, plan.name, caller.name, time.time(), 1, plan.tags, spec)
    with lock:
        if jobs.exists(store, request.job):  # a repeat of this request was quicker
            return
        journal = _keep(store, uploaded, Origin(job, RunOrigin(run.id, 0), DEVICE))
        changes: list[Action] = [
            JobSubmitted(OpenJob(request.job, caller.name), plan, [run], job.created),
            AttemptStarted(request.attempt, run.id, DEVICE, {}),
            AttemptChanged(request.attempt, "counted", error, journal),
            RunChanged(run.id, request.job, "failed" if error else "succeeded", error, result),
        ]
        core.event(lambda scheduler, now: changes).result()  # one transaction
        if not jobs.uses_blob(store, uploaded.name):
            uploaded.unlink()


def _keep(store: Store, uploaded: Path, origin: Origin) -> Blob:
    """Stores the journal with the name of its job in its first record."""
    first = next(intact_records(uploaded))
    rest = read_range(uploaded, len(first.raw), uploaded.stat().st_size)
    return journals.write(store, itertools.chain([encode({**first.header, "origin": typed.dump(origin)})], rest))
