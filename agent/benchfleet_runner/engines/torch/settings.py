"""The type of the torch engine's settings. Import it only under TYPE_CHECKING."""

from __future__ import annotations

from typing import Any

from ...request import GpuSettings


class TorchSettings(GpuSettings, total=False):
    model: str  # empty for a health check
    exported_by: str
    inputs: dict[str, Any]
    dimension_orders: dict[str, list[int]]  # each input's, in memory
    outputs: list[str | None]  # a name for each of the program's results that is recorded
    threads: int | None
    tf32: bool | None
    dump: list[str]  # only if there is a dump pass
