"""Keeps a measurement undisturbed, by a lock on the host and by pausing the agent's own transfers."""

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

LOCK_WAIT_S = 3600.0
ORPHANS_EVERY_S = 5.0


class MeasurementGate:
    """A lock by which bulk transfers and measuring take turns.

    Measuring has priority: a transfer ends its chunk and waits.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._measuring = self._bulk = 0

    def wanted(self) -> bool:
        """Returns whether a measurement is running or waiting, so that transfers should stop."""
        return self._measuring > 0

    @contextlib.contextmanager
    def bulk(self) -> Iterator[None]:
        """Waits until no measurement is running or waiting, and holds new ones back meanwhile."""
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
        """Waits for the transfers in progress, and holds new ones back meanwhile."""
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
        next_sweep = 0.0
        while not (lock := try_lock(folder / name)):
            if time.monotonic() > next_sweep:  # the holder may be a program whose agent was killed
                orphans.kill_abandoned()
                next_sweep = time.monotonic() + ORPHANS_EVERY_S
            if time.monotonic() > deadline:
                raise Fault(f"another process has held {folder / name} for an hour", "lab")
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
