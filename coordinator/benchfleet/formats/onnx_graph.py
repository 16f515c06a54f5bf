"""An ONNX model as a graph, with its dimensions bound. What depends on no input's values is a weight, not an op."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.words import suggest

from ..graph import ops
from ..graph.model import Graph, Op, Part, Value, execution_order
from ..units import format_shape
from . import onnx_model, tensors
from .dtypes import byte_size
from .onnx_model import Port


def element_type(dtype: str) -> int:
    return int(helper.np_dtype_to_tensor_dtype(tensors.numpy_type(dtype)))


def port(value: Value) -> Any:
    return helper.make_tensor_value_info(value.name, element_type(value.dtype), value.shape)


def run(model: Any, feed: Mapping[str, Any], what: str) -> dict[str, Any]:
    """Once, on this machine's CPU."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        results = session.run(None, {each.name: feed[each.name] for each in session.get_inputs()})
    except Exception as error:
        raise BadInput(f"ONNX Runtime cannot run {what}: {' '.join(str(error).split())[:400]}") from None
    return {each.name: result for each, result in zip(session.get_outputs(), results, strict=True)}


@dataclass
class Network:
    model: Any
    graph: Graph
    nodes: list[Any]  # one to each op
    constants: dict[str, tuple[int, Any]]  # the node that makes each weight, after its place in the model
    initializers: dict[str, Any]
    suffix = ".onnx"

    def to_onnx(self, part: Part) -> Any:
        graph, reads = self.graph, self.graph.reads(part)
        pending, needed = [name for name in reads if name in graph.weights], dict[str, None]()
        while pending:
            if (name := pending.pop()) not in needed:
                needed[name] = None
                pending += _reads(self.constants[name][1]) if name in self.constants else []
        folded = dict(self.constants[name] for name in needed if name in self.constants)
        made = helper.make_graph(
            [*(folded[at] for at in sorted(folded)), *(self.nodes[at] for at in part)],
            graph.name,
            [port(graph.values[name]) for name in reads if name not in graph.weights],
            [port(graph.values[name]) for name in graph.writes(part)],
            [self.initializers[name] for name in needed if name in self.initializers],
        )
        # Before IR 4, an initialiser had to be an input too.
        about = {
            "opset_imports": self.model.opset_import,
            "functions": self.model.functions,
            "ir_version": max(self.model.ir_version, 4),
        }
        return helper.make_model(made, **about)

    def write(self, part: Part, name: str) -> bytes:
        model = self.to_onnx(part)
        model.graph.name = name
        return bytes(model.SerializeToString())


def _reads(node: Any) -> Iterator[str]:
    """With what its subgraphs take from outside."""
    yield from filter(None, node.input)
    for graph in (
        each
        for attribute in node.attribute
        for each in ([attribute.g] if attribute.HasField("g") else attribute.graphs)
    ):
        own = {each.name for each in [*graph.input, *graph.initializer]} | {
            name for inner in graph.node for name in inner.output
        }
        yield from (name for inner in graph.node for name in _reads(inner) if name not in own)


def read(path: Path, dims: Mapping[str, int], shapes: Mapping[str, list[int]]) -> Network:
    declared = onnx_model.declare(path)
    try:
        if path.stat().st_size + sum(declared.weights.values()) >= 2**31:
            raise BadInput("with its weights it is past the limit of 2 GiB for a graph")
        model = onnx.load(path)
        _bind(model, declared.inputs, dims, shapes)
        return _network(model, path.stem)
    except (BadInput, onnx.checker.ValidationError, ValueError) as error:
        raise BadInput(f"{path}: {error}") from None


def _bind(model: Any, inputs: list[Port], dims: Mapping[str, int], shapes: Mapping[str, list[int]]) -> None:
    symbols = [size for each in inputs for size in each.shape or [] if isinstance(size, str)]
    for name in dims.keys() - set(symbols):
        raise BadInput(f"--dim {name}: there is no such dimension; {suggest(name, dict.fromkeys(symbols))}")
    for name in shapes.keys() - {each.name for each in inputs}:
        raise BadInput(f"--shape {name}: there is no such input; {suggest(name, [each.name for each in inputs])}")
    sizes = dict(dims)
    for each in (each for each in inputs if each.name in shapes):
        given = shapes[each.name]
        takes = [None] * len(given) if each.shape is None else each.shape
        wanted = [
            sizes.setdefault(a, b) if isinstance(a, str) else b if a is None else a
            for a, b in zip(takes, given, strict=False)
        ]
        if wanted != given or len(takes) != len(given):
            raise BadInput(
                f"--shape {each.name}: the model takes {format_shape(wanted if len(takes) == len(given) else takes)}"
            )
    del model.graph.input[:], model.graph.value_info[:]
    for each in inputs:
        if each.container != "tensor" or each.dtype in ("unknown", "string"):
            raise BadInput(f"the input {each.name} is no tensor of numbers")
        shape = shapes.get(each.name, each.shape)
        for size in [None] if shape is None else shape:
            if size is None or (isinstance(size, str) and size not in sizes):
                remedy = f"--shape {each.name}=..." if size is None else f"--dim {size}=N"
                raise BadInput(f"the dimension {size or '?'} of the input {each.name} is unbound; pass {remedy}")
        bound = [sizes[size] if isinstance(size, str) else size for size in shape or []]
        model.graph.input.append(helper.make_tensor_value_info(each.name, element_type(each.dtype), bound))
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    model.ir_version = max(model.ir_version, 4)


