"""From trtexec's flags to the options and inputs of a spec for TensorRT."""

import re
from collections.abc import Sequence
from typing import Any

from benchfleet_protocol.errors import BadInput
from benchfleet_runner.wildcards import matching

from . import known, values
from .values import Given, by_name, whole, word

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


def inputs(given: Given, profiles: Sequence[Given]) -> dict[str, dict[str, Any]]:
    """Without --shapes or a file that has a shape, an input has the opt shape of the profile that is used."""
    index = whole(given, "useProfile", 0)
    usual = _profile(profiles[index], {})["opt_shapes"] if index < len(profiles) else {}
    shapes, files = by_name(given, "shapes"), by_name(given, "loadInputs", str)
    settled = [*shapes, *(name for name, file in files.items() if file.lower().endswith((".npy", ".npz")))]
    usual = {name: shape for name, shape in usual.items() if not matching(name, settled)}
    found = {name: {"shape": shape} for name, shape in (usual | shapes).items()}
    for name, file in files.items():
        found.setdefault(name, {})["file"] = file
    return found


def _profile(given: Given, run: Shapes) -> dict[str, Shapes]:
    """A missing opt shape is the max, or else the min; and a missing bound is the opt, widened to what is run.

    Beside a single bound, which trtexec would take for the only shape, the opt is the shape that is run.
    """
    least, usual, most = (by_name(given, flag) for flag in known.SHAPES)
    run = {name: run[found] for name in least | most | usual if (found := matching(name, run))}
    usual = least | most | {name: run[name] for name in (least.keys() ^ most.keys()) & run.keys()} | usual

    def bounds(choose: Any) -> Shapes:
        fitting = {name: run[name] for name in usual if len(run.get(name, [])) == len(usual[name]) and name in run}
        return {name: list(map(choose, shape, fitting.get(name, shape))) for name, shape in usual.items()}

    return {"min_shapes": bounds(min) | least, "opt_shapes": usual, "max_shapes": bounds(max) | most}


def for_loading(given: Given) -> dict[str, Any]:
    word(given, "useRuntime", ["full"], "; the lean and dispatch runtimes are not hosted")
    allocation, controls = word(given, "allocationStrategy", ["static", "profile", "runtime"]), "tempfileControls"
    options = {
        "plugins": given["plugins"].split(",") if "plugins" in given else None,
        "keep_engine": "saveEngine" in given,
        "optimization_profile": whole(given, "useProfile", 0),
        "allocation": allocation != "static" and allocation,
        "weight_streaming_budget": _budget(given.get("weightStreamingBudget", "-2")),
        "persistent_cache": values.number("persistentCacheRatio", given.get("persistentCacheRatio", "0"), 0, 1),
        "start_delay": (delay := values.number("sleepTime", given.get("sleepTime", "0"))) and f"{delay:f}ms",
    }
    chosen = {key: value for key, value in options.items() if value}
    if controls in given:
        said = {"in_memory": "allow", "temporary": "allow"} | by_name(given, controls, str)
        if len(said) > 2 or set(said.values()) - {"allow", "deny"}:
            raise BadInput(f"--{controls}: expected in_memory or temporary, each with allow or deny")
        chosen["temporary_files"] = [name for name, each in said.items() if each == "allow"]
    return chosen


def _budget(text: str) -> str | None:
    special = {"-2": None, "-1": "auto"}
    return (
        special[text] if text in special else text if "%" in text else values.size("weightStreamingBudget", text, "B")
    )


