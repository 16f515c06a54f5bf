"""Finds, fetches, waits for and changes stored jobs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from benchfleet_protocol import requests
from benchfleet_protocol.errors import BadInput, BenchfleetError, LabError, WaitTimeout
from benchfleet_protocol.messages import Blob
from benchfleet_protocol.requests import ResolvedId

from ..analysis.cells import cells
from ..results import OPEN_STATES, Job, Progress, Run
from ..results.jobs import BASELINE_TAG, JobList
from ..transport.connection import SLOW_S, Connection, Need

if TYPE_CHECKING:
    from ..results.searches import SearchResult

OnProgress = Callable[[Progress], None]
BLOBS_PER_CLAIM = 10_000


def resolve(connection: Connection, id: str) -> ResolvedId:
    """Resolves an id, the start of one, an alias, or "last"."""
    if id == "last":
        if not (last := connection.home.last()):
            raise BadInput("this client has not submitted a job yet; `benchfleet jobs` lists all jobs", "not_found")
        if not last[0]:
            message = "the last job could not be queued, so submit it again; `benchfleet jobs` lists older ones"
            raise LabError(message, "not_found")
        id = last[0]
    try:
        return connection.fetch(requests.ResolveId(id), ResolvedId)
    except BadInput:
        if not (found := connection.home.unfinished.find(id)):
            raise
    rounds = f"`benchfleet jobs --tag search={found[1].id}` lists its rounds"
    raise BadInput(f"the search {id} has not finished; its command resumes it, and {rounds}", "no_result")


def get_job(connection: Connection, id: str) -> Job:
    """Returns the job that an id names, or the job of the run that it names."""
    return get_job_and_run(connection, id)[0]


def get_job_and_run(connection: Connection, id: str) -> tuple[Job, Run | None]:
    """Returns the job, and the run if the id names one."""
    resolved = resolve(connection, id)
    job = connection.fetch(requests.GetJob(resolved.job), Job)
    return replace(job, cells=cells(job.runs)), next((run for run in job.runs if run.id == resolved.run), None)


def get_selection(connection: Connection, id: str) -> Job:
    """Returns the job that an id names. For a run's id, it is a job of that run alone."""
    return only(*get_job_and_run(connection, id))


def only(job: Job, run: Run | None) -> Job:
    """Returns a job of one of its runs alone, or without a run the whole job."""
    if run is None:
        return job
    tags = {key: value for key, value in job.tags.items() if key != BASELINE_TAG}  # one run has no verdict
    return replace(job, state=run.state, counts={run.state: 1}, runs=[run], cells=cells([run]), gate=None, tags=tags)


def get_single_run(connection: Connection, id: str) -> tuple[Job, Run]:
    """Returns the run that an id names, with its job. A job of one run stands for that run."""
    job, run = get_job_and_run(connection, id)
    if run is None and len(job.runs) > 1:
        some = ", ".join(run.id[:8] for run in job.runs[:6]) + (", ..." if job.runs[6:] else "")
        raise BadInput(
            f"job {job.id[:8]} has {len(job.runs)} runs; name one: {some}\n`benchfleet show {id} --runs` lists them.",
            "ambiguous",
        )
    return job, run or job.runs[0]


def single_run_id(connection: Connection, id: str) -> str:
    """Returns the id of that run, without fetching the job if it can."""
    return resolve(connection, id).run or get_single_run(connection, id)[1].id


def no_result(id: str) -> BadInput:
    return BadInput(f"{id} has no complete result; `benchfleet show {id}` gives its state", "no_result")


def get_search(connection: Connection, id: str) -> "SearchResult | None":
    """Returns the stored result of the search that an id names, or None if it names a job or a run."""
    resolved = resolve(connection, id)
    if not resolved.search:
        return None
    from ..results.searches import result_type

    return connection.fetch(requests.GetSearch(resolved.search), result_type(resolved.kind or "explain"))


def list_jobs(connection: Connection, request: requests.ListJobs) -> JobList:
    jobs = JobList(connection.fetch(request, list[Job]))
    is_unfiltered = request == requests.ListJobs(request.limit) and request.limit
    if not jobs and is_unfiltered and any(connection.home.path.glob("journals/[0-9a-f]*")):
        connection.notify("warning: the index has no jobs, but there are journals; run `benchfleet store check`")
    return jobs


def search_jobs(connection: Connection, request: requests.SearchJobs | requests.ListEndedJobs) -> list[Job]:
    """Returns a page of jobs. A coordinator that cannot search gives its newest, where those are what is asked for."""
    try:
        return connection.fetch(request, list[Job])
    except LabError as error:
        asks_for_more = isinstance(request, requests.SearchJobs) and request != requests.SearchJobs(request.limit)
        if error.code != "version_mismatch" or asks_for_more:
            raise
    return list_jobs(connection, requests.ListJobs(request.limit))


