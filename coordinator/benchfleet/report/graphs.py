"""Graphs, their costs and their measurements on the terminal."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from benchfleet_protocol.util.text import escape_control_chars
from benchfleet_protocol.util.units import format_shape

from ..graph.cost import NOMINAL
from ..graph.model import Graph, Part
from ..results.graphs import (
    Cost,
    DevicePeaks,
    GraphMeasurement,
    GraphReport,
    PartTime,
    PeaksReport,
    Roofline,
)
from . import text as t
from .text import Lines

if TYPE_CHECKING:
    pass


LAYERS_SHOWN = 12


def listing(graph: Graph, name: str, part: Part) -> Iterator[str]:
    def typed(tensor: str) -> str:
        return f"{tensor}: {graph.values[tensor].dtype}[{format_shape(graph.values[tensor].shape)}]"

    yield f"{name}({', '.join(typed(each) for each in graph.reads(part) if each not in graph.weights)})"
    for op in (graph.ops[at] for at in part):
        yield f"  {', '.join(map(typed, op.outputs))} = {op.type}({', '.join(op.inputs)})"
    yield f"  return {', '.join(graph.writes(part))}"


def cost_line(label: str, cost: Cost) -> str:
    """Up to the second tab it is as MindSpore's graph_kernel_split.py prints it."""
    figures = f"dma_ratio={cost.dma_ratio:f}, saturation={cost.saturation:f}, mix_saturation={cost.mix_saturation:f}"
    return (
        f"{label}:\t{figures}, type={cost.cost_type}\tmacs={cost.macs}, bytes={cost.bytes}, bound={cost.time_us:.3f}us"
    )


def graph_text(report: GraphReport, with_costs: bool) -> str:
    """Returns the split and its costs as plain lines, whose tabs scripts may split on."""
    return "\n".join(escape_control_chars(line, keep="\t") for line in _graph_lines(report, with_costs))


def measured_view(report: GraphReport) -> Lines:
    for measurement in report.measured or []:
        yield from _measurement_view(measurement)


def _graph_lines(report: GraphReport, with_costs: bool) -> Iterator[str]:
    yield from report.listing or []
    parts = f" in {t.count(len(report.parts), 'part')}" if report.parts else ""
    yield f"{t.count(report.op_count, 'op')}{parts}, {report.boundary_bytes:,} bytes read and written"
    yield from (f"Wrote {part.file}" for part in report.parts if part.file)
    for estimate in filter(None, [report, report.naive] if with_costs else []):
        yield f"{estimate.estimate} estimate; ceilings: {estimate.ceilings.source}"
        yield cost_line("MainGraph", estimate.whole)
        if estimate.split:
            yield cost_line("Subgraphs", estimate.split)
            yield from (cost_line(f" |_{number}", part.cost) for number, part in enumerate(estimate.parts))
    if report.unpriced:
        types = ", ".join(f"{count} {name}" for name, count in Counter(op.type for op in report.unpriced).items())
        yield f"No cost rule for {types}, such as {report.unpriced[0].op}: only their bytes are counted."


def _share(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"


def _ceilings_note(ceilings: DevicePeaks) -> Lines:
    yield t.text(f"ceilings: {ceilings.source}")
    if ceilings is NOMINAL:
        yield t.text(
            "Those are not this device's, so bounds and shares say little: run `benchfleet ceilings`.", "yellow"
        )


def _measurement_view(found: GraphMeasurement) -> Lines:
    def row(name: str, timed: PartTime) -> list[str]:
        return [name, t.number(timed.bound_ms), t.number(timed.measured_ms), _share(timed.share_of_roof)]

    rows = [row("whole", found.whole), *([row("parts together", found.split)] if found.split else [])]
    rows += [row(f"  part {number}", timed) for number, timed in enumerate(found.parts)]
    yield from ("", t.table([found.device, ">bound ms", ">measured ms", ">share of roof"], rows))
    if found.cuts_ms is not None and found.whole.measured_ms:
        yield f"The cuts cost {found.cuts_ms:+.4g} ms, {found.cuts_ms / found.whole.measured_ms:+.1%} of the whole."
    yield from _ceilings_note(found.ceilings)


def peaks_view(report: PeaksReport) -> Lines:
    for each in (device.ceilings for device in report.devices):
        rows = [("bandwidth", t.number(each.bandwidth_gb_s), "GB/s")]
        for kind, rates in ("vector", each.vector_gflops), ("matrix", each.matrix_gflops):
            rows += [(f"{kind} {dtype}", t.number(rate), "GFLOP/s") for dtype, rate in rates.items()]
        yield from (
            t.text(each.source, "bold"),
            t.table(["", ">", ""], [*rows, ("launch", t.number(each.launch_us), "us")]),
        )


def roofline_view(roofline: Roofline, everything: bool) -> Lines:
    layers = roofline.layers
    known = [each for each in layers if each.bound_ms is not None]
    rows = [
        (
            t.tail(each.name, 30),
            t.number(each.measured_ms),
            t.number(each.bound_ms),
            t.number(each.above_ms),
            _share(each.share_of_roof),
            each.limit,
        )
        for each in (layers if everything else known[:LAYERS_SHOWN])
    ]
    yield t.table([f"furthest above, of {len(known)}", ">ms", ">bound", ">above", ">of roof", "limit"], rows)
    if rest := [each.measured_ms for each in layers if each.bound_ms is None]:
        yield f"No bound for {t.count(len(rest), 'layer')} of {t.number(sum(rest))} ms: no ops known, or no rule."
    yield from _ceilings_note(roofline.ceilings)
