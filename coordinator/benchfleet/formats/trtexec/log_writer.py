"""Writes a run of any engine as trtexec would print it, with every line that 8.2 has, so that scripts can parse it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchfleet_protocol.util.text import escape_control_chars
from benchfleet_protocol.util.units import format_shape

from ...analysis.summary import percentile_rank
from ...results import LayerTime, Run, Stats, Summary, Trace
from . import labels, outputs, times
from .layers import Layers

Lines = Iterator[str]

_WARNINGS = {
    "enqueue_bound": "Throughput may be bound by Enqueue Time.",
    "h2d_bound": "Throughput may be bound by host-to-device transfers.",
    "d2h_bound": "Throughput may be bound by device-to-host transfers.",
    "multiple_streams": "Multiple inference streams were used.",
    "unstable": "GPU compute time is unstable, with coefficient of variance = {cv:.6g}%.",
}
_EXPLANATIONS = {
    "Total Host Walltime": "from the start of the first measured query to the end of the last.",
    "GPU Compute Time": "how long the device worked on one query, without its copies.",
    "Total GPU Compute Time": "that of all queries together. Far below the wall time, it means that the device waited.",
    "Throughput": "queries over the wall time. A query is a whole batch, so multiply by the batch for samples.",
    "Enqueue Time": "how long the host took to hand a query over. Near the compute time, the host sets the pace.",
    "H2D Latency": "how long a query's inputs took to reach the device; 0 if nothing was copied.",
    "D2H Latency": "how long its outputs took to come back; 0 if nothing was copied.",
    "Latency": "both copies and the compute time together: what one query costs when it need not queue.",
    "End-to-End Host Latency": "from a query's first copy to the end of its last, with its wait behind the one before.",
}


@dataclass(frozen=True)
class Report:
    """What a log shows besides the run's own result, and which of its sections are printed."""

    created_at: str
    command: str | None = None
    trace: Trace | None = None
    avg_runs: int = 10
    percentiles: Sequence[float] = (90, 95, 99)
    verbose: bool = False
    summary: bool = True
    profile: bool = True
    layers: Layers | None = None
    tensors: Mapping[str, Mapping[str, NDArray[Any]]] = field(default_factory=dict)  # under "Input" and "Output"
    profiles: Sequence[Mapping[str, list[list[int]]]] = ()  # each input's least, usual and greatest shape


def banner(state: str, command: str | None, version: str | None = None) -> str:
    """Returns a log's first or last line. `state` is RUNNING, PASSED or FAILED."""
    tag = ""
    if parts := re.match(r"(\d+)\.(\d+)\.(\d+)", version or ""):
        major, minor, patch = map(int, parts.groups())
        minor_digits = 2 if major > 9 else 1
        tag = f" [TensorRT v{major}{minor:0{minor_digits}}{patch:02}]"
    return escape_control_chars(f"&&&& {state} TensorRT.trtexec{tag}" + (f" # {command}" if command else "")) + "\n"


def write(run: Run, report: Report) -> Lines:
    """Yields the lines of a run's log."""
    command = report.command or run.conditions.get("command")
    version = run.conditions.get("engine_version") if run.engine == "tensorrt" else None
    stamp = re.sub(r"(\d+)-(\d+)-(\d+)T(.*)Z", r"\2/\3/\1-\4", report.created_at)
    yield banner("RUNNING", command, version)
    for line in _body(run, report):
        prefix = "" if line.startswith("[+] ") else f"[{stamp}] {line[:4]}"  # [+] goes on from the line before
        yield prefix + escape_control_chars(line[4:]) + "\n"
    yield banner("PASSED" if run.state == "succeeded" else "FAILED", command, version)


