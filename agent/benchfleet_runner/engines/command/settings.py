"""The type of the command engine's settings. Import it only under TYPE_CHECKING."""

from __future__ import annotations

from typing import Any

from ...request import Settings


class CommandSettings(Settings, total=False):
    program: str
    args: list[list[Any]]  # each as pieces: texts and placeholders
    env: dict[str, list[Any]]
    template: dict[str, str]  # its `name` and the file of its `pieces`; may be absent
    outputs: list[str]  # patterns of the files to collect
