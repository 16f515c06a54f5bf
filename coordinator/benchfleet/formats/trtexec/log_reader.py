"""Reads what trtexec printed. It goes by labels and not by version, since builds mix the traits of versions."""

import re
from dataclasses import dataclass, field, replace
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
NUMBER = r"(\d{1,15}(?:\.\d*)?(?:e[-+]?\d\d)?)"


@dataclass
class Message:
    """A message of the log, with its level: I, W, E, V or F."""

    level: str
    text: str
    more: list[str]  # the lines that follow it without a prefix


@dataclass
class Log:
    """What one run of trtexec printed."""

    engine: str
    reported: RunResult
    layers: Layers | None = None
    outputs: dict[str, NDArray[Any]] = field(default_factory=dict)
    states: list[str] = field(default_factory=list)  # of its banners: RUNNING, then PASSED or FAILED, unless it was cut
    output_shapes: dict[str, list[int]] = field(default_factory=dict)


def parse(text: str) -> Log:
    """Reads the log of one run. Raises ValueError if it holds several, or a part of it is cut short."""
    messages, banners = _split(text)
    lines = [message.text for message in messages if message.level == "I" and not message.text.startswith("[TRT]")]
    states = [banner[1] for banner in banners]
    summaries = sum(line.startswith(("GPU Compute Time: min", "total compute time:")) for line in lines)
    if (runs := max(states.count("RUNNING"), len(states) - states.count("RUNNING"), summaries)) > 1:
        raise ValueError(f"it holds {runs} runs; split it at each `&&&& RUNNING`")

    info_text = "\n".join(line for line in lines if not line.startswith("Average on "))
    other_engine = re.search(rf"^{labels.OTHER_ENGINE}: (\w+) ?(.*)", info_text, re.MULTILINE)
    conditions = _conditions(info_text, banners[0] if banners else None)
    if other_engine and other_engine[2]:
        conditions["engine_version"] = other_engine[2]
    durations = {
        name: _find_number(rf"{label} {NUMBER} sec", info_text)
        for label, name in labels.METRICS.items()
        if label in info_text
    }
    metrics = {name: Metric(seconds, "s", "lower") for name, seconds in durations.items() if seconds is not None}
    engine = other_engine[1] if other_engine else "tensorrt"
    reported = RunResult(conditions=conditions, metrics=metrics)
    if "FAILED" in states:
        return Log(engine, replace(reported, error=RunError("job", _failure(messages))), states=states)

    warning_text = "\n".join(message.text for message in messages if message.level == "W")
    summary = _summary(info_text, warning_text, conditions.get("implicit_batch", 1))
    profile = _profile(lines, conditions)
    warnings = [RunWarning(*groups) for groups in re.findall(r"^\* \[([a-z0-9_]+)\] (.*)", warning_text, re.MULTILINE)]
    reported = replace(reported, summary=summary, profile=profile, warnings=warnings)
    return Log(
        engine,
        reported,
        layers=_layers(messages),
        outputs=_outputs(lines),
        states=states,
        output_shapes=_shapes("output", info_text),
    )


def flag(command: str | None, name: str) -> str | None:
    """Finds the value of a flag in trtexec's command line, which it prints without quotes."""
    values = re.findall(rf"(?:^| )--{name}=(.*?)(?= --|$)", command or "")
    return values[-1].strip() if values else None


def _shapes(role: str, info_text: str) -> dict[str, list[int]]:
    pattern = rf"^(?:Created {role}|{role.title()}) binding for (.*) with dimensions ([\dx]*)(?: |$)"
    return {name: parse_shape(shape) for name, shape in re.findall(pattern, info_text, re.MULTILINE)}


def _split(text: str) -> tuple[list[Message], list[re.Match[str]]]:
    """Splits a log into its messages and banners.

    A prefix before a date or a banner, such as a CI server's timestamp, is dropped from the lines after it too.
    """
    messages = [Message("", "", [])]
    banners = []
    stamp = ""
    for line in text.split("\n"):
        dated = DATED.search(line)
        if marked := dated or BANNER.search(line.rstrip()):
            stamp = line[: marked.start()]
        else:
            line = _unstamped(line, stamp)
        if message := dated or UNDATED.match(line):
            messages.append(Message(message[1], message[2].rstrip(), []))
        elif marked:
            banners.append(marked)
        else:
            messages[-1].more.append(line.rstrip())
    return messages, banners


