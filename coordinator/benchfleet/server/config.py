"""A coordinator's `coordinator.toml`. Every key is optional."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from benchfleet_protocol import serde
from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.util.files import read_toml
from benchfleet_protocol.util.suggest import suggest
from benchfleet_protocol.util.units import parse_duration

from .settings import Settings

FILE = "coordinator.toml"
KEY_FILE = "coordinator.key"


def read_settings(home: Path) -> Settings:
    path = home / FILE
    names = {field.name.removesuffix("_s"): field.name for field in fields(Settings)}
    values: dict[str, Any] = {}
    for key, value in (read_toml(path) if path.exists() else {}).items():
        if key not in names:
            raise BadInput(f"{path}: unknown key {key}; {suggest(key, names)}")
        try:
            values[names[key]] = value = parse_duration(value) if names[key] != key else value
            serde.load(Settings, values)
            if value <= 0:
                raise ValueError("must be above zero")
        except ValueError as error:
            raise BadInput(f"{path}: {key}: {str(error).removeprefix(key + ': ')}") from None
    settings = Settings(**values)
    if settings.lease_s < 4 * settings.heartbeat_s:
        raise BadInput(f"{path}: lease must be at least four times heartbeat")
    return settings
