"""Reads and names the nodes of an ONNX file. An engine's environment need not have the `onnx` package."""

from __future__ import annotations

import mmap
from typing import Iterator, NamedTuple

from .protobuf import SIZED, fields, sized

_GRAPH, _NODE = 7, 1  # field numbers in ModelProto and GraphProto
_INPUT, _OUTPUT, _NAME, _TYPE = 1, 2, 3, 4  # and in NodeProto


class Node(NamedTuple):
    name: str
    type: str
    inputs: list[str]
    outputs: list[str]


def read(path: str) -> list[Node]:
    """Returns the nodes of the main graph, in the file's order."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        graphs = _fields(data, slice(0, len(data)), _GRAPH)
        return [_node(data, node) for graph in graphs for node in _fields(data, graph, _NODE)]


def with_names(path: str) -> str:
    """Returns the path of a model in which every node has a name: this one, or a copy beside it.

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
                named = [data[node] + sized(_NAME, next(names).encode()) for node in _fields(data, graph, _NODE)]
                pieces = [*(sized(_NODE, node) for node in named), *_other_fields(data, graph, _NODE)]
                out.write(sized(_GRAPH, b"".join(pieces)))
    return path + ".named"


def made_up_names(nodes: list[Node]) -> list[str]:
    """Returns each node's name, or for a node without one the name that ONNX Runtime's profiler gives it."""
    taken, names, index = {node.name for node in nodes}, [], 0
    for node in nodes:
        if node.type == "Constant":  # it becomes a weight, and is not counted
            names.append(node.name)
            continue
        name = f"{node.type}_{index}"
        names.append(node.name or (name + "_" if name in taken else name))
        index += 1
    return names


def _node(data: mmap.mmap, message: slice) -> Node:
    def texts(number: int) -> list[str]:
        return [data[span].decode(errors="replace") for span in _fields(data, message, number) if data[span]]

    return Node("".join(texts(_NAME)), "".join(texts(_TYPE)), texts(_INPUT), texts(_OUTPUT))


def _fields(data: mmap.mmap, message: slice, number: int) -> Iterator[slice]:
    """Yields where each string or message with this field number lies."""
    return (value for key, _, value in fields(data, message) if key == number << 3 | SIZED)


def _other_fields(data: mmap.mmap, message: slice, number: int) -> Iterator[bytes]:
    return (data[start : value.stop] for key, start, value in fields(data, message) if key >> 3 != number)
