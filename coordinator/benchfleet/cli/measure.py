"""Commands that measure, or wait for a measurement."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.util.files import replacing

from ..results import Job
from . import flags
from .common import Id, Json, Local, connected, emit, exit_status, notify, say, write
from .flags import Detach, On
from .gate import Documents, conclude_comparison

if TYPE_CHECKING:
    from ..api.client import Client
    from ..transport.connection import Connection

app = typer.Typer()


def follow(client: "Client", job: str, cancels: bool = True) -> Job:
    """Shows progress until the job ends. Ctrl-C cancels it, and what has finished is kept."""
    try:
        from ..report import progress

        with progress.display() as show:
            return client.wait(job, show)
    except KeyboardInterrupt:
        if not cancels:
            raise
        notify("Cancelling; the runs that have finished are kept.")
        client.cancel(job)
        return client.job(job)


def report(job: Job, as_json: bool) -> None:
    from ..report.results import job_view

    emit(as_json, job, lambda: job_view(job))


def show_dry_run(found: dict[str, Any], as_json: bool) -> int:
    from ..report.listings import dry_run_view

    emit(as_json, found, lambda: dry_run_view(found))
    return 0


def _conclude(
    client: "Client",
    id: str,
    as_json: bool,
    detach: bool = False,
    cancels: bool = True,
    documents: Documents | None = None,
) -> int:
    if detach:
        say(as_json, client.job(id) if as_json else None, id)
        return 0
    job = follow(client, id, cancels)
    if job.gate:
        return conclude_comparison(client, job, as_json, documents)
    if documents and (documents.markdown or documents.junit):
        from ..report.documents import job_junit, job_markdown

        for path, make in (documents.markdown, job_markdown), (documents.junit, job_junit):
            if path:
                write(path, [make(job)])
    report(job, as_json)
    return exit_status(job)


def refuse_documents(no_result: bool, *paths: Path | None) -> None:
    if no_result and any(paths):
        raise BadInput("--markdown and --junit need the result; after --detach, give them to `benchfleet watch`")


def refuse_detach(connection: "Connection", detach: bool) -> None:
    if detach and connection.runs_locally:
        raise BadInput(
            "--detach needs a fleet, since a job on this machine ends with its command; see `benchfleet serve`"
        )


@app.command()
def demo(on: On = None, as_json: Json = False) -> int:
    """Benchmark a built-in network. It is SqueezeNet, at three batch sizes, with a profile and layer dumps."""
    with connected(local=not on) as (client, connection):
        model = connection.home.path / "demo" / "squeezenet.onnx"
        if not model.exists():
            from ..formats.squeezenet import build

            with replacing(model) as file:
                file.write(build())
        spec = {
            "name": "demo",
            "model": model,
            "on": on,
            "timing": {"duration": "2s"},
            "sweep": {"dims.batch": [1, 2, 4]},
        }
        job = follow(client, client.submit({**spec, "collect": {"profile": True, "layers": "*/concat"}}))
        report(job, as_json)
    if job.state == "succeeded" and not as_json:
        first = job.runs[0].id[:8]
        print("\nNext:")
        for command, purpose in (
            (f"show {first}", "one run in full"),
            (f"export {first} --format npz -o layers.npz", "its layer dumps"),
            ("export last --format spec", "this job as a file"),
            ("run YOUR_MODEL.onnx --profile", "a model of your own"),
        ):
            print(f"  benchfleet {command:45} {purpose}")
    return exit_status(job)


@app.command()
def run(
    source: Annotated[
        str, typer.Argument(metavar="MODEL|SPEC", help="A model, hf://OWNER/REPO/PATH, or a .toml spec.")
    ],
    engine: flags.Engine = None,
    on: On = None,
    pick: flags.Pick = None,
    local: Local = False,
    name: flags.Name = None,
    tag: flags.Tag = None,
    dim: flags.Dim = None,
    shape: flags.Shape = None,
    input: flags.Input = None,
    warmup: flags.Warmup = None,
    duration: flags.Duration = None,
    iterations: flags.Iterations = None,
    repeats: flags.Repeats = None,
    profile: flags.Profile = False,
    dump_layers: flags.DumpLayers = False,
    sets: flags.Sets = None,
    sweep: flags.Sweep = None,
    markdown: flags.Markdown = None,
    junit: flags.JUnit = None,
    dry_run: flags.DryRun = False,
    detach: Detach = False,
    as_json: Json = False,
) -> int:
    """Benchmark a model, or run a spec. Exits 3 if a budget is broken."""
    values, swept = flags.read(locals())
    refuse_documents(detach or dry_run, markdown, junit)
    from ..spec import document

    with connected(local) as (client, connection):
        if dry_run:
            from ..api import submission

            with submission.prepared(connection, document.read(source, values, swept)) as prepared:
                return show_dry_run(submission.dry_run(connection, *prepared), as_json)
        refuse_detach(connection, detach)
        return _conclude(
            client, client.submit(source, values, sweep=swept), as_json, detach, documents=Documents(markdown, junit)
        )


@app.command()
def watch(
    id: Id, local: Local = False, markdown: flags.Markdown = None, junit: flags.JUnit = None, as_json: Json = False
) -> int:
    """Follow a job to its end, and exit as `run` would. Ctrl-C leaves it running."""
    with connected(local, id) as (client, _):
        return _conclude(client, id, as_json, cancels=False, documents=Documents(markdown, junit))


@app.command()
def cancel(id: Id, local: Local = False, as_json: Json = False) -> None:
    """Stop a job. The runs that have finished are kept."""
    with connected(local, id) as (client, _):
        client.cancel(id)
        job = client.job(id)
        say(as_json, job, f"job {job.id[:8]}: " + ", ".join(f"{count} {state}" for state, count in job.counts.items()))


@app.command()
def retry(
    id: Id,
    local: Local = False,
    markdown: flags.Markdown = None,
    junit: flags.JUnit = None,
    detach: Detach = False,
    as_json: Json = False,
) -> int:
    """Run a job's failed runs again."""
    refuse_documents(detach, markdown, junit)
    with connected(local, id) as (client, connection):
        refuse_detach(connection, detach)
        job = client.job(id).id
        if not client.retry(job):
            notify("The job has no failed runs.")
        return _conclude(client, job, as_json, detach, documents=Documents(markdown, junit))
