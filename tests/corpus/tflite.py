"""Converts an ONNX ResNet to a LiteRT model, and keeps its tensors' names. Inside, channels come last."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tflite_models import Graph

VALID = 1  # a kind of padding


def convert(source, path):
    model = onnx.load(source)
    (image,), (output,) = model.graph.input, model.graph.output
    weights = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
    graph, (_, channels, height, width) = Graph(), (dim.dim_value for dim in image.type.tensor_type.shape.dim)
    x = graph.input(image.name, [1, channels, height, width])
    order = graph.constant(np.array([0, 2, 3, 1], np.int32))
    tensors = {image.name: graph.add("TRANSPOSE", [x, order], "channels last", [1, height, width, channels])}
    for node in model.graph.node:
        inputs = [weights[name] if name in weights else tensors[name] for name in node.input]
        attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        tensors[node.output[0]] = _convert_node(graph, node.op_type, node.output[0], inputs, attributes)
    return graph.save(path, tensors[output.name])


def _convert_node(graph, kind, name, inputs, attributes):
    x, channels = inputs[0], graph.shapes[inputs[0]][-1]
    if kind == "Conv":
        x, sizes, fields = _window(graph, x, name, attributes)
        constants = graph.constant(inputs[1].transpose(0, 2, 3, 1)), graph.constant(inputs[2])
        return graph.add("CONV_2D", [x, *constants], name, [1, *sizes, len(inputs[2])], "Conv2DOptions", fields)
    if kind == "MaxPool":  # it follows a Relu, so it may be padded with zeros
        x, sizes, fields = _window(graph, x, name, attributes)
        fields["filterHeight"], fields["filterWidth"] = attributes["kernel_shape"]
        return graph.add("MAX_POOL_2D", [x], name, [1, *sizes, channels], "Pool2DOptions", fields)
    if kind == "GlobalAveragePool":
        axes = graph.constant(np.array([1, 2], np.int32))
        return graph.add("MEAN", [x, axes], name, [1, 1, 1, channels], "ReducerOptions", {"keepDims": True})
    if kind == "Flatten":
        return graph.add("RESHAPE", [x, graph.constant(np.array([1, channels], np.int32))], name, [1, channels])
    if kind == "Gemm":
        assert attributes["transB"]
        return graph.add("FULLY_CONNECTED", [x, *map(graph.constant, inputs[1:])], name, [1, len(inputs[2])])
    assert kind in ("Add", "Relu"), kind
    return graph.sum(*inputs, name) if kind == "Add" else graph.add("RELU", [x], name)


def _window(graph, x, name, attributes):
    """Pads the input of a square window. Returns that, the output's height and width, and the operator's options."""
    pad, stride, size = (attributes[key][0] for key in ("pads", "strides", "kernel_shape"))
    _, height, width, channels = graph.shapes[x]
    padded = [height + 2 * pad, width + 2 * pad]
    if pad:
        pads = graph.constant(np.array([[0, 0], [pad, pad], [pad, pad], [0, 0]], np.int32))
        x = graph.add("PAD", [x, pads], f"{name} padded", [1, *padded, channels])
    return x, [(side - size) // stride + 1 for side in padded], {"padding": VALID, "strideH": stride, "strideW": stride}
