"""Converts dataclasses to and from plain maps and lists, checked against their annotations.

A field's key is its name unless `key` gives another, so a field can be renamed while its key stays.
Unknown keys are ignored and a missing key takes its field's default: that is what lets old and new peers talk.
"""

import dataclasses
import functools
import math
import re
import reprlib
import sys
import types
import typing
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar

T = TypeVar("T")
_Check = Callable[[Any], Any]
OPEN = object()  # marks, in `Annotated`, a `Literal` to which a later release may add values
_SCALARS = {str, int, float, bool, bytes, type(None)}


class Malformed(ValueError):
    """A value does not have the declared type."""


def key(name: str | None = None, *, omit_none: bool = False) -> dict[str, Any]:
    """Returns a field's `metadata`: its key on the wire and in JSON, and whether None leaves the key out."""
    return {"key": name, "omit_none": omit_none}


def key_of(field: "dataclasses.Field[Any]") -> str:
    return field.metadata.get("key") or field.name


def dump(value: Any) -> Any:
    """Returns the value with its dataclasses as dicts and its tuples as lists."""
    kind: Any = type(value)
    if kind in _SCALARS:
        return value
    if isinstance(value, dict):
        return {name: item if type(item) in _SCALARS else dump(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [dump(item) for item in value]
    if (fields := _fields(kind)) is None:
        return value
    return {
        key: item if type(item) in _SCALARS else dump(item)
        for name, key, omit_none in fields
        if (item := getattr(value, name)) is not None or not omit_none
    }


@functools.cache
def _fields(kind: Any) -> list[tuple[str, str, bool]] | None:
    if not dataclasses.is_dataclass(kind):
        return None
    return [(field.name, key_of(field), field.metadata.get("omit_none", False)) for field in dataclasses.fields(kind)]


def load(kind: type[T], value: Any) -> T:
    """Builds a `kind` from plain values, or raises `Malformed`."""
    try:
        return typing.cast(T, _checker(typing.cast(Any, kind))(value))
    except RecursionError:
        raise Malformed("nested too deeply") from None


@functools.cache
def _checker(kind: Any) -> _Check:
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return _plain
    if dataclasses.is_dataclass(kind):
        return _record(kind)
    if origin is Annotated and args[1] is OPEN:
        return _checker(str)
    if origin is Annotated:  # a string and the pattern that it must match
        pattern = re.compile(args[1])
        return _test(lambda value: type(value) is str and pattern.fullmatch(value), f"text like {args[1]}")
    if origin is Literal:
        return _test(lambda value: value in args, " or ".join(args))
    if origin in (types.UnionType, typing.Union):  # only `X | None`
        present = _checker(args[0])
        return lambda value: None if value is None else present(value)
    if origin is list:
        is_list, check_item = _checker(list), _checker(args[0])
        return lambda value: [check_item(item) for item in is_list(value)]
    if origin is dict:
        is_map, check_key, check_item = _checker(dict), _checker(args[0]), _checker(args[1])
        return lambda value: {check_key(name): check_item(item) for name, item in is_map(value).items()}
    if kind is float:
        return _test(lambda value: type(value) in (int, float) and abs(value) <= sys.float_info.max, "a number")
    if kind is int:
        return _test(lambda value: type(value) is int and -(2**63) <= value < 2**63, "a 64-bit integer")
    return _test(lambda value: type(value) is kind, kind.__name__)


def _test(holds: Callable[[Any], object], expected: str) -> _Check:
    def check(value: Any) -> Any:
        if not holds(value):
            raise Malformed(f"expected {expected}, got {reprlib.repr(value)}")
        return value

    return check


def _plain(value: Any, depth: int = 0) -> Any:
    """Checks a value of type `Any`, which means whatever strict JSON can hold."""
    if depth > 32:
        raise Malformed("nested too deeply")
    if type(value) is dict and all(type(key) is str for key in value):
        for item in value.values():
            _plain(item, depth + 1)
    elif type(value) is list:
        for item in value:
            _plain(item, depth + 1)
    elif not (value is None or type(value) in (str, int, bool) or (type(value) is float and math.isfinite(value))):
        raise Malformed(f"expected a JSON value, got {reprlib.repr(value)}")
    return value


def _record(kind: Any) -> _Check:
    hints, is_map = typing.get_type_hints(kind, include_extras=True), _checker(dict)
    fields = dataclasses.fields(kind)
    checks = {key_of(field): (field.name, _checker(hints[field.name])) for field in fields}
    required = [key_of(field) for field in fields if field.default is field.default_factory is dataclasses.MISSING]

    def check(value: Any) -> Any:
        arguments = {}
        for key, item in is_map(value).items():
            if key in checks:
                name, check_field = checks[key]
                try:
                    arguments[name] = check_field(item)
                except Malformed as error:
                    raise Malformed(f"{key}: {error}") from None
        for key in required:
            if key not in value:
                raise Malformed(f"{key} is missing")
        return kind(**arguments)

    return check
