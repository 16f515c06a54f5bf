"""Commands that measure, or wait for a measurement."""

from typing import Annotated

import typer

from . import flags
from .common import (
    Id,
    Json,
    Local,
    connected,
    emit,
    emit_detached,
    emit_dry_run,
    emit_measured,
    notify,
    progress_display,
    refuse_documents,
)

app = typer.Typer()


@app.command()
def demo(on: flags.On = None, as_json: Json = False) -> int:
    """Benchmark a built-in network. It is SqueezeNet, at three batch sizes, with a profile and layer dumps."""
    with connected(local=not on) as client, progress_display() as on_progress:
        job = client.demo(on, on_progress=on_progress)
        status = emit_measured(client, job, as_json)
    if job.ok and not as_json:
        first = job.runs[0].id[:8]
        print("\nNext:")
        for command, purpose in (
            (f"show {first}", "one run in full"),
            (f"export {first} --format npz -o layers.npz", "its layer dumps"),
            ("export last --format spec", "this job as a file"),
            ("run YOUR_MODEL.onnx --profile", "a model of your own"),
        ):
            print(f"  benchfleet {command:45} {purpose}")
    return status


@app.command()
def run(
    source: Annotated[
        str, typer.Argument(metavar="MODEL|SPEC", help="A model, hf://OWNER/REPO/PATH, or a .toml spec.")
    ],
    context: typer.Context,
    engine: flags.Engine = None,
    on: flags.On = None,
    pick: flags.Pick = None,
    local: Local = False,
    name: flags.Name = None,
    tags: flags.Tags = None,
    dims: flags.Dims = None,
    shapes: flags.Shapes = None,
    inputs: flags.Inputs = None,
    warmup: flags.Warmup = None,
    duration: flags.Duration = None,
    iterations: flags.Iterations = None,
    repeats: flags.Repeats = None,
    profile: flags.Profile = False,
    dump_layers: flags.DumpLayers = False,
    values: flags.Values = None,
    sweep: flags.Sweep = None,
    markdown: flags.Markdown = None,
    junit: flags.JUnit = None,
    dry_run: flags.DryRun = False,
    detach: flags.Detach = False,
    as_json: Json = False,
) -> int:
    """Benchmark a model, or run a spec. Exits 3 if a budget is broken."""
    spec_values, swept = flags.spec_values(context.params), flags.sweep(sweep)
    refuse_documents(detach or dry_run, markdown, junit)
    with connected(local) as client, progress_display() as on_progress:
        if dry_run:
            return emit_dry_run(client.dry_run(source, spec_values, sweep=swept), as_json)
        if detach:
            client.require_fleet()
            return emit_detached(client, client.submit(source, spec_values, sweep=swept), as_json)
        job = client.run(source, spec_values, sweep=swept, on_progress=on_progress)
        return emit_measured(client, job, as_json, markdown, junit)


@app.command()
def watch(
    id: Id, local: Local = False, markdown: flags.Markdown = None, junit: flags.JUnit = None, as_json: Json = False
) -> int:
    """Follow a job to its end, and exit as `run` would. Ctrl-C leaves it running."""
    with connected(local) as client, progress_display() as on_progress:
        return emit_measured(client, client.watch(id, on_progress=on_progress), as_json, markdown, junit)


@app.command()
def cancel(id: Id, local: Local = False, as_json: Json = False) -> None:
    """Stop a job, or give up an unfinished search. The runs that have finished are kept."""
    with connected(local) as client:
        if search := client.unfinished_search(id):
            client.cancel(search)
            emit(client.jobs(10**6, tags={"search": search}), as_json, f"gave up the search {search[:8]}")
            return
        client.cancel(id := client.job_id(id))
        job = client.job(id)
    emit(job, as_json, f"job {job.id[:8]}: " + ", ".join(f"{count} {state}" for state, count in job.counts.items()))


@app.command()
def retry(
    id: Id,
    local: Local = False,
    markdown: flags.Markdown = None,
    junit: flags.JUnit = None,
    detach: flags.Detach = False,
    as_json: Json = False,
) -> int:
    """Run a job's failed runs again."""
    refuse_documents(detach, markdown, junit)
    with connected(local) as client, progress_display() as on_progress:
        id = client.job_id(id)
        if detach:
            client.require_fleet(id)
        if not client.retry(id):
            notify("The job has no failed runs.")
        if detach:
            return emit_detached(client, id, as_json)
        return emit_measured(client, client.finish(id, on_progress), as_json, markdown, junit)
