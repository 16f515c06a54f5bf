"""ONNX Runtime, on any execution provider."""

from pathlib import Path, PurePath
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.journal import Journal

from ..formats import onnx_model
from ..formats.onnx_model import inspect
from ..results import Result
from . import onnx_source
from .base import Prepared, Setup, Table, Text, Threads, Timing
from .sources import Sources

__all__ = ["Options", "health_check", "inspect", "interpret", "prepare", "recognises"]

CPU = "CPUExecutionProvider"
ON_CUDA = "cuda", "tensorrt", "nvtensorrt"

# Provider options that load code or reach into the agent's files, which a spec may not do.
_FORBIDDEN_OPTIONS = ("path", "lib", "dir", "folder", "file", "plugin", "load_config", "stream", "external", "context")


def _provider(name: str) -> str:
    short = name.strip().lower().removesuffix("executionprovider")
    return CPU if short == "cpu" else name.strip()[: len(short)] + "ExecutionProvider"


def _level(value: object) -> object:
    level = str(value).lower().removeprefix("ort_").removeprefix("enable_")
    return "none" if level in ("disable", "disabled", "disable_all") else level


class Options(Table):
    provider: Annotated[str, AfterValidator(_provider)] | None = None
    provider_options: dict[str, Text | bool] = Field(default_factory=dict)
    threads: Threads | None = None
    optimization: Annotated[Literal["none", "basic", "extended", "all"], BeforeValidator(_level)] = "all"


def recognises(model: PurePath) -> bool:
    return model.suffix.lower() == ".onnx"


def prepare(setup: Setup, options: Options, sources: Sources) -> Prepared:
    _refuse_what_has_no_effect(setup.timing, options)
    model = onnx_source.Model(setup, sources)
    declared, binding, files = model.declared, model.binding, dict(model.files)
    chosen = {
        **options.model_dump(),
        "provider_options": {key: str(value) for key, value in options.provider_options.items()},
    }
    settings = {**chosen, **model.settings, "nodes": declared.nodes, "random": declared.random}
    if setup.collect.layers:
        files["dump.pb"] = sources.blob_of(onnx_model.extra_outputs(model.layers()))
        settings["dump"] = {"outputs": "dump.pb", "first": len(declared.outputs)}
    return binding.prepared(files, settings, {**chosen, "model_sha256": model.sha256}, _kinds(options.provider))


def _kinds(provider: str | None) -> list[str]:
    """With no provider named, the device decides."""
    return ["cpu", "cuda"] if provider is None else ["cuda" if provider.lower().startswith(ON_CUDA) else "cpu"]


def interpret(journal: Journal) -> Result:
    from . import passes  # and with it numpy, which `prepare` seldom needs

    return passes.interpret(journal)


def _refuse_what_has_no_effect(timing: Timing, options: Options) -> None:
    for key in timing.needs_cuda():
        raise BadInput(f"timing.{key} would have no effect on the onnxruntime engine; remove it")
    for key, value in options.provider_options.items():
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
    return {**spec, "options": {"threads": 1}}, expected
