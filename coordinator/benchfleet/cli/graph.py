"""Commands on a network's graph: `graph`, `ceilings` and `roofline`."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.util.text import escape_control_chars
from benchfleet_protocol.util.units import parse_shape

from ..results import Job
from ..results.graphs import DevicePeaks
from . import flags
from .common import Id, Json, Local, connected, emit, exit_status, notify, write
from .flags import option
from .measure import follow

if TYPE_CHECKING:
    from ..graph.model import Graph, Part

app = typer.Typer()

Which = Annotated[
    str | None, option("FILE|DEVICE", "A device profile: a TOML file, a measured device, or nominal.", "--ceilings")
]


def _switch(help: str, *names: str) -> Any:
    return typer.Option(*names, help=help)


def _bindings(dim: list[str] | None, shape: list[str] | None) -> tuple[dict[str, int], dict[str, list[int]]]:
    dims = flags.dims(dim)
    for name, size in dims.items():
        if type(size) is not int or not 0 <= size < 2**40:
            raise BadInput(f"--dim {name}: expected a whole number, 0 or more")
    try:
        return dims, {name: parse_shape(text) for name, text in flags.shapes(shape).items()}
    except ValueError as error:
        raise BadInput(f"--shape: {error}") from None


@app.command()
def graph(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A composite kernel's JSON, or an ONNX model.")],
    config: Annotated[
        str | None, option("CONFIG|auto", "Split by output tensors, as in 'a,b|c'.", "-s", "--split")
    ] = None,
    estimate: Annotated[bool, _switch("Estimate the cost.", "-e", "--estimate")] = False,
    naive: Annotated[bool, _switch("Estimate the ideal cost.", "-i", "--naive")] = False,
    prefix: Annotated[str | None, option("PREFIX", "Write the parts, as PREFIX_NAME_N.", "-o", "--output")] = None,
    verbose: Annotated[bool, _switch("List the graph and its parts.", "-v", "--verbose")] = False,
    which: Which = None,
    measure: Annotated[bool, _switch("Run the whole and its parts.", "--measure")] = False,
    dim: flags.Dim = None,
    shape: flags.Shape = None,
    input: flags.Input = None,
    engine: flags.Engine = None,
    on: flags.On = None,
    local: Local = False,
    warmup: flags.Warmup = None,
    duration: flags.Duration = None,
    iterations: flags.Iterations = None,
    repeats: flags.Repeats = None,
    sets: flags.Sets = None,
    as_json: Json = False,
) -> int:
    """Split a graph, estimate what it costs, and measure its parts."""
    values, _ = flags.read({**locals(), "dim": None, "shape": None, "input": None})
    from ..api import device_peaks as profiles
    from ..engines.sources import beside, locate
    from ..formats import graph_files
    from ..graph import fusion, split

    if prefix is not None and config is None:
        raise BadInput("-o writes the parts of a split, so it needs -s")
    if (values or input) and not measure:
        raise BadInput("flags for measuring would have no effect without --measure")
    path, pinned = locate(file, Path.cwd())
    source = graph_files.read(path, *_bindings(dim, shape), beside(pinned))
    model, status = source.graph, 0
    with connected(local) as (client, _):
        ceilings = profiles.named(client, which)
        parts = (
            []
            if config is None
            else fusion.split(model, ceilings)
            if config == "auto"
            else split.by_names(model, config)
        )
        document = _document(model, parts, ceilings, naive and not estimate)
        if naive and estimate:
            document["naive"] = _document(model, parts, ceilings, naive=True)
        if prefix is not None:
            for number, (part, about) in enumerate(zip(parts, document["parts"], strict=True)):
                stem = re.sub(r"[^\w.-]", "_", model.name, flags=re.ASCII)[:200]  # a name is never a path
                about["file"] = f"{prefix}_{stem}_{number}{source.suffix}"
                write(Path(about["file"]), [source.write(part, about["name"])])
        if not as_json:
            print(
                "\n".join(
                    escape_control_chars(line, keep="\t")
                    for line in _lines(model, parts, document, verbose, estimate or naive)
                )
            )
        if measure:
            from ..api import subgraphs as measuring

            job = follow(client, measuring.submit(client, source, parts, flags.files(input), values))
            own = {str(run.device): run.engine for run in job.runs if run.device}
            chosen = profiles.named(client, which, [run for run in job.runs if run.device])
            used = {
                device: chosen if which else profiles.stored(client, device, name) or ceilings
                for device, name in own.items()
            }
            document["measured"] = [
                measuring.results(job, device, model, parts, each, naive and not estimate)
                for device, each in used.items()
            ]
            document["job"], status = job.id, exit_status(job)
            _tell_of_failures(job)
    if as_json or measure:
        from ..report.graphs import measured_view

        emit(as_json, document, lambda: (line for each in document["measured"] for line in measured_view(each)))
    return status


def _tell_of_failures(job: Job) -> None:
    for run in [run for run in job.runs if run.error][:5]:
        notify(f"{run.case} on {run.device} failed: {run.error and run.error.message}")


def _document(model: "Graph", parts: Sequence["Part"], ceilings: "DevicePeaks", naive: bool) -> dict[str, Any]:
    from ..graph.cost import estimate, together

    whole, *costs = (estimate(model, part, ceilings, naive) for part in [model.whole, *parts])
    return {
        "name": model.name,
        "ceilings": ceilings,
        "estimate": "naive" if naive else "full",
        "whole": whole,
        "split": together(costs) if costs else None,
        "boundary_bytes": sum(cost.bytes for cost in costs or [whole]),
        "parts": [
            {"name": f"{model.name}_{number}", "ops": [model.ops[at].outputs[0] for at in part], "cost": cost}
            for number, (part, cost) in enumerate(zip(parts, costs, strict=True))
        ],
        "unpriced": [{"op": op.outputs[0], "type": op.type} for op in model.ops if op.kind == "unknown"],
    }


def _lines(
    model: "Graph", parts: Sequence["Part"], document: dict[str, Any], verbose: bool, costs: bool
) -> Iterator[str]:
    from ..report.graphs import cost_line, listing
    from ..report.text import count

    if verbose:
        for name, part in [
            (model.name, model.whole),
            *zip((each["name"] for each in document["parts"]), parts, strict=True),
        ]:
            yield from (*listing(model, name, part), "")
    cut = f" in {count(len(parts), 'part')}" if parts else ""
    yield f"{count(len(model.ops), 'op')}{cut}, {document['boundary_bytes']:,} bytes read and written"
    yield from (f"Wrote {each['file']}" for each in document["parts"] if "file" in each)
    for each in filter(None, [document, document.get("naive")] if costs else []):
        yield f"{each['estimate']} estimate; ceilings: {each['ceilings'].source}"
        yield cost_line("MainGraph", each["whole"])
        if parts:
            yield cost_line("Subgraphs", each["split"])
            yield from (cost_line(f" |_{number}", part["cost"]) for number, part in enumerate(each["parts"]))
    if unpriced := Counter(each["type"] for each in document["unpriced"]):
        listed = ", ".join(f"{number} {name}" for name, number in unpriced.items())
        yield f"No cost rule for {listed}, such as {document['unpriced'][0]['op']}: only their bytes are counted."


@app.command()
def ceilings(
    on: flags.On = None,
    engine: flags.Engine = None,
    half: Annotated[bool, _switch("Measure float16's rates too.", "--half")] = False,
    local: Local = False,
    repeats: flags.Repeats = None,
    sets: flags.Sets = None,
    as_json: Json = False,
) -> int:
    """Measure devices' bandwidth, compute rates and launch time, and keep them for `graph` and `roofline`."""
    values, _ = flags.read(locals())
    from ..api import device_peaks as profiles
    from ..report.graphs import ceilings_view

    with connected(local) as (client, _):
        job = follow(client, profiles.submit(client, values, half))
    _tell_of_failures(job)
    found = profiles.of_job(job)
    listed = [{"device": device, "engine": name, "ceilings": each} for (device, name), each in found.items()]
    emit(as_json, {"job": job.id, "devices": listed}, lambda: ceilings_view(list(found.values())))
    return exit_status(job)


@app.command()
def roofline(
    id: Id,
    model: Annotated[str | None, option("FILE", "Where the run's model is now.", "--model")] = None,
    which: Which = None,
    everything: Annotated[bool, _switch("Print every layer.", "--all")] = False,
    local: Local = False,
    as_json: Json = False,
) -> None:
    """Find the layers of a profiled run that are furthest above their bound."""
    from ..api import roofline as roofs
    from ..api.importing import one_run
    from ..report.graphs import roofline_view

    with connected(local, id) as (client, _):
        job, run = one_run(client, id)[:2]
        layers, ceilings = roofs.of_run(client, job, run, model, which)
    emit(
        as_json,
        {"run": run.id, "ceilings": ceilings, "layers": layers},
        lambda: roofline_view(layers, ceilings, everything),
    )
