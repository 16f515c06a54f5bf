"""Commands that only read. They exit 0 when they could, whatever became of the jobs."""

from typing import Annotated

import typer

from benchfleet_protocol.errors import BadInput

from ..report.listings import audit_view, jobs_view, logs_text
from ..report.show import show_view
from .common import Id, Json, Local, connected, emit
from .flags import option, pairs, switch

app = typer.Typer()


@app.command()
def jobs(
    limit: Annotated[int, typer.Option(metavar="N", min=1, max=10**9, help="How many of the newest.")] = 50,
    name: Annotated[str | None, option("GLOB", "Only jobs of this name.", "--name")] = None,
    tags: Annotated[list[str] | None, option("KEY=GLOB", "Only jobs with this tag.", "--tag")] = None,
    owner: Annotated[str | None, option("NAME", "Only this person's.")] = None,
    since: Annotated[str | None, option("WHEN", "From this date in UTC, or this age, such as 7d.")] = None,
    until: Annotated[str | None, option("WHEN", "Up to and including it.")] = None,
    local: Local = False,
    as_json: Json = False,
) -> None:
    """List jobs, the newest first."""
    with connected(local) as client:
        listed = client.jobs(limit, name=name, tags=pairs("--tag", tags), owner=owner, since=since, until=until)
    emit(listed, as_json, lambda: jobs_view(listed, is_filtered=any([name, tags, owner, since, until])))


@app.command()
def audit(
    limit: Annotated[int, typer.Option(metavar="N", min=1, max=10**9, help="How many of the newest.")] = 50,
    by: Annotated[str | None, option("NAME", "Only what this person did.")] = None,
    action: Annotated[str | None, option("GLOB", "Only this command.")] = None,
    subject: Annotated[str | None, option("GLOB", "Only what was done to this job, device, alias or key.")] = None,
    since: Annotated[str | None, option("WHEN", "From this date in UTC, or this age, such as 7d.")] = None,
    until: Annotated[str | None, option("WHEN", "Up to and including it.")] = None,
    local: Local = False,
    as_json: Json = False,
) -> None:
    """List who did what, the newest first."""
    with connected(local) as client:
        entries = client.audit(limit, by=by, action=action, subject=subject, since=since, until=until)
    emit(entries, as_json, lambda: audit_view(entries))


@app.command()
def show(
    id: Id,
    group_by: Annotated[str | None, option("LABEL", "Fold devices by a label or condition.", "--group-by")] = None,
    best: Annotated[str | None, option("METRIC", "Name each device's best point by this metric.", "--best")] = None,
    where: Annotated[list[str] | None, option("METRIC<=N", "A condition that the best point must meet.")] = None,
    each_run: Annotated[bool, switch("A row for each run.", "--runs")] = False,
    local: Local = False,
    as_json: Json = False,
) -> None:
    """Show a job's results, one run in full, or what a search found."""
    if each_run and (best or where):
        raise BadInput("--best chooses among a job's points, and --runs lists its runs; drop one", "conflict")
    with connected(local) as client:
        result = (
            client.show_runs(id, group_by)
            if each_run
            else client.show(id, group_by=group_by, best=best, where=where or ())
        )
    emit(result, as_json, lambda: show_view(result, group_by, best, each_run))


@app.command()
def logs(id: Id, local: Local = False, as_json: Json = False) -> None:
    """Print the output of a run, or of each run of a job."""
    with connected(local) as client:
        run_logs = client.job_logs(id)
    emit(run_logs, as_json, logs_text(run_logs))
