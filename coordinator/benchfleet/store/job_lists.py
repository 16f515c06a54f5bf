"""Lists jobs without their runs: by filters, by a search of their words, or by when they ended."""

import contextlib
from typing import Any

from benchfleet_protocol import serde
from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.requests import ListJobs, SearchJobs

from ..results import RunError
from ..results.status import SLOWER
from .database import Store, from_json, to_json
from .jobs import NO_PILOTS, Json, head
from .queue import OPEN

_OPEN_JOBS = f"SELECT job FROM runs INDEXED BY open_runs WHERE {OPEN}"


def recent(store: Store, wanted: ListJobs) -> list[Json]:
    """Returns the newest jobs that match the filters, without their runs."""
    tagged = "EXISTS (SELECT 1 FROM json_each(tags) WHERE key = ? AND (value = ? OR value GLOB ?))"
    terms: list[tuple[Any, ...]] = [
        ("name = ?", wanted.name),
        ("(name = ? OR name GLOB ?)", wanted.name_like, wanted.name_like),
        ("owner = ?", wanted.owner),
        ("created >= ?", wanted.since),
        ("created < ?", wanted.until),
        *((tagged, key, value, value) for key, value in wanted.tags.items()),
    ]
    terms = [term for term in terms if term[1] is not None]
    where = " AND ".join(term[0] for term in terms) or "1"
    values = [value for term in terms for value in term[1:]]
    with store.transaction(write=False):
        rows = store.rows(f"SELECT id FROM jobs WHERE {where} ORDER BY number DESC LIMIT ?", *values, wanted.limit)
        return _listed(store, [row["id"] for row in rows])


def search(store: Store, wanted: SearchJobs) -> list[Json]:
    """Returns a page of jobs. It goes by indexes alone, so its time does not grow with the store."""
    words = " ".join('"{}"*'.format(word.replace('"', '""')) for word in wanted.text.replace("\0", " ").split())
    is_open = f"id IN ({_OPEN_JOBS})" if wanted.only_open else "1"
    queries = [f"SELECT number, id FROM jobs WHERE {is_open} AND number < :before ORDER BY number DESC"]
    if words:
        queries = [
            f"""SELECT number, id FROM job_words CROSS JOIN jobs ON number = job_words.rowid WHERE {is_open}
                AND words MATCH :words AND job_words.rowid < :before ORDER BY job_words.rowid DESC""",
            f"""SELECT number, id FROM aliases CROSS JOIN jobs ON id = job WHERE {is_open}
                AND instr(lower(alias), :text) AND number < :before ORDER BY number DESC""",
        ]
    with store.transaction(write=False):
        start = store.row("SELECT number FROM jobs WHERE id = ?", wanted.before)
        if wanted.before and not start:
            raise BadInput(f"the list went on from job {wanted.before[:8]}, which has been collected", "not_found")
        values = {"words": words, "text": wanted.text.strip().lower(), "before": start[0] if start else 2**62}
        found = {tuple(row) for query in queries for row in store.db.execute(f"{query} LIMIT {wanted.limit:d}", values)}
        return _listed(store, [id for _, id in sorted(found, reverse=True)[: wanted.limit]])


def ended_last(store: Store, limit: int) -> list[Json]:
    """Returns the jobs that ended last. An import counts as having ended when it was made."""
    has_ended = f"job NOT IN ({_OPEN_JOBS})"
    with store.transaction(write=False):
        newest = f"SELECT id AS job, created FROM jobs WHERE {has_ended} ORDER BY number DESC LIMIT ?"
        ended: dict[str, float] = {}
        ends = f"SELECT job, ended FROM runs WHERE ended IS NOT NULL AND {has_ended} ORDER BY ended DESC"
        with contextlib.closing(store.db.execute(ends)) as rows:
            for job, time in rows:
                if ended.setdefault(job, time) and len(ended) >= limit:
                    break
        ended = dict(map(tuple, store.rows(newest, limit))) | ended
        return _listed(store, sorted(ended, key=ended.__getitem__, reverse=True)[:limit])


def _listed(store: Store, ids: list[str]) -> list[Json]:
    return [{**job, "run_statuses": _run_statuses(store, job)} for job in (head(store, id) for id in ids)]


def _run_statuses(store: Store, job: Json) -> list[int]:
    """Returns the exit statuses of a job's failed and over-budget runs. Results are read only if it has budgets."""
    statuses = set()
    if job["counts"].get("failed"):
        errors = store.rows(
            f"SELECT DISTINCT error FROM runs WHERE job = ? AND state = 'failed' AND {NO_PILOTS}", job["id"]
        )
        statuses = {serde.load(RunError, from_json(row["error"])).exit_status for row in errors if row["error"]}
    broken = (
        "SELECT 1 FROM runs, json_each(result, '$.checks') WHERE job = ? AND NOT json_extract(value, '$.ok') LIMIT 1"
    )
    if '"expect' in str(to_json(job["spec"])) or not job["spec"]:  # a rebuilt job may have lost its spec
        statuses |= {SLOWER} if store.row(broken, job["id"]) else set()
    return sorted(statuses)
