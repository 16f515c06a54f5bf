"""TensorRT: builds an engine from ONNX on the target, or loads one that is built."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.journal import Journal
from benchfleet_protocol.messages import Blob
from benchfleet_protocol.util.units import format_shape

from ...formats import model_kinds, text
from ...formats.onnx_model import Declared
from ...formats.text import refuse_lfs_pointer
from ...results import RunResult, RunWarning
from ...results.models import ModelInfo, TensorSpec
from .. import onnx_files, onnx_source
from ..base import DUMP_KEYS, INFERENCE_KEYS, PROFILE_KEYS, HealthCheck
from ..binding import input_file_name, is_raw
from ..onnx_source import OnnxEngine
from ..prepared import Prepared
from ..setup import CUDA_KEYS, Setup
from ..sources import FileResolver
from . import shapes
from .options import FEATURE, FIRST_BUILD, FIRST_LOADING, Loading, Options, split_options

ENGINE_FILE = "model.engine"


class TensorRt(OnnxEngine):
    options_type = Options
    models = "a TensorRT engine"
    suffixes = ".engine", ".plan", ".trt"
    kinds = "cuda", "dla"
    spec_keys = INFERENCE_KEYS | CUDA_KEYS | PROFILE_KEYS | DUMP_KEYS
    describes_layers = True
    half_options: ClassVar = {"precision": "fp16"}
    rebuild_settings: ClassVar = {"cache": False}
    runner_lists_keys = False

    def inspect(self, model: Path) -> ModelInfo:
        if _is_built(model):
            raise BadInput(
                f"only the TensorRT and GPU that built {model} can read it; "
                "run it, then `benchfleet export last --format trtexec-layers`",
                "unsupported",
            )
        return onnx_source.inspect(model)

    def prepare(self, setup: Setup, options: Options, sources: FileResolver) -> Prepared:
        for name in options.plugins:
            if "/" in name or ".so" in name:
                raise BadInput(
                    f"options.plugins: {name} is a path, which a spec cannot name on an agent. "
                    "Give it a name under [plugins] in agent.toml, and use that",
                    "unsupported",
                )
        loading, build = split_options(options)
        settings = {**loading, "cuda": setup.timing.cuda(options.driver)}
        if _is_built(sources.locate(setup.model)):
            prepared = _prepare_built(setup, options, sources, settings)
        else:
            prepared = _prepare_onnx(setup, options, sources, settings, build)
        newer_loading = {key: value for key, value in loading.items() if key not in FIRST_LOADING}
        build_keys = prepared.settings.get("build", {}).keys() - {"shapes", "model_sha256", "model_precisions"}
        prepared.conditions |= newer_loading
        if newer_loading or build_keys - FIRST_BUILD or "int4" in options.precision:
            prepared.features.append(FEATURE)
        return prepared

    def interpret(self, journal: Journal) -> RunResult:
        from . import results

        return results.interpret(journal)

    def health_check(self, folder: Path, kind: str) -> HealthCheck:
        if kind != "dla":
            return onnx_source.health_check(folder)
        spec, expected = onnx_source.health_check(folder, for_dla=True)
        return {**spec, "options": {"precision": "fp16", "gpu_fallback": True}}, expected


ENGINE = TensorRt()


def _is_built(path: Path) -> bool:
    """Tells whether a file is a built engine, by its name or first bytes. Raises if it is neither that nor ONNX."""
    with path.open("rb") as file:
        is_built = ENGINE.recognises(path) or file.read(4)[1:] == b"trt"
    model_kinds.refuse_others(path, model_kinds.TENSORRT if is_built else model_kinds.ONNX)
    return is_built


def _prepare_onnx(
    setup: Setup, options: Options, sources: FileResolver, settings: dict[str, Any], build: dict[str, Any]
) -> Prepared:
    """Prepares a run that first builds its engine from an ONNX model."""
    if options.optimization_profile >= (len(options.profiles) or 1):
        raise BadInput(
            "options.optimization_profile is for a built engine, or for one of options.profiles", "invalid_value"
        )
    declared = onnx_files.declared_by(setup.model, sources)
    for tensor in declared.inputs:
        if tensor.container != "tensor" or tensor.dtype == "string":
            raise BadInput(
                f"input {tensor.name} of {setup.model}: TensorRT takes only tensors of numbers", "unsupported"
            )
    inputs = shapes.in_formats(declared.inputs, options.input_formats)
    setup, values = shapes.with_inputs(setup, inputs, sources)
    model = onnx_source.Model(setup, sources, inputs)
    files = dict(model.files)
    if options.calibration_cache or "int8" in declared.precisions:  # either gives real scales
        build.pop("dummy_scales", None)
    _check_precision(setup.model, options, declared.precisions)
    _check_raw_files(setup, options, inputs)

    run_shapes = {name: value["shape"] for name, value in model.binding.inputs.items()} | values
    profiles = enumerate(options.profiles or [options])
    ranges = [
        shapes.ranges(inputs, run_shapes, profile, index == options.optimization_profile) for index, profile in profiles
    ]
    build |= {"precision": sorted(set(options.precision)), "shapes": ranges[options.optimization_profile]}
    build |= {"profiles": ranges} if ranges[1:] else {}
    if options.calibration_shapes:
        key = "calibration_shapes"
        build[key] = shapes.expanded(options.calibration_shapes, inputs, f"options.{key}")
    for key in "calibration_cache", "timing_cache":
        if isinstance(build[key], str):
            blob = sources.blob(sources.locate(build[key]))
            build[key] = f"{key}/{blob.sha256}"  # so that its content is part of the engine's key in the cache
            files[build[key]] = blob
    if options.calibration_cache:
        _check_calibration(sources.locate(options.calibration_cache), setup.model, declared)
    conditions = {**model.conditions, "build": build, "plugins": options.plugins}
    files["nodes.json"] = sources.blob_of(json.dumps(declared.node_names).encode())
    settings |= {**model.settings, "nodes": "nodes.json", "cache": options.cache}
    settings["build"] = {**build, "model_sha256": model.sha256, "model_precisions": declared.precisions}
    if setup.collect.layers:
        settings["dump"] = model.layers()
    prepared = model.prepared(files, settings, conditions, ["dla"] if options.gpu_fallback else ["cuda", "dla"])
    if values.keys() & build["shapes"].keys():  # an older agent would build for the one value alone
        prepared.features.append(FEATURE)
    if "dummy_scales" in build:
        message = (
            "int8 had no scales, so they were made up, as trtexec does. The times hold, and the outputs mean nothing."
        )
        prepared.warnings.append(RunWarning("speed_only", message))
    return replace(prepared, inputs=model.binding.inputs)  # its buffers have one shape, so no axis is free


def _check_raw_files(setup: Setup, options: Options, inputs: list[TensorSpec]) -> None:
    for tensor, layout in zip(inputs, options.input_formats * len(inputs), strict=False):
        file = setup.inputs[tensor.name].file if tensor.name in setup.inputs else None
        if file and is_raw(Path(file)) and not layout.endswith(":linear"):
            raise BadInput(
                f"input {tensor.name} has the format {layout}, so a raw file is ambiguous; give a .npy file",
                "ambiguous",
            )


def _check_precision(model: str, options: Options, in_model: list[str]) -> None:
    """Refuses precisions that no version of TensorRT could honour. The runner checks those that depend on it."""
    wanted, quantised = set(options.precision), {"int8", "fp8"}.intersection(in_model)
    if "fp32" in wanted and (len(wanted) > 1 or quantised):
        other = f"{model} is quantised" if quantised else "any layer may stay in fp32 anyway"
        raise BadInput(f"options.precision: fp32 means fp32 alone, and {other}; leave it out", "conflict")
    if options.calibration_cache and (quantised or "int8" not in wanted):
        why = f"{model} has Q/DQ nodes, whose scales win" if quantised else "options.precision does not have int8"
        raise BadInput(f"options.calibration_cache would have no effect: {why}", "no_effect")
    if options.dummy_scales and not any(
        "int8" in name for name in [*wanted, *options.input_formats, *options.output_formats]
    ):
        raise BadInput("options.dummy_scales would have no effect without int8", "no_effect")
    if "int8" in wanted and "int8" not in quantised and not (options.calibration_cache or options.dummy_scales):
        raise BadInput(
            f"int8 needs scales, and {model} has no Q/DQ nodes. Quantise it (python -m modelopt.onnx.quantization), "
            "or up to TensorRT 10 give a calibration cache in options.calibration_cache, "
            "or set options.dummy_scales to measure speed alone",
            "missing_argument",
        )
    if options.best and not wanted >= {"fp16", "int8"}:
        raise BadInput("options.best adds bf16 where the GPU has it, to a precision of int8+fp16", "conflict")
    if "fp8" in wanted and "fp8" not in quantised:
        raise BadInput(
            f"fp8 needs Q/DQ nodes, and {model} has none; quantise it (python -m modelopt.onnx.quantization)",
            "unsupported",
        )


def _check_calibration(path: Path, model: str, declared: Declared) -> None:
    """Checks that a file is a calibration cache, whose lines are `TENSOR: SCALE`, and that it is this model's."""
    with path.open("rb") as file:
        if file.read(4) != b"TRT-":
            raise BadInput(f"{path} is not a TensorRT calibration cache, which starts with TRT-", "invalid_file")
    names = [name for line in text.read(path).splitlines()[1:] if (name := line.rpartition(":")[0])]
    if names and {*declared.tensors, *(tensor.name for tensor in declared.inputs)}.isdisjoint(names):
        raise BadInput(
            f"{path} was calibrated for another model: {model} has none of its tensors, such as {names[0]}",
            "invalid_file",
        )


