"""Makes one run of the files that one trtexec wrote. Each is told by its content."""

import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchfleet_protocol.errors import BadInput

from ...analysis.summary import stats
from ...results import Result, Summary, Trace
from ..imported import Imported
from . import layers, log_reader, outputs, profile, times

DEFAULT_WARMUP_S = 0.2

# By how each starts, or for a log by any line of it.
_KINDS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "times": (r'\A\s*\[\s*\{[^{}]*"computeMs"', times.parse),
    "profile": (r'\A\s*\[\s*\{\s*"count"\s*:[^{},]*\}', profile.parse),
    "output": (r'\A\s*\[\s*\{(?:[^{}]*|\s*"name"(?:.*|.*\n[^{}]*))"dimensions"', outputs.parse),
    "layer information": (r'(?s)\A\s*\{.*"Layers"\s*:', layers.parse),
    "log": (r"&&&& (RUNNING|PASSED|FAILED) TensorRT|\[I\] (=== |Host [Ll]atency|GPU Compute)", log_reader.parse),
}


def kind_of(text: str) -> str | None:
    return next((kind for kind, (mark, _) in _KINDS.items() if re.search(mark, text)), None)


def _parse(path: Path, text: str) -> tuple[str, Any]:
    kind = kind_of(text)
    assert kind
    try:
        return kind, _KINDS[kind][1](text)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} looks like trtexec's {kind}, but cannot be read: {error}") from None


def read(texts: Sequence[tuple[Path, str]], warmup_s: float | None) -> Imported:
    found: dict[str, Any] = {}
    origins: dict[str, Path] = {}
    run = Imported("tensorrt", Result())
    for path, text in texts:
        kind, value = _parse(path, text)
        if kind in found:
            raise BadInput(
                f"{origins[kind]} and {path} are both trtexec's {kind}, and a run has one; import each run alone"
            )
        found[kind], origins[kind] = value, path
        if kind == "log":
            run = Imported(value.engine, value.reported, outputs=value.outputs, log=text)
    if warmup_s is not None and "times" not in found:
        raise BadInput("--warmup would have no effect: it chooses rows of the file that --exportTimes wrote")

    _refuse_other_layers(found, origins)
    conditions, times_per_layer = dict(run.reported.conditions), run.reported.profile
    if "times" in found:
        run.trace = _trace(found["times"], run.reported, warmup_s, origins)
        told = conditions.get("timing", {})
        conditions["timing"] = {
            **told,
            "warmup_s": told.get("warmup_s", DEFAULT_WARMUP_S) if warmup_s is None else warmup_s,
        }
    if "profile" in found:
        times_per_layer, conditions["profile_iterations"] = found["profile"]
    if described := found.get("layer information") or ("log" in found and found["log"].layers):
        run.files["layers"] = layers.write(described).encode()
        times_per_layer = layers.annotate(times_per_layer, described)
    run.outputs = found.get("output", run.outputs)
    run.reported = replace(run.reported, conditions=conditions, profile=times_per_layer)
    has_layers = described and described["Layers"]
    if not (run.reported.error or run.reported.summary or run.trace or times_per_layer or has_layers or run.outputs):
        raise BadInput(f"{texts[0][0]} holds no result: trtexec skipped the inference, or the file is cut short")
    return run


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


def _trace(trace: Trace, reported: Result, warmup_s: float | None, origins: dict[str, Path]) -> Trace:
    logged_s = reported.conditions.get("timing", {}).get("warmup_s")
    used_s = next(each for each in (warmup_s, logged_s, DEFAULT_WARMUP_S) if each is not None)
    chosen = times.with_warmup(trace, used_s)
    if reported.summary:
        logged = _as_logged(times.with_warmup(trace, used_s if logged_s is None else logged_s), reported.summary)
        if logged is None:
            raise BadInput(f"{origins['times']} and {origins['log']} are not from one run: their figures differ")
        chosen = logged if warmup_s is None else chosen
    if not len(chosen.latency_ms):
        raise BadInput(
            f"{origins['times']}: every query is within the warm-up of {1000 * used_s:g} ms; "
            "give the right one with --warmup"
        )
    return chosen


def _as_logged(trace: Trace, summary: Summary) -> Trace | None:
    """The trace, if the summary is its own. A stamp's rounding can move a query across the warm-up's end."""
    surplus = len(trace.latency_ms) - (summary.iterations or len(trace.latency_ms))
    if abs(surplus) > 2 or trace.warmup + surplus < 0 or len(trace.latency_ms) == surplus:
        return None
    trace = replace(trace, warmup=trace.warmup + surplus)
    ours, theirs = stats(trace.latency_ms), summary.latency_ms
    return (
        trace
        if all(abs(a - b) <= 1e-4 * b + 1e-5 for a, b in ((ours.median, theirs.median), (ours.max, theirs.max)))
        else None
    )
