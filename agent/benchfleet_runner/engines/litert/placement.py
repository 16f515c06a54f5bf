"""Finds what runs each operator of a model's main graph: a named delegate, XNNPACK, or LiteRT's own kernels."""

from __future__ import annotations

from collections import Counter
from typing import Iterable, NamedTuple

from ...faults import Fault
from ...recorder import Recorder


class Node(NamedTuple):
    """An operator of the model, or a partition: the node that a delegate puts in place of some."""

    type: str
    inputs: list[int]
    outputs: list[int]


class Placement:
    """The operators of each partition, by their places in the model, and those that are left to LiteRT's kernels.

    An operator that only unpacks weights is in none of these. Nor is one that leads to no output, since nothing tells
    what runs it.
    """

    def __init__(
        self, operators: list[Node], named: list[Node], xnnpack: list[Node], outputs: list[int], unpackers: list[int]
    ) -> None:
        self.operators = operators
        skipped = set(unpackers)
        self.writer = {tensor: at for at, node in enumerate(operators) if at not in skipped for tensor in node.outputs}
        self.used = self.leading_to(outputs)
        self.named, self.xnnpack = self._operators_of(named), self._operators_of(xnnpack)
        delegated = {at for partition in self.named + self.xnnpack for at in partition}
        self.builtin = self.used - delegated
        # What a delegate keeps to itself is never written to LiteRT's tensor.
        self.hidden = {tensor for at in delegated for tensor in operators[at].outputs}
        self.hidden.difference_update(tensor for node in named + xnnpack for tensor in node.outputs)

    def leading_to(self, tensors: Iterable[int], start: Iterable[int] = ()) -> set[int]:
        """Returns the operators that compute these tensors from those of `start`, or else from the model's inputs."""
        found, seen, pending = set(), set(start), list(tensors)
        while pending:
            tensor = pending.pop()
            if tensor not in seen and tensor in self.writer:
                seen.add(tensor)
                found.add(self.writer[tensor])
                pending += self.operators[self.writer[tensor]].inputs
        return found

    def _operators_of(self, partitions: list[Node]) -> list[list[int]]:
        found = (sorted(self.leading_to(node.outputs, node.inputs)) for node in partitions)
        return [places for places in found if places]

    def check(self, delegate: str | None) -> None:
        """Raises if a named delegate took nothing."""
        if delegate and not self.named:
            raise Fault(
                f"the delegate {delegate} took none of the {len(self.used)} operators of the model's main graph "
                f"({self._types(self.used)}), so the figures would not be its own"
            )

    def record(self, delegate: str | None, xnnpack: bool, recorder: Recorder) -> None:
        """Records how many operators each took, and warns of those that the delegate, or else XNNPACK, left."""
        named, shared = ({at for places in side for at in places} & self.used for side in (self.named, self.xnnpack))
        counts = {"delegate": len(named), "xnnpack": len(shared), "builtin": len(self.builtin)}
        recorder.conditions(operators=counts, partitions=len(self.named) + len(self.xnnpack))
        left = self.used - named if delegate else self.builtin
        how_many = f"{len(left)} of {len(self.used)} operators"
        if left and delegate:
            message = f"The delegate {delegate} left {how_many} on the CPU ({self._types(left)})"
            recorder.warning("nodes_on_cpu", f"{message}, and XNNPACK took {len(shared)}. The figures include them.")
        elif left and xnnpack and shared:
            message = f"XNNPACK left {how_many} to LiteRT's own kernels ({self._types(left)})"
            recorder.warning("nodes_on_cpu", f"{message}. --profile shows their cost.")
        elif left and xnnpack:
            message = f"XNNPACK took no operator of the model's main graph ({self._types(left)})"
            recorder.warning("xnnpack_unused", f"{message}, so LiteRT's own kernels ran them.")

    def _types(self, places: Iterable[int]) -> str:
        counts = Counter(self.operators[at].type for at in sorted(places))
        return ", ".join(f"{count} {kind}" for kind, count in counts.most_common())
