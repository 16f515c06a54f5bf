"""The one figure of a launch that a verdict rests on."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields

from ..results import Run, RunResult, Stats, Summary

SHORT = {
    "median": "latency_ms.median",
    "mean": "latency_ms.mean",
    **{p: f"latency_ms.{p}" for p in ("p90", "p95", "p99")},
}
RATES = ["throughput_qps", "samples_per_s"]
PHASES = [each.name for each in fields(Summary) if each.name.endswith("_ms")]
TOTALS = {"iterations": "", "warmup_iterations": "", "missed_deadlines": "", "walltime_s": "s", "total_compute_s": "s"}
OF_SUMMARY = [
    *SHORT,
    "throughput",
    *RATES,
    *TOTALS,
    *(f"{phase}.{each.name}" for phase in PHASES for each in fields(Stats)),
]


@dataclass(frozen=True)
class MetricSelector:
    read: Callable[[RunResult], float | None]
    unit: str
    higher_is_better: bool

    def log_cost(self, run: Run) -> float | None:
        """Its logarithm, signed so that more is worse."""
        value = self.read(run) if run.state == "succeeded" else None
        return None if value is None or value <= 0 else math.log(value) * (-1 if self.higher_is_better else 1)

    def log_costs(self, runs: Sequence[Run]) -> list[float]:
        return [value for run in runs if (value := self.log_cost(run)) is not None]

    def value(self, log_cost: float) -> float:
        return math.exp(-log_cost if self.higher_is_better else log_cost)


def rate(run: RunResult, name: str) -> float | None:
    """The summary's, or that of a program which reports its own."""
    return getattr(run.summary, name, None) or (run.metrics[name].value if name in run.metrics else None)


def primary_metric(runs: Sequence[Run]) -> str:
    """The figure to judge by when none is named. A program without a summary says so, or has it first."""
    succeeded = [run for run in runs if run.state == "succeeded"]
    if any(run.summary for run in succeeded):
        return "median"
    return next((run.conditions.get("lead", name) for run in reversed(succeeded) for name in run.metrics), "median")


def select_metric(metric: str, runs: Sequence[RunResult]) -> MetricSelector:
    """`runs` are all that it will be read from, so that it means the same in each."""
    known = next((run.metrics[metric] for run in runs if metric in run.metrics), None)
    path = "" if known and metric not in RATES else SHORT.get(metric, metric)  # a program may call its own `mean`
    if path == "throughput":
        path = RATES[all(rate(run, RATES[1]) for run in runs if rate(run, RATES[0]))]
    if path in RATES:
        return MetricSelector(lambda run: rate(run, path), "samples/s" if path == RATES[1] else "qps", True)
    if path in TOTALS:
        return MetricSelector(lambda run: getattr(run.summary, path, None), TOTALS[path], path.endswith("iterations"))
    if path in OF_SUMMARY:
        phase, _, name = path.partition(".")
        unit = "%" if name == "cv_percent" else "ms"
        return MetricSelector(lambda run: getattr(getattr(run.summary, phase, None), name, None), unit, False)
    return MetricSelector(
        lambda run: run.metrics[metric].value if metric in run.metrics else None,
        known.unit if known else "",
        known is not None and known.better == "higher",
    )
