"""Measures a graph and its parts as one ordinary job, each part on the tensors that really reach it."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.util import scratch
from benchfleet_protocol.util.suggest import suggest
from benchfleet_protocol.util.units import format_shape

from ..engines.binding import is_raw
from ..formats import input_files, onnx_graph
from ..formats.graph_files import GraphSource
from ..graph.cost import estimate
from ..graph.model import Graph, Part
from ..journal import tensors
from ..results import Job
from ..results.graphs import DevicePeaks, GraphMeasurement, PartTime
from ..results.models import TensorSpec
from .client import Client

WHOLE = "whole"


def feed(graph: Graph, files: Mapping[str, str]) -> dict[str, Any]:
    """Floats are from 0.1 to 1, so that roots, logarithms and quotients are finite. Integers are valid indices."""
    inputs = [name for name in graph.reads(graph.whole) if name not in graph.weights]
    for name in files.keys() - set(inputs):
        raise BadInput(f"--input {name}: there is no such input; {suggest(name, inputs)}")
    random, found = np.random.RandomState(0), {}
    for value in (graph.values[name] for name in inputs):
        if value.name not in files:
            drawn = random.uniform(0.1, 1, value.shape) if "float" in value.dtype else random.randint(0, 2, value.shape)
            found[value.name] = np.asarray(drawn).astype(tensors.numpy_type(value.dtype))
        elif is_raw(path := Path(files[value.name])):
            found[value.name] = input_files.read_raw(path, value.dtype, list(value.shape))
        else:
            found[value.name] = array = input_files.read(path, TensorSpec(value.name, value.dtype, None), inputs)
            if (array.dtype.name, array.shape) != (value.dtype, value.shape):
                raise BadInput(
                    f"{path} does not hold {format_shape(value.shape)} of {value.dtype}, as {value.name} must"
                )
    return found


def chain(
    source: GraphSource, parts: Sequence[Part], inputs: Mapping[str, Any]
) -> Iterator[tuple[Any, dict[str, Any], dict[str, Any]]]:
    """Runs the parts in turn on this machine. Gives each one's model, inputs and outputs."""
    graph, live = source.graph, dict(inputs)
    last_use = {name: number for number, part in enumerate(parts) for name in graph.reads(part)}
    for number, part in enumerate(parts):
        model, reads = (
            source.to_onnx(part),
            {name: live[name] for name in graph.reads(part) if name not in graph.weights},
        )
        outputs = onnx_graph.run(model, reads, f"part {number}")
        yield model, reads, outputs
        live = {name: each for name, each in (live | outputs).items() if last_use.get(name, 0) > number}


def submit(
    client: Client, source: GraphSource, parts: Sequence[Part], files: Mapping[str, str], values: Mapping[str, Any]
) -> str:
    whole = source.to_onnx(source.graph.whole)  # first, since it names an op that cannot be lowered
    inputs = feed(source.graph, files)
    with scratch.folder() as folder:

        def case(name: str, model: Any, reads: Mapping[str, Any]) -> dict[str, Any]:
            Path(folder, f"{name}.onnx").write_bytes(model.SerializeToString())
            paths = {each: f"{folder}/{name}.{at}.bin" for at, each in enumerate(reads)}
            for each, path in paths.items():
                Path(path).write_bytes(tensors.encode(reads[each]))
            return {
                "case": name,
                "model": f"{folder}/{name}.onnx",
                "inputs": {each: {"file": path} for each, path in paths.items()},
            }

        cases = [case(WHOLE, whole, inputs)]
        cases += [
            case(str(number), model, reads) for number, (model, reads, _) in enumerate(chain(source, parts, inputs))
        ]
        return client.submit({"name": f"{source.graph.name[:190]}, in parts", "case": cases}, values)


def results(
    job: Job, device: str, graph: Graph, parts: Sequence[Part], ceilings: DevicePeaks, naive: bool
) -> GraphMeasurement:
    def timed(roof_us: float, bound_us: float, measured_ms: float | None) -> PartTime:
        return PartTime(bound_us / 1000, measured_ms, roof_us / 1000 / measured_ms if measured_ms else None)

    def median_ms(case: str) -> float | None:
        own = [run.summary for run in job.runs if (run.device, run.case, run.state) == (device, case, "succeeded")]
        return float(np.median([(each.compute_ms or each.latency_ms).median for each in own if each])) if own else None

    whole_cost, *costs = (estimate(graph, part, ceilings, naive) for part in [graph.whole, *parts])
    whole, times = (
        timed(whole_cost.roof_us, whole_cost.time_us, median_ms(WHOLE)),
        [median_ms(str(at)) for at in range(len(parts))],
    )
    total = sum(filter(None, times)) if parts and None not in times else None
    split = timed(sum(each.roof_us for each in costs), sum(each.time_us for each in costs), total) if parts else None
    each_part = [timed(cost.roof_us, cost.time_us, ms) for cost, ms in zip(costs, times, strict=True)]
    return GraphMeasurement(
        device, ceilings, whole, split, each_part, total - whole.measured_ms if total and whole.measured_ms else None
    )
