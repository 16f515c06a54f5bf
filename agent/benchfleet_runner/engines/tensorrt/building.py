"""Builds an engine from ONNX, or finds it in the agent's cache."""

from __future__ import annotations

import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

from ...build_cache import BuildCache
from ...faults import Fault
from ...recorder import Tensor
from ...sizes import element_count
from . import builder_config, layer_options
from .builder_config import Target
from .library import API, IS_RTX, LOG, VERSION, member, trt

if TYPE_CHECKING:
    from .settings import TensorRtSettings

SPEED_ONLY = "speed only: made-up int8 scales"  # as a network's name, which its engine keeps when it is saved


class SerializedEngine(NamedTuple):
    """A serialised engine, which TensorRT calls a plan, and what its build gave."""

    data: bytes
    build_s: float | None = None  # None if it was not built now
    timing_cache: bytes | None = None
    ignored_timings: bool = False  # the timing cache was another GPU's or version's


class Recipe(NamedTuple):
    """All that a build needs."""

    model: str
    options: dict[str, Any]
    target: Target
    values: dict[str, list[int]]  # of the small integer inputs, in case they give shapes
    exposed: list[str]  # the tensors to make outputs, for a dump
    copies: int  # of the profiles: before 10, no two contexts may share one
    timings: bytes | None = None  # a timing cache to start from


def obtain(
    settings: TensorRtSettings,
    feed: dict[str, Tensor],
    target: Target,
    cache: BuildCache,
    make: Callable[[Recipe], SerializedEngine],
    dump: bool = False,
) -> SerializedEngine:
    """Returns the engine from the cache, or else from `make`, which is `build` wherever that is to run.

    With `dump`, the engine has the chosen tensors as outputs.
    """
    options = settings["build"]
    copies = settings["cuda"]["streams"] if API < (10, 0) else 1
    values = {
        name: [1] * element_count(value.shape)
        if is_generated(settings["inputs"][name])
        else value.numpy().ravel().tolist()
        for name, value in feed.items()
        if _may_be_shape(value) and name not in options["shapes"]
    }
    recipe = Recipe(
        model=settings["model"],
        options=options,
        target=target,
        values=values,
        exposed=settings["dump"] if dump else [],
        copies=copies,
    )
    model_of_gpu = {key: value for key, value in target.facts.items() if key not in ("gpu_uuid", "gpu_pci")}
    machine = [VERSION, model_of_gpu, target.dla]
    if not settings["cache"]:
        return _make_with_timings(recipe, machine, cache, make)
    key = [machine, target.plugin_hashes, options, recipe.exposed, values, copies]
    if data := cache.get(key):
        return SerializedEngine(data)
    with cache.locked(key):
        if data := cache.get(key):  # a neighbour has built it meanwhile
            return SerializedEngine(data)
        plan = _make_with_timings(recipe, machine, cache, make)
        cache.put(key, plan.data)
    return plan


def _make_with_timings(
    recipe: Recipe, machine: Any, cache: BuildCache, make: Callable[[Recipe], SerializedEngine]
) -> SerializedEngine:
    """Builds the engine with the timing cache that its options ask for. `machine` is the key of the agent's own."""
    options = recipe.options
    if not options["tf32"] and IS_RTX:  # it takes the flag, and its products have TF32's errors all the same
        raise Fault("TensorRT-RTX cannot turn TF32 off; remove options.tf32")
    if options["timing_cache"] and IS_RTX:
        raise Fault("TensorRT-RTX has no timing cache; remove options.timing_cache")
    if source := options["timing_cache"]:
        recipe = recipe._replace(timings=cache.get(machine) or b"" if source is True else Path(source).read_bytes())
    plan = make(recipe)
    if source is True and plan.timing_cache:
        cache.put(machine, plan.timing_cache)
    return plan


def is_generated(spec: dict[str, Any]) -> bool:
    """Returns whether the user has said nothing of an input's values."""
    return "file" not in spec and not spec.get("range")


def _may_be_shape(value: Tensor) -> bool:
    """Returns whether an input could give another tensor its shape.

    Such an input is built into the engine by value, and its own shape is fixed.
    """
    return value.dtype in ("int32", "int64") and len(value.shape) <= 1 and len(value.data) <= 512


