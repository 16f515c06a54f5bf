"""The durable side of the scheduler: its changes written down, and its state read back."""

from collections.abc import Iterator
from typing import Any

from benchfleet_protocol import serde
from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.messages import Capabilities
from benchfleet_protocol.requests import Point

from ..results import RunError
from . import changes
from .changes import Change, DeviceStatus, OpenJob, OpenRun, Placed
from .database import Store, from_json, to_json
from .origin import JobOrigin, RunOrigin, if_small

OPEN = "state IN ('queued', 'running')"


def apply(store: Store, change: Change) -> None:
    match change:
        case changes.JobSubmitted():
            _insert_job(store, change)
        case changes.RunsAdded(job, runs):
            _insert_runs(store, job, runs)
        case changes.JobCancelled(job):
            running = "SELECT attempt FROM runs WHERE job = ? AND state = 'running'"
            store.rows(f"UPDATE attempts SET state = 'superseded' WHERE id IN ({running})", job)
            store.rows(f"UPDATE runs SET state = 'cancelled' WHERE job = ? AND {OPEN}", job)
        case changes.AttemptStarted(attempt, run, device, labels):
            insert = "INSERT INTO attempts (id, run, device, labels, state) VALUES (?, ?, ?, ?, 'running')"
            store.rows(insert, attempt, run, device, to_json(labels))
            update = "UPDATE runs SET state = 'running', attempt = ?, device = ?, tries = tries + 1 WHERE id = ?"
            store.rows(update, attempt, device, run)
        case changes.AttemptChanged(attempt, state, error, journal):
            committed = (journal.sha256, journal.size) if journal else (None, None)
            update = "UPDATE attempts SET state = ?, error = ?, journal = ?, size = ? WHERE id = ?"
            store.rows(update, state, to_json(error), *committed, attempt)
        case changes.JournalKept(sha256, data):
            store.rows("INSERT OR REPLACE INTO small_journals VALUES (?, ?)", sha256, data)
        case changes.JournalUnread(attempt):
            store.rows("INSERT OR IGNORE INTO unread SELECT id FROM attempts WHERE id = ?", attempt)
        case changes.RunChanged(run, _, state, error, result):
            update = "UPDATE runs SET state = ?, error = ?, result = ? WHERE id = ?"
            store.rows(update, state, to_json(error), to_json(result), run)
        case changes.AgentChanged(name, capabilities):
            store.rows("INSERT OR REPLACE INTO agents VALUES (?, ?)", name, to_json(capabilities))
        case changes.DeviceChanged(name, standing):
            store.rows("INSERT OR REPLACE INTO devices VALUES (?, ?)", name, to_json(standing))


def _insert_job(store: Store, submitted: changes.JobSubmitted) -> None:
    job, plan, many = submitted.job, submitted.plan, store.db.executemany
    described = job.id, plan.name, job.owner, submitted.time, to_json(plan.tags), to_json(plan.spec)
    store.rows(
        "INSERT INTO jobs VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        *described,
        job.priority,
        job.health_check,
        job.attached,
        to_json(plan.gate),
    )
    pools = {pool: number for number, pool in enumerate(dict.fromkeys(run.pool for run in submitted.runs))}
    blobs = {blob.sha256 for point in plan.points for blob in point.task.files.values()}
    many("INSERT INTO points VALUES (?, ?, ?)", ((job.id, n, to_json(point)) for n, point in enumerate(plan.points)))
    many("INSERT INTO pools VALUES (?, ?, ?)", ((job.id, n, to_json(sorted(pool))) for pool, n in pools.items()))
    many("INSERT INTO job_blobs VALUES (?, ?)", ((job.id, blob) for blob in blobs))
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
    row, stored = (
        store.row("SELECT * FROM jobs WHERE id = ?", job),
        store.rows("SELECT point FROM points WHERE job = ? ORDER BY number", job),
    )
    count, attached = store.row("SELECT count(*) FROM runs WHERE job = ?", job)[0], bool(row["attached"])
    tags, spec, gate = (from_json(row[key]) for key in ("tags", "spec", "gate"))
    origin = JobOrigin(job, row["name"], row["owner"], row["created"], count, tags, if_small(spec), gate, attached)
    about = OpenJob(job, row["owner"], row["priority"], bool(row["health_check"]), attached, origin)
    return about, [serde.load(Point, from_json(each[0])) for each in stored]


