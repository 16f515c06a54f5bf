"""Reads the records that every engine with a timing loop writes."""

from typing import Any

import numpy as np

from benchfleet_protocol.journal import Journal
from benchfleet_protocol.messages import DeviceId
from benchfleet_protocol.util.units import shared_batch

from ..analysis import drift, generation, telemetry
from ..analysis.launch_length import JITTER, OVERHEAD
from ..analysis.samples import accuracy, shifted_labels
from ..analysis.summary import histogram, jitter_percent, layer_times, summarise
from ..analysis.warnings import (
    UNSTABLE_ON_ACCELERATOR,
    UNSTABLE_ON_CPU,
    UNSTABLE_ON_GPU,
    host_bound,
    non_finite_warning,
    timing_warnings,
)
from ..results import Metric, RunError, RunResult, RunWarning
from . import tensors
from .dtypes import PACKED_BITS
from .readers import Tensors, read_answers, read_profile, read_sensor_readings, read_settings, read_trace

_UNSTABLE_ABOVE = {"cpu": UNSTABLE_ON_CPU, "cuda": UNSTABLE_ON_GPU, "dla": UNSTABLE_ON_GPU}  # by kind of device


def conditions(journal: Journal) -> dict[str, Any]:
    """Returns the run's conditions: the agent's, then the plan's, then those that were recorded while it ran."""
    merged = {**journal.attempt.conditions, **read_settings(journal).analysis.conditions}
    for entry in journal.entries:
        if entry.header["kind"] == "conditions" or entry.header.get("during") == "timing":
            merged.update(entry.header["values"])
    return merged


def metrics(journal: Journal) -> dict[str, Metric]:
    """Returns the metrics that the runner recorded, by name."""
    headers = journal.headers("metric")
    return {header["name"]: Metric(header["value"], header["unit"], header["better"]) for header in headers}


def recorded_warnings(journal: Journal) -> list[RunWarning]:
    """Returns the warnings that the agent and the runner wrote."""
    return [RunWarning(header["code"], header["message"]) for header in journal.headers("warning")]


def warnings(journal: Journal) -> list[RunWarning]:
    """Returns the plan's warnings and the recorded ones, and adds one if the device did not cool in time."""
    run_warnings = [*read_settings(journal).analysis.warnings, *recorded_warnings(journal)]
    run_conditions = conditions(journal)
    target_c = run_conditions.get("cool_to_c")
    if target_c is not None and (start_c := run_conditions["start_temperature_c"]) > target_c:
        message = f"After {run_conditions['cooling_s']:g} s the device was still at {start_c:g} C, not {target_c:g}"
        run_warnings.append(RunWarning("not_cooled", f"{message}. Raise timing.cool_to or timing.cool_timeout."))
    return run_warnings


def _overhead_s(journal: Journal, measured_s: float, run_metrics: dict[str, Metric]) -> float:
    """Returns what an attempt took besides measuring and building, since later ones find the engine in the cache."""
    load_s, build_s = (run_metrics[name].value if name in run_metrics else 0 for name in ("load_s", "build_s"))
    elapsed_s = journal.entries[-1].header.get("elapsed_s", 0)  # which an older agent does not tell
    return float(max(elapsed_s - measured_s - build_s, read_settings(journal).timing.warmup_s + load_s, 0))


