"""Commands that judge: `compare`, `outliers`, `history` and `diff`."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from benchfleet_protocol import requests
from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.util.files import new_id
from benchfleet_protocol.util.units import parse_percent

from ..results import ComparisonConfig, Run
from . import flags
from .common import DIFFERENT, INCONCLUSIVE, SLOWER, Id, Json, Local, connected, emit, fault_status, first_status, say
from .flags import option
from .gate import Documents, conclude_comparison, report_comparison
from .measure import follow, refuse_detach, refuse_documents, show_dry_run
from .show import named

if TYPE_CHECKING:
    from ..api.client import Client

app = typer.Typer()

Metric = Annotated[
    str | None,
    option(
        "NAME",
        "median, p99, throughput, a summary's key or a metric. Default: median, or a program's first figure.",
        "--metric",
    ),
]
Margin = Annotated[str | None, option("5%", "The change that matters. Default: 5%.")]
GroupBy = Annotated[
    str | None, option("LABEL", "What like devices share. Default: `class`, else their hardware.", "--group-by")
]


def _percent(flag: str, text: str) -> float:
    try:
        return parse_percent(text)
    except ValueError as error:
        raise BadInput(f"{flag}: {error}") from None


def _margin(text: str | None) -> float:
    return _percent("--margin", text or "5%") / 100


@app.command()
def compare(
    a: Annotated[str, typer.Argument(metavar="A", help="A model or spec to measure now, or a stored job.")],
    b: Annotated[str | None, typer.Argument(metavar="[B]", help="The same. Default: A, with --set-b.")] = None,
    set_a: flags.Side = None,
    set_b: flags.Side = None,
    margin: Margin = None,
    metric: Metric = None,
    pairs: Annotated[
        int | None, typer.Option(metavar="N", min=2, max=1000, help="The most to run. Default: 40.")
    ] = None,
    inconclusive: Annotated[Literal["pass", "fail"] | None, typer.Option(help="Exit 0 or 3 for it, not 5.")] = None,
    rebuild: Annotated[bool, typer.Option("--rebuild", help="Build the engine anew for each pair.")] = False,
    check_outputs: Annotated[bool, typer.Option("--check-outputs", help="Exit 4 unless the outputs agree.")] = False,
    controls: Annotated[
        str | None, option("SELECTOR", "Of stored jobs: the units that were left as they were.")
    ] = None,
    allow_unlike: Annotated[
        bool, typer.Option("--allow-unlike", help="Compare paced with back-to-back, and so on.")
    ] = False,
    allow_missing: Annotated[
        bool, typer.Option("--allow-missing", help="Of stored jobs: B need not have all of A's devices and points.")
    ] = False,
    markdown: flags.Markdown = None,
    junit: flags.JUnit = None,
    engine: flags.Engine = None,
    on: flags.On = None,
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
    profile: flags.Profile = False,
    dump_layers: flags.DumpLayers = False,
    sets: flags.Sets = None,
    sweep: flags.Sweep = None,
    dry_run: flags.DryRun = False,
    detach: flags.Detach = False,
    as_json: Json = False,
) -> int:
    """Is B slower than A? Exits 0 for pass, 3 for slower and 5 for inconclusive."""
    values, swept = flags.read(locals())
    from ..api import compare as comparing
    from ..api import pairing, submission
    from ..spec import document

    gate = ComparisonConfig(metric or "", _margin(margin), pairs or 40, inconclusive, check_outputs)
    documents, stored = Documents(markdown, junit), pairing.are_stored(a, b)
    if stored and (values or swept or set_a or set_b or pairs or rebuild or dry_run or detach):
        raise BadInput(f"{a} is no file, so it is taken for a stored job, and flags for measuring would have no effect")
    with connected(local, a if stored else None) as (client, connection):
        if stored and b is None:
            job = client.job(a)
            if not job.gate or margin or metric or inconclusive or check_outputs or controls:
                raise BadInput("name two jobs; one alone must be a comparison, and keeps the settings that it ran with")
            return conclude_comparison(client, job, as_json, documents)
        if stored and b:
            sides = [_runs(client, each) for each in (a, b)]
            gate = replace(gate, metric=comparing.checked_metric(metric, sides[0] + sides[1]))
            found = comparing.of_stored(client, sides[0], sides[1], gate, controls, allow_unlike, allow_missing)
            return report_comparison(found, gate, [run for side in sides for run in side], as_json, documents)
        if controls or allow_missing:
            raise BadInput("--controls and --allow-missing are for stored jobs")
        refuse_documents(detach or dry_run, markdown, junit)
        if b is None and not (set_a or set_b):
            raise BadInput("name a second model, or say how B differs with --set-b KEY=VALUE")
        refuse_detach(connection, detach)
        first = document.read(a, values | flags.settings("--set-a", set_a), swept)
        second = document.read(b or a, values | flags.settings("--set-b", set_b), swept)
        with comparing.prepared(connection, first, second, gate, rebuild, allow_unlike) as prepared:
            if dry_run:
                return show_dry_run(submission.dry_run(connection, *prepared), as_json)
            id = submission.submit(connection, *prepared)
        if detach:
            say(as_json, client.job(id) if as_json else None, id)
            return 0
        return conclude_comparison(client, follow(client, id), as_json, documents)


def _runs(client: "Client", id: str) -> list[Run]:
    job, run = named(client, id)
    return [run] if run else job.runs


@app.command()
def outliers(
    id: Id,
    confirm: Annotated[bool, typer.Option("--confirm", help="Measure each suspect's group again.")] = False,
    margin: Margin = None,
    metric: Metric = None,
    by: GroupBy = None,
    local: Local = False,
    as_json: Json = False,
) -> int:
    """Find the slow unit among like devices. Exits 3 for one that is confirmed, and 5 for a suspect."""
    from ..analysis import outliers
    from ..api.compare import check_group_by, checked_metric
    from ..report.comparisons import outliers_view
    from ..transport.connection import Need

    least, status = _margin(margin), 0
    with connected(local, id) as (client, connection):
        job = client.job(id)
        metric = checked_metric(metric, job.runs)
        check_group_by(by, job.runs)
        found = outliers.find(job.runs, metric, least, by)
        if confirm and found.outliers:
            chosen = [run.id for run in outliers.to_measure_again(found, job.runs, metric, by)]
            connection.call(requests.Rerun(id := new_id(), job.id, chosen, outliers.LAUNCHES), Need.MEASURE)
            again = follow(client, id)
            found = replace(outliers.confirm(found, again.runs, metric, least, by), confirmation=again.id)
            status = fault_status(again)
    emit(as_json, found, lambda: outliers_view(found))
    unsure = found.outliers or found.unmeasured or not any(group.judged for group in found.groups)
    return first_status(status, SLOWER * any(each.confirmed for each in found.outliers), INCONCLUSIVE * bool(unsure))


@app.command()
def history(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The name that the jobs were given.")],
    margin: Margin = None,
    metric: Metric = None,
    by: GroupBy = None,
    limit: Annotated[int, typer.Option(metavar="N", min=1, max=10**5, help="How many of the newest jobs.")] = 500,
    local: Local = False,
    as_json: Json = False,
) -> None:
    """Show how the jobs of one name have fared, where the steps are, and what changed at each."""
    from ..api import compare as comparing
    from ..report.comparisons import history_view

    least = _margin(margin)
    with connected(local) as (client, _):
        metric, found = comparing.history(client, name, metric, least, by, limit)
    emit(as_json, {"name": name, "metric": metric, "margin": least, "series": found}, lambda: history_view(found))


def _limit(help: str, most: float = 1e300) -> Any:
    return typer.Option(metavar="X", min=-1 if most == 1 else 0, max=most, help=help)


@app.command()
def diff(
    a: Annotated[str, typer.Argument(metavar="RUN", help="The reference.")],
    b: Annotated[str, typer.Argument(metavar="RUN")],
    maps: flags.Maps = None,
    atol: Annotated[float | None, _limit("The error allowed in any value.")] = None,
    rtol: Annotated[float | None, _limit("And this much of its size, or of the tensor's typical size.")] = None,
    cosine: Annotated[float | None, _limit("The least cosine between two tensors.", 1)] = None,
    samples: Annotated[
        str | None, option("99%", "With [data]: the share that must be within. Default: 100%.", "--samples")
    ] = None,
    top1: Annotated[str | None, option("99%", "With [data]: the share whose top class must agree.", "--top1")] = None,
    times: Annotated[bool, typer.Option("--times", help="Compare only times per layer.")] = False,
    any_inputs: flags.AnyInputs = False,
    everything: Annotated[bool, typer.Option("--all", help="Print every tensor and layer.")] = False,
    local: Local = False,
    as_json: Json = False,
) -> int:
    """Compare two runs' outputs and layers: their values (exit 4 if they differ) and their times."""
    from ..api import diff as diffing
    from ..api.tensors import read_map
    from ..report.diffs import diff_view

    tolerances = {
        key: value for key, value in (("atol", atol), ("rtol", rtol), ("cosine", cosine)) if value is not None
    }
    tolerances |= {key: _percent(f"--{key}", text) for key, text in (("samples", samples), ("top1", top1)) if text}
    if any(value != value for value in tolerances.values()):
        raise BadInput("a tolerance cannot be nan")
    if times and (tolerances or maps or any_inputs):
        raise BadInput("--times leaves values out, so tolerances, --map and --any-inputs would have no effect")
    with connected(local, "last" if "last" in (a, b) else None) as (client, _):
        found = diffing.diff(client, (a, b), read_map(maps or []), tolerances, not times, any_inputs)
    emit(as_json, found, lambda: diff_view(found, everything))
    return first_status(DIFFERENT * bool(found.first_diverging), INCONCLUSIVE * bool(found.outputs_left))
