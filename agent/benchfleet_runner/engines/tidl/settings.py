"""The type of the TIDL engine's settings. Import it only under TYPE_CHECKING."""

from __future__ import annotations

from typing import Any

from ...request import Settings


class TidlSettings(Settings, total=False):
    network: str
    parameters: str
    frames: dict[str, Any]  # the input's file, dtype and shape
    outputs: list[dict[str, Any]]
    eves: Any  # a number, "all", or None to choose
    dsps: Any
    layers: list[int]
    dsp_layers: list[int]
    must_split: bool  # the spec itself asked for dsp_layers
    double_buffer: bool | None
    network_heap: int | None
    param_heap: int | None
    quantisation: dict[str, int]
    dump: dict[str, Any]  # only if there is a dump pass
    # Only for a health check.
    health_check: bool
    reference: str  # the file of the known output
