"""Figures for Plotly. Their common style is in static/page.js."""

import html
import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

from benchfleet_protocol.util.text import escape_control_chars

from ...analysis.diff_values import INFINITE
from ...analysis.downsample import DownsampledTrace
from ...results import Cell, LayerTime, Spread, Stats
from ...results.comparison import Comparison, LayerChange
from ...results.diff import ValueDiff
from ...results.explanation import LayerError
from ...results.graphs import DevicePeaks, LayerBound
from ...results.history import Series
from .. import text as t
from ..comparisons import answer, percent, where
from ..explanations import error
from .parts import Chart

# Each can be read on white and on the dark background, and told apart by the colour-blind.
BLUE, ORANGE, GREEN, RED, GREY = "#3987e5", "#d9822b", "#1a9e77", "#e0524d", "#8a919c"
Json = dict[str, Any]


def label(text: object, most: int = 200) -> str:
    """Plotly takes some tags in its texts for markup."""
    safe = escape_control_chars(str(text))
    return html.escape(safe if len(safe) <= most else "…" + safe[1 - most :], quote=False)


def _short(values: Iterable[float]) -> list[float]:
    return [float(f"{value:.5g}") for value in values]


def _axis(title: str, values: Sequence[float] = (), **more: Any) -> Json:
    """Logarithmic for values that are far apart."""
    wide = values and min(values) > 0 and max(values) > 30 * min(values)
    return {"title": {"text": label(title) + " (log)" * bool(wide)}, **({"type": "log"} if wide else {}), **more}


def _rows(names: Sequence[str]) -> Json:
    """By number, since names may repeat."""
    ticks = {"tickvals": list(range(len(names))), "ticktext": [label(name, 34) for name in names]}
    return {**ticks, "range": [len(names) - 0.5, -0.5], "showgrid": False, "zeroline": False, "fixedrange": True}


def _chart(title: str, data: list[Json], rows: int = 0, **layout: Any) -> Chart:
    return Chart(title, {"data": data, "layout": {"height": 70 + 28 * rows if rows else 300, **layout}})


def _line(x: Any, y: Any, name: str, colour: str, **more: Any) -> Json:
    return {"x": x, "y": y, "name": name, "mode": "lines", "line": {"color": colour, "width": 1.5}, **more}


def _upright(at: float, dash: str = "solid") -> Json:
    return {
        "type": "line",
        "x0": at,
        "x1": at,
        "yref": "paper",
        "y0": 0,
        "y1": 1,
        "line": {"color": GREY, "width": 1, "dash": dash},
    }


def heat_map(figures: Sequence[tuple[Cell, Spread]], unit: str, higher_is_better: bool) -> Chart:
    """The longer side goes down the page."""
    values = {(t.point(cell.case, cell.params), str(cell.device)): each.median for cell, each in figures}
    points, devices = (list(dict.fromkeys(key[side] for key in values)) for side in (0, 1))
    best: dict[str, float] = {}
    for (point, _), value in values.items():
        among = point if devices[1:] else ""
        best[among] = (max if higher_is_better else min)(value, best.get(among, value))

    def behind(key: tuple[str, str]) -> float | None:
        own, first = values.get(key, 0), best[key[0] if devices[1:] else ""]
        return round(abs(math.log2(own / first)), 3) if own > 0 and first > 0 else None

    turned = len(devices) > len(points)
    down, across = (devices, points) if turned else (points, devices)
    keys = [[(each, row) if turned else (row, each) for each in across] for row in down]
    shades = [[behind(key) for key in row] for row in keys]
    trace = {
        "type": "heatmap",
        "z": shades,
        "zmin": 0,
        "zmax": max(1, *(each or 0 for row in shades for each in row)),
        "text": [[t.number(values[key]) if key in values else "" for key in row] for row in keys],
        "hovertext": [[label(f"{' '.join(key)}: {t.number(values.get(key))} {unit}") for key in row] for row in keys],
        "hoverinfo": "text",
        "texttemplate": "%{text}" if len(across) <= 12 else "",
        "textfont": {"color": "#16191d", "size": 12},
        "colorscale": [[0, "#dcebfb"], [0.5, "#f7d9a8"], [1, "#ef8a62"]],
        "showscale": False,
        "xgap": 2,
        "ygap": 2,
    }
    columns = {**_rows(across), "range": [-0.5, len(across) - 0.5], "side": "top"}
    return _chart("Devices by points", [trace], len(down), xaxis=columns, yaxis=_rows(down))


