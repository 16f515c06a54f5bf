"""Derives conditions, power, energy and warnings from what a device's sensors read while it was measured."""

from itertools import pairwise
from statistics import fmean, median
from typing import Any

from ..results import Metric, RunResult, RunWarning

Samples = list[dict[str, Any]]

LEAST_SPAN_S = 1.0  # sensors are read, and many are updated, only ten times a second
READINGS = {  # the GPU's, where there is one
    "clock MHz": ("gpu_mhz", "cpu_mhz"),
    "temperature C": ("gpu_temperature_c", "temperature_c"),
    "power W": ("power_w",),
}


def assess(samples: Samples, span_ns: tuple[int, int], throughput_qps: float | None = None) -> RunResult:
    """Returns the metrics, conditions and warnings that the sensors' samples give, for the measured time `span_ns`."""
    first, last = span_ns
    during = [sample for sample in samples if first <= sample["time_ns"] <= last]
    metrics = {}
    if memory := readings_of(samples, "own_gpu_memory_mib"):
        metrics["peak_gpu_memory_mib"] = Metric(max(memory), "MiB", "lower")
    if (watts := _mean_power(during)) is not None:
        metrics["power_w"] = Metric(watts, "W", "lower")
    if watts is not None and throughput_qps:
        metrics["energy_per_inference_mj"] = Metric(1000 * watts / throughput_qps, "mJ", "lower")

    conditions = {}
    for key, fold in (
        ("gpu_mhz", median),
        ("gpu_memory_mhz", median),
        ("gpu_load_percent", median),
        ("gpu_temperature_c", max),
    ):
        if values := readings_of(during, key):
            conditions[key] = fold(values)
    sensor_for = {"throttled": "throttled_by", "gpu_shared": "other_gpu_processes"}
    conditions["watched_for"] = [code for code, key in sensor_for.items() if readings_of(during or samples, key)]
    # A very short run may fall between two samples. What was on the GPU just before it still counts.
    return RunResult(metrics=metrics, conditions=conditions, warnings=_warnings(during or samples))


def readings_of(samples: Samples, key: str) -> list[Any]:
    return [sample[key] for sample in samples if key in sample]


def _mean_power(samples: Samples) -> float | None:
    """Returns the mean power in watts.

    It comes from the energy counter if there is one, since a GPU's power reading trails by a second.
    """
    counted = [sample for sample in samples if "energy_mj" in sample]
    # The counter moves in steps, so only a reading that has just moved is known to be fresh.
    fresh = [now for before, now in pairwise(counted) if now["energy_mj"] > before["energy_mj"]]
    usable = fresh if counted else [sample for sample in samples if "power_w" in sample]
    span_s = (usable[-1]["time_ns"] - usable[0]["time_ns"]) / 1e9 if usable else 0
    if span_s < LEAST_SPAN_S:
        return None
    if counted:
        return float(fresh[-1]["energy_mj"] - fresh[0]["energy_mj"]) / 1000 / span_s
    return fmean(readings_of(usable, "power_w"))


def _warnings(samples: Samples) -> list[RunWarning]:
    warnings = []
    if throttled := [reasons for reasons in readings_of(samples, "throttled_by") if reasons]:
        reasons = ", ".join(sorted({reason for at_once in throttled for reason in at_once}))
        clocks = readings_of(samples, "gpu_mhz")
        spread = f", with the GPU at {min(clocks):g} to {max(clocks):g} MHz" if clocks else ""
        warnings.append(
            RunWarning(
                "throttled",
                f"The device was slowed by {reasons} in {100 * len(throttled) / len(samples):.0f}% of the readings"
                f"{spread}. Check its cooling and power limit; timing.idle lets it rest.",
            )
        )
    if others := max(readings_of(samples, "other_gpu_processes"), default=0):
        warnings.append(
            RunWarning(
                "gpu_shared",
                f"{others} other process{'es were' if others > 1 else ' was'} on the GPU. "
                "nvidia-smi lists them; any that works there slows the run, and its power is counted too.",
            )
        )
    return warnings
