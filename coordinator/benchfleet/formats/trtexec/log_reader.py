"""Reads what trtexec printed. Builds mix the traits of neighbouring versions, so it goes by labels alone."""

import re
from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import NDArray

from benchfleet_protocol.util.units import parse_shape

from ...results import LayerTime, Metric, RunError, RunResult, RunWarning, Stats, Summary
from . import labels, outputs
from .layers import Layers

DATED = re.compile(r"\[\d\d/\d\d/\d{4}-[\d:]+\] \[([IWEVF])\] ?(.*)")
UNDATED = re.compile(r"\[([IWEVF])\] ?(.*)")
BANNER = re.compile(r"&&&& (RUNNING|PASSED|FAILED) TensorRT\S*(?: \[TensorRT[^\]]* v(\d{4,6})\])?[^#]*(?:# (.*))?")
MAX_STAMP = 500
N = r"(\d{1,15}(?:\.\d*)?(?:e[-+]?\d\d)?)"


@dataclass
class Message:
    level: str
    text: str
    more: list[str]  # the lines that follow it without a prefix


@dataclass
class Log:
    engine: str
    reported: RunResult
    layers: Layers | None
    outputs: dict[str, NDArray[Any]]
    states: list[str]  # of its banners: RUNNING, then PASSED or FAILED, unless it was cut
    output_shapes: dict[str, list[int]]


def parse(text: str) -> Log:
    """Raises ValueError."""
    entries, banners = _split(text)
    lines = [entry.text for entry in entries if entry.level == "I" and not entry.text.startswith("[TRT]")]
    states = [banner[1] for banner in banners]
    summaries = sum(line.startswith(("GPU Compute Time: min", "total compute time:")) for line in lines)
    if (runs := max(states.count("RUNNING"), len(states) - states.count("RUNNING"), summaries)) > 1:
        raise ValueError(f"it holds {runs} runs; split it at each `&&&& RUNNING`")

    said = "\n".join(line for line in lines if not line.startswith("Average on "))
    other = re.search(rf"^{labels.OTHER_ENGINE}: (\w+) ?(.*)", said, re.MULTILINE)
    conditions = _conditions(said, banners[0] if banners else None)
    if other and other[2]:
        conditions["engine_version"] = other[2]
    found = {name: _find(rf"{label} {N} sec", said) for label, name in labels.METRICS.items() if label in said}
    metrics = {name: Metric(seconds, "s", "lower") for name, seconds in found.items() if seconds is not None}
    log = Log(
        other[1] if other else "tensorrt", RunResult(conditions=conditions, metrics=metrics), None, {}, states, {}
    )
    if "FAILED" in states:
        return replace(log, reported=replace(log.reported, error=RunError("job", _failure(entries))))

    warned = "\n".join(entry.text for entry in entries if entry.level == "W")
    summary = _summary(said, warned, conditions.get("implicit_batch", 1))
    profile = _profile(lines, conditions)
    ours = [RunWarning(*each) for each in re.findall(r"^\* \[([a-z0-9_]+)\] (.*)", warned, re.MULTILINE)]
    reported = replace(log.reported, summary=summary, profile=profile, warnings=ours)
    return Log(log.engine, reported, _layers(entries), _outputs(lines), states, _shapes("output", said))


def flag(command: str | None, name: str) -> str | None:
    """Finds the value of a flag in trtexec's command line, which it prints without quotes."""
    values = re.findall(rf"(?:^| )--{name}=(.*?)(?= --|$)", command or "")
    return values[-1].strip() if values else None


def _shapes(role: str, said: str) -> dict[str, list[int]]:
    pattern = rf"^(?:Created {role}|{role.title()}) binding for (.*) with dimensions ([\dx]*)(?: |$)"
    return {name: parse_shape(shape) for name, shape in re.findall(pattern, said, re.MULTILINE)}


def _split(text: str) -> tuple[list[Message], list[re.Match[str]]]:
    """What stands before a date or a banner, such as a CI server's stamp, is dropped from the lines after it too."""
    entries, banners, stamp = [Message("", "", [])], [], ""
    for line in text.split("\n"):
        dated = DATED.search(line)
        if marked := dated or BANNER.search(line.rstrip()):
            stamp = line[: marked.start()]
        else:
            line = _unstamped(line, stamp)
        if entry := dated or UNDATED.match(line):
            entries.append(Message(entry[1], entry[2].rstrip(), []))
        elif marked:
            banners.append(marked)
        else:
            entries[-1].more.append(line.rstrip())
    return entries, banners


