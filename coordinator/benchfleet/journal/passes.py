"""Reads the records that every engine with a timing loop writes."""

from typing import Any

import numpy as np

from benchfleet_protocol.journal import Journal
from benchfleet_protocol.util.units import shared_batch

from ..analysis import drift, telemetry
from ..analysis.samples import accuracy, shifted_labels
from ..analysis.summary import histogram, layer_times, summarise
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
from .readers import Tensors, read_answers, read_profile, read_sensor_readings, read_trace, settings_of


def conditions(journal: Journal) -> dict[str, Any]:
    attempt = journal.entries[0].header
    found = {**attempt["conditions"], **attempt["task"]["settings"].get("conditions", {})}
    for entry in journal.entries:
        if entry.header["kind"] == "conditions" or entry.header.get("during") == "timing":
            found.update(entry.header["values"])
    return found


def metrics(journal: Journal) -> dict[str, Metric]:
    return {each["name"]: Metric(each["value"], each["unit"], each["better"]) for each in journal.headers("metric")}


def warnings(journal: Journal) -> list[RunWarning]:
    said = settings_of(journal)["warnings"] + journal.headers("warning")
    found, known = [RunWarning(each["code"], each["message"]) for each in said], conditions(journal)
    if "cool_to_c" in known and (start_c := known["start_temperature_c"]) > known["cool_to_c"]:
        told = f"After {known['cooling_s']:g} s the device was still at {start_c:g} C, not {known['cool_to_c']:g}"
        found.append(RunWarning("not_cooled", f"{told}. Raise timing.cool_to or timing.cool_timeout."))
    return found


def interpret(journal: Journal) -> RunResult:
    attempt, trace = journal.entries[0].header, read_trace(journal)
    settings, found = attempt["task"]["settings"], conditions(journal)
    if trace is None or not len(trace.latency_ms):
        return RunResult(error=RunError("job", "the runner measured nothing"))
    # A model that declares nothing leaves its shapes to the runner.
    batch = settings["batch"] if "shapes" in settings["conditions"] else shared_batch(found.get("shapes", {}))
    summary, outputs = summarise(trace, batch), Tensors(journal, ("output",))
    for name, expected in settings.get("expected", {}).items():
        if outputs[name].ravel().tolist() != expected:
            return RunResult(error=RunError("job", f"the output {name} does not have its known values"))

    samples = read_sensor_readings(journal)
    starts, ends = trace.span_ns
    sensed = telemetry.assess(samples, (starts[trace.warmup], ends[-1]), summary.throughput_qps)
    if settings.get("expected"):
        sensed.conditions["known_output"] = True
    figures, doubts = metrics(journal), [*warnings(journal), *check_outputs(outputs), *sensed.warnings]
    limits = {"cpu": UNSTABLE_ON_CPU, "cuda": UNSTABLE_ON_GPU, "dla": UNSTABLE_ON_GPU}
    usual = limits.get(attempt["device"].partition(":")[0], UNSTABLE_ON_ACCELERATOR)
    limit = usual if settings["unstable_above"] is None else settings["unstable_above"]
    doubts += timing_warnings(summary, trace, limit, found["timing"].get("streams", 1))
    doubts += host_bound(trace, found["timing"])
    if over_time := drift.time_windows(trace, samples):
        sensed.conditions["watched_for"].append("drift")
        doubts += drift.drift(over_time)
    sensed.conditions["watched_for"] += ["missed_deadlines"] * bool(trace.pace)
    doubts += _check_answers(journal)
    if (data := settings.get("data")) and (data["labels"] or data["label_array"]):
        try:
            figures = accuracy(read_answers(journal), data["output"]) | figures
        except ValueError as error:
            return RunResult(error=RunError("job", str(error), bad_input=True))
        doubts += shifted_labels(read_answers(journal), data["output"])

    profile = None
    if settings["profile"]:
        measured = read_profile(journal)
        profile = layer_times(*measured) if measured else []
        sensed.conditions["profile_iterations"] = measured[1].shape[1] if measured else 0
    if profile is not None and "profile_latency_ms" in figures:
        # Against the profile pass's own latency: the timing pass's differs by noise and by the profiler's cost.
        unaccounted = figures["profile_latency_ms"].value - sum(layer.mean_ms for layer in profile)
        figures["profile_unaccounted_ms"] = Metric(unaccounted, "ms", "lower")
    return RunResult(
        summary=summary,
        histogram=histogram(trace, summary.latency_ms),
        metrics={**figures, **sensed.metrics},
        conditions=sensed.conditions,
        warnings=doubts,
        profile=profile,
        course=over_time,
    )


def _check_answers(journal: Journal) -> list[RunWarning]:
    spoilt = (
        answer.name
        for answer in read_answers(journal)
        if any("float" in each.dtype.name and not np.isfinite(each).all() for each in answer.outputs.values())
    )
    if (first := next(spoilt, None)) is None:
        return []
    told = f"{1 + sum(1 for _ in spoilt):,} of the samples gave NaN or infinite values, the first being {first}."
    return [RunWarning("non_finite_output", f"{told} Run that with --input and --dump-layers.")]


def check_outputs(outputs: Tensors) -> list[RunWarning]:
    warnings = []
    for name in outputs:
        dtype, bad, total = outputs.describe(name)["dtype"], 0, 0
        if "float" in dtype and dtype not in PACKED_BITS:
            for piece in outputs.pieces(name):
                values = np.frombuffer(piece, tensors.numpy_type(dtype))
                bad, total = bad + int((~np.isfinite(values)).sum()), total + len(values)
        if bad:
            warnings.append(non_finite_warning(name, bad, total))
    return warnings[:10]
