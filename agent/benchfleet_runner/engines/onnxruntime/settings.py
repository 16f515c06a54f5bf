"""The type of the ONNX Runtime engine's settings. Import it only under TYPE_CHECKING."""

from __future__ import annotations

from typing import Any

from ...request import Settings


class OrtSettings(Settings, total=False):
    model: str
    inputs: dict[str, Any]
    provider: str
    provider_options: dict[str, str]
    threads: int
    optimization: str
    nodes: int  # how many the model has
    repeats_nodes: bool  # the model has a loop; may be absent
    random: bool  # the model has a random operator
    dump: dict[str, Any]  # only if there is a dump pass
