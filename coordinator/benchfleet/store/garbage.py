"""Finds and deletes what `store gc` may take.

A file is deleted only after the transaction that stops referring to it, which also lists it in the table `trash`. So a
crash leaves no row without its file, and no file that looks like the result of a lost index.
"""

import contextlib
import mmap
import shutil
import sqlite3
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from benchfleet_protocol.journal import DamagedRecord, Entry, encode
from benchfleet_protocol.messages import Blob

from ..results.store import CollectedJob
from . import disk, journals
from .database import INDEX, Store
from .files import own_files
from .maintenance import unreferenced_journals
from .queue import OPEN

GRACE_S = 86400  # files that nothing refers to yet may be on their way into a job
STALLED_S = 3600  # a transfer that has not moved for this long starts again, if at all
HOLE = 64 << 10  # a multiple of every page size
_SPARED = f"SELECT job FROM aliases UNION SELECT job FROM runs WHERE {OPEN}"
_COMMITTED = "SELECT attempts.* FROM attempts JOIN runs ON runs.id = run WHERE job = ? AND journal IS NOT NULL"


@dataclass(frozen=True)
class Garbage:
    """What `store gc` may delete."""

    jobs: list[CollectedJob]
    files: list[Path]  # those that no job needs
    unknown_journals: int  # those that the index does not know, which are kept


def claim(store: Store, job: str, blobs: list[str], now: float) -> None:
    """Keeps blobs from being collected for a day, while the job that needs them is being submitted."""
    store.db.executemany(
        "INSERT OR REPLACE INTO claims (job, blob, time) VALUES (?, ?, ?)", ((job, blob, now) for blob in blobs)
    )


def size_of(path: Path) -> int:
    """Returns the bytes that deleting a file frees: none if it is gone, or has another name too."""
    with contextlib.suppress(OSError):
        stat = path.stat()
        return stat.st_size if stat.st_nlink == 1 else 0
    return 0


def _older(path: Path, than: float) -> bool:
    with contextlib.suppress(FileNotFoundError):  # it was committed meanwhile
        return path.stat().st_mtime < than
    return False


def _is_dump(entry: Entry) -> bool:
    return entry.header["kind"] == "tensor" and entry.header.get("role") == "layer"


def _dump_bytes(store: Store, journal: str) -> int:
    try:
        return sum(entry.end - entry.start for entry in journals.get(store, journal).open().entries if _is_dump(entry))
    except (OSError, ValueError):  # `check` reports those
        return 0


def find(store: Store, dumps_before: float, jobs_before: float, now: float) -> Garbage:
    """Finds the jobs that are old enough to go whole or to lose their dumps, and the files that no job then needs."""
    jobs = []
    query = f"SELECT * FROM jobs WHERE created < ? AND id NOT IN ({_SPARED})"
    for job in store.rows(query, max(dumps_before, jobs_before)):
        attempts = store.rows(_COMMITTED, job["id"])
        if job["created"] < jobs_before:
            jobs.append(CollectedJob(job["id"], job["name"], "job", sum(attempt["size"] for attempt in attempts)))
        elif size := sum(_dump_bytes(store, attempt["journal"]) for attempt in attempts):
            jobs.append(CollectedJob(job["id"], job["name"], "dumps", size))
    return Garbage(jobs, *loose_files(store, now, dumps_before, {job.id for job in jobs if job.what == "job"}))


def loose_files(store: Store, now: float, dumps_before: float, doomed: set[str]) -> tuple[list[Path], int]:
    """Lists the files that no job needs once the `doomed` jobs have gone, and counts the unknown journals."""
    unreferenced = unreferenced_journals(store)
    uses = store.rows("SELECT * FROM job_blobs")
    unknown = sum(attempt is None for attempt in unreferenced.values())
    kept = {row["blob"] for row in uses if row["job"] not in doomed} | _claimed(store, now)
    used = {row["blob"] for row in uses}
    blobs = [] if unknown else own_files(store.blobs)  # any may be the model of an unknown journal
    files = [path for path in blobs if path.name not in kept and (path.name in used or _older(path, now - GRACE_S))]
    files += [  # what a crash left of a journal whose dumps were being taken out
        path
        for path, attempt in unreferenced.items()
        if attempt and attempt["journal"] not in (None, path.name) and (store.journals / attempt["journal"]).exists()
    ]
    return [*files, *stalled_transfers(store, now, dumps_before)], unknown


def stalled_transfers(store: Store, now: float, attempts_before: float = 0.0) -> list[Path]:
    """Lists the unfinished uploads that nobody is sending.

    What came of a lost attempt is kept for its log, while its run is open and until `attempts_before`.
    """
    query = f"""SELECT attempts.id, runs.{OPEN} FROM attempts JOIN runs ON runs.id = run WHERE journal IS NULL"""
    before = {attempt: 0.0 if is_open else attempts_before for attempt, is_open in store.rows(query)}
    return [path for path in own_files(store.incoming) if _older(path, before.get(path.name, now - STALLED_S))]


def _claimed(store: Store, now: float) -> set[str]:
    return {row["blob"] for row in store.rows("SELECT blob FROM claims WHERE time > ?", now - GRACE_S)}


def is_spared(store: Store, job: str) -> bool:
    """Tells whether a job must be kept, because it is pinned or has open runs."""
    return store.row(f"SELECT 1 WHERE ? IN ({_SPARED})", job) is not None


def with_dumps(store: Store, job: str) -> list[tuple[str, str]]:
    """Lists a job's attempts that have layer dumps, each with its journal."""
    return [(row["id"], row["journal"]) for row in store.rows(_COMMITTED, job) if _dump_bytes(store, row["journal"])]