def jobs_named(connection: Connection, name: str, limit: int) -> list[Job]:
    """Returns the newest jobs of a name, with their runs but without profiles or cells, in one request."""
    try:
        return connection.fetch(requests.QueryRuns(name, limit), list[Job], timeout_s=SLOW_S)
    except LabError as error:
        if error.code != "version_mismatch":
            raise
    heads = connection.fetch(requests.ListJobs(limit, name), list[Job])  # an older coordinator needs a request for each
    return [connection.fetch(requests.GetJob(job.id), Job) for job in heads]


def model_of(job: Job, run: Run) -> str:
    """Returns a run's model as its spec names it."""
    spec = spec_of(job, run)
    case: dict[str, Any] = next((case for case in spec.get("case", []) if case["case"] == run.case), {})
    return str(run.params.get("model") or case.get("model") or spec.get("model", ""))


def spec_of(job: Job, run: Run) -> dict[str, Any]:
    """Returns the job's spec; in a comparison, that of the run's side."""
    spec: dict[str, Any] = job.spec.get(str(run.params.get("side")).lower(), job.spec)
    return spec


def claim(connection: Connection, job: str, blobs: list[Blob]) -> None:
    """Keeps blobs from being collected until the job that needs them is stored."""
    for first in range(0, len(blobs), BLOBS_PER_CLAIM):
        hashes = [blob.sha256 for blob in blobs[first : first + BLOBS_PER_CLAIM]]
        connection.call(requests.ClaimBlobs(job, hashes), Need.MEASURE)


def cancel(connection: Connection, id: str) -> None:
    """Cancels a job. An unfinished search is given up, and its round is cancelled if that is still running."""
    if found := connection.home.unfinished.find(id):
        key, search = found
        rounds = list_jobs(connection, requests.ListJobs(1, tags={"search": search.id}))
        for job in (job for job in rounds if job.state in OPEN_STATES):
            connection.call(requests.Cancel(job.id), Need.CONTROL)
        return connection.home.unfinished.forget(key)
    connection.call(requests.Cancel(resolve(connection, id).job), Need.CONTROL)


def retry(connection: Connection, id: str) -> int:
    return connection.fetch(requests.Retry(resolve(connection, id).job), int, Need.MEASURE, SLOW_S)


@dataclass(frozen=True)
class Waiter:
    """Waits for an operation's jobs. With `keeps_partial`, Ctrl-C gives the cancelled job instead of raising."""

    connection: Connection
    on_progress: OnProgress | None = None
    keeps_partial: bool = False

    def wait(self, id: str) -> Job:
        """Returns the job once it has ended. Ctrl-C and the timeout leave it running."""
        job_id = resolve(self.connection, id).job
        if self.connection.reads_directly and (job := get_job(self.connection, job_id)).state not in OPEN_STATES:
            self._report(Progress(job.state, job.counts, [], []))
            return job
        try:
            while True:
                self._report(progress := self.connection.fetch(requests.Watch(job_id), Progress, Need.CONTROL))
                if progress.state not in OPEN_STATES:
                    return get_job(self.connection, job_id)
                self.connection.check_deadline(f"job {job_id[:8]}")
        except WaitTimeout as error:
            error.job = job_id
            raise

    def wait_or_cancel(self, id: str) -> Job:
        """Returns the job once it has ended. If the wait is given up, the job is cancelled and its finished runs kept.

        A lost coordinator does not cancel it, and nor does a command's broken terminal.
        """
        try:
            return self.wait(id)
        except BaseException as error:
            is_given_up = not (self.keeps_partial or isinstance(error, BenchfleetError))
            if not (is_given_up or isinstance(error, KeyboardInterrupt | WaitTimeout)):
                raise
            returns = self.keeps_partial and isinstance(error, KeyboardInterrupt)
            if returns:
                self.connection.notify("Cancelling; the runs that have finished are kept.")
            try:
                cancel(self.connection, id)
            except WaitTimeout:  # the coordinator is out of reach
                raise error from None
            if not returns:
                raise
        return get_job(self.connection, id)

    def _report(self, progress: Progress) -> None:
        if self.on_progress:
            self.on_progress(progress)


def notify_of_failures(connection: Connection, job: Job) -> None:
    """Tells why runs failed, for an operation whose result does not list its runs."""
    errors = [(run, run.error) for run in job.runs if run.error]
    for run, error in errors[:5]:
        connection.notify(f"{run.case} on {run.device} failed: {error.message}")
