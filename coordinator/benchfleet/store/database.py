"""The store's files, and its connections to the index."""

import contextlib
import json
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tenacity

from benchfleet_protocol import typed
from benchfleet_protocol.errors import LabError

from . import schema

INDEX = "store.db"
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False, default=typed.dump)


def to_json(value: Any) -> str | None:
    return None if value is None else _ENCODER.encode(value)


def from_json(text: str | None) -> Any:
    return None if text is None else json.loads(text)


class Store:
    """Any thread may read. Only one should write, and only while its process holds the home's lock."""

    def __init__(self, home: Path) -> None:
        self.home = home
        self.blobs, self.journals, self.incoming = home / "blobs", home / "journals", home / "incoming"
        self._local = threading.local()
        self._connections: list[sqlite3.Connection] = []
        try:
            home.mkdir(mode=0o700, parents=True, exist_ok=True)
            for folder in self.blobs, self.journals, self.incoming:
                folder.mkdir(exist_ok=True)
            self._open()
        except (OSError, sqlite3.Error, LabError) as error:
            self.close()
            raise LabError(f"cannot open the store in {home}: {error}") from None

    # Two commands may meet on a new home, and SQLite does not wait its turn when it changes the journal mode.
    @tenacity.retry(
        retry=tenacity.retry_if_exception_message(match=".*locked"),
        stop=tenacity.stop_after_delay(10),
        wait=tenacity.wait_random(0, 0.05),
        reraise=True,
    )
    def _open(self) -> None:
        if schema.version(self.db) != len(schema.MIGRATIONS):
            self.db.execute("PRAGMA journal_mode = WAL")
            with self.transaction():
                schema.migrate(self.db)

    @property
    def db(self) -> sqlite3.Connection:
        if not hasattr(self._local, "db"):
            db = sqlite3.connect(self.home / INDEX, timeout=30, isolation_level=None, check_same_thread=False)
            self._connections.append(db)
            db.row_factory = sqlite3.Row
            db.execute("PRAGMA synchronous = FULL")
            db.execute("PRAGMA foreign_keys = ON")
            self._local.db = db
        connection: sqlite3.Connection = self._local.db
        return connection

    def rows(self, query: str, *values: object) -> list[Any]:
        return self.db.execute(query, values).fetchall()

    def row(self, query: str, *values: object) -> Any:
        return next(iter(self.rows(query, *values)), None)

    @contextlib.contextmanager
    def transaction(self, write: bool = True) -> Iterator[None]:
        self.db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
        try:
            yield
            self.db.commit()
        except BaseException:
            self.db.rollback()
            raise

    def close(self) -> None:
        for connection in self._connections:
            connection.close()
