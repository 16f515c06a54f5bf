"""Dotted keys, and values as they are typed on a command line."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterable
from typing import Any

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.util.files import MAX_DEPTH, parse_toml

Key = tuple[str, ...]

# The tables whose own keys are dotted names.
DOTTED = ("expect",), ("options", "template", "set")
# The tables whose keys are a model's names, and how many parts of a key follow the name.
_KEYED_BY_NAME: dict[Key, int] = {
    ("inputs",): 1,
    ("dims",): 0,
    **{("options", f"{role}_shapes"): 0 for role in ("min", "opt", "max", "calibration")},
    **{("options", f"layer_{setting}"): 0 for setting in ("precisions", "output_types", "devices")},
}
_NAMED = r"(environment|name|model)$|tags\."  # the keys whose values are names
_QUOTED = r"\"(?:[^\"\\]|\\.)*\"|'[^']*'"
# How a key that can be swept begins.
_NEXT_KEY = re.compile(
    r"\s*((dims|inputs|options|timing|generate|collect|data|tolerance|expect)\s*($|[.,])"
    r"|(model|engine|environment|on|pick|isolation|wait|repeats|seed)\s*($|,))"
)
_PART = rf"{_QUOTED}|[^.\"']+"


def split_key(text: str) -> Key:
    """Splits a dotted key as TOML does, except that only dots and quotes need quoting.

    Examples are `inputs."input.1".shape` and `inputs.x:0.file`.
    """
    if not re.fullmatch(rf"(?:{_PART})(?:\.(?:{_PART}))*", text):
        raise BadInput(f'{text!r} is not a key such as timing.duration or inputs."input.1".shape', "invalid_value")
    return tuple(str(parse_value(part)) if part[0] in "\"'" else part.strip() for part in re.findall(_PART, text))


def swept_keys(name: str) -> list[str]:
    """Splits a sweep's name into the keys that move together in it, as in `dims.height,dims.width`.

    A tensor's name may have a comma, so one parts two keys only where a key of a spec follows it.
    """
    commas = [token.start() for token in re.finditer(f"{_QUOTED}|,", name) if token[0] == ","]
    cuts = [at for at in commas if _NEXT_KEY.match(name, at + 1)]
    return [name[start + 1 : end].strip() for start, end in itertools.pairwise([-1, *cuts, len(name)])]


def with_whole_name(key: Key) -> Key:
    """Joins a name whose dots were not quoted, as in `inputs.past_key_values.0.key.shape`."""
    for table, after in _KEYED_BY_NAME.items():
        if key[: len(table)] == table and (end := len(key) - after) > len(table):
            return (*table, ".".join(key[len(table) : end]), *key[end:])
    return key


def nested(key: Key) -> Key:
    """Returns a key in the one form that does not depend on how it was quoted.

    In the `DOTTED` tables quotes must make no difference, or one name could have two values.
    """
    for table in DOTTED:
        if key[: len(table)] == table:
            return (*table, *(word for part in key[len(table) :] for word in part.split(".")))
    return with_whole_name(key)


def join_key(key: tuple[object, ...]) -> str:
    """Returns a key as dotted text, with quotes where `split_key` needs them."""
    return ".".join(
        str(part) if re.fullmatch(r"[\w-]+", str(part)) else json.dumps(part, ensure_ascii=False) for part in key
    )


def parse_value(text: str, key: str = "") -> Any:
    """Returns the text as a TOML value if it is one that a spec can hold, or else the text itself.

    For a `key` that takes a name, a number stays as it was typed: an environment 1.10 is not 1.1.
    """
    with contextlib.suppress(BadInput, TypeError, ValueError):
        if "\n" not in text and "#" not in re.sub(rf'{_QUOTED}|\\"', "", text):
            value = parse_toml(f"value = {text}")["value"]
            json.dumps(value, allow_nan=False)
            is_name = re.match(_NAMED, key) and type(value) in (int, float) and str(value) != text.strip()
            return text.strip() if is_name or text.strip().startswith("0x") else value  # 0x3 is a shape
    if key == "generate.prompt" and re.fullmatch(r"\d+(,\d+)+", text):
        raise BadInput(f"""{key}: write [{text}] for token ids, or '"{text}"' for text""", "ambiguous")
    return text if key == "generate.prompt" else text.strip()  # a space is a part of a token


def parse_values(text: str, key: str = "") -> list[Any]:
    """Parses values that have commas between them. For several keys, each is a row in brackets: `[1,a],[2,b]`."""
    keys = swept_keys(key)
    return [_parse_row(value, keys) if keys[1:] else parse_value(value, key) for value in _split_values(text)]


def _parse_row(text: str, keys: list[str]) -> Any:
    if not re.fullmatch(r"(?s)\[.*\]", text):
        return text
    return [parse_value(value, key) for value, key in zip(_split_values(text[1:-1]), [*keys, ""], strict=False)]


def _split_values(text: str) -> list[str]:
    """Splits at commas. One within brackets or quotes belongs to its value. An apostrophe in a word is no quote."""
    values = []
    depth = start = 0
    for token in re.finditer(rf'(?<!\w)(?:{_QUOTED})|\\"|[][{{}},]', text):
        depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
        if token[0] == "," and not depth:
            values.append(text[start : token.start()])
            start = token.end()
    values.append(text[start:])
    return [value.strip() for value in values if value.strip()]


def assign(table: dict[str, Any], changes: Iterable[tuple[Key, Any]]) -> dict[str, Any]:
    """Returns a copy of `table` with each value at its key."""
    copy = dict(table)
    copies = {id(copy): copy}  # an inner table is copied once, however many of its keys change
    for key, value in changes:
        if len(key) > MAX_DEPTH:
            raise BadInput(f"{join_key(key[:3])}... is nested too deeply", "invalid_value")
        outer = copy
        for name in key[:-1]:
            inner = outer.get(name, {})
            if not isinstance(inner, dict):
                raise BadInput(f"{join_key(key)}: {name} is not a table", "invalid_value")
            if id(inner) not in copies:
                inner = outer[name] = dict(inner)
                copies[id(inner)] = inner
            outer = inner
        outer[key[-1]] = value
    return copy
