"""Groups the failures and warnings of runs by cause, so that a view reports each cause once."""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

from ..results import Run, RunError
from ..results.runs import had_neighbours
from . import text as t


@dataclass(frozen=True)
class WarningGroup:
    """The runs that have one kind of warning. The message is that of the first."""

    code: str
    message: str
    runs: list[Run]


def group_failures(runs: Iterable[Run]) -> dict[RunError, list[Run]]:
    """Returns the runs that failed with each error."""
    failures = defaultdict(list)
    for run in runs:
        if run.error:
            failures[run.error].append(run)
    return failures


def group_warnings(runs: Sequence[Run], by_message: Container[str] = ()) -> list[WarningGroup]:
    """Groups runs by the codes of their warnings. A code in `by_message` gets a group for each of its messages.

    The runs that shared their host are one more group.
    """
    groups: dict[tuple[str, str], WarningGroup] = {}
    for run in runs:
        for warning in run.warnings:
            key = warning.code, warning.message if warning.code in by_message else ""
            groups.setdefault(key, WarningGroup(warning.code, warning.message, [])).runs.append(run)
    if shared := [run for run in runs if had_neighbours(run)]:
        most = t.count(max(run.conditions["neighbours"] for run in shared), "other run")
        groups["neighbours", ""] = WarningGroup("neighbours", f"The host was shared with up to {most}.", shared)
    return list(groups.values())


def and_others(group: list[Run]) -> str:
    """Returns what follows the name of a group's first run, such as " and 2 other runs"."""
    return f" and {t.count(len(group) - 1, 'other run')}" if len(group) > 1 else ""
