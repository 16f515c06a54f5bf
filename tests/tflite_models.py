"""Small LiteRT models, written with the schema in LiteRT's wheel. Each function saves one, and returns its path."""

import subprocess
from pathlib import Path

import flatbuffers
import numpy as np

from helpers import ROOT


def _schema():
    from ai_edge_litert import schema_py_generated

    return schema_py_generated


def _made(kind, **fields):
    table = getattr(_schema(), f"{kind}T")()
    for name, value in fields.items():
        assert hasattr(table, name), name
        setattr(table, name, value)
    return table


class Graph:
    """A graph under construction. A tensor is its index, and a size of -1 is dynamic."""

    def __init__(self):
        self.tensors, self.constants, self.operators, self.inputs, self.shapes = [], {}, [], [], []

    def tensor(self, name, shape, dtype="float32", scale=None, zero=0, **fields):
        if scale:
            fields["quantization"] = _made("QuantizationParameters", scale=[scale], zeroPoint=[zero])
        if -1 in shape:
            fields["shapeSignature"] = list(shape)
        kind = getattr(_schema().TensorType, dtype.upper())
        self.tensors.append(_made("Tensor", name=name, shape=[abs(size) for size in shape], type=kind, **fields))
        self.shapes.append(list(shape))
        return len(self.tensors) - 1

    def input(self, *arguments, **keywords):
        self.inputs.append(self.tensor(*arguments, **keywords))
        return self.inputs[-1]

    def constant(self, values, scale=None):
        index = self.tensor(f"constant{len(self.constants)}", values.shape, values.dtype.name, scale)
        self.constants[index] = values
        return index

    def add(self, kind, inputs, name, shape=None, options=None, fields=None, **tensor):
        """Adds an operator with one output, by default of its first input's shape."""
        output = self.tensor(name, self.shapes[inputs[0]] if shape is None else shape, **tensor)
        operator = _made("Operator", inputs=inputs, outputs=[output])
        if options:
            operator.builtinOptionsType = getattr(_schema().BuiltinOptions, options)
            operator.builtinOptions = _made(options, **fields or {})
        self.operators.append((kind, operator))
        return output

    def conv(self, x, name, channels, size=3):
        """Adds a convolution that keeps the image's size, with weights that follow from their shape."""
        shape = channels, size, size, self.shapes[x][-1]
        weights = np.random.default_rng(shape).normal(0, np.prod(shape[1:]) ** -0.5, shape).astype("f")
        inputs = [x, self.constant(weights), self.constant(np.zeros(channels, "f"))]
        steps = {"strideW": 1, "strideH": 1}
        return self.add("CONV_2D", inputs, name, [*self.shapes[x][:-1], channels], "Conv2DOptions", steps)

    def sum(self, x, y, name):
        return self.add("ADD", [x, y], name, options="AddOptions")

    def normalise(self, x, name):
        """Adds an operator that XNNPACK does not have."""
        fields = {"radius": 1, "bias": 1.0, "alpha": 0.1, "beta": 0.5}
        return self.add("LOCAL_RESPONSE_NORMALIZATION", [x], name, None, "LocalResponseNormalizationOptions", fields)

    def save(self, path, *outputs, signatures=(), others=()):
        """A signature is a key, a graph's number, and its inputs and outputs by name. `others` are further graphs."""
        graphs = [(self, outputs), *others]
        kinds = list(dict.fromkeys(kind for graph, _ in graphs for kind, _ in graph.operators))
        model = _made(
            "Model", version=3, buffers=[_made("Buffer")], subgraphs=[], operatorCodes=list(map(_code, kinds))
        )
        for graph, ends in graphs:
            for index, values in graph.constants.items():
                graph.tensors[index].buffer = len(model.buffers)
                model.buffers.append(_made("Buffer", data=np.frombuffer(values.tobytes(), np.uint8)))
            for kind, operator in graph.operators:
                operator.opcodeIndex = kinds.index(kind)
            parts = {"tensors": graph.tensors, "operators": [operator for _, operator in graph.operators]}
            model.subgraphs.append(_made("SubGraph", inputs=graph.inputs, outputs=list(ends), **parts))
        model.signatureDefs = [
            _made("SignatureDef", signatureKey=key, subgraphIndex=number, inputs=_ports(given), outputs=_ports(taken))
            for key, number, given, taken in signatures
        ]
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), b"TFL3")
        Path(path).write_bytes(builder.Output())
        return str(path)


def _code(kind):
    """Any name that LiteRT does not know is that of a custom operator."""
    operators = _schema().BuiltinOperator
    code = getattr(operators, kind, operators.CUSTOM)
    custom = kind if code == operators.CUSTOM else None
    return _made("OperatorCode", builtinCode=code, deprecatedBuiltinCode=min(code, 127), customCode=custom)


def _ports(tensors):
    return [_made("TensorMap", name=name, tensorIndex=index) for name, index in tensors.items()]


W1, W2 = (np.random.default_rng(0).normal(0, 0.25, shape).astype("f") for shape in [(32, 16), (10, 32)])


def dense_values(x):
    """The right value of each tensor of `dense`."""
    return {"hidden": (hidden := x @ W1.T), "relu": (relu := np.maximum(hidden, 0)), "y": relu @ W2.T}


def dense(path="dense.tflite", form="float32", batch=1, gain=1):
    """Takes x of 16 values through the layers hidden, relu and y. `gain` multiplies the first layer's weights.

    The form float16 stores its weights so. The form int8 has integers throughout, for inputs from -1 to 1.
    """
    graph = Graph()

    def typed(scale, zero):
        return {"dtype": "int8", "scale": scale, "zero": zero} if form == "int8" else {}

    def product(x, values, name, **tensor):
        if form == "int8":
            scale = float(np.abs(values).max()) / 127
            weights = graph.constant(np.rint(values / scale).astype(np.int8), scale)
        else:
            weights = graph.constant(values.astype(form))
        if form == "float16":
            weights = graph.add("DEQUANTIZE", [weights], f"{name} weights")
        return graph.add("FULLY_CONNECTED", [x, weights, -1], name, [batch, len(values)], **tensor)

    x = graph.input("x", [batch, 16], **typed(1 / 120, 5))
    hidden = product(x, gain * W1, "hidden", **typed(1 / 50, -3))
    relu = graph.add("RELU", [hidden], "relu", **typed(1 / 50, -3))
    return graph.save(path, product(relu, W2, "y", **typed(1 / 40, 20)))


def mixed(path="mixed.tflite", names=("a", "negated", "normalised", "y"), shape=(1, 4, 4, 2)):
    """A convolution, a negation, an operator that XNNPACK does not have, and another convolution."""
    graph = Graph()
    negated = graph.add("NEG", [graph.conv(graph.input("x", shape), names[0], 3)], names[1])
    return graph.save(path, graph.conv(graph.normalise(negated, names[2]), names[3], 5))


def single(kind, path="single.tflite", shape=(1, 4), dtype="float32"):
    graph = Graph()
    return graph.save(path, graph.add(kind, [graph.input("x", shape, dtype)], "y", dtype=dtype))


def delegate():
    """Builds a real delegate that takes each NEG, and returns its path."""
    path = Path("libnegate.so").absolute()
    subprocess.run(["cc", "-shared", "-fPIC", "-o", path, ROOT / "tests/tflite_delegate.c"], check=True)
    return path
