"""Selects the one metric of a run that a verdict rests on."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields

from ..results import Run, RunResult, Stats, Summary

SHORT_NAMES = {
    "median": "latency_ms.median",
    "mean": "latency_ms.mean",
    **{p: f"latency_ms.{p}" for p in ("p90", "p95", "p99")},
}
RATES = ["throughput_qps", "samples_per_s"]
PHASES = [field.name for field in fields(Summary) if field.name.endswith("_ms")]
TOTALS = {"iterations": "", "warmup_iterations": "", "missed_deadlines": "", "walltime_s": "s", "total_compute_s": "s"}
SUMMARY_METRICS = [
    *SHORT_NAMES,
    "throughput",
    *RATES,
    *TOTALS,
    *(f"{phase}.{field.name}" for phase in PHASES for field in fields(Stats)),
]
TOKEN_TIMES = ["ttft_ms", "itl_ms", "tpot_ms"]  # alone, each stands for its median
TOKEN_RATES = ["prefill_tokens_per_s", "decode_tokens_per_s"]
GENERATION_METRICS = [*TOKEN_RATES, *(f"{time}.{field.name}" for time in TOKEN_TIMES for field in fields(Stats))]


@dataclass(frozen=True)
class MetricSelector:
    """A metric's unit and direction, and a function that reads it from a run."""

    read: Callable[[RunResult], float | None]
    unit: str
    higher_is_better: bool

    def log_cost(self, run: Run) -> float | None:
        """Returns the logarithm of the run's value, signed so that more is worse. It is None unless that is above 0."""
        value = self.read(run) if run.state == "succeeded" else None
        return None if value is None or value <= 0 else math.log(value) * (-1 if self.higher_is_better else 1)

    def log_costs(self, runs: Sequence[Run]) -> list[float]:
        return [value for run in runs if (value := self.log_cost(run)) is not None]

    def value(self, log_cost: float) -> float:
        """Converts a log cost back into the metric's unit."""
        return math.exp(-log_cost if self.higher_is_better else log_cost)


def rate(run: RunResult, name: str) -> float | None:
    """Returns a throughput from the run's summary, or from the metrics of a program that reports its own."""
    return getattr(run.summary, name, None) or (run.metrics[name].value if name in run.metrics else None)


def primary_metric(runs: Sequence[Run]) -> str:
    """Returns the metric to judge by when none is named.

    That is the median latency. For a program without a summary it is the metric that it names as `lead`, or its first.
    """
    if any(run.generation and not run.summary and "lead" in run.conditions for run in runs):
        return "decode_tokens_per_s"  # llama.cpp has no time for a whole request
    succeeded = [run for run in runs if run.state == "succeeded"]
    if any(run.summary for run in succeeded):
        return "median"
    return next((run.conditions.get("lead", name) for run in reversed(succeeded) for name in run.metrics), "median")


def select_metric(metric: str, runs: Sequence[RunResult]) -> MetricSelector:
    """Returns the selector for a metric's name.

    `runs` are all that it will be read from, so that the name means the same in each.
    """
    reported = next((run.metrics[metric] for run in runs if metric in run.metrics), None)
    # A program may call a metric of its own `mean`.
    path = "" if reported and metric not in RATES else SHORT_NAMES.get(metric, metric)
    if path == "throughput":
        by_samples = all(rate(run, "samples_per_s") for run in runs if rate(run, "throughput_qps"))
        path = "samples_per_s" if by_samples else "throughput_qps"
    if path in RATES:
        return MetricSelector(lambda run: rate(run, path), "samples/s" if path == "samples_per_s" else "qps", True)
    if path in TOTALS:
        return MetricSelector(lambda run: getattr(run.summary, path, None), TOTALS[path], path.endswith("iterations"))
    if path in TOKEN_RATES:
        return MetricSelector(lambda run: getattr(run.generation, path, None), "tokens/s", True)
    if path in (*SUMMARY_METRICS, *GENERATION_METRICS, *TOKEN_TIMES):
        time, _, name = path.partition(".")
        part, unit = "generation" if time in TOKEN_TIMES else "summary", "%" if name == "cv_percent" else "ms"
        return MetricSelector(
            lambda run: getattr(getattr(getattr(run, part), time, None), name or "median", None), unit, False
        )
    return MetricSelector(
        lambda run: run.metrics[metric].value if metric in run.metrics else None,
        reported.unit if reported else "",
        reported is not None and reported.better == "higher",
    )
