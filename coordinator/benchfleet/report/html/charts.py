"""Builds charts as Plotly figures. Their common style is in static/page.js."""

import html
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from benchfleet_protocol.util.text import escape_control_chars

from ...analysis.diff_values import INFINITE
from ...analysis.downsample import DownsampledTrace, TokenTimes
from ...results import Cell, LayerTime, Spread, Stats
from ...results.comparison import Comparison, LayerChange
from ...results.diff import ValueDiff
from ...results.explanation import LayerError
from ...results.graphs import DevicePeaks, LayerBound
from ...results.history import Series
from .. import text as t
from ..comparisons import verdict_text, where
from ..explanations import error_text
from ..jobs import throughputs
from .parts import Chart

Json = dict[str, Any]

# These colours can be read on white and on the dark background, and told apart by the colour-blind.
BLUE = "#3987e5"
ORANGE = "#d9822b"
GREEN = "#1a9e77"
RED = "#e0524d"
GREY = "#8a919c"
VERDICT_COLOURS = {"pass": GREEN, "slower": RED, "inconclusive": ORANGE}
NAME_LENGTH = 34  # of a name on an axis or in a legend


@dataclass(frozen=True)
class Box:
    """One row of a box plot of latencies."""

    name: str
    stats: Stats
    quartiles_ms: list[float]


def _label(text: object, length: int = 200) -> str:
    """Shortens a text to its end, and escapes it, since Plotly takes some tags for markup."""
    safe = escape_control_chars(str(text))
    return html.escape(safe if len(safe) <= length else "…" + safe[1 - length :], quote=False)


def _rounded(values: Iterable[float]) -> list[float]:
    """Rounds to five significant digits, which keeps the page small."""
    return [float(f"{value:.5g}") for value in values]


def _axis(title: str, values: Sequence[float] = (), **options: Any) -> Json:
    """Returns an axis, which is logarithmic if its values are far apart."""
    if values and min(values) > 0 and max(values) > 30 * min(values):
        return {**_log_axis(f"{title} (log)", values), **options}
    return {"title": {"text": _label(title)}, **options}


def _log_axis(title: str, values: Iterable[float]) -> Json:
    """Returns an axis with few enough ticks for a phone. Plotly would label every digit, one over the other."""
    exponents = [math.log10(value) for value in values if value > 0]
    decades = max(exponents) - min(exponents)
    step = "D2" if decades < 1.7 else math.ceil(decades / 5)  # D2 is 1, 2, 5, 10
    return {"title": {"text": _label(title)}, "type": "log", "dtick": step}


def _name_axis(names: Sequence[str]) -> Json:
    """Returns an axis with a tick for each name, from the top. Its values are numbers, since names may repeat."""
    ticks = {"tickvals": list(range(len(names))), "ticktext": [_label(name, NAME_LENGTH) for name in names]}
    return {**ticks, "range": [len(names) - 0.5, -0.5], "showgrid": False, "zeroline": False, "fixedrange": True}


def _chart(title: str, traces: list[Json], rows: int = 0, **layout: Any) -> Chart:
    return Chart(title, {"data": traces, "layout": {"height": 70 + 28 * rows if rows else 300, **layout}})


def _line(x: Any, y: Any, name: str, colour: str, **options: Any) -> Json:
    return {"x": x, "y": y, "name": name, "mode": "lines", "line": {"color": colour, "width": 1.5}, **options}


def _vertical_line(x: float, dash: str = "solid") -> Json:
    line = {"color": GREY, "width": 1, "dash": dash}
    return {"type": "line", "x0": x, "x1": x, "yref": "paper", "y0": 0, "y1": 1, "line": line}


def _top_annotation(x: float, text: str) -> Json:
    return {"x": x, "yref": "paper", "y": 1, "yanchor": "bottom", "text": text, "showarrow": False}


