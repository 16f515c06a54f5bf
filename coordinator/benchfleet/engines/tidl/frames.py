"""The frames of a TIDL run: from the spec's file, from the configuration's, or generated."""

import hashlib
import json
from math import prod
from pathlib import Path

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.util.units import format_shape

from ...formats.text import refuse_placeholder
from ...formats.tidl.config import SIZES, Config
from ...formats.tidl.network import Buffer
from ...results.models import TensorSpec
from ..binding import is_raw
from ..setup import Input, Setup
from ..sources import FileResolver

NAME = "input"
MAX_FRAMES = 64 << 20  # bytes, which a board holds in memory
MNIST = [2, 28, 28]


def read(setup: Setup, config: Config, port: Buffer, file_channels: int | None, sources: FileResolver) -> bytes:
    """Whole frames, end to end."""
    for name in setup.inputs.keys() - {NAME}:
        raise BadInput(f"inputs.{name}: a TIDL network has one input, called {NAME}")
    given = setup.inputs.get(NAME, Input())
    if given.range or given.shape not in (None, port.shape, [1, *port.shape]):
        raise BadInput(f"inputs.{NAME}: the network fixes it at {format_shape(port.shape)}, and it takes only a file")
    most = max(MAX_FRAMES // port.size, 1)
    if given.file:
        path = sources.locate(given.file)
        return _planar(path, port, file_channels, most) if is_raw(path) else _array(path, port)[: most * port.size]
    if "inData" in config.values:
        most = min(config.values.get("numFrames") or most, most)
        declared = prod(config.values.get(key, size) for key, size in zip(SIZES, port.shape, strict=True))
        return _planar(config.find("inData"), port, file_channels, most, declared)
    return hashlib.shake_256(json.dumps([setup.seed, NAME, port.dtype, port.shape]).encode()).digest(port.size)


def raw_size(port: Buffer, channels: int | None) -> int:
    """A file may hold fewer channels than the network takes. TI's MNIST takes two, and its digits have one."""
    channels = channels or (1 if port.shape == MNIST else port.shape[0])
    if channels > port.shape[0]:
        raise BadInput(f"options.file_channels is {channels}, but the network takes {port.shape[0]}")
    return port.size // port.shape[0] * channels


def _planar(path: Path, port: Buffer, channels: int | None, most: int, declared: int = 0) -> bytes:
    """A file of frames of the `declared` size will do too, and is cut at the network's, as TI's programs cut it."""
    refuse_placeholder(path)
    size, step = path.stat().st_size, raw_size(port, channels)
    if size < step or (size % step and size % (declared or step)):
        shape = format_shape([step * port.shape[0] // port.size, *port.shape[1:]])
        raise BadInput(
            f"{path} has {size:,} bytes, which is no whole number of {shape} frames of {step:,}; "
            "TIDL takes planar bytes with no header, already resized"
        )
    with path.open("rb") as file:
        return b"".join(file.read(step).ljust(port.size, b"\0") for _ in range(min(size // step, most)))


def _array(path: Path, port: Buffer) -> bytes:
    from ...formats import input_files

    array = input_files.read(path, TensorSpec(NAME, port.dtype, None))
    if (
        array.dtype.name != port.dtype
        or list(array.shape[-3:]) != port.shape
        or array.ndim > 4
        or not prod(array.shape)
    ):
        holds = f"{format_shape(array.shape)} of {array.dtype.name}"
        raise BadInput(
            f"{path} holds {holds}, but the network takes frames of {format_shape(port.shape)} of {port.dtype}"
        )
    return bytes(array.astype(port.dtype).tobytes())
