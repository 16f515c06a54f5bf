"""Fetches what an HTML report shows, and writes the report."""

import contextlib
from pathlib import Path

from benchfleet_protocol.errors import BadInput, BenchfleetError
from benchfleet_protocol.journal import DamagedRecord

from ..analysis import conditions
from ..analysis.compare import valid_pairs
from ..analysis.downsample import downsample
from ..journal.readers import read_sensor_readings, read_trace
from ..report.data import ReportData
from ..report.html import job as job_html
from ..report.html import searches as search_html
from ..results import Job
from ..results.comparison import Comparison
from ..results.conditions import Difference
from ..results.details import Export
from ..results.diff import Diff
from ..results.explanation import Explanation
from ..transport.connection import Connection
from . import diff, jobs, roofline, verdicts
from .files import write_file
from .journals import DamagedJournal, timeline_journal

RUNS_IN_DETAIL = 2000
ROOFLINES = 6
TRACE_POINTS = 150_000  # of all the runs' latencies together


def write_report(connection: Connection, id: str, path: Path) -> Export:
    result = jobs.get_search(connection, id)
    if isinstance(result, Explanation):
        differences = _differences(connection, result.a, result.b)
        page = search_html.explanation_page(result, jobs.get_job(connection, id), differences)
    elif result:
        page = search_html.page(result, jobs.get_job(connection, id))
    else:
        page = job_html.page(load(connection, jobs.get_selection(connection, id)))
    write_file(path, [page])
    return Export("html", str(path))


def load(connection: Connection, job: Job) -> ReportData:
    """Fetches the traces, rooflines and verdict of a job."""
    data = ReportData(job, [run for run in job.runs if run.state == "succeeded"][:RUNS_IN_DETAIL])
    points = min(TRACE_POINTS // max(len(data.detailed), 1), 500)
    for run in data.detailed:
        if not run.summary:
            continue
        journal, problem = timeline_journal(connection, run.id)
        if problem:
            data.damaged[run.id] = problem
        if trace := read_trace(journal):
            p99_ms = run.summary.latency_ms.p99 or run.summary.latency_ms.max
            data.traces[run.id] = downsample(trace, read_sensor_readings(journal), p99_ms, points)
    for run in [run for run in data.detailed if roofline.is_possible(run) and not run.repeat][:ROOFLINES]:
        with contextlib.suppress(BenchfleetError, OSError):  # the model may be on another machine
            data.rooflines[run.id] = roofline.roofline(connection, job, run)
    if job.gate:
        data.comparison = verdicts.paired_verdict(connection, job)
        data.diff = _diff_of_worst_cell(connection, job, data.comparison)
    return data


def _differences(connection: Connection, a: str, b: str) -> list[Difference]:
    """Returns what differs in two runs' conditions; or nothing, if A's job has been collected."""
    with contextlib.suppress(BadInput):
        return conditions.run_differences(jobs.get_single_run(connection, a)[1], jobs.get_single_run(connection, b)[1])
    return []


def _diff_of_worst_cell(connection: Connection, job: Job, comparison: Comparison) -> Diff | None:
    if pairs := valid_pairs([run for run in job.runs if run.id in comparison.cells[0].runs]):
        with contextlib.suppress(BadInput, DamagedJournal, DamagedRecord):  # they may have no tensors in common
            return diff.diff(connection, pairs[0][0].id, pairs[0][1].id, {}, {})
    return None
