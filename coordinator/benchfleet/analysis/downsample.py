"""A trace reduced to what a picture can show. Each stretch keeps its slowest iteration, so no spike is lost."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..results import Trace
from .telemetry import READINGS

BINS = 40


@dataclass(frozen=True)
class DownsampledTrace:
    """Times are seconds from the first measured iteration. The histogram ends at p99, and `above` lie beyond."""

    time_s: list[float]
    median_ms: list[float]
    max_ms: list[float]
    response_ms: list[float] | None
    quartiles_ms: list[float]
    edges_ms: list[float]
    counts: list[int]
    above: int
    readings: dict[str, tuple[list[float], list[float]]]


def downsample(trace: Trace, samples: list[dict[str, Any]], p99_ms: float, stretches: int) -> DownsampledTrace:
    values, starts = trace.latency_ms, trace.span_ns[0][trace.warmup :]
    size = -(-len(values) // stretches)

    def folded(column: Any) -> Any:
        """A row to each stretch. The last is filled by mirroring itself."""
        whole, rest = np.split(column, [len(column) // size * size])
        return np.concatenate([whole, np.pad(rest, (0, -len(rest) % size), "symmetric")]).reshape(-1, size)

    rows, responses = folded(values), trace.duration_ns.get("response")
    slowest = folded(starts)[np.arange(len(rows)), rows.argmax(axis=1)]
    counts, edges = np.histogram(
        values, BINS if p99_ms > values.min() else 1, (values.min(), max(p99_ms, values.min()))
    )
    during = [each for each in samples if starts[0] <= each["time_ns"] <= starts[-1]]
    readings = {}
    for name, keys in READINGS.items():
        key = next((key for key in keys if any(key in each for each in during)), None)
        own = [each for each in during if key in each]
        if own := own[:: len(own) // stretches + 1]:
            readings[name] = (
                [(each["time_ns"] - int(starts[0])) / 1e9 for each in own],
                [each[str(key)] for each in own],
            )
    return DownsampledTrace(
        ((slowest - starts[0]) / 1e9).tolist(),
        np.median(rows, axis=1).tolist(),
        rows.max(axis=1).tolist(),
        None if responses is None else (folded(responses[trace.warmup :]).max(axis=1) / 1e6).tolist(),
        np.percentile(values, [25, 75]).tolist(),
        edges.tolist(),
        counts.tolist(),
        len(values) - int(counts.sum()),
        readings,
    )
