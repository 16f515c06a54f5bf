"""Commands that compare: `compare`, `outliers`, `history`, `diff` and `explain`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from ..report.diffs import diff_view
from ..report.explanations import explanation_view
from ..report.history import history_view
from ..report.outliers import outliers_view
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
    progress_display,
    refuse_documents,
)
from .flags import option, switch

app = typer.Typer()

GroupBy = Annotated[
    str | None, option("LABEL", "What like devices share. Default: `class`, else their hardware.", "--group-by")
]
SideB = Annotated[str | None, typer.Argument(metavar="[B]", help="The same. Default: A, with --set-b.")]


@app.command()
def compare(
    a: Annotated[str, typer.Argument(metavar="A", help="A model or spec to measure now, or a stored job.")],
    context: typer.Context,
    b: SideB = None,
    set_a: flags.Side = None,
    set_b: flags.Side = None,
    margin: flags.Margin = None,
    metric: flags.Metric = None,
    pairs: Annotated[int | None, option("N", "The most to run. Default: 40, or more if they are short.")] = None,
    inconclusive: Annotated[Literal["pass", "fail"] | None, typer.Option(help="Exit 0 or 3 for it, not 5.")] = None,
    rebuild: Annotated[bool, switch("Build the engine anew for each pair.", "--rebuild")] = False,
    check_outputs: Annotated[bool, switch("Exit 4 unless the outputs agree.", "--check-outputs")] = False,
    controls: Annotated[str | None, option("SELECTOR", "Of stored jobs: the devices that were left unchanged.")] = None,
    allow_unlike: Annotated[bool, switch("Compare paced with back-to-back, and so on.", "--allow-unlike")] = False,
    allow_missing: Annotated[
        bool, switch("Of stored jobs: B need not have all of A's devices and points.", "--allow-missing")
    ] = False,
    match: Annotated[str | None, option("LABEL", "Of stored jobs: compare other units of one class.")] = None,
    markdown: flags.Markdown = None,
    junit: flags.JUnit = None,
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
    profile: flags.Profile = False,
    dump_layers: flags.DumpLayers = False,
    values: flags.Values = None,
    sweep: flags.Sweep = None,
    dry_run: flags.DryRun = False,
    detach: flags.Detach = False,
    as_json: Json = False,
) -> int:
    """Is B slower than A? Exits 0 for pass, 3 for slower and 5 for inconclusive."""
    options: dict[str, Any] = {
        "values": flags.spec_values(context.params),
        "set_a": flags.settings("--set-a", set_a),
        "set_b": flags.settings("--set-b", set_b),
        "sweep": flags.sweep(sweep),
        "metric": metric,
        "margin": margin,
        "pairs": pairs,
        "inconclusive": inconclusive,
        "check_outputs": check_outputs,
        "rebuild": rebuild,
        "controls": controls,
        "allow_unlike": allow_unlike,
        "allow_missing": allow_missing,
        "match": match,
    }
    refuse_documents(detach or dry_run, markdown, junit)
    with connected(local) as client, progress_display() as on_progress:
        if dry_run:
            return emit_dry_run(client.dry_run_comparison(a, b, **options), as_json)
        if detach:
            client.require_fleet()
            return emit_detached(client, client.submit_comparison(a, b, **options), as_json)
        return emit_measured(client, client.compare(a, b, **options, on_progress=on_progress), as_json, markdown, junit)


@app.command()
def outliers(
    id: Id,
    confirm: Annotated[bool, switch("Measure each suspect's group again.", "--confirm")] = False,
    margin: flags.Margin = None,
    metric: flags.Metric = None,
    group_by: GroupBy = None,
    local: Local = False,
    as_json: Json = False,
) -> int:
    """Find the slow device among like ones. Exits 3 for one that is confirmed, and 5 for a suspect."""
    with connected(local) as client, progress_display() as on_progress:
        result = client.outliers(
            id, confirm=confirm, metric=metric, margin=margin, group_by=group_by, on_progress=on_progress
        )
    return emit(result, as_json, lambda: outliers_view(result))


@app.command()
def history(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The name that the jobs were given.")],
    margin: flags.Margin = None,
    metric: flags.Metric = None,
    group_by: GroupBy = None,
    limit: Annotated[int, option("N", "How many of the newest jobs.")] = 500,
    local: Local = False,
    as_json: Json = False,
) -> int:
    """Show how the jobs of one name have fared, where the steps are, and what changed at each."""
    with connected(local) as client:
        result = client.history(name, metric=metric, margin=margin, group_by=group_by, limit=limit)
    return emit(result, as_json, lambda: history_view(result.series))


@app.command()
def diff(
    a: Annotated[str, typer.Argument(metavar="RUN", help="The reference.")],
    b: Annotated[str, typer.Argument(metavar="RUN")],
    maps: flags.Maps = None,
    atol: Annotated[float | None, option("X", "The error allowed in any value.")] = None,
    rtol: Annotated[float | None, option("X", "And this much of its size, or of the tensor's typical size.")] = None,
    cosine: Annotated[float | None, option("X", "The least cosine between two tensors.")] = None,
    samples: Annotated[
        str | None, option("99%", "With [data]: the share that must be within. Default: 100%.", "--samples")
    ] = None,
    top1: Annotated[str | None, option("99%", "With [data]: the share whose top class must agree.", "--top1")] = None,
    times: Annotated[bool, switch("Compare only times per layer.", "--times")] = False,
    any_inputs: flags.AnyInputs = False,
    everything: Annotated[bool, switch("Print every tensor and layer.", "--all")] = False,
    local: Local = False,
    as_json: Json = False,
) -> int:
    """Compare two runs' outputs and layers: their values (exit 4 if they differ) and their times."""
    with connected(local) as client:
        result = client.diff(
            a,
            b,
            maps=maps or (),
            atol=atol,
            rtol=rtol,
            cosine=cosine,
            samples=samples,
            top1=top1,
            times=times,
            any_inputs=any_inputs,
        )
    return emit(result, as_json, lambda: diff_view(result, everything))


