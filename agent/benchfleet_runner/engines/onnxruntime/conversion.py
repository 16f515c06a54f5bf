"""Converts between tensors as benchfleet records them and values as ONNX Runtime takes and gives them."""

from __future__ import annotations

import ctypes
from typing import Any, Iterator

import numpy as np
import onnxruntime as ort

from ... import inputs
from ...faults import Fault
from ...recorder import Tensor
from ...sizes import byte_size

# ONNX's numbers for the types that numpy lacks. They cross as raw bytes.
RAW_TYPES = {
    "bfloat16": 16,
    "float8_e4m3fn": 17,
    "float8_e4m3fnuz": 18,
    "float8_e5m2": 19,
    "float8_e5m2fnuz": 20,
    "uint4": 21,
    "int4": 22,
    "float4_e2m1fn": 23,
    "float8_e8m0fnu": 24,
    "uint2": 25,
    "int2": 26,
}
_RAW_NAMES = {number: name for name, number in RAW_TYPES.items()}


def bindable(onnx_type: str) -> bool:
    """Returns whether I/O binding takes this type. From Python it takes no strings, sequences, maps or optionals."""
    return onnx_type.startswith("tensor(") and onnx_type != "tensor(string)"


def is_raw(onnx_type: str) -> bool:
    """Returns whether numpy lacks this type."""
    return onnx_type in {f"tensor({name.replace('_', '')})" for name in RAW_TYPES}


def make_feed(specs: dict[str, Any], seed: int) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Returns the values to feed, and the same as tensors. A list is a sequence, and None an empty optional."""
    tensors: dict[str, Tensor] = {}

    def value(name: str, spec: Any) -> Any:
        if spec is None:
            return None
        if isinstance(spec, list):
            return [value(f"{name}[{index}]", item) for index, item in enumerate(spec)]
        tensor = tensors[name] = inputs.make(name, spec, seed)
        return _to_ort(tensor) if tensor.dtype in RAW_TYPES else tensor.numpy()

    return {name: value(name, spec) for name, spec in specs.items()}, tensors


def flatten(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    """Yields an output as tensors.

    A sequence gives `name[0]`, `name[1]` and so on, and a map `name.keys` and `name.values`.
    """
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from flatten(f"{name}[{index}]", item)
    elif isinstance(value, dict):
        yield f"{name}.keys", Tensor.from_numpy(np.array(list(value)))
        yield f"{name}.values", Tensor.from_numpy(np.array(list(value.values()), np.float32))
    elif isinstance(value, np.ndarray):
        yield name, Tensor.from_numpy(value)
    elif isinstance(value, ort.OrtValue):
        raw_type = _RAW_NAMES.get(value.element_type())
        if raw_type:
            yield name, Tensor(raw_type, value.shape(), _memory(value, raw_type))
        else:
            yield name, Tensor.from_numpy(value.numpy())
    elif value is not None:
        raise Fault(f"the output {name!r} is a {type(value).__name__}, which cannot be recorded")


def _to_ort(tensor: Tensor) -> Any:
    if tuple(map(int, ort.__version__.split(".")[:2])) < (1, 20):
        raise Fault(f"an input of {tensor.dtype} needs ONNX Runtime 1.20 or later, and this is {ort.__version__}")
    value = ort.OrtValue.ortvalue_from_shape_and_type(list(tensor.shape), RAW_TYPES[tensor.dtype])
    _memory(value, tensor.dtype)[:] = tensor.data
    return value


def _memory(value: Any, dtype: str) -> memoryview:
    """Returns a view of a CPU value's bytes, which is valid while the value lives."""
    size = byte_size(dtype, value.shape())
    if not size:
        return memoryview(bytearray())
    return memoryview((ctypes.c_uint8 * size).from_address(value.data_ptr())).cast("B")
