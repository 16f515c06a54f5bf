"""The timing pass of every GPU engine, in the same rounds as trtexec's."""

from __future__ import annotations

import gc
import time
from typing import Any

import numpy as np

from .. import pacing
from ..recorder import REPORT_EVERY_NS, Recorder, Tensor
from ..timing import BUFFER_ROWS
from .driver import Driver
from .lanes import Lane, MakeQuery

ROWS_PER_RECORD = 1 << 15


def measure(
    driver: Driver, make_query: MakeQuery, feed: dict[str, Tensor], settings: dict[str, Any], recorder: Recorder
) -> tuple[int, dict[str, Tensor]]:
    """Writes the trace. Returns the iterations measured, and the last query's outputs."""
    cuda, timing = settings["cuda"], settings["timing"]
    recorder.conditions(timing={**timing, **cuda}, driver=driver.name, driver_package_version=driver.version)
    lanes = [Lane(driver, number, make_query, feed, cuda) for number in range(cuda["streams"])]
    phases = ["enqueue", "h2d", "compute", "d2h"] if cuda["transfers"] else ["enqueue", "compute"]
    with recorder.quiet("timing"):
        gc.disable()  # a collection would starve the GPU
        try:
            time.sleep(settings.get("start_delay", 0))
            if timing.get("rate"):
                iterations = _paced(lanes[0], phases, _start(driver, lanes), timing, recorder)
            else:
                iterations = _Loop(driver, lanes, timing, phases, recorder).run()
        finally:
            gc.enable()
    return iterations, lanes[0].results()


def _start(driver: Driver, lanes: list[Lane]) -> int:
    """Gives the lanes a common zero, and returns the host's time at it."""
    zero = driver.event(True)
    driver.record(zero, lanes[0].compute)
    driver.synchronize(zero)
    origin_ns = time.perf_counter_ns()
    for lane in lanes:
        lane.start(zero)
    return origin_ns


def _paced(lane: Lane, phases: list[str], origin_ns: int, timing: dict[str, Any], recorder: Recorder) -> int:
    """One query at a time, so that the host sees each end on the clock by which it was due."""

    def finish() -> list[int]:
        enqueued, *rest = lane.collect()
        return [enqueued - origin_ns, *rest]

    return pacing.measure([pacing.Server(lane.submit, finish, None)], phases, origin_ns, timing, recorder)


def run_once(driver: Driver, make_query: MakeQuery, feed: dict[str, Tensor]) -> Lane:
    """For the other passes: a lane of one slot, whose first query has ended."""
    return Lane(
        driver, 0, make_query, feed, {"transfers": True, "spin_wait": True, "cuda_graph": False, "in_flight": 1}
    )


class _Loop:
    """Fills a fixed buffer. Only when that is full does the GPU drain and rest, in a recorded gap, for the writing."""

    def __init__(
        self, driver: Driver, lanes: list[Lane], timing: dict[str, Any], phases: list[str], recorder: Recorder
    ) -> None:
        self._lanes, self._recorder, self._idle_s = lanes, recorder, timing["idle_s"]
        self._phases = phases
        self._compute = 2 * self._phases.index("compute")  # the column of its start
        self._warmup_ns, self._iterations = round(timing["warmup_s"] * 1e9), timing["iterations"]
        self._end_ns = self._warmup_ns + round(timing["duration_s"] * 1e9)
        self._exact = not timing["duration_s"]
        self._rows = np.zeros((BUFFER_ROWS + sum(len(lane.free) for lane in lanes), 2 * len(self._phases)), np.int64)
        self._streams = np.zeros(len(self._rows), np.int64)
        self._filled = self._measured = self._written = 0
        self._progress_ns = self._reported_ns = self._busy_ns = self._paused_ns = 0

        self._origin_ns = _start(driver, lanes)

    def run(self) -> int:
        while self._measured < self._iterations or self._progress_ns < self._end_ns:
            for lane in self._lanes:
                lane.submit()
            for lane in self._lanes:
                if not lane.free:
                    self._collect(lane)
            if self._filled >= BUFFER_ROWS:
                self._write()
            if self._measured and self._progress_ns - self._reported_ns >= REPORT_EVERY_NS:
                self._report()
            if self._idle_s and self._progress_ns >= self._warmup_ns:
                time.sleep(self._idle_s)
        self._write()
        return self._written

    def _collect(self, lane: Lane) -> None:
        self._rows[self._filled] = row = lane.collect()
        self._streams[self._filled] = lane.number
        self._filled += 1
        start, duration = row[self._compute : self._compute + 2]
        self._progress_ns = max(self._progress_ns, start)
        if start >= self._warmup_ns:
            self._measured += 1
            self._busy_ns += duration

    def _report(self) -> None:
        """A hundred bytes, written while a query is in flight."""
        self._reported_ns = self._progress_ns
        self._recorder.write("progress", iterations=self._measured, mean_ms=self._busy_ns / self._measured / 1e6)

    def _write(self) -> None:
        for lane in self._lanes:
            while lane.busy:
                self._collect(lane)
        rows = self._rows[: self._filled]
        self._filled = 0
        if not len(rows):
            return
        order = np.argsort(rows[:, 2], kind="stable")  # by the start of the first phase on the GPU
        rows, several = rows[order], len(self._lanes) > 1
        rows[:, 0] -= self._origin_ns
        gap = [self._paused_ns, int(rows[0, 2]) - self._paused_ns]
        self._paused_ns = int((rows[:, -2] + rows[:, -1]).max())
        if several:
            rows = np.column_stack([rows, self._streams[order]])

        warm = rows[:, self._compute] >= self._warmup_ns
        first = int(warm.argmax()) if warm.any() else len(rows)
        # Queries were in flight when the last that was asked for ended. They are left out.
        measured = rows[first:][: self._iterations - self._written if self._exact else None]
        self._written += len(measured)
        for warmup, part in (True, rows[:first]), (False, measured):
            for start in range(0, len(part), ROWS_PER_RECORD):
                piece = part[start : start + ROWS_PER_RECORD]
                described = {
                    "phases": self._phases,
                    "rows": len(piece),
                    "warmup": warmup,
                    "gap": gap,
                    "streams": several,
                }
                self._recorder.write("trace", piece.T.astype("<i8").tobytes(), origin_ns=self._origin_ns, **described)
                gap = [gap[0], 0]
