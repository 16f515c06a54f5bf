"""Lowers a composite kernel's ops to ONNX. An op's declared shape and type count for more than its attributes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from benchfleet_protocol.errors import BadInput

from ..graph.model import Graph, Part, Value
from .composite_descriptors import Descriptor, attributes, axes, operands, tensor_value
from .onnx_shapes import element_type, value_info

OPSET = 20
IR_VERSION = 9
# The ops that are one ONNX node with the same inputs, and that node's type.
RENAMED = {
    **{
        name: name
        for name in ("Mul", "Add", "Sub", "Div", "Sqrt", "Neg", "Exp", "Log", "Tanh", "Abs", "Pow", "Erf", "Floor")
    },
    **{name: name for name in ("Reciprocal", "Greater", "Less", "Equal", "IsInf", "Sign", "Sin", "Cos")},
    **{"RealDiv": "Div", "Select": "Where", "Maximum": "Max", "Minimum": "Min", "TensorAdd": "Add", "AddN": "Sum"},
    **{"LessEqual": "LessOrEqual", "GreaterEqual": "GreaterOrEqual", "IsNan": "IsNaN"},
    **{"LogicalOr": "Or", "LogicalAnd": "And", "LogicalNot": "Not"},
}


class _Builder:
    """Collects ONNX nodes and constants. Their names start with `stem`, the output of the op that is being lowered."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.stem = ""

    def add(self, type: str, *inputs: str, **attributes: Any) -> str:
        name = f"{self.stem}/{len(self.nodes)}"
        self.nodes.append(helper.make_node(type, inputs, [name], name, **attributes))
        return name

    def constant(self, values: Any, dtype: str = "int64") -> str:
        name = f"{self.stem}/constant{len(self.constants)}"
        with np.errstate(over="ignore"):
            self.constants.append(numpy_helper.from_array(np.array(values).astype(dtype), name))
        return name

    def cast(self, name: str, dtype: str) -> str:
        return self.add("Cast", name, to=element_type(dtype))


