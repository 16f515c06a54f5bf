"""Groups repeats into cells, each with a median and a spread. A run, not an iteration, is one observation."""

import json
from collections.abc import Callable
from dataclasses import replace
from statistics import median
from typing import Any, Protocol

from ..results import Cell, Run, Spread
from .budgets import worst_checks
from .metrics import TOKEN_RATES, TOKEN_TIMES, rate, select_metric


def pareto_group(cell: Cell) -> tuple[str | None, str | None]:
    """Returns a key that is equal for cells that compete with each other on one device.

    A case with a sweep is a model, whose points compete. Cases without a sweep compete with each other.
    """
    return cell.device, cell.case if cell.params else None


def spread(values: list[float | None]) -> Spread | None:
    """Returns the median and the range of the values that were measured, or None if none was."""
    measured = [value for value in values if value is not None]
    if not measured:
        return None
    middle, low, high = median(measured), min(measured), max(measured)
    return Spread(middle, low, high, 100 * (high - low) / abs(middle) if len(measured) > 1 and middle else None)


class HasSweepPoint(Protocol):
    """Anything that belongs to one configuration of a job, such as a run or a cell."""

    @property
    def case(self) -> str | None: ...

    @property
    def params(self) -> dict[str, Any]: ...


def point_key(run: HasSweepPoint) -> str:
    """Returns a key that is equal for runs of the same case and sweep point."""
    return json.dumps([run.case, run.params], sort_keys=True)


def cells(runs: list[Run], column: Callable[[Run], str | None] = lambda run: run.device) -> list[Cell]:
    """Returns a cell for each case, sweep point and `column`."""
    groups: dict[tuple[str, str | None], list[Run]] = {}
    for run in runs:
        groups.setdefault((point_key(run), column(run)), []).append(run)
    return _mark_pareto_optimal([_cell(members, device) for (_, device), members in groups.items()])


def _mark_pareto_optimal(cells: list[Cell]) -> list[Cell]:
    """Marks a cell as Pareto-optimal if no cell of its group with less latency has more throughput."""
    by_samples = all(cell.samples_per_s for cell in cells if cell.latency_ms)
    rated = [
        (cell.latency_ms.median, rate.median, at)
        for at, cell in enumerate(cells)
        if cell.latency_ms
        and not cell.generation
        and (rate := cell.samples_per_s if by_samples else cell.throughput_qps)
    ]
    highest: dict[object, float] = {}  # each group's throughput so far
    for _, throughput, at in sorted(rated):
        group = pareto_group(cells[at])
        before = highest.get(group, 0)
        cells[at] = replace(cells[at], unbeaten=throughput >= before)
        highest[group] = max(before, throughput)
    return cells


def _cell(runs: list[Run], device: str | None) -> Cell:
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
        metrics={name: metric for name, metric in metrics.items() if metric},
        checks=worst_checks(succeeded),
        generation=_token_figures([run for run in succeeded if run.generation]),
    )


def _token_figures(runs: list[Run]) -> dict[str, Spread]:
    figures = {name: select_metric(name, []).read for name in (*TOKEN_TIMES, *TOKEN_RATES) if runs}
    return {name: found for name, read in figures.items() if (found := spread(list(map(read, runs))))}
