"""How a command ends once a comparison has its verdict."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ..results import ComparisonConfig, Job, Run
from .common import CANCELLED, DIFFERENT, INCONCLUSIVE, SLOWER, emit, error_status, first_status, write

if TYPE_CHECKING:
    from ..api.client import Client
    from ..results.comparison import Comparison


@dataclass(frozen=True)
class Documents:
    markdown: Path | None = None
    junit: Path | None = None


def conclude_comparison(client: "Client", job: Job, as_json: bool, documents: Documents | None = None) -> int:
    from ..api import compare as comparing

    assert job.gate
    comparing.checked_metric(job.gate.metric, job.runs)
    return report_comparison(comparing.of_job(client, job), job.gate, job.runs, as_json, documents or Documents())


def report_comparison(
    found: "Comparison", gate: ComparisonConfig, runs: list[Run], as_json: bool, documents: Documents
) -> int:
    from ..report.comparisons import comparison_view
    from ..report.documents import comparison_junit, comparison_markdown

    if documents.markdown:
        write(documents.markdown, [comparison_markdown(found)])
    if documents.junit:
        write(documents.junit, [comparison_junit(found, gate)])
    emit(as_json, found, lambda: comparison_view(found))

    by_id, statuses = {run.id: run for run in runs}, []
    for cell in found.cells:
        own = [by_id[id] for id in cell.runs]
        statuses += [error_status(run.error) for run in own if run.error and cell.failed]
        statuses += [DIFFERENT * (cell.outputs_agree is False), SLOWER * (cell.verdict == "slower")]
        statuses.append(INCONCLUSIVE * cell.outputs_inconclusive)
        if cell.verdict == "inconclusive" and found.id and any(run.state == "cancelled" for run in own):
            statuses.append(CANCELLED)
        elif cell.verdict == "inconclusive":
            let_off = {"pass": 0, "fail": SLOWER}.get(gate.inconclusive or "", INCONCLUSIVE)
            statuses.append(let_off if cell.complete else INCONCLUSIVE)
    return first_status(*statuses)