def write_without_dumps(store: Store, journal: str) -> Blob:
    """Stores a copy of a journal that lacks the layer tensors and says so."""
    whole = journals.get(store, journal).open()
    if not whole.find("outcome"):
        raise DamagedRecord("it is cut short")
    kept = [entry for entry in whole.entries if not _is_dump(entry)]
    kept_bytes = sum(entry.end - entry.start for entry in kept)
    if (lacking := kept_bytes + HOLE - shutil.disk_usage(store.home).free) > 0:
        _punch_out(store.journals / journal, [entry for entry in whole.entries if _is_dump(entry)], lacking)
    mark = encode({"kind": "trimmed"})
    pieces = (mark + record.raw if record.header["kind"] == "outcome" else record.raw for record in whole.records(kept))
    return journals.write(store.home, pieces)


def _punch_out(path: Path, dumps: list[Entry], lacking: int) -> None:
    """Frees the blocks of large dumps in place, if that makes room for the copy. The other records stay readable."""
    spans = ((dump.start // HOLE + 2, dump.end // HOLE) for dump in dumps)  # clear of their headers
    holes = [(first * HOLE, (last - first) * HOLE) for first, last in spans if first < last]
    if sum(length for _, length in holes) < lacking or not size_of(path):  # another name would lose them too
        return
    with contextlib.suppress(OSError, AttributeError), path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        for start, length in holes:
            mapped.madvise(mmap.MADV_REMOVE, start, length)


def replace_journal(store: Store, attempt: str, old: str, new: Blob) -> None:
    """Points an attempt at its rewritten journal, and discards the old one."""
    store.rows("UPDATE attempts SET journal = ?, size = ? WHERE id = ?", new.sha256, new.size, attempt)
    _discard(store, [old])


def uncommitted_journals(store: Store) -> dict[str, list[str]]:
    """Finds, by attempt, the journal files that a crash left between their arrival and their commit."""
    names = defaultdict(list)
    for path, attempt in unreferenced_journals(store).items():
        if attempt:
            names[attempt["id"]].append(path.name)
    return names


def forget_job(store: Store, job: str, now: float, keep_blobs: bool, uncommitted: dict[str, list[str]]) -> None:
    """Deletes a job's rows, and lists in `trash` the files that only it needed.

    Its `uncommitted` journals go too. Without their rows they would look like the results of a lost index.
    """
    attempts = store.rows("SELECT attempts.* FROM attempts JOIN runs ON runs.id = run WHERE job = ?", job)
    blobs = {row[0] for row in store.rows("SELECT blob FROM job_blobs WHERE job = ?", job)}
    store.rows("DELETE FROM jobs WHERE id = ?", job)
    used = "SELECT 1 FROM job_blobs WHERE blob = ?"
    _discard(store, [attempt["journal"] for attempt in attempts if attempt["size"]])
    _trash(store, "journals", [name for attempt in attempts for name in uncommitted.get(attempt["id"], [])])
    _trash(store, "incoming", [attempt["id"] for attempt in attempts if not attempt["journal"]])
    if not keep_blobs:
        _trash(store, "blobs", [blob for blob in blobs - _claimed(store, now) if not store.row(used, blob)])


def _discard(store: Store, hashes: list[str]) -> None:
    """Deletes the journals that are rows, and lists in `trash` those that are files."""
    deleted = "DELETE FROM small_journals WHERE sha256 = ?"
    _trash(store, "journals", [sha256 for sha256 in hashes if not store.db.execute(deleted, [sha256]).rowcount])


def _trash(store: Store, folder: str, names: list[str]) -> None:
    store.db.executemany(
        "INSERT OR REPLACE INTO trash (folder, name) VALUES (?, ?)", ((folder, name) for name in names)
    )


def trashed(store: Store, now: float) -> list[Path]:
    """Lists the files in `trash`, but for a model that was submitted again after a crash left it there."""
    rows = store.rows("SELECT * FROM trash WHERE name NOT IN (SELECT blob FROM job_blobs)")
    claimed = _claimed(store, now) if rows else set()
    return [store.home / row["folder"] / row["name"] for row in rows if row["name"] not in claimed]


def empty_trash(store: Store, now: float) -> None:
    """Clears `trash`, whose files the caller has deleted, and the claims that have expired."""
    store.rows("DELETE FROM trash")
    store.rows("DELETE FROM claims WHERE time <= ?", now - GRACE_S)


def index_size(store: Store) -> int:
    return size_of(store.home / INDEX)


def checkpoint(store: Store) -> None:
    """Empties SQLite's log into the index, if no reader is in the way and there is room."""
    with contextlib.suppress(sqlite3.OperationalError):
        store.rows("PRAGMA busy_timeout = 1000")
        store.rows("PRAGMA wal_checkpoint(TRUNCATE)")
    store.rows("PRAGMA busy_timeout = 30000")


def shrink_index(store: Store) -> bool:
    """Gives some of the index's unused pages back to the disk, and returns whether to go on. Call in no transaction."""
    free, pages = (store.row(f"PRAGMA {pragma}")[0] for pragma in ("freelist_count", "page_count"))
    if store.row("PRAGMA auto_vacuum")[0]:
        store.db.executescript("PRAGMA incremental_vacuum(64)")  # `execute` would free one page
    elif free > pages / 10 and disk.room(store.home) > 2 * index_size(store):
        # An index that an older release made has to be written anew, once.
        store.db.executescript("PRAGMA auto_vacuum = INCREMENTAL; VACUUM")
    checkpoint(store)
    return 0 < int(store.row("PRAGMA freelist_count")[0]) < free
