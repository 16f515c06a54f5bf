"""Learns the shape of each tensor of an ONNX model whose inputs' shapes are bound, without its weights.

Shape inference does most of it. Where that stops, a node is inferred alone, given the values that its shapes are
computed from; and failing that it is run alone, on made-up values.
"""

import contextlib
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchfleet_protocol.errors import BadInput
from benchfleet_runner.sizes import byte_size

from ..graph.model import Value
from ..journal import tensors
from . import onnx_dependence, onnx_model
from .onnx_dependence import reads
from .onnx_file import Weights

_FEW = 64  # elements of a constant that may be a node's setting, such as scales, and not its weights


def element_type(dtype: str) -> int:
    """Returns ONNX's number for a type."""
    return int(helper.np_dtype_to_tensor_dtype(tensors.numpy_type(dtype)))


def value_info(value: Value) -> Any:
    return helper.make_tensor_value_info(value.name, element_type(value.dtype), value.shape)


def model_like(model: Any, graph: Any) -> Any:
    """Makes a model of the graph, with the opsets and functions of another."""
    version = max(model.ir_version, 4)  # before which an initialiser had to be an input too
    return helper.make_model(graph, opset_imports=model.opset_import, functions=model.functions, ir_version=version)


def run(model: Any, feed: Mapping[str, Any], what: str) -> dict[str, Any]:
    """Runs the model once, on this machine's CPU."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        results = session.run(None, {tensor.name: feed[tensor.name] for tensor in session.get_inputs()})
    except Exception as error:
        raise BadInput(f"ONNX Runtime cannot run {what}: {' '.join(str(error).split())[:400]}", "unsupported") from None
    return {tensor.name: result for tensor, result in zip(session.get_outputs(), results, strict=True)}


def shape_as_constant(node: Any, of: Value) -> Any:
    """Returns the Constant that a Shape or Size node comes to."""
    attributes = {attribute.name: attribute.i for attribute in node.attribute}
    values = of.elements if node.op_type == "Size" else of.shape[attributes.get("start") : attributes.get("end")]
    return helper.make_node("Constant", [], node.output, value=numpy_helper.from_array(np.array(values, np.int64)))


def learn(model: Any, weights: Weights) -> dict[str, Value]:
    """Returns each tensor that is used. The nodes must be in an order in which they can run."""
    graph = model.graph
    shapes = _Shapes(model, weights)
    used = {tensor.name for tensor in graph.output} | {name for node in graph.node for name in reads(node)}
    for node in graph.node:
        wanted = [name for at, name in enumerate(node.output) if name and (name in used or not at)]
        if missing := [name for name in wanted if name not in shapes.values]:
            shapes.add(node, missing)
    return shapes.values


def _value(name: str, dtype: str, shape: Iterable[int]) -> Value:
    return Value(name, dtype, tuple(shape), byte_size(dtype, [8]))


def _inferred(model: Any) -> dict[str, Value]:
    """Returns the tensors to which ONNX's shape inference gives a fixed shape."""
    graph = model.graph
    with contextlib.suppress(onnx.shape_inference.InferenceError):
        graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    specs = (onnx_model.tensor_spec(tensor) for tensor in [*graph.input, *graph.value_info, *graph.output])
    return {
        spec.name: _value(spec.name, spec.dtype, spec.shape)
        for spec in specs
        if spec.container == "tensor" and spec.shape is not None and all(isinstance(size, int) for size in spec.shape)
    }


