"""Which layers account for a change in time. Engines fuse differently, so layers meet by the model's nodes."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from ..results import LayerTime
from ..results.comparison import LayerChange
from ..results.diff import TimeDiff
from .intervals import Estimate

Profile = Sequence[LayerTime]

RESOLUTION_MS = 0.001  # of a profiler's clock, so no interval is narrower
_CONVERSION = "^(Reorder|Reformat|Memcpy|(Dynamic|De)?[Qq]uantizeLinear)"  # types of layer
# What ONNX Runtime's quantiser adds to the name of a node that it replaces, or to that of its output.
_QUANTISED = r"(_output_\d+)?(_MatMul)?(_(output_)?quant.*|_bias_(add|reshape)|_Add)$"


@dataclass
class _Row:
    """For A and for B, the row's layers in each launch."""

    launches: tuple[list[list[LayerTime]], list[list[LayerTime]]]
    sides: list[list[LayerTime]] = field(init=False)  # those of the first launch that has any

    def __post_init__(self) -> None:
        self.sides = [next(filter(None, side), []) for side in self.launches]

    def times(self, side: int) -> list[float]:
        """Medians, since one interrupted iteration can double a small layer's mean."""
        return [
            sum(each.mean_ms if each.median_ms is None else each.median_ms for each in layers)
            for layers in self.launches[side]
        ]

    def described(self) -> TimeDiff:
        a, b = self.sides
        a_ms, b_ms = (fmean(self.times(side)) if self.sides[side] else None for side in (0, 1))
        conversion = all(map(_converts, a + b))
        nodes = [] if conversion else list(dict.fromkeys(node for each in a for node in each.nodes or [each.name]))
        fewest = a if a and (len(a) <= len(b) or not b) else b
        products = [node for node in nodes if re.search("conv|gemm|matmul", node.rpartition("/")[2], re.IGNORECASE)]
        name = " + ".join(dict.fromkeys(each.name for each in fewest))
        if nodes and any(_is_renamed(each, nodes) for each in fewest):
            name = " + ".join(products or nodes[-1:])
        types = "+".join(dict.fromkeys(each.type for each in a or b if each.type)) or None
        names = [each.name for each in a], [each.name for each in b]
        return TimeDiff(name, a_ms, b_ms, (b_ms or 0) - (a_ms or 0), bool(a and b), *names, types, nodes, conversion)


def compare(a: Profile, b: Profile) -> list[TimeDiff]:
    """The largest change first."""
    return sorted((row.described() for row in _rows([a], [b])), key=lambda row: -abs(row.delta_ms))


def changes(a: Sequence[Profile], b: Sequence[Profile], paired: bool, confidence: float) -> list[LayerChange]:
    """From each side's profiles, one to a launch. The largest change first."""
    found = []
    for row in _rows(a, b):
        first, second, mean = row.times(0), row.times(1), row.described()
        if paired:
            estimate = Estimate.of([after - before for before, after in zip(first, second, strict=True)])
        else:
            estimate = Estimate.of(second) - Estimate.of(first)
        low = high = None
        if (half := estimate.half_width(confidence)) is not None:
            low, high = mean.delta_ms - max(half, RESOLUTION_MS), mean.delta_ms + max(half, RESOLUTION_MS)
        times = mean.a_ms, mean.b_ms, mean.delta_ms
        found.append(LayerChange(mean.name, mean.type, mean.nodes, *times, low, high, mean.conversion))
    return sorted(found, key=lambda row: -abs(row.delta_ms))


def _is_renamed(layer: LayerTime, nodes: list[str]) -> bool:
    """Whether its name is an engine's or a quantiser's, which means little to the author of A's `nodes`."""
    return bool(layer.nodes) and not set(layer.name.split(" + ")) <= set(nodes)


def _converts(layer: LayerTime) -> bool:
    is_inserted = layer.nodes == [] and layer.type in ("Transpose", "Cast", "Shuffle", "NoOp")
    return is_inserted or bool(re.match(_CONVERSION, layer.type or ""))


def _rows(a: Sequence[Profile], b: Sequence[Profile]) -> Iterator[_Row]:
    def keys(layer: LayerTime) -> list[str]:
        return [f"\0{layer.name}"] if _converts(layer) else layer.nodes or [layer.name]

    known = [{key for profile in side for layer in profile for key in keys(layer)} for side in (a, b)]
    origins = {name: origin for side in (0, 1) for name, origin in _origins(known[side], known[1 - side])}
    leaders: dict[str, str] = {}

    def leader(key: str) -> str:
        key = origins.get(key, key)
        while (above := leaders.setdefault(key, key)) != key:
            leaders[key] = key = leaders[above]
        return key

    untold = {layer.name for profile in [*a, *b] for layer in profile if layer.nodes is None}
    for layer in (layer for profile in [*a, *b] for layer in profile):
        first, *rest = keys(layer)
        for key in [*rest, *({layer.name} & untold)]:  # a run whose engine told no nodes has only names to meet by
            own = leader(first)
            leaders[leader(key)] = own
    rows: dict[str, tuple[list[list[LayerTime]], list[list[LayerTime]]]]
    rows = defaultdict(lambda: ([[] for _ in a], [[] for _ in b]))
    for side, profiles in enumerate((a, b)):
        for launch, profile in enumerate(profiles):
            for layer in profile:
                rows[leader(keys(layer)[0])][side][launch].append(layer)
    return map(_Row, rows.values())


def _origins(own: set[str], other: set[str]) -> Iterator[tuple[str, str]]:
    """Each node that a quantiser made of one of the other side's, with that one."""
    for name in own - other:
        tensor, stem = re.sub("_(quantized|QuantizeLinear_Input)$", "", name), re.sub(_QUANTISED, "", name)
        for origin in tensor, stem, f"node_{stem}":  # torch.export names a node for its output
            if origin in other and origin not in own:
                yield name, origin
