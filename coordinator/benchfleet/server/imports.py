"""Stores a run that was measured elsewhere. It never meets the scheduler."""

import shutil
import time

from benchfleet_protocol import typed
from benchfleet_protocol.errors import BadInput, LabError
from benchfleet_protocol.files import new_id, replacing
from benchfleet_protocol.journal import DamagedRecord, Journal
from benchfleet_protocol.messages import Task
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
    uploaded = store.blobs / request.journal.sha256
    try:
        is_import = Journal.open(uploaded).entries[0].header.get("imported")
    except (OSError, DamagedRecord, IndexError):
        is_import = False
    if not is_import or jobs.has_attempt(store, request.attempt):
        raise BadInput("the journal of this import was not uploaded, or is not that of a new import")
    result = judge.interpret(uploaded, request.attempt)
    found = result.pop("error")
    error = found and typed.load(RunError, found)
    if error and error.fault == "lab":
        raise LabError(f"the import failed: {error.message}")

    with uploaded.open("rb") as source, replacing(store.journals / uploaded.name) as copy:
        shutil.copyfileobj(source, copy)
    plan = Plan(
        request.name, [Point(Task(request.engine, {}, {}, 0, 0), [], "")], {"imported": request.origins}, request.tags
    )
    run = Placed(new_id(), 0, frozenset([DEVICE]), 0)
    changes: list[Action] = [
        JobSubmitted(OpenJob(request.job, caller.name), plan, [run], time.time()),
        AttemptStarted(request.attempt, run.id, DEVICE, {}),
        AttemptChanged(request.attempt, "counted", error, request.journal),
        RunChanged(run.id, request.job, "failed" if error else "succeeded", error, result),
    ]
    core.event(lambda scheduler, now: changes).result()  # one transaction
    if not jobs.uses_blob(store, uploaded.name):
        uploaded.unlink()
