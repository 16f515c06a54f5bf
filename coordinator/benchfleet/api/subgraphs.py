"""Measures a graph and its parts as one ordinary job, each part on the tensors that really reach it."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.util import scratch
from benchfleet_protocol.util.suggest import suggest
from benchfleet_protocol.util.units import format_shape
from benchfleet_runner.inputs import generate

from ..engines.binding import is_raw
from ..formats import input_files, onnx_graph
from ..formats.graph_files import GraphSource
from ..graph.cost import estimate
from ..graph.model import Graph, Part
from ..journal import tensors
from ..results import Job
from ..results.graphs import Cost, DevicePeaks, GraphMeasurement, PartTime
from ..results.models import TensorSpec
from ..transport.connection import Connection
from .arguments import Values, count
from .submission import submit_spec

WHOLE = "whole"


def feed(graph: Graph, files: Mapping[str, str], seed: int = 0) -> dict[str, Any]:
    """Returns the graph's inputs, from `files` or else generated.

    Generated floats are from 0.1 to 1, so that roots, logarithms and quotients are finite. Integers are valid indices.
    """
    names = [name for name in graph.reads(graph.whole) if name not in graph.weights]
    if unknown := sorted(files.keys() - set(names)):
        message = f"`inputs.{unknown[0]}.file`: there is no such input; {suggest(unknown[0], names)}"
        raise BadInput(message, "unknown_name")
    inputs = {}
    for value in (graph.values[name] for name in names):
        if value.name not in files:
            bounds = (0.1, 1) if "float" in value.dtype else None
            data = generate(value.name, value.dtype, value.shape, seed, bounds).data
            inputs[value.name] = tensors.decode(value.dtype, list(value.shape), bytearray(data))
        elif is_raw(path := Path(files[value.name])):
            inputs[value.name] = input_files.read_raw(path, value.dtype, list(value.shape))
        else:
            inputs[value.name] = array = input_files.read(path, TensorSpec(value.name, value.dtype, None), names)
            if (array.dtype.name, array.shape) != (value.dtype, value.shape):
                wanted = f"{format_shape(value.shape)} of {value.dtype}"
                raise BadInput(f"{path} does not hold {wanted}, as {value.name} must", "invalid_file")
    return inputs


def chain(
    source: GraphSource, parts: Sequence[Part], inputs: Mapping[str, Any]
) -> Iterator[tuple[Any, dict[str, Any], dict[str, Any]]]:
    """Runs the parts in turn on this machine, and yields each one's model, inputs and outputs."""
    graph, live = source.graph, dict(inputs)
    last_use = {name: number for number, part in enumerate(parts) for name in graph.reads(part)}
    for number, part in enumerate(parts):
        model = source.to_onnx(part)
        part_inputs = {name: live[name] for name in graph.reads(part) if name not in graph.weights}
        outputs = onnx_graph.run(model, part_inputs, f"part {number}")
        yield model, part_inputs, outputs
        live = {name: array for name, array in (live | outputs).items() if last_use.get(name, 0) > number}


def submit(
    connection: Connection, source: GraphSource, parts: Sequence[Part], files: Mapping[str, str], values: Values
) -> str:
    """Submits a job with a case for the whole graph and one for each part."""
    whole = source.to_onnx(source.graph.whole)  # first, since it names an op that cannot be lowered
    inputs = feed(source.graph, files, count("seed", values.get("seed", 0), 0, 2**63 - 1))
    with scratch.folder() as folder:
        cases = [_write_case(folder, WHOLE, whole, inputs)]
        for number, (model, part_inputs, _) in enumerate(chain(source, parts, inputs)):
            cases.append(_write_case(folder, str(number), model, part_inputs))
        return submit_spec(connection, {"name": f"{source.graph.name[:190]}, in parts", "case": cases}, values)


def _write_case(folder: Path, case: str, model: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    (model_path := folder / f"{case}.onnx").write_bytes(model.SerializeToString())
    files = {}
    for number, (name, array) in enumerate(inputs.items()):
        (path := folder / f"{case}.{number}.bin").write_bytes(tensors.encode(array))
        files[name] = {"file": str(path)}
    return {"case": case, "model": str(model_path), "inputs": files}


def measurement(
    job: Job, device: str, graph: Graph, parts: Sequence[Part], peaks: DevicePeaks, naive: bool
) -> GraphMeasurement:
    """Holds the job's times on one device against the estimates."""

    def median_ms(case: str) -> float | None:
        runs = [run for run in job.runs if (run.device, run.case, run.state) == (device, case, "succeeded")]
        medians = [(run.summary.compute_ms or run.summary.latency_ms).median for run in runs if run.summary]
        return float(np.median(medians)) if medians else None

    whole_cost, *costs = (estimate(graph, part, peaks, naive) for part in [graph.whole, *parts])
    whole_ms, times_ms = median_ms(WHOLE), [median_ms(str(number)) for number in range(len(parts))]
    total_ms = sum(filter(None, times_ms)) if parts and None not in times_ms else None
    return GraphMeasurement(
        device=device,
        ceilings=peaks,
        whole=_part_time([whole_cost], whole_ms),
        split=_part_time(costs, total_ms) if parts else None,
        parts=[_part_time([cost], time_ms) for cost, time_ms in zip(costs, times_ms, strict=True)],
        cuts_ms=total_ms - whole_ms if total_ms and whole_ms else None,
    )


def _part_time(costs: Sequence[Cost], measured_ms: float | None) -> PartTime:
    share_of_roof = sum(cost.roof_us for cost in costs) / 1000 / measured_ms if measured_ms else None
    return PartTime(sum(cost.time_us for cost in costs) / 1000, measured_ms, share_of_roof)
