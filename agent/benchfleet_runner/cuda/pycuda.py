"""The driver interface on PyCUDA, for Pythons and drivers that cuda-bindings has left behind."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np
import pycuda
import pycuda.driver as cuda

from ..faults import Fault


class PyCuda:
    name = "pycuda"

    def __init__(self, ordinal: int) -> None:
        self.version: str = pycuda.VERSION_TEXT
        cuda.init()
        device = cuda.Device(ordinal)
        context = device.retain_primary_context()
        context.push()
        self._context = context
        self._owned: list[Any] = []  # PyCUDA frees what is no longer referred to

    def stream(self) -> Any:
        self._owned.append(cuda.Stream())
        return self._owned[-1]

    def handle(self, stream: Any) -> int:
        return int(stream.handle)

    def event(self, spin: bool) -> Any:
        return cuda.Event(cuda.event_flags.DEFAULT if spin else cuda.event_flags.BLOCKING_SYNC)

    def record(self, event: Any, stream: Any) -> None:
        event.record(stream)

    def wait(self, stream: Any, event: Any) -> None:
        stream.wait_for_event(event)

    def synchronize(self, event: Any) -> None:
        event.synchronize()

    def finish(self, stream: Any) -> None:
        stream.synchronize()

    def elapsed_ms(self, start: Any, end: Any) -> float:
        return float(end.time_since(start))

    def allocate(self, size: int) -> int:
        self._owned.append(cuda.mem_alloc(size))
        return int(self._owned[-1])

    def pinned(self, size: int) -> Any:
        return cuda.pagelocked_empty((size,), np.uint8)

    def upload(self, address: int, host: Any, stream: Any) -> None:
        cuda.memcpy_htod_async(address, host, stream)

    def download(self, host: Any, address: int, stream: Any) -> None:
        cuda.memcpy_dtoh_async(host, address, stream)

    def capture(self, stream: Any, enqueue: Callable[[], None]) -> Callable[[], None]:
        raise Fault("PyCUDA has no CUDA graphs")

    def close(self) -> None:
        """PyCUDA aborts a process that exits with a context pushed."""
        context = self._context
        context.pop()


def open_device(ordinal: int) -> PyCuda:
    try:
        return PyCuda(ordinal)
    except (cuda.Error, UnicodeError) as error:
        raise Fault(f"PyCUDA cannot open cuda:{ordinal}: {error}", "lab") from error