def for_building(given: Given, profiles: Sequence[Given]) -> dict[str, Any]:
    word(given, "runtimePlatform", ["SameAsBuild"], "; an engine for another platform cannot be measured")
    precision = sorted({name for flag in known.PRECISIONS if flag in given for name in known.PRECISIONS[flag]})
    if "useDLACore" in given and "int8" not in precision and "stronglyTyped" not in given:
        precision = sorted({*precision, "fp16"})  # as trtexec does, since a DLA has no fp32
    formats = {f"{side}_formats": given.get(f"{side}IOFormats") for side in ("input", "output")}
    has_int8 = "int8" in precision or any("int8:" in (each or "").replace("uint8", "") for each in formats.values())
    constraints = word(given, "precisionConstraints", ["none", "obey", "prefer"])
    options = {
        "precision": precision,
        "best": "best" in given,
        "calibration_cache": given.get("calib"),
        "calibration_shapes": _calibration_shapes(given, profiles),
        "dummy_scales": has_int8 and not given.keys() & {"calib", "stronglyTyped"},
        "dla_defaults": "useDLACore" in given,
        "timing_cache": given.get("timingCacheFile"),
        "sparsity": word(given, "sparsity", ["disable", "enable"], "; benchfleet never alters weights") == "enable",
        "builder_flags": [name for flag, name in known.BUILDER_FLAGS.items() if flag in given],
        "precision_constraints": constraints != "none" and constraints,
        "layer_precisions": by_name(given, "layerPrecisions", str),
        "layer_output_types": by_name(given, "layerOutputTypes", str),
        "layer_devices": by_name(given, "layerDeviceTypes", str),
        "tactic_sources": {_tactics(name): each for name, each in values.signed(given, "tacticSources").items()},
        "preview_features": {_feature(name): each for name, each in values.signed(given, "preview").items()},
        "hardware_compatibility": _LEVELS[word(given, "hardwareCompatibilityLevel", _LEVELS)],
        "timing_iterations": "avgTiming" in given and whole(given, "avgTiming", 0, 1),
        "debug_tensors": values.names(given, "markDebug"),
        **formats,
        **_pools(given),
        **_shapes(given, profiles),
    }
    chosen = {key: value for key, value in options.items() if value}
    for flag, key in ("builderOptimizationLevel", "optimization_level"), ("maxAuxStreams", "aux_streams"):
        if given.get(flag, "-1") != "-1":  # which leaves it to TensorRT
            chosen[key] = whole(given, flag, 0)
    return chosen


def _shapes(given: Given, profiles: Sequence[Given]) -> dict[str, Any]:
    used, run = whole(given, "useProfile", 0), by_name(given, "shapes")
    ranges = [_profile(each, run if index == used else {}) for index, each in enumerate(profiles)]
    return {"profiles": ranges} if ranges[1:] else ranges[0]


def _calibration_shapes(given: Given, profiles: Sequence[Given]) -> Shapes:
    """Calibration has one shape, so of the three flags trtexec heeds only the opt."""
    if given.keys() & {"minShapesCalib", "maxShapesCalib"} and "optShapesCalib" not in given:
        raise BadInput("--minShapesCalib and --maxShapesCalib need --optShapesCalib")
    if (index := whole(given, "calibProfile", 0)) >= len(profiles):
        raise BadInput(f"--calibProfile={index}: there is no such --profile")
    return by_name(given, "optShapesCalib") or (_profile(profiles[index], {})["opt_shapes"] if index else {})


def _pools(given: Given) -> dict[str, Any]:
    sizes = {"workspace": given["workspace"]} if "workspace" in given else {}
    for name, text in by_name(given, "memPoolSize", str).items():
        if name not in _POOLS or name in sizes:
            raise BadInput(f"--memPoolSize: {name} is given twice, or is not one of {', '.join(_POOLS)}")
        sizes[name] = text
    flag = "memPoolSize" if "memPoolSize" in given else "workspace"
    pools = {_POOLS[name]: values.size(flag, text, "M") for name, text in sizes.items()}
    return {"workspace": pools.pop("workspace", None), "memory_pools": pools}


def _tactics(name: str) -> str:
    return name.lower().replace("cublaslt", "cublas_lt")


def _feature(name: str) -> str:
    """TensorRT's name for it. profileSharing0806 ends in _0806, but aliasedPluginIO1003 in _10_03."""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)
    return _FEATURES.get(name) or re.sub(r"_(1\d)(\d\d)$", r"_\1_\2", "_".join(words).lower())
