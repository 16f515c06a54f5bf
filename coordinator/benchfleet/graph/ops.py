"""What each type of op is and how much work it does. Composite kernels and ONNX share most names."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from .model import Kind, Op, Value


def _names(text: str) -> set[str]:
    return set(text.split())


# What one element of an elementwise op costs, in additions.
_WEIGHTS = {
    0: _names("BroadcastTo Expand Assign"),
    1: _names(
        "Add TensorAdd AddN Sum Sub Mul Neg Abs Max Min Maximum Minimum Mean Greater Less Equal NotEqual GreaterEqual "
        "LessEqual GreaterOrEqual LessOrEqual Select Where Cast CastLike IsInf IsNan IsNaN IsFinite And Or Xor Not "
        "LogicalAnd LogicalOr LogicalNot Relu Sign Floor Ceil Round CReal CImag Complex"
    ),
    2: _names("BatchNormalization Clip LeakyRelu PRelu HardSigmoid QuantizeLinear DequantizeLinear"),
    4: _names("Div RealDiv FloorDiv Mod FloorMod Reciprocal Sqrt Rsqrt HardSwish"),
    8: _names("Exp Expm1 Log Pow Tanh Sigmoid Erf Erfc Sin Cos Tan Asin Acos Atan Gelu Elu Selu Softplus Mish"),
}
ELEMENTWISE = {name: weight for weight, names in _WEIGHTS.items() for name in names}
VIEWS = _names("Reshape Flatten Squeeze Unsqueeze Identity Dropout")
INDEXING = _names(
    "Transpose Concat Split Slice StridedSlice Pad PadAkg UnPadAkg Gather GatherNd GatherND GatherElements OneHot Tile "
    "DepthToSpace SpaceToDepth TransData"
)
REDUCTIONS = _names(
    "ReduceSum ReduceMax ReduceMin ReduceMean ReduceProd ReduceL2 ArgMax ArgMin Argmax Argmin ElemAny "
    "GlobalAveragePool GlobalMaxPool"
)
# Operations for each element of the output, counting a function such as exp as one, and then at its weight.
_LIBRARY = {
    "Softmax": (5, 3),
    "LogSoftmax": (5, 3),
    "LayerNormalization": (7, 1),
    "InstanceNormalization": (7, 1),
    "LRN": (8, 2),
    "Resize": (8, 1),
}


def describe(
    type: str, inputs: Sequence[Value], outputs: Sequence[Value], depth: int | None = None, last_axis: bool = False
) -> Op:
    """Returns an op of this type, with its kind and its work.

    `depth` is how many elements go into each result of a product or a pool. `last_axis` says that a reduction takes in
    the last axis.
    """
    size = max(value.elements for value in outputs)

    def op(kind: Kind) -> Op:
        return Op(
            type, kind, tuple(value.name for value in inputs), tuple(value.name for value in outputs), covers=size
        )

    if type in ELEMENTWISE:
        steps = max(len(inputs) - 1, 1) if type in ("AddN", "Sum", "Mean", "Max", "Min") else 1
        work = size * steps if ELEMENTWISE[type] else 0
        return replace(op("elementwise"), work=work, weight=ELEMENTWISE[type])
    if type in VIEWS or type in INDEXING:
        return op("view" if type in VIEWS else "indexing")
    if type in REDUCTIONS:
        taken = inputs[0].elements if inputs else size
        return replace(op("reduce"), work=taken, covers=taken, row=taken // max(size, 1) if last_axis else None)
    if type in _LIBRARY:
        return replace(op("opaque"), work=size * _LIBRARY[type][0], weight=_LIBRARY[type][1])
    if depth is None:
        return op("unknown")
    return (
        replace(op("opaque"), work=size * depth) if type.endswith("Pool") else replace(op("opaque"), macs=size * depth)
    )


def reduces_last_axis(axes: Sequence[int], shape: Sequence[int]) -> bool:
    """Returns whether a reduction takes in the last axis, not counting dimensions of 1. No axes means all of them."""
    return not axes or not shape or prod(shape[max(axis % len(shape) for axis in axes) + 1 :]) == 1