def _unstamped(line: str, stamp: str) -> str:
    """One stamp differs from the next in its digits. An empty line may have lost the space after its own."""
    if not 0 < len(stamp) <= MAX_STAMP:
        return line
    ours, theirs = (re.sub(r"\d", "0", each).rstrip() for each in (line[: len(stamp)], stamp))
    return line[len(stamp) :] if ours == theirs else line


def _find(pattern: str, said: str) -> float | None:
    match = re.search(f"^{pattern}", said, re.MULTILINE)
    return float(match[1]) if match else None


def _failure(entries: list[Message]) -> str:
    errors = [
        each
        for each in entries
        if each.level in "EF" and each.text and not re.search("--- (Begin|End) node", each.text)
    ]
    if not errors:
        return f"trtexec failed without an error line; the last that it printed was: {entries[-1].text[:300]}".rstrip()
    return " ".join(" | ".join(" ".join([each.text, *each.more]) for each in errors).split())[:1500].rstrip()


def _version(said: str, tag: str | None) -> str | None:
    """8401 is 8.4.1, and 101601 is 10.16.1."""
    printed = re.search(r"^TensorRT version: (\S+)", said, re.MULTILINE)
    digits = printed[1] if printed else tag
    parts = re.fullmatch(r"(\d)(\d)(\d\d)|(\d\d)(\d\d)(\d\d)", digits or "")
    return ".".join(str(int(part)) for part in parts.groups() if part) if parts else digits


def _conditions(said: str, banner: re.Match[str] | None) -> dict[str, Any]:
    options = dict(reversed(re.findall(r"^([\w -]+): (.+)", said, re.MULTILINE)))
    found: dict[str, Any] = {
        "command": banner and banner[3],
        "engine_version": _version(said, banner and banner[2]),
        "precision": options.get("Precision") if "Load engine" not in options else None,  # or it is only a default
        **{key: options[label].removesuffix(unit) for label, (key, unit) in labels.DEVICE.items() if label in options},
        "timing": _timing(said, options) or None,
    }
    # The tail of a log has lost the options, but repeats the command.
    if re.fullmatch(r"[1-9]\d{0,8}", batch := options.get("Batch") or flag(found["command"], "batch") or ""):
        found["implicit_batch"] = int(batch)
    if (
        "warmup_s" not in (found["timing"] or {})
        and (warmup_ms := _find(N, flag(found["command"], "warmUp") or "")) is not None
    ):
        found["timing"] = {**(found["timing"] or {}), "warmup_s": warmup_ms / 1000}
    found["shapes"] = _shapes("input", said) or None
    return {key: value for key, value in found.items() if value is not None}


def _timing(said: str, options: dict[str, str]) -> dict[str, Any]:
    warmup_ms = _find(rf"(?:Duration: .*\(\+ |Warmup completed \d+ queries over ){N} ?ms", said)
    idle_ms, streams = _find(rf"Idle time: {N}ms", said), _find(r"(?:Inference )?Streams: ([1-9]\d{0,3})$", said)
    iterations = _find(r"Iterations: (\d{1,15})$", said)
    timing = {
        "warmup_s": warmup_ms and warmup_ms / 1000,
        "duration_s": _find(rf"Duration: {N}s", said),
        "iterations": None if iterations is None else int(iterations * (streams or 1)),  # trtexec counts per stream
        "idle_s": idle_ms and idle_ms / 1000,
        "streams": streams and int(streams),
        "in_flight": {"Enabled": 1, "Disabled": 2}.get(options.get("ExposeDMA", "")),
        **{key: options[label] == "Enabled" for label, key in labels.SWITCHES.items() if label in options},
    }
    return {key: value for key, value in timing.items() if value is not None}


def _figures(said: str) -> dict[str, dict[str, float]]:
    """By phase, then by name: min, max, mean, median, and percentiles such as p99."""
    figures: dict[str, dict[str, float]] = {}
    blocks = {"host latency": "latency_ms", "enqueue time": "enqueue_ms", "gpu compute": "compute_ms"}  # of 7.x
    block = None
    for line in said.split("\n"):
        label, _, rest = line.partition(": ")
        block = blocks.get(line.lower(), block)
        if label in labels.PHASES:
            for name, percent, value in re.findall(rf"(min|max|mean|median|percentile\({N}%\)) = {N} ms", rest):
                figures.setdefault(labels.PHASES[label], {})[f"p{float(percent):g}" if percent else name] = float(value)
        elif block and label in ("min", "max", "mean", "median", "percentile"):
            values = re.findall(rf"{N} ms(?: at {N}%)?", rest)
            for phase, (value, percent) in zip((block, "end_to_end_ms"), values, strict=False):
                figures.setdefault(phase, {})[f"p{float(percent):g}" if percent else label] = float(value)
    return figures


