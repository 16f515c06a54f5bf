"""Finds the model's nodes that each of ONNX Runtime's kernels covers.

The optimiser keeps no record of what it fused. It does leave names: a kernel is called after one of its nodes or
tensors, and most tensors between kernels keep theirs. The graph's edges give the rest.
"""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Iterable, Sequence

from .onnx_nodes import Node, made_up_names

_DECORATION = r"^(fused |InsertedPrecisionFreeCast_)|(_(bn|mul))?_nchwc$|_token_\d+$|/\w*Fusion\w*/?$"
_QUANTISERS = ("QuantizeLinear", "DequantizeLinear")
_CONVERSIONS = ("ReorderInput", "ReorderOutput", "Transpose", "Cast", "MemcpyFromHost", "MemcpyToHost")
_SUMS = ("Add", "Sum")
_EPILOGUES = ("Relu", "LeakyRelu", "Clip", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "BatchNormalization")


def covered(model: Sequence[Node], kernels: Sequence[Node], inputs: Iterable[str]) -> list[list[str] | None]:
    """Returns the names of each kernel's nodes: none for a conversion of layout or type, and None if unknown.

    A node without a name goes by its first output's.
    """
    graph = _Graph(model, inputs)
    live = _dependent(kernels, inputs)
    named = [graph.named(kernel) for kernel in kernels]
    converts = [
        kernel.type in _QUANTISERS or (kernel.type in _CONVERSIONS and at is None) for kernel, at in zip(kernels, named)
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
    for at in sorted(owners, key=owners.__getitem__):
        graph.claim_ancestors(at, owners)

    names = defaultdict(list)
    for at, number in sorted(owners.items()):
        if model[at].type not in _QUANTISERS:
            names[number].append(model[at].name or model[at].outputs[0])
    return [[] if converts[number] else names.get(number) for number in range(len(kernels))]


def _dependent(nodes: Sequence[Node], inputs: Iterable[str]) -> set[str]:
    """Returns the tensors that depend on the inputs, and so are not constants."""
    tensors = set(inputs)
    for node in nodes:
        if tensors.intersection(node.inputs) or node.type in ("If", "Loop", "Scan"):
            tensors.update(node.outputs)
    return tensors


def _undecorated(name: str) -> Iterable[str]:
    """Yields a kernel's name, and then again each time with one of the optimiser's affixes removed."""
    while name:
        yield name
        shorter = re.sub(_DECORATION, "", name, count=1)
        name = shorter if shorter != name else ""


class _Graph:
    """The model's nodes, by their place in it. `owners` maps each to the number of its kernel."""

    def __init__(self, nodes: Sequence[Node], inputs: Iterable[str]) -> None:
        self._nodes, self._live = nodes, _dependent(nodes, inputs)
        self._by_name = {name: at for at, name in enumerate(made_up_names(list(nodes)))}
        self._writer = {name: at for at, node in enumerate(nodes) for name in node.outputs}
        self._readers = defaultdict(list)
        for at, node in enumerate(nodes):
            for name in node.inputs:
                self._readers[name].append(at)

    def named(self, kernel: Node) -> int | None:
        """Returns the node that the kernel is called after."""
        if kernel.type in _CONVERSIONS:  # an inserted one has a name such as Transpose_token_3
            at = self._by_name.get(kernel.name) if kernel.name else self._writer.get(kernel.outputs[0])
            return at if at is not None and self._nodes[at].type == kernel.type else None
        places = self._writer if "_nchwc" in kernel.name else self._by_name
        return next((places[name] for name in _undecorated(kernel.name) if name in places), None)

    def writers_of(self, tensors: list[str]) -> list[int]:
        names = (re.sub("^InsertedPrecisionFreeCast_", "", name) for name in tensors)
        return [self._writer[name] for name in names if name in self._writer]

    def claim_epilogue(self, at: int, has_sum: bool, kernel: int, owners: dict[int, int]) -> None:
        """Gives the kernel the sum and the activation that follow its node, unless they have kernels."""
        while len(self._readers[self._nodes[at].outputs[0]]) == 1:
            (at,) = self._readers[self._nodes[at].outputs[0]]
            node = self._nodes[at]
            with_constant = node.type in (*_SUMS, "Mul") and len(self._live.intersection(node.inputs)) == 1
            if at in owners or not (node.type in _EPILOGUES or with_constant or (has_sum and node.type in _SUMS)):
                return
            owners[at] = kernel

    def claim_ancestors(self, at: int, owners: dict[int, int]) -> None:
        """Gives the node's kernel all the nodes that lead to it and have no kernel."""
        pending = [at]
        while pending:
            for name in self._nodes[pending.pop()].inputs:
                if name in self._live and name in self._writer and self._writer[name] not in owners:
                    owners[self._writer[name]] = owners[at]
                    pending.append(self._writer[name])
