"""Splits a graph, estimates what its parts cost, and measures them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.util.units import parse_shape

from ..engines.sources import beside, locate
from ..formats import graph_files
from ..formats.graph_files import GraphSource
from ..graph import cost, fusion, split
from ..graph.model import Graph, Part
from ..report.graphs import listing
from ..results.graphs import DevicePeaks, GraphEstimate, GraphReport, Subgraph, UnpricedOp
from ..spec.keys import split_key, with_whole_name
from . import arguments, device_peaks
from .arguments import Values
from .files import write_file
from .jobs import Waiter, notify_of_failures


@dataclass(frozen=True)
class Request:
    """The arguments of `Client.graph`."""

    model: str
    values: Values
    split: str | None
    estimate: bool
    naive: bool
    output: str | None
    verbose: bool
    ceilings: str | None
    measure: bool
    dims: Mapping[str, int]
    shapes: Mapping[str, Any]
    inputs: Mapping[str, str]

    @property
    def only_naive(self) -> bool:
        return self.naive and not self.estimate


def _with_input_keys(request: Request) -> Request:
    """Moves the spec keys that describe the graph's inputs from `values` to `dims`, `shapes` and `inputs`."""
    values, dims, shapes, inputs = {}, dict(request.dims), dict(request.shapes), dict(request.inputs)
    for key, value in request.values.items():
        match with_whole_name(split_key(key)):
            case ("dims", name):
                dims[name] = value
            case ("inputs", name, "shape"):
                shapes[name] = value
            case ("inputs", name, "file"):
                inputs[name] = str(value)
            case _:
                values[key] = value
    return replace(request, values=values, dims=dims, shapes=shapes, inputs=inputs)


def graph(waiter: Waiter, request: Request) -> GraphReport:
    request = _with_input_keys(request)
    if request.output is not None and request.split is None:
        raise BadInput("`output` writes the parts of a split, so it needs `split`", "missing_argument")
    if (request.values or request.inputs) and not request.measure:
        raise BadInput("settings for measuring would have no effect without `measure=True`", "no_effect")
    source = _read(request)
    model, peaks = source.graph, device_peaks.named(waiter.connection, request.ceilings)
    parts = _split(model, request.split, peaks)
    estimate = _estimate(model, parts, peaks, request.only_naive)
    report = GraphReport(
        **{field.name: getattr(estimate, field.name) for field in fields(estimate)},
        op_count=len(model.ops),
        naive=_estimate(model, parts, peaks, naive=True) if request.naive and request.estimate else None,
    )
    if request.verbose:
        names = [model.name, *(subgraph.name for subgraph in report.parts)]
        named = zip(names, [model.whole, *parts], strict=True)
        report = replace(report, listing=[line for name, part in named for line in (*listing(model, name, part), "")])
    if request.output is not None:
        report = replace(report, parts=_write_parts(source, parts, report.parts, request.output))
    return _measured(waiter, request, source, parts, report) if request.measure else report


def _read(request: Request) -> GraphSource:
    dims = {name: arguments.count(f"dims.{name}", size, 0, 2**40 - 1) for name, size in request.dims.items()}
    try:
        shapes = {name: parse_shape(shape) for name, shape in request.shapes.items()}
    except ValueError as error:
        raise BadInput(f"`shapes`: {error}", "invalid_value") from None
    path, pinned = locate(request.model, Path.cwd())
    return graph_files.read(path, dims, shapes, beside(pinned))


def _split(model: Graph, config: str | None, peaks: DevicePeaks) -> Sequence[Part]:
    if config is None:
        return []
    return fusion.split(model, peaks) if config == "auto" else split.by_names(model, config)


def _estimate(model: Graph, parts: Sequence[Part], peaks: DevicePeaks, naive: bool) -> GraphEstimate:
    whole, *costs = (cost.estimate(model, part, peaks, naive) for part in [model.whole, *parts])
    return GraphEstimate(
        name=model.name,
        ceilings=peaks,
        estimate="naive" if naive else "full",
        whole=whole,
        split=cost.total_cost(costs) if costs else None,
        boundary_bytes=sum(part_cost.bytes for part_cost in costs or [whole]),
        parts=[
            Subgraph(f"{model.name}_{number}", [model.ops[index].outputs[0] for index in part], part_cost)
            for number, (part, part_cost) in enumerate(zip(parts, costs, strict=True))
        ],
        unpriced=[UnpricedOp(op.outputs[0], op.type) for op in model.ops if op.kind == "unknown"],
    )


def _write_parts(source: GraphSource, parts: Sequence[Part], subgraphs: list[Subgraph], prefix: str) -> list[Subgraph]:
    """Writes each part to a file, and returns the subgraphs with their files' names."""
    stem = re.sub(r"[^\w.-]", "_", source.graph.name, flags=re.ASCII)[:200]  # a name is never a path
    written = []
    for number, (part, subgraph) in enumerate(zip(parts, subgraphs, strict=True)):
        write_file(Path(file := f"{prefix}_{stem}_{number}{source.suffix}"), [source.write(part, subgraph.name)])
        written.append(replace(subgraph, file=file))
    return written


def _measured(
    waiter: Waiter, request: Request, source: GraphSource, parts: Sequence[Part], report: GraphReport
) -> GraphReport:
    """Adds the times on each device. Unless `ceilings` names others, they are held against the device's own peaks."""
    from . import subgraphs

    connection = waiter.connection
    job = waiter.wait_or_cancel(subgraphs.submit(connection, source, parts, request.inputs, request.values))
    runs = [run for run in job.runs if run.device]
    given = device_peaks.named(connection, request.ceilings, runs)
    measured = []
    for device, engine in {str(run.device): run.engine for run in runs}.items():
        peaks = given if request.ceilings else device_peaks.stored(connection, device, engine) or given
        measured.append(subgraphs.measurement(job, device, source.graph, parts, peaks, request.only_naive))
    notify_of_failures(connection, job)
    return replace(report, measured=measured, job=job.id, job_status=job.exit_status)
