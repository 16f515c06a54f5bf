"""An ONNX model's inputs and optimisation profiles, with names and shapes as trtexec takes them."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.util.suggest import suggest
from benchfleet_protocol.util.units import format_shape
from benchfleet_runner.wildcards import matching, merged, open_to

from ...results.models import TensorSpec
from ..setup import Input, Setup
from ..sources import FileResolver
from .options import TYPES, Profile

T = TypeVar("T")
Ranges = dict[str, list[list[int]]]  # the least, usual and greatest shape of each input


def expanded(table: Mapping[str, T], ports: list[TensorSpec], key: str) -> dict[str, T]:
    """By the inputs' own names, where the table has a `*` in one."""
    names = [port.name for port in ports]
    for pattern in table:
        if not any(matching(name, [pattern]) for name in names):
            raise BadInput(f"{key}.{pattern}: the model has no such input; {suggest(pattern, names)}")
    return {name: table[found] for name in names if (found := matching(name, open_to(name, table, names))) is not None}


def in_formats(ports: list[TensorSpec], formats: list[str]) -> list[TensorSpec]:
    """With the types that options.input_formats gives them."""
    if len(formats) not in (0, 1, len(ports)):
        raise BadInput(f"options.input_formats has {len(formats)} formats, and the model {len(ports)} inputs")
    typed = zip(ports, formats * len(ports), strict=False)
    return [replace(port, dtype=TYPES[each.partition(":")[0]]) for port, each in typed] or ports


def are_values(port: TensorSpec, sizes: list[int] | None) -> bool:
    """Whether a "shape" is meant as the values of an input that gives another tensor its shape."""
    is_fixed = port.shape is not None and len(port.shape) <= 1 and all(isinstance(each, int) for each in port.shape)
    is_integer = port.dtype in ("int32", "int64")
    return (
        is_fixed and is_integer and sizes not in (None, port.shape) and len(sizes or []) == math.prod(port.shape or [])
    )


def with_inputs(setup: Setup, ports: list[TensorSpec], sources: FileResolver) -> tuple[Setup, dict[str, list[int]]]:
    """The setup with each input by its own name, and such values in files; and those values."""
    said = {name: each.model_dump(exclude_none=True) for name, each in setup.inputs.items()}
    names, values = [port.name for port in ports], {}
    given = {name: Input(**merged(name, open_to(name, said, names))) for name in expanded(said, ports, "inputs")}
    for port in ports:
        if (own := given.get(port.name)) and own.shape is not None and are_values(port, own.shape):
            values[port.name], width = own.shape, 4 if port.dtype == "int32" else 8
            data = b"".join(each.to_bytes(width, "little") for each in own.shape)
            given[port.name] = Input(file=own.file or str(sources.paths[sources.blob_of(data)]))
    return setup.model_copy(update={"inputs": given}), values


def ranges(ports: list[TensorSpec], runs: Mapping[str, list[int]], profile: Profile, is_run: bool) -> Ranges:
    """Of each dynamic input. What is not given is as in `runs`, which has the shapes, or the values, that are run."""
    given = {key: expanded(getattr(profile, key), ports, f"options.{key}") for key in Profile.model_fields}
    found = {}
    for port in ports:
        run, is_given = runs[port.name], any(port.name in shapes for shapes in given.values())
        by_value = is_given and any(are_values(port, shapes.get(port.name)) for shapes in given.values())
        declared = [None] * len(run) if by_value or port.shape is None else port.shape
        least, usual, most = (shapes.get(port.name, run) for shapes in given.values())
        if not (is_given or by_value) and all(isinstance(size, int) for size in declared):
            continue
        for key, shape in zip(given, (least, usual, most), strict=True):
            fixed = (isinstance(want, int) and want != size for want, size in zip(declared, shape, strict=False))
            if len(shape) != len(declared) or any(fixed):
                takes = format_shape(declared)
                raise BadInput(f"options.{key}.{port.name} is {format_shape(shape)}, but the model takes {takes}")
        for what, shape in [("the shape that is run", run)] * is_run + [("its opt shape", usual)]:
            if not all(low <= size <= high for low, size, high in zip(least, shape, most, strict=True)):
                bounds = f"{format_shape(least)} to {format_shape(most)}"
                raise BadInput(f"input {port.name}: {what}, {format_shape(shape)}, is outside its profile of {bounds}")
        if not all(isinstance(size, int) for size in declared):
            found[port.name] = [least, usual, most]
    return found
