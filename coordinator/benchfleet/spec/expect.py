"""Turns a spec's `[expect]` table into a list of budgets, and checks every name in it."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.util.nested import leaves
from benchfleet_protocol.util.suggest import suggest

from ..analysis.metrics import SUMMARY_METRICS
from ..results import WARNING_CODES


def budgets(table: dict[str, Any], metrics: Sequence[str], warnings: Sequence[str] = ()) -> list[dict[str, Any]]:
    """Returns the budgets, each with its `metric`, `bound` and `limit`.

    `metrics` are the names or patterns that the engine may give, and `warnings` the codes that it adds. A key that is
    `false` drops an inherited budget.
    """
    limits: dict[tuple[str, str], float] = {}
    names = [*SUMMARY_METRICS, *metrics]
    for path, value in leaves(table, keep_empty=True):
        key = ".".join(path)
        if value == {}:
            raise BadInput(f"expect.{key}: give it a min or a max", "missing_argument")
        if key == "no_warnings":
            limits |= {(f"warnings.{code}", "max"): 0 for code in _codes(value, [*WARNING_CODES, *warnings])}
            continue
        bounded = key.endswith((".min", ".max")) and not (value is False and key in names)
        metric, _, bound = key.rpartition(".") if bounded else (key, "", "")
        if metric not in SUMMARY_METRICS and not any(fnmatchcase(metric, pattern) for pattern in metrics):
            if f"{metric}.max" in names:  # latency_ms = { max = 1 } could mean two things
                raise BadInput(f'expect.{metric}: say which figure, as in "{metric}.p99" = {{ max = 33 }}', "ambiguous")
            raise BadInput(
                f"expect: there is no figure {metric}; {suggest(metric, [*names, 'no_warnings'])}",
                "unknown_name",
            )
        if value is False:
            limits = {
                (name, side): limit
                for (name, side), limit in limits.items()
                if name != metric or bound not in ("", side)
            }
        elif not bound or type(value) not in (int, float):
            raise BadInput(
                f"expect.{key}: expected {{ min = NUMBER }} or {{ max = NUMBER }}, without a unit, got {value!r}",
                "invalid_value",
            )
        else:
            limits[metric, bound] = value
    for (metric, bound), limit in limits.items():
        if bound == "min" and limit > limits.get((metric, "max"), limit):
            raise BadInput(f"expect.{metric}: its min is above its max", "conflict")
    return [{"metric": metric, "bound": bound, "limit": limit} for (metric, bound), limit in limits.items()]


def _codes(value: Any, known: list[str]) -> list[str]:
    """Returns the warning codes that `expect.no_warnings` forbids."""
    codes = [value] if isinstance(value, str) else [] if value is False else value
    if not isinstance(codes, list):
        raise BadInput('expect.no_warnings: expected a list of codes, such as ["throttled"]', "invalid_value")
    codes = [str(code).lower() for code in codes]
    for code in codes:
        if code not in known:
            raise BadInput(f"expect.no_warnings: there is no warning {code}; {suggest(code, known)}", "unknown_name")
    return codes
