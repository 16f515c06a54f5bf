"""Checking the store, taking a snapshot of it, and collecting what is old."""

import contextlib
import hashlib
import sqlite3
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchfleet_protocol.files import new_id, sync
from benchfleet_protocol.journal import Entry, encode

from .database import Store
from .journals import damage, open_sealed, source
from .queue import OPEN

GRACE_S = 86400  # files that nothing refers to yet may be on their way into a job


def check(store: Store) -> dict[str, Any]:
    with store.transaction(write=False):
        problems = [f"index: {row[0]}" for row in store.rows("PRAGMA integrity_check") if row[0] != "ok"]
        problems += [
            f"index: a row of {row[0]} has lost its {row[2]}" for row in store.rows("PRAGMA foreign_key_check")
        ]
        counted = "SELECT count(*) FROM attempts WHERE run = runs.id AND state = 'counted' AND journal IS NOT NULL"
        for row in store.rows(f"SELECT id, state, ({counted}) AS counted FROM runs"):
            if row["counted"] not in {"succeeded": (1,), "failed": (0, 1)}.get(row["state"], (0,)):
                problems.append(f"run {row['id']} is {row['state']} with {row['counted']} counted attempts")
        journals = store.rows("SELECT journal, run FROM attempts WHERE journal IS NOT NULL")
        blobs = store.rows("SELECT DISTINCT blob FROM job_blobs")
    for row in journals:
        if problem := damage(source(store, row["journal"]), row["journal"]):
            remedy = "copy it from a backup's journals/, or if it is not there, restore the whole store"
            problems.append(f"journal {row['journal']} of run {row['run']} {problem}; {remedy}")
    for row in blobs:
        if problem := damage(store.blobs / row["blob"], row["blob"]):
            problems.append(f"blobs/{row['blob']} {problem}; once it is gone, submitting the file again restores it")
    return {"ok": not problems, "journals": len(journals), "blobs": len(blobs), "problems": problems}


def snapshot(store: Store, path: Path) -> list[dict[str, Any]]:
    """Copies the index to `path`, and lists the files that the copy refers to."""
    with contextlib.closing(sqlite3.connect(path)) as copy:
        store.db.backup(copy)
        in_files = "journal IS NOT NULL AND journal NOT IN (SELECT sha256 FROM small_journals)"
        journals = copy.execute(f"SELECT DISTINCT 'journal', journal FROM attempts WHERE {in_files}").fetchall()
        blobs = copy.execute("SELECT DISTINCT 'blob', blob FROM job_blobs").fetchall()
    files = [(kind, (store.blobs if kind == "blob" else store.journals) / name) for kind, name in journals + blobs]
    return [
        {"kind": kind, "id": file.name, "size": file.stat().st_size if file.exists() else None} for kind, file in files
    ]


def claim(store: Store, job: str, blobs: list[str], now: float) -> None:
    store.db.executemany("INSERT OR REPLACE INTO claims VALUES (?, ?, ?)", ((job, blob, now) for blob in blobs))


@dataclass(frozen=True)
class Garbage:
    jobs: list[dict[str, Any]]  # id, name, what goes ("dumps" or "job") and its bytes
    trim: list[tuple[str, str]]  # attempt and journal
    files: list[Path]

    @property
    def doomed(self) -> list[str]:
        return [job["id"] for job in self.jobs if job["what"] == "job"]


def _is_dump(entry: Entry) -> bool:
    return entry.header["kind"] == "tensor" and entry.header.get("role") == "layer"


def _dump_bytes(store: Store, journal: str) -> int:
    try:
        return sum(entry.end - entry.start for entry in open_sealed(store, journal).entries if _is_dump(entry))
    except (OSError, ValueError):  # `check` reports those
        return 0


def find_garbage(store: Store, dumps_before: float, jobs_before: float, now: float) -> Garbage:
    spared = f"SELECT job FROM aliases UNION SELECT job FROM runs WHERE {OPEN}"
    sealed = "SELECT attempts.* FROM attempts JOIN runs ON runs.id = run WHERE job = ? AND journal IS NOT NULL"
    jobs, trim, files = [], [], []
    for job in store.rows(
        f"SELECT * FROM jobs WHERE created < ? AND id NOT IN ({spared})", max(dumps_before, jobs_before)
    ):
        attempts, named = store.rows(sealed, job["id"]), {"id": job["id"], "name": job["name"]}
        if job["created"] < jobs_before:
            jobs.append({**named, "what": "job", "bytes": sum(attempt["size"] for attempt in attempts)})
            files += [store.journals / attempt["journal"] for attempt in attempts]
            continue
        dumps = {(each["id"], each["journal"]): _dump_bytes(store, each["journal"]) for each in attempts}
        if any(dumps.values()):
            jobs.append({**named, "what": "dumps", "bytes": sum(dumps.values())})
            trim += [attempt for attempt, size in dumps.items() if size]

    garbage = Garbage(jobs, trim, files)
    doomed = set(garbage.doomed)
    uses = store.rows("SELECT * FROM job_blobs")
    kept = {row["blob"] for row in uses if row["job"] not in doomed} | _claimed(store, now)
    files += {store.blobs / row["blob"] for row in uses if row["blob"] not in kept}
    kept |= {row["blob"] for row in uses} | {row[0] for row in store.rows("SELECT coalesce(journal, id) FROM attempts")}
    for folder in store.blobs, store.journals, store.incoming:
        with contextlib.suppress(FileNotFoundError):  # sealed meanwhile
            files += [
                path for path in folder.iterdir() if path.name not in kept and path.stat().st_mtime < now - GRACE_S
            ]
    return garbage


def _claimed(store: Store, now: float) -> set[str]:
    return {row["blob"] for row in store.rows("SELECT blob FROM claims WHERE time > ?", now - GRACE_S)}


def without_dumps(store: Store, journal: str) -> tuple[str, int]:
    """Writes a copy of a journal that lacks the layer tensors and says so. Returns its hash and size."""
    whole, draft, digest = open_sealed(store, journal), store.incoming / new_id(), hashlib.sha256()
    with draft.open("wb") as file:
        for record in whole.records([entry for entry in whole.entries if not _is_dump(entry)]):
            raw = (encode({"kind": "trimmed"}) if record.header["kind"] == "outcome" else b"") + record.raw
            digest.update(raw)
            file.write(raw)
        size = file.tell()
    sync(draft)
    draft.replace(store.journals / digest.hexdigest())
    sync(store.journals)
    return digest.hexdigest(), size


def forget(store: Store, garbage: Garbage, trimmed: dict[str, tuple[str, int]], now: float) -> None:
    """The index goes first: a crash may leave a file without a row, never a row without its file."""
    store.db.executemany("DELETE FROM jobs WHERE id = ?", ((job,) for job in garbage.doomed))
    rows = ((*journal, attempt) for attempt, journal in trimmed.items())
    store.db.executemany("UPDATE attempts SET journal = ?, size = ? WHERE id = ?", rows)
    store.rows(
        "DELETE FROM small_journals WHERE sha256 NOT IN (SELECT journal FROM attempts WHERE journal IS NOT NULL)"
    )
    store.rows("DELETE FROM claims WHERE time <= ?", now - GRACE_S)


def delete_files(store: Store, garbage: Garbage) -> None:
    used = {row[0] for row in store.rows("SELECT journal FROM attempts")}  # empty journals share one file
    for path in [*garbage.files, *(store.journals / journal for _, journal in garbage.trim)]:
        if path.name not in used:
            path.unlink(missing_ok=True)
