"""What this host is and how it is doing, read from /proc and /sys. What cannot be read is left out."""

import math
import os
import platform
import re
import time
from pathlib import Path
from typing import Any


def read(path: str | Path) -> str:
    """Returns a file's text without the padding at its ends, or "" if it cannot be read."""
    try:
        # Unbuffered: a sensor that is powered down, as some are on an Orin Nano, fails with EAGAIN, which gives None.
        with open(path, "rb", buffering=0) as file:
            return (file.read() or b"").decode(errors="replace").strip("\0 \n")
    except OSError:
        return ""


def _field(path: str, pattern: str) -> str:
    match = re.search(pattern, read(path), re.MULTILINE)
    return match[1] if match else ""


def _numbers(folder: str, pattern: str) -> list[int]:
    return [int(text) for path in Path(folder).glob(pattern) if (text := read(path)).isdigit()]


def boot_id() -> str:
    return read("/proc/sys/kernel/random/boot_id")


def cores() -> int:
    """Returns the number of physical cores that this process may use, within a container's quota."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    count = len({read(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in allowed})
    quota, _, period = read("/sys/fs/cgroup/cpu.max").partition(" ")
    return min(count, math.ceil(int(quota) / int(period))) if quota.isdigit() else count


def vnni(cpuinfo: str = "/proc/cpuinfo") -> str:
    """Returns "true" or "false" for whether an x86 CPU sums 8-bit products in 32 bits, and "" for other CPUs."""
    flags = _field(cpuinfo, r"^flags\s*:(.*)").split()
    return str("avx_vnni" in flags or "avx512_vnni" in flags).lower() if "sse2" in flags else ""


def facts() -> dict[str, str]:
    """Returns the host's fixed properties, such as its CPU and memory."""
    memory = _field("/proc/meminfo", r"^MemTotal:\s*(\d+)")
    values = {
        "hostname": platform.node(),
        "os": _field("/etc/os-release", r'^PRETTY_NAME="?([^"\n]*)') or platform.system(),
        "kernel": platform.release(),
        "arch": platform.machine(),
        "board": read("/sys/firmware/devicetree/base/model") or read("/sys/class/dmi/id/product_name"),
        "serial": read("/sys/firmware/devicetree/base/serial-number") or read("/sys/class/dmi/id/product_uuid"),
        "cpu": _field("/proc/cpuinfo", r"^model name\s*:\s*(.*)"),
        "vnni": vnni(),
        "cores": str(cores()),
        "memory_mib": memory and str(int(memory) // 1024),
    }
    return {key: value for key, value in values.items() if value}


def telemetry(sys: str = "/sys") -> dict[str, Any]:
    """Returns the CPU's governor, its highest clock and the highest temperature."""
    clocks = _numbers(f"{sys}/devices/system/cpu/cpufreq", "policy*/scaling_cur_freq")
    zones = Path(f"{sys}/class/thermal").glob("thermal_zone*")
    # A Jetson's power chip gives a constant 50 or 100 degrees.
    temperatures = [
        millidegrees
        for zone in zones
        if "pmic" not in read(zone / "type").lower()
        for millidegrees in _numbers(str(zone), "temp")
    ]
    values = {
        "cpu_governor": read(f"{sys}/devices/system/cpu/cpufreq/policy0/scaling_governor") or None,
        "cpu_mhz": max(clocks) / 1000 if clocks else None,
        "temperature_c": max(temperatures) / 1000 if temperatures else None,
    }
    return {key: value for key, value in values.items() if value is not None}


class OtherLoad:
    """A meter of the CPU load of everything but one process."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._started, self._ticks = time.monotonic(), self._other_ticks()

    def _other_ticks(self) -> int | None:
        host = read("/proc/stat").partition("\n")[0].split()[1:9]
        process = read(f"/proc/{self._pid}/stat").rpartition(")")[2].split()[11:15]
        return sum(map(int, host[:3] + host[5:])) - sum(map(int, process)) if host and process else None

    def cores(self) -> float | None:
        """Returns the mean number of cores kept busy since the meter was made, or None if it cannot tell."""
        elapsed, ticks = time.monotonic() - self._started, self._other_ticks()
        if ticks is None or self._ticks is None or elapsed < 0.2:  # too few ticks to tell
            return None
        return round(max(ticks - self._ticks, 0) / os.sysconf("SC_CLK_TCK") / elapsed, 2)
