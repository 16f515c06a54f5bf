"""What this host is and how it is doing, read from /proc and /sys. What cannot be read is left out."""

import math
import os
import platform
import re
import time
from collections.abc import Collection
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


def is_jetson() -> bool:
    return os.path.exists("/etc/nv_tegra_release")


def cores(cpus: Collection[int] | None = None) -> int:
    """Counts the physical cores among `cpus`, or that the calling thread may use, within a container's quota."""
    allowed = cpus or (os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))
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


def telemetry(sys: str = "/sys", cpus: Collection[int] | None = None) -> dict[str, Any]:
    """Returns the governor and the highest clock of these CPUs, or of all; and the host's highest temperature."""
    policies = [f"cpu{cpu}/cpufreq" for cpu in sorted(cpus)] if cpus else ["cpufreq/policy*"]
    folder = f"{sys}/devices/system/cpu"
    clocks = [clock for policy in policies for clock in _numbers(folder, f"{policy}/scaling_cur_freq")]
    zones = Path(f"{sys}/class/thermal").glob("thermal_zone*")
    # A Jetson's power chip gives a constant 50 or 100 degrees.
    temperatures = [
        millidegrees
        for zone in zones
        if "pmic" not in read(zone / "type").lower()
        for millidegrees in _numbers(str(zone), "temp")
    ]
    values = {
        "cpu_governor": read(f"{folder}/{policies[0].replace('*', '0')}/scaling_governor") or None,
        "cpu_mhz": max(clocks) / 1000 if clocks else None,
        "temperature_c": max(temperatures) / 1000 if temperatures else None,
    }
    return {key: value for key, value in values.items() if value is not None}


class OtherLoad:
    """A meter of the load that everything but one process puts on some CPUs, or on all."""

    def __init__(self, pid: int, cpus: Collection[int] | None = None) -> None:
        self._pid = pid
        self._rows = {f"cpu{cpu}" for cpu in cpus} if cpus else {"cpu"}
        self._started, self._ticks = time.monotonic(), self._other_ticks()

    def _other_ticks(self) -> int | None:
        rows = [line.split() for line in read("/proc/stat").splitlines() if line.partition(" ")[0] in self._rows]
        busy = [ticks for row in rows for ticks in row[1:4] + row[6:9]]  # all but idle and waiting for I/O
        process = read(f"/proc/{self._pid}/stat").rpartition(")")[2].split()[11:15]
        return sum(map(int, busy)) - sum(map(int, process)) if busy and process else None

    def cores(self) -> float | None:
        """Returns the mean number of cores kept busy since the meter was made, or None if it cannot tell."""
        elapsed, ticks = time.monotonic() - self._started, self._other_ticks()
        if ticks is None or self._ticks is None or elapsed < 0.2:  # too few ticks to tell
            return None
        return round(max(ticks - self._ticks, 0) / os.sysconf("SC_CLK_TCK") / elapsed, 2)
