"""A stand-in for cuda.bindings.driver, on the simulated GPU."""

import enum
import os

from simulated_gpu import GPU, count_call

from . import __version__

CUresult = enum.IntEnum(
    "CUresult", {"CUDA_SUCCESS": 0, "CUDA_ERROR_OUT_OF_MEMORY": 2, "CUDA_ERROR_ECC_UNCORRECTABLE": 214}
)
CUstreamCaptureMode = enum.IntEnum("CUstreamCaptureMode", ["CU_STREAM_CAPTURE_MODE_THREAD_LOCAL"])
_pinned = []


def _pin(size, flags):
    _pinned.append(GPU.pinned(size))
    return _pinned[-1].ctypes.data


def _call(function):
    return lambda *arguments: count_call() or (CUresult.CUDA_SUCCESS, function(*arguments))


def cuEventElapsedTime(start, end):
    if __version__.startswith("13") and int(os.environ.get("STANDIN_CUDA", 13000)) < 12080:
        raise RuntimeError('Function "cuEventElapsedTime_v2" not found')
    return _call(GPU.elapsed_ms)(start, end)


def cuMemAlloc(size):
    failure = os.environ.get("STANDIN_ALLOCATION")
    return (CUresult[failure], None) if failure else (CUresult.CUDA_SUCCESS, GPU.allocate(size))


cuInit = cuDeviceGet = cuDevicePrimaryCtxRetain = cuCtxSetCurrent = _call(lambda argument: argument)
cuStreamCreate = _call(lambda flags: GPU.stream())
cuEventCreate = _call(lambda flags: GPU.event(not flags))
cuEventRecord = _call(GPU.record)
cuStreamWaitEvent = _call(lambda stream, event, flags: GPU.wait(stream, event))
cuEventSynchronize = _call(GPU.synchronize)
cuStreamSynchronize = _call(GPU.finish)
cuMemHostAlloc = _call(_pin)
cuMemcpyHtoDAsync = _call(lambda address, host, size, stream: GPU.upload(address, host[:size], stream))
cuMemcpyDtoHAsync = _call(lambda host, address, size, stream: GPU.download(host[:size], address, stream))
cuStreamBeginCapture = _call(lambda stream, mode: GPU.begin_capture())
cuStreamEndCapture = _call(lambda stream: GPU.end_capture())
cuGraphInstantiate = _call(lambda graph, flags: graph)
cuGraphLaunch = _call(lambda graph, stream: graph())
