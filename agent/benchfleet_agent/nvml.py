"""A GPU's sensors, through NVML. Nothing here changes a setting."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import pynvml

# The bits of NVML's reasons for a lowered clock, but for those that a user or idleness sets.
THROTTLES = {0x4: "power cap", 0x8: "hardware slowdown", 0x20: "temperature", 0x40: "temperature", 0x80: "power brake"}

Readings = dict[str, Callable[[], Any]]


class Gpu:
    def __init__(self, handle: Any, pid: int) -> None:
        self._handle, self._pid = handle, pid
        self._readings: Readings = {
            "gpu_mhz": lambda: pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_SM),
            "gpu_memory_mhz": lambda: pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_MEM),
            "gpu_temperature_c": lambda: pynvml.nvmlDeviceGetTemperature(handle, pynvml.NVML_TEMPERATURE_GPU),
            "gpu_load_percent": lambda: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu,
            "power_w": lambda: pynvml.nvmlDeviceGetPowerUsage(handle) / 1000,
            "energy_mj": lambda: pynvml.nvmlDeviceGetTotalEnergyConsumption(handle),
            "throttled_by": self._throttled_by,
        }
        self._readings = {name: self._readings[name] for name in _read(self._readings)}  # those that this GPU has

    def settings(self) -> dict[str, Any]:
        handle = self._handle
        found = _read(
            {
                "nvidia_driver": pynvml.nvmlSystemGetDriverVersion,
                "gpu_max_mhz": lambda: pynvml.nvmlDeviceGetMaxClockInfo(handle, pynvml.NVML_CLOCK_SM),
                "gpu_power_limit_w": lambda: pynvml.nvmlDeviceGetEnforcedPowerLimit(handle) / 1000,
                "gpu_serial": lambda: pynvml.nvmlDeviceGetSerial(handle),
            }
        )
        return {**found, "power_source": "GPU"} if "power_w" in self._readings else found

    def sample(self) -> dict[str, Any]:
        return {**_read(self._readings), **self._processes()}

    def _throttled_by(self) -> list[str]:
        try:
            bits = pynvml.nvmlDeviceGetCurrentClocksEventReasons(self._handle)
        except pynvml.NVMLError:  # its name before driver 535
            bits = pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(self._handle)
        return sorted({reason for bit, reason in THROTTLES.items() if bits & bit})

    def _processes(self) -> dict[str, Any]:
        lists = _read(
            {
                "compute": lambda: pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle),
                "graphics": lambda: pynvml.nvmlDeviceGetGraphicsRunningProcesses(self._handle),
            }
        )
        memory = {process.pid: process.usedGpuMemory for processes in lists.values() for process in processes}
        if not memory:
            return {}
        sessions = {pid: _session(pid) for pid in memory}
        own = [
            pid for pid in memory if self._pid in (pid, sessions[pid])
        ]  # the runner, or the programs that it started
        # In a container NVML gives the host's ids, but one of those must still be the runner's.
        unseen = [] if own else [pid for pid in memory if sessions[pid] is None]
        used = sum(memory[pid] or 0 for pid in own or (unseen if len(unseen) == 1 else []))
        others = len(memory) - len(own or unseen[:1])
        return {"other_gpu_processes": others, **({"own_gpu_memory_mib": used / 2**20} if used else {})}


def _session(pid: int) -> int | None:
    with contextlib.suppress(OSError):
        return os.getsid(pid) or None  # 0 is one from outside this container
    return None


def _read(readings: Readings) -> dict[str, Any]:
    found = {}
    for name, reading in readings.items():
        with contextlib.suppress(pynvml.NVMLError):
            found[name] = reading()
    return found


@contextlib.contextmanager
def watching(uuid: str, pid: int) -> Iterator[Gpu | None]:
    """None where NVML is absent, as on most Jetsons. It is open only meanwhile, so that a driver can be unloaded."""
    with contextlib.ExitStack() as stack:
        try:
            pynvml.nvmlInit()
            stack.callback(_read, {"shutdown": pynvml.nvmlShutdown})
            gpu = Gpu(pynvml.nvmlDeviceGetHandleByUUID(uuid), pid)  # CUDA and NVML number GPUs differently
        except pynvml.NVMLError:
            gpu = None
        yield gpu
