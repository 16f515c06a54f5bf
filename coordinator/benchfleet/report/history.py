"""Describes how a metric has changed from job to job, for the terminal and the dashboard."""

from collections.abc import Sequence

from ..results.history import Series, Step
from . import text as t
from .conditions import changes_table
from .text import Lines
from .tones import TERMINAL_COLOURS

ENTRIES_SHOWN = 60
UNCONFIRMED = "in that job alone so far"


def series_summary(series: Series) -> str:
    """Returns the number of jobs and the latest value."""
    return f"{t.count(len(series.entries), 'job')}, now {t.number(series.entries[-1].value)} {series.unit}"


def step_text(step: Step) -> str:
    return f"{t.change(step.ratio)} {'worse' if step.ratio > 1 else 'better'}"


def step_tone(step: Step) -> str:
    return "bad" if step.ratio > 1 else "good"


def history_view(all_series: Sequence[Series]) -> Lines:
    """Shows each series as a sparkline, followed by its steps and the conditions that changed with them."""
    for series in all_series:
        yield t.text(f"{series.device_class}  {t.point(series.case, series.params)}".rstrip(), "bold")
        sparkline = _sparkline([entry.value for entry in series.entries[-ENTRIES_SHOWN:]])
        yield t.text(f"  {sparkline}  {series_summary(series)}")
        for step in series.steps:
            caveat = "" if step.confirmed else f", {UNCONFIRMED}"
            line = f"  {step_text(step)} since {t.timestamp(step.created_at)}, job {step.job[:8]}{caveat}"
            yield t.text(line, TERMINAL_COLOURS[step_tone(step)])
            yield changes_table(step.changes, "    ") if step.changes else "    No recorded condition changed."
        if not series.steps:
            yield "  no step" if len(series.entries) > 2 else "  too short to find a step in"


def _sparkline(values: list[float]) -> str:
    bars = "▁▂▃▄▅▆▇█" if t.supports_unicode() else "_.-=*#"
    low = min(values)
    span = max(max(values) - low, 0.1 * low)  # so that noise does not look like a cliff
    return "".join(bars[round((value - low) / span * (len(bars) - 1))] for value in values)