class _Shapes:
    """The tensors whose shapes are known so far, in `values`, and the means to learn more."""

    def __init__(self, model: Any, weights: Weights) -> None:
        self._model = model
        self._weights = weights
        graph = model.graph
        self._initializers = {tensor.name: tensor for tensor in graph.initializer}
        self._writers = {name: (at, node) for at, node in enumerate(graph.node) for name in node.output}
        self._functions = {(function.domain, function.name): function for function in model.functions}
        self._varying = onnx_dependence.varying(graph.node, (tensor.name for tensor in graph.input))
        self._computed: dict[str, Any] = {}
        self.values = _inferred(model)
        for name, tensor in self._initializers.items():
            self.values[name] = _value(name, helper.tensor_dtype_to_np_dtype(tensor.data_type).name, tensor.dims)

    def add(self, node: Any, missing: list[str]) -> None:
        """Learns the shapes of a node's outputs, once those of its inputs are known."""
        if decider := onnx_dependence.deciding(node, self._varying, self._functions):
            raise _depends(missing[0], f", through the values of {decider}")
        alone = self._alone(node, missing, onnx_dependence.sizing_inputs(node))
        values = _inferred(alone)
        if not values.keys() >= set(missing):
            settings = [name for name in reads(node) if name not in self._varying and _may_size(self.values[name])]
            values = self._probed(self._alone(node, missing, [*onnx_dependence.sizing_inputs(node), *settings]))
        self.values |= {name: values[name] for name in missing}

    def _alone(self, node: Any, outputs: list[str], known: list[str]) -> Any:
        """Makes a model of the node, in which the `known` inputs are constants."""
        constants = [self._constant(name, outputs[0]) for name in dict.fromkeys(known)]
        inputs = [value_info(self.values[name]) for name in dict.fromkeys(reads(node)) if name not in known]
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        return model_like(self._model, helper.make_graph([node], "node", inputs, results, constants))

    def _probed(self, model: Any) -> dict[str, Value]:
        """Runs a model of one node on zeros and on ones, and raises if its outputs' shapes differ between the two.

        Nothing else tells which of a vendor's ops have shapes that vary.
        """
        self._weights.fill(model)  # those in its subgraphs
        inputs = [self.values[tensor.name] for tensor in model.graph.input]
        first = model.graph.output[0].name
        results, errors = [], []
        for fill in np.zeros, np.ones:
            feed = {
                tensor.name: (fill if tensor.name in self._varying else np.zeros)(
                    tensor.shape, tensors.numpy_type(tensor.dtype)
                )
                for tensor in inputs
            }
            try:
                outputs = run(model, feed, f"the model, to learn the shape of {first}")
            except BadInput as error:
                errors.append(error)
                continue
            if others := [name for name, output in outputs.items() if not isinstance(output, np.ndarray)]:
                raise BadInput(f"{others[0]} is no tensor", "unsupported")
            results.append(
                {name: _value(name, tensors.type_name(array), array.shape) for name, array in outputs.items()}
            )
        if not results:
            raise errors[0]
        if varying := [name for name in results[0] if results[0][name] != results[-1][name]]:
            raise _depends(varying[0], "")
        return results[0]

    def _constant(self, name: str, needed_by: str) -> Any:
        """Computes a tensor that depends on no input's values."""
        if name not in self._computed:
            nodes, given = {}, []
            pending, seen = [name], {name}
            while pending:
                if (tensor := pending.pop()) in self._computed or tensor in self._initializers:
                    given.append(self._computed.get(tensor) or self._initializers[tensor])
                    continue
                at, node = self._writers[tensor]
                nodes[at] = (
                    shape_as_constant(node, self.values[node.input[0]]) if onnx_dependence.is_shape(node) else node
                )
                pending += (new := set(reads(nodes[at])) - seen)
                seen |= new
            written = {output for node in nodes.values() for output in node.output}
            given = [tensor for tensor in given if tensor.name not in written]
            ordered = [nodes[at] for at in sorted(nodes)]
            output = onnx.ValueInfoProto(name=name)
            model = model_like(self._model, helper.make_graph(ordered, "constant", [], [output], given))
            self._weights.fill(model)
            if not ordered:
                self._computed[name] = model.graph.initializer[0]
            else:
                values = run(model, {}, f"the model, to learn the shape of {needed_by}")[name]
                self._computed[name] = numpy_helper.from_array(values, name)
        return self._computed[name]


def _may_size(value: Value) -> bool:
    """Returns whether a constant may be a setting that decides a shape, rather than weights."""
    return value.dtype in ("int32", "int64", "bool") or value.elements <= _FEW


def _depends(name: str, how: str) -> BadInput:
    return BadInput(f"the shape of {name} depends on the data{how}, so it has an unbound dimension", "unsupported")
