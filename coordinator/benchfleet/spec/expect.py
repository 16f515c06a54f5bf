"""`[expect]`: from a spec's table to a list of budgets, with every name checked."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.util.nested import leaves
from benchfleet_protocol.util.suggest import suggest

from ..analysis.metrics import OF_SUMMARY
from ..results import WARNING_CODES


def budgets(table: dict[str, Any], metrics: Sequence[str]) -> list[dict[str, Any]]:
    """`metrics` are the names or patterns that the engine may give. A key that is `false` drops an inherited budget."""
    limits: dict[tuple[str, str], float] = {}
    for path, value in leaves(table, keep_empty=True):
        key = ".".join(path)
        if value == {}:
            raise BadInput(f"expect.{key}: give it a min or a max")
        if key == "no_warnings":
            limits |= {(f"warnings.{code}", "max"): 0 for code in _codes(value)}
            continue
        bounded = key.endswith((".min", ".max")) and not (value is False and key in OF_SUMMARY)
        metric, _, bound = key.rpartition(".") if bounded else (key, "", "")
        if metric not in OF_SUMMARY and not any(fnmatchcase(metric, each) for each in metrics):
            if f"{metric}.max" in OF_SUMMARY:  # latency_ms = { max = 1 } could mean two things
                raise BadInput(f'expect.{metric}: say which figure, as in "{metric}.p99" = {{ max = 33 }}')
            raise BadInput(
                f"expect: there is no figure {metric}; {suggest(metric, [*OF_SUMMARY, *metrics, 'no_warnings'])}"
            )
        if value is False:
            limits = {at: each for at, each in limits.items() if at[0] != metric or bound not in ("", at[1])}
        elif not bound or type(value) not in (int, float):
            raise BadInput(
                f"expect.{key}: expected {{ min = NUMBER }} or {{ max = NUMBER }}, without a unit, got {value!r}"
            )
        else:
            limits[metric, bound] = value
    for (metric, bound), limit in limits.items():
        if bound == "min" and limit > limits.get((metric, "max"), limit):
            raise BadInput(f"expect.{metric}: its min is above its max")
    return [{"metric": metric, "bound": bound, "limit": limit} for (metric, bound), limit in limits.items()]


def _codes(value: Any) -> list[str]:
    codes = [value] if isinstance(value, str) else [] if value is False else value
    if not isinstance(codes, list):
        raise BadInput('expect.no_warnings: expected a list of codes, such as ["throttled"]')
    codes = [str(code).lower() for code in codes]
    for code in codes:
        if code not in WARNING_CODES:
            raise BadInput(f"expect.no_warnings: there is no warning {code}; {suggest(code, WARNING_CODES)}")
    return codes
