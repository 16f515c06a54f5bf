"""Warnings about a run's timing. Each gives the observation and a next step."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..results import RunWarning, Summary, Trace
from .summary import middle

WARMING_PERCENT = 5.0
# The coefficient of variation, in percent, above which a run is unstable.
UNSTABLE_ON_CPU = 5.0
UNSTABLE_ON_ACCELERATOR = 1.0
UNSTABLE_ON_GPU = 2.5  # as in trtexec
HOST_BOUND = 0.1  # of the time
ITERATIONS_FOR_P99 = 299  # the fewest whose largest value bounds p99 with 95% confidence


def timing_warnings(
    summary: Summary, trace: Trace | None, unstable_above: float, streams: int = 1
) -> Iterator[RunWarning]:
    """Yields the warnings that a summary and its trace call for. `unstable_above` is in percent."""
    compute = summary.compute_ms or summary.latency_ms
    if summary.enqueue_ms and summary.enqueue_ms.median > 0.8 * compute.median:
        yield RunWarning(
            "enqueue_bound",
            f"Enqueueing takes {summary.enqueue_ms.median:.3g} ms against {compute.median:.3g} ms of compute, so the "
            "host may limit throughput. Try a CUDA graph or a larger batch.",
        )
    for code, what, copy in ("h2d_bound", "inputs to", summary.h2d_ms), ("d2h_bound", "outputs from", summary.d2h_ms):
        if copy and copy.median >= compute.median:
            yield RunWarning(
                code,
                f"Copying {what} the device takes {copy.median:.3g} ms against {compute.median:.3g} ms of compute. "
                "Use a smaller type or, on a GPU, turn transfers off to measure compute alone.",
            )
    # Cores of different types differ from each other, which is no instability.
    parts = [core.compute_ms or core.latency_ms for core in summary.cores.values()] if summary.cores else [compute]
    if (cv_percent := max(part.cv_percent or 0 for part in parts)) > unstable_above:
        yield RunWarning(
            "unstable",
            f"Compute time varies by {cv_percent:.1f}% (the limit is {unstable_above:g}%). "
            "Stop other load, fix the clocks, and use --repeats before trusting small differences.",
        )
    if summary.missed_deadlines and trace and trace.pace:
        left = trace.pace.due - len(trace.latency_ms)
        given_up = f", and {left:,} of those were given up" if left else ""
        yield RunWarning(
            "missed_deadlines",
            f"{summary.missed_deadlines:,} of {trace.pace.due:,} queries missed their deadline of "
            f"{trace.pace.deadline_ns / 1e6:.4g} ms{given_up}. "
            "Read response_ms, which counts the wait, rather than latency_ms.",
        )
    if streams > 1:
        yield RunWarning(
            "multiple_streams",
            f"{streams} streams shared the GPU, so a query's latency includes waiting for the others. "
            "Read the throughput, and use one stream for latency.",
        )
    if trace and (summary.iterations or 0) >= 10 and len(parts) == 1:
        first, second = (middle(np.sort(half)) for half in np.array_split(trace.latency_ms, 2))
        if second and first > second * (1 + WARMING_PERCENT / 100):
            yield RunWarning(
                "warming_up",
                f"The first half of the run was {100 * (first / second - 1):.0f}% slower than the second. "
                "Try a longer --warmup.",
            )
    if summary.iterations is not None and summary.iterations < ITERATIONS_FOR_P99:
        yield RunWarning(
            "few_iterations",
            f"p99 rests on {summary.iterations} iterations and needs {ITERATIONS_FOR_P99}. "
            "Raise --iterations or --duration if the tail matters.",
        )


def idle_share(trace: Trace) -> float:
    """Returns the share of the measured time in which the GPU neither copied nor computed. Gaps do not count."""
    phases = [phase for phase in ("h2d", "compute", "d2h") if phase in trace.start_ns]
    starts = np.concatenate([trace.start_ns[phase][trace.warmup :] for phase in phases])
    ends = starts + np.concatenate([trace.duration_ns[phase][trace.warmup :] for phase in phases])
    order = np.argsort(starts, kind="stable")
    starts, ends = starts[order], np.maximum.accumulate(ends[order])
    paused = sum(max(length, 0) for start, length in trace.gaps if starts[0] < start < ends[-1])
    whole = int(ends[-1] - starts[0]) - paused
    return (int((starts[1:] - ends[:-1]).clip(0).sum()) - paused) / whole if whole > 0 else 0.0


def host_bound(trace: Trace, timing: Mapping[str, Any]) -> Iterator[RunWarning]:
    """Warns if the GPU often waited for the host. It applies only to the CUDA loop, with queries back to back."""
    if "in_flight" not in timing or trace.pace or timing["idle_s"] or (share := idle_share(trace)) <= HOST_BOUND:
        return
    remedies = {
        "timing.in_flight = 2": timing["in_flight"] == 1,
        "timing.cuda_graph": not timing["cuda_graph"],
        "timing.spin_wait": not timing["spin_wait"],
        "timing.transfers = false": timing["transfers"],
    }
    tries = ", ".join([*(name for name, applies in remedies.items() if applies), "a larger batch"])
    message = f"The GPU was idle for {share:.0%} of the time, waiting for the host, so the throughput is the host's."
    yield RunWarning("host_bound", f"{message} Try: {tries}.")


def non_finite_warning(name: str, bad: int, total: int) -> RunWarning:
    return RunWarning(
        "non_finite_output",
        f"The output {name} has {bad} NaN or infinite values of {total}. "
        "Give real inputs with --input, or find where they start with --dump-layers.",
    )
