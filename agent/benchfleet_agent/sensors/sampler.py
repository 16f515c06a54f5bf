"""Reads a device's sensors while a runner times it. This runs in the agent, apart from the measuring loop."""

import contextlib
import json
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from . import host
from .board import Board
from .rapl import Rapl

PERIOD_S = 0.1
SENSOR_TIMEOUT_S = 5.0  # for a sensor that hangs, as those of a sick GPU do
SAMPLES_PER_RECORD = 600


SensorSample = dict[str, Any]


@dataclass(frozen=True)
class Target:
    """What a run's sensors are to watch: its runner, its GPU, and its CPUs if it is pinned."""

    pid: int
    gpu_uuid: str | None = None
    cpus: frozenset[int] | None = None
    on_cpu: bool = False  # whether the CPU is its device


class SensorSource(Protocol):
    """A group of sensors: the CPU's, a board's or a GPU's."""

    def settings(self) -> dict[str, Any]:
        """Returns what stays the same during a run, such as a power limit."""

    def read_sensors(self) -> SensorSample:
        """Returns the present values, by name."""


class _Processor:
    """The CPU's clock and temperature. A server has hundreds of files of them, so they are read only twice a second."""

    def __init__(self, cpus: frozenset[int] | None) -> None:
        self._cpus = cpus
        self._next = 0.0

    def settings(self) -> dict[str, Any]:
        return {}

    def read_sensors(self) -> SensorSample:
        if time.monotonic() < self._next:
            return {}
        self._next = time.monotonic() + 0.5
        values = host.telemetry(cpus=self._cpus)
        return {key: value for key, value in values.items() if key in ("cpu_mhz", "temperature_c")}


@contextlib.contextmanager
def open_sensors(target: Target) -> Iterator[list[SensorSource]]:
    """Yields the sensor sources that this host has for a run."""
    with contextlib.ExitStack() as stack:
        board = Board()
        sources: list[SensorSource] = []
        if _Processor(target.cpus).read_sensors():
            sources.append(_Processor(target.cpus))
        if board.has_sensors():
            sources.append(board)
        if target.on_cpu and "power_source" not in board.settings() and (rapl := Rapl(target.cpus)).has_sensors():
            sources.append(rapl)
        if target.gpu_uuid:
            from . import nvml

            if gpu := stack.enter_context(nvml.open_gpu(target.gpu_uuid, target.pid)):
                sources.append(gpu)
        yield sources


class Sampler:
    """A thread that takes a sensor sample every PERIOD_S.

    `note` appends a record to the journal, and is called only by the thread that made the sampler.
    """

    def __init__(self, note: Callable[..., None], target: Target) -> None:
        self._note = note
        self._sensor_samples: deque[SensorSample] = deque()
        self._settings: dict[str, Any] = {}
        self._sources: list[SensorSource] = []
        self._ready, self._ended = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._watch, args=(target,), daemon=True)
        self._thread.start()
        self._ready.wait(SENSOR_TIMEOUT_S)  # opening NVML would disturb the first iterations

    def _watch(self, target: Target) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(self._ready.set)
            sources = stack.enter_context(open_sensors(target))
            self._sources = sources
            self._settings = {key: value for source in sources for key, value in source.settings().items()}
            self._ready.set()
            last = False
            while sources and not last:
                last = self._ended.is_set()  # one more after the end, or a short run's counters would go unread
                sensor_sample: SensorSample = {"time_ns": time.monotonic_ns()}
                for source in sources:
                    sensor_sample.update(source.read_sensors())
                self._sensor_samples.append(sensor_sample)
                self._ended.wait(PERIOD_S)

    def write(self, least: int = SAMPLES_PER_RECORD) -> None:
        """Moves the sensor samples to the journal, for as long as there are at least `least`."""
        while len(self._sensor_samples) >= least:
            batch = [self._sensor_samples.popleft() for _ in range(min(len(self._sensor_samples), SAMPLES_PER_RECORD))]
            self._note("samples", json.dumps(batch, separators=(",", ":")).encode())

    def counts_power_of(self, cpus: set[int]) -> bool:
        """Tells whether work on these CPUs is part of the power that was read. A board's rails include all work."""
        if not cpus or self._settings.get("power_source") in (None, "GPU"):
            return False
        return all(source.cpus & cpus for source in self._sources if isinstance(source, Rapl) and source.cpus)

    def close(self) -> None:
        self._ended.set()
        self._thread.join(SENSOR_TIMEOUT_S)
        self.write(least=1)
        if self._settings:
            self._note("telemetry", during="timing", values=self._settings)