def _value(name: str, dtype: str, shape: Any) -> Value:
    return Value(name, dtype, tuple(shape), byte_size(dtype, [8]))


def _values(model: Any) -> dict[str, Value]:
    """By shape inference; and where that does not reach, as when shapes are computed, by running the model."""
    try:
        graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    except onnx.shape_inference.InferenceError:
        graph = model.graph
    ports = (onnx_model.port_of(each) for each in [*graph.input, *graph.value_info, *graph.output])
    found = {
        each.name: _value(each.name, each.dtype, each.shape)
        for each in ports
        if each.container == "tensor" and each.shape is not None and all(isinstance(size, int) for size in each.shape)
    }
    for each in graph.initializer:
        found[each.name] = _value(each.name, helper.tensor_dtype_to_np_dtype(each.data_type).name, each.dims)
    used = {each.name for each in graph.output} | {name for node in graph.node for name in _reads(node)}
    missing = [
        name
        for node in graph.node
        for at, name in enumerate(node.output)
        if name and name not in found and (name in used or not at)
    ]
    if missing:
        exposed = onnx.ModelProto.FromString(model.SerializeToString())
        del exposed.graph.output[:]
        exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in missing)
        feed = {
            each.name: np.zeros(found[each.name].shape, tensors.numpy_type(found[each.name].dtype))
            for each in graph.input
        }
        for name, result in run(exposed, feed, f"the model, to learn the shape of {missing[0]}").items():
            if not isinstance(result, np.ndarray):
                raise BadInput(f"{name} is no tensor")
            found[name] = _value(name, tensors.type_name(result), result.shape)
    return found


def _network(model: Any, name: str) -> Network:
    initializers = {each.name: each for each in model.graph.initializer}
    nodes = list(model.graph.node)
    steps = [(list(_reads(node)), [each for each in node.output if each]) for node in nodes]
    order = execution_order(steps, {*initializers, *(each.name for each in model.graph.input)})
    if order != sorted(order):  # which ONNX demands, and its shape inference relies on
        copies = [onnx.NodeProto.FromString(nodes[at].SerializeToString()) for at in order]
        del model.graph.node[:]
        model.graph.node.extend(copies)
        return _network(model, name)
    for node in nodes:
        if node.op_type in ("NonZero", "Unique", "Compress", "NonMaxSuppression"):
            raise BadInput(f"the shape of {node.output[0]} depends on the data, so it has an unbound dimension")
    values, weights = _values(model), set(initializers)
    found, computing, constants = [], [], {}
    for at, (node, (inputs, outputs)) in enumerate(zip(nodes, steps, strict=True)):
        if node.op_type in ("Shape", "Size") and not node.domain:
            node, inputs = _shape_as_constant(node, values[inputs[0]]), []
        if weights.issuperset(inputs) and not node.op_type.startswith(("Random", "Bernoulli", "Multinomial")):
            weights.update(outputs)
            constants.update(dict.fromkeys(outputs, (at, node)))
        else:
            op = _op(node, [values[each] for each in inputs], [values[each] for each in outputs if each in values])
            found.append(replace(op, node=node.name or f"{node.op_type}_{at}"))
            computing.append(node)
    if not found:
        raise BadInput("nothing in it depends on an input")
    graph = Graph(name, found, values, [each.name for each in model.graph.output], frozenset(weights))
    return Network(model, graph, computing, constants, initializers)


def _shape_as_constant(node: Any, of: Value) -> Any:
    about = {each.name: each.i for each in node.attribute}
    values = of.elements if node.op_type == "Size" else of.shape[about.get("start") : about.get("end")]
    return helper.make_node("Constant", [], node.output, value=numpy_helper.from_array(np.array(values, np.int64)))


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
