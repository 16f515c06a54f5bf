"""Repeats folded into a median and a spread. The launch, not the iteration, is the unit of evidence."""

import json
from collections.abc import Callable
from dataclasses import replace
from statistics import median
from typing import Any, Protocol

from ..results import Cell, Run, Spread
from .best_config import pareto_group
from .budgets import of_cell
from .metrics import rate


def spread(values: list[float | None]) -> Spread | None:
    known = [value for value in values if value is not None]
    if not known:
        return None
    middle, low, high = median(known), min(known), max(known)
    return Spread(middle, low, high, 100 * (high - low) / abs(middle) if len(known) > 1 and middle else None)


class AtPoint(Protocol):
    @property
    def case(self) -> str | None: ...

    @property
    def params(self) -> dict[str, Any]: ...


def point_of(run: AtPoint) -> str:
    return json.dumps([run.case, run.params], sort_keys=True)


def cells(runs: list[Run], column: Callable[[Run], str | None] = lambda run: run.device) -> list[Cell]:
    """A cell for each case, sweep point and `column`."""
    groups: dict[tuple[str, str | None], list[Run]] = {}
    for run in runs:
        groups.setdefault((point_of(run), column(run)), []).append(run)
    return _marked([_fold(members, device) for (_, device), members in groups.items()])


def _marked(folded: list[Cell]) -> list[Cell]:
    """Going up in latency, a cell is unbeaten if no quicker one of its device has more throughput."""
    by_samples = all(cell.samples_per_s for cell in folded if cell.latency_ms)
    rated = [
        (cell.latency_ms.median, rate.median, at)
        for at, cell in enumerate(folded)
        if cell.latency_ms and (rate := cell.samples_per_s if by_samples else cell.throughput_qps)
    ]
    most: dict[object, float] = {}
    for _, throughput, at in sorted(rated):
        before = most.get(pareto_group(folded[at]), 0)
        folded[at], most[pareto_group(folded[at])] = (
            replace(folded[at], unbeaten=throughput >= before),
            max(before, throughput),
        )
    return folded


def _fold(runs: list[Run], device: str | None) -> Cell:
    succeeded = [run for run in runs if run.state == "succeeded"]
    summaries = [run.summary for run in succeeded if run.summary]
    metrics = {
        name: spread([run.metrics[name].value for run in succeeded if name in run.metrics])
        for name in dict.fromkeys(name for run in succeeded for name in run.metrics)
    }
    return Cell(
        case=runs[0].case,
        params=runs[0].params,
        device=device,
        runs=[run.id for run in runs],
        succeeded=len(succeeded),
        latency_ms=spread([summary.latency_ms.median for summary in summaries]),
        p99_ms=spread([summary.latency_ms.p99 for summary in summaries]),
        throughput_qps=spread([rate(run, "throughput_qps") for run in succeeded]),
        samples_per_s=spread([rate(run, "samples_per_s") for run in succeeded]),
        metrics={name: each for name, each in metrics.items() if each},
        checks=of_cell(succeeded),
    )
