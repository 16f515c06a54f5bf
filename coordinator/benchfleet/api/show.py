"""Returns a stored result with its groups, its best configurations, its verdict or its logs."""

from collections.abc import Sequence
from dataclasses import fields, replace

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.util.suggest import suggest

from ..analysis import best_config
from ..analysis.cells import cells
from ..analysis.metrics import GENERATION_METRICS, SUMMARY_METRICS, TOKEN_TIMES, select_metric
from ..results import Cell, Job, Run
from ..results.base import ResultList
from ..results.details import BestConfig, GroupCell, JobDetails, RunLog
from ..results.jobs import has_verdict
from ..results.runs import group_name, lost_attempts
from ..results.searches import SearchResult
from ..transport.connection import Connection
from . import jobs, journals
from .metrics import check_group_by


def show(
    connection: Connection, id: str, group_by: str | None, best: str | None, where: Sequence[str]
) -> JobDetails | Run | SearchResult:
    if not (group_by or best or where) and (result := jobs.get_search(connection, id)):
        return result
    return show_job_or_run(connection, id, group_by, best, where)


def show_job_or_run(
    connection: Connection, id: str, group_by: str | None, best: str | None = None, where: Sequence[str] = ()
) -> JobDetails | Run:
    job, run = jobs.get_job_and_run(connection, id)
    if (where and not best) or (best and (run or job.gate)):
        message = "`where` goes with `best`, which chooses among the points of a job that is no comparison"
        raise BadInput(message, "conflict")
    if run:
        return run
    details, candidates = JobDetails(**{field.name: getattr(job, field.name) for field in fields(job)}), job.cells
    if group_by:
        check_group_by(group_by, job.runs)
        candidates = cells(job.runs, lambda run: group_name(run, group_by))
        groups = [GroupCell(**vars(replace(cell, device=None)), group=cell.device) for cell in candidates]
        details = replace(details, groups=groups)
    if best:
        return replace(details, best=_best_configs(job, candidates, best, where))
    if has_verdict(job):
        from .verdicts import verdict_of

        return replace(details, comparison=verdict_of(connection, job))
    return details


def _best_configs(job: Job, candidates: list[Cell], metric: str, where: Sequence[str]) -> list[BestConfig]:
    try:
        conditions = [best_config.Where.parse(text) for text in where]
    except ValueError as error:
        raise BadInput(f"`where`: {error}", "invalid_value") from None
    names = [
        *SUMMARY_METRICS,
        *GENERATION_METRICS,
        *TOKEN_TIMES,
        *dict.fromkeys(name for run in job.runs for name in run.metrics),
    ]
    measured = [
        name for name in names if any(value is not None for value in map(select_metric(name, job.runs).read, job.runs))
    ]
    for name in metric, *(condition.metric for condition in conditions):
        if name not in measured:
            raise BadInput(f"no run of this job has the metric {name}; {suggest(name, measured)}", "unknown_name")
    return best_config.best(candidates, job.runs, metric, conditions)


def job_logs(connection: Connection, id: str) -> ResultList[RunLog]:
    return ResultList(
        RunLog(run.id, run.state, journals.runner_output(connection, run.id), run.error, run.device, lost_attempts(run))
        for run in jobs.get_selection(connection, id).runs
    )
