"""Chooses the layers to put back in float."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from ..results.diff import TimeDiff

MOST_PRUNED = 12  # layers, since doing without each one costs a run
LEAST_COST = 0.02  # of B's time, so that a layer that seems free does not go first whatever it removes


def added_ms(layers: Mapping[str, Sequence[str]], rows: Sequence[TimeDiff]) -> dict[str, float]:
    """The time that each layer, given by its nodes, takes more in A than in B. Those that share a row split it."""
    row_of = {node: at for at, row in enumerate(rows) for node in row.nodes}
    own = {name: {row_of[node] for node in nodes if node in row_of} for name, nodes in layers.items()}
    sharing, least = (
        Counter(at for each in own.values() for at in each),
        LEAST_COST * sum(row.b_ms or 0 for row in rows),
    )
    return {name: least + sum(max(-rows[at].delta_ms, 0) / sharing[at] for at in each) for name, each in own.items()}


def ranked(impacts: Mapping[str, float], costs: Mapping[str, float], readers: Mapping[str, Sequence[str]]) -> list[str]:
    """The most squared error removed for its cost first, since independent errors add up as squares.

    A layer is followed by its `readers`, where B's form of its output may be the fault and they would need that form.
    """
    best = sorted(impacts, key=lambda name: -(min(impacts[name], 1e100) ** 2) / (costs.get(name) or 1))
    return list(dict.fromkeys(each for name in best for each in [name, *readers.get(name, [])]))


def fewest(order: Sequence[str], worst: str, agrees: Callable[[frozenset[str]], bool]) -> frozenset[str] | None:
    """The shortest start of `order` with which the outputs agree, less what it can do without. None if all is too few.

    The layer of the `worst` impact is taken alone if that is enough, however much it costs.
    """
    low, high = 0, 1
    while not agrees(frozenset(order[:high])):
        if agrees(frozenset([worst])):
            return frozenset([worst])
        if high >= len(order):
            return None
        low, high = high, min(2 * high, len(order))
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if agrees(frozenset(order[:middle])) else (middle, high)
    chosen = frozenset(order[:high])
    for name in list(reversed(order[: high - 1]))[:MOST_PRUNED]:
        chosen = chosen - {name} if agrees(chosen - {name}) else chosen
    return chosen
