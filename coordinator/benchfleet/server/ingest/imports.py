"""Stores runs that were measured elsewhere. They are never scheduled."""

import itertools
import threading
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from benchfleet_protocol import serde
from benchfleet_protocol.errors import BadInput, LabError
from benchfleet_protocol.journal import encode, first_header, intact_records
from benchfleet_protocol.messages import Blob, Task
from benchfleet_protocol.requests import Import, Plan, Point
from benchfleet_protocol.util.files import new_id, read_range

from ...store import jobs, journals
from ...store.changes import AttemptChanged, AttemptStarted, JobSubmitted, OpenJob, Placed, RunChanged
from ...store.database import Store
from ...store.origin import JobOrigin, Origin, RunOrigin, if_small
from ..access import Caller
from ..scheduling.durable import DurableScheduler
from ..scheduling.scheduler import Action
from .ingester import ResultIngester
from .parsed import ParsedJournal

DEVICE = "imported"


class _Upload(NamedTuple):
    attempt: str
    path: Path
    case: str | None
    parsed: ParsedJournal


def import_runs(
    store: Store,
    durable: DurableScheduler,
    ingester: ResultIngester,
    caller: Caller,
    request: Import,
    lock: threading.Lock,
) -> None:
    """Makes a finished job of the uploaded journals. `lock` is held by whatever adds or deletes jobs."""
    if jobs.exists(store, request.job):
        return
    blobs = {request.attempt: request.journal, **request.more}
    uploads = [_parse(store, ingester, attempt, blob) for attempt, blob in blobs.items()]
    with lock:
        if not jobs.exists(store, request.job):  # unless a repeat of this request was quicker
            changes = _store(store, caller, request, uploads)
            durable.apply(lambda scheduler, now: changes).result()  # one transaction
        for upload in uploads:
            if not jobs.uses_blob(store, upload.path.name):
                upload.path.unlink(missing_ok=True)


def _parse(store: Store, ingester: ResultIngester, attempt: str, journal: Blob) -> _Upload:
    path = store.blobs / journal.sha256
    header = first_header(path) if path.exists() else {}
    if not header.get("imported") or jobs.has_attempt(store, attempt):
        raise BadInput("the journal of this import was not uploaded, or is not that of a new import", "invalid_file")
    parsed = ingester.workers.submit(journals.JournalFile(path), attempt).result()
    if parsed.error and parsed.error.fault == "lab":
        raise LabError(f"the import failed: {parsed.unread or parsed.error.message}")
    return _Upload(attempt, path, str(header["case"]) if header.get("case") else None, parsed)


def _store(store: Store, caller: Caller, request: Import, uploads: list[_Upload]) -> list[Action]:
    """Stores the journals, and returns the changes that make a job of them."""
    cases = {case: number for number, case in enumerate(dict.fromkeys(upload.case for upload in uploads))}
    points = [Point(Task(request.engine, {}, {}, 0, 0), [], "", case=case) for case in cases]
    plan = Plan(request.name, points, {"imported": request.origins}, request.tags)
    spec = if_small(plan.spec) or {"imported": []}
    job = JobOrigin(
        request.job, plan.name, caller.name, time.time(), runs=len(uploads), tags=if_small(plan.tags), spec=spec
    )
    runs: list[Placed] = []
    changes: list[Action] = []
    repeats: Counter[str | None] = Counter()
    for attempt, path, case, parsed in uploads:
        runs.append(run := Placed(new_id(), cases[case], frozenset([DEVICE]), repeats[case]))
        repeats[case] += 1
        journal = _with_origin(store, path, Origin(job, RunOrigin(run.id, run.point, run.repeat, case=case), DEVICE))
        changes += [
            AttemptStarted(attempt, run.id, DEVICE, {}),
            AttemptChanged(attempt, "counted", parsed.error, journal),
            RunChanged(run.id, job.id, "failed" if parsed.error else "succeeded", parsed.error, parsed.result),
        ]
    return [JobSubmitted(OpenJob(job.id, caller.name), plan, runs, job.created), *changes]


def _with_origin(store: Store, uploaded: Path, origin: Origin) -> Blob:
    """Stores a copy of an uploaded journal whose first record names its job and run."""
    first = next(intact_records(uploaded))
    rest = read_range(uploaded, len(first.raw), uploaded.stat().st_size)
    return journals.write(store.home, itertools.chain([encode({**first.header, "origin": serde.dump(origin)})], rest))
