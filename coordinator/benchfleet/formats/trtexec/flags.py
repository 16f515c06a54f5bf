"""Parses trtexec's command line, as versions 8 to 11 spell it, into a spec and what to print and export."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.util.suggest import suggest

from . import known, options
from .values import Flags, by_name, number, whole

_NEED_INFERENCE = [
    *("exportTimes", "exportProfile", "exportOutput", "dumpProfile", "dumpOutput"),
    *("dumpRawBindingsToFile", "saveDebugTensors"),
]
_FOR_CALIBRATION = "calibProfile", "minShapesCalib", "optShapesCalib", "maxShapesCalib"


@dataclass
class Command:
    """A parsed command line: the spec to run, what to print, and the files to write."""

    spec: dict[str, Any]
    device: str | None  # its name on an agent, such as cuda:0
    printed: set[str]  # the flags of `known.PRINTED` that were given
    avg_runs: int
    percentiles: list[float]
    files: dict[str, str] = field(default_factory=dict)  # times, profile, output, layers, engine, timing_cache
    tensor_files: dict[str, str] = field(default_factory=dict)  # by tensor
    warnings: list[str] = field(default_factory=list)


def parse(arguments: Sequence[str]) -> Command:
    """Parses trtexec's arguments. A flag that trtexec itself would ignore is dropped, with a warning."""
    flags, profiles = _read_flags(arguments)
    if not flags.keys() & {"onnx", "loadEngine"}:
        raise BadInput("give either --onnx=FILE or --loadEngine=FILE", "missing_argument")
    warnings = []
    if "loadEngine" in flags and flags.pop("versionCompatible", None) is not None:
        warnings.append(
            "--versionCompatible: an engine's own host code is never run; build it with --excludeLeanRuntime"
        )
    for ignored, why in _ignored(flags):
        for flag in [name for name in ignored if name in flags]:
            warnings.append(f"--{flag} has no effect {why}, in trtexec or here")
            del flags[flag]
    if "threads" in flags and whole(flags, "infStreams", 1, 1) > 1:
        raise BadInput(
            "--threads: one thread serves all streams; to launch them faster, pass --useCudaGraph", "unsupported"
        )

    building = {} if "loadEngine" in flags else options.for_building(flags, profiles)
    spec: dict[str, Any] = {"model": flags.get("onnx") or flags["loadEngine"], "timing": _timing(flags)}
    spec |= {"options": building | options.for_loading(flags), "inputs": options.inputs(flags, profiles)}
    tensor_files = by_name(flags, "saveDebugTensors", str)
    spec["collect"] = {
        "profile": bool(flags.keys() & {"dumpProfile", "exportProfile"}),
        "inputs": bool(flags.keys() & {"dumpInput", "dumpRawBindingsToFile"}),
        **({"layers": list(tensor_files)} if tensor_files else {}),
    }
    set_by: dict[str, str] = {}
    for flag, (table, key, value) in known.SWITCHES.items():
        if flag in flags and set_by.setdefault(key, flag) != flag:
            raise BadInput(f"--{set_by[key]} and --{flag} contradict each other", "conflict")
        if flag in flags:
            spec[table][key] = value

    device = f"cuda:{whole(flags, 'device', 0)}" if "device" in flags else None
    device = f"dla:{whole(flags, 'useDLACore', 0)}" if "useDLACore" in flags else device
    percentiles = [number("percentile", percent, 0, 100) for percent in flags.get("percentile", "90,95,99").split(",")]
    file_flags = {**known.EXPORTS, "saveEngine": "engine", "timingCacheFile": "timing_cache"}
    files = {what: flags[flag] for flag, what in file_flags.items() if flag in flags}
    printed = flags.keys() & set(known.PRINTED)
    return Command(
        spec=spec,
        device=device,
        printed=printed,
        avg_runs=whole(flags, "avgRuns", 10, 1),
        percentiles=percentiles,
        files=files,
        tensor_files=tensor_files,
        warnings=warnings,
    )


