"""How a long run went: latency, clock and temperature in windows of its time."""

from itertools import pairwise
from statistics import fmean, median
from typing import Any

import numpy as np

from ..results import RunWarning, Trace, Window
from .summary import middle
from .telemetry import READINGS

WINDOWS, LONG_S, DRIFT_PERCENT = 10, 9.0, 5.0
LEAST_ITERATIONS = 3 * WINDOWS


def time_windows(trace: Trace, samples: list[dict[str, Any]]) -> list[Window] | None:
    starts, ends = (each[trace.warmup :] for each in trace.span_ns)
    if len(starts) < LEAST_ITERATIONS or ends[-1] - starts[0] < LONG_S * 1e9:
        return None
    edges, latencies, found = np.linspace(starts[0], starts[-1] + 1, WINDOWS + 1), trace.latency_ms, []
    for (first, last), own in zip(pairwise(edges), np.split(latencies, starts.searchsorted(edges[1:-1])), strict=True):
        if not len(own):
            continue
        during = [each for each in samples if first <= each["time_ns"] < last]
        readings = [
            next((median(values) for key in keys if (values := [each[key] for each in during if key in each])), None)
            for keys in READINGS.values()
        ]
        times = middle(np.sort(own)), float(own.max())
        found.append(Window(float(first - starts[0]) / 1e9, len(own), *times, *readings))
    return found


def drift(course: list[Window] | None) -> list[RunWarning]:
    if not course:
        return []
    first, last = course[0], course[-1]

    def moved(values: list[float]) -> bool:
        """By far more than it wanders from one window to the next, or steadily enough to part the ends' thirds."""
        if len(values) < 2:
            return False
        steps, least = sorted(abs(b - a) for a, b in pairwise(values)), values[0] * DRIFT_PERCENT / 100
        wander = fmean(steps[:-1]) if steps[1:] else 0  # but for the largest, which may be the change itself
        apart = max(min(values[-3:]) - max(values[:3]), min(values[:3]) - max(values[-3:]))
        return abs(values[-1] - values[0]) > max(6 * wander, least) or apart > max(3 * wander, least)

    if not (moved([each.median_ms for each in course]) or moved([each.clock_mhz for each in course if each.clock_mhz])):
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