@app.command()
def explain(
    a: Annotated[str, typer.Argument(metavar="A", help="The reference: an ONNX model, a spec or a stored run.")],
    context: typer.Context,
    b: SideB = None,
    set_a: flags.Side = None,
    set_b: flags.Side = None,
    repair: Annotated[
        Path | None, option("OUT.onnx", "Write B with the fewest layers back in float that make it agree.")
    ] = None,
    worst: Annotated[int, option("N", "With [data]: how many of the worst samples to dump.")] = 3,
    maps: flags.Maps = None,
    any_inputs: flags.AnyInputs = False,
    everything: Annotated[bool, switch("Print every layer.", "--all")] = False,
    engine: flags.Engine = None,
    on: flags.On = None,
    local: Local = False,
    name: flags.Name = None,
    tags: flags.Tags = None,
    dims: flags.Dims = None,
    shapes: flags.Shapes = None,
    inputs: flags.Inputs = None,
    warmup: flags.Warmup = None,
    duration: flags.Duration = None,
    iterations: flags.Iterations = None,
    values: flags.Values = None,
    as_json: Json = False,
) -> int:
    """Which layers cause B's error? Exits 4 if the outputs differ, and 5 if there was nothing to compare."""
    with connected(local) as client, progress_display() as on_progress:
        result = client.explain(
            a,
            b,
            flags.spec_values(context.params),
            set_a=flags.settings("--set-a", set_a),
            set_b=flags.settings("--set-b", set_b),
            repair=repair,
            worst=worst,
            maps=maps or (),
            any_inputs=any_inputs,
            on_progress=on_progress,
        )
    return emit(result, as_json, lambda: explanation_view(result, everything))
