"""Chooses the best of a job's configurations."""

import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

from ..results import Cell, Run
from ..results.details import BestConfig
from .cells import pareto_group
from .metrics import select_metric

OPERATORS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt, "==": operator.eq}


@dataclass(frozen=True)
class Where:
    """A condition on a metric, such as `latency_ms.p99<=20`."""

    metric: str
    holds: Callable[[float, float], bool]
    limit: float

    @staticmethod
    def parse(text: str) -> "Where":
        match = re.fullmatch(r"\s*([\w.]+)\s*(<=|>=|<|>|==?)\s*(-?(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d\d?)?)\s*", text)
        if not match:
            raise ValueError(
                f"expected a metric, a comparison and a bare number, as in latency_ms.p99<=20, got {text!r}"
            )
        return Where(match[1], OPERATORS.get(match[2], operator.eq), float(match[3]))


def best(cells: Sequence[Cell], runs: Sequence[Run], metric: str, conditions: Sequence[Where]) -> list[BestConfig]:
    """Returns the best cell of each group that meets the conditions, by the medians of the cells' runs.

    A cell with a run that did not succeed, or with a broken budget, is no candidate.
    """
    by_id = {run.id: run for run in runs}
    selectors = {name: select_metric(name, runs) for name in (metric, *(condition.metric for condition in conditions))}

    def value(cell: Cell, name: str) -> float | None:
        values = [selectors[name].read(by_id[id]) for id in cell.runs]
        return None if None in values else median(number for number in values if number is not None)

    def meets(cell: Cell) -> bool:
        if cell.succeeded != len(cell.runs) or not all(check.ok for check in cell.checks):
            return False
        return value(cell, metric) is not None and all(
            (measured := value(cell, condition.metric)) is not None and condition.holds(measured, condition.limit)
            for condition in conditions
        )

    groups: dict[tuple[str | None, str | None], list[Cell]] = {}
    for cell in cells:
        groups.setdefault(pareto_group(cell), []).append(cell)
    winners = []
    choose = max if selectors[metric].higher_is_better else min
    for (device, case), group in groups.items():
        candidates = list(filter(meets, group))
        winner = choose(candidates, key=lambda cell: value(cell, metric) or 0, default=None)
        winners.append(
            BestConfig(
                device=device,
                case=case,
                cell=winner,
                value=value(winner, metric) if winner else None,
                candidates=len(candidates),
                of=len(group),
            )
        )
    return winners
