"""Commands that measure, or wait for a measurement."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.files import replacing

from ..results import Job
from .common import Id, Json, Local, connected, emit, exit_status, notify, say

if TYPE_CHECKING:
    from ..client.api import Client
    from ..client.connection import Connection

app = typer.Typer()

On = Annotated[list[str] | None, typer.Option(metavar="SELECTOR", help="The devices to run on. Repeat it for a union.")]
Detach = Annotated[bool, typer.Option("--detach", help="Print the job's id and leave it to the fleet.")]


def option(metavar: str, help: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help)


def pairs(flag: str, items: list[str] | None) -> Iterator[tuple[str, str]]:
    seen = set()
    for item in items or []:
        match = re.fullmatch(r"""((?:"[^"]*"|'[^']*'|[^=])+?)=(.*)""", item, re.DOTALL)
        if not match:
            raise BadInput(f"{flag} {item}: expected NAME=VALUE")
        if match[1] in seen:
            raise BadInput(f"{flag} gives {match[1]} twice")
        seen.add(match[1])
        yield match[1], match[2]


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


def _conclude(client: "Client", id: str, as_json: bool, detach: bool = False, cancels: bool = True) -> int:
    if detach:
        say(as_json, client.job(id) if as_json else None, id)
        return 0
    job = follow(client, id, cancels)
    report(job, as_json)
    return exit_status(job)


def refuse_other_hosts(local: bool, on: list[str] | None) -> None:
    from ..client.submission import within_host

    if local and any(within_host(selector) != selector.replace(" ", "") for selector in on or []):
        raise BadInput("--local means this machine, so --on can only choose among its devices, as in --on kind=cuda")


def _refuse_detach(connection: "Connection", detach: bool) -> None:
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
    engine: Annotated[str | None, option("NAME", "The engine. Default: by the model's type.")] = None,
    on: On = None,
    pick: Annotated[str | None, option("RULE", "Of the matching devices: all, any, or one-per:KEY.")] = None,
    local: Local = False,
    name: Annotated[str | None, option("NAME", "The job's name.", "--name")] = None,
    tag: Annotated[list[str] | None, option("KEY=VALUE", "A tag to keep with the job.")] = None,
    dim: Annotated[list[str] | None, option("NAME=N", "The size of a symbolic dimension.")] = None,
    shape: Annotated[list[str] | None, option("INPUT=1x3x224x224", "An input's shape.")] = None,
    input: Annotated[list[str] | None, option("INPUT=FILE", "An input's values: .npy, .npz, .pb or raw.")] = None,
    warmup: Annotated[str | None, option("TIME", "Default: 200ms.")] = None,
    duration: Annotated[str | None, option("TIME", "Measure for this long. Default: 3s and 10 iterations.")] = None,
    iterations: Annotated[int | None, option("N", "Measure this many iterations.")] = None,
    repeats: Annotated[int | None, option("N", "Launches of each point on each device.")] = None,
    profile: Annotated[bool, typer.Option("--profile", help="Time each layer, in a pass of its own.")] = False,
    dump_layers: Annotated[bool, typer.Option("--dump-layers", help="Keep every layer's output.")] = False,
    sets: Annotated[list[str] | None, option("KEY=VALUE", "Any key of a spec.", "--set")] = None,
    sweep: Annotated[list[str] | None, option("KEY=V1,V2", "Run at each value of a key.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the runs, their devices and the time.")] = False,
    detach: Detach = False,
    as_json: Json = False,
) -> int:
    """Benchmark a model, or run a spec."""
    from ..spec import document
    from ..spec.keys import join_key, parse_value, parse_values

    values: dict[str, Any] = {"engine": engine, "on": on, "pick": pick, "name": name, "repeats": repeats}
    values |= {"timing.warmup": warmup, "timing.duration": duration, "timing.iterations": iterations}
    values |= {"collect.profile": profile or None, "collect.layers": dump_layers or None}
    values = {key: value for key, value in values.items() if value is not None}
    values |= {join_key(("tags", key)): value for key, value in pairs("--tag", tag)}
    values |= {join_key(("dims", key)): parse_value(value) for key, value in pairs("--dim", dim)}
    for flag, key, items in ("--shape", "shape", shape), ("--input", "file", input):
        values |= {join_key(("inputs", each.strip("'\""), key)): value for each, value in pairs(flag, items)}
    values |= {key: parse_value(value) for key, value in pairs("--set", sets)}
    swept = {key: parse_values(value) for key, value in pairs("--sweep", sweep)}
    refuse_other_hosts(local, on)

    with connected(local) as (client, connection):
        if dry_run:
            from ..client import submission
            from ..report.listings import dry_run_view

            plan = submission.dry_run(connection, document.read(source, values, swept))
            emit(as_json, plan, lambda: dry_run_view(plan))
            return 0
        _refuse_detach(connection, detach)
        return _conclude(client, client.submit(source, values, sweep=swept), as_json, detach)


@app.command()
def watch(id: Id, local: Local = False, as_json: Json = False) -> int:
    """Follow a job to its end, and exit as `run` would. Ctrl-C leaves it running."""
    with connected(local, id) as (client, _):
        return _conclude(client, id, as_json, cancels=False)


@app.command()
def cancel(id: Id, local: Local = False, as_json: Json = False) -> None:
    """Stop a job. The runs that have finished are kept."""
    with connected(local, id) as (client, _):
        client.cancel(id)
        job = client.job(id)
        say(as_json, job, f"job {job.id[:8]}: " + ", ".join(f"{count} {state}" for state, count in job.counts.items()))


@app.command()
def retry(id: Id, local: Local = False, detach: Detach = False, as_json: Json = False) -> int:
    """Run a job's failed runs again."""
    with connected(local, id) as (client, connection):
        _refuse_detach(connection, detach)
        job = client.job(id).id
        if not client.retry(job):
            notify("The job has no failed runs.")
        return _conclude(client, job, as_json, detach)
