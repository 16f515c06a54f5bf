"""Reads a coordinator's `coordinator.toml`, in which every key is optional."""

import reprlib
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.util.files import read_toml
from benchfleet_protocol.util.nested import leaves
from benchfleet_protocol.util.suggest import suggest
from benchfleet_protocol.util.units import parse_duration

from .scheduling import heartbeat
from .scheduling.settings import Settings

FILE = "coordinator.toml"
KEY_FILE = "coordinator.key"


def read_settings(home: Path) -> Settings:
    """Returns the home's settings, or the defaults if it has no file."""
    path = home / FILE
    if not path.exists():
        return Settings()
    table = read_toml(path)
    try:
        return _validate(table)
    except BadInput as error:
        raise error.within(path) from None


def _validate(table: dict[str, Any]) -> Settings:
    from pydantic import Field, TypeAdapter, ValidationError  # late, since most homes have no file

    types: dict[Any, Any] = {
        int: Annotated[int, Field(strict=True, gt=0, lt=2**63)],
        float: Annotated[float, Field(strict=True, gt=0, allow_inf_nan=False)],
    }
    types[float | None] = types[float]
    by_key = {field.name.removesuffix("_s"): field for field in fields(Settings)}
    values: dict[str, Any] = {}
    for key, value in table.items():
        if not (field := by_key.get(key)):
            raise BadInput(f"unknown key {key}; {suggest(key, by_key)}", "unknown_name")
        if key == "power":
            values[key] = _power_commands(value)
            continue
        try:
            values[field.name] = TypeAdapter(types[field.type]).validate_python(
                parse_duration(value) if field.name != key else value
            )
        except ValidationError as error:
            problem = error.errors()[0]["msg"].removeprefix("Input ")
            raise BadInput(f"{key}: {problem}, got {reprlib.repr(value)}", "invalid_value") from None
        except ValueError as error:
            raise BadInput(f"{key}: {error}", "invalid_value") from None
    settings = Settings(**values)
    heartbeat_s = settings.heartbeat_s or heartbeat.SHORTEST_S
    if settings.lease_s and settings.lease_s < heartbeat.LEAST_BEATS_PER_LEASE * heartbeat_s:
        raise BadInput("lease must be at least four times heartbeat", "conflict")
    return settings


def _power_commands(table: object) -> dict[str, list[str]]:
    """Checks `[power]`. A name with dots need not be quoted, though TOML then makes tables of it."""
    if not isinstance(table, dict):
        raise BadInput(f"power: should be a table, got {reprlib.repr(table)}", "invalid_value")
    commands = {}
    for path, command in leaves(table):
        agent = ".".join(path)
        if agent in ("power_after", "power_timeout", "power_cycles_per_hour"):
            raise BadInput(f"{agent} must come before the line [power]", "invalid_value")
        if not (isinstance(command, list) and command and all(type(word) in (str, int) for word in command)):
            raise BadInput(
                f'power.{agent}: should be a list of arguments, such as ["uhubctl", "-a", "cycle"], since no shell '
                f"runs it; got {reprlib.repr(command)}",
                "invalid_value",
            )
        commands[agent] = [str(word) for word in command]
    return commands
