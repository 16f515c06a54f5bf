"""Compares each layer of a profiled run with the roofline bound of the ops that went into it."""

import re
from collections import defaultdict
from collections.abc import Sequence

from ..results import LayerTime
from ..results.graphs import DevicePeaks, LayerBound
from .cost import estimate
from .model import Graph

# What ONNX Runtime puts around the name of a node or a tensor when it rewrites it.
_DECORATION = r"^fused |(_(bn|mul))?_nchwc$|_token_\d+$|/\w*Fusion\w*/?$"


def by_layer(graph: Graph, layers: Sequence[LayerTime], peaks: DevicePeaks) -> list[LayerBound]:
    """Returns each layer with its bound. The one that is furthest above its bound comes first."""
    owners = _owners(graph, layers)
    parts, times, names = defaultdict(list), defaultdict(list), defaultdict(list)
    for at, owner in sorted(owners.items()):
        parts[owner].append(at)
    for number, layer in enumerate(layers):
        # An engine may make several kernels of one op. They are one row.
        shared = [owners[at] for at in _named_ops(graph, layer)[:1] if layer.nodes]
        row = shared[0] if shared and number not in parts else number
        times[row].append(layer.mean_ms if layer.median_ms is None else layer.median_ms)
        names[row].append(layer.name)
    rows = [
        _layer_bound(graph, " + ".join(names[row]), layers[row].type, sum(times[row]), parts[row], peaks)
        for row in times
    ]
    return sorted(
        rows, key=lambda row: (row.above_ms is None, -(row.measured_ms if row.above_ms is None else row.above_ms))
    )


def _layer_bound(
    graph: Graph, name: str, type: str | None, measured_ms: float, part: list[int], peaks: DevicePeaks
) -> LayerBound:
    ops = [graph.ops[at].outputs[0] for at in part]
    if not part or any(graph.ops[at].kind == "unknown" for at in part):
        return LayerBound(name, type, measured_ms, ops)
    cost = estimate(graph, part, peaks)
    bound_ms = cost.time_us / 1000
    share = cost.roof_us / 1000 / measured_ms if measured_ms else None
    return LayerBound(
        name=name,
        type=type,
        measured_ms=measured_ms,
        ops=ops,
        bound_ms=bound_ms,
        above_ms=measured_ms - bound_ms,
        share_of_roof=share,
        limit="memory" if cost.dma_ratio >= 0.5 else "compute",
        flops=cost.flops,
        bytes=cost.bytes,
    )


def _named_ops(graph: Graph, layer: LayerTime) -> list[int]:
    """Returns the ops that a layer names."""
    if layer.nodes:
        return [graph.by_node[name] for name in layer.nodes if name in graph.by_node]
    name = layer.name
    while name not in graph.by_node and name not in graph.writer and (shorter := re.sub(_DECORATION, "", name)) != name:
        name = shorter
    at = graph.by_node.get(name, graph.writer.get(name))
    return [] if at is None else [at]


def _owners(graph: Graph, layers: Sequence[LayerTime]) -> dict[int, int]:
    """Returns the layer of each op, both by index.

    ONNX Runtime names a fused product after one of its ops and does not report the others, so they are inferred.
    """
    owners: dict[int, int] = {}
    products = set()
    for number, layer in enumerate(layers):
        for at in _named_ops(graph, layer):
            if layer.nodes or (layer.type or "").endswith(graph.ops[at].type):
                owners.setdefault(at, number)
            elif re.search("Conv|Gemm|MatMul", layer.type or "") and (chain := _back_to_product(graph, at)):
                owners.update(dict.fromkeys(chain, number))
            if not layer.nodes and re.search("Conv|Gemm|MatMul", layer.type or ""):
                products.add(number)
    for at, op in enumerate(graph.ops):  # an epilogue goes with the last product that feeds only it
        feeding = [graph.writer[name] for name in op.inputs if name in graph.writer and len(graph.readers[name]) == 1]
        feeding = [source for source in feeding if owners.get(source) in products]
        if at not in owners and op.kind == "elementwise" and feeding:
            owners[at] = max(owners[source] for source in feeding)
    return owners


def _back_to_product(graph: Graph, at: int) -> list[int]:
    """Returns the chain of elementwise ops from `at` back to a product, or nothing if it leads to none."""
    chain = [at]
    while not graph.ops[chain[-1]].macs:
        op = graph.ops[chain[-1]]
        sources = [graph.writer[name] for name in op.inputs if name in graph.writer]
        if op.kind != "elementwise" or len(sources) != 1:
            return []
        chain += sources
    return chain
