"""Comparisons, outliers and histories on the terminal. The answer comes first."""

import re
from collections.abc import Sequence
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from ..analysis.outliers import LAUNCHES, LEAST_UNITS
from ..results.comparison import CellComparison, Comparison
from ..results.conditions import Difference
from ..results.history import Series
from ..results.outliers import Outliers
from . import text as t
from .text import Lines

STYLES = {"pass": "green", "slower": "red", "inconclusive": "yellow"}
ENTRIES_SHOWN, LAYERS_SHOWN = 60, 8


def percent(ratio: float) -> str:
    return f"{ratio - 1:+.1%}"


def answer(cell: CellComparison) -> str:
    interval = (
        f" ({percent(cell.low)} to {percent(cell.high)})" if cell.low is not None and cell.high is not None else ""
    )
    change = f"{percent(cell.ratio)}{interval}: " if cell.ratio else ""
    return change + cell.verdict + _of_outputs([cell], ", ")


def _of_outputs(cells: Sequence[CellComparison], joint: str) -> str:
    if any(cell.outputs_agree is False for cell in cells):
        return f"{joint}outputs differ"
    return f"{joint}outputs inconclusive" * any(cell.outputs_inconclusive for cell in cells)


def where(cell: CellComparison) -> str:
    return " ".join(filter(None, [cell.device, t.point(cell.case, cell.params)]))


def evidence(cell: CellComparison) -> str:
    figures = f"{t.number(cell.a)} to {t.number(cell.b)} {cell.unit}" if cell.a and cell.b else ""
    counted = "" if cell.pairs is None else t.count(cell.pairs, "pair")
    return ", ".join(filter(None, [figures, counted, "outputs agree" * bool(cell.outputs_agree)]))


def headline(comparison: Comparison) -> str:
    question = f"B's {comparison.metric} against A's, with a margin of {100 * comparison.margin:g}%"
    return f"{comparison.verdict}{_of_outputs(comparison.cells, ', but ')}: {question}"


def shown(value: Any, key: str = "") -> str:
    text = (
        "(none)"
        if value is None
        else f"{value:.4g}"
        if isinstance(value, float) and abs(value) < 1000
        else t.value(value, "shape" * key.startswith("shapes."))
    )
    return text[:12] if re.fullmatch("[0-9a-f]{40,}", text) else text


def changed_conditions(comparison: Comparison) -> list[tuple[str, str, str, str]]:
    """Each difference once, with its devices unless all have it."""
    found: dict[tuple[str, str, str], dict[str, None]] = {}
    for cell in comparison.cells:
        for each in cell.conditions:
            found.setdefault((each.key, shown(each.a, each.key), shown(each.b, each.key)), {})[str(cell.device)] = None
    everywhere = len({cell.device for cell in comparison.cells})
    return [(*row, "" if len(devices) == everywhere else ", ".join(devices)) for row, devices in found.items()]


def layer_table(cell: CellComparison, most: int = LAYERS_SHOWN) -> tuple[list[str], Sequence[Sequence[str]]]:
    """The headings, and the rows of the largest changes."""
    rows = [
        (
            each.name,
            t.number(each.a_ms),
            t.number(each.b_ms),
            f"{each.delta_ms:+.3f}",
            "" if each.low_ms is None else f"{each.low_ms:+.3f} to {each.high_ms:+.3f}",
            "inserted"
            if each.conversion
            else "unmatched" * (None in (each.a_ms, each.b_ms)) or "noise?" * (not each.is_significant),
        )
        for each in (cell.layers or [])[:most]
    ]
    return [f"largest changes of {len(cell.layers or [])}", ">A ms", ">B ms", ">change", ">interval", ""], rows


