"""Tells TensorRT's builder a spec's options."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

from ...faults import Fault
from . import layer_options
from .library import API, IS_RTX, VERSION, member, trt

_CONVERT = {
    "fp16": "python -m modelopt.onnx.autocast --low_precision_type fp16",
    "bf16": "python -m modelopt.onnx.autocast --low_precision_type bf16",
    **{name: f"python -m modelopt.onnx.quantization --quantize_mode {name}" for name in ("int8", "fp8", "int4")},
}


class Target(NamedTuple):
    """What an engine is built for: a GPU, perhaps one of its DLA cores, and the plugins."""

    facts: dict[str, str]
    dla: int | None = None
    plugin_hashes: tuple[str, ...] = ()


def is_strongly_typed(options: dict[str, Any]) -> bool:
    return API >= (11, 0) or bool(options["strongly_typed"])


def configure(config: Any, network: Any, options: dict[str, Any], target: Target) -> None:
    """Sets every option but the precision.

    An option that a released coordinator does not know is absent when it is not set.
    """
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # for the inspector
    if not options["tf32"]:
        config.clear_flag(trt.BuilderFlag.TF32)
    for name in options.get("builder_flags", []):
        config.set_flag(member("BuilderFlag", name))
    if options["sparsity"]:
        config.set_flag(member("BuilderFlag", "sparse_weights"))
    pools = {"workspace": options["workspace"], **options.get("memory_pools", {})}
    for name, size in pools.items():
        if size is not None:  # a DLA's SRAM comes in powers of two
            limit = 1 << max(size.bit_length() - 1, 0) if name == "dla_managed_sram" else size
            config.set_memory_pool_limit(member("MemoryPoolType", name), limit)
    for name, is_on in options.get("preview_features", {}).items():
        config.set_preview_feature(member("PreviewFeature", name), is_on)
    for name, is_on in options.get("tactic_sources", {}).items():
        bit = 1 << int(member("TacticSource", name))
        sources = config.get_tactic_sources()
        config.set_tactic_sources(sources | bit if is_on else sources & ~bit)
    if "timing_iterations" in options:
        config.avg_timing_iterations = options["timing_iterations"]
    _set_options_of_8_6(config, options)
    if target.dla is not None:
        _use_dla(config, options, target.dla)
    elif "dla" in options.get("layer_devices", {}).values():
        raise Fault("options.layer_devices names the DLA, so the run needs one; pass --on kind=dla")
    for layer, device, _ in layer_options.matching_layers(network, options.get("layer_devices", {}), "layer_devices"):
        config.set_device_type(layer, member("DeviceType", device))
    if IS_RTX and target.facts:  # it would otherwise build for every RTX generation at once
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.CURRENT, 0)


def _set_options_of_8_6(config: Any, options: dict[str, Any]) -> None:
    for key in "optimization_level", "aux_streams", "hardware_compatibility":
        if options.get(key) is not None and API < (8, 6):
            raise Fault(f"options.{key} needs TensorRT 8.6, and this is {VERSION}")
    if options["optimization_level"] is not None:
        config.builder_optimization_level = options["optimization_level"]
    if "aux_streams" in options:
        config.max_aux_streams = options["aux_streams"]
    if "hardware_compatibility" in options:
        config.hardware_compatibility_level = member("HardwareCompatibilityLevel", options["hardware_compatibility"])


def _use_dla(config: Any, options: dict[str, Any], core: int) -> None:
    config.default_device_type = trt.DeviceType.DLA
    config.DLA_core = core
    if options["gpu_fallback"]:
        config.set_flag(trt.BuilderFlag.GPU_FALLBACK)
    elif options.get("dla_defaults"):  # or the GPU would reformat the inputs and outputs
        config.set_flag(trt.BuilderFlag.DIRECT_IO)
    if options.get("dla_defaults") and not is_strongly_typed(options):
        config.set_flag(trt.BuilderFlag.PREFER_PRECISION_CONSTRAINTS)


def set_precision(builder: Any, config: Any, network: Any, options: dict[str, Any], target: Target) -> Any:
    """Sets the precision. Returns the calibrator, if there is one, which must outlive the build."""
    if is_strongly_typed(options):
        _check_models_types(options)
        return None
    flags = _precision_flags(builder, options, target)
    for name in flags:
        config.set_flag(member("BuilderFlag", name))
    if constraints := options.get("precision_constraints"):
        config.set_flag(member("BuilderFlag", f"{constraints}_precision_constraints"))
        layer_options.set_precisions(network, options.get("layer_precisions", {}))
        layer_options.set_output_types(network, options.get("layer_output_types", {}))
    if options.get("dummy_scales"):
        layer_options.set_dummy_scales(network)
    if not options["calibration_cache"]:
        return None
    scales = Path(options["calibration_cache"]).read_bytes()
    layer_options.set_io_scales(network, scales)
    calibrator = config.int8_calibrator = _calibrator(scales)
    return calibrator


def _check_models_types(options: dict[str, Any]) -> None:
    """Raises if the options ask for a precision that a strongly typed build would not give."""
    why = "with options.strongly_typed" if API < (11, 0) else f"in TensorRT {VERSION}"
    in_model = options["model_precisions"]
    for name in options["precision"]:
        if name == "fp32" and in_model:
            raise Fault(
                f"{why} the model's own types decide, and this one has {', '.join(in_model)}; export it as fp32"
            )
        if name != "fp32" and name not in in_model:
            raise Fault(
                f"{why} the model's own types decide, and this one has no {name}. "
                f"Convert it first, as with nvidia-modelopt: {_CONVERT[name]}"
            )
    if ineffective := options.keys() & {"precision_constraints", "dummy_scales"}:
        key = min(ineffective)
        raise Fault(f"{why} the model's own types decide, so options.{key} would have no effect; cast in the model")


def _precision_flags(builder: Any, options: dict[str, Any], target: Target) -> set[str]:
    flags = set(options["precision"]) - {"fp32"}
    flags |= {"int8", "fp8", "int4", "fp4"}.intersection(options["model_precisions"])  # for its Q/DQ nodes
    if options.get("best") and API >= (10, 0) and float(target.facts.get("compute_capability", 0)) >= 8:
        flags.add("bf16")
    if target.dla is not None and not flags & {"fp16", "int8"}:
        raise Fault("a DLA computes in fp16 or int8 only; set options.precision")
    if API < (10, 0) and flags & {"bf16", "fp8", "int4"}:
        raise Fault(f"bf16, fp8 and int4 need TensorRT 10, and this is {VERSION}; use fp16")
    if API < (10, 8) and "fp4" in flags:
        raise Fault(f"the model's fp4 needs TensorRT 10.8, and this is {VERSION}")
    if flags >= {"int8", "fp8"}:
        raise Fault("TensorRT takes int8 and fp8 together only from the model's own types; set options.strongly_typed")
    if ("fp16" in flags and not builder.platform_has_fast_fp16) or (
        "int8" in flags and not builder.platform_has_fast_int8
    ):
        raise Fault(
            f"this GPU has no fast {' or '.join(sorted(flags))}, so TensorRT would compute in fp32; ask for that"
        )
    return flags


def _calibrator(scales: bytes) -> Any:
    """Returns a calibrator that has no data, and so makes TensorRT take its scales from the cache."""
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
            """Does nothing: there is nothing new to keep."""

    return Cached()
