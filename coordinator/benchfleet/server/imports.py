"""Stores runs that were measured elsewhere. They never meet the scheduler."""

import shutil
import time
from typing import Any

from benchfleet_protocol import typed
from benchfleet_protocol.errors import BadInput, LabError
from benchfleet_protocol.files import new_id, replacing
from benchfleet_protocol.journal import DamagedRecord, Journal
from benchfleet_protocol.messages import Blob, Task
from benchfleet_protocol.requests import Import, Plan, Point

from ..results import RunError
from ..store import jobs
from ..store.changes import AttemptChanged, AttemptStarted, JobSubmitted, OpenJob, Placed, RunChanged
from ..store.database import Store
from .access import Caller
from .core import Core
from .judge import Judge
from .scheduler import Action

DEVICE = "imported"


def import_run(store: Store, core: Core, judge: Judge, caller: Caller, request: Import) -> None:
    if jobs.exists(store, request.job):
        return
    journals = {request.attempt: request.journal, **request.more}
    job, points, runs, changes = request.job, list[Point](), list[Placed](), list[Action]()
    for attempt, journal in journals.items():
        case, error, result = _keep(store, judge, attempt, journal)
        point = Point(Task(request.engine, {}, {}, 0, 0), [], "", case=case)
        points += [point] * (point not in points)
        at = points.index(point)
        runs.append(run := Placed(new_id(), at, frozenset([DEVICE]), sum(each.point == at for each in runs)))
        changes += [
            AttemptStarted(attempt, run.id, DEVICE, {}),
            AttemptChanged(attempt, "counted", error, journal),
            RunChanged(run.id, job, "failed" if error else "succeeded", error, result),
        ]
    plan = Plan(request.name, points, {"imported": request.origins}, request.tags)
    changes.insert(0, JobSubmitted(OpenJob(job, caller.name), plan, runs, time.time()))
    core.event(lambda scheduler, now: changes).result()  # one transaction
    for journal in journals.values():
        if not jobs.uses_blob(store, journal.sha256):
            (store.blobs / journal.sha256).unlink(missing_ok=True)


def _keep(
    store: Store, judge: Judge, attempt: str, journal: Blob
) -> tuple[str | None, RunError | None, dict[str, Any]]:
    """Interprets an uploaded journal and copies it into the store. Returns its case, error and result."""
    uploaded = store.blobs / journal.sha256
    try:
        header = Journal.open(uploaded).entries[0].header
    except (OSError, DamagedRecord, IndexError):
        header = {}
    if not header.get("imported") or jobs.has_attempt(store, attempt):
        raise BadInput("the journal of this import was not uploaded, or is not that of a new import")
    result = judge.interpret(uploaded, attempt)
    found = result.pop("error")
    error = found and typed.load(RunError, found)
    if error and error.fault == "lab":
        raise LabError(f"the import failed: {error.message}")

    with uploaded.open("rb") as source, replacing(store.journals / uploaded.name) as copy:
        shutil.copyfileobj(source, copy)
    return str(header["case"]) if header.get("case") else None, error, result
