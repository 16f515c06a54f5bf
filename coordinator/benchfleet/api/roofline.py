"""Holds a profiled run's layers against its device's peak rates."""

import hashlib
from dataclasses import replace
from pathlib import Path

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.messages import Blob
from benchfleet_protocol.util.files import hash_file

from ..engines import OnnxEngine, registry
from ..engines.onnx_files import MODEL
from ..engines.sources import beside, locate
from ..formats import composite, graph_files
from ..graph.model import Graph
from ..graph.roofline import by_layer
from ..results import Job, LayerTime, Run
from ..results.graphs import Roofline
from ..transport.connection import Connection
from . import device_peaks
from .jobs import model_of
from .journals import result_journal


def is_possible(run: Run) -> bool:
    """Tells whether the run is a profiled one of an ONNX model."""
    takes_onnx = isinstance(registry.built_in(run.engine), OnnxEngine) or any(
        layer.nodes for layer in run.profile or []
    )
    return bool(run.profile) and takes_onnx and "model_precision" in run.conditions


def roofline(
    connection: Connection, job: Job, run: Run, model: str | None = None, ceilings: str | None = None
) -> Roofline:
    """Returns each layer's bound. `model` is where the run's model is now, and `ceilings` names the peaks to use."""
    files = result_journal(connection, run.id, enough="attempt").attempt.files
    if not is_possible(run):
        raise BadInput("a roofline needs a run of an ONNX model that was made with `collect.profile`", "no_result")
    measured = None if ceilings else device_peaks.stored(connection, str(run.device), run.engine)
    peaks = measured or device_peaks.named(connection, ceilings, [run])
    return Roofline(run.id, peaks, by_layer(*_graph_and_layers(run, model or model_of(job, run), files), peaks))


def _graph_and_layers(run: Run, model: str, files: dict[str, Blob]) -> tuple[Graph, list[LayerTime]]:
    """Returns the run's graph, in the types that the engine was allowed to compute in, and its profile."""
    if MODEL not in files:
        message = "a roofline needs a run of an ONNX model, not an ORT-format one or another kind; run the .onnx file"
        raise BadInput(message, "unsupported")
    try:
        path, pinned = locate(model, Path.cwd())
    except BadInput as error:
        raise BadInput(f"{error}; say where the run's model is with `model`", error.code) from None
    layers = run.profile or []
    kernel = composite.read(path) if composite.recognises(path) else None
    lowered = kernel and kernel.to_onnx(kernel.graph.whole).SerializeToString()
    if (hashlib.sha256(lowered).hexdigest() if lowered else hash_file(path)) != files[MODEL].sha256:
        raise BadInput(f"{path} is not the model that this run measured; name that with `model`", "conflict")
    if kernel:
        return kernel.graph, [
            replace(layer, nodes=list(map(composite.op_of, layer.nodes or [layer.name]))) for layer in layers
        ]
    graph = graph_files.read(path, {}, run.conditions["shapes"], beside(pinned)).graph
    allowed = run.conditions.get("build", {}).get("precision") or [run.conditions.get("precision")]
    for precision, dtype, bits in ("bf16", "bfloat16", 16), ("fp16", "float16", 16), ("int8", "int8", 8):
        if precision in allowed:
            floats = {name: value for name, value in graph.values.items() if "float" in value.dtype}
            graph.values |= {name: replace(value, dtype=dtype, bits=bits) for name, value in floats.items()}
    return graph, layers
