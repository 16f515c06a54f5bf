"""The lock by which the agents of one host take turns."""

import contextlib
import fcntl
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from benchfleet_protocol.util.files import try_lock
from benchfleet_runner.faults import Fault

from . import orphans
from .waiting import locked

LOCK_WAIT_S = 3600.0
ORPHANS_EVERY_S = 5.0


class HostLock:
    """One agent's hold on its host, which all its running attempts share.

    Runs of two agents never overlap, so an agent knows all the neighbours that its runs have.
    """

    def __init__(self) -> None:
        shared = "/run/lock" if os.access("/run/lock", os.W_OK) else tempfile.gettempdir()
        self._folder = Path(os.environ.get("BENCHFLEET_LOCK_DIR") or shared)
        self._file: IO[bytes] | None = None
        self._holders = 0
        self._counting = threading.Lock()
        self._queue = threading.Lock()  # so that this agent's attempts do not take each other for another agent

    @contextlib.contextmanager
    def hold(self, pause: Callable[[float], None]) -> Iterator[IO[bytes]]:
        """Yields the locked file, and calls `pause` for as long as another agent has it or is next in line."""
        deadline = time.monotonic() + LOCK_WAIT_S

        def wait_for(name: str, take: Callable[[Path], IO[bytes] | None]) -> IO[bytes]:
            next_sweep = 0.0
            while not (lock := take(self._folder / name)):
                if time.monotonic() > next_sweep:  # the holder may be a program whose agent was killed
                    orphans.kill_abandoned()
                    next_sweep = time.monotonic() + ORPHANS_EVERY_S
                if time.monotonic() > deadline:
                    raise Fault(f"another process has held {self._folder / name} for an hour", "lab")
                pause(0.02)
            return lock

        # Whoever waits holds the first lock, so an agent with a long sweep cannot keep or retake the second.
        with locked(self._queue, pause), wait_for("benchfleet-next.lock", try_lock):
            file = wait_for("benchfleet-host.lock", self._join)
        try:
            yield file
        finally:
            self._leave(file)

    def _join(self, path: Path) -> IO[bytes] | None:
        with self._counting:
            self._file = self._file or try_lock(path)
            self._holders += bool(self._file)
            return self._file

    def _leave(self, file: IO[bytes]) -> None:
        with self._counting:
            self._holders -= 1
            if not self._holders:
                self._file = None
                with file:
                    fcntl.flock(file, fcntl.LOCK_UN)  # closing would leave it with any child that could not be killed
