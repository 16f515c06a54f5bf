"""trtexec's command line, in its spellings from 8 to 11, as a spec and a wish for a report."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.util.suggest import suggest

from . import known, options
from .values import Given, by_name, number, whole

_NEED_INFERENCE = [
    *("exportTimes", "exportProfile", "exportOutput", "dumpProfile", "dumpOutput"),
    *("dumpRawBindingsToFile", "saveDebugTensors"),
]
_FOR_CALIBRATION = "calibProfile", "minShapesCalib", "optShapesCalib", "maxShapesCalib"


@dataclass
class Command:
    spec: dict[str, Any]
    device: str | None  # within a host
    printed: set[str]  # of known.PRINTED
    avg_runs: int
    percentiles: list[float]
    files: dict[str, str] = field(default_factory=dict)  # times, profile, output, layers, engine, timing_cache
    tensor_files: dict[str, str] = field(default_factory=dict)  # by tensor
    warnings: list[str] = field(default_factory=list)


def parse(arguments: Sequence[str]) -> Command:
    given, profiles = _given(arguments)
    if not given.keys() & {"onnx", "loadEngine"}:
        raise BadInput("give either --onnx=FILE or --loadEngine=FILE")
    warnings = []
    if "loadEngine" in given and given.pop("versionCompatible", None) is not None:
        warnings.append(
            "--versionCompatible: an engine's own host code is never run; build it with --excludeLeanRuntime"
        )
    for flags, why in _ignored(given):
        for flag in [each for each in flags if each in given]:
            warnings.append(f"--{flag} has no effect {why}, in trtexec or here")
            del given[flag]
    if "threads" in given and whole(given, "infStreams", 1, 1) > 1:
        raise BadInput("--threads: one thread serves all streams; to launch them faster, pass --useCudaGraph")

    building = {} if "loadEngine" in given else options.for_building(given, profiles)
    spec: dict[str, Any] = {"model": given.get("onnx") or given["loadEngine"], "timing": _timing(given)}
    spec |= {"options": building | options.for_loading(given), "inputs": options.inputs(given, profiles)}
    tensor_files = by_name(given, "saveDebugTensors", str)
    spec["collect"] = {
        "profile": bool(given.keys() & {"dumpProfile", "exportProfile"}),
        "inputs": bool(given.keys() & {"dumpInput", "dumpRawBindingsToFile"}),
        **({"layers": list(tensor_files)} if tensor_files else {}),
    }
    set_by: dict[str, str] = {}
    for flag, (table, key, value) in known.SWITCHES.items():
        if flag in given and set_by.setdefault(key, flag) != flag:
            raise BadInput(f"--{set_by[key]} and --{flag} contradict each other")
        if flag in given:
            spec[table][key] = value

    device = f"cuda:{whole(given, 'device', 0)}" if "device" in given else None
    device = f"dla:{whole(given, 'useDLACore', 0)}" if "useDLACore" in given else device
    percentiles = [number("percentile", each, 0, 100) for each in given.get("percentile", "90,95,99").split(",")]
    written = {**known.EXPORTS, "saveEngine": "engine", "timingCacheFile": "timing_cache"}
    files = {what: given[flag] for flag, what in written.items() if flag in given}
    printed = given.keys() & set(known.PRINTED)
    return Command(spec, device, printed, whole(given, "avgRuns", 10, 1), percentiles, files, tensor_files, warnings)


def _ignored(given: Given) -> Iterator[tuple[Sequence[str], str]]:
    """The flags that trtexec would pass over on this command line, and when it does. Each may be gone by the next."""
    if given.get("useDLACore") == "-1":  # its word for none
        del given["useDLACore"]
    if "loadEngine" in given:
        building = [flag for flag, (table, _, _) in known.SWITCHES.items() if table == "options"]
        shapes = ["minShapes", "maxShapes"] * ("optShapes" in given or "shapes" in given)
        yield (
            ["onnx", *building, *shapes, *known.FOR_BUILDING, *known.BUILDER_FLAGS, *known.PRECISIONS],
            "with --loadEngine",
        )
    if "useDLACore" not in given:
        yield ["allowGPUFallback"], "without --useDLACore"
    if "skipInference" in given:
        yield _NEED_INFERENCE, "with --skipInference"
    if "stronglyTyped" in given:
        yield list(known.PRECISIONS), "with --stronglyTyped"
    if not given.keys() & {"int8", "best"}:
        yield ["calib"], "without --int8"
    if "calib" not in given:
        yield _FOR_CALIBRATION, "without --calib"
    if "optShapesCalib" in given:
        yield ["calibProfile"], "with --optShapesCalib"
    if given.get("precisionConstraints", "none") == "none":
        yield ["layerPrecisions", "layerOutputTypes"], "without --precisionConstraints"
    if "noBuilderCache" in given:
        yield ["timingCacheFile"], "with --noBuilderCache"


def _given(arguments: Sequence[str]) -> tuple[Given, list[Given]]:
    """The flags, and those of each optimisation profile. The shapes that follow a --profile are its own."""
    given, profiles, numbered = Given(), {0: Given()}, set[int]()
    profile = profiles[0]
    for argument in arguments:
        flag, value = _flag(argument)
        if flag == "profile":
            if (index := whole({flag: value}, flag, 0)) in numbered or (not numbered and profile):
                raise BadInput(f"{argument} is given twice, or comes after shapes that belong to no --profile")
            profile = profiles.setdefault(index, Given())
            numbered.add(index)
        elif flag in ("plugins", "loadInputs") and flag in given:
            given[flag] += f",{value}"
        elif (profile if flag in known.SHAPES else given).setdefault(flag, value) != value:
            raise BadInput(f"{argument.partition('=')[0]} is given twice")
        else:
            given.setdefault(flag, value)
    if numbered != set(range(len(numbered))):
        raise BadInput("--profile: the profiles must be numbered from 0, with none left out")
    return given, [profiles[index] for index in range(len(profiles))]


def _flag(argument: str) -> tuple[str, str]:
    typed, has_value, value = argument.partition("=")
    if not typed.startswith("--"):
        raise BadInput(f"{argument} is no flag; trtexec's are written as in --onnx=model.onnx")
    flag = known.SYNONYMS.get(typed[2:], typed[2:])
    if flag not in known.BARE + known.VALUED:
        near = suggest(typed, [f"--{each}" for each in known.BARE + known.VALUED], cutoff=0.85)
        hint = near if near.startswith("did") else "`benchfleet trtexec --help` lists those that it takes"
        raise BadInput(f"benchfleet does not take trtexec's {typed}; {known.REFUSED.get(flag, hint)}")
    if flag in known.VALUED and not value:
        raise BadInput(f"{typed} needs a value, as in {typed}=...")
    if flag in known.BARE and has_value:
        raise BadInput(f"{typed} takes no value")
    return flag, value


def _timing(given: Given) -> dict[str, Any]:
    if "skipInference" in given:  # one query still shows that the engine runs
        return {"warmup": "0", "iterations": 1}
    streams, duration = whole(given, "infStreams", 1, 1), number("duration", given.get("duration", "3"))
    timing = {"streams": streams, "iterations": max(whole(given, "iterations", 10), 1) * streams}
    milliseconds = {"warmup": ("warmUp", "200"), "idle": ("idleTime", "0")}
    waits = {key: f"{number(flag, given.get(flag, default)):f}ms" for key, (flag, default) in milliseconds.items()}
    return {**timing, **waits, **({"duration": f"{duration:f}s"} if duration else {})}
