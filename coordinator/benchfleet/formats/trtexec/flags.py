"""trtexec's command line, in its spellings from 8 to 11, as a spec and a wish for a report."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.words import suggest

from ...units import parse_shape

# A flag without a value, and the key of a spec that it sets.
SWITCHES: dict[str, tuple[str, str, Any]] = {
    "noTF32": ("options", "tf32", False),
    "stronglyTyped": ("options", "strongly_typed", True),
    "allowGPUFallback": ("options", "gpu_fallback", True),
    "exposeDMA": ("timing", "in_flight", 1),
    "noDataTransfers": ("timing", "transfers", False),
    "includeDataTransfers": ("timing", "transfers", True),
    "useSpinWait": ("timing", "spin_wait", True),
    "noSpinWait": ("timing", "spin_wait", False),
    "useCudaGraph": ("timing", "cuda_graph", True),
    "noCudaGraph": ("timing", "cuda_graph", False),
}
PRECISIONS = {"fp16": ["fp16"], "bf16": ["bf16"], "fp8": ["fp8"], "int8": ["int8"], "best": ["fp16", "int8"]}
PRINTED = ["verbose", "dumpProfile", "dumpLayerInfo", "dumpInput", "dumpOutput", "skipInference"]
ALWAYS_SO = ["explicitBatch", "separateProfileRun"]
EXPORTS = {"exportTimes": "times", "exportProfile": "profile", "exportOutput": "output", "exportLayerInfo": "layers"}
VALUED = [
    *"onnx loadEngine saveEngine timingCacheFile calib workspace memPoolSize builderOptimizationLevel sparsity".split(),  # noqa: SIM905
    *"shapes minShapes optShapes maxShapes useProfile loadInputs plugins device useDLACore profilingVerbosity".split(),  # noqa: SIM905
    *"warmUp duration iterations idleTime infStreams avgRuns percentile".split(),  # noqa: SIM905
    *EXPORTS,
]
OLDER = {"streams": "infStreams", "buildOnly": "skipInference", "staticPlugins": "plugins", "dynamicPlugins": "plugins"}
INSTEAD = {
    "batch": "implicit batch is gone; give the batch in --shapes",
    "maxBatch": "implicit batch is gone; give the batch in --maxShapes",
    "threads": "one thread serves all streams",
    "dumpRawBindingsToFile": "use `benchfleet export last --format raw`",
    "inputIOFormats": "inputs have the model's types, in linear layout",
    "outputIOFormats": "outputs have the model's types, in linear layout",
    "profile": "a build has one optimisation profile",
}

Given = dict[str, str]


@dataclass
class Command:
    spec: dict[str, Any]
    device: str | None  # within a host
    printed: set[str]  # of PRINTED
    avg_runs: int
    percentiles: list[float]
    files: dict[str, str] = field(
        default_factory=dict
    )  # to write: times, profile, output, layers, engine, timing_cache


def parse(arguments: Sequence[str]) -> Command:
    given = _given(arguments)
    if ("onnx" in given) == ("loadEngine" in given):
        raise BadInput("give either --onnx=FILE or --loadEngine=FILE")
    spec: dict[str, Any] = {"model": given.get("onnx") or given["loadEngine"], "timing": _timing(given)}
    spec |= {"options": _options(given), "inputs": _inputs(given)}
    spec["collect"] = {"profile": bool(given.keys() & {"dumpProfile", "exportProfile"}), "inputs": "dumpInput" in given}
    set_by: dict[str, str] = {}
    for flag, (table, key, value) in SWITCHES.items():
        if flag in given and set_by.setdefault(key, flag) != flag:
            raise BadInput(f"--{set_by[key]} and --{flag} contradict each other")
        if flag in given:
            spec[table][key] = value

    device = f"cuda:{_whole(given, 'device', 0)}" if "device" in given else None
    if "useDLACore" in given:
        device = f"dla:{_whole(given, 'useDLACore', 0)}"
    elif "allowGPUFallback" in given:
        raise BadInput("--allowGPUFallback would have no effect without --useDLACore")
    percentiles = [_number("percentile", each, 0, 100) for each in given.get("percentile", "90,95,99").split(",")]
    written = {**EXPORTS, "saveEngine": "engine", "timingCacheFile": "timing_cache"}
    files = {what: given[flag] for flag, what in written.items() if flag in given}
    return Command(spec, device, given.keys() & set(PRINTED), _whole(given, "avgRuns", 10, 1), percentiles, files)


def _given(arguments: Sequence[str]) -> Given:
    bare, given = [*SWITCHES, *PRECISIONS, *PRINTED, *ALWAYS_SO], Given()
    for argument in arguments:
        typed, has_value, value = argument.partition("=")
        flag = OLDER.get(typed[2:], typed[2:]) if typed.startswith("--") else None
        if flag is None:
            raise BadInput(f"{argument} is no flag; trtexec's are written as in --onnx=model.onnx")
        if flag not in bare + VALUED:
            near = suggest(typed, [f"--{each}" for each in bare + VALUED], cutoff=0.85)
            hint = INSTEAD.get(flag) or (
                near if near.startswith("did") else "`benchfleet trtexec --help` lists those that it takes"
            )
            raise BadInput(f"benchfleet does not take trtexec's {typed}; {hint}")
        if not value if flag in VALUED else has_value:
            raise BadInput(f"{typed} needs a value, as in {typed}=..." if flag in VALUED else f"{typed} takes no value")
        if flag in ("plugins", "loadInputs") and flag in given:
            value = f"{given[flag]},{value}"
        elif given.get(flag, value) != value:
            raise BadInput(f"{typed} is given twice")
        given[flag] = value
    return given


def _number(flag: str, text: str, least: float = 0, most: float = 1e9) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not least <= number <= most:
        raise BadInput(f"--{flag}={text}: expected a number from {least:g} to {most:,.0f}")
    return number


def _whole(given: Given, flag: str, default: int, least: int = 0) -> int:
    number = _number(flag, given.get(flag, str(default)), least)
    if number % 1:
        raise BadInput(f"--{flag}={given[flag]}: expected a whole number")
    return int(number)


def _timing(given: Given) -> dict[str, Any]:
    if "skipInference" in given:  # one query still shows that the engine runs
        for flag in given.keys() & {"exportTimes", "exportProfile", "exportOutput", "dumpProfile", "dumpOutput"}:
            raise BadInput(f"--{flag} would have no effect with --skipInference")
        return {"warmup": "0", "iterations": 1}
    streams, duration = _whole(given, "infStreams", 1, 1), _number("duration", given.get("duration", "3"))
    timing = {"streams": streams, "iterations": max(_whole(given, "iterations", 10), 1) * streams}
    milliseconds = {"warmup": ("warmUp", "200"), "idle": ("idleTime", "0")}
    waits = {key: f"{_number(flag, given.get(flag, default)):f}ms" for key, (flag, default) in milliseconds.items()}
    return {**timing, **waits, **({"duration": f"{duration:f}s"} if duration else {})}


def _by_name(given: Given, flag: str, convert: Callable[[str], Any] = parse_shape) -> dict[str, Any]:
    """From `name:value,name:value`. A name may be quoted, and may hold colons; a shape may have commas."""
    found = {}
    for item in re.findall(r"""(?:'[^']*'|"[^"]*"|[^,]|,(?= *\d+ *(?:,|$)))+""", given.get(flag, "")):
        name, _, value = item.rpartition(":")
        try:
            if not name:
                raise ValueError(f"expected NAME:VALUE, got {item!r}")
            found[name.strip("'\"")] = convert("" if value == "scalar" else value)
        except ValueError as error:
            raise BadInput(f"--{flag}: {error}") from None
    return found


