"""Splits a graph into kernels automatically.

Neighbours merge, across the largest tensor first, as long as they stay a plausible kernel and gain time.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from ..results.graphs import DevicePeaks
from .cost import estimate
from .model import Graph, Part, gc_paused
from .split import ordered

MAX_OPS = 200
MAX_ROW = 1024  # a longer reduction spans compute units, and its result is whole only when the kernel ends
MAX_AROUND_TRANSPOSE = 13
MAX_SEARCH = 200  # groups looked at for a cycle. Past that the merge is given up, which keeps the whole near linear


def is_plausible(graph: Graph, part: Part) -> bool:
    """Returns whether one kernel could compute these ops, which are connected."""
    ops = [graph.ops[at] for at in part]
    anchors = [op for op in ops if op.kind in ("reduce", "opaque", "unknown")]
    transposes = sum(op.type == "Transpose" for op in ops)
    inside = {name for op in ops for name in op.outputs}
    if len(ops) > (MAX_AROUND_TRANSPOSE if transposes else MAX_OPS) or transposes > 1 or len(anchors) > 1:
        return False
    if any(op.type.startswith("Gather") and op.inputs[:1] and op.inputs[0] in inside for op in ops):
        return False  # a table is read at random, so it must be in memory
    if not anchors or len(ops) == 1:
        return True
    (anchor,) = anchors
    size = graph.values[anchor.outputs[0]].elements
    if anchor.kind != "reduce":  # a library's kernel takes only an epilogue
        simple = all(op is anchor or (op.kind in ("elementwise", "view") and op.covers <= size) for op in ops)
        return anchor.kind == "opaque" and simple and inside.isdisjoint(anchor.inputs)
    after = set(anchor.outputs)
    for op in ops:
        if not after.isdisjoint(op.inputs):
            if (anchor.row or MAX_ROW) >= MAX_ROW or op.kind not in ("elementwise", "view") or op.covers > size:
                return False  # the last is a broadcast back, as in a softmax
            after.update(op.outputs)
    return True


@dataclass(eq=False)
class _Group:
    """Ops that have been merged so far, with the groups that they read (`sources`) and that read them (`sinks`)."""

    ops: list[int]
    rank: int  # above that of every group that it reads
    time_us: float
    sources: set["_Group"] = field(default_factory=set)
    sinks: set["_Group"] = field(default_factory=set)


@gc_paused()
def split(graph: Graph, peaks: DevicePeaks) -> list[Part]:
    """Returns the graph's kernels, in an order in which they can run."""
    owner = [_Group([at], at, estimate(graph, [at], peaks).time_us) for at in graph.whole]
    links = []
    for name, writer in graph.writer.items():
        for reader in graph.readers.get(name, []):
            owner[writer].sinks.add(owner[reader])
            owner[reader].sources.add(owner[writer])
            # A tensor's only reader saves the write too.
            transfers = 2 if len(graph.readers[name]) == 1 else 1
            links.append((-graph.values[name].size * transfers, writer, reader))
    links.sort()
    refused: set[tuple[_Group, _Group]] = set()
    for _ in range(3):  # one merge can clear the way for another
        for _, writer, reader in links:
            pair = owner[writer], owner[reader]
            if pair[0] is not pair[1] and pair not in refused:
                if merged := _merge(graph, *pair, peaks):
                    for at in merged.ops:
                        owner[at] = merged
                else:
                    refused.add(pair)
    return _move_cuts(graph, ordered(graph, (group.ops for group in dict.fromkeys(owner))))


def _move_cuts(graph: Graph, parts: list[Part]) -> list[Part]:
    """Moves an op into the one part that reads it, where fewer bytes then cross between the parts.

    Merging is greedy, and may leave a boundary where it is wide.
    """
    owner = {at: number for number, part in enumerate(parts) for at in part}
    for at in reversed(graph.whole):
        readers = {owner[reader] for name in graph.ops[at].outputs for reader in graph.readers.get(name, [])}
        if len(readers) != 1 or (there := readers.pop()) == (here := owner[at]):
            continue
        left = [other for other in parts[here] if other != at]
        joined = sorted([*parts[there], at])
        narrower = graph.bytes(left) + graph.bytes(joined) < graph.bytes(parts[here]) + graph.bytes(parts[there])
        if left and narrower and is_plausible(graph, joined) and _is_connected(graph, left):
            parts[here], parts[there] = left, joined
            owner[at] = there
    return parts


def _is_connected(graph: Graph, part: Part) -> bool:
    unreached = set(part[1:])
    pending = [part[0]]
    while pending:
        op = graph.ops[pending.pop()]
        near = [graph.writer.get(name) for name in op.inputs]
        near += [reader for name in op.outputs for reader in graph.readers.get(name, [])]
        pending += (reached := unreached.intersection(near))
        unreached -= reached
    return not unreached


def _merge(graph: Graph, first: _Group, second: _Group, peaks: DevicePeaks) -> _Group | None:
    """Merges two groups. Returns None if that would be no kernel, make a cycle or lose time."""
    ops = sorted(first.ops + second.ops)
    if len(ops) > MAX_OPS or not is_plausible(graph, ops):
        return None
    later = _between(first, second, lambda group: group.sinks)
    earlier = None if later is None else _between(second, first, lambda group: group.sources)
    if later is None or earlier is None:
        return None
    time_us = estimate(graph, ops, peaks).time_us
    if time_us > (first.time_us + second.time_us) * (1 + 1e-9) and first.time_us and second.time_us:
        return None

    pair = {first, second}
    merged = _Group(ops, 0, time_us, (first.sources | second.sources) - pair, (first.sinks | second.sinks) - pair)
    for neighbours in [*(group.sinks for group in merged.sources), *(group.sources for group in merged.sinks)]:
        neighbours -= pair
        neighbours.add(merged)
    # Pearce and Kelly's reordering: only the groups between the two trade ranks.
    ranks = sorted(group.rank for group in (*earlier, *later, first, second))
    del ranks[len(earlier)]
    for group, rank in zip([*earlier, merged, *later], ranks, strict=True):
        group.rank = rank
    return merged


def _between(start: _Group, end: _Group, step: Callable[[_Group], set[_Group]]) -> list[_Group] | None:
    """Returns the groups that `start` leads to among those ranked between the two, by rank.

    Returns None if one leads on to `end`, so that merging the two would make a cycle, or if there are too many.
    """
    low, high = sorted((start.rank, end.rank))
    reached: set[_Group] = set()
    pending = [start]
    while pending:
        group = pending.pop()
        if len(reached) > MAX_SEARCH or (group is not start and end in step(group)):
            return None
        fresh = [other for other in step(group) if low < other.rank < high and other not in reached]
        reached.update(fresh)
        pending += fresh
    return sorted(reached, key=lambda group: group.rank)
