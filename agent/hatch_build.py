"""Adds the protocol package, which lies outside this folder in a checkout and inside it in an sdist."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class IncludeProtocol(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        protocol = Path(self.root).parent / "protocol" / "benchfleet_protocol"
        if protocol.is_dir():
            build_data["force_include"][str(protocol)] = protocol.name
