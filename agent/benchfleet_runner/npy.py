"""numpy's .npy and .npz files, read in pieces and without numpy. Runs on Python 3.5."""

import ast
import contextlib
import errno
import functools
import operator
import re
import struct
import zipfile
import zlib
from typing import IO, Dict, Iterator, List, NamedTuple, Sequence

from .recorder import BadData, format_shape

MAX_SAMPLE = 2 << 30
_KINDS = {"f": "float", "i": "int", "u": "uint"}
_INTEGERS = {"int8": "b", "int16": "h", "int32": "i", "int64": "q"}
Array = NamedTuple("Array", [("dtype", str), ("shape", List[int]), ("file", IO[bytes])])


def byte_size(dtype: str, shape: Sequence[int]) -> int:
    return functools.reduce(operator.mul, shape, int(re.sub(r"\D", "", dtype) or 8) // 8)


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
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


def _array(file: IO[bytes]) -> Array:
    """Leaves the file at its values."""
    start = file.read(8)
    if start[:6] != b"\x93NUMPY" or len(start) < 8:
        raise ValueError("it is not a numpy file")
    (length,) = struct.unpack("<H", file.read(2)) if start[6] == 1 else struct.unpack("<I", file.read(4))
    try:
        header = ast.literal_eval(file.read(min(length, 10000)).decode("latin-1").strip())
        kind, shape = str(header["descr"]), [int(size) for size in header["shape"]]
    except (SyntaxError, ValueError, TypeError, KeyError, MemoryError, OverflowError):
        raise ValueError("its header is damaged") from None
    known = re.fullmatch(r"[<|]([fiu])([1248])", kind)
    dtype = _KINDS[known.group(1)] + str(8 * int(known.group(2))) if known else {"|b1": "bool"}.get(kind, kind)
    if header.get("fortran_order") and sum(size > 1 for size in shape) > 1:
        raise ValueError("it is in Fortran order; save np.ascontiguousarray of it")
    return Array(dtype, shape, file)


def open_arrays(path: str, stack: contextlib.ExitStack) -> Dict[str, Array]:
    """By name; that of a .npy file is empty."""
    if path.lower().endswith(".npy"):
        return {"": _array(stack.enter_context(open(path, "rb")))}
    archive = stack.enter_context(zipfile.ZipFile(path))
    if any(each.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for each in archive.infolist()):
        raise ValueError("it is damaged, or was not compressed by numpy")
    members = (name for name in archive.namelist() if name.endswith(".npy"))
    return {name[:-4]: _array(stack.enter_context(archive.open(name))) for name in members}


def take(file: IO[bytes], size: int) -> bytes:
    data = file.read(size) if 0 <= size <= MAX_SAMPLE else b""
    if len(data) != size:
        raise ValueError("it is cut short, or a sample is past the limit of 2 GiB")
    return data


def integers(array: Array) -> Iterator[int]:
    code = _INTEGERS.get(array.dtype.lstrip("u"))
    if not code or sum(size != 1 for size in array.shape) > 1:
        raise ValueError(
            "labels are one whole number each, not {} of {}".format(format_shape(array.shape), array.dtype)
        )
    form = struct.Struct("<" + (code.upper() if array.dtype[0] == "u" else code))
    return (form.unpack(take(array.file, form.size))[0] for _ in range(byte_size("int8", array.shape)))