def _prepare_built(setup: Setup, options: Options, sources: FileResolver, settings: dict[str, Any]) -> Prepared:
    """Prepares a run of a built engine. Only the target can read that, so the runner fits the inputs."""
    if build_keys := options.model_dump(exclude_defaults=True).keys() - Loading.model_fields.keys():
        raise BadInput(
            f"options.{min(build_keys)} would have no effect, since {setup.model} is already built", "no_effect"
        )
    if setup.collect.layers:
        raise BadInput(
            f"layers cannot be dumped from {setup.model}, which is already built; run its ONNX model", "unsupported"
        )
    if setup.dims:
        raise BadInput(f"dims: {setup.model} is built, and has no named dimensions; use `shapes`", "no_effect")
    path = sources.locate(setup.model)
    refuse_lfs_pointer(path)
    files = {ENGINE_FILE: sources.blob(path)}
    if not files[ENGINE_FILE].size:
        raise BadInput(f"{path} is empty; build or copy it again", "invalid_file")
    inputs = {name: _built_input(name, setup, sources, files) for name in setup.inputs}
    conditions = {"model_sha256": files[ENGINE_FILE].sha256, "plugins": options.plugins}
    return Prepared(files, {**settings, "model": ENGINE_FILE, "inputs": inputs}, conditions, kinds=["cuda", "dla"])


def _built_input(name: str, setup: Setup, sources: FileResolver, files: dict[str, Blob]) -> dict[str, Any]:
    """Returns what the spec says of a built engine's input, and adds the input's file to `files`."""
    given = setup.inputs[name]
    description = given.model_dump(exclude_none=True)
    if given.file is None:
        return description
    if given.range:
        raise BadInput(f"input {name} has both a file and a range, and the range would have no effect", "conflict")
    path = sources.locate(given.file)
    if is_raw(path):
        blob = sources.blob(path)
    else:
        from ...formats import input_files
        from ...journal import tensors

        array = input_files.read(path, TensorSpec(name, "numbers", None), setup.inputs)
        if given.shape not in (None, list(array.shape)):
            raise BadInput(
                f"{path} has the shape {format_shape(array.shape)}, not {format_shape(given.shape)}", "conflict"
            )
        blob = sources.blob_of(tensors.encode(array))
        description |= {"dtype": tensors.type_name(array), "shape": list(array.shape)}
    files[input_file_name(blob)] = blob
    return {**description, "file": input_file_name(blob)}
