"""Checks that the metric or the label that a user names exists in some runs."""

from collections.abc import Sequence

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.util.suggest import suggest

from ..analysis.metrics import TOKEN_RATES, TOKEN_TIMES, primary_metric, select_metric
from ..results import Run


def choose_metric(metric: str | None, runs: Sequence[Run]) -> str:
    """Returns the metric to judge by: the one given, or else the runs' primary one. Some run must have it."""
    metric = metric or primary_metric(runs)
    succeeded = [run for run in runs if run.state == "succeeded"]
    if succeeded and not select_metric(metric, runs).log_costs(runs):
        names = dict.fromkeys(
            [
                "median",
                "p99",
                "throughput",
                *TOKEN_TIMES,
                *TOKEN_RATES,
                *(name for run in succeeded for name in run.metrics),
            ]
        )
        usable = [name for name in names if select_metric(name, runs).log_costs(runs)]
        raise BadInput(f"`metric`: no run has a {metric} above 0; {suggest(metric, usable)}", "unknown_name")
    return metric


def check_group_by(group_by: str | None, runs: Sequence[Run]) -> None:
    keys = dict.fromkeys(key for run in runs for key in [*run.labels, *run.conditions])
    if group_by and group_by not in keys:
        message = f"`group_by`: no run has a label or condition called {group_by}; {suggest(group_by, keys)}"
        raise BadInput(message, "unknown_name")
