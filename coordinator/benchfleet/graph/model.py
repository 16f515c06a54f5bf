"""A graph of ops over tensors whose shapes are known, and what crosses the boundary of a part of it."""

import gc
import heapq
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import prod
from typing import Literal

from benchfleet_protocol.errors import BadInput

MAX_OPS = 200_000

# elementwise: broadcasts too. view: moves nothing. indexing: moves data. opaque: a kernel of its own, such as a
# convolution. unknown: an op that there is no rule for.
Kind = Literal["elementwise", "view", "indexing", "reduce", "opaque", "unknown"]
Part = Sequence[int]  # a subgraph: indices into a graph's ops, rising


@dataclass(frozen=True)
class Value:
    """A tensor's name, type and shape."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    bits: int  # of one element

    @property
    def elements(self) -> int:
        return prod(self.shape)

    @property
    def size(self) -> int:
        """Its size in bytes."""
        return (self.elements * self.bits + 7) // 8


@dataclass(frozen=True)
class Op:
    """One operation, and the work that it does. Users know it by the name of its first output."""

    type: str
    kind: Kind
    inputs: tuple[str, ...]  # without literals
    outputs: tuple[str, ...]
    macs: int = 0
    work: int = 0  # other operations, each of which costs `weight`
    weight: int = 1
    covers: int = 1  # the most elements that it works on at once
    row: int | None = None  # a reduction that takes in the last axis: how many elements go into each result
    node: str = ""  # its own name in the file, if it has one


@dataclass
class Graph:
    """Ops in an order in which they can run. `writer`, `readers` and `by_node` give their indices by name."""

    name: str
    ops: list[Op]  # each after those that it reads
    values: dict[str, Value]
    outputs: list[str]
    weights: frozenset[str] = frozenset()
    writer: dict[str, int] = field(init=False)
    by_node: dict[str, int] = field(init=False)
    readers: dict[str, list[int]] = field(init=False)

    def __post_init__(self) -> None:
        self.writer = {name: at for at, op in enumerate(self.ops) for name in op.outputs}
        self.by_node = {op.node: at for at, op in enumerate(self.ops) if op.node}
        self.readers = defaultdict(list)
        self._kept = set(self.outputs)
        for at, op in enumerate(self.ops):
            for name in dict.fromkeys(op.inputs):
                self.readers[name].append(at)

    @property
    def whole(self) -> range:
        """The part that has every op."""
        return range(len(self.ops))

    def reads(self, part: Part) -> list[str]:
        """Returns the tensors that the part reads from outside, weights included, in the order of first use."""
        inside = set(part)
        return [
            name
            for name in dict.fromkeys(name for at in part for name in self.ops[at].inputs)
            if self.writer.get(name) not in inside
        ]

    def writes(self, part: Part) -> list[str]:
        """Returns the tensors that leave the part: the graph's outputs, and those that other parts read.

        If nothing reads any output of an op, those count too.
        """
        inside = set(part)
        names: list[str] = []
        for op in (self.ops[at] for at in part):
            used = [name for name in op.outputs if name in self._kept or self.readers.get(name)]
            names += (
                [name for name in used if name in self._kept or not inside.issuperset(self.readers[name])]
                if used
                else op.outputs
            )
        return names

    def bytes(self, part: Part) -> int:
        """Returns the size of all the tensors that enter or leave the part."""
        return sum(self.values[name].size for name in self.reads(part) + self.writes(part))


@contextmanager
def gc_paused() -> Iterator[None]:
    """Pauses garbage collection, which would walk a large graph again and again as it grows, and find nothing."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def in_order(needs: Sequence[Collection[int]]) -> tuple[list[int], list[int]]:
    """Sorts indices so that each follows those that it `needs`, and otherwise keeps their order.

    Returns that order, and a cycle if one kept it from being complete.
    """
    waiting = [len(needed) for needed in needs]
    followers = defaultdict(list)
    for at, needed in enumerate(needs):
        for other in needed:
            followers[other].append(at)
    ready = [at for at, count in enumerate(waiting) if not count]
    order = []
    while ready:
        order.append(at := heapq.heappop(ready))
        for follower in followers[at]:
            waiting[follower] -= 1
            if not waiting[follower]:
                heapq.heappush(ready, follower)
    path: dict[int, None] = {}
    stuck = next((at for at, count in enumerate(waiting) if count), None)
    while stuck is not None and stuck not in path:
        path[stuck] = None
        stuck = next(other for other in needs[stuck] if waiting[other])
    return order, [] if stuck is None else list(path)[list(path).index(stuck) :]


def execution_order(steps: Sequence[tuple[Iterable[str], Sequence[str]]], given: Collection[str]) -> list[int]:
    """Returns an order in which a file's steps can run, or raises if they are no graph.

    Each step is the tensors that it reads and those that it writes. `given` are the inputs and weights.
    """
    if len(steps) > MAX_OPS:
        raise BadInput(f"it has {len(steps):,} ops, and the limit is {MAX_OPS:,}", "too_large")
    writer: dict[str, int] = {}
    for at, (_, outputs) in enumerate(steps):
        for name in outputs:
            if name in writer or name in given:
                raise BadInput(f"the tensor {name} is defined twice", "invalid_file")
            writer[name] = at
    order, cycle = in_order([_sources(inputs, writer, given) for inputs, _ in steps])
    if cycle:
        raise BadInput(f"it has a cycle, through {', '.join(steps[at][1][0] for at in cycle[:5])}", "invalid_file")
    return order


def _sources(names: Iterable[str], writer: Mapping[str, int], given: Collection[str]) -> set[int]:
    sources = set()
    for name in names:
        if name in writer:
            sources.add(writer[name])
        elif name not in given:
            raise BadInput(f"the tensor {name} is read, but is no input and no op writes it", "invalid_file")
    return sources
