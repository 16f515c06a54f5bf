"""How other threads hand work to a loop that sleeps in poll."""

import contextlib
import socket
from collections import deque
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class Mailbox(Generic[T]):
    """A queue with a descriptor, which becomes readable ("rings") when an item is put in."""

    def __init__(self) -> None:
        self._items: deque[T] = deque()
        self._rung = False
        self._bell, self._ringer = socket.socketpair()
        self._bell.setblocking(False)
        self._ringer.setblocking(False)

    def fileno(self) -> int:
        return self._bell.fileno()

    def put(self, item: T, ring: bool = True) -> None:
        """Adds an item. It takes no lock, so a signal handler may call it. The loop's own thread need not ring."""
        self._items.append(item)
        if ring and not self._rung:
            self._rung = True
            with contextlib.suppress(OSError):  # already ringing, or closed
                self._ringer.send(b"!")

    def drain(self, rung: bool = True) -> Iterator[T]:
        """Yields the waiting items. `rung` says whether poll found the descriptor readable."""
        if rung:
            with contextlib.suppress(BlockingIOError):
                self._bell.recv(1 << 16)
            self._rung = False  # before the items are taken, so that none is left without a ring
        while self._items:
            yield self._items.popleft()

    def close(self) -> None:
        self._bell.close()
        self._ringer.close()
