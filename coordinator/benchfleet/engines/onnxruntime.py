"""ONNX Runtime, on any execution provider."""

import hashlib
import posixpath
from fnmatch import fnmatchcase
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.journal import Journal
from benchfleet_protocol.messages import Blob

from ..formats import onnx_model
from ..formats.onnx_model import Declared, inspect
from ..results import Result
from ..units import suggest
from .base import Prepared, Setup, Table, Text, Timing
from .binding import Binding
from .sources import Sources

__all__ = ["KIND", "Options", "health_check", "inspect", "interpret", "prepare", "recognises"]

KIND = "cpu"
CPU = "CPUExecutionProvider"
MODEL = "model/benchfleet-model.onnx"

# Provider options that load code or reach into the agent's files, which a spec may not do.
_FORBIDDEN_OPTIONS = ("path", "lib", "dir", "folder", "file", "plugin", "load_config", "stream", "external", "context")


def _provider(name: str) -> str:
    short = name.strip().lower().removesuffix("executionprovider")
    return CPU if short == "cpu" else name.strip()[: len(short)] + "ExecutionProvider"


def _level(value: object) -> object:
    level = str(value).lower().removeprefix("ort_").removeprefix("enable_")
    return "none" if level in ("disable", "disabled", "disable_all") else level


class Options(Table):
    provider: Annotated[str, AfterValidator(_provider)] = CPU
    provider_options: dict[str, Text | bool] = Field(default_factory=dict)
    threads: Annotated[int, Field(ge=1, le=1024)] | None = None
    optimization: Annotated[Literal["none", "basic", "extended", "all"], BeforeValidator(_level)] = "all"


def recognises(model: PurePath) -> bool:
    return model.suffix.lower() == ".onnx"


def prepare(setup: Setup, options: Options, sources: Sources) -> Prepared:
    _refuse_what_has_no_effect(setup.timing, options)
    path = sources.locate(setup.model)
    declared = sources.learn(path, Declared, onnx_model.declare)
    model = sources.once((setup.model, "files"), lambda: _model_files(setup.model, declared, sources))
    binding = Binding(declared.inputs, setup, sources)
    for name in declared.single_row_indices:
        if isinstance(described := binding.inputs.get(name), dict) and described.get("range", ()) is None:
            described["range"] = [0, 0]

    files = {**model, **binding.files}
    chosen = {
        **options.model_dump(),
        "provider_options": {key: str(value) for key, value in options.provider_options.items()},
    }
    settings = {**chosen, "model": MODEL, "inputs": binding.inputs, "nodes": declared.nodes, "random": declared.random}
    if setup.collect.layers:
        files["dump.pb"] = sources.blob_of(onnx_model.extra_outputs(_layers(setup, declared)))
        settings["dump"] = {"outputs": "dump.pb", "first": len(declared.outputs)}
    shapes = {name: described["shape"] for name, described in binding.inputs.items() if isinstance(described, dict)}
    conditions = {**chosen, "model_sha256": _identity(model), "shapes": shapes}
    return Prepared(
        files, settings, conditions, binding.batch, binding.warnings, binding.symbols, options.provider != CPU
    )


def interpret(journal: Journal) -> Result:
    from . import passes  # and with it numpy, which `prepare` seldom needs

    return passes.interpret(journal)


def _refuse_what_has_no_effect(timing: Timing, options: Options) -> None:
    for key in "streams", "transfers", "cuda_graph", "spin_wait":
        if getattr(timing, key) != Timing.model_fields[key].default:
            raise BadInput(f"timing.{key} would have no effect on the onnxruntime engine; remove it")
    for key, value in options.provider_options.items():
        if options.provider == CPU:
            raise BadInput(f"options.provider_options.{key} would have no effect: the CPU provider takes no options")
        if any(word in key.lower() for word in _FORBIDDEN_OPTIONS) or any(
            mark in str(value) for mark in ("/", "\\", ".so")
        ):
            raise BadInput(f"options.provider_options.{key}: a spec cannot name a path, library or address on an agent")


def _model_files(reference: str, declared: Declared, sources: Sources) -> dict[str, Blob]:
    files = {MODEL: sources.blob(sources.locate(reference))}
    for location, size in declared.weights.items():
        name = posixpath.normpath(location)
        if name.startswith("/") or name.split("/")[0] in ("..", "."):
            raise BadInput(f"{reference}: its weight file {location} is outside the model's folder, which ONNX forbids")
        try:
            path = sources.beside(reference, name)
        except BadInput as error:
            raise BadInput(f"{reference} needs the weight file {location} beside it: {error}") from None
        onnx_model.refuse_placeholder(path)
        files[f"model/{name}"] = blob = sources.blob(path)
        if blob.size < size:
            raise BadInput(
                f"the weight file {path} is truncated: it has {blob.size:,} bytes and {reference} needs {size:,}"
            )
    return files


def _identity(files: dict[str, Blob]) -> str:
    """A single file's own hash; with external weights, a hash over all the files' hashes."""
    if len(files) == 1:
        return files[MODEL].sha256
    return hashlib.sha256("".join(blob.sha256 for _, blob in sorted(files.items())).encode()).hexdigest()


def _layers(setup: Setup, declared: Declared) -> list[str]:
    chosen: set[str] = set()
    for pattern in setup.collect.layers:
        # Exporters start names with a slash, which nobody types.
        matched = [
            name for name in declared.tensors if pattern == name or fnmatchcase(name.lstrip("/"), pattern.lstrip("/"))
        ]
        if not matched and pattern != "*":
            raise BadInput(
                f"collect.layers: no tensor of {setup.model} matches {pattern}; {suggest(pattern, declared.tensors)}"
            )
        chosen.update(matched)
    chosen -= {port.name for port in declared.outputs}  # those are always kept
    return [name for name in declared.tensors if name in chosen]


def health_check(folder: Path) -> tuple[dict[str, Any], dict[str, list[float]]]:
    import numpy as np
    from onnx import TensorProto, helper, numpy_helper

    # Small whole numbers, so that the product is exact in any order of summing.
    weights = (np.arange(64 * 8).reshape(64, 8) % 7 - 3).astype(np.float32)
    x = np.arange(64, dtype=np.float32)[None]
    ports = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, size])] for name, size in (("x", 64), ("y", 8))
    ]
    node = helper.make_node("MatMul", ["x", "w"], ["y"])
    graph = helper.make_graph([node], "health", ports[0], ports[1], [numpy_helper.from_array(weights, "w")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)], ir_version=6)
    (folder / "health.onnx").write_bytes(model.SerializeToString())
    np.save(folder / "x.npy", x)
    spec = {
        "model": str(folder / "health.onnx"),
        "inputs": {"x": {"file": str(folder / "x.npy")}},
        "options": {"threads": 1},
    }
    return spec, {"y": (x @ weights).ravel().tolist()}
