"""Checks and converts the arguments of `Client`'s methods. Each takes Python's values and the CLI's text alike."""

import math
import os
import time
import warnings
from collections.abc import Mapping, Sequence
from datetime import date, timedelta
from typing import Any, Literal, Protocol

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.util.units import parse_duration, parse_percent, parse_time

DEFAULT_MARGIN = 0.05
MOST_PAIRS = 1000


class HasId(Protocol):
    @property
    def id(self) -> str | None: ...


Id = str | HasId
FilePath = str | os.PathLike[str]
Values = Mapping[str, Any]
Sweep = Mapping[Any, Sequence[Any]]  # by a dotted key, or by a tuple of those that move together
Maps = Mapping[str, Any] | FilePath | Sequence[FilePath]
Duration = str | float | timedelta
Share = str | float
ExportFormat = Literal[
    "npz",
    "raw",
    "tensorrt-engine",
    "files",
    "answers",
    "parquet",
    "bundle",
    "csv",
    "ck",
    "perfetto",
    "spec",
    "markdown",
    "junit",
    "trtexec-log",
    "trtexec-times",
    "trtexec-profile",
    "trtexec-output",
    "trtexec-layers",
]


def id_of(value: Id) -> str:
    """Returns the id of a job, run or other stored result; or the text itself."""
    if isinstance(id := getattr(value, "id", value), str):
        return id
    raise BadInput(f"expected an id, a job or a run, got {value!r}", "invalid_value")


def listed(value: Any) -> list[Any]:
    """Returns a list, also of a lone string or path, which would otherwise be read letter by letter."""
    return [] if value is None else [value] if isinstance(value, str | os.PathLike) else list(value)


def seconds(name: str, value: Duration) -> float:
    """Converts a number of seconds, a timedelta, or text with a unit."""
    try:
        number = parse_duration(value) if isinstance(value, str) else value
    except ValueError as error:
        raise BadInput(f"`{name}`: {error}", "invalid_value") from None
    return number_within(name, number.total_seconds() if isinstance(number, timedelta) else number, 0, math.inf)


def percent(name: str, value: Share) -> float:
    """Converts a fraction such as 0.99, or text such as "99%", to a percentage."""
    if not isinstance(value, str):
        return round(100 * number_within(name, value, 0, 1), 10)
    try:
        return parse_percent(value)
    except ValueError as error:
        raise BadInput(f"`{name}`: {error}", "invalid_value") from None


def margin(value: Share | None) -> float:
    """Converts a fraction such as 0.05, or text such as "5%", to a fraction."""
    if value is None or value == "":  # as an unset variable gives it in a shell
        return DEFAULT_MARGIN
    if isinstance(value, str):
        return percent("margin", value) / 100
    if (share := number_within("margin", value, 0, math.inf)) >= 1:  # nearly everything would pass
        warnings.warn(f'margin is a fraction, so {value} is {share:.0%}; for {value}%, pass "{value}%"', stacklevel=4)
    return share


def number_within(name: str, value: Any, least: float, most: float) -> float:
    is_number = hasattr(value, "__float__") and not isinstance(value, bool)
    if not (is_number and math.isfinite(value) and least <= value <= most):
        limits = f"{least:g} or more" if most == math.inf else f"from {least:g} to {most:g}"
        raise BadInput(f"`{name}`: expected a number {limits}, got {value!r}", "invalid_value")
    return float(value)


def count(name: str, value: Any, least: int, most: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not least <= value <= most:
        raise BadInput(f"`{name}`: expected a whole number from {least} to {most:,}, got {value!r}", "invalid_value")
    return int(value)


def moment(name: str, value: Duration | date | None, end_of_day: bool = False) -> float | None:
    """Converts a date, a time in UTC or an age such as "7d" to Unix time."""
    if not (value is None or isinstance(value, str | date)):
        return time.time() - seconds(name, value)
    try:
        return parse_time(str(value), time.time(), end_of_day) if value else None
    except ValueError as error:
        raise BadInput(f"`{name}`: {error}", "invalid_value") from None


def tags(given: Mapping[str, Any] | None) -> dict[str, str]:
    return {str(key): str(value) for key, value in (given or {}).items()}
