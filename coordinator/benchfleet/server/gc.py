"""`store gc`: deletes a job at a time, so that each step makes room for the next and no request waits long."""

import contextlib
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchfleet_protocol.errors import LabError
from benchfleet_protocol.requests import CollectGarbage
from benchfleet_protocol.util import scratch

from ..results.store import CollectedJob, GarbageReport
from ..store import audit, disk, garbage
from ..store.database import Store, explain
from .scheduling.durable import STALL_S, DurableScheduler, Stalled


def _find(store: Store, request: CollectGarbage, now: float) -> garbage.Garbage:
    jobs_before = 0.0 if request.jobs_older_s is None else now - request.jobs_older_s
    return garbage.find(store, now - request.dumps_older_s, jobs_before, now)


def _names(store: Store, files: list[Path]) -> list[str]:
    return sorted(str(path.relative_to(store.home)) for path in files)


class Collector:
    """One run of `store gc`. `jobs_lock` is held by whatever adds to or revives jobs."""

    def __init__(self, store: Store, durable: DurableScheduler, jobs_lock: threading.Lock, by: str) -> None:
        self._store, self._durable, self._jobs_lock, self._by = store, durable, jobs_lock, by
        self._audited: set[str] = set()  # the jobs that have an entry
        self._now = time.time()
        self._freed = 0
        self._files: list[Path] = []  # those that the report lists

    @staticmethod
    def preview(store: Store, request: CollectGarbage) -> GarbageReport:
        """Reports what would be deleted. It only reads, and needs no scheduler."""
        planned = _find(store, request, time.time())
        return GarbageReport(
            deleted=False,
            jobs=planned.jobs,
            blobs=len(planned.files),
            bytes=sum(map(garbage.size_of, planned.files)) + sum(job.bytes for job in planned.jobs),
            files=_names(store, planned.files),
            unknown_journals=planned.unknown_journals,
        )

    def collect(self, request: CollectGarbage) -> GarbageReport:
        """Deletes the garbage, or only previews it, as the request says."""
        store = self._store
        if not request.delete:
            return self.preview(store, request)
        planned = _find(store, request, self._now)
        self._dumps_before = self._now - request.dumps_older_s
        self._keep_blobs = bool(planned.unknown_journals)
        self._uncommitted = garbage.uncommitted_journals(store)
        disk.release_reserve(store.home)
        try:
            return self._delete(planned)
        except Stalled as error:
            raise LabError(
                f"{str(error).partition(';')[0]}, even with its reserve; free a few MiB by hand", "disk_full"
            ) from None
        finally:
            store.fill_reserve(greedy=True)

    def _delete(self, planned: garbage.Garbage) -> GarbageReport:
        store = self._store
        scratch.sweep(store.home)
        if self._durable.stalled:  # no job can be added meanwhile, and the lock may be held by a request that waits
            self._unlink(garbage.loose_files(store, self._now, self._dumps_before, set())[0])
        self._durable.write(lambda: garbage.checkpoint(store), transaction=False)
        index_before = garbage.index_size(store)
        with self._locked():
            self._unlink(garbage.loose_files(store, self._now, self._dumps_before, set())[0])
            self._empty_trash()
        # The smallest first, and then a second round: one that found no room may have it by then.
        left = sorted(planned.jobs, key=lambda job: job.bytes)
        problems: dict[str, str] = {}
        for _ in range(2):
            problems = {job.id: problem for job in left if (problem := self._collect_job(job))}
            left = [job for job in left if job.id in problems]
        with contextlib.suppress(sqlite3.OperationalError):
            if not self._audited:
                detail = f"no job; unused files deleted: {len(self._files)}"
                self._durable.write(lambda: audit.record(store, self._by, "store gc", "files", detail))
            while self._durable.write(lambda: garbage.shrink_index(store), transaction=False):
                pass
        freed = max(self._freed + index_before - garbage.index_size(store), 0)
        return GarbageReport(
            deleted=True,
            jobs=[job for job in planned.jobs if job.id not in problems],
            blobs=len(self._files),
            bytes=freed,
            files=_names(store, self._files),
            unknown_journals=planned.unknown_journals,
            problems=[f"job {job[:8]} was left: {problem}" for job, problem in problems.items()],
        )

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Takes the lock on jobs, unless its holder is waiting for room on the disk."""
        while not self._jobs_lock.acquire(timeout=STALL_S):
            if stalled := self._durable.stalled:
                raise Stalled(stalled)
        try:
            yield
        finally:
            self._jobs_lock.release()

    def _collect_job(self, job: CollectedJob) -> str | None:
        """Deletes a job or its dumps. Returns why it could not, or None."""
        store = self._store
        try:
            if job.what == "job":
                return self._change(
                    job, lambda: garbage.forget_job(store, job.id, self._now, self._keep_blobs, self._uncommitted)
                )
            problems = [
                self._drop_dumps(job, attempt, journal) for attempt, journal in garbage.with_dumps(store, job.id)
            ]
            return next(filter(None, problems), None)
        except (OSError, sqlite3.OperationalError) as error:
            return explain(error).partition(";")[0]

    def _drop_dumps(self, job: CollectedJob, attempt: str, journal: str) -> str | None:
        """Replaces a journal by a copy without its layer dumps. Returns why it could not, or None."""
        store = self._store
        try:
            new = garbage.write_without_dumps(store, journal)
        except ValueError as error:
            return f"its journal {journal[:12]} is damaged ({error}); --older-than deletes whole jobs"
        self._freed -= new.size
        return self._change(job, lambda: garbage.replace_journal(store, attempt, journal, new))

    def _change(self, job: CollectedJob, change: Callable[[], None]) -> str | None:
        """Commits a change to a job and deletes the files that it frees. Returns why it could not, or None."""

        def write() -> None:
            change()
            if job.id not in self._audited:
                what = "the job" if job.what == "job" else "the layer dumps of"
                audit.record(self._store, self._by, "store gc", job.id, f"deleted {what} {job.name}")

        with self._locked():
            if garbage.is_spared(self._store, job.id):
                return "it was pinned or retried meanwhile"
            self._durable.write(write)
            self._audited.add(job.id)
            self._empty_trash()
        self._durable.write(lambda: garbage.checkpoint(self._store), transaction=False)
        return None

    def _empty_trash(self) -> None:
        files = garbage.trashed(self._store, self._now)
        self._unlink([path for path in files if path.parent != self._store.journals])
        self._unlink([path for path in files if path.parent == self._store.journals], listed=False)
        self._durable.write(lambda: garbage.empty_trash(self._store, self._now))

    def _unlink(self, files: list[Path], listed: bool = True) -> None:
        for path in files:
            with contextlib.suppress(FileNotFoundError):
                size = garbage.size_of(path)
                path.unlink()
                self._freed += size
                if listed:
                    self._files.append(path)
