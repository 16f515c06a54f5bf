"""numpy's .npy and .npz files, read in pieces and without numpy. Runs on Python 3.5."""

import array
import ast
import contextlib
import errno
import functools
import io
import re
import shutil
import struct
import tempfile
import zipfile
import zlib
from typing import IO, Callable, Dict, Iterator, List, NamedTuple

from .faults import BadData
from .recorder import format_shape
from .sizes import element_count

MAX_SAMPLE = 2 << 30
BLOCK = 32 << 20  # the bytes that are transposed at a time
_KINDS = {"f": "float", "i": "int", "u": "uint"}
_UNSIGNED = {"1": "B", "2": "H", "4": "I", "8": "Q"}
_NUMBERS = {
    **{"int8": "b", "int16": "h", "int32": "i", "int64": "q", "float32": "f", "float64": "d"},
    **{"uint8": "B", "uint16": "H", "uint32": "I", "uint64": "Q", "bool": "?"},
}
_TOO_LITTLE = "it is cut short, or a sample is past the limit of 2 GiB"

Read = Callable[[int], bytes]  # the next so many bytes: little-endian and in C order, however the file has them
Array = NamedTuple("Array", [("dtype", str), ("shape", List[int]), ("read", Read)])


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
    """Turns the errors of reading a bad file into BadData, with `name` in front."""
    try:
        yield
    except (ValueError, SyntaxError, EOFError, struct.error, zipfile.BadZipFile, zlib.error, RuntimeError) as error:
        raise BadData("{}: {}".format(name, error)) from None
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise BadData("{}: {}".format(name, error.strerror)) from None
    except OSError as error:
        if error.errno != errno.EINVAL:  # a failing disk is the lab's fault; a seek to before the start is the file's
            raise
        raise BadData("{}: it is damaged".format(name)) from None


def _array(file: IO[bytes], stack: contextlib.ExitStack) -> Array:
    """Reads the header of a .npy file, and returns the array ready to be read."""
    start = file.read(8)
    if start[:6] != b"\x93NUMPY" or len(start) < 8:
        raise ValueError("it is not a numpy file")
    (length,) = struct.unpack("<H", file.read(2)) if start[6] == 1 else struct.unpack("<I", file.read(4))
    try:
        header = ast.literal_eval(file.read(min(length, 10000)).decode("latin-1").strip())
        kind, shape = str(header["descr"]), [int(size) for size in header["shape"]]
    except (SyntaxError, ValueError, TypeError, KeyError, MemoryError, OverflowError):
        raise ValueError("its header is damaged") from None
    read = functools.partial(take, file)  # type: Read
    match = re.fullmatch(r"[<>|]([fiu])([1248])|\|b1", kind)
    if not match:
        return Array(kind, shape, read)
    dtype = _KINDS[match.group(1)] + str(8 * int(match.group(2))) if match.group(1) else "bool"
    code, axes = _UNSIGNED[kind[-1]], [size for size in shape if size != 1]
    if header.get("fortran_order") and len(axes) > 1 and min(axes) > 0:
        read = functools.partial(_joined, _in_c_order(file, code, axes, stack), bytearray())
    return Array(dtype, shape, functools.partial(_swapped, read, code) if kind[0] == ">" else read)


def _swapped(read: Read, code: str, size: int) -> bytes:
    values = array.array(code, read(size))
    values.byteswap()
    return values.tobytes()


def _joined(pieces: Iterator[bytes], spare: bytearray, size: int) -> bytes:
    """Reads from a series of pieces. `spare` keeps what is left of the last."""
    while len(spare) < size <= MAX_SAMPLE:
        piece = next(pieces, b"")
        if not piece:
            break
        spare += piece
    data = take(io.BytesIO(spare[:size]), size)
    del spare[:size]
    return data


def _in_c_order(file: IO[bytes], code: str, shape: List[int], stack: contextlib.ExitStack) -> Iterator[bytes]:
    """Transposes values in Fortran order. A row is spread over the whole file, so rows are gathered in blocks."""
    width, columns = struct.calcsize(code), element_count(shape[1:])
    if columns * width > MAX_SAMPLE:
        raise ValueError(_TOO_LITTLE)
    rows = max(BLOCK // (columns * width), 1)
    if rows >= shape[0]:
        yield from _lines(memoryview(take(file, shape[0] * columns * width)).cast(code), shape)  # type: ignore[call-overload]
        return
    if isinstance(file, zipfile.ZipExtFile):  # which cannot seek, or only by unpacking again
        packed, file = file, stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(packed, file)
        file.seek(0)
    origin = file.tell()
    for first in range(0, shape[0], rows):
        count, block = min(rows, shape[0] - first), bytearray()
        for column in range(columns):
            file.seek(origin + (column * shape[0] + first) * width)
            block += take(file, count * width)
        yield from _lines(memoryview(block).cast(code), [count] + shape[1:])  # type: ignore[call-overload]


def _lines(values: memoryview, shape: List[int]) -> Iterator[bytes]:
    """Yields each run of values along the last axis, from an array in Fortran order."""
    if len(shape) == 1:
        yield values.tobytes()
    else:
        for index in range(shape[0]):
            yield from _lines(values[index :: shape[0]], shape[1:])


def open_arrays(path: str, stack: contextlib.ExitStack) -> Dict[str, Array]:
    """Opens each array of a file, by name. The name is empty for a .npy file."""
    if path.lower().endswith(".npy"):
        return {"": _array(stack.enter_context(open(path, "rb")), stack)}
    archive = stack.enter_context(zipfile.ZipFile(path))
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in archive.infolist()):
        raise ValueError("it is damaged, or was not compressed by numpy")
    members = (name for name in archive.namelist() if name.endswith(".npy") and not name.startswith("__MACOSX/"))
    return {name[:-4]: _array(stack.enter_context(archive.open(name)), stack) for name in members}


def take(file: IO[bytes], size: int) -> bytes:
    """Reads exactly `size` bytes, or raises ValueError."""
    data = file.read(size) if 0 <= size <= MAX_SAMPLE else b""
    if len(data) != size:
        raise ValueError(_TOO_LITTLE)
    return data


def integers(labels: Array) -> Iterator[int]:
    """Reads an array of labels. They may be floats, as np.loadtxt and pandas leave them."""
    code = _NUMBERS.get(labels.dtype)
    is_table = sum(size != 1 for size in labels.shape) > 1
    if not code or is_table:
        message = "labels are one whole number each, not {} of {}".format(format_shape(labels.shape), labels.dtype)
        raise ValueError(message + ("; if they are one-hot, save their argmax" if is_table else ""))
    form = struct.Struct("<" + code)
    return (_whole(form.unpack(labels.read(form.size))[0]) for _ in range(element_count(labels.shape)))


def _whole(label: float) -> int:
    if not float(label).is_integer():
        raise ValueError("it has the label {:g}, which is not a class's number".format(label))
    return int(label)