def _body(run: Run, report: Report) -> Lines:
    """Yields the lines between the banners, each with its level, such as `[I] `, before it."""
    yield from (f"[I] {line}" for line in _prolog(run, report))
    if run.state != "succeeded":
        yield f"[E] {run.error.message if run.error else f'the run is {run.state}'}"
        return
    for index, profile in enumerate(report.profiles):
        for name, shapes in profile.items():
            least, usual, most = map(format_shape, shapes)
            yield f"[I] Model input {name} (profile {index}): min={least}, opt={usual}, max={most}"
    if report.layers:
        yield from _layers(report.layers)
    if run.summary and report.summary:
        yield from (f"[I] {line}" for line in _timing(run, run.summary, report))
    cv = run.summary and (run.summary.compute_ms or run.summary.latency_ms).cv_percent
    for warning in run.warnings if report.summary else []:
        yield f"[W] * {_WARNINGS.get(warning.code, '[{code}]').format(cv=cv, code=warning.code)} {warning.message}"
    if run.summary and report.summary:
        yield "[I] Explanations of the performance metrics are printed in the verbose logs."
        if report.verbose:
            yield "[V] === Explanations of the performance metrics ==="
            yield from (f"[V] {label}: {meaning}" for label, meaning in _EXPLANATIONS.items())
        yield "[I] "
    for role, tensors in report.tensors.items():
        yield f"[I] {role} Tensors:"
        for name, values in tensors.items():
            yield from (f"[I] {name}: ({outputs.dimensions(values)})", "[I] " + " ".join(outputs.words(values)))
    if run.profile and report.profile:
        yield from (f"[I] {line}" for line in _profile(run.profile, run.conditions["profile_iterations"]))


def _prolog(run: Run, report: Report) -> Lines:
    """Yields the options and the device's properties, as far as the run's conditions have them."""
    conditions, timing = run.conditions, run.conditions.get("timing", {})
    if precision := conditions.get("precision") or "+".join(
        dict.fromkeys(["fp32", *conditions["build"]["precision"]] if "build" in conditions else [])
    ):
        yield from ("=== Build Options ===", f"Precision: {precision.upper() if 'build' in conditions else precision}")
    yield from ("=== Inference Options ===", f"Batch: {conditions.get('implicit_batch', 'Explicit')}")
    if "iterations" in timing:
        yield f"Iterations: {-(-timing['iterations'] // timing.get('streams', 1))}"
    if "duration_s" in timing:
        yield f"Duration: {timing['duration_s']:g}s (+ {1000 * timing.get('warmup_s', 0):g}ms warm up)"
    if "idle_s" in timing:
        yield f"Idle time: {1000 * timing['idle_s']:g}ms"
    if "streams" in timing:
        yield f"Streams: {timing['streams']}"
    switches = {"ExposeDMA": timing["in_flight"] == 1} if "in_flight" in timing else {}
    switches |= {label: timing[key] for label, key in labels.SWITCHES.items() if key in timing}
    yield from (f"{label}: {'Enabled' if on else 'Disabled'}" for label, on in switches.items())
    yield from ("=== Reporting Options ===", f"Verbose: {'Enabled' if report.verbose else 'Disabled'}")
    yield f"Averages: {report.avg_runs} inferences"
    yield f"Percentiles: {','.join(f'{percent:g}' for percent in report.percentiles)}"
    yield from ("", "=== Device Information ===", f"Fleet Device: {run.device}")
    yield from (
        f"{label}: {conditions[key]}{unit}" for label, (key, unit) in labels.DEVICE.items() if key in conditions
    )
    yield ""
    if run.engine != "tensorrt":
        yield f"{labels.OTHER_ENGINE}: {run.engine} {conditions.get('engine_version', '')}".rstrip()
    elif "engine_version" in conditions:
        yield f"TensorRT version: {conditions['engine_version']}"
    for name, label in {name: label for label, name in reversed(labels.METRICS.items())}.items():
        if name in run.metrics:
            yield f"{label} {run.metrics[name].value:.6g} sec."
    for name, shape in conditions.get("shapes", {}).items():
        yield f"Created input binding for {name} with dimensions {'x'.join(map(str, shape))}"


def _layers(layers: Layers) -> Lines:
    yield from ("[I] Layer Information:", "[I] Layers:")
    for layer in layers["Layers"]:
        yield (
            f"[+] {layer}"
            if isinstance(layer, str)
            else f"[+] Name: {layer['Name']}, LayerType: {layer.get('LayerType')}"
        )
    if isinstance(layers.get("Bindings"), list):
        yield from ("[+] ", "[+] Bindings:", *(f"[+] {name}" for name in layers["Bindings"]))