def build(recipe: Recipe) -> SerializedEngine:
    """Builds the engine in this process."""
    started = time.perf_counter()
    options = recipe.options
    builder = trt.Builder(LOG)
    network = builder.create_network(_network_flags(options))
    parser = _parse(network, recipe)  # noqa: F841  it holds the weights
    for side, tensors in zip(("input", "output"), layer_options.io_tensors(network)):
        key = f"{side}_formats"
        layer_options.set_formats(tensors, options.get(key, []), key, builder_config.is_strongly_typed(options))
    if options.get("dummy_scales"):
        network.name = SPEED_ONLY
    layer_options.mark_debug(network, options.get("debug_tensors", []))
    layer_options.expose(network, set(recipe.exposed))

    config = builder.create_builder_config()
    builder_config.configure(config, network, options, recipe.target)
    calibrator = builder_config.set_precision(builder, config, network, options, recipe.target)
    _add_profiles(builder, config, network, recipe, bool(calibrator))
    is_ignored = recipe.timings is not None and not _set_timing_cache(config, recipe.timings)
    if is_ignored and not _set_timing_cache(config, b""):
        raise LOG.failure("TensorRT cannot start a timing cache")

    data = builder.build_serialized_network(network, config)
    if data is None:
        raise LOG.failure(f"TensorRT cannot build the engine{_advice(recipe)}")
    timing_cache = None if recipe.timings is None else config.get_timing_cache()
    return SerializedEngine(
        data=bytes(data),
        build_s=time.perf_counter() - started,
        timing_cache=timing_cache and bytes(timing_cache.serialize()),
        ignored_timings=is_ignored,
    )


def _network_flags(options: dict[str, Any]) -> int:
    if API >= (10, 0):
        return 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED) if options["strongly_typed"] else 0
    if options["strongly_typed"]:
        raise Fault(f"options.strongly_typed needs TensorRT 10, and this is {VERSION}")
    return 1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH)


def _parse(network: Any, recipe: Recipe) -> Any:
    parser = trt.OnnxParser(network, LOG)
    options = recipe.options
    if options.get("plugin_instance_norm") and API >= (10, 0):  # before, that is the default
        parser.clear_flag(member("OnnxParserFlag", "native_instancenorm"))
    elif API[:2] == (8, 6) and ("hardware_compatibility" in options or is_version_compatible(options)):
        parser.set_flag(member("OnnxParserFlag", "native_instancenorm"))  # the plugin is compatible with neither
    if not parser.parse_from_file(recipe.model):
        errors = "; ".join(" ".join(str(parser.get_error(index)).split()) for index in range(min(parser.num_errors, 3)))
        hint = ". For a custom operator, name its library in options.plugins" if "plugin" in errors.lower() else ""
        raise Fault(
            f"TensorRT {VERSION} cannot parse the model: {errors.rstrip('.') or ' | '.join(LOG.errors[-2:])}{hint}"
        )
    return parser


def is_version_compatible(options: dict[str, Any]) -> bool:
    return "version_compatible" in options.get("builder_flags", [])


def _advice(recipe: Recipe) -> str:
    if recipe.exposed:
        return " with those layers exposed; narrow collect.layers"
    has_own_types = recipe.options["model_precisions"] and not builder_config.is_strongly_typed(recipe.options)
    return (
        " (the model has types of its own, so try options.strongly_typed)" if has_own_types and API >= (10, 0) else ""
    )


def _set_timing_cache(config: Any, timings: bytes) -> bool:
    timing_cache = config.create_timing_cache(timings)
    return bool(timing_cache and config.set_timing_cache(timing_cache, False))


def _add_profiles(builder: Any, config: Any, network: Any, recipe: Recipe, calibrates: bool) -> None:
    options = recipe.options
    ranges = options.get("profiles") or [options["shapes"]]
    for shapes in ranges * recipe.copies:
        profile = _make_profile(builder, network, shapes, recipe.values)
        if profile and config.add_optimization_profile(profile) < 0:
            raise LOG.failure("TensorRT refuses the shapes")
    given = {name: [shape] * 3 for name, shape in options.get("calibration_shapes", {}).items()}
    if calibrates and (profile := _make_profile(builder, network, {**ranges[0], **given}, recipe.values)):
        config.set_calibration_profile(profile)


def _make_profile(builder: Any, network: Any, shapes: dict[str, list[list[int]]], values: dict[str, list[int]]) -> Any:
    """Returns an optimisation profile, or None if every shape is fixed.

    For an input that gives a shape, `shapes` may have the range of its values.
    """
    profile = builder.create_optimization_profile()
    needed = False
    for tensor in layer_options.io_tensors(network)[0]:
        if tensor.is_shape_tensor:
            least, usual, most = shapes.get(tensor.name) or [values[tensor.name]] * 3
            profile.set_shape_input(tensor.name, least, usual, most)
        elif -1 in list(tensor.shape):
            least, usual, most = shapes[tensor.name]
            profile.set_shape(tensor.name, least, usual, most)
        needed = needed or tensor.is_shape_tensor or -1 in list(tensor.shape)
    return profile if needed else None
