"""A finished job's rows of the index, in the form in which a bundle carries them to another store.

The fields of these classes are the keys of a bundle's `job.json`, so none may be renamed.
"""

import sqlite3
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from benchfleet_protocol import serde
from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.messages import Blob, Id, Sha256
from benchfleet_protocol.requests import Point

from ..results import OPEN_STATES, Job, RunError, job_state
from ..results.jobs import BundleSource
from ..results.searches import result_type
from . import jobs
from .database import Store, from_json, to_json
from .journals import EMPTY

_JSON_COLUMNS = "tags", "spec", "gate", "source", "error", "result", "labels", "document"


@dataclass(frozen=True)
class JobRow:
    id: Id
    name: str
    owner: str
    created: float
    tags: dict[str, str]
    spec: dict[str, Any]
    gate: dict[str, Any] | None
    source: BundleSource | None


@dataclass(frozen=True)
class RunRow:
    id: Id
    point: int
    pool: int
    repeat: int
    follows: int
    device: str | None
    state: Literal["succeeded", "failed", "cancelled"]
    attempt: Id | None
    error: RunError | None
    result: dict[str, Any] | None
    started: float | None
    ended: float | None


@dataclass(frozen=True)
class AttemptRow:
    id: Id
    run: Id
    device: str
    labels: dict[str, str]
    state: str
    error: RunError | None
    journal: Sha256 | None
    size: int | None


@dataclass(frozen=True)
class SearchRow:
    id: Id
    kind: str
    document: dict[str, Any]


@dataclass(frozen=True)
class JobRecord:
    """`files` are those of the job's models and inputs that travel with it."""

    job: JobRow
    points: list[Point]
    pools: list[list[str]]
    runs: list[RunRow]
    attempts: list[AttemptRow]
    searches: list[SearchRow]
    files: list[Blob] = field(default_factory=list)

    def journals(self) -> list[Blob]:
        named = (Blob(attempt.journal or EMPTY, attempt.size or 0) for attempt in self.attempts)
        return [journal for journal in dict.fromkeys(named) if journal.sha256 != EMPTY]


def read(store: Store, job: str) -> JobRecord:
    """Returns a job's record. Its `files` are all that the store has of it."""

    def rows(query: str) -> list[dict[str, Any]]:
        found = map(dict, store.rows(query, job))
        return [{key: from_json(row[key]) if key in _JSON_COLUMNS else row[key] for key in row} for row in found]

    with store.transaction(write=False):
        if job_state(jobs.counts(store, job)) in OPEN_STATES:
            raise BadInput(f"job {job[:8]} has not ended; `benchfleet watch {job[:8]}` waits for it", "no_result")
        points = [from_json(row["point"]) for row in rows("SELECT point FROM points WHERE job = ? ORDER BY number")]
        kept = {row["blob"] for row in rows("SELECT blob FROM job_blobs WHERE job = ?")}
        files = {blob["sha256"]: blob for point in points for blob in point["task"]["files"].values()}
        document = {
            "job": rows("SELECT * FROM jobs WHERE id = ?")[0],
            "points": points,
            "pools": [from_json(row["devices"]) for row in rows("SELECT * FROM pools WHERE job = ? ORDER BY number")],
            "runs": rows("SELECT * FROM runs WHERE job = ? ORDER BY number"),
            "attempts": rows("SELECT attempts.* FROM attempts JOIN runs ON runs.id = run WHERE job = ? ORDER BY 1"),
            "searches": rows("SELECT * FROM searches WHERE job = ?"),
            "files": [blob for sha256, blob in files.items() if sha256 in kept],
        }
    return serde.load(JobRecord, document)


def add(store: Store, record: JobRecord) -> None:
    """Inserts a job from elsewhere, and reads it back, so that no bundle can leave a job that readers fail on.

    The caller commits, or rolls back if this raises.
    """
    job = record.job.id
    try:
        _check_references(record)
        _insert(store, "jobs", [record.job], priority=0, health_check=0, attached=0)
        for table, values in ("points", record.points), ("pools", record.pools):
            numbered = ((job, number, to_json(value)) for number, value in enumerate(values))
            store.db.executemany(f"INSERT INTO {table} VALUES (?, ?, ?)", numbered)
        _insert(store, "runs", record.runs, job=job)
        _insert(store, "attempts", record.attempts)
        _insert(store, "searches", record.searches, job=job)
        store.db.executemany("INSERT OR IGNORE INTO job_blobs VALUES (?, ?)", ((job, f.sha256) for f in record.files))
        store.rows("DELETE FROM claims WHERE job = ?", job)
        serde.load(Job, jobs.whole(store, job))
        for search in record.searches:
            serde.load(result_type(search.kind), search.document)
    except sqlite3.IntegrityError:
        raise BadInput(f"an id in job {job[:8]} is that of something else in this store", "conflict") from None
    except (ValueError, OverflowError, TypeError, AttributeError, RecursionError) as error:
        raise BadInput(f"the bundle's job is malformed: {error}", "invalid_file") from None


def _check_references(record: JobRecord) -> None:
    attempts = {(attempt.id, attempt.run) for attempt in record.attempts}
    if not record.runs or not {run for _, run in attempts} <= {run.id for run in record.runs}:
        raise ValueError("it lacks runs")
    if record.job.gate is not None and not all("side" in point.params for point in record.points):
        raise ValueError("it is a comparison without sides")
    for run in record.runs:
        if not 0 <= run.point < len(record.points) or (run.attempt and (run.attempt, run.id) not in attempts):
            raise ValueError(f"run {run.id[:8]} lacks its point or its attempt")


def _insert(store: Store, table: str, rows: list[Any], **shared: object) -> None:
    for row in rows:
        values = {column.name: getattr(row, column.name) for column in fields(row)} | shared
        stored = [to_json(value) if name in _JSON_COLUMNS else value for name, value in values.items()]
        store.rows(f"INSERT INTO {table} ({', '.join(values)}) VALUES ({', '.join('?' * len(values))})", *stored)