def _timing(run: Run, summary: Summary, report: Report) -> Lines:
    batch, warmup_s = run.conditions.get("implicit_batch", 1), run.conditions.get("timing", {}).get("warmup_s")
    yield "Starting inference"
    if summary.iterations is not None:
        if summary.warmup_iterations is not None and warmup_s is not None:
            yield f"Warmup completed {summary.warmup_iterations * batch} queries over {1000 * warmup_s:g} ms"
        yield f"Timing trace has {summary.iterations * batch} queries over {summary.walltime_s:.6g} s"
    columns = _columns(report.trace) if report.trace else {}
    if report.trace and "host" in report.trace.start_ns:  # as in the times
        total_s = float(columns["compute_ms"].sum()) / 1000
        summary = replace(summary, compute_ms=summary.latency_ms, h2d_ms=None, d2h_ms=None, total_compute_s=total_s)
    if columns:
        yield from ("", "=== Trace details ===", f"Trace averages of {report.avg_runs} runs:")
        yield from _averages(columns, report.avg_runs)
    yield from ("", "=== Performance summary ===", f"Throughput: {(summary.throughput_qps or 0) * batch:.6g} qps")
    for label, phase in labels.PHASES.items():
        # What another engine did not measure is 0, as trtexec's copies are without transfers.
        if stats := getattr(summary, phase) or (columns and Stats(0, 0, 0, 0, 0, 0, 0, None)):
            yield f"{label}: {_stats(stats, columns.get(phase), report.percentiles)}"
    yield f"Total Host Walltime: {summary.walltime_s:.6g} s"
    yield f"Total GPU Compute Time: {summary.total_compute_s:.6g} s"


def _columns(trace: Trace) -> dict[str, NDArray[np.float64]]:
    """Returns the milliseconds of each phase of the measured queries."""
    completed = times.complete(trace, 0)
    columns = {f"{phase}_ms": durations for phase, durations in completed.duration_ns.items()}
    columns["end_to_end_ms"] = completed.start_ns["d2h"] + completed.duration_ns["d2h"] - completed.start_ns["h2d"]
    return {
        "latency_ms": trace.latency_ms,
        **{phase: values_ns[trace.warmup :] / 1e6 for phase, values_ns in columns.items()},
    }


def _averages(columns: dict[str, NDArray[np.float64]], runs: int) -> Lines:
    groups = len(columns["compute_ms"]) // runs
    phases = "compute_ms", "latency_ms", "end_to_end_ms", "enqueue_ms"
    means = (columns[phase][: groups * runs].reshape(groups, runs).mean(axis=1) for phase in phases)
    for compute, latency, end_to_end, enqueue in zip(*means, strict=True):
        yield (
            f"Average on {runs} runs - GPU latency: {compute:.6g} ms - Host latency: {latency:.6g} ms "
            f"(end to end {end_to_end:.6g} ms, enqueue {enqueue:.6g} ms)"
        )


def _stats(stats: Stats, values: NDArray[np.float64] | None, percentiles: Sequence[float]) -> str:
    by_name = {"min": stats.min, "max": stats.max, "mean": stats.mean, "median": stats.median}
    ordered = None if values is None else np.sort(values)
    for percent in percentiles:
        ranked = None if ordered is None else ordered[percentile_rank(percent, len(ordered))]
        by_name[f"percentile({percent:g}%)"] = getattr(stats, f"p{percent:g}", ranked)
    return ", ".join(f"{name} = {value:.6g} ms" for name, value in by_name.items() if value is not None)


def _profile(layers: list[LayerTime], count: int) -> Lines:
    medians = [layer.median_ms for layer in layers if layer.median_ms is not None]
    sums = sum(layer.total_ms for layer in layers), sum(layer.mean_ms for layer in layers)
    yield from ("", f"=== Profile ({count} iterations ) ===")
    median_title = "   Median(ms)" if medians else ""
    yield f"   Time(ms)     Avg.(ms){median_title}   Time(%)   Layer"
    for layer in [*layers, LayerTime("Total", *sums, sum(medians), 100)]:
        median = f"{layer.median_ms or 0:13.4f}" if medians else ""
        yield f"{layer.total_ms:11.2f} {layer.mean_ms:12.4f}{median} {layer.percent:9.1f}   {layer.name or '(unnamed)'}"
    yield ""
