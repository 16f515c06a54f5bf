"""Shows graphs, their costs, device peaks and rooflines on the terminal."""

from collections import Counter
from collections.abc import Iterator

from benchfleet_protocol.util.text import escape_control_chars
from benchfleet_protocol.util.units import format_shape

from ..graph.cost import NOMINAL
from ..graph.model import Graph, Part
from ..results.graphs import Cost, DevicePeaks, GraphMeasurement, GraphReport, PartTime, PeaksReport, Roofline
from . import text as t
from .text import Lines

LAYERS_SHOWN = 12
SHARE = "{:.0%}"


def listing(graph: Graph, name: str, part: Part) -> Iterator[str]:
    """Writes a subgraph as a function, with a line for each op."""

    def typed(tensor: str) -> str:
        return f"{tensor}: {graph.values[tensor].dtype}[{format_shape(graph.values[tensor].shape)}]"

    yield f"{name}({', '.join(typed(tensor) for tensor in graph.reads(part) if tensor not in graph.weights)})"
    for op in (graph.ops[index] for index in part):
        yield f"  {', '.join(map(typed, op.outputs))} = {op.type}({', '.join(op.inputs)})"
    yield f"  return {', '.join(graph.writes(part))}"


def _cost_line(label: str, cost: Cost) -> str:
    """Formats a cost. Up to the second tab, the line is as MindSpore's graph_kernel_split.py prints it."""
    ratios = f"dma_ratio={cost.dma_ratio:f}, saturation={cost.saturation:f}, mix_saturation={cost.mix_saturation:f}"
    return (
        f"{label}:\t{ratios}, type={cost.cost_type}\tmacs={cost.macs}, bytes={cost.bytes}, bound={cost.time_us:.3f}us"
    )


def graph_text(report: GraphReport, with_costs: bool) -> str:
    """Returns the split and its costs as plain lines, whose tabs scripts may split on."""
    return "\n".join(escape_control_chars(line, keep="\t") for line in _graph_lines(report, with_costs))


def measured_view(report: GraphReport) -> Lines:
    """Shows the measured times of a graph and its parts against their bounds, on each device."""
    for measurement in report.measured or []:
        yield from _measurement_view(measurement)


def _graph_lines(report: GraphReport, with_costs: bool) -> Iterator[str]:
    yield from report.listing or []
    parts = f" in {t.count(len(report.parts), 'part')}" if report.parts else ""
    yield f"{t.count(report.op_count, 'op')}{parts}, {report.boundary_bytes:,} bytes read and written"
    yield from (f"Wrote {part.file}" for part in report.parts if part.file)
    for estimate in filter(None, [report, report.naive] if with_costs else []):
        yield f"{estimate.estimate} estimate; ceilings: {estimate.ceilings.source}"
        yield _cost_line("MainGraph", estimate.whole)
        if estimate.split:
            yield _cost_line("Subgraphs", estimate.split)
            yield from (_cost_line(f" |_{number}", part.cost) for number, part in enumerate(estimate.parts))
    if report.unpriced:
        types = ", ".join(f"{count} {name}" for name, count in Counter(op.type for op in report.unpriced).items())
        yield f"No cost rule for {types}, such as {report.unpriced[0].op}: only their bytes are counted."


def _peaks_note(peaks: DevicePeaks) -> Lines:
    """Says where the peaks come from, and warns if they were not measured on this device."""
    yield t.text(f"ceilings: {peaks.source}")
    if peaks is NOMINAL:
        yield t.text(
            "Those are not this device's, so bounds and shares say little: run `benchfleet ceilings`.", "yellow"
        )


def _measurement_view(measurement: GraphMeasurement) -> Lines:
    def row(name: str, time: PartTime) -> list[str]:
        return [name, t.number(time.bound_ms), t.number(time.measured_ms), t.optional(time.share_of_roof, SHARE)]

    rows = [row("whole", measurement.whole)]
    if measurement.split:
        rows.append(row("parts together", measurement.split))
    rows += [row(f"  part {number}", time) for number, time in enumerate(measurement.parts)]
    yield from ("", t.table([measurement.device, ">bound ms", ">measured ms", ">share of roof"], rows))
    if (cuts_ms := measurement.cuts_ms) is not None and measurement.whole.measured_ms:
        yield f"The cuts cost {cuts_ms:+.4g} ms, {cuts_ms / measurement.whole.measured_ms:+.1%} of the whole."
    yield from _peaks_note(measurement.ceilings)


def peaks_view(report: PeaksReport) -> Lines:
    """Shows each device's peak bandwidth and throughput, and the time that it takes to launch a kernel."""
    for peaks in (device.ceilings for device in report.devices):
        rows = [("bandwidth", t.number(peaks.bandwidth_gb_s), "GB/s")]
        for kind, rates in ("vector", peaks.vector_gflops), ("matrix", peaks.matrix_gflops):
            rows += [(f"{kind} {dtype}", t.number(rate), "GFLOP/s") for dtype, rate in rates.items()]
        rows.append(("launch", t.number(peaks.launch_us), "us"))
        yield t.text(peaks.source, "bold")
        yield t.table(["", ">", ""], rows)


def roofline_view(roofline: Roofline, everything: bool) -> Lines:
    """Shows the layers whose times are furthest above their roofline bounds."""
    bounded = [layer for layer in roofline.layers if layer.bound_ms is not None]
    rows = [
        (
            t.tail(layer.name, 30),
            t.number(layer.measured_ms),
            t.number(layer.bound_ms),
            t.number(layer.above_ms),
            t.optional(layer.share_of_roof, SHARE),
            layer.limit,
        )
        for layer in (roofline.layers if everything else bounded[:LAYERS_SHOWN])
    ]
    yield t.table([f"furthest above, of {len(bounded)}", ">ms", ">bound", ">above", ">of roof", "limit"], rows)
    if unbounded_ms := [layer.measured_ms for layer in roofline.layers if layer.bound_ms is None]:
        layers = t.count(len(unbounded_ms), "layer")
        yield f"No bound for {layers} of {t.number(sum(unbounded_ms))} ms: no ops known, or no rule."
    yield from _peaks_note(roofline.ceilings)
