"""`store rebuild`: interprets the journals that the index does not know, and adds their runs."""

from pathlib import Path
from typing import Any

from benchfleet_protocol.errors import LabError
from benchfleet_protocol.journal import first_header
from benchfleet_protocol.messages import Blob

from ..store import jobs, journals, maintenance, queue, rebuild
from ..store.database import Store
from .ingest.ingester import split
from .ingest.pool import WorkerPool
from .scheduling.durable import DurableScheduler


def rebuild_index(store: Store, core: DurableScheduler, workers: WorkerPool, owner: str) -> dict[str, Any]:
    if store.row("PRAGMA quick_check")[0] != "ok":
        raise LabError("the index is damaged; stop the coordinator, and run `benchfleet store rebuild` on its machine")
    found, problems = [], []
    for path, attempt in maintenance.unreferenced_journals(store).items():
        committed = attempt and attempt["journal"]
        if journals.exists(store, committed) if committed else attempt and queue.is_open(store, attempt["run"]):
            continue  # a second copy, or one that is being delivered
        try:
            found.append(_read(path, workers))
        except ValueError as error:
            problems.append(f"journals/{path.name} {error}, and is left as it is")
    regained = core.write(lambda: rebuild.add(store, found, owner)) if found else {}
    named = [{"id": job, "name": jobs.head(store, job)["name"], "runs": runs} for job, runs in regained.items()]
    return {"ok": not problems, "journals": len(found), "jobs": named, "problems": problems}


def _read(path: Path, workers: WorkerPool) -> rebuild.Found:
    if problem := journals.damage(path, path.name):
        raise ValueError(problem)
    header, stat = first_header(path), path.stat()
    if header.get("kind") != "attempt":
        raise ValueError("does not say whose it is")
    answer = workers.read(path, header["attempt"]).result()
    return rebuild.Found(Blob(path.name, stat.st_size), header, *split(answer), "unread" in answer, stat.st_mtime)
