"""TensorRT: builds an engine from ONNX on the target, or loads one that is built."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.journal import Journal
from benchfleet_protocol.messages import Blob
from benchfleet_protocol.words import parse_size, suggest

from ..formats.onnx_model import Port
from ..formats.text import refuse_placeholder
from ..results import Result, RunWarning
from ..units import format_shape
from . import onnx_source
from .base import ANY_CASE, BackEnd, Prepared, Setup, Shape, Table, Texts
from .binding import is_raw
from .sources import Sources

ENGINE = "model.engine"
Precision = Annotated[Literal["fp32", "fp16", "bf16", "fp8", "int8"], ANY_CASE]


def _precisions(value: object) -> object:
    return value.replace(",", "+").split("+") if isinstance(value, str) else value


class Loading(Table):
    """The options that a built engine takes too."""

    driver: BackEnd | None = None
    plugins: Texts = Field(default_factory=list)
    optimization_profile: Annotated[int, Field(ge=0, le=1000)] = 0
    keep_engine: bool = False


class Options(Loading):
    precision: Annotated[list[Precision], BeforeValidator(_precisions)] = Field(default_factory=list)
    strongly_typed: bool = False
    tf32: bool = True
    sparsity: bool = False
    calibration_cache: str | None = None
    min_shapes: dict[str, Shape] = Field(default_factory=dict)
    opt_shapes: dict[str, Shape] = Field(default_factory=dict)
    max_shapes: dict[str, Shape] = Field(default_factory=dict)
    workspace: Annotated[int, BeforeValidator(parse_size), Field(lt=2**53)] | None = None
    optimization_level: Annotated[int, Field(ge=0, le=5)] | None = None
    timing_cache: bool | str = False
    gpu_fallback: bool = False
    cache: bool = True


def recognises(model: PurePath) -> bool:
    return model.suffix.lower() in (".engine", ".plan", ".trt")


def _is_built(path: Path) -> bool:
    """By its first bytes, where its name does not say."""
    with path.open("rb") as file:
        return recognises(path) or file.read(4)[1:] == b"trt"


def inspect(model: Path) -> dict[str, list[dict[str, Any]]]:
    if _is_built(model):
        raise BadInput(
            f"only the TensorRT and GPU that built {model} can read it; "
            "run it, then `benchfleet export last --format trtexec-layers`"
        )
    return onnx_source.inspect(model)


def prepare(setup: Setup, options: Options, sources: Sources) -> Prepared:
    for name in options.plugins:
        if "/" in name or ".so" in name:
            raise BadInput(
                f"options.plugins: {name} is a path, which a spec cannot name on an agent. "
                "Give it a name under [plugins] in agent.toml, and use that"
            )
    settings = {**options.model_dump(include=set(Loading.model_fields)), "cuda": setup.timing.cuda(options.driver)}
    prepare_kind = _prepare_built if _is_built(sources.locate(setup.model)) else _prepare_onnx
    return prepare_kind(setup, options, sources, settings)


def _prepare_onnx(setup: Setup, options: Options, sources: Sources, settings: dict[str, Any]) -> Prepared:
    if options.optimization_profile:
        raise BadInput("options.optimization_profile is for a built engine; one built here has a single profile")
    model = onnx_source.Model(setup, sources)
    declared, files = model.declared, dict(model.files)
    for port in declared.inputs:
        if port.container != "tensor" or port.dtype == "string":
            raise BadInput(f"input {port.name} of {setup.model}: TensorRT takes only tensors of numbers")
    _check_precision(setup.model, options, declared.precisions)

    build = options.model_dump(exclude={*Loading.model_fields, "min_shapes", "opt_shapes", "max_shapes", "cache"})
    build["precision"] = sorted(set(options.precision))
    build["shapes"] = _profile(declared.inputs, model.binding.inputs, options)
    for key in "calibration_cache", "timing_cache":
        if isinstance(build[key], str):
            blob = sources.blob(sources.locate(build[key]))
            build[key] = f"{key}/{blob.sha256}"  # so that its content is part of the engine's key in the cache
            files[build[key]] = blob
    if options.calibration_cache:
        _check_calibration(sources.locate(options.calibration_cache))
    conditions = {**model.conditions, "build": build, "plugins": options.plugins}
    files["nodes.json"] = sources.blob_of(json.dumps(declared.node_names).encode())
    settings |= {**model.settings, "nodes": "nodes.json", "cache": options.cache}
    settings["build"] = {**build, "model_sha256": model.sha256, "model_precisions": declared.precisions}
    if setup.collect.layers:
        settings["dump"] = model.layers()
    prepared = model.prepared(files, settings, conditions, ["dla"] if options.gpu_fallback else ["cuda", "dla"])
    return replace(prepared, ports=model.binding.inputs)  # its buffers have one shape, so no axis is free


def _check_precision(model: str, options: Options, in_model: list[str]) -> None:
    """What no version of TensorRT could honour. The runner knows the rest."""
    wanted, quantised = set(options.precision), {"int8", "fp8"}.intersection(in_model)
    if "fp32" in wanted and (len(wanted) > 1 or quantised):
        other = f"{model} is quantised" if quantised else "any layer may stay in fp32 anyway"
        raise BadInput(f"options.precision: fp32 means fp32 alone, and {other}; leave it out")
    if options.calibration_cache and (quantised or "int8" not in wanted):
        why = f"{model} has Q/DQ nodes, whose scales win" if quantised else "options.precision does not have int8"
        raise BadInput(f"options.calibration_cache would have no effect: {why}")
    if "int8" in wanted and "int8" not in quantised and not options.calibration_cache:
        raise BadInput(
            f"int8 needs scales, and {model} has no Q/DQ nodes. Quantise it (python -m modelopt.onnx.quantization), "
            "or up to TensorRT 10 give a calibration cache in options.calibration_cache"
        )
    if "fp8" in wanted and "fp8" not in quantised:
        raise BadInput(
            f"fp8 needs Q/DQ nodes, and {model} has none; quantise it (python -m modelopt.onnx.quantization)"
        )


def _check_calibration(path: Path) -> None:
    with path.open("rb") as file:
        if not file.read(4) == b"TRT-":
            raise BadInput(f"{path} is not a TensorRT calibration cache, which starts with TRT-")


def _profile(ports: list[Port], inputs: dict[str, Any], options: Options) -> dict[str, list[list[int]]]:
    """The least, usual and greatest shape of each dynamic input. What is not given is the shape that is run."""
    given = {"min_shapes": options.min_shapes, "opt_shapes": options.opt_shapes, "max_shapes": options.max_shapes}
    names, profile = [port.name for port in ports], {}
    for key, shapes in given.items():
        for name in shapes.keys() - set(names):
            raise BadInput(f"options.{key}.{name}: the model has no such input; {suggest(name, names)}")
    for port in ports:
        run = inputs[port.name]["shape"]
        declared = port.shape or [None] * len(run)
        least, usual, most = (shapes.get(port.name, run) for shapes in given.values())
        for key, shape in zip(given, (least, usual, most), strict=True):
            fixed = (isinstance(want, int) and want != size for want, size in zip(declared, shape, strict=False))
            if len(shape) != len(declared) or any(fixed):
                takes = format_shape(declared)
                raise BadInput(f"options.{key}.{port.name} is {format_shape(shape)}, but the model takes {takes}")
        for what, shape in ("the shape that is run", run), ("its opt shape", usual):
            if not all(low <= size <= high for low, size, high in zip(least, shape, most, strict=True)):
                bounds = f"{format_shape(least)} to {format_shape(most)}"
                raise BadInput(f"input {port.name}: {what}, {format_shape(shape)}, is outside its profile of {bounds}")
        if not all(isinstance(size, int) for size in declared):
            profile[port.name] = [least, usual, most]
    return profile


def _prepare_built(setup: Setup, options: Options, sources: Sources, settings: dict[str, Any]) -> Prepared:
    """Only the target can read it, so the runner fits the inputs."""
    for key in options.model_dump(exclude_defaults=True).keys() - Loading.model_fields.keys():
        raise BadInput(f"options.{key} would have no effect, since {setup.model} is already built")
    if setup.collect.layers:
        raise BadInput(f"layers cannot be dumped from {setup.model}, which is already built; run its ONNX model")
    if setup.dims:
        raise BadInput(f"dims: {setup.model} is built, and has no named dimensions; use --shape")
    path = sources.locate(setup.model)
    refuse_placeholder(path)
    files = {ENGINE: sources.blob(path)}
    if not files[ENGINE].size:
        raise BadInput(f"{path} is empty; build or copy it again")
    inputs = {name: _built_input(name, setup, sources, files) for name in setup.inputs}
    conditions = {"model_sha256": files[ENGINE].sha256, "plugins": options.plugins}
    return Prepared(files, {**settings, "model": ENGINE, "inputs": inputs}, conditions, ["cuda", "dla"])


def _built_input(name: str, setup: Setup, sources: Sources, files: dict[str, Blob]) -> dict[str, Any]:
    given = setup.inputs[name]
    described = given.model_dump(exclude_none=True)
    if given.file is None:
        return described
    if given.range:
        raise BadInput(f"input {name} has both a file and a range, and the range would have no effect")
    path = sources.locate(given.file)
    if is_raw(path):
        blob = sources.blob(path)
    else:
        from ..formats import input_files, tensors

        array = input_files.read(path, Port(name, "numbers", None))
        if given.shape not in (None, list(array.shape)):
            raise BadInput(f"{path} has the shape {format_shape(array.shape)}, not {format_shape(given.shape)}")
        blob = sources.blob_of(tensors.encode(array))
        described |= {"dtype": tensors.type_name(array), "shape": list(array.shape)}
    files[f"inputs/{blob.sha256[:16]}.bin"] = blob
    return {**described, "file": f"inputs/{blob.sha256[:16]}.bin"}


def interpret(journal: Journal) -> Result:
    from ..formats.trtexec import layers
    from . import passes

    result = passes.interpret(journal)
    if result.error:
        return result
    described = layers.parse((journal.file("layers") or b"").decode(errors="replace"))
    profile = layers.annotate(result.profile, described, json.loads(journal.file("nodes") or "[]"))
    build = journal.entries[0].header["task"]["settings"].get("build")
    version = passes.conditions(journal)["engine_version"]
    warnings = _precision_warnings(build, version, described) if build else []
    return replace(result, profile=profile, warnings=[*warnings, *result.warnings])


def _precision_warnings(build: dict[str, Any], version: str, described: dict[str, Any]) -> Iterator[RunWarning]:
    from ..formats.trtexec import layers

    allowed = set(build["precision"]) - {"fp32"}
    # Only a warning: a fused layer may compute in a type that none of its inputs and outputs has.
    if allowed and not any(layers.uses(described, name) for name in allowed):
        yield RunWarning(
            "precision_unused",
            f"No layer takes or gives {' or '.join(sorted(allowed))}, so TensorRT probably found fp32 faster. "
            "`benchfleet export ID --format trtexec-layers` shows each layer's types.",
        )
    widened = sorted({"fp16", "bf16"}.intersection(build["model_precisions"]) - allowed)
    weakly_typed = version.startswith(("8.", "9.", "10.")) and not build["strongly_typed"]
    if widened and weakly_typed and "fp32" not in build["precision"]:
        yield RunWarning(
            "precision_widened",
            f"The model has {widened[0]}, which TensorRT {version} computes in fp32 unless it is allowed, "
            f"though 11 would not. Set options.precision to {widened[0]}, or to fp32 if that is meant.",
        )


def health_check(folder: Path, kind: str) -> tuple[dict[str, Any], dict[str, list[float]]]:
    spec, expected = onnx_source.health_check(folder)
    return {**spec, "options": {"precision": "fp16", "gpu_fallback": True} if kind == "dla" else {}}, expected
