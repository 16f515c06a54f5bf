"""Turns trtexec's flags into the options and inputs of a spec for TensorRT."""

import re
from collections.abc import Sequence
from typing import Any

from benchfleet_protocol.errors import BadInput
from benchfleet_runner.wildcards import matching

from . import known, values
from .values import Flags, by_name, whole, word

Shapes = dict[str, list[int]]

_POOLS = {
    "workspace": "workspace",
    "dlaSRAM": "dla_managed_sram",
    "dlaLocalDRAM": "dla_local_dram",
    "dlaGlobalDRAM": "dla_global_dram",
    "tacticSharedMem": "tactic_shared_memory",
}
_FEATURES = {
    "runtimeActivationResize": "runtime_activation_resize_10_10",
    "multiDeviceRuntime": "multidevice_runtime_10_16",
}
_LEVELS = {"none": None, "ampere+": "ampere_plus", "sameComputeCapability": "same_compute_capability"}


def inputs(flags: Flags, profiles: Sequence[Flags]) -> dict[str, dict[str, Any]]:
    """Returns the spec's `inputs`.

    Without --shapes or a file that has a shape, an input has the opt shape of the profile that is used.
    """
    index = whole(flags, "useProfile", 0)
    usual = _profile(profiles[index], {})["opt_shapes"] if index < len(profiles) else {}
    shapes, files = by_name(flags, "shapes"), by_name(flags, "loadInputs", str)
    settled = [*shapes, *(name for name, file in files.items() if file.lower().endswith((".npy", ".npz")))]
    usual = {name: shape for name, shape in usual.items() if not matching(name, settled)}
    table = {name: {"shape": shape} for name, shape in (usual | shapes).items()}
    for name, file in files.items():
        table.setdefault(name, {})["file"] = file
    return table


def _profile(flags: Flags, run: Shapes) -> dict[str, Shapes]:
    """Returns a profile's min, opt and max shapes, with those that are missing filled in.

    A missing opt shape is the max, or else the min. A missing bound is the opt, widened to the shape that is run.
    Beside a single bound, which trtexec would take for the only shape, the opt is the shape that is run.
    """
    least, usual, most = (by_name(flags, flag) for flag in known.SHAPES)
    run = {name: run[pattern] for name in least | most | usual if (pattern := matching(name, run))}
    usual = least | most | {name: run[name] for name in (least.keys() ^ most.keys()) & run.keys()} | usual

    def bounds(choose: Any) -> Shapes:
        fitting = {name: run[name] for name in usual if len(run.get(name, [])) == len(usual[name]) and name in run}
        return {name: list(map(choose, shape, fitting.get(name, shape))) for name, shape in usual.items()}

    return {"min_shapes": bounds(min) | least, "opt_shapes": usual, "max_shapes": bounds(max) | most}


def for_loading(flags: Flags) -> dict[str, Any]:
    """Returns the options that a built engine takes too."""
    word(flags, "useRuntime", ["full"], "; the lean and dispatch runtimes are not hosted")
    allocation = word(flags, "allocationStrategy", ["static", "profile", "runtime"])
    options = {
        "plugins": flags["plugins"].split(",") if "plugins" in flags else None,
        "keep_engine": "saveEngine" in flags,
        "optimization_profile": whole(flags, "useProfile", 0),
        "allocation": allocation != "static" and allocation,
        "weight_streaming_budget": _streaming_budget(flags.get("weightStreamingBudget", "-2")),
        "persistent_cache": values.number("persistentCacheRatio", flags.get("persistentCacheRatio", "0"), 0, 1),
        "start_delay": (delay := values.number("sleepTime", flags.get("sleepTime", "0"))) and f"{delay:f}ms",
    }
    set_options = {key: value for key, value in options.items() if value}
    if "tempfileControls" in flags:
        permissions = {"in_memory": "allow", "temporary": "allow"} | by_name(flags, "tempfileControls", str)
        if len(permissions) > 2 or set(permissions.values()) - {"allow", "deny"}:
            raise BadInput(
                "--tempfileControls: expected in_memory or temporary, each with allow or deny", "invalid_value"
            )
        set_options["temporary_files"] = [name for name, permission in permissions.items() if permission == "allow"]
    return set_options


def _streaming_budget(text: str) -> str | None:
    special = {"-2": None, "-1": "auto"}
    return (
        special[text] if text in special else text if "%" in text else values.size("weightStreamingBudget", text, "B")
    )


