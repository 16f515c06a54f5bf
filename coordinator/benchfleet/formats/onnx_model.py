"""Reads what an ONNX file declares. Importing `onnx` takes a second, so callers cache that by the file's hash."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchfleet_protocol.errors import BadInput
from benchfleet_runner.protobuf import sized

from ..analysis.matching import Links
from ..results.models import LayerSpec, ModelInfo, TensorSpec
from . import model_kinds, onnx_file, onnx_quantised
from .onnx_dependence import RANDOM, subgraphs

# The numbers of ONNX's element types, signed and unsigned, for each precision.
_FLOAT_TYPES = {"fp16": {10}, "bf16": {16}}
_QUANTISED_TYPES = {"fp8": {17}, "int8": {2, 3}, "int16": {4, 5}, "int4": {21, 22}, "fp4": {23}}


@dataclass(frozen=True)
class Declared:
    """What engines need to know of a model before they run it."""

    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    tensors: list[str]  # what the nodes compute, in graph order
    nodes: int
    weights: dict[str, int]  # external files, and the size that each must have at least
    random: bool
    single_row_indices: list[str]  # inputs that index a table of one row
    node_names: list[str]
    precisions: list[str]  # those below fp32 that the model itself asks for
    integer_ops: bool  # as quantising tools other than Q/DQ leave
    links: Links
    repeats_nodes: bool  # in loops or functions, so that an inference runs more than `nodes`


def _outline(path: Path) -> Any:
    if model_kinds.detect_kind(path) != model_kinds.ORT:
        return onnx_file.outline(path)
    from . import ort_file

    return ort_file.outline(path)


def tensor_spec(value: Any) -> TensorSpec:
    """Converts an ONNX ValueInfoProto into a tensor spec."""
    import onnx

    kind = value.type
    containers = []
    while (which := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        containers.append(which.removesuffix("_type"))
        kind = getattr(kind, which).elem_type
    if which != "tensor_type" or kind.tensor_type.elem_type not in onnx.helper.get_all_tensor_dtypes():
        return TensorSpec(
            value.name, "unknown", None, " ".join([*containers, (which or "tensor").removesuffix("_type")])
        )
    dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.tensor_type.elem_type).name
    shape = [_size(dim) for dim in kind.tensor_type.shape.dim] if kind.tensor_type.HasField("shape") else None
    return TensorSpec(value.name, "string" if dtype == "object" else dtype, shape, " ".join(containers) or "tensor")


def _size(dim: Any) -> int | str | None:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return int(dim.dim_value)
    return None if dim.dim_param in ("", "?", "-1", "None") else str(dim.dim_param)  # exporters' words for "unknown"


def _inputs(graph: Any) -> list[TensorSpec]:
    constant = {tensor.name for tensor in graph.initializer} | {
        sparse.values.name for sparse in graph.sparse_initializer
    }
    return [tensor_spec(value) for value in graph.input if value.name not in constant]


def _precisions(graph: Any, nodes: list[Any], parts: list[Any]) -> list[str]:
    """Returns the precisions below fp32 that the model's tensors, casts and quantisers have."""
    types = {part.data_type for part in parts if part.DESCRIPTOR.name == "TensorProto"}
    types |= {value.type.tensor_type.elem_type for value in graph.input}
    types |= {attr.i for node in nodes if node.op_type == "Cast" for attr in node.attribute if attr.name == "to"}
    floats = [name for name, numbers in _FLOAT_TYPES.items() if types & numbers]
    if not any(node.op_type in ("QuantizeLinear", "DequantizeLinear") for node in nodes):
        return floats
    # A Q/DQ pair has the type of its zero point or its `output_dtype`, and is of 8-bit integers without either.
    quantisers = [node for node in nodes if node.op_type == "QuantizeLinear"]
    types |= {attr.i for node in quantisers for attr in node.attribute if attr.name == "output_dtype"}
    return floats + ([name for name, numbers in _QUANTISED_TYPES.items() if types & numbers] or ["int8"])


def _is_random(node: Any) -> bool:
    may_train = node.op_type == "Dropout" and any(node.input[2:])  # its third input is `training_mode`
    return may_train or (isinstance(node.op_type, str) and node.op_type.startswith(RANDOM))


def declare(path: Path) -> Declared:
    """Returns what an ONNX or ORT-format file declares."""
    return declared_in(_outline(path), path)


def declared_in(model: Any, path: Path) -> Declared:
    """Checks and describes the outline of a model."""
    graph = model.graph
    parts = list(onnx_file.parts(model))
    nodes = [part for part in parts if part.DESCRIPTOR.name == "NodeProto"]
    weights: dict[str, int] = {}
    for part in parts:
        try:
            place = onnx_file.place_of(part)
        except ValueError:
            raise BadInput(f"{path}: the external data entry of {part.name} is damaged", "damaged") from None
        if place and place.location is not None:
            weights[place.location] = max(place.offset + (place.length or 0), weights.get(place.location, 0))
    single_row = {tensor.name for tensor in graph.initializer if list(tensor.dims[:1]) == [1]}
    gathers = [node for node in nodes if node.op_type == "Gather" and not any(attr.i for attr in node.attribute)]
    declared = Declared(
        inputs=_inputs(graph),
        outputs=[tensor_spec(value) for value in graph.output],
        tensors=[name for node in graph.node if node.op_type != "Constant" for name in node.output if name],
        nodes=len(nodes),
        weights=weights,
        random=any(map(_is_random, nodes)),
        single_row_indices=[node.input[-1] for node in gathers if single_row.intersection(node.input[:1])],
        node_names=[node.name for node in graph.node if isinstance(node.name, str) and node.name],
        precisions=_precisions(graph, nodes, parts),
        integer_ops=any(re.search("Integer|QLinear|DynamicQuantize|NBits|QGemm", str(node.op_type)) for node in nodes),
        links=onnx_quantised.links(graph),
        repeats_nodes=bool(model.functions) or any(node.op_type != "If" and subgraphs(node) for node in nodes),
    )
    names = [tensor.name for tensor in declared.inputs + declared.outputs] + declared.tensors + list(weights)
    if not all(isinstance(name, str) for name in names):  # protobuf gives bytes for what is not UTF-8
        raise BadInput(f"{path} is damaged: a name in it is not text", "damaged")
    return declared


def inspect(path: Path) -> ModelInfo:
    """Returns the model's inputs, outputs and layers, with the shapes that can be inferred."""
    import onnx

    model = _outline(path)
    declared_in(model, path)  # for its checks
    try:
        graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        graph = model.graph
    shapes = {value.name: tensor_spec(value).shape for value in [*graph.value_info, *graph.output]}

    def layer(node: Any) -> LayerSpec:
        first = next(iter(node.output), "")
        return LayerSpec(name=str(node.name or first), type=str(node.op_type), shape=shapes.get(first), output=first)

    return ModelInfo(
        inputs=_inputs(graph),
        outputs=[tensor_spec(value) for value in graph.output],
        layers=[layer(node) for node in graph.node if node.op_type != "Constant"],
    )


def extra_outputs(names: list[str]) -> bytes:
    """Returns bytes that make these tensors outputs when appended to a model. Protobuf merges concatenated messages."""
    graph, output, name = 7, 12, 1  # field numbers in ModelProto, GraphProto and ValueInfoProto
    return sized(graph, b"".join(sized(output, sized(name, tensor.encode())) for tensor in names))
