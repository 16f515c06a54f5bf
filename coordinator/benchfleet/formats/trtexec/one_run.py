"""Checks that files which were given together come from one run of trtexec."""

import itertools
import math
from collections import Counter
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from benchfleet_protocol.errors import BadInput

from ...analysis.summary import stats
from ...results import LayerTime, RunWarning, Summary, Trace
from . import layers, times
from .log_reader import Log, flag

DEFAULT_WARMUP_S = 0.2
FLAGS = {
    "times": "exportTimes",
    "profile": "exportProfile",
    "output": "exportOutput",
    "layer information": "exportLayerInfo",
}


def exported_name(log: Log, kind: str) -> str | None:
    """Returns the name of the file of that kind which the run's command exported."""
    path = flag(log.reported.conditions.get("command"), FLAGS[kind])
    return path and PureWindowsPath(path).name


def logged_trace(trace: Trace, log: Log, warmup_s: float | None) -> Trace | None:
    """Returns the trace with the log's warm-up, or None unless the log's summary is of that trace."""
    logged_s = log.reported.conditions.get("timing", {}).get("warmup_s")
    used_s = next(seconds for seconds in (logged_s, warmup_s, DEFAULT_WARMUP_S) if seconds is not None)
    return _as_logged(times.with_warmup(trace, used_s), log.reported.summary) if log.reported.summary else None


def _as_logged(trace: Trace, summary: Summary) -> Trace | None:
    """Moves the warm-up's end so that the trace has the summary's count. Returns None unless their times then agree.

    A rounded timestamp can put a query on the wrong side of that end.
    """
    surplus = len(trace.latency_ms) - (summary.iterations or len(trace.latency_ms))
    if abs(surplus) > 2 or trace.warmup + surplus < 0 or len(trace.latency_ms) == surplus:
        return None
    trace = replace(trace, warmup=trace.warmup + surplus)
    computed, printed = stats(trace.latency_ms), summary.latency_ms
    pairs = (computed.min, printed.min), (computed.median, printed.median), (computed.max, printed.max)
    return trace if all(abs(a - b) <= 1e-4 * b + 1e-5 for a, b in pairs) else None


def check(parsed: dict[str, Any], origins: dict[str, Path], warmup_s: float | None) -> list[RunWarning]:
    """Refuses files that contradict each other, and warns of those that only seem to.

    `parsed` has each file's content by its kind, and `origins` its path.
    """
    _refuse_other_layers(parsed, origins)
    log: Log | None = parsed.get("log")
    messages = []
    for kind in (kind for kind in FLAGS if kind in parsed):
        if log and (cause := _contradiction(kind, parsed[kind], log, warmup_s)):
            raise BadInput(f"{origins[kind]} and {origins['log']} are not from one run: {cause}", "conflict")
        if log and (cause := _suspicion(kind, origins[kind], log)):
            messages.append(f"{origins[kind].name} may be from another run than {origins['log'].name}: {cause}.")
    if "times" in parsed and "profile" in parsed and not (log and log.reported.profile):
        compute = float(np.median(parsed["times"].duration_ns["compute"])) / 1e6
        if not compute / 10 <= (total := sum(layer.mean_ms for layer in parsed["profile"][0])) <= compute * 10:
            mismatch = f"its layers add up to {total:.3g} ms, and a query takes {compute:.3g} ms"
            messages.append(
                f"{origins['profile'].name} may be from another run than {origins['times'].name}: {mismatch}."
            )
    return [RunWarning("files_unmatched", " ".join(messages))] if messages else []


def _contradiction(kind: str, value: Any, log: Log, warmup_s: float | None) -> str | None:
    """Returns why a file's content cannot be from the log's run, or None if it can."""
    reported = log.reported
    if kind == "layer information":
        bound = value.get("Bindings")
        inputs = reported.conditions.get("shapes", {})
        differ = inputs and isinstance(bound, list) and bound and not any(name in bound for name in inputs)
        return "their inputs differ" if differ else None
    if reported.error:
        return "the log's run failed, so import it alone"
    if kind == "times" and reported.summary:
        return None if logged_trace(value, log, warmup_s) else "their figures differ"
    if kind == "times":
        return "the log's run timed no queries" if log.states == ["RUNNING", "PASSED"] else None
    if kind == "profile":
        differ = reported.profile and not _same_profile(value[0], value[1], reported.profile, reported.conditions)
        return "their layers' times differ" if differ else None
    sizes = {name: math.prod(shape) for name, shape in log.output_shapes.items()}
    batch = reported.conditions.get("implicit_batch", 1)
    if sizes and any(
        name not in sizes or array.size not in (sizes[name], sizes[name] * batch) for name, array in value.items()
    ):
        return "their outputs' names or shapes differ"
    for name in value.keys() & log.outputs.keys():
        exported, printed = value[name].ravel(), log.outputs[name].ravel()
        if exported.shape != printed.shape or not np.allclose(exported, printed, rtol=1e-4, equal_nan=True):
            return f"their values of {name} differ"
    return None


def _same_profile(exported: list[LayerTime], count: int, printed: list[LayerTime], conditions: dict[str, Any]) -> bool:
    """Tells whether two profiles agree to the printed table's two decimals. Layers that share a name are added up."""
    file_ms, table_ms = dict[str, float](), dict[str, float]()
    rows = Counter(layer.name for layer in printed)
    for totals, listed in (file_ms, exported), (table_ms, printed):
        for layer in listed:
            totals[layer.name] = totals.get(layer.name, 0) + layer.total_ms
    return count == conditions["profile_iterations"] and all(
        abs(file_ms[name] - table_ms[name]) <= 0.006 * rows[name] + 1e-4 * file_ms[name]
        for name in file_ms.keys() & table_ms.keys()
    )


def _suspicion(kind: str, path: Path, log: Log) -> str | None:
    """Returns why the log's command suggests that a file is another run's, where no printed value can tell.

    Layer information is never suspected, since an engine's layers are the same in any run of it.
    """
    printed = {"times": log.reported.summary, "profile": log.reported.profile, "output": log.outputs}
    if printed.get(kind, True) or not log.reported.conditions.get("command"):
        return None
    name = exported_name(log, kind)
    if name == path.name:
        return None
    return f"that one exported {name}" if name else f"that one had no --{FLAGS[kind]}"


def _refuse_other_layers(parsed: dict[str, Any], origins: dict[str, Path]) -> None:
    """Refuses files that share under half of their layers' names. A profile may lack layers that took no time."""
    names = {}
    if "log" in parsed:
        listed = layers.names(parsed["log"].layers) if parsed["log"].layers else []
        names["log"] = {*listed, *(layer.name for layer in parsed["log"].reported.profile or [])}
    if "profile" in parsed:
        names["profile"] = {layer.name for layer in parsed["profile"][0]}
    if "layer information" in parsed:
        names["layer information"] = set(layers.names(parsed["layer information"]))
    for (one, these), (other, those) in itertools.combinations(names.items(), 2):
        if 2 * len(these & those) < min(len(these), len(those)):
            raise BadInput(f"{origins[one]} and {origins[other]} are not from one run: their layers differ", "conflict")
