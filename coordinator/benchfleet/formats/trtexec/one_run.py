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
    """The name of the file of that kind which the run's command asked for."""
    path = flag(log.reported.conditions.get("command"), FLAGS[kind])
    return path and PureWindowsPath(path).name


def logged_trace(trace: Trace, log: Log, warmup_s: float | None) -> Trace | None:
    """The trace with the log's warm-up, if the log's summary is its own."""
    logged_s = log.reported.conditions.get("timing", {}).get("warmup_s")
    used_s = next(each for each in (logged_s, warmup_s, DEFAULT_WARMUP_S) if each is not None)
    return _as_logged(times.with_warmup(trace, used_s), log.reported.summary) if log.reported.summary else None


def _as_logged(trace: Trace, summary: Summary) -> Trace | None:
    """A stamp's rounding can move a query across the warm-up's end."""
    surplus = len(trace.latency_ms) - (summary.iterations or len(trace.latency_ms))
    if abs(surplus) > 2 or trace.warmup + surplus < 0 or len(trace.latency_ms) == surplus:
        return None
    trace = replace(trace, warmup=trace.warmup + surplus)
    ours, theirs = stats(trace.latency_ms), summary.latency_ms
    pairs = (ours.min, theirs.min), (ours.median, theirs.median), (ours.max, theirs.max)
    return trace if all(abs(a - b) <= 1e-4 * b + 1e-5 for a, b in pairs) else None


def check(found: dict[str, Any], origins: dict[str, Path], warmup_s: float | None) -> list[RunWarning]:
    """Refuses files that contradict each other, and warns of those that only seem to. Both are by kind."""
    _refuse_other_layers(found, origins)
    log: Log | None = found.get("log")
    doubts = []
    for kind in (kind for kind in FLAGS if kind in found):
        if log and (cause := _contradiction(kind, found[kind], log, warmup_s)):
            raise BadInput(f"{origins[kind]} and {origins['log']} are not from one run: {cause}")
        if log and (cause := _doubt(kind, origins[kind], log)):
            doubts.append(f"{origins[kind].name} may be from another run than {origins['log'].name}: {cause}.")
    if "times" in found and "profile" in found and not (log and log.reported.profile):
        compute = float(np.median(found["times"].duration_ns["compute"])) / 1e6
        if not compute / 10 <= (total := sum(each.mean_ms for each in found["profile"][0])) <= compute * 10:
            told = f"its layers add up to {total:.3g} ms, and a query takes {compute:.3g} ms"
            doubts.append(f"{origins['profile'].name} may be from another run than {origins['times'].name}: {told}.")
    return [RunWarning("files_unmatched", " ".join(doubts))] if doubts else []


def _contradiction(kind: str, value: Any, log: Log, warmup_s: float | None) -> str | None:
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
        name not in sizes or each.size not in (sizes[name], sizes[name] * batch) for name, each in value.items()
    ):
        return "their outputs' names or shapes differ"
    for name in value.keys() & log.outputs.keys():
        ours, theirs = value[name].ravel(), log.outputs[name].ravel()
        if ours.shape != theirs.shape or not np.allclose(ours, theirs, rtol=1e-4, equal_nan=True):
            return f"their values of {name} differ"
    return None


def _same_profile(exported: list[LayerTime], count: int, printed: list[LayerTime], conditions: dict[str, Any]) -> bool:
    """The table has two decimals. Layers that share a name are added up."""
    ours, theirs, rows = dict[str, float](), dict[str, float](), Counter(each.name for each in printed)
    for totals, listed in (ours, exported), (theirs, printed):
        for each in listed:
            totals[each.name] = totals.get(each.name, 0) + each.total_ms
    return count == conditions["profile_iterations"] and all(
        abs(ours[name] - theirs[name]) <= 0.006 * rows[name] + 1e-4 * ours[name] for name in ours.keys() & theirs.keys()
    )


def _doubt(kind: str, path: Path, log: Log) -> str | None:
    """Where no figure can tell, the command may. An engine's layers are the same in any run of it."""
    printed = {"times": log.reported.summary, "profile": log.reported.profile, "output": log.outputs}
    if printed.get(kind, True) or not log.reported.conditions.get("command"):
        return None
    name = exported_name(log, kind)
    if name == path.name:
        return None
    return f"that one exported {name}" if name else f"that one had no --{FLAGS[kind]}"


def _refuse_other_layers(found: dict[str, Any], origins: dict[str, Path]) -> None:
    """A profile may lack layers that took no time, so the names need not all agree."""
    named = {}
    if "log" in found:
        listed = layers.names(found["log"].layers) if found["log"].layers else []
        named["log"] = {*listed, *(each.name for each in found["log"].reported.profile or [])}
    if "profile" in found:
        named["profile"] = {each.name for each in found["profile"][0]}
    if "layer information" in found:
        named["layer information"] = set(layers.names(found["layer information"]))
    for (one, these), (other, those) in itertools.combinations(named.items(), 2):
        if 2 * len(these & those) < min(len(these), len(those)):
            raise BadInput(f"{origins[one]} and {origins[other]} are not from one run: their layers differ")
