"""Reads jobs and runs from the index, as the JSON that clients get."""

import contextlib
import re
from collections import defaultdict
from typing import Any

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.messages import DeviceId
from benchfleet_protocol.requests import ResolvedId
from benchfleet_protocol.util.units import timestamp

from ..results import job_state
from . import audit
from .changes import PILOT
from .database import Store, from_json

Json = dict[str, Any]

NO_PILOTS = f"repeat != {PILOT}"
NOT_SERVED = "no coordinator is serving this home; start `benchfleet serve`"


def find(store: Store, wanted: str) -> ResolvedId:
    """Resolves an alias, or the start of an id."""
    if pinned := store.row("SELECT job FROM aliases WHERE alias = ?", wanted):
        return ResolvedId(pinned["job"])
    query = f"""SELECT id AS job, NULL AS run, NULL AS search, NULL FROM jobs WHERE id >= ? AND id < ? || 'g'
               UNION ALL SELECT job, id, NULL, NULL FROM runs WHERE id >= ? AND id < ? || 'g' AND {NO_PILOTS}
               UNION ALL SELECT job, NULL, id, kind FROM searches WHERE id >= ? AND id < ? || 'g' LIMIT 4"""
    matches = store.rows(query, *[wanted.lower()] * 6) if re.fullmatch("[0-9a-f]+", wanted.lower()) else []
    if not matches:
        raise BadInput(f"there is no job, run or alias {wanted}; `benchfleet jobs` lists the jobs", "not_found")
    if len(matches) > 1:
        ids = ", ".join(row["run"] or row["search"] or row["job"] for row in matches)
        raise BadInput(f"{wanted} begins several ids ({ids}); give more of it", "ambiguous")
    return ResolvedId(*matches[0])


def exists(store: Store, job: str) -> bool:
    return store.row("SELECT 1 FROM jobs WHERE id = ?", job) is not None


def is_attached(store: Store, job: str) -> bool:
    """Tells whether a job runs on a command's own agent, and not on the fleet."""
    return store.row("SELECT 1 FROM jobs WHERE id = ? AND attached", job) is not None


def is_imported(store: Store, job: str) -> bool:
    """Tells whether a job came from another tool's files, or from a bundle."""
    row = store.row("SELECT spec, source FROM jobs WHERE id = ?", job)
    return bool(row["source"]) or "imported" in from_json(row["spec"])


def changes_environment(store: Store, job: str) -> bool:
    query = "SELECT 1 FROM points WHERE job = ? AND json_extract(point, '$.task.environment_task') IS NOT NULL"
    return store.row(query, job) is not None


def has_attempt(store: Store, attempt: str) -> bool:
    return store.row("SELECT 1 FROM attempts WHERE id = ?", attempt) is not None


def uses_blob(store: Store, blob: str) -> bool:
    return store.row("SELECT 1 FROM job_blobs WHERE blob = ?", blob) is not None


def counts(store: Store, job: str) -> dict[str, int]:
    """Counts a job's runs by state. Raises an error if there is no such job."""
    is_comparison = store.row("SELECT 1 FROM jobs WHERE id = ? AND gate IS NOT NULL", job)
    counted = NO_PILOTS if is_comparison else "1"  # any other job is counted from the index alone
    query = f"SELECT state, count(*) FROM runs WHERE job = ? AND {counted} GROUP BY state"
    by_state = dict(map(tuple, store.rows(query, job)))
    if not by_state:
        raise BadInput(
            f"the coordinator has no job {job}; it may have been collected, or the store restored", "not_found"
        )
    return by_state


def require(store: Store, job: str) -> None:
    """Raises an error if there is no such job."""
    counts(store, job)


def head(store: Store, job: str) -> Json:
    """Returns a job without its runs."""
    by_state = counts(store, job)
    row = store.row("SELECT * FROM jobs WHERE id = ?", job)
    searches = dict(map(tuple, store.rows("SELECT id, kind FROM searches WHERE job = ?", job)))
    return {
        "id": job,
        "name": row["name"],
        "owner": row["owner"],
        "created_at": timestamp(row["created"]),
        "tags": from_json(row["tags"]),
        "spec": from_json(row["spec"]),
        "state": job_state(by_state),
        "counts": by_state,
        "gate": from_json(row["gate"]),
        "aliases": [alias for (alias,) in store.rows("SELECT alias FROM aliases WHERE job = ?", job)],
        "explanations": [id for id, kind in searches.items() if kind == "explain"],
        "searches": searches,
        "imported_from": from_json(row["source"]),
    }


def named(store: Store, name: str, limit: int) -> list[Json]:
    """Returns the newest jobs of a name with their runs, without the bulky parts of each result."""
    ids = store.rows("SELECT id FROM jobs WHERE name = ? ORDER BY number DESC LIMIT ?", name, limit)
    jobs = []
    for row in ids:
        with contextlib.suppress(BadInput):  # it was collected meanwhile
            jobs.append(job := whole(store, row["id"]))
            for run in job["runs"]:
                run.update(profile=None, histogram=None, course=None)
    return jobs


def gate(store: Store, job: str) -> Json | None:
    """Returns a comparison's `ComparisonConfig`, or None for any other job."""
    config: Json | None = from_json(store.row("SELECT gate FROM jobs WHERE id = ?", job)[0])
    return config


