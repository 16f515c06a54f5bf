"""The frames of a TIDL run: from the spec's file, from the configuration's, or generated."""

import hashlib
import json
from math import prod
from pathlib import Path

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.util.units import format_shape

from ...formats.text import refuse_lfs_pointer
from ...formats.tidl.config import SIZES, Config
from ...formats.tidl.network import Buffer
from ...results.models import TensorSpec
from ..binding import is_raw
from ..setup import Input, Setup
from ..sources import FileResolver

NAME = "input"
MAX_FRAMES = 64 << 20  # bytes, which a board holds in memory
MNIST = [2, 28, 28]


def read(setup: Setup, config: Config, buffer: Buffer, file_channels: int | None, sources: FileResolver) -> bytes:
    """Returns whole frames, end to end. `buffer` is the network's input."""
    if unknown := setup.inputs.keys() - {NAME}:
        raise BadInput(f"inputs.{min(unknown)}: a TIDL network has one input, called {NAME}", "unknown_name")
    given = setup.inputs.get(NAME, Input())
    if given.range or given.shape not in (None, buffer.shape, [1, *buffer.shape]):
        raise BadInput(
            f"inputs.{NAME}: the network fixes it at {format_shape(buffer.shape)}, and it takes only a file",
            "invalid_value",
        )
    max_frames = max(MAX_FRAMES // buffer.size, 1)
    if given.file:
        path = sources.locate(given.file)
        return (
            _planar(path, buffer, file_channels, max_frames)
            if is_raw(path)
            else _array(path, buffer)[: max_frames * buffer.size]
        )
    if "inData" in config.values:
        max_frames = min(config.values.get("numFrames") or max_frames, max_frames)
        declared = prod(config.values.get(key, size) for key, size in zip(SIZES, buffer.shape, strict=True))
        return _planar(config.find("inData"), buffer, file_channels, max_frames, declared)
    return hashlib.shake_256(json.dumps([setup.seed, NAME, buffer.dtype, buffer.shape]).encode()).digest(buffer.size)


def raw_size(buffer: Buffer, channels: int | None) -> int:
    """Returns the bytes of one frame in a raw file, which may hold fewer channels than the network takes.

    TI's MNIST network takes two channels, and its digits have one.
    """
    channels = channels or (1 if buffer.shape == MNIST else buffer.shape[0])
    if channels > buffer.shape[0]:
        raise BadInput(f"options.file_channels is {channels}, but the network takes {buffer.shape[0]}", "invalid_value")
    return buffer.size // buffer.shape[0] * channels


def _planar(path: Path, buffer: Buffer, channels: int | None, max_frames: int, declared: int = 0) -> bytes:
    """Reads the frames of a raw file, and pads missing channels with zeros.

    A file of frames of the `declared` size is taken too. It is cut at the network's size, as TI's programs cut it.
    """
    refuse_lfs_pointer(path)
    size, step = path.stat().st_size, raw_size(buffer, channels)
    if size < step or (size % step and size % (declared or step)):
        shape = format_shape([step * buffer.shape[0] // buffer.size, *buffer.shape[1:]])
        raise BadInput(
            f"{path} has {size:,} bytes, which is no whole number of {shape} frames of {step:,}; "
            "TIDL takes planar bytes with no header, already resized",
            "invalid_file",
        )
    with path.open("rb") as file:
        return b"".join(file.read(step).ljust(buffer.size, b"\0") for _ in range(min(size // step, max_frames)))


def _array(path: Path, buffer: Buffer) -> bytes:
    from ...formats import input_files

    array = input_files.read(path, TensorSpec(NAME, buffer.dtype, None))
    if (
        array.dtype.name != buffer.dtype
        or list(array.shape[-3:]) != buffer.shape
        or array.ndim > 4
        or not prod(array.shape)
    ):
        holds = f"{format_shape(array.shape)} of {array.dtype.name}"
        raise BadInput(
            f"{path} holds {holds}, but the network takes frames of {format_shape(buffer.shape)} of {buffer.dtype}",
            "invalid_value",
        )
    return bytes(array.astype(buffer.dtype).tobytes())
