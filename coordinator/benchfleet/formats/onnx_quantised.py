"""Finds what quantising has done to an ONNX graph's tensors."""

import contextlib
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

from ..analysis.matching import Links

# Where an integer operator has the scale of its output. The zero point is the next input.
_OUTPUT_SCALE = {
    "QuantizeLinear": 1,
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QLinearAdd", "QLinearMul"), 6),
    **dict.fromkeys(("QGemm", "QLinearWhere"), 7),
    **dict.fromkeys(
        (f"QLinear{op}" for op in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax")), 3
    ),
    "QLinearConcat": 0,
}
_INTEGER_PRODUCTS = {
    *("QLinearConv", "QLinearMatMul", "QGemm", "QAttention", "ConvInteger"),
    *("MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"),
}


def links(graph: Any) -> Links:
    """Returns the scales of the graph's quantised tensors, and which tensors stand for which."""
    readers: dict[str, list[Any]] = defaultdict(list)
    for node in graph.node:
        for name in node.input if node.op_type != "Shape" else []:
            readers[name].append(node)
    outputs = {tensor.name for tensor in graph.output}
    inner = [name for node in graph.node for name in node.output if isinstance(name, str) and name not in outputs]

    def next_of(name: str, *types: str) -> str | None:
        """Returns the output of the tensor's first reader, if all its readers are of these types."""
        only = readers[name] and all(node.op_type in types and node.input[0] == name for node in readers[name])
        output = next(iter(readers[name][0].output), None) if only else None
        return output if isinstance(output, str) else None

    quantised = {name: integers for name in inner if (integers := next_of(name, "QuantizeLinear"))}
    seen_as = {name: next_of(integers, "DequantizeLinear") or integers for name, integers in quantised.items()}
    activations = {name: output for name in inner if (output := next_of(name, "Relu", "Clip"))}
    return Links(_scales(graph), seen_as, activations)


def can_saturate(path: Path) -> bool:
    """Returns whether a product of integers has signed weights so large that two, times 255, may overflow int16."""
    import onnx

    graph = onnx.load(path, load_external_data=False).graph
    dequantised = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    factors: set[str | None] = set()
    for node in graph.node:
        if node.op_type in _INTEGER_PRODUCTS:
            factors.update(node.input)
        elif node.op_type in ("Conv", "Gemm", "MatMul") and node.input[0] in dequantised:
            factors.add(dequantised.get(node.input[1]))
    signed = (tensor for tensor in graph.initializer if tensor.name in factors and tensor.data_type == tensor.INT8)
    weights = (onnx.numpy_helper.to_array(tensor, str(path.parent)) for tensor in signed if len(tensor.dims) > 1)
    return any(((tensor < -64) | (tensor > 64)).any() for tensor in weights)


def _scales(graph: Any) -> dict[str, list[float]]:
    """Returns the scale and zero point of each quantised tensor that has just one of each."""
    import onnx

    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.output and node.attribute and node.attribute[0].name == "value":
            constants[node.output[0]] = node.attribute[0].t
    single = {
        name: tensor
        for name, tensor in constants.items()
        if math.prod(tensor.dims) == 1 and tensor.data_location != tensor.EXTERNAL
    }
    scales = {}
    for node in graph.node:
        described = []
        if (at := _OUTPUT_SCALE.get(node.op_type)) is not None:
            described.append((node.output[:1], node.input[at : at + 2]))
        if node.op_type == "DequantizeLinear" or _OUTPUT_SCALE.get(node.op_type) in (3, 6) or node.op_type == "QGemm":
            described.append((node.input[:1], node.input[1:3]))
        for names, parameters in described:
            if names and isinstance(names[0], str) and parameters and all(name in single for name in parameters):
                with contextlib.suppress(ValueError, TypeError, KeyError):  # a damaged model is the engine's to refuse
                    values = [float(onnx.numpy_helper.to_array(single[name]).item()) for name in parameters]
                    scales[names[0]] = [*values, 0.0][:2]
    return {name: values for name, values in scales.items() if all(map(math.isfinite, values))}
