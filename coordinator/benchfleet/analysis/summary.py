"""A trace's summary, by trtexec's formulas so that figures compare with published ones."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..results import CoreSummary, Histogram, LayerTime, Stats, Summary, Trace

BINS, PIECE = 8, 1 << 15


def percentile_rank(percent: float, count: int) -> int:
    """trtexec's rank, in its float32: that puts p99 one higher than exact arithmetic when 100 divides the count."""
    excluded = int((np.float32(1) - np.float32(percent) / np.float32(100)) * np.float32(count))
    return max(count - 1 - excluded, 0)


def middle(ordered: NDArray[np.float64]) -> float:
    """The median of sorted values. numpy sorts faster than its own median selects."""
    return float(ordered[(len(ordered) - 1) // 2] + ordered[len(ordered) // 2]) / 2


def _squares(values: NDArray[np.float64], mean: float) -> float:
    """In pieces that fit the cache."""
    return sum(float(np.square(values[at : at + PIECE] - mean).sum()) for at in range(0, len(values), PIECE))


def stats(values: NDArray[np.float64]) -> Stats:
    ordered, count = np.sort(values), len(values)
    mean = float(ordered.mean())
    p90, p95, p99 = (float(ordered[percentile_rank(percent, count)]) for percent in (90, 95, 99))
    cv_percent = 100 * math.sqrt(_squares(ordered, mean) / count) / mean if mean else None
    return Stats(float(ordered[0]), float(ordered[-1]), mean, middle(ordered), p90, p95, p99, cv_percent)


def summarise(trace: Trace, batch: int | None = None) -> Summary:
    def phase(name: str) -> Stats | None:
        return stats(trace.duration_ns[name][trace.warmup :] / 1e6) if name in trace.duration_ns else None

    starts, ends = (each[trace.warmup :] for each in trace.span_ns)
    began = starts[0]
    if trace.cores is not None and trace.warmup:  # a frame that is queued behind the warm-up has not begun
        began = max(began, trace.span_ns[1][trace.warmup - 1])
    paused_ns = sum(duration for start, duration in trace.gaps if starts[0] < start < ends[-1])
    walltime_s = int(ends[-1] - began - paused_ns) / 1e9
    response = missed = None
    if trace.pace:
        due, responses = (each["response"][trace.warmup :] for each in (trace.start_ns, trace.duration_ns))
        # The last query has its whole period, or a short run would seem to beat its own rate.
        ended = max(due[-1] + trace.pace.period_ns, (due + responses).max())
        walltime_s = int(ended - due[0] - sum(duration for _, duration in trace.gaps)) / 1e9
        response = stats(responses / 1e6)
        missed = int((responses > trace.pace.deadline_ns).sum()) + trace.pace.due - len(due)
    throughput = len(starts) / walltime_s if walltime_s > 0 else None
    latency, alone = stats(trace.latency_ms), trace.duration_ns.keys() <= {"compute", "response"}
    compute = latency if alone else phase("compute")
    return Summary(
        iterations=len(starts),
        warmup_iterations=trace.warmup,
        walltime_s=walltime_s,
        throughput_qps=throughput,
        samples_per_s=throughput * batch if throughput and batch else None,
        total_compute_s=int(trace.duration_ns["compute"][trace.warmup :].sum()) / 1e9 if compute else None,
        missed_deadlines=missed,
        latency_ms=latency,
        end_to_end_ms=latency if alone else stats((ends - starts) / 1e6),
        response_ms=response,
        enqueue_ms=phase("enqueue"),
        h2d_ms=phase("h2d"),
        compute_ms=compute,
        d2h_ms=phase("d2h"),
        cores=_by_core(trace, walltime_s),
    )


def _by_core(trace: Trace, walltime_s: float) -> dict[str, CoreSummary] | None:
    if trace.cores is None:
        return None
    cores, compute, found = trace.cores[trace.warmup :], trace.duration_ns.get("compute"), {}
    for name in dict.fromkeys(cores.tolist()):
        own = cores == name
        device = None if compute is None else stats(compute[trace.warmup :][own] / 1e6)
        rate = int(own.sum()) / walltime_s if walltime_s > 0 else None
        found[name] = CoreSummary(int(own.sum()), rate, stats(trace.latency_ms[own]), device)
    return found


def histogram(trace: Trace, latency: Stats) -> Histogram:
    values, top = trace.latency_ms, latency.p99 or latency.min
    if top <= latency.min:
        above = int((values > top).sum())
        return Histogram([top, top], [len(values) - above], above)
    counts, edges = np.histogram(values, np.linspace(latency.min, top, BINS + 1))
    return Histogram(edges.tolist(), counts.tolist(), len(values) - int(counts.sum()))


def layer_times(layers: list[dict[str, Any]], times_ns: NDArray[np.int64]) -> list[LayerTime]:
    """From a row per layer and a column per iteration."""
    totals, medians = times_ns.sum(axis=1) / 1e6, np.median(times_ns, axis=1) / 1e6
    whole, iterations = float(totals.sum()), times_ns.shape[1]
    return [
        LayerTime(
            layer["name"],
            total,
            total / iterations,
            median,
            100 * total / whole if whole else 0.0,
            layer.get("type"),
            layer.get("nodes"),
        )
        for layer, total, median in zip(layers, totals.tolist(), medians.tolist(), strict=True)
    ]
