"""`store gc`: deletes a job at a time, so that each step makes room for the next and no request waits long."""

import contextlib
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchfleet_protocol.errors import LabError
from benchfleet_protocol.requests import CollectGarbage
from benchfleet_protocol.util import scratch

from ..store import disk, garbage
from ..store.database import Store, explain
from .scheduling.durable import STALL_S, DurableScheduler, Stalled


class Collector:
    """One run of `store gc`. `jobs` is the lock of whatever adds to or revives jobs."""

    def __init__(self, store: Store, core: DurableScheduler, jobs: threading.Lock) -> None:
        self._store, self._core, self._jobs = store, core, jobs
        self._now, self._freed = time.time(), 0
        self._files: list[Path] = []

    def collect(self, request: CollectGarbage) -> dict[str, Any]:
        store, now = self._store, self._now
        jobs_before = 0.0 if request.jobs_older_s is None else now - request.jobs_older_s
        self._dumps_before = now - request.dumps_older_s
        found = garbage.find(store, self._dumps_before, jobs_before, now)
        self._keep_blobs = bool(found.unknown)
        if not request.delete:
            size = sum(map(garbage.size_of, found.files)) + sum(job["bytes"] for job in found.jobs)
            return self._report(found, False, found.jobs, found.files, size, [])
        disk.release_reserve(store.home)
        try:
            return self._delete(found)
        except Stalled as error:
            raise LabError(f"{str(error).partition(';')[0]}, even with its reserve; free a few MiB by hand") from None
        finally:
            store.fill_reserve(greedy=True)

    def _delete(self, found: garbage.Garbage) -> dict[str, Any]:
        store = self._store
        scratch.sweep(store.home)
        if self._core.stalled:  # no job can be added meanwhile, and the lock may be held by a request that waits
            self._unlink(garbage.loose_files(store, self._now, self._dumps_before, set())[0])
        self._core.write(lambda: garbage.checkpoint(store), transaction=False)
        index_before = garbage.index_size(store)
        with self._locked():
            self._unlink(garbage.loose_files(store, self._now, self._dumps_before, set())[0])
            self._empty_trash()
        # The smallest first, and then a second round: one that found no room may have it by then.
        left, problems = sorted(found.jobs, key=lambda job: job["bytes"]), {}
        for _ in range(2):
            problems = {job["id"]: problem for job in left if (problem := self._take(job))}
            left = [job for job in left if job["id"] in problems]
        with contextlib.suppress(sqlite3.OperationalError):
            while self._core.write(lambda: garbage.shrink_index(store), transaction=False):
                pass
        freed = max(self._freed + index_before - garbage.index_size(store), 0)
        taken = [job for job in found.jobs if job["id"] not in problems]
        said = [f"job {job[:8]} was left: {problem}" for job, problem in problems.items()]
        return self._report(found, True, taken, self._files, freed, said)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Takes the lock on jobs, unless its holder is waiting for room on the disk."""
        while not self._jobs.acquire(timeout=STALL_S):
            if stalled := self._core.stalled:
                raise Stalled(stalled)
        try:
            yield
        finally:
            self._jobs.release()

    def _take(self, job: dict[str, Any]) -> str | None:
        """Deletes a job or its dumps. Returns why it could not."""
        store = self._store
        try:
            if job["what"] == "job":
                return self._change(
                    job["id"], lambda: garbage.forget_job(store, job["id"], self._now, self._keep_blobs)
                )
            problems = [self._trim(job["id"], *each) for each in garbage.with_dumps(store, job["id"])]
            return next(filter(None, problems), None)
        except (OSError, sqlite3.OperationalError) as error:
            return explain(error).partition(";")[0]

    def _trim(self, job: str, attempt: str, journal: str) -> str | None:
        store = self._store
        try:
            new = garbage.write_without_dumps(store, journal)
        except ValueError as error:
            return f"its journal {journal[:12]} is damaged ({error}); --older-than deletes whole jobs"
        self._freed -= new.size
        return self._change(job, lambda: garbage.replace_journal(store, attempt, journal, new))

    def _change(self, job: str, change: Callable[[], None]) -> str | None:
        with self._locked():
            if garbage.is_spared(self._store, job):
                return "it was pinned or retried meanwhile"
            self._core.write(change)
            self._empty_trash()
        self._core.write(lambda: garbage.checkpoint(self._store), transaction=False)
        return None

    def _empty_trash(self) -> None:
        files = garbage.trashed(self._store, self._now)
        self._unlink([path for path in files if path.parent != self._store.journals])
        self._unlink([path for path in files if path.parent == self._store.journals], listed=False)
        self._core.write(lambda: garbage.empty_trash(self._store, self._now))

    def _unlink(self, files: list[Path], listed: bool = True) -> None:
        for path in files:
            with contextlib.suppress(FileNotFoundError):
                size = garbage.size_of(path)
                path.unlink()
                self._freed += size
                self._files += [path] * listed

    def _report(
        self, found: garbage.Garbage, deleted: bool, jobs: Any, files: list[Path], size: int, problems: list[str]
    ) -> dict[str, Any]:
        names = sorted(str(path.relative_to(self._store.home)) for path in files)
        return {
            "deleted": deleted,
            "jobs": jobs,
            "blobs": len(files),
            "bytes": size,
            "files": names,
            "unknown_journals": found.unknown,
            "problems": problems,
        }
