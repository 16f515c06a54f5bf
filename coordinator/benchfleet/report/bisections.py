"""Puts a bisection into plain words, for the terminal and the HTML report."""

from collections.abc import Iterator

from ..results.bisection import Bisection, BisectStep
from . import text as t
from .comparisons import layer_table
from .conditions import difference_row
from .text import Lines
from .tones import TERMINAL_COLOURS, status_tone

STEP_HEADINGS = ["A", "B", "B against A", ">pairs", "job"]


def _change(ratio: float | None, low: float | None, high: float | None) -> str:
    return t.join(
        " ", t.change(ratio) if ratio else "", f"({t.change(low)} to {t.change(high)})" if low and high else ""
    )


def step_text(step: BisectStep) -> str:
    """Returns a step's change and verdict, such as "+7.0% (+6.1% to +7.9%): slower"."""
    return t.join(": ", _change(step.ratio, step.low, step.high), step.verdict)


def step_row(step: BisectStep) -> tuple[object, ...]:
    return t.value(step.a), t.value(step.b), step_text(step), step.pairs, step.job[:8]


def headline(bisection: Bisection) -> str:
    change = _change(bisection.ratio, bisection.low, bisection.high)
    if bisection.verdict == "found":
        good, bad = t.value(bisection.last_good), t.value(bisection.first_bad)
        what = f"gives other outputs than {good}" if bisection.check_outputs else f"is slower than {good}, by {change}"
        return f"found: {bisection.key} {bad} {what}"
    if bisection.verdict != "none":
        return f"{bisection.verdict}: no version is named"
    first, last = t.value(bisection.steps[-1].a), t.value(bisection.steps[-1].b)
    if bisection.check_outputs:
        return f"none: the outputs of {bisection.key} {last} agree with those of {first}"
    return f"none: {bisection.key} {last} is not {100 * bisection.margin:g}% slower than {first}, at {change}"


def sentences(bisection: Bisection) -> Iterator[str]:
    """Says how the outputs differ, what is left open, and where to look next."""
    if bisection.verdict == "found" and bisection.check_outputs and (note := bisection.steps[-1].note):
        yield f"{note[0].upper()}{note[1:]}."
    yield from bisection.notes
    if bisection.environments:
        yield f"The environments {' and '.join(bisection.environments)} are kept, until `benchfleet env remove`."


def skipped_rows(bisection: Bisection) -> list[tuple[str, str]]:
    return list(zip(map(t.value, bisection.skipped), bisection.skip_reasons, strict=True))


def bisection_view(bisection: Bisection) -> Lines:
    """Shows the steps, what was skipped, what sets the two versions apart, and then the verdict."""
    if bisection.steps:
        yield from (t.table(STEP_HEADINGS, map(step_row, bisection.steps)), "")
    if bisection.skipped:
        yield from (t.table(["skipped", "because"], skipped_rows(bisection)), "")
    if bisection.conditions:
        yield from (t.table(["what differs", "last good", "first bad"], map(difference_row, bisection.conditions)), "")
    if bisection.layers:
        yield from (t.table(*layer_table(bisection.layers)), "")
    yield t.text(headline(bisection), f"bold {TERMINAL_COLOURS[status_tone(bisection.exit_status)]}")
    yield from map(t.text, sentences(bisection))
    yield t.text(
        f"bisection {bisection.id[:8]}, of {t.count(len(bisection.versions), 'version')} on {bisection.device}"
    )
