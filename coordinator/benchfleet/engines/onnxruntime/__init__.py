"""ONNX Runtime, on any execution provider."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.journal import Journal

from ...formats import composite as composite
from ...formats import model_kinds, onnx_model
from ...formats.tidl import artifacts
from ...results import RunError, RunResult, RunWarning
from .. import onnx_source
from ..base import DUMP_KEYS, GENERATE_KEYS, INFERENCE_KEYS, PROFILE_KEYS, HealthCheck
from ..onnx_source import OnnxEngine
from ..prepared import Prepared
from ..setup import LocalPath, Setup, SpecModel, Text, Threads
from ..setup import Timing as Timing
from ..sources import FileResolver, identity
from . import providers
from .providers import CPU, TIDL


def _level(value: object) -> object:
    """Also takes ONNX Runtime's own names of the optimisation levels, such as ORT_ENABLE_ALL."""
    level = str(value).lower().removeprefix("ort_").removeprefix("enable_")
    return "none" if level in ("disable", "disabled", "disable_all") else level


class Options(SpecModel):
    provider: Annotated[str, AfterValidator(providers.full_name)] | None = None
    provider_options: dict[str, Text | bool] = Field(default_factory=dict)
    artifacts: LocalPath | None = None
    threads: Threads | None = None
    optimization: Annotated[Literal["none", "basic", "extended", "all"], BeforeValidator(_level)] = "all"


class OnnxRuntime(OnnxEngine):
    options_type = Options
    models = "an ONNX model or a composite kernel"
    suffixes = ".onnx", ".ort", ".info", ".json"
    kinds = "cpu", "cuda"
    spec_keys = INFERENCE_KEYS | PROFILE_KEYS | DUMP_KEYS | GENERATE_KEYS
    runner_lists_keys = False

    def prepare(self, setup: Setup, options: Options, sources: FileResolver) -> Prepared:
        if options.artifacts and options.provider is None:
            options = options.model_copy(update={"provider": TIDL})
        _check_provider(options)
        session_options: dict[str, Any] = {
            **options.model_dump(exclude={"artifacts"}),
            "provider_options": {key: str(value) for key, value in options.provider_options.items()},
        }
        if setup.generate:
            return _prepare_to_generate(setup, options, session_options, sources)
        is_ort = model_kinds.detect_kind(sources.locate(setup.model)) == model_kinds.ORT
        if is_ort:
            _refuse_for_ort_format(setup, options)
        model = onnx_source.Model(setup, sources)
        declared, files = model.declared, dict(model.files)
        settings = {**session_options, **model.settings, "nodes": declared.nodes, "random": declared.random}
        settings |= {"repeats_nodes": True} if declared.repeats_nodes else {}
        conditions = {**session_options, **model.conditions}
        if options.artifacts:
            folder = sources.folder(options.artifacts)
            shipped = {f"artifacts/{path.name}": sources.blob(path) for path in artifacts.files(folder)}
            files |= shipped
            settings["provider_options"] = {**session_options["provider_options"], "artifacts_folder": "artifacts"}
            # TI compiles to either or to a mixture, and only its own tools can tell which from the artifacts.
            conditions |= {"artifacts_sha256": identity(shipped), "model_precision": "int8 or int16"}
            if setup.collect.layers:
                everything = "*" in setup.collect.layers
                settings["dump"] = {
                    "names": artifacts.tensor_names(folder),
                    "chosen": None if everything else model.layers(),
                    "expected": model.layers(),
                }
        elif setup.collect.layers:
            files["dump.pb"] = sources.blob_of(onnx_model.extra_outputs(model.layers()))
            settings["dump"] = {"outputs": "dump.pb", "first": len(declared.outputs)}
        prepared = model.prepared(files, settings, conditions, _kinds(options.provider))
        if is_ort and setup.collect.profile:  # an older agent would read the model as ONNX
            prepared.features.append("ort_format")
        return prepared

    def interpret(self, journal: Journal) -> RunResult:
        from ...journal import passes

        if error := _printed_by_ti(journal):
            return RunResult(error=error)
        result = _with_cut_profile(passes.interpret(journal), journal)
        conditions = passes.conditions(journal)
        if (
            result.profile is None
            or conditions.get("gpu_profile")
            or not providers.only_launches(conditions["provider"])
        ):
            return result
        # An older agent sends the times of the kernel launches as if they were the layers' times.
        message = (
            "There is no profile: this ONNX Runtime times only each node's launch, not its work on the GPU. Use "
            "--engine tensorrt, or a build made with --enable_cuda_profiling and an up-to-date agent."
        )
        metrics = {name: metric for name, metric in result.metrics.items() if not name.startswith("profile_")}
        warnings = [*result.warnings, RunWarning("no_gpu_profile", message)]
        return replace(result, profile=None, metrics=metrics, warnings=warnings)

    def health_check(self, folder: Path, kind: str) -> HealthCheck:
        spec, expected = onnx_source.health_check(folder)
        if kind == "tidl":  # nothing can be offloaded without artifacts that were compiled for this board's SDK
            return {**spec, "options": {"threads": 1, "provider": "cpu"}}, {}
        return {**spec, "options": {"threads": 1}}, expected

    def can_saturate(self, conditions: Mapping[str, Any]) -> bool:
        return conditions.get("provider") == CPU and conditions.get("vnni") == "false"


