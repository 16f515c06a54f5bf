"""Reads and writes MindSpore's composite kernels: JSON that lists a fused kernel's ops. Nothing in it is executed."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path, PurePath
from typing import Any

from benchfleet_protocol.errors import BadInput

from ..graph import ops
from ..graph.model import Graph, Op, Part, Value, execution_order, gc_paused
from . import text
from .composite_descriptors import Descriptor, attributes, axes, operands, tensor_value

_HINTS = "buffer_stitch", "parallel_fusion", "recompute_ops"  # keys that name tensors, for MindSpore's compiler


def recognises(path: PurePath) -> bool:
    return path.suffix.lower() in (".info", ".json")


def op_of(node: str) -> str:
    """Returns the op that an ONNX node was lowered from. Its nodes have its name, most with a number after it."""
    return re.sub(r"/\d+$", "", node)


@dataclass
class Kernel:
    """A composite kernel: its graph, and what is needed to write a part of it.

    InplaceAssign(a, b, c) stores b in a and stands for c. It is no op of the graph: b is an output, and its readers
    read c. `stands_for` has that c for the result of each.
    """

    document: Descriptor
    graph: Graph
    entries: list[Descriptor]  # one for each op
    stores: dict[int, list[Descriptor]]  # the InplaceAssigns, by the op that each follows
    described: dict[str, Descriptor]  # each tensor, as the file has it
    stands_for: dict[str, str]
    suffix = ".json"

    def write(self, part: Part, name: str) -> bytes:
        """Returns the part as a composite kernel of its own."""
        graph = self.graph
        inside = set(part)
        stores = self._stores_in(part)
        entries = [*(self._resolved(self.entries[at]) for at in part), *stores]
        written = {entry["output_desc"][0]["tensor_name"] for entry in entries}
        reads = dict.fromkeys(tensor for entry in entries for tensor in _reads(entry))
        through_stores = {tensor["tensor_name"] for store in stores for tensor in operands(store)[1:]}
        declared = {tensor["tensor_name"] for tensor in self.document["output_desc"]}
        outputs = [
            self.described[tensor]
            for tensor in graph.writes(part)
            if tensor not in through_stores
            or tensor in declared
            or not inside.issuperset(graph.readers.get(tensor, []))
        ]
        outputs += [store["output_desc"][0] for store in stores]
        document = {
            **{key: value for key, value in self.document.items() if key not in _HINTS},
            "op": name,
            "input_desc": [[_signature_entry(self.described[tensor])] for tensor in reads if tensor not in written],
            "op_desc": entries,
            "output_desc": [_signature_entry(tensor) for tensor in outputs],
        }
        for key in _HINTS:  # a hint holds only where all its tensors are
            if key in self.document and written >= self.described.keys() & _strings_in(self.document[key]):
                document[key] = self.document[key]
        return json.dumps(document, indent=1, sort_keys=True).encode() + b"\n"

    def _stores_in(self, part: Part) -> list[Descriptor]:
        """Returns the part's InplaceAssigns. One that stands for a tensor of another part gets a fake output."""
        computed = {output for at in part for output in self.graph.ops[at].outputs}
        stores = []
        for store in (self._resolved(entry) for at in part for entry in self.stores.get(at, [])):
            target, source, result = store["input_desc"]
            if result[0]["tensor_name"] not in computed:
                store = {
                    **store,
                    "attr": [{"name": "fake_output", "data_type": "bool", "value": True}],
                    "input_desc": [target, source, source],
                    "output_desc": [{**source[0], "tensor_name": store["output_desc"][0]["tensor_name"]}],
                }
            stores.append(store)
        return stores

    def _resolved(self, entry: Descriptor) -> Descriptor:
        """Returns the op with each input that is the result of an InplaceAssign replaced by what that stands for."""

        def resolved(tensor: Descriptor) -> Descriptor:
            return {**tensor, "tensor_name": self.stands_for.get(tensor["tensor_name"], tensor["tensor_name"])}

        return (
            {**entry, "input_desc": [list(map(resolved, group)) for group in entry["input_desc"]]}
            if entry.get("input_desc")
            else entry
        )

    def to_onnx(self, part: Part) -> Any:
        from .composite_onnx import lower

        return lower(self.graph, part, [self._resolved(self.entries[at]) for at in part])


