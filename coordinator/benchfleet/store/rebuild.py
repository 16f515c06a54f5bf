"""Makes index rows from journals that the index does not know."""

import contextlib
import hashlib
import json
import sqlite3
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from benchfleet_protocol import serde
from benchfleet_protocol.errors import LabError
from benchfleet_protocol.messages import Blob, DeviceId, Task
from benchfleet_protocol.requests import MAX_RUNS, Point
from benchfleet_protocol.util.files import new_id

from ..results import RunError
from . import journals
from .changes import PILOT
from .database import INDEX, Store, error_code, from_json, is_corrupt, to_json
from .jobs import NO_PILOTS
from .origin import JobOrigin, Origin, RunOrigin

RECOVERED = "recovered"  # the job of journals that name none, and the tag of every job that was rebuilt
RECOVERED_ID = hashlib.sha256(RECOVERED.encode()).hexdigest()[:16]
_GAP = to_json(Point(Task("", {}, {}, 0, 0), [], "", case="lost"))  # stands for a point none of whose runs was found
_LOST = to_json(RunError("lab", "the run was lost with the index: its journal was small, or it had none yet"))


@dataclass(frozen=True)
class UnknownJournal:
    """A journal that the index does not know, with its first record's header and its parsed result."""

    blob: Blob
    header: dict[str, Any]
    error: RunError | None
    result: dict[str, Any]
    unread: bool
    modified: float
    ended: float | None = None

    @cached_property
    def task(self) -> Task:
        return serde.load(Task, {"files": {}, "timeout_s": 0, "build_timeout_s": 0, **self.header["task"]})

    @cached_property
    def origin(self) -> Origin | None:
        with contextlib.suppress(serde.Malformed):
            origin = serde.load(Origin, self.header.get("origin"))
            return origin if 0 <= origin.run.point < MAX_RUNS else None
        return None


def add(store: Store, unknown: list[UnknownJournal], owner: str) -> dict[str, int]:
    """Adds the journals' jobs, runs and attempts. Returns how many runs each job regained."""
    named = sorted(
        ((journal.origin, journal) for journal in unknown if journal.origin), key=lambda pair: pair[0].started
    )
    nameless = sorted((journal for journal in unknown if not journal.origin), key=lambda journal: journal.modified)
    ended_before = {row[0] for row in store.rows("SELECT id FROM runs WHERE state IN ('succeeded', 'failed')")}
    runs = set()
    submitted = {}  # by job: how many runs it had
    for origin, journal in [*named, *zip(_invent_origins(store, nameless, owner), nameless, strict=True)]:
        _add_job(store, origin.job)
        _add_attempt(store, origin, journal)
        if origin.run.repeat != PILOT:
            runs.add((origin.job.id, origin.run.id))
        submitted[origin.job.id] = origin.job.runs
    for job, count in submitted.items():
        _mark_lost_runs(store, job, count)
    _order_jobs_by_age(store)
    return Counter(job for job, run in runs if run not in ended_before)


def _invent_origins(store: Store, nameless: list[UnknownJournal], owner: str) -> list[Origin]:
    """Gives each distinct task a case of its own, so that different runs are never taken for repeats of each other."""
    job = JobOrigin(RECOVERED_ID, RECOVERED, owner, max((journal.modified for journal in nameless), default=0))
    stored = store.rows("SELECT point FROM points WHERE job = ? ORDER BY number", job.id)
    cases = {from_json(row[0])["case"]: number for number, row in enumerate(stored)}
    query = "SELECT point, device FROM runs WHERE job = ?"
    repeats = Counter(map(tuple, store.rows(query, job.id)))
    origins = []
    for journal in nameless:
        task, attempt = journal.task, journal.header["attempt"]
        identity = attempt if journal.header.get("imported") else json.dumps(serde.dump(task), sort_keys=True)
        model = next((Path(name).name for name in task.files if name.startswith("model/")), task.engine)
        case = f"{model} {hashlib.sha256(identity.encode()).hexdigest()[:8]}"
        point = cases.setdefault(case, len(cases))
        device = _device(journal.header)
        origins.append(Origin(job, RunOrigin(attempt, point, repeats[point, device], case=case), device))
        repeats[point, device] += 1
    return origins


