"""Reads what a LiteRT model, a `.tflite` file, declares. It needs no LiteRT, and reads no weights."""

import math
import mmap
import re
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from benchfleet_protocol.errors import BadInput

from ..results.models import LayerSpec, ModelInfo, TensorSpec
from . import model_kinds
from .flatbuffer import Damaged, File, Table
from .text import refuse_lfs_pointer
from .tflite_names import OPERATORS, TYPES

# The numbers of the fields that are read, a line for each table of the schema.
_OPERATOR_CODES, _SUBGRAPHS, _BUFFERS, _SIGNATURES = 1, 2, 4, 7
_OLD_CODE, _CUSTOM_CODE, _CODE = 0, 1, 3
_TENSORS, _INPUTS, _OUTPUTS, _OPERATORS = 0, 1, 2, 3
_SHAPE, _TYPE, _NAME, _QUANTISATION, _IS_VARIABLE, _SHAPE_SIGNATURE = 0, 1, 3, 4, 5, 7
_SCALES, _ZERO_POINTS = 2, 3
_CODE_INDEX, _READS, _WRITES = 0, 1, 2
_DATA, _OFFSET, _SIZE = 0, 1, 2
_SIGNATURE_INPUTS, _SIGNATURE_OUTPUTS, _KEY, _SUBGRAPH = 0, 1, 2, 4
_PORT_NAME, _PORT_TENSOR = 0, 1

_UNPACKERS = "DEQUANTIZE", "DENSIFY"
# The types of tensors for each precision below fp32. Those of 8 and 16-bit integers count only with a scale.
_PRECISIONS = {
    "fp16": {"float16"},
    "bf16": {"bfloat16"},
    "fp8": {"float8_e4m3fn", "float8_e5m2"},
    "int16": {"int16", "uint16"},
    "int8": {"int8", "uint8"},
    "int4": {"int4", "uint4", "int2"},
}


@dataclass(frozen=True)
class Network:
    """What an engine needs to know of a model's main graph, its first. Tensors go by their index in that."""

    model: ModelInfo
    inputs: dict[str, int]
    outputs: dict[str, int]
    tensors: dict[str, int]  # those that its layers write
    operators: list[str | None]  # each one's name, or None for one that only unpacks weights
    precisions: list[str]  # those below fp32
    has_state: bool
    signatures: list[str]
    signature: int | None  # the index of the main graph's


@dataclass(frozen=True)
class _Operator:
    type: str
    reads: list[int]
    writes: list[int]


def read(path: Path) -> Network:
    refuse_lfs_pointer(path)
    model_kinds.refuse_others(path, model_kinds.TFLITE)
    if not model_kinds.detect_kind(path):
        raise BadInput(f"{path} is not {model_kinds.TFLITE}: it lacks the mark TFL3 at its start", "invalid_file")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        try:
            return _network(File(data))
        except (Damaged, LookupError) as error:
            why = error if isinstance(error, Damaged) else "it refers to a graph, operator or tensor that it lacks"
            raise BadInput(f"{path} is cut short or damaged: {why}; copy or convert it again", "damaged") from None


def _network(file: File) -> Network:
    root = file.root()
    for buffer in root.tables(_BUFFERS):
        buffer.span(_DATA, "B")
        file.check(buffer.number(_OFFSET, "Q"), buffer.number(_SIZE, "Q"))  # a large model has its weights at the end
    graphs, signatures = root.tables(_SUBGRAPHS), root.tables(_SIGNATURES)
    types = [_operator_type(code) for code in root.tables(_OPERATOR_CODES)]
    specs = dict(enumerate(map(_tensor, graphs[0].tables(_TENSORS))))
    operators = [
        _Operator(types[table.number(_CODE_INDEX, "I")], table.numbers(_READS, "i"), table.numbers(_WRITES, "i"))
        for table in graphs[0].tables(_OPERATORS)
    ]
    main = next((at for at, signature in enumerate(signatures) if not signature.number(_SUBGRAPH, "I")), None)
    inputs, outputs = (
        _signature_names(None if main is None else signatures[main], field, graphs[0].numbers(ports, "i"))
        for field, ports in ((_SIGNATURE_INPUTS, _INPUTS), (_SIGNATURE_OUTPUTS, _OUTPUTS))
    )
    given = graphs[0].numbers(_INPUTS, "i")
    inputs = inputs or {name: index for index, name in _unique(dict.fromkeys(given, "input"), specs, {}).items()}
    unpackers = _unpackers(operators, given)
    working = [operator for at, operator in enumerate(operators) if at not in unpackers]
    writers = {index: operator.type for operator in working for index in operator.writes if index != -1}
    returned = graphs[0].numbers(_OUTPUTS, "i")
    names = _unique(writers | {index: writers.get(index, "output") for index in returned}, specs, outputs)
    outputs = outputs or {names[index]: index for index in returned}

    def name_of(at: int) -> str:
        return next((names[index] for index in operators[at].writes if index != -1), f"{operators[at].type}@{at}")

    def ports(indexes: dict[str, int]) -> list[TensorSpec]:
        return [replace(specs[index], name=name) for name, index in indexes.items()]

    layers = [
        _layer(name_of(at), operator.type, names[index], specs[index])
        for at, operator in enumerate(operators)
        for index in operator.writes
        if at not in unpackers and index != -1
    ]
    tensors = [tensor for graph in graphs for tensor in graph.tables(_TENSORS)]
    return Network(
        ModelInfo(ports(inputs), ports(outputs), layers),
        inputs,
        outputs,
        tensors={names[index]: index for index in writers},
        operators=[None if at in unpackers else name_of(at) for at in range(len(operators))],
        precisions=_precisions(tensors),
        has_state="ASSIGN_VARIABLE" in types or any(tensor.number(_IS_VARIABLE, "B") for tensor in tensors),
        signatures=[signature.text(_KEY) for signature in signatures],
        signature=main,
    )


