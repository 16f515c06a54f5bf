"""Splits a graph by the names of tensors. Parts always come in an order in which they can run."""

import re
from collections.abc import Collection, Iterable

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.util.suggest import suggest
from benchfleet_protocol.util.units import QUOTED, unquoted

from .model import Graph, Part, in_order


def by_names(graph: Graph, config: str) -> list[Part]:
    """Returns the parts that `config` describes.

    `a,b|c` makes a part of the ops that write a and b, one of the op that writes c, and one of the rest.
    """
    parts: list[list[int]] = []
    taken: set[int] = set()
    for group in _groups(config, graph.writer):
        parts.append([])
        for name in group:
            if name not in graph.writer:
                why = "it is an input or a constant" if name in graph.values else suggest(name, graph.writer)
                raise BadInput(f"no op writes {name}; {why}", "unknown_name")
            if graph.writer[name] in taken:
                raise BadInput(f"the op that writes {name} is named twice", "conflict")
            taken.add(graph.writer[name])
            parts[-1].append(graph.writer[name])
    if not taken:
        raise BadInput("expected output tensors, as in 'a,b|c', or auto", "invalid_value")
    return ordered(graph, filter(None, [*parts, [at for at in graph.whole if at not in taken]]))


def _groups(config: str, tensors: Collection[str]) -> list[list[str]]:
    """Splits the text at each `,` and `|` that is neither in quotes nor within one of the graph's `tensors`."""
    whole = [name for name in tensors if name in config and any(word not in tensors for word in re.split("[,|]", name))]
    forms = "|".join([*map(re.escape, sorted(whole, key=len, reverse=True)), QUOTED, "[^,|]*"])
    groups: list[list[str]] = [[]]
    for text, separator in re.findall(rf"\s*({forms})\s*([,|]|\Z)", config):
        if name := text if text in tensors else unquoted(text.strip()):
            groups[-1].append(name)
        if separator == "|":
            groups.append([])
    return groups


def ordered(graph: Graph, groups: Iterable[Iterable[int]]) -> list[Part]:
    """Returns the groups of ops as parts, in an order in which they can run. Raises if there is no such order."""
    parts = [sorted(group) for group in groups]
    owner = {at: number for number, part in enumerate(parts) for at in part}
    needs = [{owner[graph.writer[name]]: name for name in graph.reads(part) if name in graph.writer} for part in parts]
    order, cycle = in_order(needs)
    if cycle:
        steps = zip(cycle, [*cycle[1:], cycle[0]], strict=True)
        chain = ", and ".join(
            f"part {reader} reads {needs[reader][writer]} of part {writer}" for reader, writer in steps
        )
        raise BadInput(f"the parts depend on each other: {chain}", "invalid_value")
    return [parts[number] for number in order]
