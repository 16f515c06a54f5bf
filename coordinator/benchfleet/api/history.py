"""Builds the time series of the jobs of one name."""

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.requests import ListJobs
from benchfleet_protocol.util.suggest import suggest

from ..analysis.history import series
from ..results.history import History
from ..transport.connection import Connection
from .arguments import DEFAULT_MARGIN
from .jobs import jobs_named, list_jobs
from .metrics import check_group_by, choose_metric


def history(
    connection: Connection,
    name: str,
    metric: str | None = None,
    margin: float = DEFAULT_MARGIN,
    group_by: str | None = None,
    limit: int = 500,
) -> History:
    """Returns one series for each device class and sweep point. Comparisons are left out."""
    if not (newest_first := jobs_named(connection, name, limit)):
        names = dict.fromkeys(job.name for job in list_jobs(connection, ListJobs(500)))
        raise BadInput(f"no job is called {name}; {suggest(name, names)}", "not_found")
    jobs = [job for job in reversed(newest_first) if not job.gate]
    jobs.sort(key=lambda job: job.created_at)  # a bundle may bring an old one
    runs = [run for job in jobs for run in job.runs]
    metric = choose_metric(metric, runs)
    check_group_by(group_by, runs)
    if not (all_series := series(jobs, metric, margin, group_by)):
        raise BadInput(f"no job called {name} has a run that succeeded, other than in a comparison", "no_result")
    return History(name, metric, margin, all_series)