ENGINE = OnnxRuntime()


def _prepare_to_generate(
    setup: Setup, options: Options, session_options: dict[str, Any], sources: FileResolver
) -> Prepared:
    from .. import generation

    if options.artifacts:
        raise BadInput("TI's artifacts are for fixed shapes, so they do not go with [generate]", "unsupported")
    prepared = generation.prepare(setup, sources, _kinds(options.provider))
    prepared.settings |= session_options
    prepared.conditions |= session_options
    prepared.features.append("generate")
    return prepared


def _refuse_for_ort_format(setup: Setup, options: Options) -> None:
    fixed = f"{setup.model} is in ORT format, whose graph is already optimised and fixed"
    for asked, refusal in (
        (setup.collect.layers, "layers cannot be dumped"),
        (options.optimization != "all", "options.optimization cannot be chosen"),
        (options.artifacts, "TI's artifacts cannot be used"),
    ):
        if asked:
            raise BadInput(f"{refusal}: {fixed}; give the .onnx file that it came from", "unsupported")


def _kinds(provider: str | None) -> list[str]:
    """Returns the kinds of device that a provider runs on. With no provider named, the device decides."""
    if provider is None:
        return ["cpu", "cuda"]
    return [providers.kind(provider)]


def _with_cut_profile(result: RunResult, journal: Journal) -> RunResult:
    """Warns of a profile that hit the profiler's limit, which an older agent only logs.

    The inferences that such a profile has are complete.
    """
    if result.profile is None:
        return result
    if any(warning.code == "profile_truncated" for warning in result.warnings):
        return replace(result, profile=result.profile or None)
    if "Maximum number of events reached" not in journal.output():
        return result
    message = "ONNX Runtime's profiler filled up, so the profile is of only the inferences that ended before then."
    return replace(result, warnings=[*result.warnings, RunWarning("profile_truncated", message)])


def _printed_by_ti(journal: Journal) -> RunError | None:
    """Finds an error that TI's runtime only printed, after which a call may return without having computed."""
    on_c7x = journal.attempt.device == "tidl"
    if match := on_c7x and re.search("TIDL_RT_OVX: ERROR: *(.{0,200})", journal.output()):
        advice = "Compile the artifacts with the tools of this board's SDK; if they are, reboot the board"
        return RunError("job", f"TI's runtime reported: {match[1].strip()}. {advice}")
    return None


def _check_provider(options: Options) -> None:
    if (options.provider == TIDL) != bool(options.artifacts):
        raise BadInput(
            "TI's provider and options.artifacts, the folder that its compiler wrote, each need the other",
            "missing_argument",
        )
    for key, value in options.provider_options.items():
        providers.check_option(options.provider or CPU, key, str(value))
