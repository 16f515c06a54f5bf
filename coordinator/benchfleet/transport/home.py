"""The files of a home that a client reads: the lock, the coordinator's endpoint, the login and the last job."""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from benchfleet_protocol.enrol import saved_credential
from benchfleet_protocol.errors import LabError
from benchfleet_protocol.keys import LOGIN, Credential
from benchfleet_protocol.util import scratch
from benchfleet_protocol.util.files import replacing, try_lock, write_private

from .unfinished import UnfinishedSearches


@dataclass(frozen=True)
class Serving:
    endpoint: str
    fleet: bool  # `benchfleet serve`, not a command's embedded coordinator


class Home:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.login_file = path / "login"
        self.unfinished = UnfinishedSearches(path)
        self._serving, self._last = path / "serving.json", path / "last.json"
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise LabError(
                f"cannot use {path} as benchfleet's home: {error.strerror}; set BENCHFLEET_HOME", "cannot_write"
            ) from None
        self.read_only = not os.access(path, os.W_OK)

    def login(self) -> Credential | None:
        if token := os.environ.get("BENCHFLEET_LOGIN"):
            return Credential.parse(token, LOGIN, "BENCHFLEET_LOGIN")
        return saved_credential(self.login_file)

    def announced(self) -> Serving | None:
        """Returns the coordinator that last announced itself here. It may have died since."""
        try:
            return Serving(**json.loads(self._serving.read_text()))
        except (OSError, ValueError, TypeError):
            return None

    def serving(self) -> Serving | None:
        """Returns the coordinator that is running on this home, if any."""
        if self.read_only:  # a copy of a home that was being served
            return None
        if self.announced() and (lock := self.lock()):
            lock.close()
        return self.announced()

    def lock(self) -> IO[bytes] | None:
        """Takes the lock if it is free, and clears up after a last holder that was killed."""
        if self.read_only:
            raise LabError(
                f"the home {self.path} is read-only, so it can only be read; set another BENCHFLEET_HOME", "read_only"
            )
        lock = try_lock(self.path / "lock")
        if lock and (dead := self.announced()):
            import sqlite3

            from ..store.database import Store
            from ..store.queue import cancel_attached

            self._serving.unlink()
            with contextlib.suppress(OSError):
                socket = Path(dead.endpoint.removeprefix("ipc://"))
                socket.unlink()
                socket.parent.rmdir()
            # Whoever opens the store next says what is wrong with it.
            with contextlib.suppress(LabError, sqlite3.Error), contextlib.closing(Store(self.path)) as store:
                cancel_attached(store)
        return lock

    @contextlib.contextmanager
    def announcing(self, serving: Serving) -> Iterator[None]:
        write_private(self._serving, json.dumps(vars(serving)))
        try:
            yield
        finally:
            self._serving.unlink(missing_ok=True)

    def remember(self, job: str | None, local: bool) -> None:
        """Saves the id that `last` means. None is for a refused job, so that an older one does not pass for it."""
        try:
            with replacing(self._last) as file:
                file.write(json.dumps([job, local]).encode())
        except OSError:  # the job is queued all the same
            scratch.remove(self._last)

    def last(self) -> tuple[str | None, bool] | None:
        """Returns the id of this client's last job, and whether it ran on this machine."""
        try:
            job, local = json.loads(self._last.read_text())
        except (OSError, ValueError, TypeError):
            return None
        return job, local
