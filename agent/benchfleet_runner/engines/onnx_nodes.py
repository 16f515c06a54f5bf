"""Reads the nodes of an ONNX file, without its weights. An engine's environment need not have the `onnx` package."""

from __future__ import annotations

import mmap
from typing import Iterator, NamedTuple

_GRAPH, _NODE = 7, 1  # field numbers in ModelProto and GraphProto
_INPUT, _OUTPUT, _NAME, _TYPE = 1, 2, 3, 4  # and in NodeProto
_VARINT, _SIZED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}  # protobuf's wire types


class Node(NamedTuple):
    name: str
    type: str
    inputs: list[str]
    outputs: list[str]


def read(path: str) -> list[Node]:
    """The nodes of the main graph, in the file's order."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        graphs = _fields(data, slice(0, len(data)), _GRAPH)
        return [_node(data, each) for graph in graphs for each in _fields(data, graph, _NODE)]


def _node(data: mmap.mmap, message: slice) -> Node:
    def texts(number: int) -> list[str]:
        return [data[each].decode(errors="replace") for each in _fields(data, message, number) if data[each]]

    return Node("".join(texts(_NAME)), "".join(texts(_TYPE)), texts(_INPUT), texts(_OUTPUT))


def _fields(data: mmap.mmap, message: slice, number: int) -> Iterator[slice]:
    """Where each string or message with this field number lies."""
    at = message.start
    while at < message.stop:
        key, at = _varint(data, at)
        if key & 7 == _VARINT:
            size, at = 0, _varint(data, at)[1]
        else:
            size, at = _varint(data, at) if key & 7 == _SIZED else (_FIXED_SIZES[key & 7], at)
        if key == number << 3 | _SIZED:
            yield slice(at, at + size)
        at += size


def _varint(data: mmap.mmap, at: int) -> tuple[int, int]:
    value = shift = 0
    while data[at] & 128:
        value, shift, at = value | (data[at] & 127) << shift, shift + 7, at + 1
    return value | data[at] << shift, at + 1
