"""The report of an explanation."""

from benchfleet_protocol import __version__

from ...results import Job
from ...results.conditions import Difference
from ...results.explanation import Explanation
from .. import comparisons, explanations
from . import charts
from .parts import Badge, Code, Section, render, table

LAYERS, ROWS = 15, 500


def page(found: Explanation, job: Job, changes: list[Difference]) -> str:
    """`job` is that of B's run."""
    rows = [
        (*row, ", ".join(layer.nodes)) for row, layer in zip(explanations.rows(found.layers), found.layers, strict=True)
    ]
    headings = [
        ">" * each.startswith(">") + each.lstrip(">").capitalize() for each in [*explanations.HEADINGS, "nodes"]
    ]
    shown = [(each.key, comparisons.shown(each.a, each.key), comparisons.shown(each.b, each.key)) for each in changes]
    chart = charts.impacts(found.layers[:LAYERS]) if found.layers else None
    sections = [
        Section("What is to blame", [*explanations.sentences(found), *(Badge(note, "warn") for note in found.notes)]),
        Section("Repair", list(explanations.repaired(found.repair)) if found.repair else []),
        Section("Layers by impact", [chart], explanations.legend(found), folded=found.fusion),
        Section("All layers with an impact", [table(headings, rows[:ROWS])], folded=len(rows) > LAYERS),
        Section("What differs", [table(["Condition", "A", "B"], shown)]),
        Section("To see it again", [Code(f"benchfleet show {found.id[:8]}")]),
    ]
    answer = Badge(explanations.headline(found), {True: "good", False: "bad", None: "warn"}[found.ok])
    return render(
        "report.html",
        root=None,
        job=job,
        version=__version__,
        answer=answer,
        highlights=[],
        before=sections,
        runs=[],
        after=[],
    )
