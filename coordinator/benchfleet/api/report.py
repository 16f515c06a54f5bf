"""Gathers all that a report shows of a job."""

import contextlib
from dataclasses import dataclass, field

from benchfleet_protocol.errors import BadInput, BenchfleetError
from benchfleet_protocol.journal import DamagedRecord

from ..analysis import conditions
from ..analysis.compare import whole_pairs
from ..analysis.downsample import DownsampledTrace, downsample
from ..journal.readers import read_sensor_readings, read_trace
from ..results import Job, Run
from ..results.comparison import Comparison
from ..results.conditions import Difference
from ..results.diff import Diff
from ..results.graphs import DevicePeaks, LayerBound
from . import compare, diff, roofline
from .client import Client, DamagedJournal
from .importing import timeline_of

RUNS_IN_DETAIL, ROOFLINES = 2000, 6
POINTS = 150_000  # of all the runs' latencies together


@dataclass
class ReportData:
    job: Job
    detailed: list[Run]
    outlines: dict[str, DownsampledTrace] = field(default_factory=dict)  # by run
    rooflines: dict[str, tuple[list[LayerBound], DevicePeaks]] = field(default_factory=dict)
    damaged: dict[str, str] = field(default_factory=dict)  # by run: what is wrong with its journal
    comparison: Comparison | None = None
    diff: Diff | None = None  # of a pair in the comparison's worst cell


def gather(client: Client, job: Job) -> ReportData:
    found = ReportData(job, [run for run in job.runs if run.state == "succeeded"][:RUNS_IN_DETAIL])
    stretches = min(POINTS // max(len(found.detailed), 1), 500)
    for run in (each for each in found.detailed if each.summary):
        assert run.summary
        journal, problem = timeline_of(client, run.id)
        if problem:
            found.damaged[run.id] = problem
        if trace := read_trace(journal):
            top = run.summary.latency_ms.p99 or run.summary.latency_ms.max
            found.outlines[run.id] = downsample(trace, read_sensor_readings(journal), top, stretches)
    for run in [each for each in found.detailed if roofline.can_have(each) and not each.repeat][:ROOFLINES]:
        with contextlib.suppress(BenchfleetError, OSError):  # the model may be on another machine
            found.rooflines[run.id] = roofline.of_run(client, job, run)
    if job.gate:
        found.comparison = compare.of_job(client, job)
        found.diff = _diff(client, job, found.comparison)
    return found


def changes(client: Client, a: str, b: str) -> list[Difference]:
    """What differs in two runs' conditions; nothing, if A's job has been collected."""
    with contextlib.suppress(BadInput):
        first, second = (next(run for run in client.job(id).runs if run.id == id) for id in (a, b))
        return conditions.between(first, second)
    return []


def _diff(client: Client, job: Job, comparison: Comparison) -> Diff | None:
    for a, b in whole_pairs([run for run in job.runs if run.id in comparison.cells[0].runs])[:1]:
        with contextlib.suppress(
            BadInput, DamagedJournal, DamagedRecord
        ):  # they may have no inputs or tensors in common
            return diff.diff(client, (a.id, b.id), {}, {})
    return None
