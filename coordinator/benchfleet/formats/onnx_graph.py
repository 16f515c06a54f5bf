"""Reads an ONNX model as a graph, with its dimensions bound.

A node that depends on no input's values counts as a weight, and not as an op.
"""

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
from .onnx_file import FindSibling, Weights
from .onnx_shapes import element_type, run, value_info

__all__ = ["Network", "element_type", "read", "run"]


@dataclass
class Network:
    """An ONNX model's graph, and what is needed to write a part of it."""

    model: Any
    graph: Graph
    nodes: list[Any]  # one for each op
    constants: dict[str, tuple[int, Any]]  # for each computed weight, its node's index in the model, and that node
    initializers: dict[str, Any]
    weights: Weights
    suffix = ".onnx"

    def to_onnx(self, part: Part) -> Any:
        """Returns the part as a model of its own, with its weights and the nodes that compute them."""
        graph = self.graph
        reads = graph.reads(part)
        pending = [name for name in reads if name in graph.weights]
        needed: dict[str, None] = {}
        while pending:
            if (name := pending.pop()) not in needed:
                needed[name] = None
                pending += onnx_dependence.reads(self.constants[name][1]) if name in self.constants else []
        folded = dict(self.constants[name] for name in needed if name in self.constants)
        subgraph = helper.make_graph(
            [*(folded[at] for at in sorted(folded)), *(self.nodes[at] for at in part)],
            graph.name,
            [value_info(graph.values[name]) for name in reads if name not in graph.weights],
            [value_info(graph.values[name]) for name in graph.writes(part)],
            [self.initializers[name] for name in needed if name in self.initializers],
        )
        model = onnx_shapes.model_like(self.model, subgraph)
        self.weights.fill(model)
        return model

    def write(self, part: Part, name: str) -> bytes:
        model = self.to_onnx(part)
        model.graph.name = name
        return bytes(model.SerializeToString())


def read(
    path: Path, dims: Mapping[str, int], shapes: Mapping[str, list[int]], find_sibling: FindSibling | None = None
) -> Network:
    """Reads a model's graph. Weights are read only when a part is written or run, or a shape is computed from them."""
    model = onnx_file.outline(path)
    declared = onnx_model.declared_in(model, path)
    try:
        _bind(model, declared.inputs, _dimensions(declared.inputs, dims, shapes), shapes)
        return _network(model, path.stem, Weights(path, find_sibling))
    except BadInput as error:
        raise error.within(path) from None
    except (onnx.checker.ValidationError, ValueError) as error:
        raise BadInput(f"{path}: {error}", "invalid_file") from None


def _dimensions(inputs: list[TensorSpec], dims: Mapping[str, int], shapes: Mapping[str, list[int]]) -> Dimensions:
    """Returns the sizes that `dims` and `shapes` give to the inputs' named dimensions."""
    sizes = Dimensions(inputs)
    for name, size in dims.items():
        if name not in sizes.names:
            raise BadInput(f"`dims.{name}`: there is no such dimension; {suggest(name, sizes.names)}", "unknown_name")
        sizes.offer(name, size, f"`dims.{name}`")
    names = [tensor.name for tensor in inputs]
    if unknown := [name for name in shapes if name not in names]:
        raise BadInput(
            f"`inputs.{unknown[0]}.shape`: there is no such input; {suggest(unknown[0], names)}", "unknown_name"
        )
    for tensor in (tensor for tensor in inputs if tensor.name in shapes):
        key = f"`inputs.{tensor.name}.shape`"
        given = shapes[tensor.name]
        takes = [None] * len(given) if tensor.shape is None else tensor.shape
        if len(takes) != len(given):
            raise BadInput(f"{key}: the model takes {format_shape(takes)}", "invalid_value")
        for declared, size in zip(takes, given, strict=True):
            if isinstance(declared, str):
                sizes.offer(declared, size, key)
        wanted = [
            sizes.size(a) if isinstance(a, str) else b if a is None else a for a, b in zip(takes, given, strict=True)
        ]
        if wanted != given:
            raise BadInput(f"{key}: the model takes {format_shape(wanted)}", "invalid_value")
    return sizes


