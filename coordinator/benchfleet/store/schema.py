"""The index's schema, as the steps that build it. Released steps never change: a new version is a new step."""

import sqlite3

from benchfleet_protocol.errors import LabError

_WORDS = """INSERT INTO job_words (rowid, words) SELECT number, name || ' ' || owner || ' ' || id || ' ' ||
            coalesce((SELECT group_concat(key || ' ' || value, ' ') FROM json_each(tags)), '') FROM jobs"""

MIGRATIONS = [
    [
        """CREATE TABLE jobs (
            number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, name TEXT NOT NULL, owner TEXT NOT NULL,
            created REAL NOT NULL, tags TEXT NOT NULL, spec TEXT NOT NULL, priority INTEGER NOT NULL,
            health_check INTEGER NOT NULL, attached INTEGER NOT NULL)""",
        """CREATE TABLE points (
            job TEXT REFERENCES jobs (id) ON DELETE CASCADE, number INTEGER, point TEXT NOT NULL,
            PRIMARY KEY (job, number))""",
        """CREATE TABLE pools (
            job TEXT REFERENCES jobs (id) ON DELETE CASCADE, number INTEGER, devices TEXT NOT NULL,
            PRIMARY KEY (job, number))""",
        "CREATE TABLE job_blobs (job TEXT REFERENCES jobs (id) ON DELETE CASCADE, blob TEXT, PRIMARY KEY (job, blob))",
        """CREATE TABLE runs (
            number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE,
            job TEXT NOT NULL REFERENCES jobs (id) ON DELETE CASCADE, point INTEGER NOT NULL,
            pool INTEGER NOT NULL, repeat INTEGER NOT NULL, device TEXT, state TEXT NOT NULL DEFAULT 'queued',
            tries INTEGER NOT NULL DEFAULT 0, attempt TEXT, error TEXT, result TEXT)""",
        "CREATE INDEX runs_by_job ON runs (job, state)",
        "CREATE INDEX open_runs ON runs (job) WHERE state IN ('queued', 'running')",
        """CREATE TABLE attempts (
            number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE,
            run TEXT NOT NULL REFERENCES runs (id) ON DELETE CASCADE, device TEXT NOT NULL, labels TEXT NOT NULL,
            state TEXT NOT NULL, error TEXT, journal TEXT, size INTEGER)""",
        "CREATE INDEX attempts_by_run ON attempts (run)",
        "CREATE TABLE aliases (alias TEXT PRIMARY KEY, job TEXT NOT NULL REFERENCES jobs (id))",
        "CREATE TABLE claims (job TEXT, blob TEXT, time REAL NOT NULL, PRIMARY KEY (job, blob))",
        "CREATE TABLE agents (name TEXT PRIMARY KEY, offer TEXT NOT NULL)",
        "CREATE TABLE devices (name TEXT PRIMARY KEY, standing TEXT NOT NULL)",
        """CREATE TABLE keys (
            key TEXT PRIMARY KEY, name TEXT NOT NULL, role TEXT NOT NULL, created REAL NOT NULL, revoked REAL)""",
        "CREATE UNIQUE INDEX live_names ON keys (name) WHERE revoked IS NULL",
        """CREATE TABLE invitations (
            key TEXT PRIMARY KEY, role TEXT NOT NULL, uses INTEGER NOT NULL, expires REAL NOT NULL, replaces TEXT,
            by TEXT NOT NULL)""",
    ],
    [
        "ALTER TABLE jobs ADD COLUMN gate TEXT",
        "ALTER TABLE runs ADD COLUMN follows INTEGER NOT NULL DEFAULT 0",
        "CREATE INDEX jobs_by_name ON jobs (name, number)",
    ],
    [
        "CREATE TABLE small_journals (sha256 TEXT PRIMARY KEY, data BLOB NOT NULL)",
    ],
    [
        """CREATE TABLE explanations (
            id TEXT PRIMARY KEY, job TEXT NOT NULL REFERENCES jobs (id) ON DELETE CASCADE, document TEXT NOT NULL)""",
        "CREATE INDEX explanations_by_job ON explanations (job)",
    ],
    [
        "CREATE TABLE unread (attempt TEXT PRIMARY KEY REFERENCES attempts (id) ON DELETE CASCADE)",
        "CREATE TABLE trash (folder TEXT, name TEXT, PRIMARY KEY (folder, name))",
        "CREATE INDEX blobs_in_use ON job_blobs (blob)",
    ],
    [
        "ALTER TABLE runs ADD COLUMN started REAL",
        "ALTER TABLE runs ADD COLUMN ended REAL",
        "CREATE TABLE power (agent TEXT PRIMARY KEY, status TEXT NOT NULL)",
    ],
    [
        "ALTER TABLE explanations RENAME TO searches",
        "ALTER TABLE searches ADD COLUMN kind TEXT NOT NULL DEFAULT 'explain'",
    ],
    [
        """CREATE TABLE audit (
            number INTEGER PRIMARY KEY, at REAL NOT NULL, by TEXT NOT NULL, action TEXT NOT NULL,
            subject TEXT NOT NULL, detail TEXT NOT NULL)""",
        "ALTER TABLE jobs ADD COLUMN source TEXT",
        "CREATE INDEX runs_by_end ON runs (ended, job) WHERE ended IS NOT NULL",
        "CREATE INDEX aliases_by_job ON aliases (job)",
        "CREATE VIRTUAL TABLE job_words USING fts5 (words, prefix = '1 2 3')",
        _WORDS,
        f"CREATE TRIGGER job_added AFTER INSERT ON jobs BEGIN {_WORDS} WHERE number = new.number; END",
        "CREATE TRIGGER job_deleted AFTER DELETE ON jobs BEGIN DELETE FROM job_words WHERE rowid = old.number; END",
        f"""CREATE TRIGGER job_changed AFTER UPDATE ON jobs BEGIN
            DELETE FROM job_words WHERE rowid = old.number; {_WORDS} WHERE number = new.number; END""",
    ],
]


def version(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


def migrate(connection: sqlite3.Connection) -> None:
    """Brings the index up to date. Call it in a transaction, so that an upgrade happens whole or not at all."""
    current = version(connection)
    if current > len(MIGRATIONS):
        raise LabError(
            f"this store has format {current}, and this benchfleet reads up to {len(MIGRATIONS)}; upgrade it",
            "version_mismatch",
        )
    for step in MIGRATIONS[current:]:
        for statement in step:  # one by one, since `executescript` would commit
            connection.execute(statement)
    connection.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