def _unstamped(line: str, stamp: str) -> str:
    """Returns the line without a prefix like `stamp`, from which it may differ in its digits.

    An empty line may have lost the space after its prefix.
    """
    if not 0 < len(stamp) <= MAX_STAMP:
        return line
    line_form, stamp_form = (re.sub(r"\d", "0", prefix).rstrip() for prefix in (line[: len(stamp)], stamp))
    return line[len(stamp) :] if line_form == stamp_form else line


def _find_number(pattern: str, info_text: str) -> float | None:
    match = re.search(f"^{pattern}", info_text, re.MULTILINE)
    return float(match[1]) if match else None


def _failure(messages: list[Message]) -> str:
    errors = [
        message
        for message in messages
        if message.level in "EF" and message.text and not re.search("--- (Begin|End) node", message.text)
    ]
    if not errors:
        return f"trtexec failed without an error line; the last that it printed was: {messages[-1].text[:300]}".rstrip()
    return " ".join(" | ".join(" ".join([message.text, *message.more]) for message in errors).split())[:1500].rstrip()


def _version(info_text: str, tag: str | None) -> str | None:
    """Returns TensorRT's version with dots: 8401 is 8.4.1, and 101601 is 10.16.1."""
    printed = re.search(r"^TensorRT version: (\S+)", info_text, re.MULTILINE)
    digits = printed[1] if printed else tag
    parts = re.fullmatch(r"(\d)(\d)(\d\d)|(\d\d)(\d\d)(\d\d)", digits or "")
    return ".".join(str(int(part)) for part in parts.groups() if part) if parts else digits


def _conditions(info_text: str, banner: re.Match[str] | None) -> dict[str, Any]:
    options = dict(reversed(re.findall(r"^([\w -]+): (.+)", info_text, re.MULTILINE)))
    conditions: dict[str, Any] = {
        "command": banner and banner[3],
        "engine_version": _version(info_text, banner and banner[2]),
        "precision": options.get("Precision") if "Load engine" not in options else None,  # or it is only a default
        **{key: options[label].removesuffix(unit) for label, (key, unit) in labels.DEVICE.items() if label in options},
        "timing": _timing(info_text, options) or None,
    }
    # The tail of a log has lost the options, but repeats the command.
    if re.fullmatch(r"[1-9]\d{0,8}", batch := options.get("Batch") or flag(conditions["command"], "batch") or ""):
        conditions["implicit_batch"] = int(batch)
    if (
        "warmup_s" not in (conditions["timing"] or {})
        and (warmup_ms := _find_number(NUMBER, flag(conditions["command"], "warmUp") or "")) is not None
    ):
        conditions["timing"] = {**(conditions["timing"] or {}), "warmup_s": warmup_ms / 1000}
    conditions["shapes"] = _shapes("input", info_text) or None
    return {key: value for key, value in conditions.items() if value is not None}


def _timing(info_text: str, options: dict[str, str]) -> dict[str, Any]:
    warmup_ms = _find_number(rf"(?:Duration: .*\(\+ |Warmup completed \d+ queries over ){NUMBER} ?ms", info_text)
    idle_ms, streams = (
        _find_number(rf"Idle time: {NUMBER}ms", info_text),
        _find_number(r"(?:Inference )?Streams: ([1-9]\d{0,3})$", info_text),
    )
    iterations = _find_number(r"Iterations: (\d{1,15})$", info_text)
    timing = {
        "warmup_s": warmup_ms and warmup_ms / 1000,
        "duration_s": _find_number(rf"Duration: {NUMBER}s", info_text),
        "iterations": None if iterations is None else int(iterations * (streams or 1)),  # trtexec counts per stream
        "idle_s": idle_ms and idle_ms / 1000,
        "streams": streams and int(streams),
        "in_flight": {"Enabled": 1, "Disabled": 2}.get(options.get("ExposeDMA", "")),
        **{key: options[label] == "Enabled" for label, key in labels.SWITCHES.items() if label in options},
    }
    return {key: value for key, value in timing.items() if value is not None}


def _statistics(info_text: str) -> dict[str, dict[str, float]]:
    """Returns the printed statistics by phase, then by name: min, max, mean, median, and percentiles such as p99."""
    by_phase: dict[str, dict[str, float]] = {}
    blocks = {"host latency": "latency_ms", "enqueue time": "enqueue_ms", "gpu compute": "compute_ms"}  # of 7.x
    block = None
    for line in info_text.split("\n"):
        label, _, rest = line.partition(": ")
        block = blocks.get(line.lower(), block)
        if label in labels.PHASES:
            for name, percent, value in re.findall(
                rf"(min|max|mean|median|percentile\({NUMBER}%\)) = {NUMBER} ms", rest
            ):
                by_phase.setdefault(labels.PHASES[label], {})[f"p{float(percent):g}" if percent else name] = float(
                    value
                )
        elif block and label in ("min", "max", "mean", "median", "percentile"):
            values = re.findall(rf"{NUMBER} ms(?: at {NUMBER}%)?", rest)
            for phase, (value, percent) in zip((block, "end_to_end_ms"), values, strict=False):
                by_phase.setdefault(phase, {})[f"p{float(percent):g}" if percent else label] = float(value)
    return by_phase


