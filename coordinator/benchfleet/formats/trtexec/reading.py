"""Makes runs of the files that trtexec wrote. A file's kind is told by its content, not its name."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from benchfleet_protocol import serde
from benchfleet_protocol.errors import BadInput

from ...analysis.summary import summarise
from ...results import RunResult, Trace
from ..imported import Imported
from . import exact, layers, log_runs, one_run, outputs, profile, times
from .log_reader import Log

# Each kind of file, with its pattern and its parser. A pattern fits the file's start, or any line of a log.
_KINDS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "times": (r'\A\s*\[\s*\{[^{}]*"computeMs"', times.parse),
    "profile": (r'\A\s*\[\s*\{\s*"count"\s*:[^{},]*\}', profile.parse),
    "output": (r'\A\s*\[\s*\{(?:[^{}]*|\s*"name"(?:.*|.*\n[^{}]*))"dimensions"', outputs.parse),
    "layer information": (r'(?s)\A\s*\{.*"Layers"\s*:', layers.parse),
    "log": (r"&&&& (RUNNING|PASSED|FAILED) TensorRT|\[I\] (=== |Host [Ll]atency|GPU Compute)", log_runs.parse),
}


def kind_of(text: str) -> str | None:
    """Returns which of trtexec's files a text is, or None."""
    return next((kind for kind, (mark, _) in _KINDS.items() if re.search(mark, text)), None)


def _parse(path: Path, text: str) -> tuple[str, Any]:
    kind = kind_of(text)
    assert kind
    try:
        return kind, _KINDS[kind][1](text)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} looks like trtexec's {kind}, but cannot be read: {error}", "invalid_file") from None


@dataclass
class _Files:
    """The files of one run by kind: their content, and their paths. `log` is the run's text in its log."""

    parsed: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, Path] = field(default_factory=dict)
    log: str = ""


def read(texts: Sequence[tuple[Path, str]], warmup_s: float | None) -> list[Imported]:
    """Returns a run for each run in the logs, with its other files. With no log, all the files make one run."""
    parsed = [(path, *_parse(path, text)) for path, text in texts]
    groups = [
        _Files({"log": log}, {"log": path}, text)
        for path, kind, value in parsed
        if kind == "log"
        for text, log in value
    ] or [_Files()]
    for path, kind, value in parsed:
        if kind == "log":
            continue
        files = _owner(groups, path, kind, value, warmup_s) if groups[1:] else groups[0]
        if kind in files.parsed:
            raise BadInput(
                f"{files.origins[kind]} and {path} are both trtexec's {kind}, and a run has one; import each run alone",
                "conflict",
            )
        files.parsed[kind], files.origins[kind] = value, path
    _refuse_empty(groups)
    return [_joined(files, warmup_s) for files in groups]


def _refuse_empty(groups: list[_Files]) -> None:
    """Refuses a file without a result. Beside runs that have results, one that only built an engine is kept."""
    paths = [next(iter(files.origins.values())) for files in groups]
    useful = {path for path, files in zip(paths, groups, strict=True) if _has_result(files)}
    for path, files in zip(paths, groups, strict=True):
        is_whole = "log" in files.parsed and files.parsed["log"].states == ["RUNNING", "PASSED"]
        if path not in useful and not (useful and is_whole):
            raise BadInput(
                f"{path} holds no result: trtexec skipped the inference, or the file is cut short", "no_result"
            )


def _has_result(files: _Files) -> bool:
    parsed = files.parsed
    has_layers = "layer information" in parsed and parsed["layer information"]["Layers"]
    return bool(
        has_layers
        or parsed.keys() & {"times", "profile", "output"}
        or ("log" in parsed and log_runs.has_result(parsed["log"]))
    )


def _owner(groups: list[_Files], path: Path, kind: str, value: Any, warmup_s: float | None) -> _Files:
    """Finds the run that a file belongs to: by its times, or as the last in a log to export a file of that name."""
    passed = [files for files in groups if not files.parsed["log"].reported.error]
    if kind == "times":
        passed = [files for files in passed if one_run.logged_trace(value, files.parsed["log"], warmup_s)]
        if not passed:
            raise BadInput(f"{path} and the logs are not from one run: no summary has its figures", "conflict")
        if not passed[1:]:
            return passed[0]
    named = [files for files in passed if one_run.exported_name(files.parsed["log"], kind) == path.name]
    if len({files.origins["log"] for files in named}) != 1:
        raise BadInput(
            f"{path} could be from any of {len(groups)} runs, as their --{one_run.FLAGS[kind]} does not tell; "
            "import it with the log of its run alone",
            "ambiguous",
        )
    return named[-1]


def _joined(files: _Files, warmup_s: float | None) -> Imported:
    """Joins the files of one run."""
    parsed = files.parsed
    mismatch_warnings = one_run.check(files.parsed, files.origins, warmup_s)
    log: Log = parsed.get("log") or Log("tensorrt", RunResult())
    run = Imported(log.engine, log.reported, outputs=parsed.get("output", log.outputs), log=files.log)
    run.source = str(next(iter(files.origins.values())))
    run.settings, run.circumstances = _settings(log)
    conditions = dict(log.reported.conditions)
    times_per_layer = log.reported.profile
    if "times" in parsed:
        timing = conditions.get("timing", {})
        used_s = timing.get("warmup_s", one_run.DEFAULT_WARMUP_S) if warmup_s is None else warmup_s
        conditions["timing"] = {**timing, "warmup_s": used_s}
        logged = one_run.logged_trace(parsed["times"], log, warmup_s)
        run.trace = logged if logged and warmup_s is None else times.with_warmup(parsed["times"], used_s)
        if not len(run.trace.latency_ms):
            raise BadInput(
                f"{files.origins['times']}: every query is within the warm-up of {1000 * used_s:g} ms; "
                "give the right one with `warmup`",
                "invalid_value",
            )
        if logged:
            run.files["summary"] = _summary(run.trace, logged, log)
    if "profile" in parsed:
        exported, conditions["profile_iterations"] = parsed["profile"]
        times_per_layer = exact.profile(exported, times_per_layer or [])
    if layer_info := layers.fuller(parsed.get("layer information"), log.layers):
        run.files["layers"] = layers.write(layer_info).encode()
        times_per_layer = layers.annotate(times_per_layer, layer_info)
    warnings = [*log.reported.warnings, *mismatch_warnings]
    run.reported = replace(log.reported, conditions=conditions, profile=times_per_layer, warnings=warnings)
    return run


def _summary(trace: Trace, logged: Trace, log: Log) -> bytes:
    """Returns the JSON of the most exact summary that the times and the log give together."""
    computed, printed = summarise(logged), log.reported.summary
    assert printed
    if trace.warmup == logged.warmup:
        summary = exact.summary(computed, printed, log.reported.conditions.get("implicit_batch", 1))
    else:
        summary = exact.without_blurred(summarise(trace), computed, printed)
    return json.dumps(serde.dump(summary)).encode()


def _settings(log: Log) -> tuple[list[str] | None, list[str]]:
    """Returns the command's flags, less those that name its exports, and what else may differ between its runs."""
    conditions = log.reported.conditions
    flags = [flag for flag in re.split(r" (?=--)", conditions.get("command", "")) if not flag.startswith("--export")]
    shapes = [f"{name}:{'x'.join(map(str, shape))}" for name, shape in conditions.get("shapes", {}).items()]
    rest = [str(conditions[key]) for key in ("precision", "engine_version", "gpu", "gpu_uuid") if key in conditions]
    return flags if "command" in conditions else None, [*shapes, *rest]
