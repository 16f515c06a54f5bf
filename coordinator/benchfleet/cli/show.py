"""Commands that only read."""

import json
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from benchfleet_protocol import serde
from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.requests import ListJobs
from benchfleet_protocol.util.suggest import suggest
from benchfleet_protocol.util.text import escape_control_chars
from benchfleet_protocol.util.units import parse_time

from ..results import Cell, Job, Run
from .common import Id, Json, Local, connected, emit, say
from .flags import option, pairs

if TYPE_CHECKING:
    from ..api.client import Client
    from ..results.details import BestConfig

app = typer.Typer()


def named(client: "Client", id: str) -> tuple[Job, Run | None]:
    job = client.job(id)
    runs = [run for run in job.runs if run.id.startswith(id.lower()) and id not in job.aliases]
    return job, runs[0] if runs else None


def narrowed(job: Job, run: Run | None) -> Job:
    """As if it had only this run, if one is named."""
    from ..analysis.cells import cells

    return (
        replace(job, state=run.state, counts={run.state: 1}, runs=[run], cells=cells([run]), gate=None) if run else job
    )


@app.command()
def jobs(
    limit: Annotated[int, typer.Option(metavar="N", min=1, max=10**9, help="How many of the newest.")] = 50,
    name: Annotated[str | None, option("GLOB", "Only jobs of this name.", "--name")] = None,
    tag: Annotated[list[str] | None, option("KEY=GLOB", "Only jobs with this tag.")] = None,
    owner: Annotated[str | None, option("NAME", "Only this person's.")] = None,
    since: Annotated[str | None, option("WHEN", "From this date in UTC, or this age, such as 7d.")] = None,
    until: Annotated[str | None, option("WHEN", "Up to and including it.")] = None,
    local: Local = False,
    as_json: Json = False,
) -> None:
    """List jobs, the newest first."""
    from ..report.listings import jobs_view

    try:
        first = parse_time(since, time.time()) if since else None
        last = parse_time(until, time.time(), end_of_day=True) if until else None
    except ValueError as error:
        raise BadInput(f"--since, --until: {error}") from None
    request = ListJobs(limit, None, name, owner, dict(pairs("--tag", tag)), first, last)
    with connected(local) as (_, connection):
        found = [serde.load(Job, each) for each in connection.call(request)]
        if not found and request == ListJobs(limit) and any(connection.home.path.glob("journals/[0-9a-f]*")):
            connection.notify("warning: the index has no jobs, but there are journals; run `benchfleet store check`")
    listed = [{key: value for key, value in serde.dump(job).items() if key not in ("runs", "cells")} for job in found]
    emit(as_json, listed, lambda: jobs_view(found) if found or request == ListJobs(limit) else ["No job matches."])


@app.command()
def show(
    id: Id,
    by: Annotated[
        str | None, typer.Option("--group-by", metavar="LABEL", help="Fold devices by a label or condition.")
    ] = None,
    best: Annotated[str | None, option("FIGURE", "Name each device's best point by this figure.", "--best")] = None,
    where: Annotated[list[str] | None, option("FIGURE<=N", "A condition that the best point must meet.")] = None,
    each_run: Annotated[bool, typer.Option("--runs", help="A row for each run.")] = False,
    local: Local = False,
    as_json: Json = False,
) -> None:
    """Show a job's results, one run in full, or an explanation."""
    from ..analysis.cells import cells
    from ..report import results
    from ..report.budgets import best_view, checks_view

    with connected(local, id) as (client, _):
        if not (by or best or where or each_run) and (explanation := client._explanation(id)):
            from ..report.explanations import explanation_view

            return emit(as_json, explanation, lambda: explanation_view(explanation))
        job, run = named(client, id)
        if (where and not best) or (best and (run or job.gate or each_run)):
            raise BadInput("--where goes with --best, which chooses among the points of a job that is no comparison")
        if run:
            emit(
                as_json,
                run,
                lambda: [
                    *results.run_view(run),
                    *results.notes([run]),
                    *checks_view(cells([run])),
                    *results.conditions_view(run),
                ],
            )
            return
        document, groups = serde.dump(job), job.cells
        if by:
            from ..api.compare import check_group_by

            check_group_by(by, job.runs)
            groups = cells(job.runs, lambda each: results.group(each, by))
            document["groups"] = [{"group": cell.device, **serde.dump(replace(cell, device=None))} for cell in groups]
        if best:
            chosen = _best(job, groups, best, where or [])
            emit(
                as_json,
                {**document, "best": chosen},
                lambda: [*results.job_view(job, by, brief=True), *best_view(chosen, best, by)],
            )
            return
        if not job.gate:
            emit(as_json, document, lambda: results.job_view(job, by, each_run))
            return
        from ..api.compare import of_job
        from ..report.comparisons import comparison_view

        verdict = of_job(client, job)
        view = [*results.job_view(job, by, each_run), "", *comparison_view(verdict)]
        emit(as_json, {**document, "comparison": verdict}, lambda: view)


def _best(job: Job, folded: list[Cell], metric: str, where: list[str]) -> "list[BestConfig]":
    from ..analysis.best_config import Where, best
    from ..analysis.metrics import OF_SUMMARY, select_metric

    try:
        conditions = [Where.parse(each) for each in where]
    except ValueError as error:
        raise BadInput(f"--where: {error}") from None
    known = [*OF_SUMMARY, *dict.fromkeys(name for run in job.runs for name in run.metrics)]
    measured = [
        name for name in known if any(each is not None for each in map(select_metric(name, job.runs).read, job.runs))
    ]
    for name in metric, *(each.metric for each in conditions):
        if name not in measured:
            raise BadInput(f"no run of this job has the figure {name}; {suggest(name, measured)}")
    return best(folded, job.runs, metric, conditions)


@app.command()
def logs(id: Id, local: Local = False, as_json: Json = False) -> None:
    """Print the output of a run, or of each run of a job."""
    from ..report.results import lost_attempts

    with connected(local, id) as (client, _):
        job, run = named(client, id)
        found = [(each, client.logs(each.id)) for each in ([run] if run else job.runs)]
    lines = []
    for each, output in found:
        error = f"\n{each.error.fault} fault: {each.error.message}" if each.error else ""
        error = "".join(f"\nattempt {said}" for _, said in lost_attempts([each])) + error
        lines.append(f"== run {each.id[:8]} on {each.device}: {each.state}\n{output.rstrip() or '(no output)'}{error}")
    if as_json:
        say(
            as_json,
            [{"run": each.id, "state": each.state, "output": output, "error": each.error} for each, output in found],
            "",
        )
    else:
        print(escape_control_chars("\n".join(lines), keep="\n\t"))


@app.command()
def inspect(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A model, or hf://OWNER/REPO/PATH.")],
    engine: Annotated[str | None, typer.Option(metavar="NAME", help="Default: by the model's type.")] = None,
    as_json: Json = False,
) -> None:
    """List a model's inputs, outputs and layers."""
    from .. import engines
    from ..engines.sources import locate
    from ..report.listings import model_view

    path, _ = locate(model, Path.cwd())
    described = engines.load(engine or engines.for_model(model)).inspect(path)
    emit(as_json, described, lambda: model_view(described))


@app.command()
def schema() -> None:
    """Print a JSON Schema of specs, for an editor."""
    from ..spec.schema import generate

    print(json.dumps(generate(), indent=2))
