"""Chooses the layers to put back in float."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from ..results.diff import TimeDiff

MOST_PRUNED = 12  # layers, since doing without each one costs a run
LEAST_COST = 0.02  # of B's time, so that a layer that seems free does not go first whatever it removes


def added_ms(layers: Mapping[str, Sequence[str]], rows: Sequence[TimeDiff]) -> dict[str, float]:
    """Returns how much longer each layer, given by its nodes, takes in A than in B. Those that share a row split it."""
    row_of = {node: at for at, row in enumerate(rows) for node in row.nodes}
    layer_rows = {name: {row_of[node] for node in nodes if node in row_of} for name, nodes in layers.items()}
    sharing = Counter(at for places in layer_rows.values() for at in places)
    least = LEAST_COST * sum(row.b_ms or 0 for row in rows)
    return {
        name: least + sum(max(-rows[at].delta_ms, 0) / sharing[at] for at in places)
        for name, places in layer_rows.items()
    }


def ranked(impacts: Mapping[str, float], costs: Mapping[str, float], readers: Mapping[str, Sequence[str]]) -> list[str]:
    """Orders layers by the squared error that each removes for its cost, since independent errors add up as squares.

    A layer is followed by its `readers`, where B's form of its output may be the fault and they would need that form.
    """
    best = sorted(impacts, key=lambda name: -(min(impacts[name], 1e100) ** 2) / (costs.get(name) or 1))
    return list(dict.fromkeys(layer for name in best for layer in [name, *readers.get(name, [])]))


def fewest(order: Sequence[str], worst: str, agrees: Callable[[frozenset[str]], bool]) -> frozenset[str] | None:
    """Returns the fewest layers with which the outputs agree, or None if all of `order` is too few.

    It takes the shortest start of `order` that is enough, and drops what it can do without. The layer of the `worst`
    impact is taken alone if that is enough, however much it costs.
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
    layers = frozenset(order[:high])
    for name in list(reversed(order[: high - 1]))[:MOST_PRUNED]:
        layers = layers - {name} if agrees(layers - {name}) else layers
    return layers
