"""The energy of an x86 CPU, from the RAPL counters in Linux's `powercap` class."""

import contextlib
import grp
import os
import re
import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .host import read

SYS = Path("/sys")


@dataclass(frozen=True)
class Zone:
    """A folder with a counter, and the number of the CPU package that it belongs to."""

    folder: Path
    name: str
    package: str

    def number(self, file: str) -> int | None:
        return int(text) if (text := read(self.folder / file)).isdecimal() else None


def _zones() -> list[Zone]:
    """Returns the zones that add up to the CPUs and their memory, with nothing counted twice.

    A package contains its `core` and `uncore` but not its `dram`. `psys` and `intel-rapl-mmio` repeat the packages.
    """
    zones = []
    for folder in sorted((SYS / "class/powercap").glob("intel-rapl:*")):
        name, parent = read(folder / "name"), folder.with_name(":".join(folder.name.split(":")[:2]))
        if (package := re.match(r"package-(\d+)", read(parent / "name"))) and (folder == parent or name == "dram"):
            zones.append(Zone(folder, name, package[1]))
    return zones


def _packages() -> dict[int, str]:
    """Returns the package of each CPU."""
    paths = SYS.glob("devices/system/cpu/cpu[0-9]*/topology/physical_package_id")
    return {int(path.parts[-3].removeprefix("cpu")): read(path) for path in paths}


def access_notes() -> list[str]:
    """Returns the udev rule that lets this agent read the counters, if they are there and it may not."""
    if all(os.access(zone.folder / "energy_uj", os.R_OK) for zone in _zones()):
        return []
    group = str(os.getgid())
    with contextlib.suppress(KeyError):  # a container's group may have no name
        group = grp.getgrgid(os.getgid()).gr_name
    changes = (f'RUN+="/bin/{command} /sys%p/energy_uj"' for command in (f"chgrp {group}", "chmod g+r"))
    rule = f'ACTION=="add", SUBSYSTEM=="powercap", KERNEL=="intel-rapl:*", {", ".join(changes)}'
    return [
        f"CPU runs get no energy, since only root may read RAPL's counters; run: echo '{rule}' | "
        "sudo tee /etc/udev/rules.d/70-benchfleet-rapl.rules && sudo udevadm trigger -c add -s powercap"
    ]


class Rapl:
    """The energy counter of the packages that have some CPUs, or of all. `cpus` are all that it covers."""

    def __init__(self, cpus: Collection[int] | None = None) -> None:
        package_of = _packages()
        packages = {package_of.get(cpu) for cpu in cpus or ()}
        self._zones = [zone for zone in _zones() if not cpus or zone.package in packages]
        self.cpus = {cpu for cpu, package in package_of.items() if not cpus or package in packages}
        self._last = self._counters(), time.monotonic()
        self._total_uj = 0

    def has_sensors(self) -> bool:
        """Tells whether every zone can be read. The sum of some would look like the whole."""
        return bool(self._last[0])

    def settings(self) -> dict[str, Any]:
        return {"power_source": "RAPL " + " + ".join(zone.name for zone in self._zones)}

    def read_sensors(self) -> dict[str, Any]:
        """Returns the energy since this was made, and the mean power since the last call."""
        (before, since), (now, at) = self._last, (self._counters(), time.monotonic())
        if not now:  # the next reading covers the gap
            return {}
        self._last = now, at
        used_uj = 0
        for zone, old, new in zip(self._zones, before, now, strict=True):
            wrapped_uj = zone.number("max_energy_range_uj") if new < old else 0
            if wrapped_uj is None:
                return {"energy_lost": True}
            used_uj += new + wrapped_uj - old
        self._total_uj += used_uj
        return {"energy_mj": self._total_uj / 1000, "power_w": used_uj / 1e6 / max(at - since, 1e-3)}

    def _counters(self) -> list[int]:
        values = [zone.number("energy_uj") for zone in self._zones]
        return [] if None in values else [value or 0 for value in values]