def _summary(info_text: str, warning_text: str, batch: int) -> Summary | None:
    """Returns the printed summary, or None if there is none.

    With an implicit batch, trtexec counts samples as queries. With an explicit one, 7.x counts no queries at all.
    """
    by_phase = _statistics(info_text)
    if not by_phase and "Performance summary" not in info_text:
        return None
    phases = {
        phase: Stats(
            min=values["min"],
            max=values["max"],
            mean=values.get("mean"),
            median=values["median"],
            p90=values.get("p90"),
            p95=values.get("p95"),
            p99=values.get("p99"),
            cv_percent=None,
        )
        for phase, values in by_phase.items()
        if values.keys() >= {"min", "max", "median"}
    }
    walltime_s = _find_number(rf"(?:Total Host Walltime|walltime): {NUMBER} s", info_text)
    total_s = _find_number(rf"(?:Total GPU Compute Time|total compute time): {NUMBER} s", info_text)
    if walltime_s is None or total_s is None or not phases.keys() >= {"latency_ms", "compute_ms"}:
        raise ValueError("its summary is cut short")
    compute = replace(
        phases["compute_ms"], cv_percent=_find_number(rf".*coefficient of variance = {NUMBER}%", warning_text)
    )
    queries, warmup = (
        _find_number(rf"{start} (\d{{1,15}}) queries", info_text) for start in ("Timing trace has", "Warmup completed")
    )
    throughput = _find_number(rf"[Tt]hroughput: {NUMBER} qps", info_text)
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
    """Reads the profile's table, and adds its count of iterations to `conditions`."""
    titles = (
        (at, match) for at, line in enumerate(lines) if (match := re.match(r"=== Profile \((\d{1,15}) iter", line))
    )
    at, title = next(titles, (0, None))
    if not title:
        return None
    conditions["profile_iterations"] = int(title[1])
    header, *rows = lines[at + 1 :] or [""]
    numbers = r"\s+".join([r"(-?nan|\d{1,15}(?:\.\d*)?)"] * (4 if "Median" in header else 3))
    name_first = header.lstrip().startswith("Layer")  # up to 8.5
    pattern = re.compile(rf"(.*\S)\s+{numbers}" if name_first else rf"{numbers}\s+(.*)")
    layers = []
    for row in rows:
        if not (match := pattern.fullmatch(row.strip())):
            break
        name, *words = match.groups() if name_first else (match.groups()[-1], *match.groups()[:-1])
        total, mean, *median, percent = (0.0 if "nan" in word else float(word) for word in words)
        layers.append(LayerTime(name, total, mean, median[0] if median else None, percent))
    if not layers or layers[-1].name != "Total":
        raise ValueError("its profile table is cut short")
    return layers[:-1]


def _layers(messages: list[Message]) -> Layers | None:
    message = next(
        (candidate for candidate in messages if candidate.level == "I" and candidate.text == "Layers:"), None
    )
    if not message:
        return None
    listed, *rest = "\n".join(message.more).strip().split("\n\n")
    detailed = (re.match(r"Name: (.*?), LayerType: (\w+)", line) or line for line in listed.splitlines())
    layers: Layers = {
        "Layers": [layer if isinstance(layer, str) else {"Name": layer[1], "LayerType": layer[2]} for layer in detailed]
    }
    if rest and rest[0].startswith("Bindings:"):
        layers["Bindings"] = rest[0].splitlines()[1:]
    return layers if layers["Layers"] else None


def _outputs(lines: list[str]) -> dict[str, NDArray[Any]]:
    arrays = {}
    rest = lines[lines.index("Output Tensors:") + 1 :] if "Output Tensors:" in lines else []
    for title, values in zip(rest[::2], rest[1::2], strict=False):
        if not (match := re.fullmatch(r"(.*): \(([\dx]*)\)", title)):
            break
        arrays[match[1]] = outputs.array(
            match[2], [int(word) if word.lstrip("-").isdigit() else word for word in values.split()]
        )
    return arrays
