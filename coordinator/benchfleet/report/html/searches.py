"""Builds the HTML reports of searches."""

from benchfleet_protocol import __version__

from ...results import Job
from ...results.bisection import Bisection
from ...results.conditions import Difference
from ...results.explanation import Explanation
from ...results.outliers import Outliers
from ...results.reduction import Reduction
from ...results.searches import SearchResult
from .. import bisections, explanations, reductions
from .. import text as t
from ..comparisons import layer_table
from ..conditions import difference_row
from ..tones import status_tone
from . import charts
from .parts import Badge, Code, Section, render, table

LAYERS_SHOWN = 15
TABLE_ROWS = 500
HEADINGS = ["Layer", "Type", ">Impact", ">Own error", "Nodes"]


def explanation_page(explanation: Explanation, job: Job, changes: list[Difference]) -> str:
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
    ]
    return _page(explanation, job, explanations.headline(explanation), sections)


def page(result: Bisection | Reduction | Outliers, job: Job) -> str:
    """Returns the report as one self-contained file. `job` is the one that the result is kept with."""
    if isinstance(result, Bisection):
        return _page(result, job, bisections.headline(result), _bisection_sections(result))
    if isinstance(result, Reduction):
        return _page(result, job, reductions.headline(result), _reduction_sections(result))
    confirmed = [outlier.device for outlier in result.outliers if outlier.confirmed]
    headline = f"slower than others of their kind: {', '.join(confirmed)}" if confirmed else "no outlier is confirmed"
    return _page(result, job, headline, _outliers_sections(result))


def _bisection_sections(bisection: Bisection) -> list[Section]:
    changes = map(difference_row, bisection.conditions)
    return [
        Section("Notes", list(bisections.sentences(bisection))),
        Section("Layer time changes", [table(*layer_table(bisection.layers or [], LAYERS_SHOWN))]),
        Section("What differs", [table(["Condition", "Last good", "First bad"], changes)]),
        Section(
            "Comparisons",
            [table(bisections.STEP_HEADINGS, map(bisections.step_row, bisection.steps))],
            f"In the order in which they ran, on {bisection.device}.",
        ),
        Section("Skipped", [table(["Version", "Because"], bisections.skipped_rows(bisection))]),
    ]


def _reduction_sections(reduction: Reduction) -> list[Section]:
    return [
        Section("The failure", [reduction.failure, *reduction.notes]),
        Section("Nodes", [table(["Node", "Type"], reductions.node_rows(reduction)[:TABLE_ROWS])]),
        Section("The setup that fails", [table(["Condition", "Value"], reduction.versions.items())]),
    ]


def _outliers_sections(result: Outliers) -> list[Section]:
    rows = [
        (
            suspect.device,
            t.point(suspect.case, suspect.params),
            "confirmed" if suspect.confirmed else "suspect" if suspect in result.outliers else "cleared",
            t.change(suspect.ratio),
            suspect.ratio_again and t.change(suspect.ratio_again),
            suspect.group,
        )
        for suspect in [*result.outliers, *result.cleared]
    ]
    apart = [(suspect.device, *difference_row(found)) for suspect in result.outliers for found in suspect.differences]
    return [
        Section("Suspects", [table(["Device", "Point", "Verdict", ">At first", ">Again", "Group"], rows)]),
        Section("What sets them apart", [table(["Device", "Condition", "Its peers", "It"], apart)]),
        Section("No result from", [", ".join(result.unmeasured) or None]),
    ]


def _page(result: SearchResult, job: Job, headline: str, sections: list[Section]) -> str:
    return render(
        "report.html",
        root=None,
        job=job,
        version=__version__,
        verdict=Badge(headline, status_tone(result.exit_status)),
        highlights=[],
        sections_before_runs=[*sections, Section("To see it again", [Code(f"benchfleet show {str(result.id)[:8]}")])],
        runs=[],
        sections_after_runs=[],
    )
