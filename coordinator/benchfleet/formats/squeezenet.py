"""Builds SqueezeNet 1.1 with seeded weights, as ONNX: a real architecture that needs no download."""

from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

# The squeeze width of each fire module; a pool comes before those marked.
FIRES = [(16, True), (16, False), (32, True), (32, False), (48, True), (48, False), (64, False), (64, False)]


def build(seed: int = 0) -> bytes:
    random = np.random.RandomState(seed)
    nodes, weights = [], []

    def node(op: str, name: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(op, inputs, [name], name=name, **attributes))
        return name

    def conv(name: str, x: str, channels_in: int, channels: int, size: int, stride: int = 1) -> str:
        scale = np.sqrt(2 / (channels_in * size * size))  # keeps activations near one through ReLUs
        for part, shape, spread in ("weight", (channels, channels_in, size, size), scale), ("bias", (channels,), 0.01):
            weights.append(
                numpy_helper.from_array(random.normal(0, spread, shape).astype(np.float32), f"{name}.{part}")
            )
        pads = [size // 2 if stride == 1 else 0] * 4
        y = node("Conv", f"{name}/conv", x, f"{name}.weight", f"{name}.bias", strides=[stride] * 2, pads=pads)
        return node("Relu", name, y)

    x, channels = conv("stem", "images", 3, 64, 3, stride=2), 64
    for number, (width, pooled) in enumerate(FIRES, 2):
        fire = f"fire{number}"
        if pooled:
            x = node("MaxPool", f"{fire}/pool", x, kernel_shape=[3, 3], strides=[2, 2])
        x = conv(f"{fire}/squeeze", x, channels, width, 1)
        expanded = [conv(f"{fire}/expand{size}x{size}", x, width, 4 * width, size) for size in (1, 3)]
        x, channels = node("Concat", f"{fire}/concat", *expanded, axis=1), 8 * width
    x = node("GlobalAveragePool", "pool", conv("classifier", x, channels, 1000, 1))
    node("Softmax", "probabilities", node("Flatten", "logits", x), axis=1)

    images = helper.make_tensor_value_info("images", TensorProto.FLOAT, ["batch", 3, 224, 224])
    probabilities = helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, ["batch", 1000])
    graph = helper.make_graph(nodes, "squeezenet1.1", [images], [probabilities], weights)
    return bytes(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7).SerializeToString()
    )