def _device(header: dict[str, Any]) -> str:
    """Names a device by its host, since an older journal does not have its agent's name."""
    host = header["conditions"].get("hostname") or "unknown"
    return "imported" if header.get("imported") else str(DeviceId(host, header["device"]))


def _add_job(store: Store, job: JobOrigin) -> None:
    tags = to_json({**job.tags, RECOVERED: ""})
    values = job.id, job.name, job.owner, job.created, tags, to_json(job.spec), job.attached, to_json(job.gate)
    insert = """INSERT OR IGNORE INTO jobs
                (id, name, owner, created, tags, spec, priority, health_check, attached, gate)
                VALUES (?, ?, ?, ?, ?, ?, 0, 0, ?, ?)"""
    store.rows(insert, *values)


def _add_run(store: Store, origin: Origin, journal: UnknownJournal) -> None:
    job, run, device = origin.job.id, origin.run, origin.device
    point_count = store.row("SELECT count(*) FROM points WHERE job = ?", job)[0]
    store.db.executemany(
        "INSERT INTO points (job, number, point) VALUES (?, ?, ?)",
        ((job, number, _GAP) for number in range(point_count, run.point + 1)),
    )
    point = to_json(Point(journal.task, [device], "", case=run.case, params=run.params))
    is_unknown = "point = ? OR json_extract(point, '$.task.settings.pilot')"  # a pilot's task only stands in
    store.rows(
        f"UPDATE points SET point = ? WHERE job = ? AND number = ? AND ({is_unknown})", point, job, run.point, _GAP
    )

    pool = _number(store, "pools", "devices", job, to_json([device]))
    insert = "INSERT INTO runs (id, job, point, pool, repeat, follows, state) VALUES (?, ?, ?, ?, ?, ?, 'failed')"
    store.rows(insert, run.id, job, run.point, pool, run.repeat, run.follows)
    for blob in journal.task.files.values():
        if (store.blobs / blob.sha256).exists():
            store.rows("INSERT OR IGNORE INTO job_blobs (job, blob) VALUES (?, ?)", job, blob.sha256)


def _add_attempt(store: Store, origin: Origin, journal: UnknownJournal) -> None:
    """Adds an attempt. It counts, as its run's newest, unless the run is under way or has a result already."""
    attempt = journal.header["attempt"]
    run, device = origin.run.id, origin.device
    error = to_json(journal.error)
    relink = "UPDATE attempts SET journal = ?, size = ? WHERE id = ? AND size > 0"
    if store.db.execute(relink, (journal.blob.sha256, journal.blob.size, attempt)).rowcount:
        return  # `store gc` has rewritten its journal since this index was saved
    if not (run_row := store.row("SELECT * FROM runs WHERE id = ?", run)):
        _add_run(store, origin, journal)
    state = run_row["state"] if run_row else "failed"
    counts = state in ("failed", "cancelled") or (state == "succeeded" and not error and _rebuilt(store, origin))
    if counts:
        earlier = "CASE WHEN error IS NULL THEN 'superseded' ELSE 'retried' END"
        store.rows(f"UPDATE attempts SET state = {earlier} WHERE run = ? AND state = 'counted'", run)
        update = "UPDATE runs SET state = ?, error = ?, result = ?, attempt = ?, device = ? WHERE id = ?"
        store.rows(update, "failed" if error else "succeeded", error, to_json(journal.result), attempt, device, run)
        store.rows("UPDATE runs SET started = ?, ended = ? WHERE id = ?", origin.started or None, journal.ended, run)
    store.rows("DELETE FROM attempts WHERE id = ?", attempt)  # as an older index had it, before its end
    described = attempt, run, device, to_json(origin.labels), "counted" if counts else "superseded", error
    store.rows(
        "INSERT INTO attempts (id, run, device, labels, state, error, journal, size) VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
        *described,
        journal.blob.sha256,
        journal.blob.size,
    )
    if journal.unread and origin.run.repeat != PILOT:
        store.rows("INSERT INTO unread (attempt) VALUES (?)", attempt)