def lower(graph: Graph, part: Part, entries: Sequence[Descriptor]) -> Any:
    """Returns the part as an ONNX model. `entries` describe its ops."""
    builder = _Builder()
    for entry in entries:
        result = tensor_value(entry["output_desc"][0])
        builder.stem = result.name
        given = operands(entry)
        try:
            if any(
                tensor["data_type"].startswith("complex") or tensor.get("format") == "FRACTAL_NZ"
                for tensor in [*given, *entry["output_desc"]]
            ):
                raise NotImplementedError("ONNX has no complex arithmetic and no FRACTAL_NZ layout")
            last = _lower(builder, entry, given, result)
            if not _has_rank(entry, given, result):
                builder.add("Reshape", last, builder.constant(result.shape), allowzero=1)
        except (NotImplementedError, LookupError, TypeError, ValueError, OverflowError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise BadInput(
                f"the {entry['name']} that writes {result.name} cannot be lowered to ONNX: {cause}", "unsupported"
            ) from None
        builder.nodes[-1].output[0] = builder.nodes[-1].name = result.name
    reads, writes = (
        [value_info(graph.values[name]) for name in names] for names in (graph.reads(part), graph.writes(part))
    )
    lowered = helper.make_graph(builder.nodes, graph.name, reads, writes, builder.constants)
    return helper.make_model(lowered, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)


def _has_rank(entry: Descriptor, given: list[Descriptor], result: Value) -> bool:
    """Returns whether the op's nodes are sure to give the declared rank, so that no Reshape need follow.

    A scalar is [1] in one place and [] in the next, and a reduction may keep its dimensions or not.
    """
    if entry["name"] in (
        "Reshape",
        "MatMul",
        "Conv2D",
        "Transpose",
        "Concat",
        "Gather",
        "OneHot",
        "PadAkg",
        "UnPadAkg",
    ):
        return True
    ranks = [len(tensor["shape"]) for tensor in given if "value" not in tensor]
    return (
        not entry["name"].startswith(("Reduce", "ElemAny"))
        and max(ranks, default=-1) == len(result.shape)
        and result.elements > 1
    )


def _lower(builder: _Builder, entry: Descriptor, given: list[Descriptor], result: Value) -> str:
    """Adds the nodes for one op, and returns the name of the last one's output."""
    name = entry["name"]
    attrs = attributes(entry)
    add, constant = builder.add, builder.constant

    def operand(at: int) -> str:
        tensor = given[at]
        if "value" not in tensor:
            return str(tensor["tensor_name"])
        values = np.array(tensor["value"])
        return constant(values.reshape(tensor["shape"]) if values.size > 1 else values.reshape(()), tensor["data_type"])

    def inputs() -> list[str]:
        return [operand(at) for at in range(len(given))]

    if name in RENAMED:
        return add(RENAMED[name], *inputs())
    match name:
        case "Cast":
            return builder.cast(operand(0), result.dtype)
        case "Rsqrt":
            return add("Reciprocal", add("Sqrt", operand(0)))
        case "NotEqual":
            return add("Not", add("Equal", *inputs()))
        case "Assign":
            return add("Identity", operand(1))
        case "Reshape":
            return add("Reshape", operand(0), constant(result.shape), allowzero=1)
        case "BroadcastTo":
            return add("Expand", operand(0), constant(result.shape))
        case "ReduceSum" | "ReduceMax" | "ReduceMin":
            return add(name, operand(0), *([constant(axes(entry))] if axes(entry) and given[0]["shape"] else []))
        case "ElemAny":
            return add("ReduceMax", builder.cast(operand(0), result.dtype))
        case "Concat":
            return add("Concat", *inputs(), axis=attrs["axis"])
        case "Transpose":
            return add("Transpose", operand(0), perm=attrs.get("perm") or given[1]["value"])
        case "Gather":
            return add("Gather", operand(0), builder.cast(operand(1), "int64"), axis=(axes(entry) or [0])[0])
        case "MatMul":
            flags = {"transA": int(bool(attrs.get("transpose_a"))), "transB": int(bool(attrs.get("transpose_b")))}
            product = builder.cast(add("Gemm", operand(0), operand(1), **flags), result.dtype)
            return add("Add", product, builder.cast(operand(2), result.dtype)) if given[2:] else product
        case "Conv2D":  # data are NHWC and weights OHWI, whatever its attribute `format` says
            top, bottom, left, right = attrs.get("pad_list") or [0] * 4
            data, weights = (add("Transpose", operand(at), perm=[0, 3, 1, 2]) for at in (0, 1))
            steps = {
                "strides": attrs["stride"][-2:],
                "dilations": attrs["dilation"][-2:],
                "pads": [top, left, bottom, right],
            }
            convolved = add("Conv", data, weights, group=attrs.get("groups", 1), **steps)
            return builder.cast(add("Transpose", convolved, perm=[0, 2, 3, 1]), result.dtype)
        case "PadAkg":
            return add(
                "Pad",
                operand(0),
                constant(attrs["head"] + attrs["tail"]),
                constant(attrs.get("pad_val", 0), result.dtype),
            )
        case "UnPadAkg":
            return add("Slice", operand(0), constant([0] * len(result.shape)), constant(result.shape))
        case "OneHot":
            axis = attrs.get("axis", -1) % len(result.shape)
            classes = np.arange(result.shape[axis]).reshape(-1, *[1] * (len(result.shape) - 1 - axis))
            is_hot = add(
                "Equal", add("Unsqueeze", operand(0), constant([axis])), constant(classes, given[0]["data_type"])
            )
            return add("Where", is_hot, operand(len(given) - 2), operand(len(given) - 1))
    raise NotImplementedError("its source text is never run" if name == "Custom" else "there is no rule for it")
