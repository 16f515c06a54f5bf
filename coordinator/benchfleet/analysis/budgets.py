"""Whether a run keeps to its budgets, and which of a job's configurations is the best."""

import math
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from ..results import Cell, Check, Result, Run
from .figures import figure

SENSED = "throttled", "gpu_shared", "drift", "missed_deadlines", "not_cooled"  # not every run could have given these
OPERATORS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt, "==": operator.eq}


def check(result: Result, budgets: Iterable[dict[str, Any]]) -> list[Check]:
    """What was not measured fails."""
    checks = []
    for budget in budgets:
        metric, bound, limit = budget["metric"], budget["bound"], budget["limit"]
        value: float | None
        if (code := metric.removeprefix("warnings.")) == metric:
            value = figure(metric, [result]).read(result)
        else:
            value = sum(each.code == code for each in result.warnings)
            watched = [*result.conditions.get("watched_for", []), *["not_cooled"] * ("cool_to_c" in result.conditions)]
            value = value if value or code not in SENSED or code in watched else None
        ok = value is not None and (value <= limit if bound == "max" else value >= limit)
        checks.append(Check(metric, limit, value, ok, bound))
    return worst_first(checks)


def excess(check: Check) -> float:
    """How far past its limit it is, as a share of that. Under 0, how much room is left."""
    if check.value is None:
        return math.inf
    past = check.value - check.limit if check.bound == "max" else check.limit - check.value
    return past / abs(check.limit) if check.limit else past if past else -math.inf


def worst_first(checks: Iterable[Check]) -> list[Check]:
    return sorted(checks, key=lambda each: (each.ok, -excess(each)))


def of_cell(runs: Sequence[Run]) -> list[Check]:
    """Every launch must keep to a budget, so the worst stands for the cell."""
    worst: dict[tuple[str, str], Check] = {}
    for each in worst_first(each for run in runs for each in run.checks):
        worst.setdefault((each.metric, each.bound), each)
    return list(worst.values())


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


@dataclass(frozen=True)
class Best:
    """`cell` is None where no configuration meets the conditions."""

    device: str | None
    case: str | None
    cell: Cell | None
    value: float | None
    candidates: int
    of: int


def contest(cell: Cell) -> tuple[str | None, str | None]:
    """A case with a sweep is a model, whose points compete. Cases without one compete with each other."""
    return cell.device, cell.case if cell.params else None


def best(cells: Sequence[Cell], runs: Sequence[Run], metric: str, conditions: Sequence[Where]) -> list[Best]:
    """By each cell's medians. One with a run that did not succeed, or with a broken budget, is no candidate."""
    by_id = {run.id: run for run in runs}
    figures = {name: figure(name, runs) for name in (metric, *(each.metric for each in conditions))}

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
        groups.setdefault(contest(cell), []).append(cell)
    found, choose = [], max if figures[metric].higher_is_better else min
    for (device, case), own in groups.items():
        candidates = list(filter(meets, own))
        winner = choose(candidates, key=lambda cell: value(cell, metric) or 0, default=None)
        found.append(Best(device, case, winner, value(winner, metric) if winner else None, len(candidates), len(own)))
    return found
