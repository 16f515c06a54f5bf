"""Sets of logical CPUs, written as Linux lists them: `0-3,8-11`."""

import itertools
import os
import re
from collections.abc import Collection
from pathlib import Path

from .sensors.host import read

Cpus = frozenset[int]

SYS = Path("/sys")


def parse(text: str) -> Cpus:
    """Reads a list of CPUs, or raises a ValueError."""
    cpus: set[int] = set()
    for part in text.split(","):
        bounds = re.fullmatch(r"\s*(\d{1,4})\s*(?:-\s*(\d{1,4})\s*)?", part)
        if not bounds or int(bounds[1]) > int(bounds[2] or bounds[1]):
            raise ValueError(f'expected cores such as "0-3" or "0,2,4-5", got {text!r}')
        cpus.update(range(int(bounds[1]), int(bounds[2] or bounds[1]) + 1))
    return frozenset(cpus)


def to_text(cpus: Collection[int]) -> str:
    in_a_row = itertools.groupby(enumerate(sorted(cpus)), lambda numbered: numbered[1] - numbered[0])
    ranges = ([cpu for _, cpu in group] for _, group in in_a_row)
    return ",".join(f"{each[0]}-{each[-1]}" if each[1:] else str(each[0]) for each in ranges)


def allowed() -> Cpus:
    """Returns the CPUs that the calling thread may use."""
    return frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def _listed(path: Path) -> Cpus:
    return parse(text) if (text := read(path)) else frozenset()


def physical_cores(cpus: Cpus) -> list[Cpus]:
    """Groups CPUs by the physical core whose hardware threads they are."""
    siblings = (_listed(SYS / f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") | {cpu} for cpu in cpus)
    return sorted({threads & cpus for threads in siblings}, key=min)


def near(pci_address: str) -> Cpus:
    """Returns the allowed CPUs on a PCI device's NUMA node. Where there are none, or Linux does not say, all are."""
    return _listed(SYS / "bus/pci/devices" / pci_address / "local_cpulist") & allowed() or allowed()
