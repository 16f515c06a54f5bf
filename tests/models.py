"""Small ONNX models, each written to a file whose name is returned."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto as T
from onnx import helper, numpy_helper
from onnx.helper import make_node as node


def port(name, dtype=T.FLOAT, shape=None):
    return helper.make_tensor_value_info(name, dtype, shape)


def graph(nodes, inputs, outputs, **weights):
    return helper.make_graph(
        nodes, "test", inputs, outputs, [numpy_helper.from_array(np.asarray(v), k) for k, v in weights.items()]
    )


def save(made, path="model.onnx", opset=17, **options):
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("ai.onnx.ml", 3)]
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(helper.make_model(made, opset_imports=opsets, ir_version=9 if opset < 21 else 12), path, **options)
    return str(path)


def relu(path="relu.onnx", shape=("batch", 16), name="x"):
    return save(graph([node("Relu", [name], ["y"])], [port(name, shape=shape)], [port("y", shape=shape)]), path)


def dense(path="dense.onnx", seed=0, width=8, external=False):
    """y = tanh(relu(x @ w))"""
    nodes = [
        node("MatMul", ["x", "w"], ["product"], "matmul"),
        node("Relu", ["product"], ["active"], "relu"),
        node("Tanh", ["active"], ["y"], "tanh"),
    ]
    made = graph(nodes, [port("x", shape=["batch", width])], [port("y")], w=dense_weights(seed, width))
    return save(
        made, path, **({"save_as_external_data": True, "location": "w.bin", "size_threshold": 0} if external else {})
    )


def dense_weights(seed=0, width=8):
    return np.random.RandomState(seed).randn(width, width).astype(np.float32)


def loop(path="loop.onnx", trips=2**62):
    """By default it never ends."""
    flag = [port(name, T.BOOL, []) for name in ("go", "go_on")]
    steps = [node("Identity", ["go"], ["go_on"]), node("Sin", ["v"], ["w"], "inner")]
    body = graph(steps, [port("i", T.INT64, []), flag[0], port("v", shape=[4])], [flag[1], port("w", shape=[4])])
    nodes = [node("Cos", ["x"], ["c"], "before"), node("Loop", ["trips", "yes", "c"], ["y"], "loop", body=body)]
    return save(graph(nodes, [port("x", shape=[4])], [port("y")], trips=np.int64(trips), yes=True), path)


def swelling(path="swelling.onnx", values=2**45):
    """Its layer `wide` has this many float32 values."""
    nodes = [node("Expand", ["x", "size"], ["wide"]), node("ReduceMax", ["wide"], ["y"])]
    return save(graph(nodes, [port("x", shape=[1])], [port("y")], size=np.array([values])), path)
