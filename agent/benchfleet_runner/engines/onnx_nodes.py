"""Reads and names the nodes of an ONNX file. An engine's environment need not have the `onnx` package."""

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


def with_names(path: str) -> str:
    """The path of a model in which every node has a name: this one, or a copy beside it.

    ONNX Runtime calls a fused kernel after one of its nodes, which is all that tells where it came from.
    """
    nodes = read(path)
    if all(node.name for node in nodes):
        return path
    names = iter(made_up_names(nodes))
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        whole = slice(0, len(data))
        with open(path + ".named", "wb") as out:
            out.writelines(_other_fields(data, whole, _GRAPH))
            for graph in _fields(data, whole, _GRAPH):  # of a field that is given twice, the last counts
                named = [data[each] + _sized(_NAME, next(names).encode()) for each in _fields(data, graph, _NODE)]
                fields = [*(_sized(_NODE, each) for each in named), *_other_fields(data, graph, _NODE)]
                out.write(_sized(_GRAPH, b"".join(fields)))
    return path + ".named"


def made_up_names(nodes: list[Node]) -> list[str]:
    """Each node's name; or for one without, the name that ONNX Runtime's profiler gives it."""
    taken, names, index = {node.name for node in nodes}, [], 0
    for node in nodes:
        name = node.name or f"{node.type}_{index}"
        names.append(name + "_" * (name in taken and not node.name) if node.type != "Constant" else node.name)
        index += node.type != "Constant"  # which becomes a weight
    return names


def _sized(number: int, value: bytes) -> bytes:
    head, size = bytearray([number << 3 | _SIZED]), len(value)
    while size > 127:
        head.append(size & 127 | 128)
        size >>= 7
    return bytes(head) + bytes([size]) + value


def _node(data: mmap.mmap, message: slice) -> Node:
    def texts(number: int) -> list[str]:
        return [data[each].decode(errors="replace") for each in _fields(data, message, number) if data[each]]

    return Node("".join(texts(_NAME)), "".join(texts(_TYPE)), texts(_INPUT), texts(_OUTPUT))


def _fields(data: mmap.mmap, message: slice, number: int) -> Iterator[slice]:
    """Where each string or message with this field number lies."""
    return (value for key, _, value in _all_fields(data, message) if key == number << 3 | _SIZED)


def _other_fields(data: mmap.mmap, message: slice, number: int) -> Iterator[bytes]:
    return (data[start : value.stop] for key, start, value in _all_fields(data, message) if key >> 3 != number)


def _all_fields(data: mmap.mmap, message: slice) -> Iterator[tuple[int, int, slice]]:
    """Each field's key, where it starts, and where its value lies."""
    start = message.start
    while start < message.stop:
        key, at = _varint(data, start)
        if key & 7 == _VARINT:
            size = _varint(data, at)[1] - at
        else:
            size, at = _varint(data, at) if key & 7 == _SIZED else (_FIXED_SIZES[key & 7], at)
        yield key, start, slice(at, at + size)
        start = at + size


def _varint(data: mmap.mmap, at: int) -> tuple[int, int]:
    value = shift = 0
    while data[at] & 128:
        value, shift, at = value | (data[at] & 127) << shift, shift + 7, at + 1
    return value | data[at] << shift, at + 1
