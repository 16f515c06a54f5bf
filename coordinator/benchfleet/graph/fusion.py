"""The automatic split: neighbours merge, heaviest link first, while they stay a plausible kernel and gain time."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ..results.graphs import DevicePeaks
from .cost import estimate
from .model import Graph, Part, building
from .split import ordered

MAX_OPS = 200
MAX_ROW = 1024  # a longer reduction spans compute units, and its result is whole only when the kernel ends
MAX_AROUND_TRANSPOSE = 13
MAX_SEARCH = 200  # groups looked at for a cycle. Past that the merge is given up, which keeps the whole near linear


def is_plausible(graph: Graph, part: Part) -> bool:
    """Whether one kernel could compute these ops, which are connected."""
    ops = [graph.ops[at] for at in part]
    anchors = [op for op in ops if op.kind in ("reduce", "opaque", "unknown")]
    transposes, inside = sum(op.type == "Transpose" for op in ops), {name for op in ops for name in op.outputs}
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
    ops: list[int]
    rank: int  # above that of every group that it reads
    time_us: float
    sources: set["_Group"] = field(default_factory=set)
    sinks: set["_Group"] = field(default_factory=set)


@building()
def split(graph: Graph, ceilings: DevicePeaks) -> list[Part]:
    owner = [_Group([at], at, estimate(graph, [at], ceilings).time_us) for at in graph.whole]
    links = []
    for name, writer in graph.writer.items():
        for reader in graph.readers.get(name, []):
            owner[writer].sinks.add(owner[reader])
            owner[reader].sources.add(owner[writer])
            # A tensor's only reader saves the write too.
            links.append((-graph.values[name].size * (1 + (len(graph.readers[name]) == 1)), writer, reader))
    links.sort()
    refused: set[tuple[_Group, _Group]] = set()
    for _ in range(3):  # one merge can clear the way for another
        for _, writer, reader in links:
            pair = owner[writer], owner[reader]
            if pair[0] is not pair[1] and pair not in refused:
                if merged := _merge(graph, *pair, ceilings):
                    for at in merged.ops:
                        owner[at] = merged
                else:
                    refused.add(pair)
    return _move_cuts(graph, ordered(graph, (group.ops for group in dict.fromkeys(owner))))


def _move_cuts(graph: Graph, parts: list[Part]) -> list[Part]:
    """Merging is greedy, and may leave a cut where it is wide. An op then joins the one part that reads it."""
    owner = {at: number for number, part in enumerate(parts) for at in part}
    for at in reversed(graph.whole):
        readers = {owner[reader] for name in graph.ops[at].outputs for reader in graph.readers.get(name, [])}
        if len(readers) != 1 or (there := readers.pop()) == (here := owner[at]):
            continue
        left, joined = [each for each in parts[here] if each != at], sorted([*parts[there], at])
        narrower = graph.bytes(left) + graph.bytes(joined) < graph.bytes(parts[here]) + graph.bytes(parts[there])
        if left and narrower and is_plausible(graph, joined) and _is_connected(graph, left):
            parts[here], parts[there], owner[at] = left, joined, there
    return parts


def _is_connected(graph: Graph, part: Part) -> bool:
    apart, pending = set(part[1:]), [part[0]]
    while pending:
        op = graph.ops[pending.pop()]
        near = [graph.writer.get(name) for name in op.inputs]
        near += [reader for name in op.outputs for reader in graph.readers.get(name, [])]
        pending += (found := apart.intersection(near))
        apart -= found
    return not apart


def _merge(graph: Graph, first: _Group, second: _Group, ceilings: DevicePeaks) -> _Group | None:
    ops = sorted(first.ops + second.ops)
    if len(ops) > MAX_OPS or not is_plausible(graph, ops):
        return None
    later = _between(first, second, lambda group: group.sinks)
    earlier = None if later is None else _between(second, first, lambda group: group.sources)
    if later is None or earlier is None:
        return None
    time_us = estimate(graph, ops, ceilings).time_us
    if time_us > (first.time_us + second.time_us) * (1 + 1e-9) and first.time_us and second.time_us:
        return None

    pair = {first, second}
    merged = _Group(ops, 0, time_us, (first.sources | second.sources) - pair, (first.sinks | second.sinks) - pair)
    for neighbours in [*(each.sinks for each in merged.sources), *(each.sources for each in merged.sinks)]:
        neighbours -= pair
        neighbours.add(merged)
    # Pearce and Kelly's reordering: only the groups between the two trade ranks.
    ranks = sorted(group.rank for group in (*earlier, *later, first, second))
    del ranks[len(earlier)]
    for group, rank in zip([*earlier, merged, *later], ranks, strict=True):
        group.rank = rank
    return merged


def _between(start: _Group, end: _Group, step: Callable[[_Group], set[_Group]]) -> list[_Group] | None:
    """What `start` leads to among the groups ranked between the two. None if that leads on to `end`: a cycle."""
    low, high = sorted((start.rank, end.rank))
    found: set[_Group] = set()
    pending = [start]
    while pending:
        group = pending.pop()
        if len(found) > MAX_SEARCH or (group is not start and end in step(group)):
            return None
        fresh = [each for each in step(group) if low < each.rank < high and each not in found]
        found.update(fresh)
        pending += fresh
    return sorted(found, key=lambda group: group.rank)