def _operator_type(table: Table) -> str:
    code = max(table.number(_OLD_CODE, "b"), table.number(_CODE, "i"))  # the old field ends at 127
    name = OPERATORS[code] if 0 <= code < len(OPERATORS) else f"OPERATOR_{code}"
    return (name == "CUSTOM" and table.text(_CUSTOM_CODE)) or name


def _dtype(tensor: Table) -> str:
    code = tensor.number(_TYPE, "B")
    return TYPES[code] if code < len(TYPES) else "unknown"


def _tensor(table: Table) -> TensorSpec:
    """Describes a tensor. It gets a scale only if it is of integers, and one scale holds for all of them."""
    sizes = table.numbers(_SHAPE_SIGNATURE, "i") or table.numbers(_SHAPE, "i")
    tensor = TensorSpec(table.text(_NAME), _dtype(table), [None if size < 0 else size for size in sizes])
    if "int" in tensor.dtype and (quantisation := table.table(_QUANTISATION)):
        scales, zero_points = quantisation.numbers(_SCALES, "f", 2), quantisation.numbers(_ZERO_POINTS, "q", 1)
        if len(scales) == 1 and 0 < scales[0] < math.inf:
            return replace(tensor, scale=scales[0], zero_point=sum(zero_points))
    return tensor


def _layer(name: str, kind: str, output: str, tensor: TensorSpec) -> LayerSpec:
    return LayerSpec(name, kind, tensor.shape, output, tensor.dtype, scale=tensor.scale, zero_point=tensor.zero_point)


def _signature_names(signature: Table | None, field: int, indexes: list[int]) -> dict[str, int]:
    """Returns a signature's inputs or outputs, with output_2 before output_10; or nothing, unless it names them all.

    These are the names that the model's author gave. The converter makes up the tensors' own, and shuffles them.
    """
    tables = signature.tables(field) if signature else []
    ports = {table.text(_PORT_NAME): table.number(_PORT_TENSOR, "I") for table in tables}
    if "" in ports or set(ports.values()) != set(indexes):
        return {}
    return dict(sorted(ports.items(), key=lambda port: re.sub(r"\d+", lambda digits: digits[0].zfill(20), port[0])))


def _unique(fallbacks: dict[int, str], specs: dict[int, TensorSpec], outputs: dict[str, int]) -> dict[int, str]:
    """Gives each of these tensors a name of its own, unless the signature's `outputs` do.

    Those that share a name are numbered, and so are those with none, as in CONV_2D#2 for the second convolution's.
    Unlike its index, that is the same in a quantised copy of the model.
    """
    names = {index: name for name, index in reversed(outputs.items())}
    wanted = {index: specs[index].name or fallback for index, fallback in fallbacks.items() if index not in names}
    uses, numbers = Counter([*outputs, *wanted.values()]), Counter[str]()
    for index, stem in wanted.items():
        names[index] = stem
        if uses[stem] > 1 or not specs[index].name:
            while names[index] in uses:
                numbers[stem] += 1
                names[index] = f"{stem}#{numbers[stem]}"
    return names


def _unpackers(operators: list[_Operator], inputs: list[int]) -> set[int]:
    """Returns the places of the operators that only unpack weights, which LiteRT does once."""
    computed, places = set(inputs), set()
    for at, operator in enumerate(operators):
        if operator.type in _UNPACKERS and computed.isdisjoint(operator.reads):
            places.add(at)
        else:
            computed.update(operator.writes)
    return places


def _precisions(tensors: list[Table]) -> list[str]:
    types = set()
    for tensor in tensors:
        dtype, quantisation = _dtype(tensor), tensor.table(_QUANTISATION)
        if not dtype.endswith(("int8", "int16")) or (quantisation and quantisation.span(_SCALES, "f")[1]):
            types.add(dtype)
    return [name for name, among in _PRECISIONS.items() if types & among]
