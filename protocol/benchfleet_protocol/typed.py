"""Dataclasses to and from plain maps and lists, checked against their annotations.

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


def dump(value: Any) -> Any:
    kind: Any = type(value)
    if kind in _SCALARS:
        return value
    if isinstance(value, dict):
        return {key: item if type(item) in _SCALARS else dump(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [dump(item) for item in value]
    if names := _fields(kind):
        return {name: item if type(item := getattr(value, name)) in _SCALARS else dump(item) for name in names}
    return {} if dataclasses.is_dataclass(kind) else value


@functools.cache
def _fields(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []


def load(kind: type[T], value: Any) -> T:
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
        is_list, item = _checker(list), _checker(args[0])
        return lambda value: [item(each) for each in is_list(value)]
    if origin is dict:
        is_map, key, entry = _checker(dict), _checker(args[0]), _checker(args[1])
        return lambda value: {key(name): entry(each) for name, each in is_map(value).items()}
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
    """`Any` means whatever strict JSON can hold."""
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
    checks = {name: _checker(hint) for name, hint in typing.get_type_hints(kind, include_extras=True).items()}
    is_map = _checker(dict)
    required = [f.name for f in dataclasses.fields(kind) if f.default is f.default_factory is dataclasses.MISSING]

    def check(value: Any) -> Any:
        fields = {}
        for name, item in is_map(value).items():
            if name in checks:
                try:
                    fields[name] = checks[name](item)
                except Malformed as error:
                    raise Malformed(f"{name}: {error}") from None
        for name in required:
            if name not in fields:
                raise Malformed(f"{name} is missing")
        return kind(**fields)

    return check
