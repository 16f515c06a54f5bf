"""The timing pass for engines whose call returns when the work is done."""

from __future__ import annotations

import gc
import time
from array import array
from typing import TYPE_CHECKING, Any, Callable, Protocol

import numpy as np

from . import pacing
from .recorder import REPORT_EVERY_NS, Recorder

if TYPE_CHECKING:
    from .request import Timing

BUFFER_ROWS = 1 << 16  # with four phases, the most that a record holds


class DeviceTimers(Protocol):
    """A device's own timers, which divide a call into phases."""

    @property
    def phases(self) -> tuple[str, ...]: ...

    def read(self) -> list[int]:
        """Returns each phase's start within the call that has just ended, and its duration, in ns."""


def measure(
    step: Callable[[], object],
    timing: Timing,
    recorder: Recorder,
    timers: DeviceTimers | None = None,
    in_gap: Callable[[], None] = lambda: None,
) -> int:
    """Calls `step` through the warm-up and the measurement, writes the trace, and returns the iterations measured.

    In a back-to-back run, `in_gap` is called whenever the trace is written, which is never timed.
    """
    if timing.get("rate"):
        return _fixed_rate(step, timing, recorder, timers)
    loop = _Loop(step, timing["idle_s"], recorder, timers, in_gap)
    gc.disable()  # a collection would be charged to whichever iteration it hit
    try:
        loop.run(timing["warmup_s"], 0, warmup=True)
        return loop.run(timing["duration_s"], timing["iterations"], warmup=False)
    finally:
        gc.enable()


def _fixed_rate(step: Callable[[], object], timing: Timing, recorder: Recorder, timers: DeviceTimers | None) -> int:
    clock = time.perf_counter_ns
    origin = clock()

    def call() -> list[int]:
        start = clock()
        step()
        row = [start - origin, clock() - start]
        for at, value in enumerate(timers.read() if timers else ()):
            row.append(value if at % 2 else value + row[0])
        return row

    phases = ["host", *timers.phases] if timers else ["compute"]
    return pacing.measure([pacing.Server(lambda: None, call, None)], phases, origin, timing, recorder)


def fill(
    step: Callable[[], object],
    stamps: array[int],
    rows: int,
    deadline: int,
    idle_s: float,
    after: Callable[[], None] | None = None,
) -> int:
    """Times up to `rows` calls, stopping after the one that passes `deadline`.

    Returns how many. This is the hot loop.
    """
    clock = time.perf_counter_ns
    for index in range(0, 2 * rows, 2):
        if idle_s:
            time.sleep(idle_s)
        start = clock()
        step()
        end = clock()
        stamps[index] = start
        stamps[index + 1] = end
        if after:
            after()
        if end >= deadline:
            return index // 2 + 1
    return rows


class _Loop:
    """The back-to-back loop.

    It fills a fixed buffer and writes it out in gaps, which are recorded so that throughput can leave them out.
    """

    def __init__(
        self,
        step: Callable[[], object],
        idle_s: float,
        recorder: Recorder,
        timers: DeviceTimers | None,
        in_gap: Callable[[], None],
    ) -> None:
        self._in_gap = in_gap
        self._timers = timers
        self._moved_ns = 0
        self._timer_rows: list[list[int]] = []
        self._step = step
        self._idle_s = idle_s
        self._recorder = recorder
        self._stamps = array("q", bytes(16 * BUFFER_ROWS))
        self._origin = self._paused = time.perf_counter_ns()

    def run(self, duration_s: float, iterations: int, warmup: bool) -> int:
        """Goes on until both the duration and the number of iterations are met."""
        left_ns, done, busy_ns = round(duration_s * 1e9), 0, 0
        idle_s = 0.0 if warmup else self._idle_s
        while left_ns > 0 or done < iterations:
            rows, span_ns = (BUFFER_ROWS, left_ns) if left_ns > 0 else (iterations - done, REPORT_EVERY_NS)
            resumed = time.perf_counter_ns()
            gap = [self._paused - self._moved_ns - self._origin, resumed - self._paused + self._moved_ns]
            deadline = resumed + min(span_ns, REPORT_EVERY_NS)
            after = self._read_timers if self._timers else None
            rows = fill(self._step, self._stamps, min(rows, BUFFER_ROWS), deadline, idle_s, after)
            self._paused = self._stamps[2 * rows - 1]
            # The measurement's clock starts with its first call, as the summary's wall time does.
            left_ns -= self._paused - (resumed if done else self._stamps[0])

            starts, ends = np.frombuffer(self._stamps, np.int64, 2 * rows).reshape(rows, 2).T
            phases, columns = self._columns(starts - self._origin, ends - starts)
            body = np.concatenate(columns).astype("<i8").tobytes()
            header = {"phases": phases, "rows": rows, "warmup": warmup, "gap": gap}
            self._recorder.write("trace", body, origin_ns=self._origin, **header)
            self._in_gap()
            done += rows
            busy_ns += int((ends - starts).sum())
            if not warmup:
                self._recorder.write("progress", iterations=done, mean_ms=busy_ns / done / 1e6)
        return done

    def _read_timers(self) -> None:
        assert self._timers
        started = time.perf_counter_ns()
        self._timer_rows.append([*self._timers.read(), time.perf_counter_ns() - started])

    def _columns(self, starts: Any, durations: Any) -> tuple[list[str], list[Any]]:
        if not self._timers:
            return ["compute"], [starts, durations]
        rows, self._timer_rows = np.array(self._timer_rows, np.int64).T, []
        phase_rows, reading_ns = rows[:-1], rows[-1]
        # The time spent reading the timers is moved into the next gap, which throughput leaves out.
        moved = np.cumsum(reading_ns) - reading_ns
        starts, self._moved_ns = starts - moved, int(moved[-1])
        phase_rows[::2] += starts
        return ["host", *self._timers.phases], [starts, durations, *phase_rows]
