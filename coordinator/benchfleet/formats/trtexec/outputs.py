"""`--exportOutput`: each output's name, dimensions and values."""

import json
import re
from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchfleet_protocol.util.units import parse_shape

from .profile import loads


def parse(text: str) -> dict[str, NDArray[Any]]:
    """Returns the outputs by name. Raises ValueError."""

    def quoted(values: re.Match[str]) -> str:
        return re.sub(r'(?<![\w"-])(-?(?:inf|nan))(?:\(ind\))?(?![\w"])', r'"\1"', values[0])

    rows = loads(re.sub(r'"values"\s*:\s*\[[^\]]*', quoted, text), "dimensions")
    try:
        return {str(row["name"]): array(row["dimensions"], row["values"]) for row in rows}
    except (KeyError, TypeError, OverflowError) as error:
        raise ValueError(
            f"an output has no {error}" if isinstance(error, KeyError) else "an output is malformed"
        ) from None


def array(dimensions: str, values: list[Any]) -> NDArray[Any]:
    """Builds an output's array. The file gives no type, so it is float32 unless that would lose digits."""
    shape = parse_shape("" if dimensions == "scalar" else dimensions)
    if None in values:
        raise ValueError("a value is null")
    if any(type(value) is int and not -(2**63) <= value < 2**63 for value in values):
        raise ValueError("a whole number is too large for int64")
    wide = np.array(values, np.float64)
    if wide.shape != (prod(shape),):
        raise ValueError(f"an output of {dimensions} has {wide.size} values")
    if all(type(value) is int for value in values) and np.abs(wide).max(initial=0) > 2**24:
        return np.array(values, np.int64).reshape(shape)
    with np.errstate(over="ignore"):
        narrow = wide.astype(np.float32)
    fits = np.array_equal(narrow.astype(str).astype(np.float64), wide, equal_nan=True)
    return (narrow if fits else wide).reshape(shape)


def dimensions(values: NDArray[Any]) -> str:
    return "x".join(map(str, values.shape))


def words(values: NDArray[Any]) -> list[str]:
    """Returns each value as text, in the fewest digits that give it back."""
    if values.dtype.kind == "O":
        return [json.dumps(value) for value in values.ravel()]
    if values.dtype.kind not in "iu" and values.dtype != np.float64:
        values = values.astype(np.uint8 if values.dtype.kind == "b" else np.float32)
    return list(values.ravel().astype(str))


def write(outputs: Mapping[str, NDArray[Any]]) -> Iterator[str]:
    """Yields the file in pieces. JSON has no infinity or NaN, so those are the strings "inf", "-inf" and "nan"."""
    yield "[\n"
    for number, (name, values) in enumerate(outputs.items()):
        listed = ", ".join(f'"{word}"' if word in ("inf", "-inf", "nan") else word for word in words(values))
        yield f'{", " if number else "  "}{{ "name" : {json.dumps(name)}\n'
        yield f'  , "dimensions" : "{dimensions(values)}"\n  , "values" : [ {listed} ]\n  }}\n'
    yield "]\n"
