"""An ONNX model as a graph, with its dimensions bound. What depends on no input's values is a weight, not an op."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any

import onnx
from onnx import helper

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.util.suggest import suggest
from benchfleet_protocol.util.units import format_shape

from ..graph import ops
from ..graph.model import Graph, Op, Part, Value, execution_order
from ..results.models import TensorSpec
from . import onnx_dependence, onnx_file, onnx_model, onnx_shapes
from .dimensions import Dimensions
from .onnx_file import Beside, Weights
from .onnx_shapes import element_type, port, run

__all__ = ["Network", "element_type", "port", "read", "run"]


@dataclass
class Network:
    model: Any
    graph: Graph
    nodes: list[Any]  # one to each op
    constants: dict[str, tuple[int, Any]]  # the node that makes each weight, after its place in the model
    initializers: dict[str, Any]
    weights: Weights
    suffix = ".onnx"

    def to_onnx(self, part: Part) -> Any:
        graph, reads = self.graph, self.graph.reads(part)
        pending, needed = [name for name in reads if name in graph.weights], dict[str, None]()
        while pending:
            if (name := pending.pop()) not in needed:
                needed[name] = None
                pending += onnx_dependence.reads(self.constants[name][1]) if name in self.constants else []
        folded = dict(self.constants[name] for name in needed if name in self.constants)
        made = helper.make_graph(
            [*(folded[at] for at in sorted(folded)), *(self.nodes[at] for at in part)],
            graph.name,
            [port(graph.values[name]) for name in reads if name not in graph.weights],
            [port(graph.values[name]) for name in graph.writes(part)],
            [self.initializers[name] for name in needed if name in self.initializers],
        )
        model = onnx_shapes.like(self.model, made)
        self.weights.fill(model)
        return model

    def write(self, part: Part, name: str) -> bytes:
        model = self.to_onnx(part)
        model.graph.name = name
        return bytes(model.SerializeToString())


def read(path: Path, dims: Mapping[str, int], shapes: Mapping[str, list[int]], beside: Beside | None = None) -> Network:
    """Reads no weights until a part is written or run, but for any that a shape is computed from."""
    model = onnx_file.outline(path)
    declared = onnx_model.declared_in(model, path)
    try:
        _bind(model, declared.inputs, _dimensions(declared.inputs, dims, shapes), shapes)
        return _network(model, path.stem, Weights(path, beside))
    except (BadInput, onnx.checker.ValidationError, ValueError) as error:
        raise BadInput(f"{path}: {error}") from None


def _dimensions(inputs: list[TensorSpec], dims: Mapping[str, int], shapes: Mapping[str, list[int]]) -> Dimensions:
    sizes = Dimensions(inputs)
    for name, size in dims.items():
        if name not in sizes.names:
            raise BadInput(f"--dim {name}: there is no such dimension; {suggest(name, sizes.names)}")
        sizes.offer(name, size, f"--dim {name}")
    for name in shapes.keys() - {each.name for each in inputs}:
        raise BadInput(f"--shape {name}: there is no such input; {suggest(name, [each.name for each in inputs])}")
    for each in (each for each in inputs if each.name in shapes):
        given = shapes[each.name]
        takes = [None] * len(given) if each.shape is None else each.shape
        if len(takes) != len(given):
            raise BadInput(f"--shape {each.name}: the model takes {format_shape(takes)}")
        for declared, size in zip(takes, given, strict=True):
            if isinstance(declared, str):
                sizes.offer(declared, size, f"--shape {each.name}")
        wanted = [
            sizes.size(a) if isinstance(a, str) else b if a is None else a for a, b in zip(takes, given, strict=True)
        ]
        if wanted != given:
            raise BadInput(f"--shape {each.name}: the model takes {format_shape(wanted)}")
    return sizes


def _bind(model: Any, inputs: list[TensorSpec], sizes: Dimensions, shapes: Mapping[str, list[int]]) -> None:
    del model.graph.input[:], model.graph.value_info[:]
    for each in inputs:
        if each.container != "tensor" or each.dtype in ("unknown", "string"):
            raise BadInput(f"the input {each.name} is no tensor of numbers")
        shape = shapes.get(each.name, each.shape)
        for size in [None] if shape is None else shape:
            unset = sizes.unset(size) if isinstance(size, str) else None
            if size is None or unset:
                remedy = f"--dim {unset}=N" if unset else f"--shape {each.name}=..."
                raise BadInput(f"the dimension {size or '?'} of the input {each.name} is unbound; pass {remedy}")
        bound = [sizes.size(size) if isinstance(size, str) else size for size in shape or []]
        model.graph.input.append(helper.make_tensor_value_info(each.name, element_type(each.dtype), bound))
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    model.ir_version = max(model.ir_version, 4)


def _network(model: Any, name: str, stored: Weights) -> Network:
    initializers = {each.name: each for each in model.graph.initializer}
    nodes = list(model.graph.node)
    steps = [(list(onnx_dependence.reads(node)), [each for each in node.output if each]) for node in nodes]
    order = execution_order(steps, {*initializers, *(each.name for each in model.graph.input)})
    if order != sorted(order):  # which ONNX demands, and its shape inference relies on
        copies = [onnx.NodeProto.FromString(nodes[at].SerializeToString()) for at in order]
        del model.graph.node[:]
        model.graph.node.extend(copies)
        return _network(model, name, stored)
    values, weights = onnx_shapes.learn(model, stored), set(initializers)
    found, computing, constants = [], [], {}
    for at, (node, (inputs, outputs)) in enumerate(zip(nodes, steps, strict=True)):
        if onnx_dependence.is_shape(node):
            node, inputs = onnx_shapes.shape_as_constant(node, values[inputs[0]]), []
        if weights.issuperset(inputs) and not node.op_type.startswith(onnx_dependence.RANDOM):
            weights.update(outputs)
            constants.update(dict.fromkeys(outputs, (at, node)))
        else:
            op = _op(node, [values[each] for each in inputs], [values[each] for each in outputs if each in values])
            found.append(replace(op, node=node.name or f"{node.op_type}_{at}"))
            computing.append(node)
    if not found:
        raise BadInput("nothing in it depends on an input")
    graph = Graph(name, found, values, [each.name for each in model.graph.output], frozenset(weights))
    return Network(model, graph, computing, constants, initializers, stored)


def _op(node: Any, inputs: list[Value], outputs: list[Value]) -> Op:
    kind = node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
    about = {each.name: each for each in node.attribute}
    depth, last_axis = None, False
    if kind in ("Conv", "ConvInteger", "QLinearConv"):
        depth = prod(inputs[3 if kind == "QLinearConv" else 1].shape[1:])
    elif kind in ("MatMul", "MatMulInteger", "QLinearMatMul", "Gemm"):
        depth = inputs[0].shape[0 if "transA" in about and about["transA"].i else -1]
    elif kind in ("MaxPool", "AveragePool"):
        depth = prod(about["kernel_shape"].ints)
    elif kind == "ConvTranspose":  # each input element meets its channel's weights
        return replace(ops.describe(kind, inputs, outputs, 0), macs=inputs[0].elements * prod(inputs[1].shape[1:]))
    elif kind in ops.REDUCTIONS:  # axes may be an input, so the shapes must tell
        before, after = ([size for size in each.shape if size != 1] for each in (inputs[0], outputs[0]))
        kept = len(outputs[0].shape) == len(inputs[0].shape)
        last_axis = (
            outputs[0].shape[-1:] in ((), (1,)) if kept else after == before[: len(after)] and before[-1:] != after[-1:]
        )
    return ops.describe(kind, inputs, outputs, depth, last_axis)
