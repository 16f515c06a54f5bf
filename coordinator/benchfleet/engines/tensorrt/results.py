"""Adds to a result what TensorRT's inspector says of the engine: where its layers ran, and in which types."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from benchfleet_protocol.journal import Journal

from ...formats.trtexec import layers
from ...journal import passes
from ...journal.readers import read_settings
from ...results import RunError, RunResult, RunWarning

_COPIES = "Reformat", "NoOp"  # these layers carry a DLA's inputs and outputs, and always run on the GPU


def interpret(journal: Journal) -> RunResult:
    result = passes.interpret(journal)
    if result.error:
        return result
    conditions = passes.conditions(journal)
    try:
        layer_info = layers.parse((journal.file("layers") or b"").decode(errors="replace"))
    except ValueError as error:
        message = (
            f"TensorRT's description of the layers cannot be read ({error}), so their types and devices are unknown."
        )
        return replace(result, warnings=[RunWarning("layers_unknown", message), *result.warnings])
    placement = _placement(layer_info, journal.attempt.device, conditions.get("gpu_integrated") == "true")
    if isinstance(placement, RunError):
        return RunResult(error=placement)
    profile = layers.annotate(result.profile, layer_info, json.loads(journal.file("nodes") or "[]"))
    build = read_settings(journal).engine.get("build")
    warnings = _precision_warnings(build, conditions["engine_version"], layer_info) if build else []
    return replace(result, profile=profile, warnings=[*placement, *warnings, *result.warnings])


def _placement(layer_info: layers.Layers, device: str, has_dla: bool) -> RunError | list[RunWarning]:
    """Checks that the layers ran on the run's device, and returns an error or the warnings.

    A DLA's part of a network is one layer of the type DLA. It is also named `ForeignNode`, but so are some layers on a
    GPU.
    """
    types = [layer.get("LayerType") if isinstance(layer, dict) else None for layer in layer_info["Layers"]]
    is_dla = device.startswith("dla")
    on_dla = types.count("DLA")
    if None in types and has_dla and any("ForeignNode" in name for name in layers.names(layer_info)):
        message = "The engine does not say which layers are the DLA's, so the figures may be either device's"
        return [RunWarning("layers_unknown", f"{message}. Build it with --profilingVerbosity=detailed.")]
    if is_dla and not on_dla:
        return RunError("job", "no layer of the engine runs on the DLA, so the figures would be the GPU's")
    if on_dla and not is_dla:
        return RunError(
            "job", "the engine was built for a DLA, so the figures would not be the GPU's; pass --on kind=dla"
        )
    on_gpu = [
        name
        for name, layer_type in zip(layers.names(layer_info), types, strict=True)
        if layer_type not in ("DLA", *_COPIES)
    ]
    if not (is_dla and on_gpu):
        return []
    message = f"The GPU ran {len(on_gpu)} of the engine's layers, such as {on_gpu[0]}, beside {on_dla} on the DLA."
    return [RunWarning("layers_on_gpu", f"{message} --profile shows their cost.")]


def _precision_warnings(build: dict[str, Any], version: str, layer_info: dict[str, Any]) -> Iterator[RunWarning]:
    """Yields warnings for an allowed precision that no layer uses, and for a model's own that is computed in fp32."""
    allowed = set(build["precision"]) - {"fp32"}
    # Only a warning: a fused layer may compute in a type that none of its inputs and outputs has.
    if allowed and not any(layers.uses(layer_info, name) for name in allowed):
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
