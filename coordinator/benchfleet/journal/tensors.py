"""Tensors as raw bytes and as arrays."""

import json
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .dtypes import PACKED_BITS, is_extended


def numpy_type(dtype: str) -> np.dtype[Any]:
    """Returns numpy's type for a type's name. It imports ml_dtypes only for a type that needs it."""
    if is_extended(dtype):
        import ml_dtypes

        extended: np.dtype[Any] = np.dtype(getattr(ml_dtypes, dtype))
        return extended
    return np.dtype(object if dtype == "string" else dtype)


def type_name(array: NDArray[Any]) -> str:
    """Returns the name that a journal gives to an array's type."""
    return "string" if array.dtype.kind in "OU" else array.dtype.name


def decode(dtype: str, shape: Sequence[int], data: bytes | bytearray) -> NDArray[Any]:
    """Returns the array that `encode` turned into these bytes."""
    if dtype == "string":
        return np.array(json.loads(data), object).reshape(shape)
    if dtype in PACKED_BITS:
        bits = np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little").reshape(-1, PACKED_BITS[dtype])
        data = bytearray(np.packbits(bits, axis=1, bitorder="little")[: prod(shape)].tobytes())
    return np.frombuffer(data, numpy_type(dtype)).reshape(shape)


def encode(array: NDArray[Any]) -> bytes:
    """Returns an array's bytes in C order. Types narrower than a byte are packed, and strings become a JSON list."""
    dtype = type_name(array)
    if dtype == "string":
        return json.dumps(array.ravel().tolist()).encode()
    if dtype in PACKED_BITS:
        bits = np.unpackbits(array.reshape(-1, 1).view(np.uint8), axis=1, count=PACKED_BITS[dtype], bitorder="little")
        return np.packbits(bits, bitorder="little").tobytes()
    return array.astype(numpy_type(dtype), copy=False).tobytes()