def heat_map(cells: Sequence[tuple[Cell, Spread]], unit: str, higher_is_better: bool) -> Chart:
    """Draws devices against sweep points, with the more numerous going down the page.

    A cell's shade is how far it is behind the best device at its point; or with one device, behind the best point.
    """
    values = {(t.point(cell.case, cell.params), str(cell.device)): spread.median for cell, spread in cells}
    points = list(dict.fromkeys(point for point, _ in values))
    devices = list(dict.fromkeys(device for _, device in values))
    groups = {point: point if len(devices) > 1 else "" for point in points}
    best: dict[str, float] = {}
    for (point, _), value in values.items():
        best[groups[point]] = (max if higher_is_better else min)(value, best.get(groups[point], value))

    def shade(point: str, device: str) -> float | None:
        value, best_value = values.get((point, device), 0), best[groups[point]]
        return round(abs(math.log2(value / best_value)), 3) if value > 0 and best_value > 0 else None

    if len(devices) > len(points):
        rows, columns = devices, points
        keys = [[(point, device) for point in points] for device in devices]
    else:
        rows, columns = points, devices
        keys = [[(point, device) for device in devices] for point in points]
    shades = [[shade(*key) for key in row] for row in keys]
    trace = {
        "type": "heatmap",
        "z": shades,
        "zmin": 0,
        "zmax": max(1, *(value or 0 for row in shades for value in row)),
        "text": [[t.number(values[key]) if key in values else "" for key in row] for row in keys],
        "hovertext": [[_label(f"{' '.join(key)}: {t.number(values.get(key))} {unit}") for key in row] for row in keys],
        "hoverinfo": "text",
        "texttemplate": "%{text}" if len(columns) <= 12 else "",
        "textfont": {"color": "#16191d", "size": 12},
        "colorscale": [[0, "#dcebfb"], [0.5, "#f7d9a8"], [1, "#ef8a62"]],
        "showscale": False,
        "xgap": 2,
        "ygap": 2,
    }
    xaxis = {**_name_axis(columns), "range": [-0.5, len(columns) - 0.5], "side": "top"}
    return _chart("Devices by points", [trace], len(rows), xaxis=xaxis, yaxis=_name_axis(rows))


def box_plot(boxes: Sequence[Box]) -> Chart:
    """Draws each latency distribution from its least value to its p99, with a dot for the slowest iteration."""
    y = list(range(len(boxes)))
    trace = {
        "type": "box",
        "orientation": "h",
        "y": y,
        "lowerfence": _rounded(box.stats.min for box in boxes),
        "q1": _rounded(box.quartiles_ms[0] for box in boxes),
        "median": _rounded(box.stats.median for box in boxes),
        "q3": _rounded(box.quartiles_ms[1] for box in boxes),
        "upperfence": _rounded(box.stats.p99 or box.stats.max for box in boxes),
        "line": {"color": BLUE, "width": 1.5},
        "name": "least to p99",
        "hoverinfo": "x",
    }
    slowest = _rounded(box.stats.max for box in boxes)
    dots = {"x": slowest, "y": y, "mode": "markers", "marker": {"color": ORANGE}, "name": "slowest", "hoverinfo": "x"}
    return _chart(
        "Latency distributions",
        [trace, dots],
        len(boxes),
        xaxis=_axis("latency, ms", [*slowest, *(box.stats.min for box in boxes)]),
        yaxis=_name_axis([box.name for box in boxes]),
    )


def trade_off(cells: Sequence[Cell]) -> Chart:
    """Draws throughput against latency, with a colour for each device. Pareto-optimal points are filled."""

    def empty_trace(device: str | None) -> Json:
        return {
            "x": [],
            "y": [],
            "text": [],
            "hovertext": [],
            "marker": {"symbol": [], "size": 10},
            "name": _label(device, NAME_LENGTH),
            "mode": "markers+text",
            "textposition": "top center",
            "cliponaxis": False,
        }

    counted, rates = throughputs(cells)
    by_device = {device: empty_trace(device) for device in dict.fromkeys(cell.device for cell in cells)}
    names = {_label(t.point(cell.case, cell.params)) for cell in cells}
    to_label = names if len(names) <= 8 else set()  # only a few, and each once, or the labels would overlap
    for cell, rate in rates:
        assert cell.latency_ms
        name = _label(t.point(cell.case, cell.params))
        trace = by_device[cell.device]
        trace["x"] += _rounded([cell.latency_ms.median])
        trace["y"] += _rounded([rate])
        trace["hovertext"].append(name)
        trace["text"].append(name if name in to_label else "")
        trace["marker"]["symbol"].append("circle" if cell.pareto_optimal else "circle-open")
        to_label.discard(name)
    traces = list(by_device.values())
    return _chart(
        "Latency against throughput",
        traces,
        xaxis=_axis("median latency, ms", [x for trace in traces for x in trace["x"]], rangemode="tozero"),
        yaxis=_axis(f"{counted} a second", [y for trace in traces for y in trace["y"]], rangemode="tozero"),
        showlegend=1 < len(traces) <= 12,
        height=360,
    )


def histogram(latencies: DownsampledTrace) -> Chart:
    middles = [float(f"{(low + high) / 2:.7g}") for low, high in pairwise(latencies.edges_ms)]
    bars = {"type": "bar", "x": middles, "y": latencies.counts, "marker": {"color": BLUE}, "hoverinfo": "x+y"}
    return _chart(
        "Distribution", [bars], xaxis=_axis("latency, ms"), yaxis=_axis("iterations"), bargap=0.08, height=220
    )


