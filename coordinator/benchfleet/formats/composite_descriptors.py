"""Reads the descriptors in a composite kernel: the JSON objects that describe its ops and tensors."""

from math import prod
from typing import Any

from benchfleet_protocol.errors import BadInput
from benchfleet_runner.sizes import byte_size

from ..graph.model import Value

Descriptor = dict[str, Any]

DTYPES = [
    *("bool", "float16", "float32", "float64", "bfloat16", "complex64", "complex128"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
]


def operands(entry: Descriptor) -> list[Descriptor]:
    """Returns the input tensors of an op or a kernel. A constant has the key `value`."""
    return [tensor for group in entry.get("input_desc") or [] for tensor in group]


def attributes(entry: Descriptor) -> dict[str, Any]:
    listed = entry.get("attr") or []
    return {attr["name"]: attr["value"] for attr in ([listed] if isinstance(listed, dict) else listed)}


def axes(entry: Descriptor) -> list[int]:
    """Returns an op's axes, from its attribute or, as version 2 has them, from a constant operand."""
    given = [tensor["value"] for tensor in operands(entry)[1:2] if "value" in tensor and 0 not in tensor["shape"]]
    listed = attributes(entry).get("axis", given[0] if given else [])
    return [int(axis) for axis in (listed if isinstance(listed, list) else [listed])]


def tensor_value(tensor: Descriptor) -> Value:
    """Returns a tensor's name, type and shape, once they are checked."""
    name, dtype, shape = tensor["tensor_name"], tensor["data_type"], tensor["shape"]
    if not isinstance(name, str) or dtype not in DTYPES:
        raise BadInput(f"the tensor {name} has no name, or the unknown type {dtype}", "invalid_file")
    if not all(type(size) is int and size >= 0 for size in shape) or prod(shape) >= 2**63:
        raise BadInput(
            f"the tensor {name} has the shape {shape}, which has an unbound or impossible dimension", "invalid_file"
        )
    return Value(name, dtype, tuple(shape), 8 * byte_size(dtype, [1]))