def paired_runs(store: Store, attempt: str) -> tuple[str, int, list[Json]]:
    """Returns, for a comparison's attempt, its run's id, its point A, and both sides' runs on its device."""
    this_run = store.row("SELECT runs.* FROM runs JOIN attempts ON run = runs.id WHERE attempts.id = ?", attempt)
    first = this_run["point"] // 2 * 2
    query = f"SELECT * FROM runs WHERE job = ? AND pool = ? AND point IN (?, ?) AND {NO_PILOTS} ORDER BY number"
    runs = store.rows(query, this_run["job"], this_run["pool"], first, first + 1)
    points = {number: point_of(store, run) for number, run in {run["point"]: run["id"] for run in runs}.items()}
    attempts = "SELECT * FROM attempts WHERE run = ? ORDER BY number"
    return (
        this_run["id"],
        first,
        [_run_json(run, points[run["point"]], store.rows(attempts, run["id"]), {}) for run in runs],
    )


def pilot_results(store: Store, job: str, first_point: int, device: str) -> list[Json]:
    """Returns the results of the pilots that have succeeded on a device, for a comparison's point A and its B."""
    query = """SELECT result FROM runs
               WHERE job = ? AND state = 'succeeded' AND repeat = ? AND point IN (?, ?) AND device = ?"""
    return [from_json(row[0]) for row in store.rows(query, job, PILOT, first_point, first_point + 1, device)]


def points_and_devices(store: Store, job: str, runs: list[str]) -> list[tuple[int, str]]:
    """Returns the distinct pairs of point and device among these runs of the job."""
    rows = (
        store.row("SELECT point, device FROM runs WHERE job = ? AND id = ? AND device IS NOT NULL", job, run)
        for run in runs
    )
    return list(dict.fromkeys((row["point"], row["device"]) for row in rows if row))


def whole(store: Store, job: str) -> Json:
    """Returns a job with all its runs."""
    with contextlib.nullcontext() if store.db.in_transaction else store.transaction(write=False):
        job_head = head(store, job)
        points = [
            from_json(row[0]) for row in store.rows("SELECT point FROM points WHERE job = ? ORDER BY number", job)
        ]
        runs = store.rows(f"SELECT * FROM runs WHERE job = ? AND {NO_PILOTS} ORDER BY point, pool, repeat", job)
        attempts = defaultdict(list)
        for row in store.rows(
            "SELECT attempts.* FROM attempts JOIN runs ON runs.id = run WHERE job = ? ORDER BY 1", job
        ):
            attempts[row["run"]].append(row)
        labels = {row["name"]: from_json(row["offer"])["labels"] for row in store.rows("SELECT * FROM agents")}
    return {**job_head, "runs": [_run_json(run, points[run["point"]], attempts[run["id"]], labels) for run in runs]}


def _run_json(run: Any, point: Json, attempts: list[Any], labels: dict[str, dict[str, str]]) -> Json:
    result = from_json(run["result"]) or {}
    agent = DeviceId.parse(run["device"] or "").agent
    is_queued = run["state"] == "queued"
    return {
        **result,
        **{key: run[key] for key in ("id", "job", "state", "device", "repeat")},
        "case": point["case"],
        "params": point["params"],
        "engine": point["task"]["engine"],
        "environment": result.get("conditions", {}).get("environment") or point["task"]["environment"],
        "error": from_json(run["error"]),
        "attempts": len(attempts),
        "follows": bool(run["follows"]),
        "started_at": None if is_queued else _precise_time(run["started"]),
        "ended_at": _precise_time(run["ended"]),
        "waiting": NOT_SERVED if is_queued else None,  # a scheduler that has the run knows better
        "attempt_log": [
            {
                "id": attempt["id"],
                "device": attempt["device"],
                "state": attempt["state"],
                "error": from_json(attempt["error"]),
            }
            for attempt in attempts
        ],
        "labels": from_json(attempts[-1]["labels"]) if attempts else labels.get(agent, {}),
    }


def _precise_time(unix: float | None) -> str | None:
    return None if unix is None else timestamp(unix, "milliseconds")


def point_of(store: Store, run: str) -> Json:
    """Returns the `Point` that a run measures."""
    query = (
        "SELECT points.point FROM runs JOIN points ON points.job = runs.job AND points.number = runs.point WHERE id = ?"
    )
    return dict(from_json(store.row(query, run)[0]))


def newest_attempt(store: Store, run: str) -> Any:
    return store.row("SELECT * FROM attempts WHERE id = (SELECT attempt FROM runs WHERE id = ?)", run)


def pin(store: Store, job: str, alias: str, remove: bool, by: str) -> str | None:
    """Gives a job an alias, or takes it away. Returns the other job that had it, if the alias moved."""
    require(store, job)
    if alias == "last" or re.fullmatch("[0-9a-fA-F]{8,}", alias):
        raise BadInput(f"the alias {alias} could be taken for an id; choose another", "invalid_value")
    holder: str | None = (store.row("SELECT job FROM aliases WHERE alias = ?", alias) or [None])[0]
    if remove and holder == job:
        store.rows("DELETE FROM aliases WHERE alias = ?", alias)
        audit.record(store, by, "pin", alias, f"removed from job {job}")
    if remove or holder == job:
        return None
    store.rows("INSERT OR REPLACE INTO aliases (alias, job) VALUES (?, ?)", alias, job)
    audit.record(store, by, "pin", alias, f"job {job}" + (f", moved from job {holder}" if holder else ""))
    return holder
