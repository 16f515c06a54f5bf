"""A GPU's sensors, through NVML. Nothing here changes a setting."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import pynvml

# The bits of NVML's reasons for a lowered clock, but for those that a user or idleness sets.
THROTTLES = {0x4: "power cap", 0x8: "hardware slowdown", 0x20: "temperature", 0x40: "temperature", 0x80: "power brake"}

Getters = dict[str, Callable[[], Any]]


class Gpu:
    """The sensors that one GPU supports. `pid` is the runner's, to tell its processes from others."""

    def __init__(self, handle: Any, pid: int) -> None:
        self._handle, self._pid = handle, pid
        self._getters: Getters = {
            "gpu_mhz": lambda: pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_SM),
            "gpu_memory_mhz": lambda: pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_MEM),
            "gpu_temperature_c": lambda: pynvml.nvmlDeviceGetTemperature(handle, pynvml.NVML_TEMPERATURE_GPU),
            "gpu_load_percent": lambda: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu,
            "power_w": lambda: pynvml.nvmlDeviceGetPowerUsage(handle) / 1000,
            "energy_mj": lambda: pynvml.nvmlDeviceGetTotalEnergyConsumption(handle),
            "throttled_by": self._throttled_by,
        }
        self._getters = {name: self._getters[name] for name in _read(self._getters)}  # those that this GPU has

    def settings(self) -> dict[str, Any]:
        handle = self._handle
        values = _read(
            {
                "nvidia_driver": pynvml.nvmlSystemGetDriverVersion,
                "gpu_max_mhz": lambda: pynvml.nvmlDeviceGetMaxClockInfo(handle, pynvml.NVML_CLOCK_SM),
                "gpu_power_limit_w": lambda: pynvml.nvmlDeviceGetEnforcedPowerLimit(handle) / 1000,
                "gpu_serial": lambda: pynvml.nvmlDeviceGetSerial(handle),
            }
        )
        return {**values, "power_source": "GPU"} if "power_w" in self._getters else values

    def read_sensors(self) -> dict[str, Any]:
        return {**_read(self._getters), **self._processes()}

    def _throttled_by(self) -> list[str]:
        try:
            bits = pynvml.nvmlDeviceGetCurrentClocksEventReasons(self._handle)
        except pynvml.NVMLError:  # its name before driver 535
            bits = pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(self._handle)
        return sorted({reason for bit, reason in THROTTLES.items() if bits & bit})

    def _processes(self) -> dict[str, Any]:
        """Returns the number of other processes on the GPU, and the memory that the runner's hold."""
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
        runner_pids = [pid for pid in memory if self._pid in (pid, sessions[pid])]  # with its programs
        # In a container NVML gives the host's ids, but one of those must still be the runner's.
        unseen = [] if runner_pids else [pid for pid in memory if sessions[pid] is None]
        used = sum(memory[pid] or 0 for pid in runner_pids or (unseen if len(unseen) == 1 else []))
        others = len(memory) - len(runner_pids or unseen[:1])
        return {"other_gpu_processes": others, **({"own_gpu_memory_mib": used / 2**20} if used else {})}


def _session(pid: int) -> int | None:
    with contextlib.suppress(OSError):
        return os.getsid(pid) or None  # 0 means a session outside this container
    return None


def _read(getters: Getters) -> dict[str, Any]:
    """Calls each getter, and leaves out those that NVML refuses."""
    values = {}
    for name, getter in getters.items():
        with contextlib.suppress(pynvml.NVMLError):
            values[name] = getter()
    return values


@contextlib.contextmanager
def open_gpu(uuid: str, pid: int) -> Iterator[Gpu | None]:
    """Yields the GPU, or None where NVML is absent, as on most Jetsons.

    NVML is closed afterwards, so that a driver can be unloaded.
    """
    with contextlib.ExitStack() as stack:
        try:
            pynvml.nvmlInit()
            stack.callback(_read, {"shutdown": pynvml.nvmlShutdown})
            gpu = Gpu(pynvml.nvmlDeviceGetHandleByUUID(uuid), pid)  # CUDA and NVML number GPUs differently
        except pynvml.NVMLError:
            gpu = None
        yield gpu
