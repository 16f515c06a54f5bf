"""Summarises a trace by trtexec's formulas, so that the statistics compare with published ones."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..results import CoreSummary, Histogram, LayerTime, Stats, Summary, Trace

BINS = 8
PIECE = 1 << 15  # values that fit the cache

MEDIAN_ERROR = 0.1  # the most by which a layer's samples may be off, as a share of their median


def percentile_rank(percent: float, count: int) -> int:
    """Returns a percentile's index among sorted values, as trtexec computes it.

    Its float32 puts p99 one higher than exact arithmetic does, when 100 divides the count.
    """
    excluded = int((np.float32(1) - np.float32(percent) / np.float32(100)) * np.float32(count))
    return max(count - 1 - excluded, 0)


def middle(ordered: NDArray[np.float64]) -> float:
    """Returns the median of sorted values. numpy sorts faster than its own median selects."""
    return float(ordered[(len(ordered) - 1) // 2] + ordered[len(ordered) // 2]) / 2


def _squares(values: NDArray[np.float64], mean: float) -> float:
    """Returns the sum of squared deviations from the mean, adding it up in pieces that fit the cache."""
    return sum(float(np.square(values[at : at + PIECE] - mean).sum()) for at in range(0, len(values), PIECE))


def stats(values: NDArray[np.float64]) -> Stats:
    ordered = np.sort(values)
    count = len(values)
    mean = float(ordered.mean())
    p90, p95, p99 = (float(ordered[percentile_rank(percent, count)]) for percent in (90, 95, 99))
    cv_percent = 100 * math.sqrt(_squares(ordered, mean) / count) / mean if mean else None
    return Stats(
        min=float(ordered[0]),
        max=float(ordered[-1]),
        mean=mean,
        median=middle(ordered),
        p90=p90,
        p95=p95,
        p99=p99,
        cv_percent=cv_percent,
    )


def summarise(trace: Trace, batch: int | None = None) -> Summary:
    """Returns the times and throughput of the measured iterations. The trace's gaps do not count as time."""

    def phase(name: str) -> Stats | None:
        return stats(trace.duration_ns[name][trace.warmup :] / 1e6) if name in trace.duration_ns else None

    starts, ends = (times[trace.warmup :] for times in trace.span_ns)
    began = starts[0]
    if trace.cores is not None and trace.warmup:  # a frame that is queued behind the warm-up has not begun
        began = max(began, trace.span_ns[1][trace.warmup - 1])
    paused_ns = sum(duration for start, duration in trace.gaps if starts[0] < start < ends[-1])
    walltime_s = int(ends[-1] - began - paused_ns) / 1e9
    response = missed = None
    if trace.pace:
        due, responses = (times["response"][trace.warmup :] for times in (trace.start_ns, trace.duration_ns))
        # The last query has its whole period, or a short run would seem to beat its own rate.
        ended = max(due[-1] + trace.pace.period_ns, (due + responses).max())
        walltime_s = int(ended - due[0] - sum(duration for _, duration in trace.gaps)) / 1e9
        response = stats(responses / 1e6)
        missed = int((responses > trace.pace.deadline_ns).sum()) + trace.pace.due - len(due)
    throughput = len(starts) / walltime_s if walltime_s > 0 else None
    latency = stats(trace.latency_ms)
    compute_only = trace.duration_ns.keys() <= {"compute", "response"}
    compute = latency if compute_only else phase("compute")
    return Summary(
        iterations=len(starts),
        warmup_iterations=trace.warmup,
        walltime_s=walltime_s,
        throughput_qps=throughput,
        samples_per_s=throughput * batch if throughput and batch else None,
        total_compute_s=int(trace.duration_ns["compute"][trace.warmup :].sum()) / 1e9 if compute else None,
        missed_deadlines=missed,
        latency_ms=latency,
        end_to_end_ms=latency if compute_only else stats((ends - starts) / 1e6),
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
    cores = trace.cores[trace.warmup :]
    compute = trace.duration_ns.get("compute")
    summaries = {}
    for name in dict.fromkeys(cores.tolist()):
        on_core = cores == name
        device = None if compute is None else stats(compute[trace.warmup :][on_core] / 1e6)
        rate = int(on_core.sum()) / walltime_s if walltime_s > 0 else None
        summaries[name] = CoreSummary(int(on_core.sum()), rate, stats(trace.latency_ms[on_core]), device)
    return summaries


def jitter_percent(latency_ms: NDArray[np.float64]) -> float:
    """Returns the standard deviation of iterations, estimated from the steps between neighbours.

    So it leaves out spikes and slow drift, neither of which a longer launch would take out of a median.
    """
    steps = np.abs(np.diff(np.log(np.maximum(latency_ms, 1e-9))))
    return 100 * 1.048 * middle(np.sort(steps)) if len(steps) else 0.0  # the factor is that of normal noise


def histogram(trace: Trace, latency: Stats) -> Histogram:
    """Returns the histogram of the latencies, from the least to p99."""
    values = trace.latency_ms
    top = latency.p99 or latency.min
    if top <= latency.min:
        above = int((values > top).sum())
        return Histogram([top, top], [len(values) - above], above)
    counts, edges = np.histogram(values, np.linspace(latency.min, top, BINS + 1))
    return Histogram(edges.tolist(), counts.tolist(), len(values) - int(counts.sum()))


def layer_times(layers: list[dict[str, Any]], times_ns: NDArray[np.int64]) -> list[LayerTime]:
    """Returns each layer's statistics. `times_ns` has a row for each layer and a column for each iteration."""
    totals, medians = times_ns.sum(axis=1).clip(0) / 1e6, np.median(times_ns, axis=1) / 1e6
    whole = float(totals.sum())
    iterations = times_ns.shape[1]
    return [
        LayerTime(
            name=layer["name"],
            total_ms=total,
            mean_ms=total / iterations,
            median_ms=None if layer.get("error_ns", 0) / 1e6 > MEDIAN_ERROR * median else median,
            percent=100 * total / whole if whole else 0.0,
            type=layer.get("type"),
            nodes=layer.get("nodes"),
        )
        for layer, total, median in zip(layers, totals.tolist(), medians.tolist(), strict=True)
    ]
