"""The timing pass on AM57x: frames go round the workers, which compute at the same time. Runs on Python 3.5."""

import itertools
import struct
import time
from array import array
from functools import partial
from typing import TYPE_CHECKING, Any, Dict, List  # noqa: F401

from ... import pacing
from ...recorder import REPORT_EVERY_NS, Recorder
from .workers import Worker

if TYPE_CHECKING:
    from ...request import Timing

BUFFER_ROWS = 1 << 15


def measure(workers: List[Worker], frames: List[memoryview], timing: "Timing", recorder: Recorder) -> List[bytes]:
    """Writes the trace. Returns the output of each frame from the first time that it was run."""
    outputs = (_fixed_rate if timing.get("rate") else _back_to_back)(workers, frames, timing, recorder)
    if len(outputs) < len(frames):
        message = "Only {} of the {} frames were run, and have a row in the output. Raise --iterations for all."
        recorder.warning("frames_left", message.format(len(outputs), len(frames)))
    return outputs


def _fixed_rate(workers: List[Worker], frames: List[memoryview], timing: "Timing", recorder: Recorder) -> List[bytes]:
    origin_ns, numbers = pacing.now_ns(), itertools.count()
    outputs = []  # type: List[bytes]
    started = {}  # type: Dict[Worker, int]

    def start(worker: Worker) -> None:
        index = next(numbers)
        worker.input[:] = frames[index % len(frames)]
        started[worker] = pacing.now_ns() - origin_ns
        worker.start(index)

    def finish(worker: Worker) -> List[int]:
        worker.wait()
        row = [started[worker], pacing.now_ns() - origin_ns - started[worker]]
        if len(outputs) < len(frames):
            outputs.append(bytes(worker.output))
        return row + [row[0], worker.device_ns() or 0] if worker.timed else row

    servers = [pacing.Server(partial(start, worker), partial(finish, worker), worker.name) for worker in workers]
    pacing.measure(servers, ["host", "compute"] if workers[0].timed else ["host"], origin_ns, timing, recorder)
    return outputs


def _back_to_back(workers: List[Worker], frames: List[memoryview], timing: "Timing", recorder: Recorder) -> List[bytes]:
    loop = _Loop(workers, frames, recorder)
    loop.run(timing["warmup_s"], 0, 0.0, warmup=True)
    if not timing["duration_s"] and timing["iterations"] % len(workers):
        loop.drain()  # or the last cores' warm-up would hide the first cores' frames
        message = "{} frames do not go evenly into {} workers, so the throughput is off. Use a multiple, or a duration."
        recorder.warning("partial_round", message.format(timing["iterations"], len(workers)))
    loop.run(timing["duration_s"], timing["iterations"], timing["idle_s"], warmup=False)
    loop.write()
    return loop.outputs


class _Loop:
    """The back-to-back loop.

    It works in whole rounds: in a part of one some cores would rest, and the throughput would look lower.
    """

    def __init__(self, workers: List[Worker], frames: List[memoryview], recorder: Recorder) -> None:
        self._workers = workers
        self._frames = frames
        self._recorder = recorder
        self._names = sorted({worker.name for worker in workers})
        self._pending = {}  # type: Dict[Worker, Any]
        self._rows = {True: array("q"), False: array("q")}  # by whether they are warm-up: start, host, device, core
        self._started = self._measured = self._busy_ns = self._reported_ns = self._paused_ns = 0
        self._timed = True
        self._origin = time.perf_counter()
        self.outputs = []  # type: List[bytes]

    def _now_ns(self) -> int:
        return round((time.perf_counter() - self._origin) * 1e9)

    def run(self, duration_s: float, iterations: int, idle_s: float, warmup: bool) -> None:
        first, end_ns = self._started, None
        while end_ns is None or self._now_ns() < end_ns or self._started - first < iterations:
            if idle_s and (duration_s or self._started - first < iterations):
                self.drain()  # or the pause would count as the pending frames' latency
                time.sleep(idle_s)
            for worker in self._workers:
                if not duration_s and self._started - first == iterations:
                    return
                self._collect(worker)
                end_ns = end_ns or self._now_ns() + round(duration_s * 1e9)
                worker.input[:] = self._frames[self._started % len(self._frames)]
                self._pending[worker] = self._started, warmup, self._now_ns()
                worker.start(self._started)
                self._started += 1
            if sum(map(len, self._rows.values())) >= 4 * BUFFER_ROWS:
                self.write()

    def _collect(self, worker: Worker) -> None:
        if worker not in self._pending:
            return
        worker.wait()
        now, device_ns = self._now_ns(), worker.device_ns()
        index, warmup, start = self._pending.pop(worker)
        self._timed = self._timed and device_ns is not None
        self._rows[warmup].extend([start, now - start, device_ns or 0, self._names.index(worker.name)])
        if index < len(self._frames):
            self.outputs.append(bytes(worker.output))
        if not warmup:
            self._measured += 1
            self._busy_ns += now - start
        if self._measured and now - self._reported_ns >= REPORT_EVERY_NS:
            self._reported_ns = now
            self._recorder.write("progress", iterations=self._measured, mean_ms=self._busy_ns / self._measured / 1e6)

    def drain(self) -> None:
        for worker in sorted(self._pending, key=lambda worker: self._pending[worker][0]):
            self._collect(worker)

    def write(self) -> None:
        """Writes the buffer out. It lets the frames in flight end first, so that the pause is a clean gap."""
        self.drain()
        for warmup in True, False:
            starts, hosts, devices, cores = (self._rows[warmup][column::4] for column in range(4))
            if not starts:
                continue
            values = starts + hosts + (starts + devices if self._timed else array("q")) + cores
            self._recorder.write(
                "trace",
                struct.pack("<{}q".format(len(values)), *values),
                phases=["host", "compute"] if self._timed else ["host"],
                cores=self._names,
                rows=len(starts),
                warmup=warmup,
                gap=[self._paused_ns, max(starts[0] - self._paused_ns, 0)],
                origin_ns=round(self._origin * 1e9),
            )
            self._paused_ns = starts[-1] + hosts[-1]
            del self._rows[warmup][:]
