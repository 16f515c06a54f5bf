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


def expanded(table: Mapping[str, T], inputs: list[TensorSpec], key: str) -> dict[str, T]:
    """Returns the table by the inputs' own names, with each `*` pattern expanded. `key` names it in an error."""
    names = [tensor.name for tensor in inputs]
    for pattern in table:
        if not any(matching(name, [pattern]) for name in names):
            raise BadInput(f"{key}.{pattern}: the model has no such input; {suggest(pattern, names)}", "unknown_name")
    return {name: table[best] for name in names if (best := matching(name, open_to(name, table, names))) is not None}


def in_formats(inputs: list[TensorSpec], formats: list[str]) -> list[TensorSpec]:
    """Returns the inputs with the types that `options.input_formats` gives them."""
    if len(formats) not in (0, 1, len(inputs)):
        raise BadInput(
            f"options.input_formats has {len(formats)} formats, and the model {len(inputs)} inputs", "invalid_value"
        )
    typed = zip(inputs, formats * len(inputs), strict=False)
    return [replace(tensor, dtype=TYPES[text.partition(":")[0]]) for tensor, text in typed] or inputs


def are_values(tensor: TensorSpec, sizes: list[int] | None) -> bool:
    """Tells whether a given "shape" is meant as the values of a shape tensor, which gives another its shape."""
    is_fixed = (
        tensor.shape is not None and len(tensor.shape) <= 1 and all(isinstance(size, int) for size in tensor.shape)
    )
    is_integer = tensor.dtype in ("int32", "int64")
    return (
        is_fixed
        and is_integer
        and sizes not in (None, tensor.shape)
        and len(sizes or []) == math.prod(tensor.shape or [])
    )


def with_inputs(setup: Setup, inputs: list[TensorSpec], sources: FileResolver) -> tuple[Setup, dict[str, list[int]]]:
    """Returns the setup with each input under its own name, and the values of its shape tensors.

    Those values are also written to files, which feed their inputs.
    """
    by_pattern = {name: given.model_dump(exclude_none=True) for name, given in setup.inputs.items()}
    names = [tensor.name for tensor in inputs]
    values = {}
    by_name = {
        name: Input(**merged(name, open_to(name, by_pattern, names))) for name in expanded(by_pattern, inputs, "inputs")
    }
    for tensor in inputs:
        if (entry := by_name.get(tensor.name)) and entry.shape is not None and are_values(tensor, entry.shape):
            values[tensor.name] = entry.shape
            width = 4 if tensor.dtype == "int32" else 8
            data = b"".join(value.to_bytes(width, "little") for value in entry.shape)
            by_name[tensor.name] = Input(file=entry.file or str(sources.paths[sources.blob_of(data)]))
    return setup.model_copy(update={"inputs": by_name}), values


def ranges(inputs: list[TensorSpec], run_shapes: Mapping[str, list[int]], profile: Profile, is_run: bool) -> Ranges:
    """Returns the min, opt and max shape of each dynamic input in an optimisation profile.

    One that the profile does not give comes from `run_shapes`, which has the shapes or values that are run. `is_run`
    says that this is the profile in use.
    """
    given = {key: expanded(getattr(profile, key), inputs, f"options.{key}") for key in Profile.model_fields}
    by_input = {}
    for tensor in inputs:
        run = run_shapes[tensor.name]
        is_given = any(tensor.name in shapes for shapes in given.values())
        by_value = is_given and any(are_values(tensor, shapes.get(tensor.name)) for shapes in given.values())
        declared = [None] * len(run) if by_value or tensor.shape is None else tensor.shape
        least, usual, most = (shapes.get(tensor.name, run) for shapes in given.values())
        if not (is_given or by_value) and all(isinstance(size, int) for size in declared):
            continue
        for key, shape in zip(given, (least, usual, most), strict=True):
            fixed = (isinstance(want, int) and want != size for want, size in zip(declared, shape, strict=False))
            if len(shape) != len(declared) or any(fixed):
                takes = format_shape(declared)
                raise BadInput(
                    f"options.{key}.{tensor.name} is {format_shape(shape)}, but the model takes {takes}",
                    "invalid_value",
                )
        must_fit = [("the shape that is run", run)] if is_run else []
        for what, shape in [*must_fit, ("its opt shape", usual)]:
            if not all(low <= size <= high for low, size, high in zip(least, shape, most, strict=True)):
                bounds = f"{format_shape(least)} to {format_shape(most)}"
                raise BadInput(
                    f"input {tensor.name}: {what}, {format_shape(shape)}, is outside its profile of {bounds}",
                    "invalid_value",
                )
        if not all(isinstance(size, int) for size in declared):
            by_input[tensor.name] = [least, usual, most]
    return by_input
