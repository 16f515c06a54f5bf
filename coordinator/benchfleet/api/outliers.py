"""Finds the slow devices in a job, and measures the suspects again."""

from dataclasses import replace

from benchfleet_protocol.errors import LabError
from benchfleet_protocol.requests import Rerun

from ..analysis import outliers
from ..results.outliers import Outliers
from ..results.status import worst
from ..transport.connection import Need
from .jobs import Waiter, get_job
from .metrics import check_group_by, choose_metric
from .search import searching


def find_outliers(
    waiter: Waiter, id: str, metric: str | None, margin: float, group_by: str | None, confirm: bool
) -> Outliers:
    job = get_job(waiter.connection, id)
    metric = choose_metric(metric, job.runs)
    check_group_by(group_by, job.runs)
    suspects = outliers.find(job.runs, metric, margin, group_by)
    if not (confirm and suspects.outliers):
        return suspects
    runs = [run.id for run in outliers.to_measure_again(suspects, job.runs, metric, group_by)]

    def submit(id: str, tags: dict[str, str]) -> None:
        waiter.connection.call(Rerun(id, job.id, runs, outliers.ADVISED_RUNS, tags), Need.MEASURE)

    with searching(waiter, "outliers", job.id, metric, margin, group_by) as search:
        rerun = search.round("measuring the suspects' groups again", runs, submit)
        confirmed = replace(
            outliers.confirm(suspects, rerun.runs, metric, margin, group_by),
            confirmation=rerun.id,
            confirmation_status=worst(run.exit_status for run in rerun.runs if run.state != "succeeded"),
        )
        try:
            search.save(stored := replace(confirmed, id=search.id), as_last=False)
        except LabError as error:
            if error.code != "version_mismatch":
                raise
            return confirmed  # an older coordinator cannot store it
        return stored
