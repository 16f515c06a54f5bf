"""Which layers account for a change in time. Engines fuse differently, so layers meet by their source nodes."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ..results import LayerTime


@dataclass(frozen=True)
class TimeDiff:
    """The smallest sets of layers that cover the same nodes on both sides; or, not `matched`, a layer of one side."""

    name: str
    a_ms: float | None
    b_ms: float | None
    delta_ms: float
    matched: bool
    a: list[str]
    b: list[str]


def compare(a: Sequence[LayerTime], b: Sequence[LayerTime]) -> list[TimeDiff]:
    """The largest change first."""
    leaders: dict[str, str] = {}

    def leader(key: str) -> str:
        while (above := leaders.setdefault(key, key)) != key:
            leaders[key] = key = leaders[above]
        return key

    lone = {layer.name for layer in a} ^ {layer.name for layer in b}
    for layer in [*a, *b]:
        for node in layer.nodes or _quantised_from(layer.name, lone):
            own = leader(layer.name)
            leaders[leader(node)] = own
    groups: dict[str, tuple[list[LayerTime], list[LayerTime]]] = defaultdict(lambda: ([], []))
    for side, layers in enumerate((a, b)):
        for layer in layers:
            groups[leader(layer.name)][side].append(layer)
    return sorted((_row(*group) for group in groups.values()), key=lambda row: -abs(row.delta_ms))


def _quantised_from(name: str, lone: set[str]) -> list[str]:
    """ONNX Runtime's quantiser replaces a node by several that are named for it, such as `MatMul_quant`."""
    origin = re.sub(r"(_output_\d+)?_(output_)?quant.*", "", name)
    return [origin] if origin != name and name in lone and origin in lone else []


def _row(a: list[LayerTime], b: list[LayerTime]) -> TimeDiff:
    # Medians, since one interrupted iteration can double a small layer's mean.
    a_ms, b_ms = (
        sum(each.mean_ms if each.median_ms is None else each.median_ms for each in side) if side else None
        for side in (a, b)
    )
    names = [[each.name for each in side] for side in (a, b)]
    fewest = names[0] if a and (len(a) <= len(b) or not b) else names[1]
    name = " + ".join(dict.fromkeys(fewest))
    return TimeDiff(name, a_ms, b_ms, (b_ms or 0) - (a_ms or 0), bool(a and b), names[0], names[1])