def boxes(named: Sequence[tuple[str, Stats, DownsampledTrace]]) -> Chart:
    at, stats = list(range(len(named))), [each for _, each, _ in named]
    box = {
        "type": "box",
        "orientation": "h",
        "y": at,
        "lowerfence": _short(each.min for each in stats),
        "q1": _short(each.quartiles_ms[0] for *_, each in named),
        "median": _short(each.median for each in stats),
        "q3": _short(each.quartiles_ms[1] for *_, each in named),
        "upperfence": _short(each.p99 or each.max for each in stats),
        "line": {"color": BLUE, "width": 1.5},
        "name": "least to p99",
        "hoverinfo": "x",
    }
    slowest = _short(each.max for each in stats)
    marks = {"x": slowest, "y": at, "mode": "markers", "marker": {"color": ORANGE}, "name": "slowest", "hoverinfo": "x"}
    axis = _axis("latency, ms", [*slowest, *(each.min for each in stats)])
    return _chart("Latency distributions", [box, marks], len(at), xaxis=axis, yaxis=_rows([each[0] for each in named]))


def trade_off(cells: Sequence[Cell]) -> Chart:
    by_samples = all(cell.samples_per_s for cell in cells)
    traces: dict[str | None, Json] = {}
    names = {label(t.point(cell.case, cell.params)): False for cell in cells}
    for cell in cells:
        rate = cell.samples_per_s if by_samples else cell.throughput_qps
        assert cell.latency_ms and rate
        empty = {
            "x": [],
            "y": [],
            "text": [],
            "hovertext": [],
            "marker": {"symbol": [], "size": 10},
            "name": label(cell.device, 34),
        }
        trace = traces.setdefault(
            cell.device, {**empty, "mode": "markers+text", "textposition": "top center", "cliponaxis": False}
        )
        trace["x"] += _short([cell.latency_ms.median])
        trace["y"] += _short([rate.median])
        trace["hovertext"].append(name := label(t.point(cell.case, cell.params)))
        trace["text"].append(name if len(names) <= 8 and not names[name] else "")  # each once, or they would overlap
        names[name] = True
        trace["marker"]["symbol"].append("circle" if cell.pareto_optimal else "circle-open")
    data = list(traces.values())
    x, y = ([value for trace in data for value in trace[side]] for side in "xy")
    axes = (
        _axis("median latency, ms", x, rangemode="tozero"),
        _axis(f"{'samples' if by_samples else 'queries'} a second", y, rangemode="tozero"),
    )
    return _chart(
        "Latency against throughput", data, xaxis=axes[0], yaxis=axes[1], showlegend=1 < len(data) <= 12, height=360
    )


def histogram(found: DownsampledTrace) -> Chart:
    edges = found.edges_ms
    middles = [float(f"{(low + high) / 2:.7g}") for low, high in pairwise(edges)]
    bars = {"type": "bar", "x": middles, "y": found.counts, "marker": {"color": BLUE}, "hoverinfo": "x+y"}
    return _chart(
        "Distribution", [bars], xaxis=_axis("latency, ms"), yaxis=_axis("iterations"), bargap=0.08, height=220
    )


