"""The store's files, and its connections to the index."""

import contextlib
import errno
import json
import os
import shutil
import sqlite3
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tenacity

from benchfleet_protocol import serde
from benchfleet_protocol.errors import Code, LabError
from benchfleet_protocol.util import scratch

from . import disk, schema

INDEX = "store.db"
JOURNALS = "journals"
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False, default=serde.dump)


def to_json(value: Any) -> str | None:
    return None if value is None else _ENCODER.encode(value)


def from_json(text: str | None) -> Any:
    return None if text is None else json.loads(text)


def is_corrupt(error: BaseException) -> bool:
    return type(error) is sqlite3.DatabaseError  # its subclasses are for what is wrong with a statement or the disk


def error_code(error: BaseException) -> Code | None:
    """Returns the code for an error of SQLite or the disk, if one fits."""
    if isinstance(error, LabError):
        return error.code
    if is_corrupt(error):
        return "damaged"
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "disk is full" in str(error):
        return "disk_full"
    return None


def explain(error: BaseException) -> str:
    """Returns a message for an error of the store, with what to do about it."""
    reason = getattr(error, "strerror", None) or str(error)
    if is_corrupt(error):
        return f"{INDEX} is damaged ({reason}); restore a backup, or run `benchfleet store rebuild`"
    if error_code(error) == "disk_full":
        return f"{reason}; `benchfleet store gc` makes room"
    return reason


def is_read_only(home: Path) -> bool:
    return any(path.exists() and not os.access(path, os.W_OK) for path in (home, home / INDEX))


class Store:
    """The index and the folders of one home.

    Any thread may read. Only one should write, and only while its process holds the home's lock.
    """

    def __init__(self, home: Path) -> None:
        self.home = home
        self.read_only = is_read_only(home)
        self.blobs = home / "blobs"
        self.journals = home / JOURNALS
        self.incoming = home / "incoming"  # unfinished uploads
        self._local = threading.local()
        self._connections: list[sqlite3.Connection] = []
        self._scratch = contextlib.ExitStack()
        self._uri = (home / INDEX).absolute().as_uri()
        try:
            if self.read_only:
                self._open_read_only()
            else:
                self._open_writable()
        except (OSError, sqlite3.Error, LabError) as error:
            self.close()
            if disk.is_full(home):
                remedy = "its disk is full, and `benchfleet store gc --yes` makes room"
                raise LabError(f"cannot open the store in {home}: {error}; {remedy}", "disk_full") from None
            raise LabError(f"cannot open the store in {home}: {explain(error)}", error_code(error)) from None

    def require_writable(self) -> None:
        if self.read_only:
            raise LabError(f"{self.home} is read-only", "read_only")

    def _open_writable(self) -> None:
        self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        disk.make_room_to_open(self.home)
        for folder in self.blobs, self.journals, self.incoming:
            folder.mkdir(exist_ok=True)
        self._migrate()
        self._uri += "?mode=rw"  # should the file be deleted, a new thread must not make an empty one

    def _open_read_only(self) -> None:
        """Opens the index in place, or a copy if it has to be migrated or its log replayed, since both write."""
        log = self.home / f"{INDEX}-wal"
        self._uri += "?mode=ro&immutable=1"
        if (log.exists() and log.stat().st_size) or not (self.home / INDEX).exists() or self._is_old():
            self.close()
            folder = self._scratch.enter_context(scratch.folder())
            for path in filter(Path.exists, (self.home / INDEX, log)):
                shutil.copyfile(path, folder / path.name)
            self._uri = (folder / INDEX).as_uri()
            self._migrate()
            self._uri += "?mode=ro"
            self.db.execute("PRAGMA query_only = ON")

    def _is_old(self) -> bool:
        return schema.version(self.db) != len(schema.MIGRATIONS)

    # Two commands may meet on a new home, and SQLite does not wait its turn when it changes the journal mode.
    @tenacity.retry(
        retry=tenacity.retry_if_exception_message(match=".*locked"),
        stop=tenacity.stop_after_delay(10),
        wait=tenacity.wait_random(0, 0.05),
        reraise=True,
    )
    def _migrate(self) -> None:
        if self._is_old():
            self.db.execute("PRAGMA auto_vacuum = INCREMENTAL")  # on an index that has tables, at its next VACUUM
            self.db.execute("PRAGMA journal_mode = WAL")
            with self.transaction():
                schema.migrate(self.db)

    @property
    def db(self) -> sqlite3.Connection:
        """The calling thread's own connection."""
        if not hasattr(self._local, "db"):
            db = sqlite3.connect(self._uri, timeout=30, isolation_level=None, check_same_thread=False, uri=True)
            self._connections.append(db)
            db.row_factory = sqlite3.Row
            db.execute("PRAGMA synchronous = FULL")
            db.execute("PRAGMA foreign_keys = ON")
            db.execute("PRAGMA secure_delete = OFF")  # or deleting would take as much room as it frees
            self._local.db = db
        connection: sqlite3.Connection = self._local.db
        return connection

    def rows(self, query: str, *values: object) -> list[Any]:
        """Runs a statement, and returns all its rows."""
        return self.db.execute(query, values).fetchall()

    def row(self, query: str, *values: object) -> Any:
        """Runs a statement, and returns its first row or None."""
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

    def fill_reserve(self, greedy: bool = False) -> None:
        """Grows the disk reserve to fit the largest file that `store gc` may have to rewrite."""
        with contextlib.suppress(OSError, sqlite3.Error):
            largest_journal = self.row("SELECT coalesce(max(size), 0) FROM attempts")[0]
            disk.fill_reserve(self.home, max(largest_journal, (self.home / INDEX).stat().st_size), greedy)

    def close(self) -> None:
        while self._connections:
            self._connections.pop().close()
        self._local = threading.local()
        self._scratch.close()

    def is_deleted(self) -> bool:
        """Tells whether the index was deleted while it was open."""
        return not os.path.exists(self.home / INDEX)

    def write_back(self) -> str:
        """Saves an index that was deleted, from the connection that still has it open. Returns what became of it."""
        disk.release_reserve(self.home)
        try:
            with scratch.folder(self.home) as folder:
                self._copy_to(folder / INDEX)
                self.close()
                for suffix in "-wal", "-shm":
                    (self.home / f"{INDEX}{suffix}").unlink(missing_ok=True)
                (folder / INDEX).replace(self.home / INDEX)
            return "It is written back; start the coordinator again"
        except (OSError, sqlite3.Error) as error:
            failed = f"It cannot be written back ({getattr(error, 'strerror', None) or error})"
        with contextlib.suppress(OSError, sqlite3.Error):
            self._copy_to(path := Path(tempfile.mkdtemp(prefix="benchfleet-index-"), INDEX))
            return f"{failed}, but there is a copy at {path}; make room, and move it into the home"
        return f"{failed}; restore a backup, or run `benchfleet store rebuild`"

    def _copy_to(self, path: Path) -> None:
        with contextlib.closing(sqlite3.connect(path)) as copy:
            self.db.backup(copy)
