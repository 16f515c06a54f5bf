"""The driver interface on NVIDIA's cuda-bindings."""

from __future__ import annotations

import ctypes
from typing import Any, Callable

import numpy as np
from cuda import bindings
from cuda.bindings import driver as cu

from ..faults import Fault
from .driver import fault

_BLOCKING_SYNC = 1


def _checked(result: tuple[Any, ...]) -> Any:
    """Returns a call's value, or raises. The bindings return a status and then the value, and never raise."""
    if result[0]:
        raise fault("CUDA failed", result[0].name)
    return result[-1]


class Bindings:
    name = "cuda-bindings"

    def __init__(self, ordinal: int) -> None:
        self.version: str = bindings.__version__
        _checked(cu.cuInit(0))
        _checked(cu.cuCtxSetCurrent(_checked(cu.cuDevicePrimaryCtxRetain(_checked(cu.cuDeviceGet(ordinal))))))

    def stream(self) -> Any:
        return _checked(cu.cuStreamCreate(0))

    def handle(self, stream: Any) -> int:
        return int(stream)

    def event(self, spin: bool) -> Any:
        return _checked(cu.cuEventCreate(0 if spin else _BLOCKING_SYNC))

    def record(self, event: Any, stream: Any) -> None:
        _checked(cu.cuEventRecord(event, stream))

    def wait(self, stream: Any, event: Any) -> None:
        _checked(cu.cuStreamWaitEvent(stream, event, 0))

    def synchronize(self, event: Any) -> None:
        _checked(cu.cuEventSynchronize(event))

    def finish(self, stream: Any) -> None:
        _checked(cu.cuStreamSynchronize(stream))

    def elapsed_ms(self, start: Any, end: Any) -> float:
        return float(_checked(cu.cuEventElapsedTime(start, end)))

    def allocate(self, size: int) -> int:
        return int(_checked(cu.cuMemAlloc(size)))

    def pinned(self, size: int) -> Any:
        address = int(_checked(cu.cuMemHostAlloc(size, 0)))
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))

    def upload(self, address: int, host: Any, stream: Any) -> None:
        _checked(cu.cuMemcpyHtoDAsync(address, host, host.nbytes, stream))

    def download(self, host: Any, address: int, stream: Any) -> None:
        _checked(cu.cuMemcpyDtoHAsync(host, address, host.nbytes, stream))

    def capture(self, stream: Any, enqueue: Callable[[], None]) -> Callable[[], None]:
        _checked(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))
        try:
            enqueue()
        finally:
            ended = cu.cuStreamEndCapture(stream)
        graph = _checked(cu.cuGraphInstantiate(_checked(ended), 0))

        def launch() -> None:
            _checked(cu.cuGraphLaunch(graph, stream))

        return launch

    def close(self) -> None:
        """Does nothing: the context ends with the process."""


def open_device(ordinal: int) -> Bindings:
    try:
        return Bindings(ordinal)
    except (Fault, RuntimeError) as error:
        raise Fault(f"cuda-bindings cannot open cuda:{ordinal}: {error}", "lab") from error
