"""Which of a job's configurations is the best."""

import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

from ..results import Cell, Run
from ..results.details import BestConfig
from .metrics import select_metric

OPERATORS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt, "==": operator.eq}


@dataclass(frozen=True)
class Where:
    metric: str
    holds: Callable[[float, float], bool]
    limit: float

    @staticmethod
    def parse(text: str) -> "Where":
        match = re.fullmatch(r"\s*([\w.]+)\s*(<=|>=|<|>|==?)\s*(-?(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d\d?)?)\s*", text)
        if not match:
            raise ValueError(
                f"expected a figure, a comparison and a bare number, as in latency_ms.p99<=20, got {text!r}"
            )
        return Where(match[1], OPERATORS.get(match[2], operator.eq), float(match[3]))


def pareto_group(cell: Cell) -> tuple[str | None, str | None]:
    """A case with a sweep is a model, whose points compete. Cases without one compete with each other."""
    return cell.device, cell.case if cell.params else None


def best(cells: Sequence[Cell], runs: Sequence[Run], metric: str, conditions: Sequence[Where]) -> list[BestConfig]:
    """By each cell's medians. One with a run that did not succeed, or with a broken budget, is no candidate."""
    by_id = {run.id: run for run in runs}
    figures = {name: select_metric(name, runs) for name in (metric, *(each.metric for each in conditions))}

    def value(cell: Cell, name: str) -> float | None:
        values = [figures[name].read(by_id[id]) for id in cell.runs]
        return None if None in values else median(each for each in values if each is not None)

    def meets(cell: Cell) -> bool:
        whole = cell.succeeded == len(cell.runs) and all(each.ok for each in cell.checks)
        held = (
            (found := value(cell, each.metric)) is not None and each.holds(found, each.limit) for each in conditions
        )
        return whole and value(cell, metric) is not None and all(held)

    groups: dict[tuple[str | None, str | None], list[Cell]] = {}
    for cell in cells:
        groups.setdefault(pareto_group(cell), []).append(cell)
    found, choose = [], max if figures[metric].higher_is_better else min
    for (device, case), own in groups.items():
        candidates = list(filter(meets, own))
        winner = choose(candidates, key=lambda cell: value(cell, metric) or 0, default=None)
        found.append(
            BestConfig(device, case, winner, value(winner, metric) if winner else None, len(candidates), len(own))
        )
    return found
