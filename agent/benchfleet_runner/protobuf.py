"""Finds and writes the fields of a protobuf message in place, where parsing it would copy a model's weights."""

from __future__ import annotations

import mmap
from typing import Iterator

VARINT, SIZED = 0, 2  # wire types
_FIXED_SIZES = {1: 8, 5: 4}  # by wire type


def fields(data: mmap.mmap, message: slice) -> Iterator[tuple[int, int, slice]]:
    """Yields each field's key, where it starts, and where its value lies. Raises ValueError for what is no message."""
    start = message.start
    while start < message.stop:
        key, at = _varint(data, start)
        if key < 8 or key & 7 not in (VARINT, SIZED, *_FIXED_SIZES):
            raise ValueError(f"there is no field at byte {start}")
        if key & 7 == VARINT:
            size = _varint(data, at)[1] - at
        else:
            size, at = _varint(data, at) if key & 7 == SIZED else (_FIXED_SIZES[key & 7], at)
        if at + size > message.stop:
            raise ValueError(f"the field at byte {start} is cut short")
        yield key, start, slice(at, at + size)
        start = at + size


def sized(number: int, value: bytes) -> bytes:
    """Encodes a field that holds a string or a message."""
    return _encoded(number << 3 | SIZED) + _encoded(len(value)) + value


def _encoded(value: int) -> bytes:
    head = bytearray()
    while value > 127:
        head.append(value & 127 | 128)
        value >>= 7
    return bytes([*head, value])


def _varint(data: mmap.mmap, at: int) -> tuple[int, int]:
    """Returns the number that starts at `at`, and where it ends."""
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value, at + count + 1
    raise ValueError(f"the number at byte {at} has no end")
