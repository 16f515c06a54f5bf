"""The type of the TensorRT engine's settings. Import it only under TYPE_CHECKING."""

from __future__ import annotations

from typing import Any

from ...request import GpuSettings


class TensorRtSettings(GpuSettings, total=False):
    model: str
    inputs: dict[str, Any]
    plugins: list[str]
    optimization_profile: int
    keep_engine: bool
    # Only for an ONNX model.
    build: dict[str, Any]  # the builder's options
    cache: bool
    nodes: str  # a file that names the model's nodes
    dump: list[str]  # only if there is a dump pass
    # Only where the spec sets them.
    allocation: str
    persistent_cache: float
    temporary_files: list[str]
    weight_streaming_budget: str | int
