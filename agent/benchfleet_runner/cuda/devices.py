"""The GPUs that this process can see. It asks the driver's library directly, so no package need be installed.

Runs on Python 3.5, for the command engine: JetPack 4 has 3.6.
"""

import ctypes
import functools
import re
import uuid
from typing import Any, Dict

from ..recorder import Absent, Fault, Recorder

_ON_A_JETSON = "on a Jetson, the user needs the groups video and render"
_STUB_LIBRARY, _NO_DEVICE = 34, 100
_MULTIPROCESSORS, _INTEGRATED, _MAJOR, _MINOR, _PERSISTING_L2 = 16, 18, 75, 76, 108  # of CUdevice_attribute


class _Library:
    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL("libcuda.so.1")
        except OSError:
            raise Absent("the NVIDIA driver is not installed (libcuda.so.1 cannot be loaded)") from None
        status = self._library.cuInit(0)
        if status == _STUB_LIBRARY:
            raise Absent("libcuda.so.1 is the CUDA toolkit's stub, not the NVIDIA driver")
        if status == _NO_DEVICE:
            raise Absent("the NVIDIA driver finds no GPU; see nvidia-smi and CUDA_VISIBLE_DEVICES; " + _ON_A_JETSON)
        self._check("cuInit", status)

    def _check(self, function: str, status: int) -> None:
        if status:
            name = ctypes.c_char_p()
            self._library.cuGetErrorName(status, ctypes.pointer(name))
            cause = (name.value or b"error %d" % status).decode()
            raise Fault(
                "the NVIDIA driver does not work: {} gave {}; see nvidia-smi; {}".format(function, cause, _ON_A_JETSON),
                "lab",
            )

    def ask(self, function: str, answer: Any, *arguments: int) -> Any:
        self._check(function, getattr(self._library, function)(ctypes.pointer(answer), *arguments))
        return answer

    def number(self, function: str, *arguments: int) -> int:
        return int(self.ask(function, ctypes.c_int(), *arguments).value)


def _driver_version() -> str:
    try:
        with open("/proc/driver/nvidia/version") as file:
            match = re.search(r"\s(\d+\.\d+(\.\d+)*)\s", file.readline())
    except OSError:
        return ""
    return match.group(1) if match else ""


@functools.lru_cache(maxsize=None)
def devices() -> Dict[str, Dict[str, str]]:
    """Each GPU's facts by its name, `cuda:N`. Raises with the reason if there is none."""
    library, found = _Library(), {}
    version = library.number("cuDriverGetVersion")
    for ordinal in range(library.number("cuDeviceGetCount")):
        device = library.number("cuDeviceGet", ordinal)
        multiprocessors, integrated, major, minor = (
            library.number("cuDeviceGetAttribute", attribute, device)
            for attribute in (_MULTIPROCESSORS, _INTEGRATED, _MAJOR, _MINOR)
        )
        identity = library.ask("cuDeviceGetUuid", ctypes.create_string_buffer(16), device).raw
        # Only the later call tells one slice of a MIG card from another, and NVML then gives no figures of the card's.
        own = (
            library.ask("cuDeviceGetUuid_v2", ctypes.create_string_buffer(16), device).raw
            if version >= 11040
            else identity
        )
        facts = {
            "gpu": library.ask("cuDeviceGetName", ctypes.create_string_buffer(256), 256, device).value.decode(),
            "gpu_uuid": "{}-{}".format("GPU" if own == identity else "MIG", uuid.UUID(bytes=own)),
            "gpu_memory_mib": str(library.ask("cuDeviceTotalMem_v2", ctypes.c_size_t(), device).value >> 20),
            "gpu_integrated": "true" if integrated else "false",
            "multiprocessors": str(multiprocessors),
            "compute_capability": "{}.{}".format(major, minor),
            "cuda": "{}.{}".format(version // 1000, version % 1000 // 10),
            "nvidia_driver": _driver_version(),
        }
        found["cuda:{}".format(ordinal)] = {key: value for key, value in facts.items() if value}
    if not found:
        raise Absent("the NVIDIA driver finds no GPU")
    return found


def persisting_cache_bytes(ordinal: int) -> int:
    """The most of the L2 cache that can be set aside for data that is read again and again."""
    library = _Library()
    return library.number("cuDeviceGetAttribute", _PERSISTING_L2, library.number("cuDeviceGet", ordinal))


def usable() -> Dict[str, Dict[str, str]]:
    """For an engine that can do without a GPU."""
    try:
        return devices()
    except Fault:
        return {}


def claim(request: Dict[str, Any], recorder: Recorder) -> int:
    """The ordinal of the run's GPU, once it is known to be the one that the agent offered. A DLA goes through GPU 0."""
    name = request["device"] if request["device"].startswith("cuda:") else "cuda:0"
    try:
        facts = devices().get(name, {})
    except Fault as error:
        raise Fault("{} has gone: {}".format(name, error), "lab") from None
    if facts.get("gpu_uuid") != request["facts"]["gpu_uuid"]:
        raise Fault("{} is no longer the GPU that this agent offered; restart the agent".format(name), "lab")
    recorder.conditions(**facts)  # again, since a driver can be upgraded under a running agent
    return int(name.partition(":")[2])
