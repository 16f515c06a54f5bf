"""Describes budgets and best configurations in words, and shows them on the terminal."""

from typing import TYPE_CHECKING

from ..analysis.budgets import excess
from ..results import Cell, Check
from . import text as t
from .text import Lines

if TYPE_CHECKING:
    from ..results.details import BestConfig

PASSED_SHOWN = 5
FAILED_SHOWN = 40


def budget(check: Check) -> str:
    """Returns what a check demands, such as "p99 <= 5" or "no throttled"."""
    if check.metric.startswith("warnings."):
        return f"no {check.metric.partition('.')[2]}"
    return f"{check.metric} {'<=' if check.bound == 'max' else '>='} {check.limit:,.10g}"


def outcome(check: Check) -> str:
    """Returns what was measured for a check, and how far that is from its limit."""
    if check.value is None:
        return "not measured"
    if check.metric.startswith("warnings."):
        return "none" if check.ok else "warned"
    value = t.number(check.value)
    if not check.ok and float(value.replace(",", "")) == check.limit:  # rounded, it would seem to be within the limit
        value = f"{check.value:,.10g}"
    return value + (f" ({100 * (check.value - check.limit) / abs(check.limit):+.1f}%)" if check.limit else "")


def status(check: Check) -> str:
    return "ok" if check.ok else "FAIL"


def ranked_checks(cells: list[Cell]) -> list[tuple[Cell, Check]]:
    """Returns every check with its cell, the worst first."""
    checks = [(cell, check) for cell in cells for check in cell.checks]
    return sorted(checks, key=lambda pair: (pair[1].ok, -excess(pair[1])))


def headline(cells: list[Cell]) -> str:
    """Says how many checks failed or passed, and in how many cells runs are missing."""
    checks = [check for cell in cells for check in cell.checks]
    failed = sum(not check.ok for check in checks)
    incomplete = sum(cell.succeeded < len(cell.runs) for cell in cells)
    total = t.count(len(checks), "check")
    verdict = f"{failed} of {total} failed" if failed else f"{total} passed"
    return verdict + (f"; runs are missing in {t.count(incomplete, 'cell')}" if incomplete else "")


def checks_view(cells: list[Cell]) -> Lines:
    """Shows the checks that failed, and the few that passed most narrowly."""
    if not (checks := ranked_checks(cells)):
        return
    failed = sum(not check.ok for _, check in checks)
    is_complete = all(cell.succeeded == len(cell.runs) for cell in cells)
    yield ""
    yield t.text(headline(cells), "bold red" if failed else "bold green" if is_complete else "bold yellow")
    with_device = len({cell.device for cell in cells}) > 1
    rows = [
        (
            t.text(status(check), "green" if check.ok else "red"),
            t.point(cell.case, cell.params),
            cell.device if with_device else "",
            budget(check),
            outcome(check),
        )
        for cell, check in checks[: min(failed, FAILED_SHOWN) + PASSED_SHOWN]
    ]
    yield t.table(["", "point", "device", "budget", ">worst run"], rows)
    if len(checks) > len(rows):
        yield f"... and {len(checks) - len(rows)} more, with more room; --json has them all."


def best_view(configs: "list[BestConfig]", metric: str, group_by: str | None) -> Lines:
    """Shows the best sweep point of each device, or of each group of devices."""

    def best_point(config: "BestConfig") -> object:
        if config.cell:
            return t.point(config.cell.case, config.cell.params) or "the only one"
        return t.text(t.join(" ", config.case, "none"), "red")

    rows = [
        (config.device, best_point(config), t.number(config.value), f"{config.candidates} of {config.of}")
        for config in configs
    ]
    yield from ("", t.table([group_by or "device", "best point", f">{metric}", ">qualify"], rows))