def _summary(said: str, warned: str, batch: int) -> Summary | None:
    """With an implicit batch, trtexec counts samples as queries. 7.x counts none at all for an explicit one."""
    figures = _figures(said)
    if not figures and "Performance summary" not in said:
        return None
    phases = {
        phase: Stats(
            each["min"], each["max"], each.get("mean"), each["median"], *map(each.get, ("p90", "p95", "p99", "cv"))
        )
        for phase, each in figures.items()
        if each.keys() >= {"min", "max", "median"}
    }
    walltime_s = _find(rf"(?:Total Host Walltime|walltime): {N} s", said)
    total_s = _find(rf"(?:Total GPU Compute Time|total compute time): {N} s", said)
    if walltime_s is None or total_s is None or not phases.keys() >= {"latency_ms", "compute_ms"}:
        raise ValueError("its summary is cut short")
    compute = replace(phases["compute_ms"], cv_percent=_find(rf".*coefficient of variance = {N}%", warned))
    queries, warmup = (
        _find(rf"{start} (\d{{1,15}}) queries", said) for start in ("Timing trace has", "Warmup completed")
    )
    throughput = _find(rf"[Tt]hroughput: {N} qps", said)
    return Summary(
        iterations=int(queries // batch) if queries else None,
        warmup_iterations=int(warmup // batch) if queries and warmup is not None else None,
        walltime_s=walltime_s,
        throughput_qps=throughput / batch if throughput else None,
        samples_per_s=None,
        total_compute_s=total_s,
        missed_deadlines=None,
        latency_ms=phases["latency_ms"],
        end_to_end_ms=phases.get("end_to_end_ms"),
        response_ms=None,
        enqueue_ms=phases.get("enqueue_ms"),
        h2d_ms=phases.get("h2d_ms"),
        compute_ms=compute,
        d2h_ms=phases.get("d2h_ms"),
    )


def _profile(lines: list[str], conditions: dict[str, Any]) -> list[LayerTime] | None:
    titles = (
        (at, match) for at, line in enumerate(lines) if (match := re.match(r"=== Profile \((\d{1,15}) iter", line))
    )
    at, title = next(titles, (0, None))
    if not title:
        return None
    conditions["profile_iterations"] = int(title[1])
    header, *rows = lines[at + 1 :] or [""]
    figures = r"\s+".join([r"(-?nan|\d{1,15}(?:\.\d*)?)"] * (4 if "Median" in header else 3))
    name_first = header.lstrip().startswith("Layer")  # up to 8.5
    pattern, layers = re.compile(rf"(.*\S)\s+{figures}" if name_first else rf"{figures}\s+(.*)"), []
    for row in rows:
        if not (match := pattern.fullmatch(row.strip())):
            break
        name, *words = match.groups() if name_first else (match.groups()[-1], *match.groups()[:-1])
        total, mean, *median, percent = (0.0 if "nan" in word else float(word) for word in words)
        layers.append(LayerTime(name, total, mean, median[0] if median else None, percent))
    if not layers or layers[-1].name != "Total":
        raise ValueError("its profile table is cut short")
    return layers[:-1]


def _layers(entries: list[Message]) -> Layers | None:
    entry = next((each for each in entries if each.level == "I" and each.text == "Layers:"), None)
    if not entry:
        return None
    listed, *rest = "\n".join(entry.more).strip().split("\n\n")
    detailed = (re.match(r"Name: (.*?), LayerType: (\w+)", line) or line for line in listed.splitlines())
    found: Layers = {
        "Layers": [each if isinstance(each, str) else {"Name": each[1], "LayerType": each[2]} for each in detailed]
    }
    if rest and rest[0].startswith("Bindings:"):
        found["Bindings"] = rest[0].splitlines()[1:]
    return found if found["Layers"] else None


def _outputs(lines: list[str]) -> dict[str, NDArray[Any]]:
    found = {}
    rest = lines[lines.index("Output Tensors:") + 1 :] if "Output Tensors:" in lines else []
    for title, values in zip(rest[::2], rest[1::2], strict=False):
        if not (match := re.fullmatch(r"(.*): \(([\dx]*)\)", title)):
            break
        found[match[1]] = outputs.array(
            match[2], [int(word) if word.lstrip("-").isdigit() else word for word in values.split()]
        )
    return found
