"""What keeps a measurement undisturbed: the lock on the host, and the agent's own silence."""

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

from . import orphans
from .outcome import Failure

LOCK_WAIT_S, ORPHANS_EVERY_S = 3600.0, 5.0


class MeasurementGate:
    """Bulk work and measuring take turns. Measuring goes first: bulk work ends its chunk and waits."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._measuring = self._bulk = 0

    def wanted(self) -> bool:
        return self._measuring > 0

    @contextlib.contextmanager
    def bulk(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._measuring)
            self._bulk += 1
        try:
            yield
        finally:
            with self._changed:
                self._bulk -= 1
                self._changed.notify_all()

    @contextlib.contextmanager
    def measuring(self) -> Iterator[None]:
        with self._changed:
            self._measuring += 1
            self._changed.wait_for(lambda: not self._bulk)
        try:
            yield
        finally:
            with self._changed:
                self._measuring -= 1
                self._changed.notify_all()


@contextlib.contextmanager
def lock_host(pause: Callable[[float], None]) -> Iterator[IO[bytes]]:
    """Takes the lock that all agents on this host share, calling `pause` for as long as another has it."""
    shared = "/run/lock" if os.access("/run/lock", os.W_OK) else tempfile.gettempdir()
    folder = Path(os.environ.get("BENCHFLEET_LOCK_DIR") or shared)
    deadline = time.monotonic() + LOCK_WAIT_S

    def take(name: str) -> IO[bytes]:
        look_at = 0.0
        while not (lock := try_lock(folder / name)):
            if time.monotonic() > look_at:  # the holder may be a program whose agent was killed
                orphans.kill_abandoned()
                look_at = time.monotonic() + ORPHANS_EVERY_S
            if time.monotonic() > deadline:
                raise Failure("lab", f"another process has held {folder / name} for an hour")
            pause(0.02)
        return lock

    # Whoever waits holds the first lock, so an agent with a long sweep cannot take the second straight back.
    with take("benchfleet-next.lock"):
        host = take("benchfleet-host.lock")
    with host:
        try:
            yield host
        finally:
            fcntl.flock(host, fcntl.LOCK_UN)  # closing would leave it with any child that could not be killed
