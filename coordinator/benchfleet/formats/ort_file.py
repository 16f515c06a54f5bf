"""Reads a model in ONNX Runtime's own format, `.ort`, as the outline of an ONNX model."""

import importlib
import mmap
import os
import struct
from pathlib import Path
from typing import Any

import onnx

from benchfleet_protocol.errors import BadInput

from .onnx_file import SMALL

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
importlib.import_module("onnxruntime.tools.ort_format_model")  # which puts the format's readers on the path
fbs: Any = importlib.import_module("ort_flatbuffers_py.fbs")


def outline(path: Path) -> Any:
    """Returns the model's inputs, outputs and nodes, and its weights' types and shapes. It cannot be run."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        try:
            graph = fbs.InferenceSession.InferenceSession.GetRootAs(data, 0).Model().Graph()
            return onnx.ModelProto(graph=_graph(graph))
        except (struct.error, AttributeError, LookupError, TypeError, ValueError, RecursionError):
            raise BadInput(
                f"{path} is an ORT-format model that is truncated or damaged; copy it again", "damaged"
            ) from None


def _items(table: Any, vector: str) -> list[Any]:
    """Returns the items of a FlatBuffers vector."""
    return [getattr(table, vector)(at) for at in range(getattr(table, f"{vector}Length")())]


def _graph(graph: Any) -> Any:
    values = {
        arg.Name(): onnx.ValueInfoProto(name=arg.Name(), type=_type(arg.Type())) for arg in _items(graph, "NodeArgs")
    }
    nodes = [_node(node) for node in _items(graph, "Nodes")]
    return onnx.GraphProto(
        node=nodes,
        input=[values[name] for name in _items(graph, "Inputs")],
        output=[values[name] for name in _items(graph, "Outputs")],
        value_info=values.values(),
        initializer=[_tensor(tensor) for tensor in _items(graph, "Initializers")],
    )


def _node(node: Any) -> Any:
    proto = onnx.NodeProto(
        name=node.Name(), op_type=node.OpType(), input=_items(node, "Inputs"), output=_items(node, "Outputs")
    )
    for attribute in _items(node, "Attributes"):
        proto.attribute.add(name=attribute.Name(), i=attribute.I(), g=attribute.G() and _graph(attribute.G()))
    return proto


def _tensor(tensor: Any) -> Any:
    proto = onnx.TensorProto(name=tensor.Name(), data_type=tensor.DataType(), dims=_items(tensor, "Dims"))
    if size := tensor.RawDataLength():
        tensor.RawData(size - 1)  # which a file that is cut short lacks
    if 0 < size <= SMALL:
        proto.raw_data = tensor.RawDataAsNumpy().tobytes()
    return proto


def _type(info: Any) -> Any:
    proto = onnx.TypeProto()
    kinds = fbs.TypeInfoValue.TypeInfoValue
    kind = info and info.ValueType()
    if kind == kinds.sequence_type:
        proto.sequence_type.elem_type.CopyFrom(_type(_value(info, fbs.SequenceType.SequenceType()).ElemType()))
    elif kind == kinds.map_type:
        proto.map_type.SetInParent()
    elif kind == kinds.tensor_type:
        tensor = _value(info, fbs.TensorTypeAndShape.TensorTypeAndShape())
        shape = tensor.Shape() and [_size(dim.Value()) for dim in _items(tensor.Shape(), "Dim")]
        return onnx.helper.make_tensor_type_proto(tensor.ElemType(), shape)
    return proto


def _value(info: Any, reader: Any) -> Any:
    """Points `reader` at the member of a FlatBuffers union, and returns it."""
    reader.Init(info.Value().Bytes, info.Value().Pos)
    return reader


def _size(value: Any) -> int | str | None:
    kind = value and value.DimType()
    kinds = fbs.DimensionValueType.DimensionValueType
    return value.DimValue() if kind == kinds.VALUE else value.DimParam().decode() if kind == kinds.PARAM else None
