"""Describes a comparison in words and table rows, which all formats share, and shows it on the terminal."""

from collections.abc import Sequence

from rich.text import Text

from ..results import OPEN_STATES
from ..results.comparison import CellComparison, Comparison, LayerChange
from . import text as t
from .conditions import difference_row
from .text import Lines
from .tokens import agreement_lines
from .tones import TERMINAL_COLOURS, cell_tone

LAYERS_SHOWN = 8
_NO_VERDICT = "queued", "running", "cancelled", "failed"


def headline(comparison: Comparison) -> str:
    """Returns the overall verdict, followed by the question that it answers."""
    question = f"B's {comparison.metric} against A's, with a margin of {100 * comparison.margin:g}%"
    verdict = comparison.outcome if comparison.outcome in _NO_VERDICT else comparison.verdict
    return f"{t.join(', but ', verdict, _output_problem(comparison.cells))}: {question}"


def verdict_text(cell: CellComparison, state: str | None = None) -> str:
    """Returns a cell's change, interval and verdict, such as "+7.0% (+6.1% to +7.9%): slower".

    `state` is that of its job. A cell that has not been measured to its end says why, in place of "inconclusive".
    """
    unfinished = state if state in OPEN_STATES and not cell.complete else None
    why = "failed" if cell.errors else "cancelled" if cell.cancelled else unfinished
    verdict = why if why and cell.verdict == "inconclusive" else cell.verdict
    interval = "" if cell.low is None or cell.high is None else f" ({t.change(cell.low)} to {t.change(cell.high)})"
    change = f"{t.change(cell.ratio)}{interval}: " if cell.ratio else ""
    return change + t.join(", ", verdict, _output_problem([cell]))


def _output_problem(cells: Sequence[CellComparison]) -> str:
    if any(cell.outputs_agree is False for cell in cells):
        return "outputs differ"
    return "outputs inconclusive" if any(cell.outputs_inconclusive for cell in cells) else ""


def where(cell: CellComparison) -> str:
    """Names a cell by its device and sweep point."""
    return t.join(" ", cell.device, t.point(cell.case, cell.params))


def evidence(cell: CellComparison) -> str:
    """Returns what a verdict rests on: each side's value, the number of pairs and the check of the outputs."""
    values = f"{t.number(cell.a)} to {t.number(cell.b)} {cell.unit}" if cell.a and cell.b else ""
    pairs = "" if cell.pairs is None else t.count(cell.pairs, "pair")
    tokens = agreement_lines(cell.generation) if cell.generation else []
    return t.join("; ", t.join(", ", values, pairs, "outputs agree" if cell.outputs_agree else ""), *tokens)


def changed_conditions(comparison: Comparison) -> list[tuple[str, str, str, str]]:
    """Returns a row for each distinct difference. Its last column names the devices, unless all of them have it."""
    devices_by_row: dict[tuple[str, str, str], dict[str, None]] = {}
    for cell in comparison.cells:
        for difference in cell.conditions:
            devices_by_row.setdefault(difference_row(difference), {})[str(cell.device)] = None
    device_count = len({cell.device for cell in comparison.cells})
    return [
        (*row, "" if len(devices) == device_count else ", ".join(devices)) for row, devices in devices_by_row.items()
    ]


def layer_table(layers: Sequence[LayerChange], limit: int = LAYERS_SHOWN) -> tuple[list[str], Sequence[Sequence[str]]]:
    """Returns the headings and rows of a table of the layers whose times changed most."""
    rows = [
        (
            layer.name,
            t.number(layer.a_ms),
            t.number(layer.b_ms),
            f"{layer.delta_ms:+.3f}",
            "" if layer.low_ms is None else f"{layer.low_ms:+.3f} to {layer.high_ms:+.3f}",
            _layer_remark(layer),
        )
        for layer in layers[:limit]
    ]
    return [f"largest changes of {len(layers)}", ">A ms", ">B ms", ">change", ">interval", ""], rows


def _layer_remark(layer: LayerChange) -> str:
    if layer.conversion:
        return "inserted"
    if layer.a_ms is None or layer.b_ms is None:
        return "unmatched"
    return "" if layer.is_significant else "noise?"


def comparison_view(comparison: Comparison) -> Lines:
    """Shows the conditions that differ, then each cell's verdict, then the overall verdict."""
    if rows := changed_conditions(comparison):
        yield t.table(["what differs", "A", "B", "on"], rows)
        yield ""
    elif not comparison.id and any(cell.ratio for cell in comparison.cells):
        yield from ("No recorded condition differs.", "")
    for cell in comparison.cells:
        colour = TERMINAL_COLOURS[cell_tone(comparison, cell)]
        yield Text.assemble(t.text(verdict_text(cell, comparison.state), f"bold {colour}"), t.text(f"  {where(cell)}"))
        for line in filter(None, [evidence(cell), cell.note]):
            yield t.text(f"  {line}")
        if cell.layers:
            yield from ("", t.table(*layer_table(cell.layers)), "")
    for name in comparison.unmatched:
        yield t.text(f"in only one of the jobs: {name}", "yellow")
    ends_with_blank_line = comparison.cells and comparison.cells[-1].layers and not comparison.unmatched
    if not ends_with_blank_line:
        yield ""
    if comparison.caveat:
        yield t.text(comparison.caveat)
    yield t.text(t.join(" ", headline(comparison), jobs_text(comparison) and f"({jobs_text(comparison)})"), "bold")


def jobs_text(comparison: Comparison) -> str:
    """Names the job of a comparison, or its two."""
    return " against ".join(f"job {id[:8]}" for id in ([comparison.id] if comparison.id else comparison.jobs[::-1]))
