"""Checks whether a run keeps to its budgets."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from ..results import Check, Run, RunResult
from .metrics import select_metric

# These warnings need a sensor or a setting that not every run has, so their absence alone proves nothing.
NEED_WATCHING = "throttled", "gpu_shared", "drift", "missed_deadlines", "not_cooled"


def check(result: RunResult, budgets: Iterable[dict[str, Any]]) -> list[Check]:
    """Returns a check for each budget, the worst first. A budget on what was not measured fails."""
    checks = []
    for budget in budgets:
        metric, bound, limit = budget["metric"], budget["bound"], budget["limit"]
        value: float | None
        if (code := metric.removeprefix("warnings.")) == metric:
            value = select_metric(metric, [result]).read(result)
        else:
            value = _warning_count(result, code)
        ok = value is not None and (value <= limit if bound == "max" else value >= limit)
        checks.append(Check(metric, limit, value, ok, bound))
    return worst_first(checks)


def _warning_count(result: RunResult, code: str) -> int | None:
    """Returns how often the run gave the warning, or None if nothing watched for its cause."""
    count = sum(warning.code == code for warning in result.warnings)
    is_watched = code in result.conditions.get("watched_for", []) or (
        code == "not_cooled" and "cool_to_c" in result.conditions
    )
    return count if count or code not in NEED_WATCHING or is_watched else None


def excess(check: Check) -> float:
    """Returns how far the value is past its limit, as a share of the limit. It is negative while room is left."""
    if check.value is None:
        return math.inf
    past = check.value - check.limit if check.bound == "max" else check.limit - check.value
    return past / abs(check.limit) if check.limit else past if past else -math.inf


def worst_first(checks: Iterable[Check]) -> list[Check]:
    return sorted(checks, key=lambda check: (check.ok, -excess(check)))


def worst_checks(runs: Sequence[Run]) -> list[Check]:
    """Returns the worst check of each budget among a cell's runs, since every run must keep to a budget."""
    worst: dict[tuple[str, str], Check] = {}
    for outcome in worst_first(outcome for run in runs for outcome in run.checks):
        worst.setdefault((outcome.metric, outcome.bound), outcome)
    return list(worst.values())
