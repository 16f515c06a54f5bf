"""Builds an engine from ONNX, or finds it in the agent's cache."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any, NamedTuple

from .. import inputs
from ..built import Built
from ..recorder import Fault, Tensor
from .trt_library import API, IS_RTX, LOG, VERSION, trt, type_name

_CONVERT = {
    "fp16": "python -m modelopt.onnx.autocast --low_precision_type fp16",
    "bf16": "python -m modelopt.onnx.autocast --low_precision_type bf16",
    "int8": "python -m modelopt.onnx.quantization --quantize_mode int8",
    "fp8": "python -m modelopt.onnx.quantization --quantize_mode fp8",
}
_DUMPABLE = ("float32", "float16", "bfloat16", "int32", "int64", "bool")


class Target(NamedTuple):
    facts: dict[str, str]
    dla: int | None = None
    plugin_hashes: tuple[str, ...] = ()


class Plan(NamedTuple):
    """A serialised engine."""

    data: bytes
    build_s: float | None = None  # None if it was not built now
    timing_cache: bytes | None = None


def profile_copies(settings: dict[str, Any]) -> int:
    """Before 10, no two contexts may share a profile."""
    return int(settings["cuda"]["streams"]) if API < (10, 0) and settings.get("build", {}).get("shapes") else 1


def obtain(settings: dict[str, Any], feed: dict[str, Tensor], target: Target, cache: Built, dump: bool = False) -> Plan:
    """With `dump`, an engine that has the chosen tensors as outputs."""
    exposed, options = settings["dump"] if dump else [], settings["build"]
    small = {
        name: bytes(each.data).hex()
        for name, each in feed.items()
        if _may_be_shape(each) and name not in options["shapes"]
    }
    machine = [VERSION, {key: value for key, value in target.facts.items() if key != "gpu_uuid"}, target.dla]
    key = [machine, target.plugin_hashes, options, exposed, small, profile_copies(settings)]
    if settings["cache"] and (data := cache.get(key)):
        return Plan(data)

    timings = None
    if not options["tf32"] and IS_RTX:  # it takes the flag, and its products have TF32's errors all the same
        raise Fault("TensorRT-RTX cannot turn TF32 off; remove options.tf32")
    if options["timing_cache"] and IS_RTX:
        raise Fault("TensorRT-RTX has no timing cache; remove options.timing_cache")
    if options["timing_cache"]:
        timings = (
            cache.get(machine) or b"" if options["timing_cache"] is True else Path(options["timing_cache"]).read_bytes()
        )
    plan = build(settings, feed, target, exposed, timings)
    if settings["cache"]:
        cache.put(key, plan.data)
    if options["timing_cache"] is True and plan.timing_cache:
        cache.put(machine, plan.timing_cache)
    return plan


def _may_be_shape(value: Tensor) -> bool:
    """An input that gives another tensor its shape is built into the engine by value. Its own shape is fixed."""
    return value.dtype in ("int32", "int64") and len(value.shape) <= 1 and len(value.data) <= 512


def build(
    settings: dict[str, Any], feed: dict[str, Tensor], target: Target, exposed: list[str], timings: bytes | None
) -> Plan:
    started, options = time.perf_counter(), settings["build"]
    builder = trt.Builder(LOG)
    network = builder.create_network(_network_flags(options))
    parser = trt.OnnxParser(network, LOG)
    if not parser.parse_from_file(settings["model"]):
        errors = "; ".join(" ".join(str(parser.get_error(index)).split()) for index in range(min(parser.num_errors, 3)))
        hint = ". For a custom operator, name its library in options.plugins" if "plugin" in errors.lower() else ""
        raise Fault(
            f"TensorRT {VERSION} cannot parse the model: {errors.rstrip('.') or ' | '.join(LOG.errors[-2:])}{hint}"
        )
    _expose(network, set(exposed))

    config = builder.create_builder_config()
    _configure(config, options, target)
    calibrator = _set_precision(builder, config, options, target)
    profiles = [_make_profile(builder, network, options["shapes"], feed) for _ in range(profile_copies(settings))]
    for profile in filter(None, profiles):
        if config.add_optimization_profile(profile) < 0:
            raise LOG.failure("TensorRT refuses the shapes")
        if calibrator:
            config.set_calibration_profile(profile)
    if timings is not None:
        timing_cache = config.create_timing_cache(timings)
        if not (timing_cache and config.set_timing_cache(timing_cache, False)):
            raise LOG.failure("the timing cache is not from this TensorRT version and GPU")

    data = builder.build_serialized_network(network, config)
    if data is None:
        raise LOG.failure(
            "TensorRT cannot build the engine" + (" with those layers exposed; narrow collect.layers" * bool(exposed))
        )
    timing_cache = None if timings is None else config.get_timing_cache()
    return Plan(bytes(data), time.perf_counter() - started, timing_cache and bytes(timing_cache.serialize()))


def _network_flags(options: dict[str, Any]) -> int:
    if API >= (10, 0):
        return options["strongly_typed"] << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)  # type: ignore[no-any-return]
    if options["strongly_typed"]:
        raise Fault(f"options.strongly_typed needs TensorRT 10, and this is {VERSION}")
    return 1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH)


def _expose(network: Any, names: set[str]) -> None:
    for index in range(network.num_layers if names else 0):
        layer = network.get_layer(index)
        for number in range(layer.num_outputs):
            tensor = layer.get_output(number)
            if tensor is None or tensor.name not in names or tensor.is_network_output or tensor.is_shape_tensor:
                continue
            if type_name(tensor.dtype) in _DUMPABLE:
                network.mark_output(tensor)


def _configure(config: Any, options: dict[str, Any], target: Target) -> None:
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # for the inspector
    if options["workspace"] is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, options["workspace"])
    if options["optimization_level"] is not None:
        if API < (8, 6):
            raise Fault(f"options.optimization_level needs TensorRT 8.6, and this is {VERSION}")
        config.builder_optimization_level = options["optimization_level"]
    if not options["tf32"]:
        config.clear_flag(trt.BuilderFlag.TF32)
    if options["sparsity"]:
        config.set_flag(trt.BuilderFlag.SPARSE_WEIGHTS)
    if target.dla is not None:
        config.default_device_type = trt.DeviceType.DLA
        config.DLA_core = target.dla
        if options["gpu_fallback"]:
            config.set_flag(trt.BuilderFlag.GPU_FALLBACK)
    if IS_RTX and target.facts:  # it would otherwise build for every RTX generation at once
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.CURRENT, 0)


def _set_precision(builder: Any, config: Any, options: dict[str, Any], target: Target) -> Any:
    """Returns the calibrator, if there is one, which must outlive the build."""
    wanted, in_model = options["precision"], options["model_precisions"]
    if API >= (11, 0) or options["strongly_typed"]:
        why = "with options.strongly_typed" if API < (11, 0) else f"in TensorRT {VERSION}"
        for name in wanted:
            if name == "fp32" and in_model:
                raise Fault(
                    f"{why} the model's own types decide, and this one has {', '.join(in_model)}; export it as fp32"
                )
            if name != "fp32" and name not in in_model:
                raise Fault(
                    f"{why} the model's own types decide, and this one has no {name}. "
                    f"Convert it first, as with nvidia-modelopt: {_CONVERT[name]}"
                )
        return None

    flags = set(wanted) - {"fp32"} | {"int8", "fp8"}.intersection(in_model)  # Q/DQ nodes cannot be built without
    if target.dla is not None and not flags & {"fp16", "int8"}:
        raise Fault("a DLA computes in fp16 or int8 only; set options.precision")
    if API < (10, 0) and flags & {"bf16", "fp8"}:
        raise Fault(f"bf16 and fp8 need TensorRT 10, and this is {VERSION}; use fp16")
    if ("fp16" in flags and not builder.platform_has_fast_fp16) or (
        "int8" in flags and not builder.platform_has_fast_int8
    ):
        raise Fault(
            f"this GPU has no fast {' or '.join(sorted(flags))}, so TensorRT would compute in fp32; ask for that"
        )
    for name in flags:
        config.set_flag(getattr(trt.BuilderFlag, name.upper()))
    if not options["calibration_cache"]:
        return None
    calibrator = config.int8_calibrator = _calibrator(Path(options["calibration_cache"]).read_bytes())
    return calibrator


def _calibrator(scales: bytes) -> Any:
    """One that has no data, and so makes TensorRT take its scales from the cache."""
    by_range = b"MinMax" in scales.partition(b"\n")[0]
    base: Any = trt.IInt8MinMaxCalibrator if by_range else trt.IInt8EntropyCalibrator2

    class Cached(base):  # type: ignore[misc]
        def __init__(self) -> None:
            base.__init__(self)

        def get_batch_size(self) -> int:
            return 1

        def get_batch(self, names: list[str]) -> None:
            return None

        def read_calibration_cache(self) -> bytes:
            return scales

        def write_calibration_cache(self, cache: Any) -> None:
            """There is nothing new to keep."""

    return Cached()


def _make_profile(builder: Any, network: Any, shapes: dict[str, list[list[int]]], feed: dict[str, Tensor]) -> Any:
    """None if every shape is fixed."""
    profile, needed = builder.create_optimization_profile(), False
    for index in range(network.num_inputs):
        tensor = network.get_input(index)
        if tensor.is_shape_tensor:
            values = inputs.to_array(feed[tensor.name]).ravel().tolist()
            profile.set_shape_input(tensor.name, values, values, values)
        elif tensor.name in shapes:
            least, usual, most = shapes[tensor.name]
            profile.set_shape(tensor.name, least, usual, most)
        needed = needed or tensor.is_shape_tensor or tensor.name in shapes
    return profile if needed else None
