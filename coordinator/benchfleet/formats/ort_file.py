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
    """Returns its ports and nodes, and its weights' types and shapes. It cannot be run."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        try:
            graph = fbs.InferenceSession.InferenceSession.GetRootAs(data, 0).Model().Graph()
            return onnx.ModelProto(graph=_graph(graph))
        except (struct.error, AttributeError, LookupError, TypeError, ValueError, RecursionError):
            raise BadInput(f"{path} is an ORT-format model that is truncated or damaged; copy it again") from None


def _each(table: Any, vector: str) -> list[Any]:
    return [getattr(table, vector)(at) for at in range(getattr(table, f"{vector}Length")())]


def _graph(graph: Any) -> Any:
    values = {
        each.Name(): onnx.ValueInfoProto(name=each.Name(), type=_type(each.Type())) for each in _each(graph, "NodeArgs")
    }
    nodes = [_node(each) for each in _each(graph, "Nodes")]
    return onnx.GraphProto(
        node=nodes,
        input=[values[name] for name in _each(graph, "Inputs")],
        output=[values[name] for name in _each(graph, "Outputs")],
        value_info=values.values(),
        initializer=[_tensor(each) for each in _each(graph, "Initializers")],
    )


def _node(node: Any) -> Any:
    made = onnx.NodeProto(
        name=node.Name(), op_type=node.OpType(), input=_each(node, "Inputs"), output=_each(node, "Outputs")
    )
    for each in _each(node, "Attributes"):
        made.attribute.add(name=each.Name(), i=each.I(), g=each.G() and _graph(each.G()))
    return made


def _tensor(tensor: Any) -> Any:
    made = onnx.TensorProto(name=tensor.Name(), data_type=tensor.DataType(), dims=_each(tensor, "Dims"))
    if size := tensor.RawDataLength():
        tensor.RawData(size - 1)  # which a file that is cut short lacks
    if 0 < size <= SMALL:
        made.raw_data = tensor.RawDataAsNumpy().tobytes()
    return made


def _type(info: Any) -> Any:
    made, kinds = onnx.TypeProto(), fbs.TypeInfoValue.TypeInfoValue
    kind = info and info.ValueType()
    if kind == kinds.sequence_type:
        made.sequence_type.elem_type.CopyFrom(_type(_value(info, fbs.SequenceType.SequenceType()).ElemType()))
    elif kind == kinds.map_type:
        made.map_type.SetInParent()
    elif kind == kinds.tensor_type:
        tensor = _value(info, fbs.TensorTypeAndShape.TensorTypeAndShape())
        shape = tensor.Shape() and [_size(each.Value()) for each in _each(tensor.Shape(), "Dim")]
        return onnx.helper.make_tensor_type_proto(tensor.ElemType(), shape)
    return made


def _value(info: Any, reader: Any) -> Any:
    reader.Init(info.Value().Bytes, info.Value().Pos)
    return reader


def _size(value: Any) -> int | str | None:
    kind, kinds = value and value.DimType(), fbs.DimensionValueType.DimensionValueType
    return value.DimValue() if kind == kinds.VALUE else value.DimParam().decode() if kind == kinds.PARAM else None
