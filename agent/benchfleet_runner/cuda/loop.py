"""The timing pass of every GPU engine, in the same rounds as trtexec's."""

from __future__ import annotations

import gc
import time
from typing import TYPE_CHECKING

import numpy as np

from .. import pacing
from ..recorder import REPORT_EVERY_NS, Recorder, Tensor
from ..timing import BUFFER_ROWS
from .driver import Driver
from .streams import MakeQuery, StreamSet

if TYPE_CHECKING:
    from ..request import GpuSettings, Timing

ROWS_PER_RECORD = 1 << 15


def measure(
    driver: Driver, make_query: MakeQuery, feed: dict[str, Tensor], settings: GpuSettings, recorder: Recorder
) -> tuple[int, dict[str, Tensor]]:
    """Writes the trace. Returns the iterations measured, and the last query's outputs."""
    cuda, timing = settings["cuda"], settings["timing"]
    recorder.conditions(timing={**timing, **cuda}, driver=driver.name, driver_package_version=driver.version)
    stream_sets = [StreamSet(driver, number, make_query, feed, cuda) for number in range(cuda["streams"])]
    phases = ["enqueue", "h2d", "compute", "d2h"] if cuda["transfers"] else ["enqueue", "compute"]
    with recorder.quiet("timing"):
        gc.disable()  # a collection would starve the GPU
        try:
            time.sleep(settings.get("start_delay", 0))
            if timing.get("rate"):
                iterations = _fixed_rate(stream_sets[0], phases, _start(driver, stream_sets), timing, recorder)
            else:
                iterations = _Loop(driver, stream_sets, timing, phases, recorder).run()
        finally:
            gc.enable()
    return iterations, stream_sets[0].results()


def _start(driver: Driver, stream_sets: list[StreamSet]) -> int:
    """Gives the stream sets a common zero, and returns the host's time at it."""
    zero = driver.event(True)
    driver.record(zero, stream_sets[0].compute)
    driver.synchronize(zero)
    origin_ns = time.perf_counter_ns()
    for stream_set in stream_sets:
        stream_set.start(zero)
    return origin_ns


def _fixed_rate(stream_set: StreamSet, phases: list[str], origin_ns: int, timing: Timing, recorder: Recorder) -> int:
    """Runs at a fixed rate, one query at a time, so that the host sees each end on the clock by which it was due."""

    def finish() -> list[int]:
        enqueued, *rest = stream_set.collect()
        return [enqueued - origin_ns, *rest]

    return pacing.measure([pacing.Server(stream_set.submit, finish, None)], phases, origin_ns, timing, recorder)


def run_once(driver: Driver, make_query: MakeQuery, feed: dict[str, Tensor]) -> StreamSet:
    """Returns a stream set of one slot, whose first query has ended. The untimed passes use it."""
    return StreamSet(
        driver, 0, make_query, feed, {"transfers": True, "spin_wait": True, "cuda_graph": False, "in_flight": 1}
    )


class _Loop:
    """The back-to-back loop.

    It fills a fixed buffer, and only when that is full does the GPU drain and rest for the writing, in a recorded gap.
    """

    def __init__(
        self, driver: Driver, stream_sets: list[StreamSet], timing: Timing, phases: list[str], recorder: Recorder
    ) -> None:
        self._stream_sets = stream_sets
        self._recorder = recorder
        self._idle_s = timing["idle_s"]
        self._phases = phases
        self._compute = 2 * self._phases.index("compute")  # the column of its start
        self._warmup_ns = round(timing["warmup_s"] * 1e9)
        self._iterations = timing["iterations"]
        self._end_ns = self._warmup_ns + round(timing["duration_s"] * 1e9)
        self._exact = not timing["duration_s"]
        self._rows = np.zeros(
            (BUFFER_ROWS + sum(len(stream_set.free) for stream_set in stream_sets), 2 * len(self._phases)), np.int64
        )
        self._streams = np.zeros(len(self._rows), np.int64)
        self._filled = self._measured = self._written = 0
        self._progress_ns = self._reported_ns = self._busy_ns = self._paused_ns = 0

        self._origin_ns = _start(driver, stream_sets)

    def run(self) -> int:
        while self._measured < self._iterations or self._progress_ns < self._end_ns:
            for stream_set in self._stream_sets:
                stream_set.submit()
            for stream_set in self._stream_sets:
                if not stream_set.free:
                    self._collect(stream_set)
            if self._filled >= BUFFER_ROWS:
                self._write()
            if self._measured and self._progress_ns - self._reported_ns >= REPORT_EVERY_NS:
                self._report()
            if self._idle_s and self._progress_ns >= self._warmup_ns:
                time.sleep(self._idle_s)
        self._write()
        return self._written

    def _collect(self, stream_set: StreamSet) -> None:
        self._rows[self._filled] = row = stream_set.collect()
        self._streams[self._filled] = stream_set.number
        self._filled += 1
        start, duration = row[self._compute : self._compute + 2]
        self._progress_ns = max(self._progress_ns, start)
        if start >= self._warmup_ns:
            self._measured += 1
            self._busy_ns += duration

    def _report(self) -> None:
        """Writes a progress record. It has a hundred bytes, so it can go while a query is in flight."""
        self._reported_ns = self._progress_ns
        self._recorder.write("progress", iterations=self._measured, mean_ms=self._busy_ns / self._measured / 1e6)

    def _write(self) -> None:
        for stream_set in self._stream_sets:
            while stream_set.busy:
                self._collect(stream_set)
        rows = self._rows[: self._filled]
        self._filled = 0
        if not len(rows):
            return
        order = np.argsort(rows[:, 2], kind="stable")  # by the start of the first phase on the GPU
        rows = rows[order]
        several = len(self._stream_sets) > 1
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
                header = {
                    "phases": self._phases,
                    "rows": len(piece),
                    "warmup": warmup,
                    "gap": gap,
                    "streams": several,
                }
                self._recorder.write("trace", piece.T.astype("<i8").tobytes(), origin_ns=self._origin_ns, **header)
                gap = [gap[0], 0]
