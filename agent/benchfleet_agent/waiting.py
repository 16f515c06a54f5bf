"""Waits for a lock in a way that a stopped attempt can give up."""

import contextlib
import threading
from collections.abc import Callable, Iterator

POLL_S = 0.2


@contextlib.contextmanager
def locked(lock: threading.Lock, pause: Callable[[float], None]) -> Iterator[None]:
    """Holds the lock. While that is taken, `pause` is called several times a second, and may raise."""
    while not lock.acquire(timeout=POLL_S):
        pause(0)
    try:
        yield
    finally:
        lock.release()
