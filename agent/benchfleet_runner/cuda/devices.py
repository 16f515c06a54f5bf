"""The GPUs that this process can see. It asks the driver's library directly, so no package need be installed.

Runs on Python 3.5, for the command engine: JetPack 4 has 3.6.
"""

import ctypes
import functools
import re
import uuid
from typing import TYPE_CHECKING, Any, Dict

from ..faults import Absent, Fault
from ..recorder import Recorder

if TYPE_CHECKING:
    from ..request import Request

_ON_A_JETSON = "on a Jetson, the user needs the groups video and render"
_STUB_LIBRARY, _NO_DEVICE = 34, 100  # of CUresult
_MULTIPROCESSORS, _INTEGRATED, _MAJOR, _MINOR, _PERSISTING_L2 = 16, 18, 75, 76, 108  # of CUdevice_attribute
_PCI_ADDRESS = 50, 33, 34  # likewise: the domain, bus and device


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

    def query(self, function: str, result: Any, *arguments: int) -> Any:
        """Calls a function whose first argument points at its result, and returns `result` once it is filled."""
        self._check(function, getattr(self._library, function)(ctypes.pointer(result), *arguments))
        return result

    def number(self, function: str, *arguments: int) -> int:
        return int(self.query(function, ctypes.c_int(), *arguments).value)


def _driver_version() -> str:
    try:
        with open("/proc/driver/nvidia/version") as file:
            match = re.search(r"\s(\d+\.\d+(\.\d+)*)\s", file.readline())
    except OSError:
        return ""
    return match.group(1) if match else ""


@functools.lru_cache(maxsize=None)
def devices() -> Dict[str, Dict[str, str]]:
    """Returns each GPU's facts by its name, `cuda:N`. Raises with the reason if there is none."""
    library = _Library()
    gpus = {}
    version = library.number("cuDriverGetVersion")
    for ordinal in range(library.number("cuDeviceGetCount")):
        device = library.number("cuDeviceGet", ordinal)
        multiprocessors, integrated, major, minor = (
            library.number("cuDeviceGetAttribute", attribute, device)
            for attribute in (_MULTIPROCESSORS, _INTEGRATED, _MAJOR, _MINOR)
        )
        card_uuid = library.query("cuDeviceGetUuid", ctypes.create_string_buffer(16), device).raw
        # Only the later call tells one slice of a MIG card from another, and NVML then gives no metrics of the card's.
        slice_uuid = (
            library.query("cuDeviceGetUuid_v2", ctypes.create_string_buffer(16), device).raw
            if version >= 11040
            else card_uuid
        )
        address = [library.number("cuDeviceGetAttribute", attribute, device) for attribute in _PCI_ADDRESS]
        facts = {
            "gpu": library.query("cuDeviceGetName", ctypes.create_string_buffer(256), 256, device).value.decode(),
            "gpu_uuid": "{}-{}".format("GPU" if slice_uuid == card_uuid else "MIG", uuid.UUID(bytes=slice_uuid)),
            "gpu_pci": "" if integrated else "{:04x}:{:02x}:{:02x}.0".format(*address),
            "gpu_memory_mib": str(library.query("cuDeviceTotalMem_v2", ctypes.c_size_t(), device).value >> 20),
            "gpu_integrated": "true" if integrated else "false",
            "multiprocessors": str(multiprocessors),
            "compute_capability": "{}.{}".format(major, minor),
            "cuda": "{}.{}".format(version // 1000, version % 1000 // 10),
            "nvidia_driver": _driver_version(),
        }
        gpus["cuda:{}".format(ordinal)] = {key: value for key, value in facts.items() if value}
    if not gpus:
        raise Absent("the NVIDIA driver finds no GPU")
    return gpus


def persisting_cache_bytes(ordinal: int) -> int:
    """Returns how much of the L2 cache can be set aside for data that is read again and again."""
    library = _Library()
    return library.number("cuDeviceGetAttribute", _PERSISTING_L2, library.number("cuDeviceGet", ordinal))


def usable() -> Dict[str, Dict[str, str]]:
    """Returns the GPUs, or none if the driver fails. This is for an engine that can do without a GPU."""
    try:
        return devices()
    except Fault:
        return {}


def claim(request: "Request", recorder: Recorder) -> int:
    """Returns the ordinal of the run's GPU, after checking that it is the one that the agent offered.

    A DLA goes through GPU 0.
    """
    name = request["device"] if request["device"].startswith("cuda:") else "cuda:0"
    try:
        facts = devices().get(name, {})
    except Fault as error:
        raise Fault("{} has gone: {}".format(name, error), "lab") from None
    if facts.get("gpu_uuid") != request["facts"]["gpu_uuid"]:
        raise Fault("{} is no longer the GPU that this agent offered; restart the agent".format(name), "lab")
    recorder.conditions(**facts)  # again, since a driver can be upgraded under a running agent
    return int(name.partition(":")[2])
