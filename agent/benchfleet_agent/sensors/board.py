"""The sensors of a Jetson or another board, read from sysfs."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .host import read

GPU_NAMES = r"gpu|g[mpva]\d+b"  # what Tegra's generations call the GPU, such as 17000000.ga10b
WHOLE_BOARD_RAILS = ("VDD_IN", "POM_5V_IN", "VIN")
IGNORED_RAILS = ("VDDQ_VDD2_1V8AO", "NC")  # on AGX Orin, VIN_SYS_5V0 feeds the first; the second is not connected

Watts = Callable[[], float | None]


def _number(path: Path, scale: float = 1) -> float | None:
    text = read(path)
    return int(text) / scale if re.fullmatch(r"-?\d+", text) else None


def _product(millivolts: Path, milliamperes: Path) -> Watts:
    """Returns a function that reads a rail's power from its voltage and current."""

    def watts() -> float | None:
        volts, amperes = _number(millivolts, 1000), _number(milliamperes, 1000)
        return None if volts is None or amperes is None else volts * amperes

    return watts


def _scaled(path: Path, scale: float) -> Watts:
    return lambda: _number(path, scale)


def _rails(sys: Path) -> Iterator[tuple[str, Watts]]:
    """Yields the power rails of TI's INA monitors. Other monitors watch a disk or a supply, and would mislead."""
    # Thor's INA238 measures the whole board, and need not have a label that says so.
    thor = any(read(path) == "VDD_CPU_SOC_MSS" for path in sys.glob("class/hwmon/*/in[1-3]_label"))
    for chip in sorted(sys.glob("class/hwmon/*")):
        if read(chip / "name") == "ina3221":
            for channel in 1, 2, 3:
                if label := read(chip / f"in{channel}_label"):
                    yield label, _product(chip / f"in{channel}_input", chip / f"curr{channel}_input")
        elif read(chip / "name").startswith("ina2"):
            label = "VIN" if thor and read(chip / "name") == "ina238" else read(chip / "label")
            yield label or chip.name, _scaled(chip / "power1_input", 1e6)
    for path in sorted(sys.glob("bus/i2c/drivers/ina3221x/*/iio:device*/in_power[0-2]_input")):
        yield read(path.with_name(f"rail_name_{path.name[8]}")) or path.name, _scaled(path, 1e3)


class Board:
    """The power rails, GPU clock and throttling counters that a board has in sysfs."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        sys = root / "sys"
        rails = {name: watts for name, watts in _rails(sys) if name not in IGNORED_RAILS}
        self._rails = next(({name: rails[name]} for name in WHOLE_BOARD_RAILS if name in rails), rails)
        self._gpu = next(
            (path for path in sorted(sys.glob("class/devfreq/*")) if re.search(GPU_NAMES, path.name)), None
        )
        zones = sorted(sys.glob("class/thermal/thermal_zone*"))
        self._zone = next((zone for zone in zones if read(zone / "type").lower().startswith("gpu")), None)
        # A fan cools without slowing anything.
        coolers = {path / "cur_state": read(path / "type") for path in sys.glob("class/thermal/cooling_device*")}
        self._throttles = {path: name for path, name in coolers.items() if re.search("freq|balanced|throttle", name)}
        # The hardware responds to over-current by itself, in bursts that no cooling device or clock file need show.
        self._over_current_counts = {
            path: _number(path)
            for path in sys.glob("class/hwmon/*/oc[1-3]_event_cnt")
            if _number(path) is not None and read(path.with_name(f"{path.name[:3]}_throt_en")) != "0"
        }

    def has_sensors(self) -> bool:
        return bool(self._rails or self._gpu or self._throttles or self._over_current_counts)

    def settings(self) -> dict[str, Any]:
        mode = re.search(r"pmode:(\d+)", read(self._root / "var/lib/nvpmodel/status"))
        release = re.search(r"R(\d+).*?REVISION: ([\d.]+)", read(self._root / "etc/nv_tegra_release"))
        values = {
            "power_mode": mode and int(mode[1]),
            "l4t": release and f"{release[1]}.{release[2]}",
            "power_source": " + ".join(self._rails) or None,
            "gpu_min_mhz": self._gpu and _number(self._gpu / "min_freq", 1e6),
            "gpu_max_mhz": self._gpu and _number(self._gpu / "max_freq", 1e6),
        }
        return {key: value for key, value in values.items() if value is not None}

    def read_sensors(self) -> dict[str, Any]:
        watts = [read_watts() for read_watts in self._rails.values()]
        is_complete = watts and None not in watts  # the sum of some rails would look like the whole
        values = {
            "power_w": sum(filter(None, watts)) if is_complete else None,
            "gpu_mhz": self._gpu and _number(self._gpu / "cur_freq", 1e6),
            "gpu_load_percent": self._gpu and _number(self._gpu / "device/load", 10),
            "gpu_temperature_c": self._zone and _number(self._zone / "temp", 1000),
            "throttled_by": self._throttled_by() if self._throttles or self._over_current_counts else None,
        }
        return {key: value for key, value in values.items() if value is not None}

    def _throttled_by(self) -> list[str]:
        """Returns what slows the board now, or has slowed it since the last call."""
        reasons = {f"temperature ({name})" for path, name in self._throttles.items() if _number(path)}
        for path, before in self._over_current_counts.items():
            if (count := _number(path)) not in (None, before):
                self._over_current_counts[path] = count
                reasons.add(f"over-current ({path.name[:3]})")
        return sorted(reasons)
