"""Shares a model's nodes out among an engine's kernels, given a few nodes that each kernel is known to have."""

from __future__ import annotations

from collections import defaultdict
from typing import Iterable, Sequence

from .onnx_nodes import Node, made_up_names

QUANTISERS = ("QuantizeLinear", "DequantizeLinear")


def dependent(nodes: Sequence[Node], inputs: Iterable[str]) -> set[str]:
    """Returns the tensors that depend on the inputs, and so are not constants."""
    tensors = set(inputs)
    for node in nodes:
        if tensors.intersection(node.inputs) or node.type in ("If", "Loop", "Scan"):
            tensors.update(node.outputs)
    return tensors


class Graph:
    """The model's nodes, by their place in it. `owners` maps each to the number of its kernel."""

    def __init__(self, nodes: Sequence[Node], inputs: Iterable[str]) -> None:
        self.nodes, self.live = nodes, dependent(nodes, inputs)
        self.by_name = {name: at for at, name in enumerate(made_up_names(list(nodes)))}
        self.writer = {name: at for at, node in enumerate(nodes) for name in node.outputs}
        self.readers = defaultdict(list)
        for at, node in enumerate(nodes):
            for name in node.inputs:
                self.readers[name].append(at)

    def node_names(self, owners: dict[int, int]) -> dict[int, list[str]]:
        """Returns the names of each kernel's nodes, with the unowned ones that lead to them, and less the quantisers.

        A node without a name goes by its first output's.
        """
        for at in sorted(owners, key=owners.__getitem__):
            self._claim_ancestors(at, owners)
        names: dict[int, list[str]] = {}
        for at, number in sorted(owners.items()):
            if self.nodes[at].type not in QUANTISERS:
                names.setdefault(number, []).append(self.nodes[at].name or self.nodes[at].outputs[0])
        return names

    def _claim_ancestors(self, at: int, owners: dict[int, int]) -> None:
        """Gives the node's kernel all the nodes that lead to it and have no kernel."""
        pending = [at]
        while pending:
            for name in self.nodes[pending.pop()].inputs:
                if name in self.live and name in self.writer and self.writer[name] not in owners:
                    owners[self.writer[name]] = owners[at]
                    pending.append(self.writer[name])
