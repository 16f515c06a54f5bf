"""What TensorRT's inspector says of a run: where its layers ran, and in which types."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from benchfleet_protocol.journal import Journal

from ...formats.trtexec import layers
from ...journal import passes
from ...journal.readers import read_settings
from ...results import RunError, RunResult, RunWarning

_COPIES = "Reformat", "NoOp"  # which carry a DLA's inputs and outputs, and run on the GPU in any case


def interpret(journal: Journal) -> RunResult:
    result = passes.interpret(journal)
    if result.error:
        return result
    known = passes.conditions(journal)
    try:
        described = layers.parse((journal.file("layers") or b"").decode(errors="replace"))
    except ValueError as error:
        told = f"TensorRT's description of the layers cannot be read ({error}), so their types and devices are unknown."
        return replace(result, warnings=[RunWarning("layers_unknown", told), *result.warnings])
    placement = _placement(described, journal.attempt.device, known.get("gpu_integrated") == "true")
    if isinstance(placement, RunError):
        return RunResult(error=placement)
    profile = layers.annotate(result.profile, described, json.loads(journal.file("nodes") or "[]"))
    build = read_settings(journal).engine.get("build")
    warnings = _precision_warnings(build, known["engine_version"], described) if build else []
    return replace(result, profile=profile, warnings=[*placement, *warnings, *result.warnings])


def _placement(described: layers.Layers, device: str, has_dla: bool) -> RunError | list[RunWarning]:
    """A DLA's part of a network is one layer of the type DLA. So it is a `ForeignNode`, but a GPU has those too."""
    types = [each.get("LayerType") if isinstance(each, dict) else None for each in described["Layers"]]
    is_dla, on_dla = device.startswith("dla"), types.count("DLA")
    if None in types and has_dla and any("ForeignNode" in name for name in layers.names(described)):
        told = "The engine does not say which layers are the DLA's, so the figures may be either device's"
        return [RunWarning("layers_unknown", f"{told}. Build it with --profilingVerbosity=detailed.")]
    if is_dla and not on_dla:
        return RunError("job", "no layer of the engine runs on the DLA, so the figures would be the GPU's")
    if on_dla and not is_dla:
        return RunError(
            "job", "the engine was built for a DLA, so the figures would not be the GPU's; pass --on kind=dla"
        )
    on_gpu = [name for name, each in zip(layers.names(described), types, strict=True) if each not in ("DLA", *_COPIES)]
    if not (is_dla and on_gpu):
        return []
    told = f"The GPU ran {len(on_gpu)} of the engine's layers, such as {on_gpu[0]}, beside {on_dla} on the DLA."
    return [RunWarning("layers_on_gpu", f"{told} --profile shows their cost.")]


def _precision_warnings(build: dict[str, Any], version: str, described: dict[str, Any]) -> Iterator[RunWarning]:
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
