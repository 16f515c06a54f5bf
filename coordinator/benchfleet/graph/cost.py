"""Estimates a lower bound on a subgraph's time, by the roofline model. docs/graphs.md has the definitions."""

from collections import defaultdict
from collections.abc import Sequence

from ..results.graphs import Cost, DevicePeaks
from .model import Graph, Part

NOMINAL = DevicePeaks(
    source="nominal: a GPU of about 2018",
    bandwidth_gb_s=900,
    vector_gflops={"float32": 15_000},
    matrix_gflops={"float32": 15_000, "float16": 120_000},
    lanes=163_840,
    lanes_per_unit=1024,
    launch_us=5,
)


def _cost(
    *, macs: int, flops: int, size: int, memory: float, compute: float, roof: float, time: float, saturation: float
) -> Cost:
    dma_ratio = memory / (memory + compute) if memory + compute else 1.0
    mix = roof / time if time else 1.0
    kind = "latency" if mix < 0.6 else "memory" if dma_ratio > 0.55 else "compute" if dma_ratio < 0.45 else "balanced"
    return Cost(
        macs=macs,
        flops=flops,
        bytes=size,
        memory_us=memory,
        compute_us=compute,
        roof_us=roof,
        time_us=time,
        dma_ratio=dma_ratio,
        saturation=saturation,
        mix_saturation=mix,
        cost_type=kind,
    )


def estimate(graph: Graph, part: Part, peaks: DevicePeaks, naive: bool = False) -> Cost:
    """Returns the cost of the part as if it were one kernel.

    A `naive` estimate counts every operation alike, and leaves out the launch and the limit on a reduction's width.
    """
    ops = [graph.ops[at] for at in part]
    size = graph.bytes(part)
    if all(op.kind == "view" for op in ops):
        return _cost(macs=0, flops=0, size=size, memory=0, compute=0, roof=0, time=0, saturation=1)
    flops = 0
    compute = 0.0
    for op in ops:
        dtype = graph.values[(op.inputs or op.outputs)[0]].dtype
        for count, rates in (
            (2 * op.macs, peaks.matrix_gflops),
            (op.work * (1 if naive else op.weight), peaks.vector_gflops),
        ):
            flops += count
            compute += count / rates.get(dtype, rates["float32"]) / 1e3
    width = max(op.covers for op in ops)
    if not naive:  # a result that is used in the same kernel must be reduced within one compute unit
        used = {name for op in ops for name in op.inputs}
        results = (graph.values[op.outputs[0]].elements for op in ops if op.kind == "reduce" and op.outputs[0] in used)
        width = min([width, *(peaks.lanes_per_unit * elements for elements in results)])
    memory = (size - _unread_bytes(graph, part)) / peaks.bandwidth_gb_s / 1e3
    saturation = min(1, max(width, 1) / peaks.lanes)
    roof = max(memory, compute)
    time = (0 if naive else peaks.launch_us) + roof / saturation
    macs = sum(op.macs for op in ops)
    return _cost(
        macs=macs, flops=flops, size=size, memory=memory, compute=compute, roof=roof, time=time, saturation=saturation
    )


def _unread_bytes(graph: Graph, part: Part) -> int:
    """Returns the bytes of its inputs that a part never reads, such as most of an embedding table."""
    taken: dict[str, int] = defaultdict(int)
    for op in (graph.ops[at] for at in part):
        for place, name in enumerate(op.inputs):
            picks = not place and op.type.startswith(("Gather", "Slice", "StridedSlice", "UnPadAkg"))
            taken[name] += graph.values[op.outputs[0] if picks else name].size
    return sum(max(graph.values[name].size - taken[name], 0) for name in graph.reads(part))


def total_cost(costs: Sequence[Cost]) -> Cost:
    """Returns the cost of parts that run one after another."""
    time = sum(cost.time_us for cost in costs)
    return _cost(
        macs=sum(cost.macs for cost in costs),
        flops=sum(cost.flops for cost in costs),
        size=sum(cost.bytes for cost in costs),
        memory=sum(cost.memory_us for cost in costs),
        compute=sum(cost.compute_us for cost in costs),
        roof=sum(cost.roof_us for cost in costs),
        time=time,
        saturation=sum(cost.saturation * cost.time_us for cost in costs) / time if time else 1.0,
    )
