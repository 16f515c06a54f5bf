"""Reads what a `torch.export` archive declares. Its graph is JSON in a zip, so that needs no torch and runs no code."""

import json
import re
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchfleet_protocol.errors import BadInput

from ..results.models import TensorSpec
from . import model_kinds
from .text import refuse_lfs_pointer

MAX_GRAPH = 1 << 30
_GRAPH = r"([^/]+/)?(models/model|serialized_exported_program)\.json"  # since torch 2.8, and before
_DTYPES = {
    **dict(enumerate(["uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"], 1)),
    **{10: "complex64", 11: "complex128", 12: "bool", 13: "bfloat16", 28: "uint16", 29: "float8_e4m3fn"},
    **{30: "float8_e5m2", 31: "float8_e4m3fnuz", 32: "float8_e5m2fnuz", 34: "uint32", 35: "uint64"},
}


@dataclass(frozen=True)
class Layer:
    output: TensorSpec
    type: str
    module: str  # its path, such as layer1.0.conv2


@dataclass(frozen=True)
class Archive:
    inputs: list[TensorSpec]
    outputs: list[TensorSpec | None]  # None for a constant
    layers: list[Layer]
    exported_by: str
    dimension_orders: dict[str, list[int]]  # of each input in memory, as [0, 2, 3, 1] for channels_last


def declare(path: Path) -> Archive:
    refuse_lfs_pointer(path)
    try:
        with zipfile.ZipFile(path) as archive:
            graphs = [member for member in archive.infolist() if re.fullmatch(_GRAPH, member.filename)]
            if not graphs:
                raise BadInput(
                    f"{path} is not a torch.export archive; write one with "
                    "torch.export.save(torch.export.export(model, example_inputs), 'model.pt2')",
                    "invalid_file",
                )
            if graphs[0].file_size > MAX_GRAPH:
                raise BadInput(f"{path}: its graph is past the limit of 1 GiB", "too_large")
            if graphs[0].compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # nor could torch read it
                raise zipfile.BadZipFile
            return _declared(json.loads(archive.read(graphs[0])), path)
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError):
        if model_kinds.detect_kind(path) != model_kinds.ZIP:
            model_kinds.refuse_others(path, model_kinds.TORCH)
        raise BadInput(
            f"{path} is truncated or is not a torch.export archive; export or copy it again", "invalid_file"
        ) from None
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        raise BadInput(
            f"{path}: its graph is damaged, or from a torch too new to read ({error!r})", "damaged"
        ) from None


def _size(size: dict[str, Any]) -> int | str | None:
    """Returns a number, a symbol, or what an input may derive from one, such as `2*s77+1`; and else None."""
    if "as_int" in size:
        return int(size["as_int"])
    text = re.sub(r"Symbol\('(\w+)'[^()]*\)|Integer\((-?\d+)\)", r"\1\2", size["as_expr"]["expr_str"])
    text = re.sub(r"Mul\((\d+), (\w+)\)", r"\1*\2", text)
    text = re.sub(r"^Add\(([\w*]+), (-?\d+)\)$", lambda match: f"{match[1]}{int(match[2]):+}", text)
    return text if re.fullmatch(r"(\d+\*)?[a-z]\w*([+-]\d+)?", text) else None


def _order(strides: list[dict[str, Any]]) -> list[int]:
    """Returns the order of the dimensions in memory, by the strides of the example that was exported."""
    steps = [(stride["as_expr"]["hint"] if "as_expr" in stride else stride)["as_int"] for stride in strides]
    return sorted(range(len(steps)), key=lambda axis: -steps[axis]) if all(steps) else list(range(len(steps)))


def _declared(program: dict[str, Any], path: Path) -> Archive:
    graph, signature = program["graph_module"]["graph"], program["graph_module"]["signature"]

    def tensor(name: str) -> TensorSpec:
        meta = graph["tensor_values"][name]
        return TensorSpec(name, _DTYPES.get(meta["dtype"], "unknown"), [_size(size) for size in meta["sizes"]])

    def argument_spec(argument: dict[str, Any]) -> TensorSpec | None:
        ((kind, value),) = argument.items()
        if kind == "as_tensor":
            return tensor(value["name"])
        number = {"as_sym_int": "int64", "as_sym_float": "float32", "as_sym_bool": "bool"}.get(kind)
        return TensorSpec(value["as_name"], number, [], "number") if number and "as_name" in value else None

    given = (argument_spec(entry["user_input"]["arg"]) for entry in signature["input_specs"] if "user_input" in entry)
    inputs = [spec for spec in given if spec]
    if numbers := [spec.name for spec in inputs if spec.container == "number"]:
        raise BadInput(
            f"{path}: its input {numbers[0]} is a dynamic number; export it as a constant or a tensor", "unsupported"
        )
    layers = []
    for node in graph["nodes"]:
        stack = node["metadata"].get("nn_module_stack", "").rpartition(";")[2].split(",")
        module = stack[1] if stack[1:] and not stack[1].startswith("_empty") else ""
        operator = node["target"].removeprefix("torch.ops.").split(".")[:2][-1]
        for output in node["outputs"]:
            results = [output["as_tensor"]] if "as_tensor" in output else output.get("as_tensors", [])
            layers += [Layer(tensor(result["name"]), operator, module) for result in results]
    outputs = [
        argument_spec(entry["user_output"]["arg"]) for entry in signature["output_specs"] if "user_output" in entry
    ]
    version = program.get("torch_version", "<=2.4")
    orders = {spec.name: _order(graph["tensor_values"][spec.name]["strides"]) for spec in inputs}
    return Archive(inputs, outputs, layers, exported_by=f"torch {version}", dimension_orders=orders)