def _ignored(flags: Flags) -> Iterator[tuple[Sequence[str], str]]:
    """Yields groups of flags that trtexec would ignore on this command line, each with the reason.

    The caller deletes each group from `flags` before the next is worked out.
    """
    if flags.get("useDLACore") == "-1":  # trtexec's value for no DLA
        del flags["useDLACore"]
    if "loadEngine" in flags:
        building = [flag for flag, (table, _, _) in known.SWITCHES.items() if table == "options"]
        shapes = ["minShapes", "maxShapes"] if flags.keys() & {"optShapes", "shapes"} else []
        yield (
            ["onnx", *building, *shapes, *known.FOR_BUILDING, *known.BUILDER_FLAGS, *known.PRECISIONS],
            "with --loadEngine",
        )
    if "useDLACore" not in flags:
        yield ["allowGPUFallback"], "without --useDLACore"
    if "skipInference" in flags:
        yield _NEED_INFERENCE, "with --skipInference"
    if "stronglyTyped" in flags:
        yield list(known.PRECISIONS), "with --stronglyTyped"
    if not flags.keys() & {"int8", "best"}:
        yield ["calib"], "without --int8"
    if "calib" not in flags:
        yield _FOR_CALIBRATION, "without --calib"
    if "optShapesCalib" in flags:
        yield ["calibProfile"], "with --optShapesCalib"
    if flags.get("precisionConstraints", "none") == "none":
        yield ["layerPrecisions", "layerOutputTypes"], "without --precisionConstraints"
    if "noBuilderCache" in flags:
        yield ["timingCacheFile"], "with --noBuilderCache"


def _read_flags(arguments: Sequence[str]) -> tuple[Flags, list[Flags]]:
    """Returns the flags, and the shape flags of each optimisation profile. Shapes belong to the last --profile."""
    flags = Flags()
    profiles = {0: Flags()}
    numbered: set[int] = set()
    profile = profiles[0]
    for argument in arguments:
        flag, value = _flag(argument)
        if flag == "profile":
            if (index := whole({flag: value}, flag, 0)) in numbered or (not numbered and profile):
                raise BadInput(
                    f"{argument} is given twice, or comes after shapes that belong to no --profile", "conflict"
                )
            profile = profiles.setdefault(index, Flags())
            numbered.add(index)
        elif flag in ("plugins", "loadInputs") and flag in flags:
            flags[flag] += f",{value}"
        elif (profile if flag in known.SHAPES else flags).setdefault(flag, value) != value:
            raise BadInput(f"{argument.partition('=')[0]} is given twice", "conflict")
        else:
            flags.setdefault(flag, value)
    if numbered != set(range(len(numbered))):
        raise BadInput("--profile: the profiles must be numbered from 0, with none left out", "invalid_value")
    return flags, [profiles[index] for index in range(len(profiles))]


def _flag(argument: str) -> tuple[str, str]:
    """Splits an argument into its flag's usual name and its value. Raises for a flag that is not taken."""
    typed, has_value, value = argument.partition("=")
    if not typed.startswith("--"):
        raise BadInput(f"{argument} is no flag; trtexec's are written as in --onnx=model.onnx", "invalid_value")
    flag = known.SYNONYMS.get(typed[2:], typed[2:])
    if flag not in known.BARE + known.VALUED:
        near = suggest(typed, [f"--{name}" for name in known.BARE + known.VALUED], cutoff=0.85)
        hint = near if near.startswith("did") else "`benchfleet trtexec --help` lists those that it takes"
        raise BadInput(
            f"benchfleet does not take trtexec's {typed}; {known.REFUSED.get(flag, hint)}",
            "unsupported" if flag in known.REFUSED else "unknown_name",
        )
    if flag in known.VALUED and not value:
        raise BadInput(f"{typed} needs a value, as in {typed}=...", "missing_argument")
    if flag in known.BARE and has_value:
        raise BadInput(f"{typed} takes no value", "invalid_value")
    return flag, value


def _timing(flags: Flags) -> dict[str, Any]:
    if "skipInference" in flags:  # one query still shows that the engine runs
        return {"warmup": "0", "iterations": 1}
    streams, duration = whole(flags, "infStreams", 1, 1), number("duration", flags.get("duration", "3"))
    timing = {"streams": streams, "iterations": max(whole(flags, "iterations", 10), 1) * streams}
    milliseconds = {"warmup": ("warmUp", "200"), "idle": ("idleTime", "0")}
    waits = {key: f"{number(flag, flags.get(flag, default)):f}ms" for key, (flag, default) in milliseconds.items()}
    return {**timing, **waits, **({"duration": f"{duration:f}s"} if duration else {})}