def comparison_view(comparison: Comparison) -> Lines:
    if rows := changed_conditions(comparison):
        yield t.table(["what differs", "A", "B", "on"], rows)
        yield ""
    elif not comparison.id:
        yield from ("No recorded condition differs.", "")
    for cell in comparison.cells:
        style = "red" if cell.outputs_agree is False else STYLES[cell.verdict]
        style = "yellow" if cell.outputs_inconclusive and style == "green" else style
        yield Text.assemble(t.text(answer(cell), f"bold {style}"), t.text(f"  {where(cell)}"))
        for line in filter(None, [evidence(cell), cell.note]):
            yield t.text(f"  {line}")
        if cell.layers:
            yield from ("", t.table(*layer_table(cell)), "")
    for name in comparison.unmatched:
        yield t.text(f"in only one of the jobs: {name}", "yellow")
    yield from [""] * (not comparison.cells[-1].layers or bool(comparison.unmatched)) if comparison.cells else [""]
    yield t.text(headline(comparison) + (f" (job {comparison.id[:8]})" if comparison.id else ""), "bold")


def outliers_view(found: Outliers) -> Lines:
    for each in found.outliers:
        again = f", and {percent(each.ratio_again)} when measured again" if each.ratio_again else ""
        status = t.text("confirmed", "bold red") if each.confirmed else t.text("suspect", "bold yellow")
        yield Text.assemble(status, t.text(f"  {each.device} {t.point(each.case, each.params)}".rstrip()))
        yield t.text(f"  {percent(each.ratio)} against {each.group}{again}")
        rows = [(f"  {apart.key}", shown(apart.b, apart.key), shown(apart.a, apart.key)) for apart in each.differences]
        yield t.table(["", "it", "its peers"], rows) if rows else "  No recorded condition sets it apart."
        yield ""
    for each in found.cleared:
        yield t.text(f"cleared  {each.device}: {percent(each.ratio)} at first, then {percent(each.ratio_again or 1)}")
    judged = [group for group in found.groups if group.judged]
    if judged and not found.outliers:
        yield t.text(
            f"No outlier among {t.count(len({name for group in judged for name in group.devices}), 'device')}.", "green"
        )
    for name, units in dict.fromkeys((group.name, len(group.devices)) for group in found.groups if not group.judged):
        yield t.text(f"too small to judge: {name} has {t.count(units, 'device')}, and needs {LEAST_UNITS}", "yellow")
    if found.unmeasured:
        yield t.text(f"no result from: {', '.join(found.unmeasured)}", "yellow")
    if any(group.launches < LAUNCHES for group in judged):
        yield f"Some units have fewer than {LAUNCHES} launches, so noise can hide an outlier or make a suspect."
    if found.outliers and not found.confirmation:
        yield "Pass --confirm to measure their groups again."


def history_view(found: Sequence[Series]) -> Lines:
    bars = "▁▂▃▄▅▆▇█" if t.console().encoding.startswith("utf") else "_.-=*#"
    for series in found:
        values = [entry.value for entry in series.entries[-ENTRIES_SHOWN:]]
        low = min(values)
        span = max(max(values) - low, 0.1 * low)  # so that noise does not look like a cliff
        yield t.text(f"{series.device_class}  {t.point(series.case, series.params)}".rstrip(), "bold")
        line = "".join(bars[round((value - low) / span * (len(bars) - 1))] for value in values)
        yield t.text(f"  {line}  {t.count(len(series.entries), 'job')}, now {t.number(values[-1])} {series.unit}")
        for step in series.steps:
            doubt = "" if step.confirmed else ", in that job alone so far"
            way, when = "worse" if step.ratio > 1 else "better", step.created_at[:16].replace("T", " ")
            words = f"  {percent(step.ratio)} {way} since {when}, job {step.job[:8]}{doubt}"
            yield t.text(words, "red" if step.ratio > 1 else "green")
            yield changes_table(step.changes, "    ") if step.changes else "    No recorded condition changed."
        if not series.steps:
            yield "  no step" if series.entries[2:] else "  too short to find a step in"


def changes_table(changes: Sequence[Difference], indent: str = "") -> RenderableType:
    return t.table(
        ["", "", ""],
        [(indent + each.key, shown(each.a, each.key), f"-> {shown(each.b, each.key)}") for each in changes],
    )
