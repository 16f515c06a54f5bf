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
Part = Sequence[int]  # places in a graph's ops, rising


@dataclass(frozen=True)
class Value:
    name: str
    dtype: str
    shape: tuple[int, ...]
    bits: int  # of one element

    @property
    def elements(self) -> int:
        return prod(self.shape)

    @property
    def size(self) -> int:
        return (self.elements * self.bits + 7) // 8


@dataclass(frozen=True)
class Op:
    """It goes by the name of its first output."""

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
        self.readers, self._kept = defaultdict(list), set(self.outputs)
        for at, op in enumerate(self.ops):
            for name in dict.fromkeys(op.inputs):
                self.readers[name].append(at)

    @property
    def whole(self) -> range:
        return range(len(self.ops))

    def reads(self, part: Part) -> list[str]:
        """In the order of first use, weights included."""
        inside = set(part)
        return [
            name
            for name in dict.fromkeys(name for at in part for name in self.ops[at].inputs)
            if self.writer.get(name) not in inside
        ]

    def writes(self, part: Part) -> list[str]:
        """The graph's outputs, what other parts read, and what nothing reads of an op that has no other use."""
        inside = set(part)
        found: list[str] = []
        for op in (self.ops[at] for at in part):
            used = [name for name in op.outputs if name in self._kept or self.readers.get(name)]
            found += (
                [name for name in used if name in self._kept or not inside.issuperset(self.readers[name])]
                if used
                else op.outputs
            )
        return found

    def bytes(self, part: Part) -> int:
        return sum(self.values[name].size for name in self.reads(part) + self.writes(part))


@contextmanager
def building() -> Iterator[None]:
    """Holds off the collector, which would walk a large graph again and again as it grows, and find nothing."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def in_order(needs: Sequence[Collection[int]]) -> tuple[list[int], list[int]]:
    """Each place after those that it needs, and otherwise as they stand. Failing that, the second list is a cycle."""
    waiting, followers = [len(each) for each in needs], defaultdict(list)
    for at, each in enumerate(needs):
        for other in each:
            followers[other].append(at)
    ready, order = [at for at, count in enumerate(waiting) if not count], []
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
    """Of a file's steps, each with what it reads and what it writes. Refuses what is no graph."""
    if len(steps) > MAX_OPS:
        raise BadInput(f"it has {len(steps):,} ops, and the limit is {MAX_OPS:,}")
    writer: dict[str, int] = {}
    for at, (_, outputs) in enumerate(steps):
        for name in outputs:
            if name in writer or name in given:
                raise BadInput(f"the tensor {name} is defined twice")
            writer[name] = at
    order, cycle = in_order([_sources(inputs, writer, given) for inputs, _ in steps])
    if cycle:
        raise BadInput(f"it has a cycle, through {', '.join(steps[at][1][0] for at in cycle[:5])}")
    return order


def _sources(names: Iterable[str], writer: Mapping[str, int], given: Collection[str]) -> set[int]:
    found = set()
    for name in names:
        if name in writer:
            found.add(writer[name])
        elif name not in given:
            raise BadInput(f"the tensor {name} is read, but is no input and no op writes it")
    return found
