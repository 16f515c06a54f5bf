"""Follows a long run's latency, clock and temperature through windows of its time, and warns if they drift."""

from itertools import pairwise
from statistics import fmean, median
from typing import Any

import numpy as np

from ..results import RunWarning, Trace, Window
from .summary import middle
from .telemetry import READINGS, readings_of

WINDOWS = 10
LONG_S = 9.0  # a shorter run gets no windows
DRIFT_PERCENT = 5.0
LEAST_ITERATIONS = 3 * WINDOWS


def time_windows(trace: Trace, samples: list[dict[str, Any]]) -> list[Window] | None:
    """Divides the measured time into windows, each with its latency and readings. Returns None for a short run."""
    starts, ends = (times[trace.warmup :] for times in trace.span_ns)
    if len(starts) < LEAST_ITERATIONS or ends[-1] - starts[0] < LONG_S * 1e9:
        return None
    edges = np.linspace(starts[0], starts[-1] + 1, WINDOWS + 1)
    by_window = np.split(trace.latency_ms, starts.searchsorted(edges[1:-1]))
    windows = []
    for (first, last), latencies in zip(pairwise(edges), by_window, strict=True):
        if not len(latencies):
            continue
        during = [sample for sample in samples if first <= sample["time_ns"] < last]
        clock, temperature, power = (
            next((median(values) for key in keys if (values := readings_of(during, key))), None)
            for keys in READINGS.values()
        )
        windows.append(
            Window(
                start_s=float(first - starts[0]) / 1e9,
                iterations=len(latencies),
                median_ms=middle(np.sort(latencies)),
                max_ms=float(latencies.max()),
                clock_mhz=clock,
                temperature_c=temperature,
                power_w=power,
            )
        )
    return windows


def drift(windows: list[Window] | None) -> list[RunWarning]:
    """Warns if the latency or the clock at the end of a run differs from that at its start."""
    if not windows:
        return []
    first, last = windows[0], windows[-1]

    def moved(values: list[float]) -> bool:
        """Returns whether the last value is far from the first, or the last three are clear of the first three.

        Both are measured against how much the values wander from one window to the next.
        """
        if len(values) < 2:
            return False
        steps = sorted(abs(b - a) for a, b in pairwise(values))
        least = values[0] * DRIFT_PERCENT / 100
        wander = fmean(steps[:-1]) if steps[1:] else 0  # but for the largest, which may be the change itself
        apart = max(min(values[-3:]) - max(values[:3]), min(values[:3]) - max(values[-3:]))
        return abs(values[-1] - values[0]) > max(6 * wander, least) or apart > max(3 * wander, least)

    clocks = [window.clock_mhz for window in windows if window.clock_mhz]
    if not (moved([window.median_ms for window in windows]) or moved(clocks)):
        return []
    changes = [
        f"{what} from {before:.4g} to {after:.4g} {unit}"
        for what, before, after, unit in (
            ("latency", first.median_ms, last.median_ms, "ms"),
            ("clock", first.clock_mhz, last.clock_mhz, "MHz"),
            ("temperature", first.temperature_c, last.temperature_c, "C"),
        )
        if before is not None and after is not None
    ]
    advice = "For the settled figures, make --warmup as long as this run."
    return [RunWarning("drift", f"The end of the run differs from its start: {', '.join(changes)}. {advice}")]
