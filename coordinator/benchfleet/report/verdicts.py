"""Comparisons, outliers, histories and diffs on the terminal. The answer comes first."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from ..analysis.compare import Compared, Comparison
from ..analysis.conditions import Difference
from ..analysis.history import Series
from ..analysis.outliers import LAUNCHES, LEAST_UNITS, Outliers
from ..client.diffing import Diff
from . import text as t

Lines = Iterator[RenderableType]

STYLES = {"pass": "green", "slower": "red", "inconclusive": "yellow"}
ROWS_SHOWN, ENTRIES_SHOWN = 10, 60


def percent(ratio: float) -> str:
    return f"{ratio - 1:+.1%}"


def answer(cell: Compared) -> str:
    interval = (
        f" ({percent(cell.low)} to {percent(cell.high)})" if cell.low is not None and cell.high is not None else ""
    )
    change = f"{percent(cell.ratio)}{interval}: " if cell.ratio else ""
    return change + cell.verdict + (", outputs differ" if cell.outputs_agree is False else "")


def where(cell: Compared) -> str:
    return " ".join(filter(None, [cell.device, t.point(cell.case, cell.params)]))


def evidence(cell: Compared) -> str:
    figures = f"{t.number(cell.a)} to {t.number(cell.b)} {cell.unit}" if cell.a and cell.b else ""
    counted = "" if cell.pairs is None else t.count(cell.pairs, "pair")
    return ", ".join(filter(None, [figures, counted, "outputs agree" * bool(cell.outputs_agree)]))


def headline(comparison: Comparison) -> str:
    differ = any(cell.outputs_agree is False for cell in comparison.cells)
    question = f"B's {comparison.metric} against A's, with a margin of {100 * comparison.margin:g}%"
    return f"{comparison.verdict}{', but outputs differ' * differ}: {question}"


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


def comparison_view(comparison: Comparison) -> Lines:
    if rows := changed_conditions(comparison):
        yield t.table(["what differs", "A", "B", "on"], rows)
        yield ""
    elif not comparison.id:
        yield from ("No recorded condition differs.", "")
    for cell in comparison.cells:
        style = "red" if cell.outputs_agree is False else STYLES[cell.verdict]
        yield Text.assemble(t.text(answer(cell), f"bold {style}"), t.text(f"  {where(cell)}"))
        for line in filter(None, [evidence(cell), cell.note]):
            yield t.text(f"  {line}")
    for name in comparison.unmatched:
        yield t.text(f"in only one of the jobs: {name}", "yellow")
    yield ""
    yield t.text(headline(comparison) + (f" (job {comparison.id[:8]})" if comparison.id else ""), "bold")


def outliers_view(found: Outliers) -> Lines:
    for each in found.outliers:
        again = f", and {percent(each.ratio_again)} when measured again" if each.ratio_again else ""
        status = t.text("confirmed", "bold red") if each.confirmed else t.text("suspect", "bold yellow")
        yield Text.assemble(status, t.text(f"  {each.device} {t.point(each.case, each.params)}".rstrip()))
        yield t.text(f"  {percent(each.ratio)} against {each.group}{again}")
        rows = [
            (f"  {apart.key}", shown(apart.value, apart.key), shown(apart.peers, apart.key))
            for apart in each.differences
        ]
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
            yield _changes(step.changes, "    ") if step.changes else "    No recorded condition changed."
        if not series.steps:
            yield "  no step" if series.entries[2:] else "  too short to find a step in"


def _changes(changes: Sequence[Difference], indent: str = "") -> RenderableType:
    return t.table(
        ["", "", ""],
        [(indent + each.key, shown(each.a, each.key), f"-> {shown(each.b, each.key)}") for each in changes],
    )


def diff_view(diff: Diff, everything: bool) -> Lines:
    if diff.samples:
        yield from _samples(diff, everything)
    if diff.values:
        yield from _values(diff, everything)
    if diff.times:
        rows = [
            (
                each.name[-44:],
                t.number(each.a_ms),
                t.number(each.b_ms),
                f"{each.delta_ms:+.4f}",
                "unmatched" * (not each.matched),
            )
            for each in diff.times[: None if everything else ROWS_SHOWN]
        ]
        yield t.table([f"largest changes of {len(diff.times)}", ">A ms", ">B ms", ">change", ""], rows)
        lone = [each.delta_ms for each in diff.times if not each.matched]
        unmatched = f"; {sum(lone):+.4f} ms of that is in {t.count(len(lone), 'unmatched layer')}" if lone else ""
        yield from (f"All layers together: {sum(each.delta_ms for each in diff.times):+.4f} ms{unmatched}.", "")
    else:
        yield from ("For times per layer, make both runs with --profile.", "")
    yield _changes(diff.conditions) if diff.conditions else "No recorded condition differs."


def _samples(diff: Diff, everything: bool) -> Lines:
    def shown(value: float | None, form: str) -> str:
        return "" if value is None else form.format(value)

    assert diff.tolerance
    verdicts, count = {each.ok for each in diff.samples}, t.count(max(each.count for each in diff.samples), "sample")
    if False in verdicts:
        yield t.text(f"the outputs differ over {count}", "bold red")
    elif None in verdicts:
        yield t.text("inconclusive: an output was not judged; see --map and --top1", "bold yellow")
    else:
        yield t.text(f"the outputs agree over {count}", "bold green")
    limits = diff.tolerance
    yield f"{diff.precision}: atol {limits.atol:g}, rtol {limits.rtol:g}, cosine {limits.cosine:g}"
    rows = [
        (
            each.name[-30:],
            *(shown(value, "{:.4g}%") for value in (each.within_percent, each.top1_percent)),
            *(shown(value, "{:.6f}") for value in (each.mean_cosine, each.min_cosine)),
            t.text({False: "DIFFERS", None: "not judged", True: ""}[each.ok], "red"),
        )
        for each in diff.samples
    ]
    yield from ("", t.table(["output", ">within", ">same top-1", ">mean cosine", ">least", ""], rows), "")
    for output in diff.samples if everything else sorted(diff.samples, key=lambda each: each.ok is not False)[:1]:
        worst = [
            (
                each.name[-36:],
                shown(each.cosine, "{:.6f}"),
                shown(each.max_abs, "{:.3g}"),
                " ".join(
                    filter(None, ["outside" * (not each.ok), "other top-1" * (each.top1_agrees is False), each.note])
                ),
            )
            for each in output.worst[: None if everything else 5]
            if each.max_abs != 0 or not each.ok
        ]
        if worst:
            yield from (t.table([f"worst samples of {output.name[-20:]}", ">cosine", ">max error", ""], worst), "")


def _values(diff: Diff, everything: bool) -> Lines:
    assert diff.tolerance
    compared, wrong = sum(each.ok is not None for each in diff.values), sum(each.ok is False for each in diff.values)
    if diff.first_diverging:
        yield t.text(f"first diverging: {diff.first_diverging}", "bold red")
    elif diff.outputs_left:
        yield t.text(f"inconclusive: the output {diff.outputs_left[0]} was not compared; see --map", "bold yellow")
    else:
        yield t.text("values agree" if diff.first_changed else "values are identical", "bold green")
    limits = f"atol {diff.tolerance.atol:g}, rtol {diff.tolerance.rtol:g}, cosine {diff.tolerance.cosine:g}"
    yield f"{wrong} of {t.count(compared, 'tensor')} out of tolerance ({diff.precision}: {limits})"
    if diff.first_changed not in (None, diff.first_diverging):
        yield t.text(f"first to differ at all: {diff.first_changed}")
    if diff.only_a or diff.only_b or compared < len(diff.values):
        lone = f"{len(diff.only_a)} only in A, {len(diff.only_b)} only in B"
        yield f"not compared: {lone}, {len(diff.values) - compared} of unknown scale or all NaN"
    at = next((index for index, each in enumerate(diff.values) if each.ok is False), len(diff.values))
    around = [*diff.values[max(at - 2, 0) : at + ROWS_SHOWN - 3], diff.values[-1]]
    rows = [
        (
            each.name[-44:],
            "" if each.max_abs is None else f"{each.max_abs:.3g}",
            "" if each.cosine is None else f"{each.cosine:.6f}",
            t.text(
                " ".join(
                    filter(None, ["DIFFERS" * (each.ok is False), f"{each.nan} NaN or inf" * bool(each.nan), each.note])
                ),
                "red" if each.ok is False else "",
            ),
        )
        for each in (diff.values if everything else dict.fromkeys(around))
    ]
    yield from ("", t.table(["tensor, in graph order", ">max error", ">cosine", ""], rows), "")