def interpret(journal: Journal) -> RunResult:
    """Builds a run's result from the records of its timing, data and profile passes."""
    trace = read_trace(journal)
    if trace is None or not len(trace.latency_ms):
        return RunResult(error=RunError("job", "the runner measured nothing"))
    settings = read_settings(journal)
    analysis = settings.analysis
    run_conditions = conditions(journal)
    # A model that declares nothing leaves its shapes to the runner.
    batch = analysis.batch if "shapes" in analysis.conditions else shared_batch(run_conditions.get("shapes", {}))
    summary = summarise(trace, batch)
    outputs = Tensors(journal, ("output",))
    for name, expected in (analysis.known_outputs or {}).items():
        if outputs[name].ravel().tolist() != expected:
            return RunResult(error=RunError("job", f"the output {name} does not have its known values"))

    readings = read_sensor_readings(journal)
    starts, ends = trace.span_ns
    sensed = telemetry.assess(readings, (starts[trace.warmup], ends[-1]), summary.throughput_qps)
    if analysis.known_outputs:
        sensed.conditions["known_output"] = True
    run_metrics = metrics(journal)
    if analysis.pilot:
        run_metrics[JITTER] = Metric(jitter_percent(trace.latency_ms), "%", "lower")
        run_metrics[OVERHEAD] = Metric(_overhead_s(journal, summary.walltime_s or 0, run_metrics), "s", "lower")
    run_warnings = [*warnings(journal), *check_outputs(outputs), *sensed.warnings]
    unstable_above = analysis.unstable_above
    if unstable_above is None:
        unstable_above = _UNSTABLE_ABOVE.get(DeviceId("", journal.attempt.device).kind, UNSTABLE_ON_ACCELERATOR)
    run_warnings += timing_warnings(summary, trace, unstable_above, run_conditions["timing"].get("streams", 1))
    run_warnings += host_bound(trace, run_conditions["timing"])
    if over_time := drift.time_windows(trace, readings):
        sensed.conditions["watched_for"].append("drift")
        run_warnings += drift.drift(over_time)
    if trace.pace:
        sensed.conditions["watched_for"].append("missed_deadlines")
    run_warnings += _check_sample_outputs(journal)
    if (data := settings.engine.get("data")) and (data["labels"] or data["label_array"]):
        try:
            run_metrics = accuracy(read_answers(journal), data["output"]) | run_metrics
        except ValueError as error:
            return RunResult(error=RunError("job", str(error), bad_input=True))
        run_warnings += shifted_labels(read_answers(journal), data["output"])

    generated = None
    if trace.token_ns is not None:
        prompt_tokens = settings.engine["generate"]["prompt_tokens"]
        generated = generation.summarise(trace.token_ns[trace.warmup :], prompt_tokens, outputs["tokens"])
        if energy := sensed.metrics.get("energy_per_inference_mj"):
            sensed.metrics["energy_per_token_mj"] = Metric(energy.value / outputs["tokens"].size, "mJ", "lower")

    profile = None
    if settings.collect.profile:
        measured = read_profile(journal)
        profile = layer_times(*measured) if measured else []
        sensed.conditions["profile_iterations"] = measured[1].shape[1] if measured else 0
    if profile is not None and "profile_latency_ms" in run_metrics:
        # This uses the profile pass's own latency, since the timing pass's differs by noise and the profiler's cost.
        unaccounted = run_metrics["profile_latency_ms"].value - sum(layer.mean_ms for layer in profile)
        run_metrics["profile_unaccounted_ms"] = Metric(unaccounted, "ms", "lower")
    return RunResult(
        summary=summary,
        histogram=histogram(trace, summary.latency_ms),
        metrics={**run_metrics, **sensed.metrics},
        conditions=sensed.conditions,
        warnings=run_warnings,
        profile=profile,
        course=over_time,
        generation=generated,
    )


def _check_sample_outputs(journal: Journal) -> list[RunWarning]:
    """Warns if any sample of the data pass gave NaN or infinite values."""
    non_finite = (
        sample.name
        for sample in read_answers(journal)
        if any("float" in array.dtype.name and not np.isfinite(array).all() for array in sample.outputs.values())
    )
    if (first := next(non_finite, None)) is None:
        return []
    message = f"{1 + sum(1 for _ in non_finite):,} of the samples gave NaN or infinite values, the first being {first}."
    return [RunWarning("non_finite_output", f"{message} Run that with --input and --dump-layers.")]


def check_outputs(outputs: Tensors) -> list[RunWarning]:
    """Returns a warning for each output that has NaN or infinite values, up to ten."""
    output_warnings = []
    for name in outputs:
        dtype = outputs.describe(name)["dtype"]
        non_finite = total = 0
        if "float" in dtype and dtype not in PACKED_BITS:
            for piece in outputs.pieces(name):
                values = np.frombuffer(piece, tensors.numpy_type(dtype))
                non_finite += int((~np.isfinite(values)).sum())
                total += len(values)
        if non_finite:
            output_warnings.append(non_finite_warning(name, non_finite, total))
    return output_warnings[:10]