def over_time(run: DownsampledTrace) -> Chart:
    """Draws a run's latency over time, and under it a panel for each sensor."""
    times = [round(seconds, 5) for seconds in run.time_s]
    traces = [_line(times, _rounded(run.response_ms), "response", RED)] if run.response_ms else []
    if run.max_ms != run.median_ms:
        traces.append(_line(times, _rounded(run.max_ms), "slowest", ORANGE))
        traces.append(_line(times, _rounded(run.median_ms), "median", BLUE))
    else:
        traces.append(_line(times, _rounded(run.max_ms), "latency", BLUE))
    height = 220 + 100 * len(run.readings)
    latencies = [y for trace in traces for y in trace["y"]]
    yaxes: Json = {"yaxis": _axis("latency, ms", latencies, domain=[1 - 220 / height, 1], rangemode="tozero")}
    for number, (sensor, (x, y)) in enumerate(run.readings.items(), 2):
        traces.append(_line(_rounded(x), _rounded(y), sensor, GREEN, yaxis=f"y{number}", showlegend=False))
        bottom = 100 * (len(run.readings) + 1 - number)
        yaxes[f"yaxis{number}"] = _axis(sensor, domain=[bottom / height, (bottom + 80) / height])
    xaxis = _axis("seconds", anchor=f"y{len(yaxes)}" if run.readings else "y")  # under the lowest panel
    return _chart("Over time", traces, **yaxes, xaxis=xaxis, height=height + 70, showlegend=True)


def by_depth(times: TokenTimes, first_depth: int) -> Chart:
    """Draws the time for each token against the number of tokens before it."""
    depths = [first_depth + step for step in times.steps]
    lines = ("slowest", times.max_ms, ORANGE), ("median", times.median_ms, BLUE)
    mode = "lines+markers" if len(depths) < 40 else "lines"
    return _chart(
        "Time for each token",
        [_line(depths, _rounded(values), name, colour, mode=mode) for name, values, colour in lines],
        xaxis=_axis("depth, tokens"),
        yaxis=_axis("ms", [*times.max_ms, *times.median_ms], rangemode="tozero"),
        showlegend=True,
    )


def _bar_chart(
    title: str, *, names: list[str], values: list[float], notes: list[str], colours: str | list[str], axis_title: str
) -> Chart:
    """Draws a horizontal bar for each name. Its note shows on hovering."""
    bars = {
        "type": "bar",
        "orientation": "h",
        "x": _rounded(values),
        "marker": {"color": colours},
        "hovertext": [_label(f"{name}: {note}", 400) for name, note in zip(names, notes, strict=True)],
        "hoverinfo": "text",
    }
    return _chart(title, [bars], len(names), xaxis=_axis(axis_title), yaxis=_name_axis(names))


def layer_times(layers: Sequence[LayerTime]) -> Chart:
    return _bar_chart(
        "Slowest layers",
        names=[layer.name for layer in layers],
        values=[layer.mean_ms for layer in layers],
        notes=[f"{layer.type or ''} {t.number(layer.mean_ms)} ms, {layer.percent:.1f}%" for layer in layers],
        colours=BLUE,
        axis_title="mean, ms",
    )


def layer_changes(layers: Sequence[LayerChange]) -> Chart:
    """Draws each layer's change in time, with its interval. A change that may be noise is grey."""
    chart = _bar_chart(
        "Layer time changes",
        names=[layer.name for layer in layers],
        values=[layer.delta_ms for layer in layers],
        notes=[f"{t.number(layer.a_ms)} to {t.number(layer.b_ms)} ms" for layer in layers],
        colours=[GREY if not layer.is_significant else RED if layer.delta_ms > 0 else GREEN for layer in layers],
        axis_title="B less A, ms",
    )
    widths = _rounded(0 if layer.high_ms is None else layer.high_ms - layer.delta_ms for layer in layers)
    chart.figure["data"][0]["error_x"] = {"array": widths, "color": GREY, "thickness": 1.5}
    return chart


def impacts(layers: Sequence[LayerError]) -> Chart:
    """Draws each layer's impact on the outputs. The bar of a NaN is red, and as long as the longest other."""
    longest = max((layer.impact for layer in layers if layer.impact < INFINITE), default=1.0)
    return _bar_chart(
        "Layers by impact",
        names=[layer.name for layer in layers],
        values=[100 * min(layer.impact, longest) for layer in layers],
        notes=[
            f"{layer.type}, impact {error_text(layer.impact)}, own error {error_text(layer.own_error)}"
            for layer in layers
        ],
        colours=[RED if layer.impact == INFINITE else BLUE for layer in layers],
        axis_title="the outputs' error from it alone, %",
    )