def open_job(store: Store, job: str) -> tuple[OpenJob, list[OpenRun]]:
    (about, points), pools = job_and_points(store, job), _pools(store, job)
    query = f"""SELECT *, (SELECT id FROM attempts WHERE id = attempt AND state IN ('running', 'lost')) AS unsealed
                FROM runs WHERE job = ? AND {OPEN} ORDER BY number"""
    runs = []
    for run in store.rows(query, job):
        point, running = points[run["point"]], run["state"] == "running"
        latest = run["tries"], run["unsealed"], run["device"] or "", running, bool(run["follows"])
        origin = RunOrigin(run["id"], run["point"], run["repeat"], bool(run["follows"]), point.case, point.params)
        runs.append(OpenRun(run["id"], point.task, pools[run["pool"]], point.wait_s, *latest, origin))
    return about, runs


def requeue_failed(store: Store, job: str) -> set[str]:
    """Returns the runs' ids."""
    # A run that was lost with the index has no devices.
    failed = """FROM runs WHERE job = ? AND state = 'failed'
                AND pool NOT IN (SELECT number FROM pools WHERE pools.job = runs.job AND devices = '[]')"""
    ids = {row["id"] for row in store.rows(f"SELECT id {failed}", job)}
    store.rows(f"UPDATE attempts SET state = 'retried' WHERE state = 'counted' AND run IN (SELECT id {failed})", job)
    store.rows(
        f"UPDATE runs SET state = 'queued', tries = 0, error = NULL, result = NULL WHERE id IN (SELECT id {failed})",
        job,
    )
    return ids


def is_open(store: Store, run: str) -> bool:
    return store.row(f"SELECT 1 FROM runs WHERE id = ? AND {OPEN}", run) is not None


def unread(store: Store, job: str | None = None) -> list[tuple[str, str]]:
    """Lists the attempts, each with its journal, whose runs failed only because the journal could not be read."""
    query = """SELECT attempts.id, journal FROM unread CROSS JOIN attempts ON attempts.id = unread.attempt
               JOIN runs ON runs.id = run WHERE attempts.state = 'counted' AND job = coalesce(?, job)"""
    return [(row[0], row[1]) for row in store.rows(query, job)]


def settle_unread(store: Store, attempt: str, error: RunError | None, result: dict[str, Any]) -> bool:
    """Gives a run the result of its journal, unless it was retried meanwhile. Returns whether it has now succeeded."""
    store.rows("DELETE FROM unread WHERE attempt = ?", attempt)
    query = """SELECT run, job FROM attempts JOIN runs ON runs.id = run
               WHERE attempts.id = ? AND attempts.state = 'counted'"""
    if row := store.row(query, attempt):
        store.rows("UPDATE attempts SET error = ? WHERE id = ?", to_json(error), attempt)
        apply(store, changes.RunChanged(row["run"], row["job"], "failed" if error else "succeeded", error, result))
    return bool(row) and not error


def agents(store: Store) -> Iterator[tuple[str, Capabilities]]:
    for row in store.rows("SELECT * FROM agents"):
        yield row["name"], serde.load(Capabilities, from_json(row["offer"]))


def standings(store: Store) -> dict[str, DeviceStatus]:
    return {
        row["name"]: serde.load(DeviceStatus, from_json(row["standing"])) for row in store.rows("SELECT * FROM devices")
    }


def attempt(store: Store, attempt: str) -> dict[str, Any]:
    query = "SELECT attempts.device, journal, job, run FROM attempts JOIN runs ON runs.id = run WHERE attempts.id = ?"
    if not (row := store.row(query, attempt)):
        raise BadInput(f"the coordinator knows no attempt {attempt}")
    return dict(row)