def _reads(entry: Descriptor) -> list[str]:
    """Returns the names of an op's operands, without its constants."""
    return [tensor["tensor_name"] for tensor in operands(entry) if "value" not in tensor]


def _signature_entry(tensor: Descriptor) -> Descriptor:
    """Returns a tensor as a kernel lists it among its inputs or outputs."""
    return {
        "format": "DefaultFormat",
        **{key: tensor[key] for key in ("data_type", "format", "shape", "tensor_name") if key in tensor},
    }


def _strings_in(data: Any) -> Iterator[str]:
    if isinstance(data, str):
        yield data
    for item in data.values() if isinstance(data, dict) else data if isinstance(data, list) else []:
        yield from _strings_in(item)


@gc_paused()
def read(path: Path) -> Kernel:
    try:
        document = json.loads(text.read(path))
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not valid JSON: {error}", "invalid_file") from None
    if not isinstance(document, dict) or not document.get("op_desc"):
        raise BadInput(f"{path} is not a composite kernel: it has no op_desc", "invalid_file")
    try:
        return _kernel(document, path.stem)
    except BadInput as error:
        raise error.within(path) from None
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        cause = f"an op or tensor has no {error}" if isinstance(error, KeyError) else error
        raise BadInput(f"{path} is a damaged composite kernel: {cause}", "damaged") from None


def _kernel(document: Descriptor, stem: str) -> Kernel:
    given = {tensor["tensor_name"]: tensor for tensor in operands(document)}
    listed = document["op_desc"]
    steps = [(_reads(entry), [tensor["tensor_name"] for tensor in entry["output_desc"]]) for entry in listed]
    described = given | {tensor["tensor_name"]: tensor for entry in listed for tensor in entry["output_desc"]}
    values = {name: tensor_value(tensor) for name, tensor in described.items()}
    graph_ops: list[Op] = []
    entries, stores = [], []
    stands_for: dict[str, str] = {}
    for entry, (inputs, outputs) in ((listed[at], steps[at]) for at in execution_order(steps, given)):
        inputs = [stands_for.get(name, name) for name in inputs]
        if entry["name"] == "InplaceAssign":
            _, source, stands_for[outputs[0]] = inputs
            stores.append((source, entry))
        else:
            entries.append(entry)
            graph_ops.append(_op(entry, [values[name] for name in inputs], [values[name] for name in outputs]))
    declared = [tensor["tensor_name"] for tensor in document["output_desc"]]
    for name in declared:
        if name not in values:
            raise BadInput(f"the output {name} is written by no op", "invalid_file")
    if not graph_ops:
        raise BadInput("it has no op that computes", "invalid_file")
    outputs = list(
        dict.fromkeys([*(stands_for.get(name, name) for name in declared), *(source for source, _ in stores)])
    )
    graph = Graph(str(document.get("op") or stem), graph_ops, values, outputs)
    following: dict[int, list[Descriptor]] = {}
    for source, entry in stores:
        following.setdefault(graph.writer.get(source, 0), []).append(entry)
    return Kernel(document, graph, entries, stores=following, described=described, stands_for=stands_for)


def _op(entry: Descriptor, inputs: list[Value], outputs: list[Value]) -> Op:
    name = str(entry["name"])
    attrs = attributes(entry)
    given = operands(entry)
    depth = None
    last_axis = False
    if name in ("MatMul", "BatchMatMul"):
        shape = given[0]["shape"]
        if given[0].get("format") == "FRACTAL_NZ":  # tiles of 16 x 16, the columns' first
            shape = [shape[-3] * shape[-2], shape[-4] * shape[-1]]
        depth = int(shape[-2] if attrs.get("transpose_a") else shape[-1])
    elif name == "Conv2D":  # its weights are OHWI
        depth = prod(tensor_value(given[1]).shape[1:])
    elif name in ops.REDUCTIONS:
        last_axis = name != "ElemAny" and ops.reduces_last_axis(axes(entry), tensor_value(given[0]).shape)
    return replace(ops.describe(name, inputs, outputs, depth, last_axis), node=outputs[0].name)
