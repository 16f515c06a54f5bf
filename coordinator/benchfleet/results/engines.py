"""An engine, as its client side declares it."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class EngineInfo:
    """An engine that specs can name on this machine. `devices` tells which agents can run it."""

    name: str
    package: str
    options: dict[str, Any] = field(default_factory=dict)  # each one's `type` and `default`
    suffixes: list[str] = field(default_factory=list)  # of the files for which it is the default engine
    kinds: list[str] = field(default_factory=list)  # of device
    spec_keys: list[str] = field(default_factory=list)  # those that it supports, of the keys that depend on the engine
    problem: str | None = None  # why it cannot be loaded
