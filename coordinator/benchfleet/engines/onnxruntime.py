"""ONNX Runtime, on any execution provider."""

from pathlib import Path, PurePath
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.journal import Journal

from ..formats import composite, onnx_model
from ..formats.tidl import artifacts
from ..results import Result
from . import onnx_source
from .base import Prepared, Setup, Table, Text, Threads, Timing
from .onnx_source import inspect
from .sources import Sources

__all__ = ["Options", "health_check", "inspect", "interpret", "prepare", "recognises"]

CPU, TIDL = "CPUExecutionProvider", "TIDLExecutionProvider"
ON_CUDA = "cuda", "tensorrt", "nvtensorrt"

# Provider options that load code or reach into the agent's files, which a spec may not do.
_FORBIDDEN_OPTIONS = ("path", "lib", "dir", "folder", "file", "plugin", "load_config", "stream", "external", "context")


def _provider(name: str) -> str:
    short = name.strip().lower().removesuffix("executionprovider")
    return {"cpu": CPU, "tidl": TIDL}.get(short) or name.strip()[: len(short)] + "ExecutionProvider"


def _level(value: object) -> object:
    level = str(value).lower().removeprefix("ort_").removeprefix("enable_")
    return "none" if level in ("disable", "disabled", "disable_all") else level


class Options(Table):
    provider: Annotated[str, AfterValidator(_provider)] | None = None
    provider_options: dict[str, Text | bool] = Field(default_factory=dict)
    artifacts: str | None = None
    threads: Threads | None = None
    optimization: Annotated[Literal["none", "basic", "extended", "all"], BeforeValidator(_level)] = "all"


def recognises(model: PurePath) -> bool:
    return model.suffix.lower() == ".onnx" or composite.recognises(model)


def prepare(setup: Setup, options: Options, sources: Sources) -> Prepared:
    if options.artifacts and options.provider is None:
        options = options.model_copy(update={"provider": TIDL})
    _refuse_what_has_no_effect(setup.timing, options)
    model = onnx_source.Model(setup, sources)
    declared, files = model.declared, dict(model.files)
    chosen: dict[str, Any] = {
        **options.model_dump(exclude={"artifacts"}),
        "provider_options": {key: str(value) for key, value in options.provider_options.items()},
    }
    settings = {**chosen, **model.settings, "nodes": declared.nodes, "random": declared.random}
    conditions = {**chosen, **model.conditions}
    if options.artifacts:
        folder = sources.folder(options.artifacts)
        shipped = {f"artifacts/{path.name}": sources.blob(path) for path in artifacts.files(folder)}
        files |= shipped
        settings["provider_options"] = {**chosen["provider_options"], "artifacts_folder": "artifacts"}
        conditions |= {"artifacts_sha256": onnx_source.identity(shipped), "model_precision": "int8"}
        if setup.collect.layers:
            everything = "*" in setup.collect.layers
            settings["dump"] = {
                "names": artifacts.tensor_names(folder),
                "chosen": None if everything else model.layers(),
            }
    elif setup.collect.layers:
        files["dump.pb"] = sources.blob_of(onnx_model.extra_outputs(model.layers()))
        settings["dump"] = {"outputs": "dump.pb", "first": len(declared.outputs)}
    return model.prepared(files, settings, conditions, _kinds(options.provider))


def _kinds(provider: str | None) -> list[str]:
    """With no provider named, the device decides."""
    if provider is None:
        return ["cpu", "cuda"]
    return ["tidl" if provider == TIDL else "cuda" if provider.lower().startswith(ON_CUDA) else "cpu"]


def interpret(journal: Journal) -> Result:
    from . import passes  # and with it numpy, which `prepare` seldom needs

    return passes.interpret(journal)


def _refuse_what_has_no_effect(timing: Timing, options: Options) -> None:
    for key in timing.needs_cuda():
        raise BadInput(f"timing.{key} would have no effect on the onnxruntime engine; remove it")
    if (options.provider == TIDL) != bool(options.artifacts):
        raise BadInput("TI's provider and options.artifacts, the folder that its compiler wrote, each need the other")
    for key, value in options.provider_options.items():
        if key == "debug_level":
            raise BadInput(
                "options.provider_options.debug_level would distort the times; --dump-layers collects traces"
            )
        if key == "device_id" and _kinds(options.provider) == ["cuda"]:
            raise BadInput("options.provider_options.device_id: choose the GPU with --on, as in --on '*/cuda:1'")
        if options.provider in (CPU, None):
            raise BadInput(f"options.provider_options.{key} would have no effect: the CPU provider takes no options")
        if any(word in key.lower() for word in _FORBIDDEN_OPTIONS) or any(
            mark in str(value) for mark in ("/", "\\", ".so")
        ):
            raise BadInput(f"options.provider_options.{key}: a spec cannot name a path, library or address on an agent")


def health_check(folder: Path, kind: str) -> tuple[dict[str, Any], dict[str, list[float]]]:
    spec, expected = onnx_source.health_check(folder)
    if kind == "tidl":  # nothing can be offloaded without artifacts that were compiled for this board's SDK
        return {**spec, "options": {"threads": 1, "provider": "cpu"}}, {}
    return {**spec, "options": {"threads": 1}}, expected