def for_building(flags: Flags, profiles: Sequence[Flags]) -> dict[str, Any]:
    """Returns the options for building an engine from ONNX."""
    word(flags, "runtimePlatform", ["SameAsBuild"], "; an engine for another platform cannot be measured")
    precision = sorted({name for flag in known.PRECISIONS if flag in flags for name in known.PRECISIONS[flag]})
    if "useDLACore" in flags and "int8" not in precision and "stronglyTyped" not in flags:
        precision = sorted({*precision, "fp16"})  # as trtexec does, since a DLA has no fp32
    formats = {f"{side}_formats": flags.get(f"{side}IOFormats") for side in ("input", "output")}
    has_int8 = "int8" in precision or any("int8:" in (text or "").replace("uint8", "") for text in formats.values())
    constraints = word(flags, "precisionConstraints", ["none", "obey", "prefer"])
    options = {
        "precision": precision,
        "best": "best" in flags,
        "calibration_cache": flags.get("calib"),
        "calibration_shapes": _calibration_shapes(flags, profiles),
        "dummy_scales": has_int8 and not flags.keys() & {"calib", "stronglyTyped"},
        "dla_defaults": "useDLACore" in flags,
        "timing_cache": flags.get("timingCacheFile"),
        "sparsity": word(flags, "sparsity", ["disable", "enable"], "; benchfleet never alters weights") == "enable",
        "builder_flags": [name for flag, name in known.BUILDER_FLAGS.items() if flag in flags],
        "precision_constraints": constraints != "none" and constraints,
        "layer_precisions": by_name(flags, "layerPrecisions", str),
        "layer_output_types": by_name(flags, "layerOutputTypes", str),
        "layer_devices": by_name(flags, "layerDeviceTypes", str),
        "tactic_sources": {_tactics(name): enabled for name, enabled in values.signed(flags, "tacticSources").items()},
        "preview_features": {_feature(name): enabled for name, enabled in values.signed(flags, "preview").items()},
        "hardware_compatibility": _LEVELS[word(flags, "hardwareCompatibilityLevel", _LEVELS)],
        "timing_iterations": "avgTiming" in flags and whole(flags, "avgTiming", 0, 1),
        "debug_tensors": values.names(flags, "markDebug"),
        **formats,
        **_pools(flags),
        **_shapes(flags, profiles),
    }
    set_options = {key: value for key, value in options.items() if value}
    for flag, key in ("builderOptimizationLevel", "optimization_level"), ("maxAuxStreams", "aux_streams"):
        if flags.get(flag, "-1") != "-1":  # -1 leaves it to TensorRT
            set_options[key] = whole(flags, flag, 0)
    return set_options


def _shapes(flags: Flags, profiles: Sequence[Flags]) -> dict[str, Any]:
    used, run = whole(flags, "useProfile", 0), by_name(flags, "shapes")
    ranges = [_profile(profile, run if index == used else {}) for index, profile in enumerate(profiles)]
    return {"profiles": ranges} if ranges[1:] else ranges[0]


def _calibration_shapes(flags: Flags, profiles: Sequence[Flags]) -> Shapes:
    """Returns the shapes to calibrate with. Calibration has one shape, so trtexec heeds only the opt of its flags."""
    if flags.keys() & {"minShapesCalib", "maxShapesCalib"} and "optShapesCalib" not in flags:
        raise BadInput("--minShapesCalib and --maxShapesCalib need --optShapesCalib", "missing_argument")
    if (index := whole(flags, "calibProfile", 0)) >= len(profiles):
        raise BadInput(f"--calibProfile={index}: there is no such --profile", "invalid_value")
    return by_name(flags, "optShapesCalib") or (_profile(profiles[index], {})["opt_shapes"] if index else {})


def _pools(flags: Flags) -> dict[str, Any]:
    sizes = {"workspace": flags["workspace"]} if "workspace" in flags else {}
    for name, text in by_name(flags, "memPoolSize", str).items():
        if name not in _POOLS or name in sizes:
            raise BadInput(
                f"--memPoolSize: {name} is given twice, or is not one of {', '.join(_POOLS)}", "invalid_value"
            )
        sizes[name] = text
    flag = "memPoolSize" if "memPoolSize" in flags else "workspace"
    pools = {_POOLS[name]: values.size(flag, text, "M") for name, text in sizes.items()}
    return {"workspace": pools.pop("workspace", None), "memory_pools": pools}


def _tactics(name: str) -> str:
    return name.lower().replace("cublaslt", "cublas_lt")


def _feature(name: str) -> str:
    """Returns TensorRT's name for a preview feature.

    profileSharing0806 ends in _0806, but aliasedPluginIO1003 ends in _10_03.
    """
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)
    return _FEATURES.get(name) or re.sub(r"_(1\d)(\d\d)$", r"_\1_\2", "_".join(words).lower())
