"""Keeps track of which of an agent's attempts overlap."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

from .cpus import Cpus


@dataclass(eq=False)
class Neighbours:
    """The other attempts that one has met so far: the most at one time, and all the CPUs that they could use."""

    count: int = 0
    cpus: set[int] = field(default_factory=set)


class Occupancy:
    """The attempts that are active on this agent, from fetching their files to delivering their journals."""

    def __init__(self) -> None:
        self._active: dict[Neighbours, Cpus] = {}
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def enter(self, cpus: Cpus) -> Iterator[Neighbours]:
        """Counts an attempt on these CPUs as active, and yields its neighbours, which are kept up to date."""
        neighbours = Neighbours()
        with self._lock:
            for other, its_cpus in self._active.items():
                other.cpus |= cpus
                neighbours.cpus |= its_cpus
            self._active[neighbours] = cpus
            for each in self._active:
                each.count = max(each.count, len(self._active) - 1)
        try:
            yield neighbours
        finally:
            with self._lock:
                del self._active[neighbours]
