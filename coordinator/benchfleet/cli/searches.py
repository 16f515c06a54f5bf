"""Commands that search in rounds: `bisect` and `reduce`. After Ctrl-C or a crash, the same command resumes."""

from pathlib import Path
from typing import Annotated

import typer

from ..report.bisections import bisection_view
from ..report.reductions import reduction_view
from . import flags
from .common import Json, Local, connected, emit, progress_display
from .flags import option, switch

app = typer.Typer()


@app.command()
def bisect(
    context: typer.Context,
    source: Annotated[
        str | None, typer.Argument(metavar="MODEL|SPEC", help="What to run. It may be left out with --over model=.")
    ] = None,
    over: Annotated[
        list[str] | None, option("KEY=V1,V2,...", "A key of the spec with its values, the oldest first.")
    ] = None,
    package: Annotated[str | None, option("NAME", "Or a package, whose releases are installed. For admins.")] = None,
    first: Annotated[str | None, option("VERSION", "The package's release that was good.", "--from")] = None,
    last: Annotated[str | None, option("VERSION", "The release that is bad. Default: the newest.", "--to")] = None,
    with_packages: Annotated[
        list[str] | None, option("REQUIREMENT", "Install this beside each release, such as numpy==1.26.4.", "--with")
    ] = None,
    check_outputs: Annotated[bool, switch("Look for other outputs, not for a slowdown.", "--check-outputs")] = False,
    margin: flags.Margin = None,
    metric: flags.Metric = None,
    pairs: Annotated[int | None, option("N", "The most in each comparison. Default: as for compare.")] = None,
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
    profile: Annotated[bool, typer.Option("--profile", hidden=True)] = False,  # the last comparison always has one
    values: flags.Values = None,
    as_json: Json = False,
) -> int:
    """Which version made it slower (exit 3) or wrong (exit 4)? Exits 0 for none, and 5 for inconclusive."""
    with connected(local) as client, progress_display() as on_progress:
        result = client.bisect(
            source,
            flags.spec_values(context.params),
            over=flags.sweep(over, "--over"),
            package=package,
            first=first,
            last=last,
            with_packages=with_packages or (),
            check_outputs=check_outputs,
            metric=metric,
            margin=margin,
            pairs=pairs,
            on_progress=on_progress,
        )
    return emit(result, as_json, lambda: bisection_view(result))


@app.command()
def reduce(
    model: Annotated[str, typer.Argument(metavar="MODEL|SPEC", help="An ONNX model that fails, or a spec of one.")],
    context: typer.Context,
    output: Annotated[Path, option("FOLDER", "Where to write the reproducer. New, or empty.", "-o", "--output")],
    set_a: Annotated[list[str] | None, option("KEY=VALUE", "A key of the setup that works.")] = None,
    set_b: Annotated[list[str] | None, option("KEY=VALUE", "A key of the setup that fails.")] = None,
    engine: flags.Engine = None,
    on: flags.On = None,
    local: Local = False,
    name: flags.Name = None,
    tags: flags.Tags = None,
    dims: flags.Dims = None,
    shapes: flags.Shapes = None,
    inputs: flags.Inputs = None,
    iterations: Annotated[int | None, option("N", "Inferences in each check. Default: 1.")] = None,
    warmup: Annotated[str | None, typer.Option(hidden=True)] = None,  # so that a failing `run` line can be reused
    duration: Annotated[str | None, typer.Option(hidden=True)] = None,
    profile: Annotated[bool, switch("Run the profile pass too, if that is what fails.", "--profile")] = False,
    values: flags.Values = None,
    as_json: Json = False,
) -> int:
    """Find the fewest nodes that still fail. Exits 0 if it wrote them, and 5 if there was nothing to write."""
    with connected(local) as client, progress_display() as on_progress:
        result = client.reduce(
            model,
            flags.spec_values(context.params),
            output=output,
            set_a=flags.settings("--set-a", set_a),
            set_b=flags.settings("--set-b", set_b),
            on_progress=on_progress,
        )
    return emit(result, as_json, lambda: reduction_view(result))