def _bind(model: Any, inputs: list[TensorSpec], sizes: Dimensions, shapes: Mapping[str, list[int]]) -> None:
    """Gives the model's inputs fixed shapes, and clears every other shape so that it is inferred again."""
    del model.graph.input[:], model.graph.value_info[:]
    for tensor in inputs:
        if tensor.container != "tensor" or tensor.dtype in ("unknown", "string"):
            raise BadInput(f"the input {tensor.name} is no tensor of numbers", "unsupported")
        shape = shapes.get(tensor.name, tensor.shape)
        for size in [None] if shape is None else shape:
            unset = sizes.unset(size) if isinstance(size, str) else None
            if size is None or unset:
                remedy = f"`dims.{unset}=N`" if unset else f"`inputs.{tensor.name}.shape`"
                raise BadInput(
                    f"the dimension {size or '?'} of the input {tensor.name} is unbound; pass {remedy}",
                    "missing_argument",
                )
        bound = [sizes.size(size) if isinstance(size, str) else size for size in shape or []]
        model.graph.input.append(helper.make_tensor_value_info(tensor.name, element_type(tensor.dtype), bound))
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    model.ir_version = max(model.ir_version, 4)


def _network(model: Any, name: str, stored: Weights) -> Network:
    initializers = {tensor.name: tensor for tensor in model.graph.initializer}
    nodes = list(model.graph.node)
    steps = [(list(onnx_dependence.reads(node)), [tensor for tensor in node.output if tensor]) for node in nodes]
    order = execution_order(steps, {*initializers, *(tensor.name for tensor in model.graph.input)})
    if order != sorted(order):  # which ONNX demands, and its shape inference relies on
        copies = [onnx.NodeProto.FromString(nodes[at].SerializeToString()) for at in order]
        del model.graph.node[:]
        model.graph.node.extend(copies)
        return _network(model, name, stored)
    values = onnx_shapes.learn(model, stored)
    weights = set(initializers)
    graph_ops, computing, constants = [], [], {}
    for at, (node, (inputs, outputs)) in enumerate(zip(nodes, steps, strict=True)):
        if onnx_dependence.is_shape(node):
            node, inputs = onnx_shapes.shape_as_constant(node, values[inputs[0]]), []
        if weights.issuperset(inputs) and not node.op_type.startswith(onnx_dependence.RANDOM):
            weights.update(outputs)
            constants.update(dict.fromkeys(outputs, (at, node)))
        else:
            op = _op(
                node, [values[tensor] for tensor in inputs], [values[tensor] for tensor in outputs if tensor in values]
            )
            graph_ops.append(replace(op, node=node.name or f"{node.op_type}_{at}"))
            computing.append(node)
    if not graph_ops:
        raise BadInput("nothing in it depends on an input", "unsupported")
    graph = Graph(name, graph_ops, values, [tensor.name for tensor in model.graph.output], frozenset(weights))
    return Network(model, graph, computing, constants, initializers, stored)


def _op(node: Any, inputs: list[Value], outputs: list[Value]) -> Op:
    kind = node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
    attributes = {attribute.name: attribute for attribute in node.attribute}
    depth = None
    last_axis = False
    if kind in ("Conv", "ConvInteger", "QLinearConv"):
        depth = prod(inputs[3 if kind == "QLinearConv" else 1].shape[1:])
    elif kind in ("MatMul", "MatMulInteger", "QLinearMatMul", "Gemm"):
        depth = inputs[0].shape[0 if "transA" in attributes and attributes["transA"].i else -1]
    elif kind in ("MaxPool", "AveragePool"):
        depth = prod(attributes["kernel_shape"].ints)
    elif kind == "ConvTranspose":  # each input element meets its channel's weights
        return replace(ops.describe(kind, inputs, outputs, 0), macs=inputs[0].elements * prod(inputs[1].shape[1:]))
    elif kind in ops.REDUCTIONS:  # axes may be an input, so the shapes must tell
        before, after = ([size for size in tensor.shape if size != 1] for tensor in (inputs[0], outputs[0]))
        kept = len(outputs[0].shape) == len(inputs[0].shape)
        last_axis = (
            outputs[0].shape[-1:] in ((), (1,)) if kept else after == before[: len(after)] and before[-1:] != after[-1:]
        )
    return ops.describe(kind, inputs, outputs, depth, last_axis)
