"""Builds the HTML report of an explanation."""

from benchfleet_protocol import __version__

from ...results import Job
from ...results.conditions import Difference
from ...results.explanation import Explanation
from .. import explanations
from ..conditions import difference_row
from ..tones import status_tone
from . import charts
from .parts import Badge, Code, Section, render, table

LAYERS_SHOWN = 15
TABLE_ROWS = 500
HEADINGS = ["Layer", "Type", ">Impact", ">Own error", "Nodes"]


def page(explanation: Explanation, job: Job, changes: list[Difference]) -> str:
    """Returns the report as one self-contained file. `job` is the job of B's run."""
    layers, repair = explanation.layers, explanation.repair
    notes = [Badge(note, "warn") for note in explanation.notes]
    chart = charts.impacts(layers[:LAYERS_SHOWN]) if layers else None
    rows = [(*explanations.layer_row(layer), ", ".join(layer.nodes)) for layer in layers[:TABLE_ROWS]]
    sections = [
        Section("What is to blame", [*explanations.cause_sentences(explanation), *notes]),
        Section("Repair", list(explanations.repair_sentences(repair)) if repair else []),
        Section("Layers by impact", [chart], explanations.legend(explanation), folded=explanation.fusion),
        Section("All layers with an impact", [table(HEADINGS, rows)], folded=len(layers) > LAYERS_SHOWN),
        Section("What differs", [table(["Condition", "A", "B"], map(difference_row, changes))]),
        Section("To see it again", [Code(f"benchfleet show {explanation.id[:8]}")]),
    ]
    return render(
        "report.html",
        root=None,
        job=job,
        version=__version__,
        verdict=Badge(explanations.headline(explanation), status_tone(explanation.exit_status)),
        highlights=[],
        sections_before_runs=sections,
        runs=[],
        sections_after_runs=[],
    )
