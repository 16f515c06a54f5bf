"""Plants a fault at a chosen node of a float, fp16 or int8 model."""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto as T
from onnx import numpy_helper
from onnx.helper import make_node

KINDS = "coarse weights", "wrong scale", "clipped range", "swapped channels", "fp16 overflow"
_WEIGHT_INPUT = {"QLinearConv": 3, "QLinearMatMul": 3, "QGemm": 3}
_SCALE_INPUT = {"QLinearConv": 4, "QLinearMatMul": 4, "QGemm": 4}


def products(path):
    """The nodes of a float model that can take a fault, by name, each with its output."""
    graph = onnx.load(path).graph
    weights = {each.name for each in graph.initializer}
    found = (each for each in graph.node if each.op_type in ("Conv", "Gemm", "MatMul") and each.input[1] in weights)
    return {each.name: each.output[0] for each in found}


def plant(source, path, kind, node, strength=1.0, feed=None):
    """Writes `source` to `path` with a fault at `node`, which is named as in the float model.

    A `strength` of 1 is a plain fault, and 0.25 a mild one. Faults of range need a `feed`, to learn the node's values.
    """
    layer = _Layer(onnx.load(source), node)
    if kind == "coarse weights":
        layer.round_weights(48 * strength)
    elif kind == "wrong scale":
        layer.scale(1 + strength)
    elif kind == "swapped channels":
        layer.swap_channels(strength / 4)
    elif kind == "clipped range":
        layer.clip(1 / (1 + 7 * strength), feed)
    else:
        assert kind == "fp16 overflow", kind
        layer.overflow(1 + strength, feed)
    onnx.save(layer.model, path)
    return str(path)


class _Layer:
    def __init__(self, model, name):
        self.model, self.graph = model, model.graph
        self.constants = {each.name: each for each in self.graph.initializer}
        nodes = {each.name: each for each in self.graph.node}
        self.node = next(nodes[each] for each in (name, f"{name}_quant", f"{name}_MatMul_quant") if each in nodes)
        self.weights = self.node.input[_WEIGHT_INPUT.get(self.node.op_type, 1)]
        self.scales, self.last = self.weights, self.node
        if self.node.op_type in _SCALE_INPUT:
            self.scales = self.node.input[_SCALE_INPUT[self.node.op_type]]
        elif self.node.op_type.endswith("Integer"):
            self.scales = nodes[f"{self.node.name}_scales_mul"].input[1]
            self.last = nodes[f"{self.node.name}_output_scale_mul"]
        elif self.weights not in self.constants:
            self.weights, self.scales = next(each for each in self.graph.node if self.weights in each.output).input[:2]

    def _change(self, name, change):
        values = numpy_helper.to_array(self.constants[name])
        self.constants[name].CopyFrom(numpy_helper.from_array(np.asarray(change(values), values.dtype), name))

    def round_weights(self, steps):
        """To so many of int8's steps."""

        def rounded(values):
            if values.dtype.kind == "f":
                step = float(np.abs(values).max()) / 127 * steps
                return np.round(values.astype(float) / step) * step
            zero, limits = np.median(values), np.iinfo(values.dtype)
            return np.clip(np.round((values - zero) / steps) * steps + zero, limits.min, limits.max)

        self._change(self.weights, rounded)

    def scale(self, factor):
        self._change(self.scales, lambda values: values * factor)

    def swap_channels(self, share):
        """Reverses the order of the first output channels."""

        def swapped(values):
            axis = -1 if "MatMul" in self.node.op_type else 0
            order = np.arange(values.shape[axis])
            count = max(round(share * len(order)), 2)
            return values.take([*order[:count][::-1], *order[count:]], axis)

        self._change(self.weights, swapped)

    def clip(self, share, feed):
        """Keeps this share of the range, as a calibration on too tame data would."""
        values = self._values(feed)
        zero = numpy_helper.to_array(self.constants[self.node.input[-1]]) if self.node.op_type == "QGemm" else 0
        if self.node.op_type.startswith("QLinear"):
            zero = numpy_helper.to_array(self.constants[self.node.input[7]])
        limits = [np.asarray(zero + share * (float(end) - zero), values.dtype) for end in (values.min(), values.max())]
        self._append([("Clip", limits, {})])

    def overflow(self, excess, feed):
        """Takes the values through fp16 at a scale at which the largest is `excess` times what it holds."""
        values = self._values(feed)
        factor = np.float32(excess * 65504 / float(np.abs(values).max()))
        wide, half = ("Cast", [], {"to": T.FLOAT}), ("Cast", [], {"to": T.FLOAT16})
        back = "Cast", [], {"to": onnx.helper.np_dtype_to_tensor_dtype(values.dtype)}
        shape = "Reshape", [np.zeros(values.ndim, np.int64)], {}  # or ONNX Runtime would cancel the two casts
        self._append([wide, ("Mul", [factor], {}), half, shape, wide, ("Div", [factor], {}), back])

    def _values(self, feed):
        self.graph.output.append(onnx.ValueInfoProto(name=self.last.output[0]))
        session = onnxruntime.InferenceSession(self.model.SerializeToString())
        self.graph.output.pop()
        halved = {port.name for port in session.get_inputs() if port.type == "tensor(float16)"}
        return session.run(None, {name: each.astype("e") if name in halved else each for name, each in feed.items()})[
            -1
        ]

    def _append(self, steps):
        """Puts nodes between the layer and its consumers. Each step is a type, constant inputs and attributes."""
        names = [f"planted{at}" for at in range(len(steps))] + [self.last.output[0]]
        place = list(self.graph.node).index(self.last) + 1
        self.last.output[0] = names[0]
        for at, (op, constants, attributes) in enumerate(steps):
            given = [numpy_helper.from_array(np.asarray(each), f"planted{at}_{n}") for n, each in enumerate(constants)]
            self.graph.initializer.extend(given)
            reads = [names[at], *(each.name for each in given)]
            self.graph.node.insert(place + at, make_node(op, reads, [names[at + 1]], f"planted_{at}", **attributes))
