"""Dotted keys, and values as they are typed on a command line."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.files import parse_toml

Key = tuple[str, ...]

DOTTED = ("expect",), ("options", "template", "set")
_QUOTED = r"\"(?:[^\"\\]|\\.)*\"|'[^']*'"
_PART = rf"{_QUOTED}|[^.\"']+"


def split_key(text: str) -> Key:
    """As TOML splits it, except that only dots and quotes need quoting: `inputs."input.1".shape`, `inputs.x:0.file`."""
    if not re.fullmatch(rf"(?:{_PART})(?:\.(?:{_PART}))*", text):
        raise BadInput(f'{text!r} is not a key such as timing.duration or inputs."input.1".shape')
    return tuple(str(parse_value(part)) if part[0] in "\"'" else part.strip() for part in re.findall(_PART, text))


def nested(key: Key) -> Key:
    """In tables whose own keys are dotted names, quotes make no difference, or one name would have two values."""
    for table in DOTTED:
        if key[: len(table)] == table:
            return (*table, *(each for part in key[len(table) :] for each in part.split(".")))
    return key


def join_key(key: tuple[object, ...]) -> str:
    return ".".join(
        str(part) if re.fullmatch(r"[\w-]+", str(part)) else json.dumps(part, ensure_ascii=False) for part in key
    )


def parse_value(text: str) -> Any:
    """A TOML value if it is one that a spec can hold, else the text itself."""
    with contextlib.suppress(BadInput, TypeError, ValueError):
        if "\n" not in text and "#" not in text:
            value = parse_toml(f"value = {text}")["value"]
            json.dumps(value, allow_nan=False)
            return text.strip() if text.strip().startswith("0x") else value  # 0x3 is a shape
    return text.strip()


def parse_values(text: str) -> list[Any]:
    """A list with commas between its values. A comma within brackets or quotes belongs to its value."""
    values, depth = [""], 0
    for token in re.findall(rf"{_QUOTED}|.", text, re.DOTALL):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and not depth:
            values.append("")
        else:
            values[-1] += token
    return [parse_value(value) for value in values if value.strip()]


def assign(table: dict[str, Any], key: Key, value: Any) -> dict[str, Any]:
    """A copy of `table` with `value` at `key`."""
    if len(key) > 1:
        inner = table.get(key[0], {})
        if not isinstance(inner, dict):
            raise BadInput(f"{join_key(key)}: {key[0]} is not a table")
        value = assign(inner, key[1:], value)
    return {**table, key[0]: value}


def leaves(table: dict[str, Any], prefix: Key = (), empty: bool = False) -> Iterator[tuple[Key, Any]]:
    for name, value in table.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, (*prefix, name), empty)
        elif empty or value != {}:
            yield (*prefix, name), value
