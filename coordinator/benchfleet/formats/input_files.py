"""Reads users' input tensors: .npy, .npz, ONNX .pb, or raw bytes."""

import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.util.suggest import suggest
from benchfleet_protocol.util.units import format_shape
from benchfleet_runner.sizes import byte_size

from ..journal import tensors
from ..journal.dtypes import is_extended
from ..results.models import TensorSpec
from .text import refuse_lfs_pointer


def read(path: Path, spec: TensorSpec, inputs: Collection[str] = (), outputs: Collection[str] = ()) -> Any:
    """Returns an array; from a .pb file, also a list of them for a sequence, or None for an empty optional.

    A file that says that it is for another of the model's `inputs` or `outputs` is refused.
    """
    refuse_lfs_pointer(path)
    reader = _read_protobuf if path.suffix.lower() == ".pb" else _read_numpy
    try:
        name, value = reader(path, spec)
        if name != spec.name and name in (*inputs, *outputs):
            raise BadInput(
                f"{path} was given for the input {spec.name}, but holds the {'input' if name in inputs else 'output'} "
                f"{name}; give the right file, or save this one as .npy",
                "conflict",
            )
        if isinstance(value, np.ndarray) and value.dtype.name.startswith(("void", "datetime", "timedelta")):
            raise ValueError(f"it holds {value.dtype}, not {spec.dtype}")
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
        raise BadInput(f"cannot read {path}: {cause}", "invalid_file") from None


def write(stem: Path, name: str, values: Any) -> Path:
    """Writes an array for `read`, and returns its path: as .npy, or as .pb if numpy has no name for its type."""
    if is_extended(values.dtype.name):
        import onnx

        (path := stem.with_suffix(".pb")).write_bytes(onnx.numpy_helper.from_array(values, name).SerializeToString())
    else:
        np.save(path := stem.with_suffix(".npy"), values.astype(str) if values.dtype.kind == "O" else values)
    return path


def narrowed(value: Any, dtype: str, path: Path) -> Any:
    """Rounds float32 for a float16 input, so that one file serves both forms of a model."""
    if not isinstance(value, np.ndarray) or (value.dtype.name, dtype) != ("float32", "float16"):
        return value
    try:
        with np.errstate(over="raise"):
            return value.astype(np.float16)
    except FloatingPointError:
        raise BadInput(f"{path} has values past 65504, and the model takes float16", "invalid_value") from None


def read_raw(path: Path, dtype: str, shape: list[int]) -> Any:
    refuse_lfs_pointer(path)
    if dtype == "string":
        raise BadInput(f"{path}: strings need a .npy, .npz or .pb file", "unsupported")
    size, needed = path.stat().st_size, byte_size(dtype, shape)
    if size != needed:
        raise BadInput(
            f"{path} has {size:,} bytes, but {format_shape(shape)} values of {dtype} take {needed:,}; "
            "a raw file has no shape of its own, so give one with `shapes` or `dims`",
            "invalid_file",
        )
    return tensors.decode(dtype, shape, path.read_bytes())


def _decoded(value: Any) -> Any:
    return np.char.decode(value, "utf-8") if isinstance(value, np.ndarray) and value.dtype.kind == "S" else value


def _native(value: Any) -> Any:
    """Returns the array in C order and this machine's byte order, which engines take its memory to be in."""
    return value.astype(value.dtype.newbyteorder("="), "C", copy=False) if isinstance(value, np.ndarray) else value


def _read_numpy(path: Path, spec: TensorSpec) -> tuple[str | None, Any]:
    with path.open("rb") as file:
        loaded = np.load(file, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return None, loaded
        if spec.name not in loaded.files and len(loaded.files) != 1:
            raise BadInput(
                f"{path} has no array called {spec.name}; {suggest(spec.name, loaded.files)}", "unknown_name"
            )
        name = spec.name if spec.name in loaded.files else loaded.files[0]
        return name, np.asarray(loaded[name])


def _read_protobuf(path: Path, spec: TensorSpec) -> tuple[str | None, Any]:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        if spec.container.startswith("optional"):
            optional = onnx.OptionalProto.FromString(path.read_bytes())
            return optional.name, onnx.numpy_helper.to_optional(optional)
        if spec.container == "sequence":
            sequence = onnx.SequenceProto.FromString(path.read_bytes())
            return sequence.name, onnx.numpy_helper.to_list(sequence)
        tensor = onnx.TensorProto.FromString(path.read_bytes())
        return tensor.name, onnx.numpy_helper.to_array(tensor, str(path.parent))
    except (DecodeError, onnx.checker.ValidationError):
        raise ValueError(f"it is truncated, or is not an ONNX {spec.container}") from None
