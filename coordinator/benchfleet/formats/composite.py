"""MindSpore's composite kernels: JSON that lists a fused kernel's ops. Nothing in a file is ever executed."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path, PurePath
from typing import Any

from benchfleet_protocol.errors import BadInput

from ..graph import ops
from ..graph.model import Graph, Op, Part, Value, building, execution_order
from ..journal.dtypes import byte_size
from . import text

Entry = dict[str, Any]

DTYPES = [
    *("bool", "float16", "float32", "float64", "bfloat16", "complex64", "complex128"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
]


def recognises(path: PurePath) -> bool:
    return path.suffix.lower() in (".info", ".json")


def op_of(node: str) -> str:
    """An op is lowered to a node of its own name, and to others that have a number after that."""
    return re.sub(r"/\d+$", "", node)


def operands(entry: Entry) -> list[Entry]:
    return [tensor for group in entry.get("input_desc") or [] for tensor in group]


def attributes(entry: Entry) -> dict[str, Any]:
    found = entry.get("attr") or []
    return {each["name"]: each["value"] for each in ([found] if isinstance(found, dict) else found)}


def axes(entry: Entry) -> list[int]:
    """Version 2 has them as a constant operand."""
    given = [each["value"] for each in operands(entry)[1:2] if "value" in each and 0 not in each["shape"]]
    found = attributes(entry).get("axis", given[0] if given else [])
    return [int(each) for each in (found if isinstance(found, list) else [found])]


def value(tensor: Entry) -> Value:
    name, dtype, shape = tensor["tensor_name"], tensor["data_type"], tensor["shape"]
    if not isinstance(name, str) or dtype not in DTYPES:
        raise BadInput(f"the tensor {name} has no name, or the unknown type {dtype}")
    if not all(type(size) is int and size >= 0 for size in shape) or prod(shape) >= 2**63:
        raise BadInput(f"the tensor {name} has the shape {shape}, which has an unbound or impossible dimension")
    return Value(name, dtype, tuple(shape), 8 * byte_size(dtype, [1]))


@dataclass
class Kernel:
    """InplaceAssign(a, b, c) stores b in a and stands for c. It is no op: b is an output, and its readers read c."""

    document: Entry
    graph: Graph
    entries: list[Entry]  # one to each op
    stores: dict[int, list[Entry]]  # the InplaceAssigns, by the op that each follows
    described: dict[str, Entry]  # each tensor, as the file has it
    stands_for: dict[str, str]
    suffix = ".json"

    def write(self, part: Part, name: str) -> bytes:
        graph, inside, entries, results = self.graph, set(part), [], []
        own = {output for at in part for output in graph.ops[at].outputs}
        for at in part:
            entries.append(self._resolved(self.entries[at]))
        for store in (self._resolved(each) for at in part for each in self.stores.get(at, [])):
            target, source, result = store["input_desc"]
            if result[0]["tensor_name"] not in own:
                fake = [{"name": "fake_output", "data_type": "bool", "value": True}]
                store = {
                    **store,
                    "attr": fake,
                    "input_desc": [target, source, source],
                    "output_desc": [{**source[0], "tensor_name": store["output_desc"][0]["tensor_name"]}],
                }
            entries.append(store)
            results.append(store["output_desc"][0])
        made = {entry["output_desc"][0]["tensor_name"] for entry in entries}
        reads = dict.fromkeys(
            each["tensor_name"] for entry in entries for each in operands(entry) if "value" not in each
        )
        through_stores = {each["tensor_name"] for entry in entries[len(part) :] for each in operands(entry)[1:]}
        declared = {each["tensor_name"] for each in self.document["output_desc"]}
        writes = [
            each
            for each in graph.writes(part)
            if each not in through_stores or each in declared or not inside.issuperset(graph.readers.get(each, []))
        ]
        document = {
            **{
                key: each
                for key, each in self.document.items()
                if key not in ("buffer_stitch", "parallel_fusion", "recompute_ops")
            },
            "op": name,
            "input_desc": [[_port(self.described[each])] for each in reads if each not in made],
            "op_desc": entries,
            "output_desc": [_port(each) for each in [*map(self.described.__getitem__, writes), *results]],
        }
        for key in "buffer_stitch", "parallel_fusion", "recompute_ops":  # each holds only where all its tensors are
            if key in self.document and made >= {each for each in _texts(self.document[key]) if each in self.described}:
                document[key] = self.document[key]
        return json.dumps(document, indent=1, sort_keys=True).encode() + b"\n"

    def _resolved(self, entry: Entry) -> Entry:
        def resolved(tensor: Entry) -> Entry:
            return {**tensor, "tensor_name": self.stands_for.get(tensor["tensor_name"], tensor["tensor_name"])}

        return (
            {**entry, "input_desc": [list(map(resolved, group)) for group in entry["input_desc"]]}
            if entry.get("input_desc")
            else entry
        )

    def to_onnx(self, part: Part) -> Any:
        from .composite_onnx import lower

        return lower(self.graph, part, [self._resolved(self.entries[at]) for at in part])


def _port(tensor: Entry) -> Entry:
    return {
        "format": "DefaultFormat",
        **{key: tensor[key] for key in ("data_type", "format", "shape", "tensor_name") if key in tensor},
    }


def _texts(found: Any) -> Iterator[str]:
    if isinstance(found, str):
        yield found
    for each in found.values() if isinstance(found, dict) else found if isinstance(found, list) else []:
        yield from _texts(each)


@building()
def read(path: Path) -> Kernel:
    try:
        document = json.loads(text.read(path))
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not valid JSON: {error}") from None
    if not isinstance(document, dict) or not document.get("op_desc"):
        raise BadInput(f"{path} is not a composite kernel: it has no op_desc")
    try:
        return _kernel(document, path.stem)
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        cause = f"an op or tensor has no {error}" if isinstance(error, KeyError) else error
        raise BadInput(f"{path} is a damaged composite kernel: {cause}") from None


def _kernel(document: Entry, stem: str) -> Kernel:
    def reads(entry: Entry) -> list[str]:
        return [each["tensor_name"] for each in operands(entry) if "value" not in each]

    given, listed = {each["tensor_name"]: each for each in operands(document)}, document["op_desc"]
    steps = [(reads(entry), [each["tensor_name"] for each in entry["output_desc"]]) for entry in listed]
    described = given | {each["tensor_name"]: each for entry in listed for each in entry["output_desc"]}
    values = {name: value(each) for name, each in described.items()}
    found: list[Op] = []
    entries, stores = [], []
    stands_for: dict[str, str] = {}
    for entry, (inputs, outputs) in ((listed[at], steps[at]) for at in execution_order(steps, given)):
        inputs = [stands_for.get(name, name) for name in inputs]
        if entry["name"] == "InplaceAssign":
            _, source, stands_for[outputs[0]] = inputs
            stores.append((source, entry))
        else:
            entries.append(entry)
            found.append(_op(entry, [values[name] for name in inputs], [values[name] for name in outputs]))
    declared = [each["tensor_name"] for each in document["output_desc"]]
    for name in declared:
        if name not in values:
            raise BadInput(f"the output {name} is written by no op")
    if not found:
        raise BadInput("it has no op that computes")
    outputs = list(
        dict.fromkeys([*(stands_for.get(name, name) for name in declared), *(source for source, _ in stores)])
    )
    graph = Graph(str(document.get("op") or stem), found, values, outputs)
    following: dict[int, list[Entry]] = {}
    for source, entry in stores:
        following.setdefault(graph.writer.get(source, 0), []).append(entry)
    return Kernel(document, graph, entries, following, described, stands_for)


def _op(entry: Entry, inputs: list[Value], outputs: list[Value]) -> Op:
    name, about, given = str(entry["name"]), attributes(entry), operands(entry)
    depth, last_axis = None, False
    if name in ("MatMul", "BatchMatMul"):
        shape = given[0]["shape"]
        if given[0].get("format") == "FRACTAL_NZ":  # tiles of 16 x 16, the columns' first
            shape = [shape[-3] * shape[-2], shape[-4] * shape[-1]]
        depth = int(shape[-2] if about.get("transpose_a") else shape[-1])
    elif name == "Conv2D":  # its weights are OHWI
        depth = prod(value(given[1]).shape[1:])
    elif name in ops.REDUCTIONS:
        last_axis = name != "ElemAny" and ops.reduces_last_axis(axes(entry), value(given[0]).shape)
    return replace(ops.describe(name, inputs, outputs, depth, last_axis), node=outputs[0].name)
