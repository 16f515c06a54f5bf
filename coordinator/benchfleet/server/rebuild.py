"""`store rebuild`: parses the journals that the index does not know, and adds their runs."""

from pathlib import Path

from benchfleet_protocol.errors import LabError
from benchfleet_protocol.journal import first_header
from benchfleet_protocol.messages import Blob

from ..results.store import RecoveredJob, StoreRebuild
from ..store import files, jobs, journals, maintenance, queue, rebuild
from ..store.database import Store
from .ingest.pool import WorkerPool
from .scheduling.durable import DurableScheduler


def rebuild_index(store: Store, durable: DurableScheduler, workers: WorkerPool, owner: str) -> StoreRebuild:
    if store.row("PRAGMA quick_check")[0] != "ok":
        raise LabError(
            "the index is damaged; stop the coordinator, and run `benchfleet store rebuild` on its machine", "damaged"
        )
    unknown, problems = [], []
    for path, attempt in maintenance.unreferenced_journals(store).items():
        if attempt and attempt["journal"]:
            if journals.get(store, attempt["journal"]).exists():
                continue  # it is a second copy
        elif attempt and queue.is_open(store, attempt["run"]):
            continue  # it is being delivered
        try:
            unknown.append(_read(path, workers))
        except ValueError as error:
            problems.append(f"journals/{path.name} {error}, and is left as it is")
    regained = durable.write(lambda: rebuild.add(store, unknown, owner)) if unknown else {}
    recovered = [RecoveredJob(job, jobs.head(store, job)["name"], runs) for job, runs in regained.items()]
    return StoreRebuild(journals=len(unknown), jobs=recovered, problems=problems)


def _read(path: Path, workers: WorkerPool) -> rebuild.UnknownJournal:
    """Parses a journal file. Raises ValueError with what is wrong with it."""
    if problem := files.damage(path):
        raise ValueError(problem)
    header = first_header(path)
    stat = path.stat()
    if header.get("kind") != "attempt":
        raise ValueError("does not say whose it is")
    parsed = workers.submit(journals.JournalFile(path), header["attempt"]).result()
    return rebuild.UnknownJournal(
        blob=Blob(path.name, stat.st_size),
        header=header,
        error=parsed.error,
        result=parsed.result,
        unread=bool(parsed.unread),
        modified=stat.st_mtime,
        ended=parsed.ended,
    )
