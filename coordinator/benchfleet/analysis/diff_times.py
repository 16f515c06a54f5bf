"""Finds the layers that account for a change in time.

Engines fuse differently, so layers are matched by the model's nodes that went into them.
"""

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
    """The layers that cover the same nodes: for A and for B, those of each run."""

    runs: tuple[list[list[LayerTime]], list[list[LayerTime]]]
    sides: list[list[LayerTime]] = field(init=False)  # those of the first run that has any

    def __post_init__(self) -> None:
        self.sides = [next(filter(None, side), []) for side in self.runs]

    def times(self, side: int) -> list[float]:
        """Returns the row's time in each run of a side.

        One interrupted iteration can double a mean, so it is medians.
        """
        return [
            sum(layer.mean_ms if layer.median_ms is None else layer.median_ms for layer in layers)
            for layers in self.runs[side]
        ]

    def time_diff(self) -> TimeDiff:
        a, b = self.sides
        a_ms, b_ms = (fmean(self.times(side)) if self.sides[side] else None for side in (0, 1))
        conversion = all(map(_converts, a + b))
        nodes = [] if conversion else list(dict.fromkeys(node for layer in a for node in layer.nodes or [layer.name]))
        fewest = a if a and (len(a) <= len(b) or not b) else b
        products = [node for node in nodes if re.search("conv|gemm|matmul", node.rpartition("/")[2], re.IGNORECASE)]
        name = " + ".join(dict.fromkeys(layer.name for layer in fewest))
        if nodes and any(_is_renamed(layer, nodes) for layer in fewest):
            name = " + ".join(products or nodes[-1:])
        types = "+".join(dict.fromkeys(layer.type for layer in a or b if layer.type)) or None
        return TimeDiff(
            name=name,
            a_ms=a_ms,
            b_ms=b_ms,
            delta_ms=(b_ms or 0) - (a_ms or 0),
            matched=bool(a and b),
            a=[layer.name for layer in a],
            b=[layer.name for layer in b],
            type=types,
            nodes=nodes,
            conversion=conversion,
        )


def compare(a: Profile, b: Profile) -> list[TimeDiff]:
    """Returns the change in each layer's time between two profiles, the largest first."""
    return sorted((row.time_diff() for row in _rows([a], [b])), key=lambda row: -abs(row.delta_ms))


def changes(a: Sequence[Profile], b: Sequence[Profile], paired: bool, confidence: float) -> list[LayerChange]:
    """Returns the change in each layer's time with its interval, the largest first. Each run gives one profile."""
    layers = []
    for row in _rows(a, b):
        first, second = row.times(0), row.times(1)
        mean = row.time_diff()
        if paired:
            estimate = Estimate.of([after - before for before, after in zip(first, second, strict=True)])
        else:
            estimate = Estimate.of(second) - Estimate.of(first)
        low = high = None
        if (half := estimate.half_width(confidence)) is not None:
            low, high = mean.delta_ms - max(half, RESOLUTION_MS), mean.delta_ms + max(half, RESOLUTION_MS)
        layers.append(
            LayerChange(
                name=mean.name,
                type=mean.type,
                nodes=mean.nodes,
                a_ms=mean.a_ms,
                b_ms=mean.b_ms,
                delta_ms=mean.delta_ms,
                low_ms=low,
                high_ms=high,
                conversion=mean.conversion,
            )
        )
    return sorted(layers, key=lambda row: -abs(row.delta_ms))


def _is_renamed(layer: LayerTime, nodes: list[str]) -> bool:
    """Returns whether an engine or a quantiser named the layer. Such a name means little to the author of `nodes`."""
    return bool(layer.nodes) and not set(layer.name.split(" + ")) <= set(nodes)


def _converts(layer: LayerTime) -> bool:
    """Returns whether the layer only changes a tensor's layout, type or place."""
    is_inserted = layer.nodes == [] and layer.type in ("Transpose", "Cast", "Convert", "Shuffle", "NoOp")
    return is_inserted or bool(re.match(_CONVERSION, layer.type or ""))


def _rows(a: Sequence[Profile], b: Sequence[Profile]) -> Iterator[_Row]:
    """Groups the layers of both sides that share a node, by union-find."""

    def keys(layer: LayerTime) -> list[str]:
        return [f"\0{layer.name}"] if _converts(layer) else layer.nodes or [layer.name]

    side_keys = [{key for profile in side for layer in profile for key in keys(layer)} for side in (a, b)]
    origins = {name: origin for side in (0, 1) for name, origin in _origins(side_keys[side], side_keys[1 - side])}
    parents: dict[str, str] = {}

    def root_of(key: str) -> str:
        key = origins.get(key, key)
        while (above := parents.setdefault(key, key)) != key:
            parents[key] = key = parents[above]
        return key

    without_nodes = {layer.name for profile in [*a, *b] for layer in profile if layer.nodes is None}
    for layer in (layer for profile in [*a, *b] for layer in profile):
        first, *rest = keys(layer)
        for key in [*rest, *({layer.name} & without_nodes)]:  # an engine that reports no nodes is matched by name
            root = root_of(first)
            parents[root_of(key)] = root
    rows: dict[str, tuple[list[list[LayerTime]], list[list[LayerTime]]]]
    rows = defaultdict(lambda: ([[] for _ in a], [[] for _ in b]))
    for side, profiles in enumerate((a, b)):
        for run, profile in enumerate(profiles):
            for layer in profile:
                rows[root_of(keys(layer)[0])][side][run].append(layer)
    return map(_Row, rows.values())


def _origins(nodes: set[str], other_nodes: set[str]) -> Iterator[tuple[str, str]]:
    """Yields each of `nodes` that a quantiser made from one of `other_nodes`, with that one."""
    for name in nodes - other_nodes:
        tensor, stem = re.sub("_(quantized|QuantizeLinear_Input)$", "", name), re.sub(_QUANTISED, "", name)
        for origin in tensor, stem, f"node_{stem}":  # torch.export names a node for its output
            if origin in other_nodes and origin not in nodes:
                yield name, origin
