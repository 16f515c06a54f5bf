"""Budgets and best configurations, in words."""

from collections.abc import Iterator

from rich.console import RenderableType

from ..analysis.budgets import excess
from ..results import Cell, Check
from ..results.details import BestConfig
from . import text as t

KEPT_SHOWN, BROKEN_SHOWN = 5, 40


def budget(check: Check) -> str:
    if check.metric.startswith("warnings."):
        return f"no {check.metric.partition('.')[2]}"
    return f"{check.metric} {'<=' if check.bound == 'max' else '>='} {check.limit:,.10g}"


def outcome(check: Check) -> str:
    if check.value is None:
        return "not measured"
    if check.metric.startswith("warnings."):
        return "none" if check.ok else "warned"
    shown = t.number(check.value)
    if not check.ok and float(shown.replace(",", "")) == check.limit:  # or it would seem to be within
        shown = f"{check.value:,.10g}"
    return shown + (f" ({100 * (check.value - check.limit) / abs(check.limit):+.1f}%)" if check.limit else "")


def ranked(cells: list[Cell]) -> list[tuple[Cell, Check]]:
    """The worst first."""
    return sorted(
        ((cell, each) for cell in cells for each in cell.checks), key=lambda row: (row[1].ok, -excess(row[1]))
    )


def headline(cells: list[Cell]) -> str:
    checks = [each for cell in cells for each in cell.checks]
    broken, unjudged = sum(not each.ok for each in checks), sum(cell.succeeded < len(cell.runs) for cell in cells)
    said = (
        f"{broken} of {t.count(len(checks), 'check')} failed" if broken else f"{t.count(len(checks), 'check')} passed"
    )
    return said + (f"; runs are missing in {t.count(unjudged, 'cell')}" if unjudged else "")


def checks_view(cells: list[Cell]) -> Iterator[RenderableType]:
    if not (rows := ranked(cells)):
        return
    broken, with_device = sum(not check.ok for _, check in rows), len({cell.device for cell in cells}) > 1
    whole = all(cell.succeeded == len(cell.runs) for cell in cells)
    shown = rows[: min(broken, BROKEN_SHOWN) + KEPT_SHOWN]
    yield from ("", t.text(headline(cells), "bold red" if broken else "bold green" if whole else "bold yellow"))
    yield t.table(
        ["", "point", "device", "budget", ">worst run"],
        [
            (
                t.text("ok", "green") if check.ok else t.text("FAIL", "red"),
                t.point(cell.case, cell.params),
                cell.device if with_device else "",
                budget(check),
                outcome(check),
            )
            for cell, check in shown
        ],
    )
    if len(rows) > len(shown):
        yield f"... and {len(rows) - len(shown)} more, with more room; --json has them all."


def best_view(found: list[BestConfig], metric: str, by: str | None) -> Iterator[RenderableType]:
    rows = [
        (
            each.device,
            (t.point(each.cell.case, each.cell.params) or "the only one")
            if each.cell
            else t.text(" ".join(filter(None, [each.case, "none"])), "red"),
            t.number(each.value),
            f"{each.candidates} of {each.of}",
        )
        for each in found
    ]
    yield from ("", t.table([by or "device", "best point", f">{metric}", ">qualify"], rows))
