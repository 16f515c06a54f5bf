"""Whether a run keeps to its budgets."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from ..results import Check, Run, RunResult
from .metrics import select_metric

SENSED = "throttled", "gpu_shared", "drift", "missed_deadlines", "not_cooled"  # not every run could have given these


def check(result: RunResult, budgets: Iterable[dict[str, Any]]) -> list[Check]:
    """What was not measured fails."""
    checks = []
    for budget in budgets:
        metric, bound, limit = budget["metric"], budget["bound"], budget["limit"]
        value: float | None
        if (code := metric.removeprefix("warnings.")) == metric:
            value = select_metric(metric, [result]).read(result)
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
