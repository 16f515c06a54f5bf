"""A profiled run's layers against its device's ceilings."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.util.files import hash_file

from ..engines.onnx_source import MODEL
from ..engines.sources import beside, locate
from ..formats import composite, graph_files
from ..graph.model import Graph
from ..graph.roofline import by_layer
from ..results import Job, LayerTime, Run
from ..results.graphs import DevicePeaks, LayerBound
from . import device_peaks as profiles
from .client import Client
from .importing import model_of


def can_have(run: Run) -> bool:
    return bool(run.profile) and run.engine in ("onnxruntime", "tensorrt") and "model_precision" in run.conditions


def of_run(
    client: Client, job: Job, run: Run, model: str | None = None, which: str | None = None
) -> tuple[list[LayerBound], DevicePeaks]:
    """`model` is where its model is now, and `which` names the ceilings."""
    if not can_have(run):
        raise BadInput("a roofline needs a run of an ONNX model that was made with --profile")
    stored = None if which else profiles.stored(client, str(run.device), run.engine)
    ceilings, files = (
        stored or profiles.named(client, which, [run]),
        client._result(run.id, enough="attempt").entries[0].header["task"]["files"],
    )
    return by_layer(*_profiled(job, run, model, files), ceilings), ceilings


def _profiled(job: Job, run: Run, reference: str | None, files: dict[str, Any]) -> tuple[Graph, list[LayerTime]]:
    """The run's graph, in the types that the engine was allowed to compute in, and its layers."""
    if MODEL not in files:
        raise BadInput("a roofline needs a run of an ONNX model, and this is of an ORT-format one; run the .onnx file")
    try:
        path, pinned = locate(reference or model_of(job, run), Path.cwd())
    except BadInput as error:
        raise BadInput(f"{error}; say where the run's model is with --model") from None
    layers, kernel = run.profile or [], composite.read(path) if composite.recognises(path) else None
    lowered = kernel and kernel.to_onnx(kernel.graph.whole).SerializeToString()
    if (hashlib.sha256(lowered).hexdigest() if lowered else hash_file(path)) != files[MODEL]["sha256"]:
        raise BadInput(f"{path} is not the model that this run measured; name that with --model")
    if kernel:
        named = [replace(each, nodes=list(map(composite.op_of, each.nodes or [each.name]))) for each in layers]
        return kernel.graph, named
    found = graph_files.read(path, {}, run.conditions["shapes"], beside(pinned)).graph
    allowed = run.conditions.get("build", {}).get("precision", [])
    for name, dtype, bits in ("bf16", "bfloat16", 16), ("fp16", "float16", 16), ("int8", "int8", 8):
        if name in allowed:
            found.values |= {
                key: replace(each, dtype=dtype, bits=bits)
                for key, each in found.values.items()
                if "float" in each.dtype
            }
    return found, layers
