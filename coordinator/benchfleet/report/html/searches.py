"""Builds the HTML reports of searches."""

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
from . import charts, frame
from .parts import Badge, Code, Section, table

LAYERS_SHOWN = 15
TABLE_ROWS = 500
HEADINGS = ["Layer", "Type", ">Impact", ">Own error", "Nodes"]


def explanation_page(explanation: Explanation, job: Job, changes: list[Difference], root: str | None) -> str:
    """Returns the report as a file, or as a page at `root`. `job` is the job of B's run."""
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
    return _page(explanation, job, explanations.headline(explanation), sections, root)


def page(result: Bisection | Reduction | Outliers, job: Job, root: str | None) -> str:
    """Returns the report as a file, or as a page at `root`. `job` is the one that the result is kept with."""
    if isinstance(result, Bisection):
        return _page(result, job, bisections.headline(result), _bisection_sections(result), root)
    if isinstance(result, Reduction):
        return _page(result, job, reductions.headline(result), _reduction_sections(result), root)
    confirmed = [outlier.device for outlier in result.outliers if outlier.confirmed]
    headline = f"slower than others of their kind: {', '.join(confirmed)}" if confirmed else "no outlier is confirmed"
    return _page(result, job, headline, _outliers_sections(result), root)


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


def _page(result: SearchResult, job: Job, headline: str, sections: list[Section], root: str | None) -> str:
    id = str(result.id)[:8]
    sections.append(Section("To see it again", [Code(f"benchfleet show {id}")]))
    return frame.page(job.name, id, frame.about(job), Badge(headline, status_tone(result.exit_status)), sections, root)