def roofline(layers: Sequence[LayerBound], peaks: DevicePeaks) -> Chart | None:
    """Draws the layers under a device's matrix and vector rooflines. Returns None if no layer has a cost."""
    layers = [layer for layer in layers if layer.flops and layer.bytes and layer.measured_ms]
    if not layers:
        return None
    intensities = [layer.flops / layer.bytes for layer in layers]
    longest_ms = max(layer.measured_ms for layer in layers)
    points = {
        "x": _rounded(intensities),
        "y": _rounded(layer.flops / layer.measured_ms / 1e6 for layer in layers),
        "text": [_label(f"{layer.name}: {t.number(layer.measured_ms)} ms") for layer in layers],
        "marker": {
            "color": BLUE,
            "opacity": 0.75,
            "size": [round(6 + 14 * math.sqrt(layer.measured_ms / longest_ms)) for layer in layers],
        },
        "mode": "markers",
        "name": "layers, sized by time",
    }
    traces: list[Json] = [points]
    for kind, rates, colour in ("matrix", peaks.matrix_gflops, ORANGE), ("vector", peaks.vector_gflops, GREY):
        peak = max(rates.values())
        knee = peak / peaks.bandwidth_gb_s
        x = [min(*intensities, knee) / 2, knee, max(*intensities, knee) * 2]
        y = [min(intensity * peaks.bandwidth_gb_s, peak) for intensity in x]
        traces.append(_line(_rounded(x), _rounded(y), f"{kind} roof", colour))
    xaxis, yaxis = (
        _log_axis(title, (value for trace in traces for value in trace[name]))
        for name, title in (("x", "FLOP for each byte"), ("y", "GFLOP/s"))
    )
    return _chart("Roofline", traces, xaxis=xaxis, yaxis=yaxis, showlegend=True, height=360)


def intervals(comparison: Comparison, limit: int) -> Chart | None:
    """Draws each cell's change, with its confidence interval, against the margin. Returns None if none has one."""
    cells = [(cell, cell.ratio) for cell in comparison.cells if cell.ratio][:limit]
    if not cells:
        return None
    traces = [
        {
            "x": [100 * (ratio - 1)],
            "y": [row],
            "error_x": {
                "array": [100 * ((cell.high or ratio) - ratio)],
                "arrayminus": [100 * (ratio - (cell.low or ratio))],
                "symmetric": False,
            },
            "marker": {"color": VERDICT_COLOURS.get(cell.verdict, GREY), "size": 9},
            "hovertext": _label(verdict_text(cell, comparison.state)),
            "hoverinfo": "text",
            "mode": "markers",
        }
        for row, (cell, ratio) in enumerate(cells)
    ]
    margin = 100 * comparison.margin
    return _chart(
        "Intervals against the margin",
        traces,
        len(cells) + 1,
        xaxis=_axis("B against A; more is worse", ticksuffix="%", zeroline=False),
        yaxis=_name_axis([where(cell) for cell, _ in cells]),
        shapes=[_vertical_line(0), _vertical_line(margin, "dash")],
        annotations=[_top_annotation(margin, f"margin {margin:g}%")],
        margin={"t": 24},
    )


def error_by_depth(tensors: Sequence[ValueDiff]) -> Chart:
    """Draws each tensor's largest error in graph order. A tensor that is out of tolerance is red."""
    errors = [tensor.max_abs or 0 for tensor in tensors]
    depths = list(range(1, len(tensors) + 1))
    trace = {
        **_line(depths, _rounded(errors), "", GREY, mode="lines+markers", hoverinfo="text+y"),
        "marker": {"color": [RED if tensor.ok is False else BLUE for tensor in tensors], "size": 7},
        "text": [_label(tensor.name) for tensor in tensors],
    }
    xaxis = _axis("tensors, in graph order", dtick=1 if len(tensors) < 12 else None)
    return _chart("Error by depth", [trace], xaxis=xaxis, yaxis=_axis("largest error", errors, rangemode="tozero"))


def history(series: Series) -> Chart:
    """Draws a series with its steps. The jobs are evenly spaced, and not by date, since they come in bursts."""
    entries = series.entries
    jobs = [entry.job for entry in entries]
    notes = [_label(t.join(" ", entry.created_at, entry.job[:8], t.labels(entry.tags))) for entry in entries]
    values = _rounded(entry.value for entry in entries)
    trace = _line(list(range(len(jobs))), values, "", BLUE, mode="lines+markers", text=notes, hoverinfo="text+y")
    steps = [(jobs.index(step.job) - 0.5, step) for step in series.steps]
    ticks = list(range(0, len(jobs), len(jobs) // 5 + 1))
    return _chart(
        "History",
        [trace],
        xaxis={"tickvals": ticks, "ticktext": [entries[tick].created_at[:10] for tick in ticks], "zeroline": False},
        yaxis=_axis(series.unit, rangemode="tozero"),
        height=240,
        shapes=[_vertical_line(x, "dash") for x, _ in steps],
        annotations=[_top_annotation(x, t.change(step.ratio)) for x, step in steps],
        margin={"t": 24},
    )
