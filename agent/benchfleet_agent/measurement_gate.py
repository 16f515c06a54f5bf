"""Keeps an attempt's transfers out of its own measurements."""

import contextlib
import threading
from collections.abc import Iterator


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
