"""Passes queries through the GPU.

A stream set has an input, a compute and an output stream, and slots that take turns on them. A slot has its own buffers
and events, so one query's copies can overlap another's compute without touching its data.
"""

from __future__ import annotations

import time
from collections import deque
from typing import TYPE_CHECKING, Any, Callable, NamedTuple, Protocol, Sequence

import numpy as np

from ..faults import Fault
from ..recorder import Tensor
from .driver import Driver

if TYPE_CHECKING:
    from ..request import CudaTiming


class Output(NamedTuple):
    """An output tensor in device memory."""

    name: str
    dtype: str
    shape: Sequence[int]
    address: int
    size: int


class Query(Protocol):
    """An engine's side of a slot: one inference on a compute stream, with its own device buffers."""

    inputs: dict[str, int]  # the addresses that the inputs are copied to

    def bind(self) -> None:
        """Does whatever must precede `enqueue` but is not part of its time."""

    def enqueue(self) -> None:
        """Puts one inference on the stream."""

    def capture(self) -> Callable[[], None]:
        """Returns a function that launches the same work as a CUDA graph."""

    def outputs(self) -> list[Output]:
        """Returns where the last launch puts its outputs. They stay there until the next."""

    def host_outputs(self) -> dict[str, Tensor]:
        """Returns the outputs that never were on the device."""


MakeQuery = Callable[[int, Any], Query]  # takes a stream set's number and its compute stream


class Slot:
    """The buffers and events of one query in flight."""

    def __init__(self, stream_set: StreamSet, query: Query, feed: dict[str, Tensor], spin: bool) -> None:
        self._stream_set = stream_set
        self._driver = stream_set.driver
        self.query = query
        self._launch = query.enqueue
        self.events = [self._driver.event(spin) for _ in range(6)]  # the start and end of h2d, compute and d2h
        self.enqueued = 0, 0
        self._staged = {
            name: self._driver.pinned(len(feed[name].data)) for name in query.inputs if len(feed[name].data)
        }
        self._uploads = [(query.inputs[name], host) for name, host in self._staged.items()]
        self._pinned: dict[str, Any] = {}
        self._graph_downloads: list[tuple[Any, int]] | None = None  # a graph's outputs never move
        self._stage(feed)

    def _stage(self, feed: dict[str, Tensor]) -> None:
        for name, host in self._staged.items():
            host[:] = np.frombuffer(feed[name].data, np.uint8)

    def infer(self, feed: dict[str, Tensor]) -> dict[str, Tensor]:
        """Runs one untimed query with other values of the same shapes, and returns its outputs."""
        if on_host := feed.keys() - self.query.inputs.keys():
            raise Fault(f"the input {min(on_host)} settles shapes, so samples cannot change it")
        self._stage(feed)
        self.submit(transfers=True)
        return self.results(download=False)

    def prime(self, cuda_graph: bool) -> None:
        """Runs one untimed query, which uploads the inputs and lets the engine do what it does only once."""
        self.submit(transfers=True)
        self._driver.synchronize(self.events[5])
        if cuda_graph:
            try:
                self._launch = self.query.capture()
            except Exception as error:
                cause = str(error).strip().partition("\n")[0]
                raise Fault(
                    f"the model cannot be captured in a CUDA graph ({cause}); turn timing.cuda_graph off"
                ) from error
            self._graph_downloads = self._downloads()
            self.submit(transfers=True)
            self._driver.synchronize(self.events[5])

    def submit(self, transfers: bool) -> None:
        """Queues a query. The host waits for nothing."""
        driver, stream_set, events, clock = self._driver, self._stream_set, self.events, time.perf_counter_ns
        if transfers:
            driver.record(events[0], stream_set.input)
            for address, host in self._uploads:
                driver.upload(address, host, stream_set.input)
            driver.record(events[1], stream_set.input)
            driver.wait(stream_set.compute, events[1])
        self.query.bind()
        driver.record(events[2], stream_set.compute)
        started = clock()
        self._launch()
        self.enqueued = started, clock()
        driver.record(events[3], stream_set.compute)
        if transfers:
            self._download()

    def _download(self) -> None:
        driver, stream = self._driver, self._stream_set.output
        downloads = self._graph_downloads or self._downloads()
        driver.wait(stream, self.events[3])
        driver.record(self.events[4], stream)
        for host, address in downloads:
            driver.download(host, address, stream)
        driver.record(self.events[5], stream)

    def _downloads(self) -> list[tuple[Any, int]]:
        return [(self._host(output), output.address) for output in self.query.outputs() if output.size]

    def _host(self, output: Output) -> Any:
        """Returns the output's pinned buffer. An output whose size depends on the data may need a larger one."""
        host = self._pinned.get(output.name)
        if host is None or len(host) < output.size:
            host = self._pinned[output.name] = self._driver.pinned(output.size)
        return host if len(host) == output.size else host[: output.size]

    def results(self, download: bool) -> dict[str, Tensor]:
        """Returns the outputs of the slot's last query."""
        if download:
            self._download()
        self._driver.synchronize(self.events[5])
        tensors = {
            output.name: Tensor(output.dtype, output.shape, self._host(output).data if output.size else memoryview(b""))
            for output in self.query.outputs()
        }
        return {**tensors, **self.query.host_outputs()}


class StreamSet:
    """Three CUDA streams, for copying in, computing and copying out, with their slots.

    `timing.streams` counts these.
    """

    def __init__(
        self, driver: Driver, number: int, make_query: MakeQuery, feed: dict[str, Tensor], settings: CudaTiming
    ) -> None:
        self.driver = driver
        self.number = number
        self.input, self.compute, self.output = driver.stream(), driver.stream(), driver.stream()
        self._transfers = settings["transfers"]
        spin = settings["spin_wait"]
        self._starts = (0, 2, 4) if self._transfers else (2,)  # the events that start a phase
        self.free = deque(
            Slot(self, make_query(number, self.compute), feed, spin) for _ in range(settings["in_flight"])
        )
        self.busy: deque[Slot] = deque()
        self._origin, self._origin_ns = driver.event(spin), 0
        for slot in self.free:
            slot.prime(settings["cuda_graph"])

    def start(self, zero: Any) -> None:
        """Counts time from the event `zero`."""
        self.driver.record(self._origin, self.compute)
        self.driver.synchronize(self._origin)
        self._origin_ns = round(self.driver.elapsed_ms(zero, self._origin) * 1e6)

    def submit(self) -> None:
        self.busy.append(self.free.popleft())
        self.busy[-1].submit(self._transfers)

    def collect(self) -> list[int]:
        """Waits for the oldest query. Returns the start and duration of its enqueue and then of each phase, in ns."""
        slot, elapsed_ms = self.busy.popleft(), self.driver.elapsed_ms
        self.free.append(slot)
        events, first = slot.events, self._starts[0]
        self.driver.synchronize(events[self._starts[-1] + 1])
        # CUDA gives float32 milliseconds, which step by 0.25 ms after an hour. So only neighbours are ever compared:
        # each query is placed against the one before, whose first event is kept as the origin.
        self._origin_ns += round(elapsed_ms(self._origin, events[first]) * 1e6)
        row = [slot.enqueued[0], slot.enqueued[1] - slot.enqueued[0]]
        for start in self._starts:
            offset_ms = elapsed_ms(events[first], events[start]) if start != first else 0
            row += self._origin_ns + round(offset_ms * 1e6), round(elapsed_ms(events[start], events[start + 1]) * 1e6)
        self._origin, events[first] = events[first], self._origin
        return row

    def results(self) -> dict[str, Tensor]:
        return self.free[-1].results(download=not self._transfers)
