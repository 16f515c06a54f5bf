"""The scheduler's part of the index: writes its changes, and reads its state back."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from benchfleet_protocol import serde
from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.messages import Capabilities
from benchfleet_protocol.requests import Point

from ..results import RunError, State
from . import audit, changes
from .changes import Change, DeviceStatus, OpenJob, OpenRun, Placed, PowerStatus
from .database import Store, from_json, to_json
from .jobs import NO_PILOTS
from .origin import JobOrigin, if_small

OPEN = "state IN ('queued', 'running')"


def apply(store: Store, change: Change) -> None:
    """Writes one change. The caller commits."""
    match change:
        case changes.JobSubmitted():
            _insert_job(store, change)
        case changes.RunsAdded(job, runs):
            _insert_runs(store, job, runs)
        case changes.JobCancelled(job, time):
            running = "SELECT attempt FROM runs WHERE job = ? AND state = 'running'"
            store.rows(f"UPDATE attempts SET state = 'superseded' WHERE id IN ({running})", job)
            store.rows(f"UPDATE runs SET state = 'cancelled', ended = ? WHERE job = ? AND {OPEN}", time, job)
        case changes.AttemptStarted(attempt, run, device, labels, time):
            insert = "INSERT INTO attempts (id, run, device, labels, state) VALUES (?, ?, ?, ?, 'running')"
            store.rows(insert, attempt, run, device, to_json(labels))
            update = """UPDATE runs SET state = 'running', attempt = ?, device = ?, tries = tries + 1, started = ?
                        WHERE id = ?"""
            store.rows(update, attempt, device, time, run)
        case changes.AttemptChanged(attempt, state, error, journal):
            hash_and_size = (journal.sha256, journal.size) if journal else (None, None)
            update = "UPDATE attempts SET state = ?, error = ?, journal = ?, size = ? WHERE id = ?"
            store.rows(update, state, to_json(error), *hash_and_size, attempt)
        case changes.SmallJournalAdded(sha256, data):
            store.rows("INSERT OR REPLACE INTO small_journals (sha256, data) VALUES (?, ?)", sha256, data)
        case changes.JournalUnread(attempt):
            store.rows("INSERT OR IGNORE INTO unread (attempt) SELECT id FROM attempts WHERE id = ?", attempt)
        case changes.RunChanged(run, _, state, error, result, ended):
            update = "UPDATE runs SET state = ?, error = ?, result = ?, ended = coalesce(?, ended) WHERE id = ?"
            store.rows(update, state, to_json(error), to_json(result), ended, run)
        case changes.AgentChanged(name, capabilities):
            store.rows("INSERT OR REPLACE INTO agents (name, offer) VALUES (?, ?)", name, to_json(capabilities))
        case changes.DeviceChanged(name, status):
            store.rows("INSERT OR REPLACE INTO devices (name, standing) VALUES (?, ?)", name, to_json(status))
        case changes.PowerChanged(agent, power):
            store.rows("INSERT OR REPLACE INTO power (agent, status) VALUES (?, ?)", agent, to_json(power))
        case changes.Audited(by, action, subject, detail):
            audit.record(store, by, action, subject, detail)


def _insert_job(store: Store, submitted: changes.JobSubmitted) -> None:
    job, plan = submitted.job, submitted.plan
    store.rows(
        """INSERT INTO jobs (id, name, owner, created, tags, spec, priority, health_check, attached, gate)
           VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)""",
        *(job.id, plan.name, job.owner, submitted.time, to_json(plan.tags), to_json(plan.spec)),
        *(job.priority, job.health_check, job.attached, to_json(plan.gate)),
    )
    points = ((job.id, number, to_json(point)) for number, point in enumerate(plan.points))
    store.db.executemany("INSERT INTO points (job, number, point) VALUES (?, ?, ?)", points)
    distinct_pools = dict.fromkeys(run.pool for run in submitted.runs)
    pools = ((job.id, number, to_json(sorted(pool))) for number, pool in enumerate(distinct_pools))
    store.db.executemany("INSERT INTO pools (job, number, devices) VALUES (?, ?, ?)", pools)
    blobs = {blob.sha256 for point in plan.points for blob in point.task.files.values()}
    store.db.executemany("INSERT INTO job_blobs (job, blob) VALUES (?, ?)", ((job.id, blob) for blob in blobs))
    _insert_runs(store, job.id, submitted.runs)
    store.rows("DELETE FROM claims WHERE job = ?", job.id)


def _pools(store: Store, job: str) -> list[frozenset[str]]:
    return [
        frozenset(from_json(row[0]))
        for row in store.rows("SELECT devices FROM pools WHERE job = ? ORDER BY number", job)
    ]


def _insert_runs(store: Store, job: str, runs: list[Placed]) -> None:
    pools = {pool: number for number, pool in enumerate(_pools(store, job))}
    store.db.executemany(
        "INSERT INTO runs (id, job, point, pool, repeat, device, follows) VALUES (?, ?, ?, ?, ?, ?, ?)",
        (
            (
                run.id,
                job,
                run.point,
                pools[run.pool],
                run.repeat,
                min(run.pool) if len(run.pool) == 1 else None,
                run.follows,
            )
            for run in runs
        ),
    )


def open_job_ids(store: Store, attached: bool) -> list[str]:
    query = f"SELECT id FROM jobs WHERE id IN (SELECT job FROM runs WHERE {OPEN}) AND attached = ? ORDER BY number"
    return [row["id"] for row in store.rows(query, attached)]


def cancel_attached(store: Store) -> None:
    """Cancels what a killed command left behind. The caller holds the home's lock."""
    for job in open_job_ids(store, attached=True):
        with store.transaction():
            apply(store, changes.JobCancelled(job))