def _tags(store: Store, job: str) -> dict[str, str]:
    return dict(from_json(store.row("SELECT tags FROM jobs WHERE id = ?", job)[0]))


def _rebuilt(store: Store, origin: Origin) -> bool:
    return RECOVERED in _tags(store, origin.job.id)


def _mark_lost_runs(store: Store, job: str, submitted: int) -> None:
    """Gives a rebuilt job a failed run for each that was not found, so that a part does not pass for the whole."""
    if RECOVERED not in (tags := _tags(store, job)):
        return
    nowhere = "SELECT number FROM pools WHERE job = ? AND devices = '[]'"
    store.rows(f"DELETE FROM runs WHERE job = ? AND pool IN ({nowhere})", job, job)
    count = store.row(f"SELECT count(*) FROM runs WHERE job = ? AND {NO_PILOTS}", job)[0]
    tags[RECOVERED] = f"{count} of {max(count, submitted)} runs"
    store.rows("UPDATE jobs SET tags = ? WHERE id = ?", to_json(tags), job)
    if count < submitted:
        point = _number(store, "points", "point", job, _GAP)
        pool = _number(store, "pools", "devices", job, "[]")
        store.db.executemany(
            "INSERT INTO runs (id, job, point, pool, repeat, state, error) VALUES (?, ?, ?, ?, ?, 'failed', ?)",
            ((new_id(), job, point, pool, repeat, _LOST) for repeat in range(min(submitted, MAX_RUNS) - count)),
        )


def _number(store: Store, table: str, column: str, job: str, value: str | None) -> int:
    """Returns the number of a job's point or pool, which is added if need be."""
    if row := store.row(f"SELECT number FROM {table} WHERE job = ? AND {column} = ?", job, value):
        return int(row[0])
    number = int(store.row(f"SELECT count(*) FROM {table} WHERE job = ?", job)[0])
    store.rows(f"INSERT INTO {table} (job, number, {column}) VALUES (?, ?, ?)", job, number, value)
    return number


def _order_jobs_by_age(store: Store) -> None:
    jobs = store.rows("SELECT id FROM jobs ORDER BY created, number")
    store.rows("UPDATE jobs SET number = -number")
    store.db.executemany("UPDATE jobs SET number = ? WHERE id = ?", enumerate((row[0] for row in jobs), 1))


def set_aside_if_damaged(home: Path) -> Path | None:
    """Renames an index that is damaged, and starts a new one with what can be read of it. The home must be locked."""
    try:
        with contextlib.closing(sqlite3.connect(home / INDEX)) as db:
            if db.execute("PRAGMA integrity_check").fetchone()[0] == "ok":
                return None
    except sqlite3.Error as error:
        if not is_corrupt(error):
            raise LabError(f"cannot open the store in {home}: {error}", error_code(error)) from None
    # First, so that a rebuild which is interrupted can be repeated.
    keys, audit = (list(_readable_rows(home / INDEX, table)) for table in ("keys", "audit"))
    for sha256, data in _readable_rows(home / INDEX, "small_journals"):
        if isinstance(data, bytes) and not journals.SmallJournal(sha256, data).damage():
            journals.write(home, [data])
    aside = home / f"damaged-{time.strftime('%Y%m%d-%H%M%S')}.db"
    for suffix in "-shm", "-wal", "":
        with contextlib.suppress(FileNotFoundError):
            (home / f"{INDEX}{suffix}").rename(f"{aside}{suffix}")
    with contextlib.closing(Store(home)) as store, store.transaction():
        store.db.executemany(
            "INSERT OR IGNORE INTO keys (key, name, role, created, revoked) VALUES (?, ?, ?, ?, ?)", keys
        )
        store.db.executemany("INSERT OR IGNORE INTO audit VALUES (?, ?, ?, ?, ?, ?)", audit)
    return aside


def _readable_rows(index: Path, table: str) -> Iterator[Any]:
    with contextlib.suppress(sqlite3.Error), contextlib.closing(sqlite3.connect(index)) as db:
        db.execute("PRAGMA writable_schema = ON")  # or a file that is cut short is refused whole
        yield from db.execute(f"SELECT * FROM {table}")