def _inputs(given: Given) -> dict[str, dict[str, Any]]:
    inputs = {
        name: {"shape": shape} for name, shape in (_by_name(given, "optShapes") | _by_name(given, "shapes")).items()
    }
    for name, file in _by_name(given, "loadInputs", str).items():
        inputs.setdefault(name, {})["file"] = file
    return inputs


def _options(given: Given) -> dict[str, Any]:
    options: dict[str, Any] = {f"{bound}_shapes": _by_name(given, f"{bound}Shapes") for bound in ("min", "opt", "max")}
    options["precision"] = sorted({name for flag in PRECISIONS if flag in given for name in PRECISIONS[flag]})
    options["plugins"] = given["plugins"].split(",") if "plugins" in given else None
    options |= {"calibration_cache": given.get("calib"), "timing_cache": given.get("timingCacheFile")}
    options |= {"keep_engine": "saveEngine" in given, "workspace": _workspace(given)}
    options["optimization_profile"] = _whole(given, "useProfile", 0)
    if (sparsity := given.get("sparsity", "disable").lower()) not in ("enable", "disable"):
        raise BadInput(f"--sparsity={given['sparsity']}: expected enable or disable; benchfleet never alters weights")
    options["sparsity"] = sparsity == "enable"
    chosen = {key: value for key, value in options.items() if value}
    if "builderOptimizationLevel" in given:
        chosen["optimization_level"] = _whole(given, "builderOptimizationLevel", 0)
    return chosen


def _workspace(given: Given) -> str | None:
    if "memPoolSize" not in given:
        return f"{_number('workspace', given['workspace']):f}MiB" if "workspace" in given else None
    match = re.fullmatch(r"workspace:([\d.]+)([BKMG]?)(?:iB)?", given["memPoolSize"], re.IGNORECASE)
    if not match or "workspace" in given:
        raise BadInput(
            f"--memPoolSize={given['memPoolSize']}: only the workspace can be set, once, as in workspace:1024"
        )
    unit = match[2].upper() or "M"
    return f"{_number('memPoolSize', match[1], most=1e12):f}{'B' if unit == 'B' else unit + 'iB'}"
