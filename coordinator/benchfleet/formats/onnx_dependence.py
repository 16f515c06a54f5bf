"""Finds what in an ONNX graph depends on its inputs' values, and whether a shape does."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

RANDOM = "Random", "Bernoulli", "Multinomial"  # how the names of such ops start

# The inputs whose values decide the shape of an op's outputs.
_SIZING = {
    **dict.fromkeys(("ConstantOfShape", "NonZero", "Unique", "ImageDecoder", "StringSplit", "StringNormalizer"), (0,)),
    **dict.fromkeys(("BlackmanWindow", "HammingWindow", "HannWindow", "If"), (0,)),
    **dict.fromkeys(("Reshape", "Expand", "Tile", "TopK", "OneHot", "Squeeze", "Unsqueeze", "Split", "Upsample"), (1,)),
    **dict.fromkeys(("Compress", "AffineGrid", "CenterCropPad", "SplitToSequence", "SequenceAt"), (1,)),
    **dict.fromkeys(("Loop", "MelWeightMatrix"), (0, 1)),
    **dict.fromkeys(("Col2Im", "DFT"), (1, 2)),
    **dict.fromkeys(("Pad", "STFT"), (1, 3)),
    "MaxUnpool": (2,),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
    "NonMaxSuppression": (0, 1, 2, 3, 4),
}

Functions = Mapping[tuple[str, str], Any]  # a model's own, by domain and name


def subgraphs(node: Any) -> list[Any]:
    return [
        graph
        for attribute in node.attribute
        for graph in ([attribute.g] if attribute.HasField("g") else attribute.graphs)
    ]


def reads(node: Any) -> Iterator[str]:
    """Yields a node's inputs, and what its subgraphs take from outside."""
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        local = {tensor.name for tensor in [*graph.input, *graph.initializer]}
        local |= {name for inner in graph.node for name in inner.output}
        yield from (name for inner in graph.node for name in reads(inner) if name not in local)


def is_shape(node: Any) -> bool:
    """Returns whether the node reads only its input's shape, and not its values."""
    return node.op_type in ("Shape", "Size") and not node.domain


def sizing_inputs(node: Any) -> list[str]:
    """Returns the inputs whose values decide the shapes of its outputs."""
    places = (1,) if node.op_type.startswith("Reduce") else _SIZING.get(node.op_type, ())
    return [node.input[at] for at in places if at < len(node.input) and node.input[at]]


def varying(nodes: Iterable[Any], inputs: Iterable[str]) -> set[str]:
    """Returns the tensors whose values depend on those of `inputs`, or on chance."""
    tensors = set(inputs)
    for node in nodes:
        if node.op_type.startswith(RANDOM) or (not is_shape(node) and not tensors.isdisjoint(reads(node))):
            tensors.update(filter(None, node.output))
    return tensors


def deciding(node: Any, unknown: Collection[str], functions: Functions) -> str | None:
    """Returns a tensor of unknown values that decides a shape in the node, or in the graphs that it runs."""
    if (function := functions.get((node.domain, node.op_type))) is not None:
        given = [inner for inner, outer in zip(function.input, node.input, strict=False) if outer in unknown]
        return _deciding_in(function.node, varying(function.node, given), functions)
    decider = next((name for name in sizing_inputs(node) if name in unknown), None)
    for graph in subgraphs(node):
        inside = _varying_in(graph, node, unknown)
        ends_early = node.op_type == "Loop" and any(node.input[1:2]) and graph.output[0].name in inside
        decider = decider or (graph.output[0].name if ends_early else _deciding_in(graph.node, inside, functions))
    return decider


def _deciding_in(nodes: Iterable[Any], unknown: Collection[str], functions: Functions) -> str | None:
    return next(filter(None, (deciding(node, unknown, functions) for node in nodes)), None)


def _varying_in(graph: Any, node: Any, unknown: Collection[str]) -> set[str]:
    """Returns the tensors of unknown values in a node's subgraph.

    A loop's body takes the node's inputs the first time round, and then its own outputs.
    """
    inputs = [tensor.name for tensor in graph.input]
    given = {name for name in reads(node) if name in unknown}
    given |= {inner for inner, outer in zip(inputs, node.input, strict=False) if outer in unknown}
    first_carried = 1 if node.op_type == "Loop" else 0  # a Loop's first input counts its rounds
    carried = list(zip(inputs[first_carried:], graph.output, strict=False))
    while True:
        inside = varying(graph.node, given)
        if not (more := {name for name, output in carried if output.name in inside} - given):
            return inside
        given |= more