def job_and_points(store: Store, job: str) -> tuple[OpenJob, list[Point]]:
    row = store.row("SELECT * FROM jobs WHERE id = ?", job)
    points = store.rows("SELECT point FROM points WHERE job = ? ORDER BY number", job)
    origin = JobOrigin(
        id=job,
        name=row["name"],
        owner=row["owner"],
        created=row["created"],
        runs=store.row(f"SELECT count(*) FROM runs WHERE job = ? AND {NO_PILOTS}", job)[0],
        tags=if_small(from_json(row["tags"])),
        spec=if_small(from_json(row["spec"])),
        gate=from_json(row["gate"]),
        attached=bool(row["attached"]),
    )
    info = OpenJob(job, row["owner"], row["priority"], bool(row["health_check"]), origin.attached, origin)
    return info, [serde.load(Point, from_json(point)) for (point,) in points]


def open_job(store: Store, job: str) -> tuple[OpenJob, list[OpenRun]]:
    """Reads a job back with its queued and running runs, for the scheduler."""
    info, points = job_and_points(store, job)
    pools = _pools(store, job)
    query = f"""SELECT *, (SELECT id FROM attempts WHERE id = attempt AND state IN ('running', 'lost')) AS uncommitted
                FROM runs WHERE job = ? AND {OPEN} ORDER BY number"""
    runs = []
    for row in store.rows(query, job):
        placed = Placed(row["id"], row["point"], pools[row["pool"]], row["repeat"], bool(row["follows"]))
        run = OpenRun.new(placed, points[placed.point])
        running = row["state"] == "running"
        runs.append(
            replace(run, tries=row["tries"], attempt=row["uncommitted"], device=row["device"] or "", running=running)
        )
    return info, runs


def requeue(store: Store, job: str, resume: bool) -> set[str]:
    """Queues a job's failed runs again, or to `resume` it those that it was not to blame for. Returns their ids."""
    which = "state = 'cancelled' OR json_extract(error, '$.fault') = 'lab'" if resume else "state = 'failed'"
    # A failed pilot stays so, or its cell's length would change. A run that was lost with the index has no devices.
    chosen = f"""FROM runs WHERE job = ? AND ({which}) AND ({NO_PILOTS} OR state = 'cancelled')
                 AND pool NOT IN (SELECT number FROM pools WHERE pools.job = runs.job AND devices = '[]')"""
    ids = {row["id"] for row in store.rows(f"SELECT id {chosen}", job)}
    store.rows(f"UPDATE attempts SET state = 'retried' WHERE state = 'counted' AND run IN (SELECT id {chosen})", job)
    as_new = "state = 'queued', tries = 0, error = NULL, result = NULL, started = NULL, ended = NULL"
    store.rows(f"UPDATE runs SET {as_new} WHERE id IN (SELECT id {chosen})", job)
    return ids


def is_open(store: Store, run: str) -> bool:
    return store.row(f"SELECT 1 FROM runs WHERE id = ? AND {OPEN}", run) is not None


def unread(store: Store, job: str | None = None) -> list[tuple[str, str]]:
    """Lists the attempts, each with its journal, whose runs failed only because the journal could not be read."""
    query = """SELECT attempts.id, journal FROM unread CROSS JOIN attempts ON attempts.id = unread.attempt
               JOIN runs ON runs.id = run WHERE attempts.state = 'counted' AND job = coalesce(?, job)"""
    return [(row[0], row[1]) for row in store.rows(query, job)]


def settle_unread(
    store: Store, attempt: str, error: RunError | None, result: dict[str, Any], ended: float | None
) -> bool:
    """Gives a run the result of its journal, unless it was retried meanwhile. Returns whether it has now succeeded."""
    store.rows("DELETE FROM unread WHERE attempt = ?", attempt)
    query = """SELECT run, job FROM attempts JOIN runs ON runs.id = run
               WHERE attempts.id = ? AND attempts.state = 'counted'"""
    if row := store.row(query, attempt):
        store.rows("UPDATE attempts SET error = ? WHERE id = ?", to_json(error), attempt)
        state: State = "failed" if error else "succeeded"
        apply(store, changes.RunChanged(row["run"], row["job"], state, error, result, ended))
    return bool(row) and not error


def agents(store: Store) -> Iterator[tuple[str, Capabilities]]:
    for row in store.rows("SELECT * FROM agents"):
        yield row["name"], serde.load(Capabilities, from_json(row["offer"]))


def device_statuses(store: Store) -> dict[str, DeviceStatus]:
    return {
        row["name"]: serde.load(DeviceStatus, from_json(row["standing"])) for row in store.rows("SELECT * FROM devices")
    }


def power_statuses(store: Store) -> dict[str, PowerStatus]:
    return {agent: serde.load(PowerStatus, from_json(status)) for agent, status in store.rows("SELECT * FROM power")}


def attempt(store: Store, attempt: str) -> dict[str, Any]:
    """Returns an attempt's device, job, run, point and repeat, and its journal's hash if that is committed."""
    query = """SELECT attempts.device, journal, job, run, point, repeat
               FROM attempts JOIN runs ON runs.id = run WHERE attempts.id = ?"""
    if not (row := store.row(query, attempt)):
        raise BadInput(f"the coordinator knows no attempt {attempt}", "not_found")
    return dict(row)