def over_time(found: DownsampledTrace) -> Chart:
    times, slowest = [round(each, 5) for each in found.time_s], _short(found.max_ms)
    data = [_line(times, slowest, "slowest" if found.max_ms != found.median_ms else "latency", ORANGE)]
    if found.response_ms:
        data.insert(0, _line(times, _short(found.response_ms), "response", RED))
    if found.max_ms != found.median_ms:
        data.append(_line(times, _short(found.median_ms), "median", BLUE))
    else:
        data[-1]["line"]["color"] = BLUE
    height = 220 + 100 * len(found.readings)
    values = [value for trace in data for value in trace["y"]]
    layout: Json = {"yaxis": _axis("latency, ms", values, domain=[1 - 220 / height, 1], rangemode="tozero")}
    for number, (name, (x, y)) in enumerate(found.readings.items(), 2):
        data.append(_line(_short(x), _short(y), name, GREEN, yaxis=f"y{number}", showlegend=False))
        bottom = 100 * (len(found.readings) + 1 - number)
        layout[f"yaxis{number}"] = _axis(name, domain=[bottom / height, (bottom + 80) / height])
    seconds = _axis("seconds", anchor=f"y{len(layout)}".replace("y1", "y"))
    return _chart("Over time", data, **layout, xaxis=seconds, height=height + 70, showlegend=True)


def _bars(title: str, names: list[str], values: list[float], notes: list[str], colours: Any, unit: str) -> Chart:
    bars = {
        "type": "bar",
        "orientation": "h",
        "x": _short(values),
        "marker": {"color": colours},
        "hovertext": [label(f"{name}: {note}", 400) for name, note in zip(names, notes, strict=True)],
        "hoverinfo": "text",
    }
    return _chart(title, [bars], len(names), xaxis=_axis(unit), yaxis=_rows(names))


def layers(slowest: Sequence[LayerTime]) -> Chart:
    notes = [f"{each.type or ''} {t.number(each.mean_ms)} ms, {each.percent:.1f}%" for each in slowest]
    return _bars(
        "Slowest layers", [each.name for each in slowest], [each.mean_ms for each in slowest], notes, BLUE, "mean, ms"
    )


def layer_changes(changes: Sequence[LayerChange]) -> Chart:
    notes = [f"{t.number(each.a_ms)} to {t.number(each.b_ms)} ms" for each in changes]
    colours = [GREY if not each.is_significant else RED if each.delta_ms > 0 else GREEN for each in changes]
    names, deltas = [each.name for each in changes], [each.delta_ms for each in changes]
    chart = _bars("Layer time changes", names, deltas, notes, colours, "B less A, ms")
    widths = _short(0 if each.high_ms is None else each.high_ms - each.delta_ms for each in changes)
    chart.figure["data"][0]["error_x"] = {"array": widths, "color": GREY, "thickness": 1.5}
    return chart


def impacts(layers: Sequence[LayerError]) -> Chart:
    """A NaN's bar is as long as the longest."""
    longest = max((each.impact for each in layers if each.impact < INFINITE), default=1.0)
    notes = [f"{each.type}, impact {error(each.impact)}, own error {error(each.own_error)}" for each in layers]
    values, colours = (
        [100 * min(each.impact, longest) for each in layers],
        [RED if each.impact == INFINITE else BLUE for each in layers],
    )
    return _bars(
        "Layers by impact",
        [each.name for each in layers],
        values,
        notes,
        colours,
        "the outputs' error from it alone, %",
    )


def roofline(roofs: Sequence[LayerBound], ceilings: DevicePeaks) -> Chart | None:
    known = [(each, each.flops, each.bytes) for each in roofs if each.flops and each.bytes and each.measured_ms]
    if not known:
        return None
    x, longest = [flops / size for _, flops, size in known], max(each.measured_ms for each, *_ in known)
    points = {
        "x": _short(x),
        "y": _short(flops / each.measured_ms / 1e6 for each, flops, _ in known),
        "text": [label(f"{each.name}: {t.number(each.measured_ms)} ms") for each, *_ in known],
        "marker": {
            "color": BLUE,
            "opacity": 0.75,
            "size": [round(6 + 14 * math.sqrt(each.measured_ms / longest)) for each, *_ in known],
        },
        "mode": "markers",
        "name": "layers, sized by time",
    }
    data = [points]
    for kind, rates, colour in ("matrix", ceilings.matrix_gflops, ORANGE), ("vector", ceilings.vector_gflops, GREY):
        knee = (peak := max(rates.values())) / ceilings.bandwidth_gb_s
        along = [min(*x, knee) / 2, knee, max(*x, knee) * 2]
        data.append(
            _line(
                _short(along),
                _short(min(each * ceilings.bandwidth_gb_s, peak) for each in along),
                f"{kind} roof",
                colour,
            )
        )
    axes = _axis("FLOP for each byte", type="log"), _axis("GFLOP/s", type="log")
    return _chart("Roofline", data, xaxis=axes[0], yaxis=axes[1], showlegend=True, height=360)


