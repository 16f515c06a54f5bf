"""Compiles a model for one of OpenVINO's devices, and checks that it is what was asked for."""

from __future__ import annotations

import contextlib
from collections import Counter
from typing import Any

import openvino as ov

from ...faults import Fault

TYPES = {"fp32": ov.Type.f32, "fp16": ov.Type.f16, "bf16": ov.Type.bf16}


def accelerators(core: Any) -> dict[str, str]:
    """Returns OpenVINO's name for each GPU and NPU, such as GPU.1, by ours, such as gpu:1."""
    return {
        f"{kind.lower()}:{number}": name
        for kind in ("GPU", "NPU")
        for number, name in enumerate(name for name in core.available_devices if name.partition(".")[0] == kind)
    }


def target(core: Any, device: str) -> str:
    """Returns OpenVINO's name for a device."""
    name = "CPU" if device == "cpu" else accelerators(core).get(device)
    if name is None:
        raise Fault(f"OpenVINO no longer finds {device}; check its driver", "lab")
    return name


def compile_model(core: Any, model: Any, device: str, options: dict[str, Any], profile: bool = False) -> Any:
    """Compiles for one query at a time, on that device alone. Raises where OpenVINO would do something else."""
    precision = options["precision"]
    capabilities = core.get_property(device, "OPTIMIZATION_CAPABILITIES")
    offered = [name for name in TYPES if name.upper() in capabilities]
    lacking = Fault(f"this {device} cannot compute in {precision}; set options.precision to {' or '.join(offered)}")
    if precision not in offered:
        raise lacking
    config = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": TYPES[precision], "PERF_COUNT": profile}
    # By default it quantises activations beside compressed weights, and an attention's cache.
    unquantised = {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 0, "KV_CACHE_PRECISION": TYPES[precision]}
    supported = core.get_property(device, "SUPPORTED_PROPERTIES")
    config.update({key: value for key, value in unquantised.items() if key in supported})
    if device == "CPU":
        config["NUM_STREAMS"] = 1
    if options["threads"]:
        config["INFERENCE_NUM_THREADS"] = options["threads"]
    if options["pinning"] is not None:
        config["ENABLE_CPU_PINNING"] = options["pinning"]

    compiled = core.compile_model(model, device, config)
    if options["threads"] and threads(compiled) < options["threads"]:  # it keeps to one for each physical core
        compiled = core.compile_model(model, device, {**config, "ENABLE_HYPER_THREADING": True})
        if threads(compiled) != options["threads"]:
            raise Fault(f"OpenVINO can use only {threads(compiled)} threads here; lower options.threads")
    if compiled.get_property("INFERENCE_PRECISION_HINT") != TYPES[precision]:
        raise lacking
    used = compiled.get_property("EXECUTION_DEVICES")
    for name in [used] if isinstance(used, str) else used:
        if name != device and name.partition(".")[0] != device and name != device.partition(".")[0]:
            raise Fault(f"OpenVINO would run on {name}, so the figures would not be those of {device}")
    return compiled


def threads(compiled: Any) -> int:
    return int(compiled.get_property("INFERENCE_NUM_THREADS"))


def kernels(compiled: Any) -> dict[str, dict[str, str]]:
    """Returns what OpenVINO tells of each kernel, by its name. An NPU tells nothing."""
    with contextlib.suppress(RuntimeError):
        return {
            op.get_friendly_name(): {key: value.astype(str) for key, value in op.get_rt_info().items()}
            for op in compiled.get_runtime_model().get_ordered_ops()
        }
    return {}


def precisions(compiled: Any) -> Counter[str]:
    """Counts the kernels that compute in each type, less those that work on constants alone."""
    facts = kernels(compiled)
    live: set[str] = set()
    counts: Counter[str] = Counter()
    for op in compiled.get_runtime_model().get_ordered_ops() if facts else ():
        kernel = facts[op.friendly_name]
        if kernel.get("layerType", "").lower() == "input":
            live.add(op.friendly_name)
        elif any(port.get_node().friendly_name in live for port in op.input_values()):
            live.add(op.friendly_name)
            # runtimePrecision is that of a kernel's narrowest input, which may be its compressed weights.
            in_name = kernel.get("primitiveType", "").rpartition("_")[2]
            if kernel.get("layerType") != "Output":
                counts[in_name if in_name in ("f32", "f16", "bf16") else kernel.get("runtimePrecision", "unknown")] += 1
    return counts
