"""Fetches what an HTML report shows, and writes the report."""

import contextlib
import re
from dataclasses import replace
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
from ..report.problems import group_failures
from ..results import Job, Run
from ..results.comparison import Comparison
from ..results.conditions import Difference
from ..results.details import Export
from ..results.diff import Diff
from ..results.explanation import Explanation
from ..results.jobs import has_verdict
from ..transport.connection import Connection
from . import diff, jobs, roofline, verdicts
from .files import write_file
from .journals import DamagedJournal, runner_output, timeline_journal

RUNS_IN_DETAIL = 2000
ROOFLINES = 6
LOGS = 20  # one for each distinct error
LOG_LENGTH = 8000
TRACE_POINTS = 150_000  # of all the runs' latencies together


def write_report(connection: Connection, id: str, path: Path) -> Export:
    page = search_page(connection, id)
    if not page:
        job, run = jobs.get_job_and_run(connection, id)
        is_part = run is not None and len(job.runs) > 1
        data = load(connection, jobs.only(job, run))
        page = job_html.page(replace(data, part_of=job if is_part else None))
    write_file(path, [page])
    return Export("html", str(path))


def search_page(connection: Connection, id: str, root: str | None = None) -> str | None:
    """Returns the report of the search that an id names, or None if it names a job or a run."""
    result = jobs.get_search(connection, id)
    if isinstance(result, Explanation):
        differences = _differences(connection, result.a, result.b)
        return search_html.explanation_page(result, jobs.get_job(connection, id), differences, root)
    return search_html.page(result, jobs.get_job(connection, id), root) if result else None


def load(connection: Connection, job: Job, chosen: Run | None = None) -> ReportData:
    """Fetches the traces, logs, rooflines and verdict of a job. A `chosen` run is shown in detail, whatever it is."""
    data = ReportData(job, [run for run in job.runs if run.state == "succeeded"][:RUNS_IN_DETAIL])
    logged = [runs[0] for runs in group_failures(job.runs).values()][:LOGS]
    if chosen:
        data.chosen = chosen.id
        data.detailed += [] if any(run.id == chosen.id for run in data.detailed) else [chosen]
        logged += [] if chosen.state == "succeeded" else [chosen]
    data.logs = {run.id: plain_log(connection, run.id)[-LOG_LENGTH:] for run in logged if run.attempts}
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
    if has_verdict(job):
        data.comparison = verdicts.verdict_of(connection, job)
        data.diff = _diff_of_worst_cell(connection, job, data.comparison) if job.gate else None
    return data


def plain_log(connection: Connection, run: str) -> str:
    """Returns what a run printed, without a terminal's colour codes."""
    return re.sub(r"\x1b\[[\d;]*m", "", runner_output(connection, run))


def _differences(connection: Connection, a: str, b: str) -> list[Difference]:
    """Returns what differs in two runs' conditions; or nothing, if A's job has been collected."""
    with contextlib.suppress(BadInput):
        return conditions.run_differences(jobs.get_single_run(connection, a)[1], jobs.get_single_run(connection, b)[1])
    return []


def _diff_of_worst_cell(connection: Connection, job: Job, comparison: Comparison) -> Diff | None:
    if comparison.cells and (pairs := valid_pairs([run for run in job.runs if run.id in comparison.cells[0].runs])):
        with contextlib.suppress(BadInput, DamagedJournal, DamagedRecord):  # they may have no tensors in common
            return diff.diff(connection, pairs[0][0].id, pairs[0][1].id, {}, {})
    return None
