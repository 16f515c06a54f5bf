"""A lower bound on a part's time, by the roofline model. docs/graphs.md has the definitions."""

from collections import defaultdict
from collections.abc import Sequence

from ..results.graphs import Cost, DevicePeaks
from .model import Graph, Part

NOMINAL = DevicePeaks(
    "nominal: a GPU of about 2018", 900, {"float32": 15_000}, {"float32": 15_000, "float16": 120_000}, 163_840, 1024, 5
)


def _cost(
    macs: int, flops: int, size: int, memory: float, compute: float, roof: float, time: float, saturation: float
) -> Cost:
    dma_ratio = memory / (memory + compute) if memory + compute else 1.0
    mix = roof / time if time else 1.0
    kind = "latency" if mix < 0.6 else "memory" if dma_ratio > 0.55 else "compute" if dma_ratio < 0.45 else "balanced"
    return Cost(macs, flops, size, memory, compute, roof, time, dma_ratio, saturation, mix, kind)


def estimate(graph: Graph, part: Part, ceilings: DevicePeaks, naive: bool = False) -> Cost:
    """As if the part were one kernel."""
    ops, size = [graph.ops[at] for at in part], graph.bytes(part)
    if all(op.kind == "view" for op in ops):
        return _cost(0, 0, size, 0, 0, 0, 0, 1)
    flops, compute = 0, 0.0
    for op in ops:
        dtype = graph.values[(op.inputs or op.outputs)[0]].dtype
        for count, rates in (
            (2 * op.macs, ceilings.matrix_gflops),
            (op.work * (1 if naive else op.weight), ceilings.vector_gflops),
        ):
            flops, compute = flops + count, compute + count / rates.get(dtype, rates["float32"]) / 1e3
    width = max(op.covers for op in ops)
    if not naive:  # a result that is used in the same kernel must be reduced within one compute unit
        used = {name for op in ops for name in op.inputs}
        results = (graph.values[op.outputs[0]].elements for op in ops if op.kind == "reduce" and op.outputs[0] in used)
        width = min([width, *(ceilings.lanes_per_unit * each for each in results)])
    memory, saturation = (
        (size - _untouched(graph, part)) / ceilings.bandwidth_gb_s / 1e3,
        min(1, max(width, 1) / ceilings.lanes),
    )
    time = (0 if naive else ceilings.launch_us) + max(memory, compute) / saturation
    return _cost(sum(op.macs for op in ops), flops, size, memory, compute, max(memory, compute), time, saturation)


def _untouched(graph: Graph, part: Part) -> int:
    """The bytes of its inputs that a part never reads, such as most of an embedding table."""
    taken: dict[str, int] = defaultdict(int)
    for op in (graph.ops[at] for at in part):
        for place, name in enumerate(op.inputs):
            picks = not place and op.type.startswith(("Gather", "Slice", "StridedSlice", "UnPadAkg"))
            taken[name] += graph.values[op.outputs[0] if picks else name].size
    return sum(max(graph.values[name].size - taken[name], 0) for name in graph.reads(part))


def together(costs: Sequence[Cost]) -> Cost:
    macs, flops, size = (sum(getattr(each, key) for each in costs) for key in ("macs", "flops", "bytes"))
    memory, compute, roof, time = (
        sum(getattr(each, key) for each in costs) for key in ("memory_us", "compute_us", "roof_us", "time_us")
    )
    saturation = sum(each.saturation * each.time_us for each in costs) / time if time else 1.0
    return _cost(macs, flops, size, memory, compute, roof, time, saturation)
