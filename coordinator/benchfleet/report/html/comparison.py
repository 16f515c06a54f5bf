"""Builds the HTML of a comparison: sections for a job's report, and the page of two stored jobs."""

from collections.abc import Iterator

from ...results import Job
from ...results.comparison import Comparison
from ...results.diff import Diff
from .. import comparisons
from ..tones import cell_tone, comparison_tone
from . import charts, frame
from .parts import Badge, Section, table

TABLE_ROWS = 2000
CHART_ROWS = 40
LAYERS_SHOWN = 15


def page(comparison: Comparison, a: Job, b: Job, root: str | None, more: list[Section], file_url: str) -> str:
    """Returns the report of two stored jobs as one file; or with `root`, as a page of the dashboard."""
    lines = [f"{side}: {line}" for side, job in (("A", a), ("B", b)) for line in frame.about(job)]
    sections = [
        *comparison_sections(comparison),
        Section("In only one of the jobs", [table([""], ([name] for name in comparison.unmatched[:TABLE_ROWS]))]),
        *more,
    ]
    verdict = Badge(comparisons.headline(comparison), comparison_tone(comparison))
    title, id = f"{b.name} against {a.name}", f"{b.id[:8]}-against-{a.id[:8]}"
    return frame.page(title, id, [*lines, comparison.caveat or ""], verdict, sections, root, file_url=file_url)


def comparison_sections(comparison: Comparison, diff: Diff | None = None) -> Iterator[Section]:
    """Yields the verdict of each cell and the conditions that differ; then the layers and errors of the worst cell."""
    if not comparison.cells:
        return
    rows = [
        (
            Badge(comparisons.verdict_text(cell, comparison.state), cell_tone(comparison, cell)),
            comparisons.where(cell),
            comparisons.evidence(cell),
            cell.note,
        )
        for cell in comparison.cells[:TABLE_ROWS]
    ]
    parts = [charts.intervals(comparison, CHART_ROWS), table(["Change", "Where", "Evidence", "Note"], rows, True)]
    yield Section("Intervals against the margin", parts, "A cell passes if its whole interval is under the margin.")
    yield Section("What differs", [table(["Condition", "A", "B", "On"], comparisons.changed_conditions(comparison))])
    worst = comparison.cells[0]
    if worst.layers:
        chart = charts.layer_changes(worst.layers[:LAYERS_SHOWN])
        note = f"On {comparisons.where(worst)}. A grey bar's interval over the pairs includes 0, so it may be noise."
        yield Section("Layer time changes", [chart, table(*comparisons.layer_table(worst.layers, LAYERS_SHOWN))], note)
    if diff and len(diff.values) > 1 and diff.first_changed:
        note = (
            f"From one pair on {comparisons.where(worst)}. Red is out of tolerance. Errors add up, so the first such "
            "tensor need not be the cause: `benchfleet explain` finds that."
        )
        yield Section("Error by depth", [charts.error_by_depth(diff.values)], note)
