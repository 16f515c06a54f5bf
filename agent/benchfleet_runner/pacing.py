"""The timing pass of every engine when queries come at a fixed rate. Runs on Python 3.5.

A query's response counts from when it was due, so a stall is charged to all that queued behind it.
"""

import gc
import math
import struct
import time
from array import array
from collections import deque
from typing import TYPE_CHECKING, Any, Callable, Dict, List, NamedTuple, Optional, Sequence  # noqa: F401

from .recorder import REPORT_EVERY_NS, Recorder

if TYPE_CHECKING:
    from .request import Timing

BUFFER_ROWS = 1 << 15
SPIN_NS = 200000  # a sleep overshoots by about half of this
PATIENCE_NS = 10 * 10**9  # a run with a duration gives up once it has taken twice that, and this

# A server takes one query at a time. `finish` waits for it, and returns the start and duration of each phase.
Server = NamedTuple(
    "Server", [("start", Callable[[], None]), ("finish", Callable[[], List[int]]), ("core", Optional[str])]
)


def now_ns() -> int:
    return round(time.perf_counter() * 1e9)


def measure(servers: Sequence[Server], phases: List[str], origin_ns: int, timing: "Timing", recorder: Recorder) -> int:
    """Gives queries to the servers in turn, writes the trace, and returns the iterations measured."""
    gc.disable()
    try:
        loop = _Loop(servers, phases, origin_ns, timing, recorder)
        loop.warm_up(round(timing["warmup_s"] * 1e9))
        return loop.run(may_give_up=bool(timing["duration_s"]))
    finally:
        gc.enable()


class _Loop:
    def __init__(
        self, servers: Sequence[Server], phases: List[str], origin_ns: int, timing: "Timing", recorder: Recorder
    ) -> None:
        self._servers = servers
        self._origin_ns = origin_ns
        self._recorder = recorder
        self._period_ns = 1e9 / timing["rate"]
        self._due = max(timing["iterations"], math.ceil(round(timing["duration_s"] * timing["rate"], 6)))
        self._cores = sorted({server.core for server in servers if server.core})
        deadline_ns = round(timing["deadline_s"] * 1e9)
        pace = {"period_ns": round(self._period_ns), "deadline_ns": deadline_ns, "due": self._due}
        self._header = {"phases": phases + ["response"], "origin_ns": origin_ns, "pace": pace}  # type: Dict[str, Any]
        if self._cores:
            self._header["cores"] = self._cores
        self._width = 2 * len(phases) + (3 if self._cores else 2)
        self._rows = array("q")
        self._gap = [0, 0]
        self._pending = deque()  # type: Any
        self._quickest_ns = [math.inf] * len(servers)
        self._started = self._response_ns = 0

    def warm_up(self, duration_ns: int) -> None:
        """Runs queries back to back, one at a time, which also tells how long each of several servers takes."""
        end_ns = now_ns() + duration_ns
        least = len(self._servers) if self._servers[1:] else 0
        while now_ns() < end_ns or self._started < least:
            self._start(now_ns())
            self._collect()
            if len(self._rows) >= BUFFER_ROWS * self._width:
                self._write(warmup=True)
        self._write(warmup=True)
        self._response_ns = 0

    def run(self, may_give_up: bool) -> int:
        first_ns = reported_ns = now_ns()
        for index in range(self._due):
            due_ns = first_ns + round(index * self._period_ns)
            # A wait cannot be broken off, so with a server to spare we wait only for what should end before then.
            while self._pending and (
                len(self._pending) == len(self._servers) or self._expected_ns() <= max(due_ns, now_ns())
            ):
                self._collect()
            if len(self._rows) >= BUFFER_ROWS * self._width:
                delay_ns = self._pause(due_ns)
                first_ns, due_ns = first_ns + delay_ns, due_ns + delay_ns
            if may_give_up and index and now_ns() - first_ns > 2 * self._due * self._period_ns + PATIENCE_NS:
                break
            if now_ns() - reported_ns >= REPORT_EVERY_NS and index > len(self._pending):
                reported_ns, done = now_ns(), index - len(self._pending)
                self._recorder.write("progress", iterations=done, mean_ms=self._response_ns / done / 1e6)
            _wait_until(due_ns)
            self._start(due_ns)
        else:
            index = self._due
        self._drain()
        self._write(warmup=False)
        return index

    def _start(self, due_ns: int) -> None:
        number = self._started % len(self._servers)
        self._started += 1
        self._pending.append((number, due_ns, now_ns()))
        self._servers[number].start()

    def _expected_ns(self) -> Any:
        """Returns the earliest time at which the oldest pending query should end."""
        number, _, started_ns = self._pending[0]
        return started_ns + self._quickest_ns[number]

    def _collect(self) -> None:
        number, due_ns, started_ns = self._pending.popleft()
        server = self._servers[number]
        row, ended_ns = server.finish(), now_ns()
        self._quickest_ns[number] = min(self._quickest_ns[number], ended_ns - started_ns)
        self._response_ns += ended_ns - due_ns
        self._rows.extend(row + [due_ns - self._origin_ns, ended_ns - due_ns])
        if server.core:
            self._rows.append(self._cores.index(server.core))

    def _drain(self) -> None:
        while self._pending:
            self._collect()

    def _pause(self, due_ns: int) -> int:
        """Writes the buffer out. Returns how long that held the next query up, which is not the engine's doing."""
        paused_ns = max(now_ns(), due_ns)
        self._drain()
        self._write(warmup=False)
        self._gap = [due_ns - self._origin_ns, max(now_ns() - paused_ns, 0)]
        return self._gap[1]

    def _write(self, warmup: bool) -> None:
        rows = len(self._rows) // self._width
        columns = (struct.pack("<{}q".format(rows), *self._rows[at :: self._width]) for at in range(self._width))
        if rows:
            self._recorder.write("trace", b"".join(columns), rows=rows, warmup=warmup, gap=self._gap, **self._header)
        del self._rows[:]


def _wait_until(due_ns: int) -> None:
    left_ns = due_ns - now_ns()
    if left_ns > SPIN_NS:
        time.sleep((left_ns - SPIN_NS) / 1e9)
    while now_ns() < due_ns:
        pass
