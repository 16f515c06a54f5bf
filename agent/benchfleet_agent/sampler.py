"""Reads a device's sensors while a runner times it. In the agent, so that the measuring loop shares nothing with it."""

import contextlib
import json
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from . import host
from .board import Board
from .spool import JournalWriter

PERIOD_S = 0.1
PATIENCE_S = 5.0  # for a sensor that hangs, as those of a sick GPU do
SAMPLES_PER_RECORD = 600


class _Processor:
    """Its clock and temperature. A server has hundreds of files of them, so they are read only twice a second."""

    def __init__(self) -> None:
        self._next = 0.0

    def settings(self) -> dict[str, Any]:
        return {}

    def sample(self) -> dict[str, Any]:
        if time.monotonic() < self._next:
            return {}
        self._next = time.monotonic() + 0.5
        return {key: value for key, value in host.telemetry().items() if key in ("cpu_mhz", "temperature_c")}


@contextlib.contextmanager
def sensors(gpu_uuid: str | None, pid: int) -> Iterator[list[Any]]:
    """Those that the host has, each with `settings()` and `sample()`."""
    with contextlib.ExitStack() as stack:
        board = Board()
        sources: list[Any] = [_Processor()] * bool(_Processor().sample()) + [board] * board.has_sensors()
        if gpu_uuid:
            from . import nvml

            sources += filter(None, [stack.enter_context(nvml.watching(gpu_uuid, pid))])
        yield sources


class Sampler:
    """Only the thread that makes it writes to the journal."""

    def __init__(self, journal: JournalWriter, gpu_uuid: str | None, pid: int) -> None:
        self._journal = journal
        self._samples: deque[dict[str, Any]] = deque()
        self._settings: dict[str, Any] = {}
        self._ready, self._ended = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._watch, args=(gpu_uuid, pid), daemon=True)
        self._thread.start()
        self._ready.wait(PATIENCE_S)  # opening NVML would disturb the first iterations

    def _watch(self, gpu_uuid: str | None, pid: int) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(self._ready.set)
            sources = stack.enter_context(sensors(gpu_uuid, pid))
            self._settings = {key: value for source in sources for key, value in source.settings().items()}
            self._ready.set()
            last = False
            while sources and not last:
                last = self._ended.is_set()  # one more after the end, or a short run's counters would go unread
                sample: dict[str, Any] = {"time_ns": time.monotonic_ns()}
                for source in sources:
                    sample.update(source.sample())
                self._samples.append(sample)
                self._ended.wait(PERIOD_S)

    def write(self, least: int = SAMPLES_PER_RECORD) -> None:
        while len(self._samples) >= least:
            batch = [self._samples.popleft() for _ in range(min(len(self._samples), SAMPLES_PER_RECORD))]
            self._journal.note("samples", json.dumps(batch, separators=(",", ":")).encode())

    def close(self) -> None:
        self._ended.set()
        self._thread.join(PATIENCE_S)
        self.write(least=1)
        if self._settings:
            self._journal.note("telemetry", during="timing", values=self._settings)
