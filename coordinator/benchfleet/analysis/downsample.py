"""Reduces a trace to what a chart can show. Each stretch keeps its slowest iteration, so no spike is lost."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..results import Trace
from .telemetry import READINGS

BINS = 40


@dataclass(frozen=True)
class TokenTimes:
    """The time of each decoding step, or of each stretch of them, over all requests. Steps count from 0."""

    steps: list[int]
    median_ms: list[float]
    max_ms: list[float]


@dataclass(frozen=True)
class DownsampledTrace:
    """A run's latencies, their histogram and its sensor readings, for charts.

    Times are seconds from the first measured iteration. The histogram ends at p99, and `above` counts the rest.
    """

    time_s: list[float]
    median_ms: list[float]
    max_ms: list[float]
    response_ms: list[float] | None
    quartiles_ms: list[float]
    edges_ms: list[float]
    counts: list[int]
    above: int
    readings: dict[str, tuple[list[float], list[float]]]
    by_token: TokenTimes | None = None


def downsample(trace: Trace, samples: list[dict[str, Any]], p99_ms: float, stretches: int) -> DownsampledTrace:
    """Reduces the measured iterations, and each sensor's `samples`, to at most `stretches` points."""
    values = trace.latency_ms
    starts = trace.span_ns[0][trace.warmup :]
    size = -(-len(values) // stretches)

    def in_rows(column: Any) -> Any:
        """Returns a row for each stretch. The last is filled by mirroring itself."""
        whole, rest = np.split(column, [len(column) // size * size])
        return np.concatenate([whole, np.pad(rest, (0, -len(rest) % size), "symmetric")]).reshape(-1, size)

    rows = in_rows(values)
    responses = trace.duration_ns.get("response")
    slowest = in_rows(starts)[np.arange(len(rows)), rows.argmax(axis=1)]
    counts, edges = np.histogram(
        values, BINS if p99_ms > values.min() else 1, (values.min(), max(p99_ms, values.min()))
    )
    during = [sample for sample in samples if starts[0] <= sample["time_ns"] <= starts[-1]]
    readings = {}
    for name, keys in READINGS.items():
        key = next((key for key in keys if any(key in sample for sample in during)), None)
        with_key = [sample for sample in during if key in sample]
        if with_key := with_key[:: len(with_key) // stretches + 1]:
            readings[name] = (
                [(sample["time_ns"] - int(starts[0])) / 1e9 for sample in with_key],
                [sample[str(key)] for sample in with_key],
            )
    return DownsampledTrace(
        time_s=((slowest - starts[0]) / 1e9).tolist(),
        median_ms=np.median(rows, axis=1).tolist(),
        max_ms=rows.max(axis=1).tolist(),
        response_ms=None if responses is None else (in_rows(responses[trace.warmup :]).max(axis=1) / 1e6).tolist(),
        quartiles_ms=np.percentile(values, [25, 75]).tolist(),
        edges_ms=edges.tolist(),
        counts=counts.tolist(),
        above=len(values) - int(counts.sum()),
        readings=readings,
        by_token=None if trace.token_ns is None else _by_token(trace.token_ns[trace.warmup :, 1:] / 1e6, stretches),
    )


def _by_token(gaps_ms: Any, stretches: int) -> TokenTimes | None:
    if not gaps_ms.size:
        return None
    steps = range(0, gaps_ms.shape[1], -(-gaps_ms.shape[1] // stretches))
    parts = [gaps_ms[:, first : first + steps.step] for first in steps]
    return TokenTimes(list(steps), [float(np.median(part)) for part in parts], [float(part.max()) for part in parts])
