import numpy as np
import pytest

from benchfleet.analysis.summary import stats, summarise
from benchfleet.analysis.warnings import timing_warnings
from benchfleet.results import Trace


def trace(compute_ms, warmup=0, gaps=(), **phases_ms):
    """Queries one after another, each phase following the last."""
    order = [name for name in ("h2d", "compute", "d2h") if name in phases_ms or name == "compute"]
    durations = {
        name: (np.ones(len(compute_ms)) * ms * 1e6).round().astype(np.int64)
        for name, ms in {**phases_ms, "compute": np.array(compute_ms)}.items()
    }
    whole = sum(durations[name] for name in order)
    at, starts = np.cumsum(whole) - whole, {}
    for start, duration in gaps:
        at[at >= start] += duration
    for name in order:
        starts[name], at = at, at + durations[name]
    return Trace(starts, durations, warmup, list(gaps))


@pytest.mark.parametrize(
    ("count", "ranks"),
    [(1, (1, 1, 1)), (10, (9, 10, 10)), (20, (18, 19, 20)), (100, (90, 95, 100)), (1000, (900, 950, 991))],
)
def test_percentiles_have_trtexecs_ranks(count, ranks):
    found = stats(np.arange(count, 0, -1.0))
    assert (found.p90, found.p95, found.p99, found.median) == (*ranks, (count + 1) / 2)


def test_warmup_and_gaps_are_left_out_and_what_was_not_measured_is_none():
    summary = summarise(trace([50, 1, 3, 1, 3], warmup=1, gaps=[(54_000_000, 900_000_000)]), batch=8)
    assert (summary.iterations, summary.warmup_iterations, summary.walltime_s) == (4, 1, 0.008)
    assert (summary.throughput_qps, summary.samples_per_s, summary.total_compute_s) == (500, 4000, 0.008)
    assert (summary.latency_ms.max, summary.latency_ms.cv_percent) == (3, 50)
    assert summary.h2d_ms is summary.d2h_ms is summary.enqueue_ms is summary.response_ms is None
    assert summarise(trace([1])).samples_per_s is None


def test_latency_is_both_copies_and_compute_but_not_enqueue():
    assert summarise(trace([2] * 3, h2d=0.5, d2h=0.25, enqueue=9)).latency_ms.mean == 2.75


@pytest.mark.parametrize(
    ("made", "limit", "codes"),
    [
        (trace([1] * 300, enqueue=0.79, h2d=0.99, d2h=0.99), 1, []),
        (trace([1] * 300, enqueue=0.81), 1, ["enqueue_bound"]),
        (trace([1] * 300, h2d=1), 1, ["h2d_bound"]),
        (trace([1] * 300, d2h=1), 1, ["d2h_bound"]),
        (trace([0.98, 1.02] * 150), 1, ["unstable"]),
        (trace([0.98, 1.02] * 150), 5, []),
        (trace([1.06] * 150 + [1] * 150), 5, ["warming_up"]),
        (trace([1] * 150 + [1.06] * 150), 5, []),
        (trace([1] * 298), 5, ["few_iterations"]),
    ],
)
def test_warnings(made, limit, codes):
    assert [warning.code for warning in timing_warnings(summarise(made), made, limit)] == codes
