"""Finds the model's nodes that each of ONNX Runtime's kernels covers.

The optimiser keeps no record of what it fused. It does leave names: a kernel is called after one of its nodes or
tensors, and most tensors between kernels keep theirs. The graph's edges give the rest.
"""

from __future__ import annotations

import re
from typing import Iterable, Sequence

from ...kernel_nodes import QUANTISERS, Graph, dependent
from ...onnx_nodes import Node

_DECORATION = r"^(fused |InsertedPrecisionFreeCast_)|(_(bn|mul))?_nchwc$|_token_\d+$|/\w*Fusion\w*/?$"
_CONVERSIONS = ("ReorderInput", "ReorderOutput", "Transpose", "Cast", "MemcpyFromHost", "MemcpyToHost")
_SUMS = ("Add", "Sum")
_EPILOGUES = ("Relu", "LeakyRelu", "Clip", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "BatchNormalization")


def covered(model: Sequence[Node], kernels: Sequence[Node], inputs: Iterable[str]) -> list[list[str] | None]:
    """Returns the names of each kernel's nodes: none for a conversion of layout or type, and None if unknown.

    A node without a name goes by its first output's.
    """
    graph = _Graph(model, inputs)
    live = dependent(kernels, inputs)
    named = [graph.named(kernel) for kernel in kernels]
    converts = [
        kernel.type in QUANTISERS or (kernel.type in _CONVERSIONS and at is None) for kernel, at in zip(kernels, named)
    ]
    working = [number for number in range(len(kernels)) if not converts[number]]
    owners = {at: number for number in working for at in [named[number]] if at is not None}
    ends = {number: graph.writers_of(kernels[number].outputs) for number in working}
    for number in working:
        for at in ends[number]:
            owners.setdefault(at, number)
    for number in working:
        start = named[number]
        if start is not None and not ends[number]:  # a change of layout renamed its output
            has_sum = len(live.intersection(kernels[number].inputs)) > 1
            graph.claim_epilogue(start, has_sum, number, owners)
    names = graph.node_names(owners)
    return [[] if converts[number] else names.get(number) for number in range(len(kernels))]


def _undecorated(name: str) -> Iterable[str]:
    """Yields a kernel's name, and then again each time with one of the optimiser's affixes removed."""
    while name:
        yield name
        shorter = re.sub(_DECORATION, "", name, count=1)
        name = shorter if shorter != name else ""


class _Graph(Graph):
    """The model's nodes, with the ways in which ONNX Runtime names and fuses them."""

    def named(self, kernel: Node) -> int | None:
        """Returns the node that the kernel is called after."""
        if kernel.type in _CONVERSIONS:  # an inserted one has a name such as Transpose_token_3
            at = self.by_name.get(kernel.name) if kernel.name else self.writer.get(kernel.outputs[0])
            return at if at is not None and self.nodes[at].type == kernel.type else None
        places = self.writer if "_nchwc" in kernel.name else self.by_name
        return next((places[name] for name in _undecorated(kernel.name) if name in places), None)

    def writers_of(self, tensors: list[str]) -> list[int]:
        names = (re.sub("^InsertedPrecisionFreeCast_", "", name) for name in tensors)
        return [self.writer[name] for name in names if name in self.writer]

    def claim_epilogue(self, at: int, has_sum: bool, kernel: int, owners: dict[int, int]) -> None:
        """Gives the kernel the sum and the activation that follow its node, unless they have kernels."""
        while len(self.readers[self.nodes[at].outputs[0]]) == 1:
            (at,) = self.readers[self.nodes[at].outputs[0]]
            node = self.nodes[at]
            with_constant = node.type in (*_SUMS, "Mul") and len(self.live.intersection(node.inputs)) == 1
            if at in owners or not (node.type in _EPILOGUES or with_constant or (has_sum and node.type in _SUMS)):
                return
            owners[at] = kernel
