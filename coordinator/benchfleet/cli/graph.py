"""Commands on a network's graph: `graph`, `ceilings` and `roofline`."""

from typing import Annotated

import typer

from ..report.graphs import graph_text, measured_view, peaks_view, roofline_view
from . import flags
from .common import Id, Json, Local, connected, emit, progress_display
from .flags import option, switch

app = typer.Typer()

Ceilings = Annotated[
    str | None, option("FILE|DEVICE", "A device profile: a TOML file, a measured device, or nominal.", "--ceilings")
]


@app.command()
def graph(
    model: Annotated[str, typer.Argument(metavar="FILE", help="A composite kernel's JSON, or an ONNX model.")],
    context: typer.Context,
    split: Annotated[
        str | None, option("CONFIG|auto", "Split by output tensors, as in 'a,b|c'.", "-s", "--split")
    ] = None,
    estimate: Annotated[bool, switch("Estimate the cost.", "-e", "--estimate")] = False,
    naive: Annotated[bool, switch("Estimate the ideal cost.", "-i", "--naive")] = False,
    output: Annotated[str | None, option("PREFIX", "Write the parts, as PREFIX_NAME_N.", "-o", "--output")] = None,
    verbose: Annotated[bool, switch("List the graph and its parts.", "-v", "--verbose")] = False,
    ceilings: Ceilings = None,
    measure: Annotated[bool, switch("Run the whole and its parts.", "--measure")] = False,
    dims: flags.Dims = None,
    shapes: flags.Shapes = None,
    inputs: flags.Inputs = None,
    engine: flags.Engine = None,
    on: flags.On = None,
    local: Local = False,
    warmup: flags.Warmup = None,
    duration: flags.Duration = None,
    iterations: flags.Iterations = None,
    repeats: flags.Repeats = None,
    values: flags.Values = None,
    as_json: Json = False,
) -> int:
    """Split a graph, estimate what it costs, and measure its parts."""
    with connected(local) as client, progress_display() as on_progress:
        report = client.graph(
            model,
            flags.spec_values(context.params),
            split=split,
            estimate=estimate,
            naive=naive,
            output=output,
            verbose=verbose,
            ceilings=ceilings,
            measure=measure,
            on_progress=on_progress,
        )
    status = emit(report, as_json, graph_text(report, with_costs=estimate or naive))
    return emit(report, False, lambda: measured_view(report)) if measure and not as_json else status


@app.command()
def ceilings(
    context: typer.Context,
    on: flags.On = None,
    engine: flags.Engine = None,
    half: Annotated[bool, switch("Measure float16's rates too.", "--half")] = False,
    local: Local = False,
    repeats: flags.Repeats = None,
    values: flags.Values = None,
    as_json: Json = False,
) -> int:
    """Measure devices' bandwidth, compute rates and launch time, and keep them for `graph` and `roofline`."""
    with connected(local) as client, progress_display() as on_progress:
        report = client.ceilings(flags.spec_values(context.params), half=half, on_progress=on_progress)
    return emit(report, as_json, lambda: peaks_view(report))


@app.command()
def roofline(
    id: Id,
    model: Annotated[str | None, option("FILE", "Where the run's model is now.", "--model")] = None,
    ceilings: Ceilings = None,
    everything: Annotated[bool, switch("Print every layer.", "--all")] = False,
    local: Local = False,
    as_json: Json = False,
) -> int:
    """Find the layers of a profiled run that are furthest above their bound."""
    with connected(local) as client:
        bounds = client.roofline(id, model=model, ceilings=ceilings)
    return emit(bounds, as_json, lambda: roofline_view(bounds, everything))
