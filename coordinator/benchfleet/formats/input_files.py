"""Users' input tensors: .npy, .npz, ONNX .pb, or raw bytes."""

import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.words import suggest

from ..units import format_shape
from . import tensors
from .dtypes import byte_size
from .onnx_model import Port
from .text import refuse_placeholder


def read(path: Path, port: Port) -> Any:
    """An array; from a .pb file, also a list of them for a sequence, or None for an empty optional."""
    refuse_placeholder(path)
    reader = _read_protobuf if path.suffix.lower() == ".pb" else _read_numpy
    try:
        value = reader(path, port)
        if isinstance(value, np.ndarray) and value.dtype.name.startswith(("void", "datetime", "timedelta")):
            raise ValueError(f"it holds {value.dtype}, not {port.dtype}")
        return _native(_decoded(value))
    except (
        ValueError,
        TypeError,
        KeyError,
        EOFError,
        SyntaxError,
        TokenError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        cause = "it is not a numpy file, or holds Python objects" if "pickle" in str(error) else error
        raise BadInput(f"cannot read {path}: {cause}") from None


def narrowed(value: Any, dtype: str, path: Path) -> Any:
    """Rounds float32 for a float16 input, so that one file serves both forms of a model."""
    if not isinstance(value, np.ndarray) or (value.dtype.name, dtype) != ("float32", "float16"):
        return value
    try:
        with np.errstate(over="raise"):
            return value.astype(np.float16)
    except FloatingPointError:
        raise BadInput(f"{path} has values past 65504, and the model takes float16") from None


def read_raw(path: Path, dtype: str, shape: list[int]) -> Any:
    refuse_placeholder(path)
    if dtype == "string":
        raise BadInput(f"{path}: strings need a .npy, .npz or .pb file")
    size, needed = path.stat().st_size, byte_size(dtype, shape)
    if size != needed:
        raise BadInput(
            f"{path} has {size:,} bytes, but {format_shape(shape)} values of {dtype} take {needed:,}; "
            "a raw file has no shape of its own, so give one with --shape or --dim"
        )
    return tensors.decode(dtype, shape, path.read_bytes())


def _decoded(value: Any) -> Any:
    return np.char.decode(value, "utf-8") if isinstance(value, np.ndarray) and value.dtype.kind == "S" else value


def _native(value: Any) -> Any:
    """In C order and this machine's byte order, as engines take an array's memory to be."""
    return value.astype(value.dtype.newbyteorder("="), "C", copy=False) if isinstance(value, np.ndarray) else value


def refuse_other_name(path: Path, name: str, inputs: Collection[str], outputs: Collection[str]) -> None:
    """Refuses a file that was read for the input `name`, if it names its one tensor for another port of the model."""
    inside = _names_inside(path)
    if name not in inside and (other := next((each for each in inside if each in (*inputs, *outputs)), None)):
        raise BadInput(
            f"{path} was given for the input {name}, but holds the {'input' if other in inputs else 'output'} {other}; "
            "give the right file, or save this one as .npy"
        )


def _names_inside(path: Path) -> list[str]:
    if path.suffix.lower() != ".pb":
        with path.open("rb") as file:
            return list(np.load(file).files) if path.suffix.lower() == ".npz" and zipfile.is_zipfile(path) else []
    import onnx
    from google.protobuf.message import DecodeError

    try:
        return [onnx.TensorProto.FromString(path.read_bytes()).name]
    except DecodeError:  # a sequence or an optional
        return []


def _read_numpy(path: Path, port: Port) -> Any:
    with path.open("rb") as file:
        loaded = np.load(file, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        if port.name not in loaded.files and len(loaded.files) != 1:
            raise BadInput(f"{path} has no array called {port.name}; {suggest(port.name, loaded.files)}")
        return np.asarray(loaded[port.name if port.name in loaded.files else loaded.files[0]])


def _read_protobuf(path: Path, port: Port) -> Any:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        if port.container.startswith("optional"):
            return onnx.numpy_helper.to_optional(onnx.OptionalProto.FromString(path.read_bytes()))
        if port.container == "sequence":
            return onnx.numpy_helper.to_list(onnx.SequenceProto.FromString(path.read_bytes()))
        return onnx.numpy_helper.to_array(onnx.TensorProto.FromString(path.read_bytes()), str(path.parent))
    except (DecodeError, onnx.checker.ValidationError):
        raise ValueError(f"it is truncated, or is not an ONNX {port.container}") from None
