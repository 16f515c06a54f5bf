"""Commands that only read."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from benchfleet_protocol import typed
from benchfleet_protocol.errors import BadInput

from ..results import Job, Run
from ..units import plain, suggest
from .common import Id, Json, Local, connected, emit, say

if TYPE_CHECKING:
    from ..client.api import Client

app = typer.Typer()


def named(client: "Client", id: str) -> tuple[Job, Run | None]:
    job = client.job(id)
    runs = [run for run in job.runs if run.id.startswith(id.lower()) and id not in job.aliases]
    return job, runs[0] if runs else None


@app.command()
def jobs(
    limit: Annotated[int, typer.Option(metavar="N", min=1, max=10**9, help="How many of the newest.")] = 50,
    local: Local = False,
    as_json: Json = False,
) -> None:
    """List jobs, the newest first."""
    from ..report.listings import jobs_view

    with connected(local) as (client, _):
        found = client.jobs(limit)
    listed = [{key: value for key, value in typed.dump(job).items() if key not in ("runs", "cells")} for job in found]
    emit(as_json, listed, lambda: jobs_view(found))


@app.command()
def show(
    id: Id,
    by: Annotated[
        str | None, typer.Option("--group-by", metavar="LABEL", help="Fold devices by a label or condition.")
    ] = None,
    each_run: Annotated[bool, typer.Option("--runs", help="A row for each run.")] = False,
    local: Local = False,
    as_json: Json = False,
) -> None:
    """Show a job's results, or one run in full."""
    from ..analysis.cells import cells
    from ..report import results

    with connected(local, id) as (client, _):
        job, run = named(client, id)
        if run:
            emit(as_json, run, lambda: [*results.run_view(run), *results.notes([run]), *results.conditions_view(run)])
            return
        document = typed.dump(job)
        if by:
            known = dict.fromkeys(key for each in job.runs for key in [*each.labels, *each.conditions])
            if by not in known:
                raise BadInput(f"--group-by: no run has a label or condition called {by}; {suggest(by, known)}")
            groups = cells(job.runs, lambda each: results.group(each, by))
            document["groups"] = [{"group": cell.device, **typed.dump(replace(cell, device=None))} for cell in groups]
        if not job.gate:
            emit(as_json, document, lambda: results.job_view(job, by, each_run))
            return
        from ..client.comparing import of_job
        from ..report.verdicts import comparison_view

        verdict = of_job(client, job)
        view = [*results.job_view(job, by, each_run), "", *comparison_view(verdict)]
        emit(as_json, {**document, "comparison": verdict}, lambda: view)


@app.command()
def logs(id: Id, local: Local = False, as_json: Json = False) -> None:
    """Print the output of a run, or of each run of a job."""
    with connected(local, id) as (client, _):
        job, run = named(client, id)
        found = [(each, client.logs(each.id)) for each in ([run] if run else job.runs)]
    lines = []
    for each, output in found:
        error = f"\n{each.error.fault} fault: {each.error.message}" if each.error else ""
        lines.append(f"== run {each.id[:8]} on {each.device}: {each.state}\n{output.rstrip() or '(no output)'}{error}")
    if as_json:
        say(
            as_json,
            [{"run": each.id, "state": each.state, "output": output, "error": each.error} for each, output in found],
            "",
        )
    else:
        print(plain("\n".join(lines), keep="\n\t"))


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