def intervals(comparison: Comparison, most: int) -> Chart | None:
    cells = [(cell, cell.ratio) for cell in comparison.cells if cell.ratio][:most]
    colours = {"pass": GREEN, "slower": RED, "inconclusive": ORANGE}
    data = [
        {
            "x": [100 * (ratio - 1)],
            "y": [at],
            "error_x": {
                "array": [100 * ((cell.high or ratio) - ratio)],
                "arrayminus": [100 * (ratio - (cell.low or ratio))],
                "symmetric": False,
            },
            "marker": {"color": colours[cell.verdict], "size": 9},
            "hovertext": label(answer(cell)),
            "hoverinfo": "text",
            "mode": "markers",
        }
        for at, (cell, ratio) in enumerate(cells)
    ]
    margin = 100 * comparison.margin
    said = {
        "x": margin,
        "yref": "paper",
        "y": 1,
        "yanchor": "bottom",
        "text": f"margin {margin:g}%",
        "showarrow": False,
    }
    layout = {"shapes": [_upright(0), _upright(margin, "dash")], "annotations": [said], "margin": {"t": 24}}
    axes = (
        _axis("B against A; more is worse", ticksuffix="%", zeroline=False),
        _rows([where(cell) for cell, _ in cells]),
    )
    return (
        _chart("Intervals against the margin", data, len(cells) + 1, xaxis=axes[0], yaxis=axes[1], **layout)
        if cells
        else None
    )


def error_by_depth(values: Sequence[ValueDiff]) -> Chart:
    errors = [each.max_abs or 0 for each in values]
    trace = {
        **_line(list(range(1, len(values) + 1)), _short(errors), "", GREY, mode="lines+markers", hoverinfo="text+y"),
        "marker": {"color": [RED if each.ok is False else BLUE for each in values], "size": 7},
        "text": [label(each.name) for each in values],
    }
    depth = _axis("tensors, in graph order", dtick=1 if len(values) < 12 else None)
    return _chart("Error by depth", [trace], xaxis=depth, yaxis=_axis("largest error", errors, rangemode="tozero"))


def history(series: Series) -> Chart:
    """Evenly spaced, since jobs come in bursts."""
    jobs = [entry.job for entry in series.entries]
    notes = [
        label(" ".join([each.created_at, each.job[:8], *(f"{k}={v}" for k, v in each.tags.items())]))
        for each in series.entries
    ]
    values = _short(each.value for each in series.entries)
    trace = _line(list(range(len(jobs))), values, "", BLUE, mode="lines+markers", text=notes, hoverinfo="text+y")
    steps = [(jobs.index(step.job) - 0.5, step) for step in series.steps]
    said = [
        {"x": at, "yref": "paper", "y": 1, "yanchor": "bottom", "text": percent(step.ratio), "showarrow": False}
        for at, step in steps
    ]
    marked = list(range(0, len(jobs), len(jobs) // 5 + 1))
    dates = {"tickvals": marked, "ticktext": [series.entries[at].created_at[:10] for at in marked], "zeroline": False}
    layout: Json = {"shapes": [_upright(at, "dash") for at, _ in steps], "annotations": said, "margin": {"t": 24}}
    return _chart("History", [trace], xaxis=dates, yaxis=_axis(series.unit, rangemode="tozero"), height=240, **layout)
