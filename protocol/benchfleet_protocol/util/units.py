"""Parses and formats times, sizes, shapes and names as people type them."""

import contextlib
import re
from collections.abc import Iterable
from datetime import datetime, timezone

_SECONDS = {
    name: seconds
    for names, seconds in {
        "us \N{MICRO SIGN}s \N{GREEK SMALL LETTER MU}s usec": 1e-6,
        "ms msec": 1e-3,
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hour hours": 3600,
        "d day days": 86400,
        "w week weeks": 604800,
    }.items()
    for name in names.split()
}
NUMBER = r"(\d{1,12}(?:\.\d*)?|\.\d+)"


def parse_duration(value: object) -> float:
    """Parses a time into seconds. A bare number is refused: tools disagree on whether it means s or ms."""
    text = str(value).strip().lower()
    if re.fullmatch(r"0+(\.0*)?", text):
        return 0.0
    match = re.fullmatch(NUMBER + r"\s*([^\W\d]+)", text)
    if not match or match[2] not in _SECONDS:
        raise ValueError(f"expected a time with its unit, such as 200ms, 5s, 10m or 2h, got {value!r}")
    return float(match[1]) * _SECONDS[match[2]]


def parse_size(value: object) -> int:
    """Parses a size, such as 512MiB or 2GB, into bytes."""
    match = re.fullmatch(NUMBER + r"\s*(?:([kmgt])(i?))?b", str(value).strip().lower())
    if not match:
        raise ValueError(f"expected a size with its unit, such as 512MiB or 2GB, got {value!r}")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


def parse_percent(value: object) -> float:
    match = re.fullmatch(NUMBER + r"\s*%", str(value).strip())
    if not match:
        raise ValueError(f"expected a percentage such as 5%, got {value!r}")
    return float(match[1])


def parse_with_unit(value: object, units: str, example: str) -> float:
    """Parses a number, bare or with one of the `units`, which is a pattern."""
    match = re.fullmatch(rf"{NUMBER}\s*(?:{units})?", str(value).strip(), re.IGNORECASE)
    if not match:
        raise ValueError(f"expected {example}, got {value!r}")
    return float(match[1])


def parse_time(text: str, now: float, end_of_day: bool = False) -> float:
    """Returns the Unix time of a date or a time in UTC, or of an age such as 7d."""
    with contextlib.suppress(ValueError):
        return now - parse_duration(text)
    try:
        moment = datetime.fromisoformat(text.strip().removesuffix("Z"))
    except ValueError:
        raise ValueError(f"expected a date such as 2025-03-31, or an age such as 7d, got {text!r}") from None
    whole_day = end_of_day and len(text.strip()) <= len("2025-03-31")
    return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp() + (86400 if whole_day else 0)


def parse_shape(value: object) -> list[int]:
    """Parses a shape from a list, or from text such as `1x3x224x224`. A scalar's shape is `[]`."""
    parts = value if isinstance(value, list | tuple) else re.split(r"[xX,×]", str(value).strip().strip("[]()"))  # noqa: RUF001
    texts = [str(part).strip() for part in parts]
    if texts == [""]:
        return []
    if not all(re.fullmatch(r"[0-9]{1,18}", text) for text in texts):
        raise ValueError(f"expected a shape such as 1x3x224x224, got {value!r}")
    return [int(text) for text in texts]


QUOTED = "\"[^\"]*\"|'[^']*'"


def unquoted(name: str) -> str:
    """Removes a pair of quotes around a name. Any other quote, as in `x'`, is part of it."""
    return name[1:-1] if re.fullmatch(QUOTED, name) else name


def splits(text: str, separator: str) -> list[tuple[str, str]]:
    """Returns each way to read the text as a name, the separator and a value. With the name in quotes there is one."""
    if match := re.fullmatch(f"({QUOTED}){separator}(.*)", text, re.DOTALL):
        return [(unquoted(match[1]), match[2])]
    return [(text[:at], text[at + 1 :]) for at, character in enumerate(text) if at and character == separator]


def format_shape(shape: Iterable[int | str | None] | None) -> str:
    if shape is None:
        return "?"
    return "x".join("?" if size is None else str(size) for size in shape) or "scalar"


def shared_batch(shapes: dict[str, list[int]]) -> int | None:
    """Returns the leading dimension that all inputs share, or None."""
    leading = {shape[0] if shape else None for shape in shapes.values()}
    return leading.pop() if len(leading) == 1 else None


def timestamp(unix: float, timespec: str = "seconds") -> str:
    """Formats a Unix time as ISO 8601 in UTC."""
    return datetime.fromtimestamp(unix, timezone.utc).isoformat(timespec=timespec).replace("+00:00", "Z")
