"""Reads samples, one at a time, from .npy, .npz and raw files. Runs on Python 3.5.

The runner reads an agent's datasets with it, and the client checks the files that it sends, by the same rules.
"""

import ast
import contextlib
import errno
import functools
import glob
import json
import operator
import os
import re
import struct
import unicodedata
import zipfile
import zlib
from typing import IO, Any, Dict, Iterator, List, NamedTuple, Optional, Sequence, Tuple

from .recorder import BadData, Tensor

NUMPY, RAW = (".npy", ".npz"), (".y", ".raw", ".bin")
MAX_SAMPLE = 2 << 30
_KINDS = {"f": "float", "i": "int", "u": "uint"}
_INTEGERS = {"int8": "b", "int16": "h", "int32": "i", "int64": "q"}

Sample = NamedTuple("Sample", [("name", str), ("tensors", Dict[str, Tensor]), ("label", Optional[int])])
Array = NamedTuple("Array", [("dtype", str), ("shape", List[int]), ("file", IO[bytes])])
# By input, for one sample: its `dtype` and `shape`, the axes that are `free` to vary, and the `raw_size` of a frame.
Ports = Dict[str, Dict[str, Any]]


def _format(shape: Sequence[Any]) -> str:
    return "x".join(map(str, shape)) or "a scalar"


def _size(dtype: str, shape: Sequence[int]) -> int:
    return functools.reduce(operator.mul, shape, int(re.sub(r"\D", "", dtype) or 8) // 8)


def _natural(text: str) -> List[Any]:
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]{1,30})", text))]


def match(patterns: Sequence[str], but: Optional[str]) -> List[str]:
    """The files, with 2 before 10. A folder means the samples in it."""
    found = set()
    for pattern in patterns:
        folder, rest = pattern, ""
        while folder and not os.path.exists(folder):  # what exists is no pattern, whatever brackets it has
            folder, rest = os.path.dirname(folder), os.path.join(os.path.basename(folder), rest).rstrip("/")
        if rest or os.path.isdir(folder):
            paths = glob.glob(os.path.join(glob.escape(folder), rest or "*"), recursive=True)
            paths = [path for path in paths if rest or path.lower().endswith(NUMPY + RAW)]
        else:
            paths = [folder]
        paths = [os.path.abspath(path) for path in paths if os.path.isfile(path)]
        paths = [path for path in paths if not but or path != os.path.abspath(but)]
        if not paths:
            raise BadData("data.files: {} matches no file".format(pattern))
        found.update(paths)
    stems = {}  # type: Dict[str, str]
    for path in sorted(found):
        if stems.setdefault(os.path.splitext(path)[0], path) != path:
            raise BadData("data.files: {} and {} would be one sample".format(stems[os.path.splitext(path)[0]], path))
    return sorted(found, key=lambda path: (_natural(path), path))


def root(paths: Sequence[str]) -> str:
    return os.path.commonpath([os.path.dirname(path) for path in paths])


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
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


def _take(file: IO[bytes], size: int) -> bytes:
    data = file.read(size) if 0 <= size <= MAX_SAMPLE else b""
    if len(data) != size:
        raise ValueError("it is cut short, or a sample is past the limit of 2 GiB")
    return data


def _integers(array: Array) -> Iterator[int]:
    code = _INTEGERS.get(array.dtype.lstrip("u"))
    if not code or sum(size != 1 for size in array.shape) > 1:
        raise ValueError("labels are one whole number each, not {} of {}".format(_format(array.shape), array.dtype))
    form = struct.Struct("<" + (code.upper() if array.dtype[0] == "u" else code))
    return (form.unpack(_take(array.file, form.size))[0] for _ in range(_size("int8", array.shape)))


def _split(name: str, array: Array, port: Dict[str, Any]) -> Tuple[int, List[int]]:
    """How many samples it holds, and the shape of one. They may be stacked along a first axis."""
    if array.dtype != port["dtype"]:
        raise ValueError("{} is {}, but the model takes {}".format(name, array.dtype, port["dtype"]))
    wanted = ["?" if at in port.get("free", ()) else size for at, size in enumerate(port["shape"])]
    extra = len(array.shape) - len(wanted)
    fits = extra >= 0 and all(want in ("?", size) for want, size in zip(wanted, array.shape[extra:]))
    if not fits or array.shape[1:extra] not in ([], [1]):
        raise ValueError("{} is {}, but a sample of it is {}".format(name, _format(array.shape), _format(wanted)))
    return array.shape[0] if extra else 1, array.shape[extra:]


def _of_numpy(path: str, name: str, ports: Ports, label_array: Optional[str]) -> Iterator[Sample]:
    with contextlib.ExitStack() as stack:
        arrays = open_arrays(path, stack)
        if label_array and label_array not in arrays:
            raise ValueError("it has no array {} for its labels".format(label_array))
        labels = arrays.pop(label_array) if label_array else None
        if len(arrays) == len(ports) == 1:
            arrays = dict(zip(ports, arrays.values()))
        for missing in sorted(set(ports) - set(arrays)):
            raise ValueError("it lacks the input {}; it has {}".format(missing, ", ".join(arrays) or "one array"))
        split = {each: _split(each, arrays[each], port) for each, port in ports.items()}
        counts = {count for count, _ in split.values()} | ({_size("int8", labels.shape)} if labels else set())
        if len(counts) > 1 or min(counts) < 1:
            raise ValueError("its arrays hold {} samples".format(" and ".join(map(str, sorted(counts)))))
        count, given = counts.pop(), _integers(labels) if labels else iter(lambda: None, 0)
        for index in range(count):
            tensors = {}
            for each, (_, shape) in split.items():
                dtype, _, file = arrays[each]
                tensors[each] = Tensor(dtype, shape, memoryview(_take(file, _size(dtype, shape))))
            yield Sample(_numbered(name, index, count), tensors, next(given))


def _of_raw(path: str, name: str, ports: Ports, label_array: Optional[str]) -> Iterator[Sample]:
    if not path.lower().endswith(RAW) or len(ports) != 1 or label_array:
        raise ValueError("samples are .npy or .npz files; or {}, for one input and no label".format(", ".join(RAW)))
    ((key, port),) = ports.items()
    whole = _size(port["dtype"], port["shape"])
    step = port.get("raw_size", whole)
    count, rest = divmod(os.path.getsize(path), step or 1)
    if rest or not count:
        raise ValueError("it is no whole number of {} frames of {:,} bytes".format(_format(port["shape"]), step))
    with open(path, "rb") as file:
        for index in range(count):
            tensor = Tensor(port["dtype"], port["shape"], memoryview(_take(file, step).ljust(whole, b"\0")))
            yield Sample(_numbered(name, index, count), {key: tensor}, None)


def _numbered(name: str, index: int, count: int) -> str:
    stem = os.path.splitext(name)[0]
    return stem if count == 1 else "{}[{}]".format(stem, index)


def _read_labels(path: str) -> Any:
    """A list in the samples' order, or a dict by name."""
    with _reading("data.labels: " + os.path.basename(path)), contextlib.ExitStack() as stack:
        if path.lower().endswith(".npy"):
            return list(_integers(open_arrays(path, stack)[""]))
        with open(path, "rb") as file:
            data = file.read()
        # As benchfleet_protocol.files.decode_text, which a runner cannot import.
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        if path.lower().endswith(".json"):
            found = json.loads(text)
            if not isinstance(found, (dict, list)):
                raise ValueError("expected a list of labels, or an object of them by name")
            pairs = list(found.items()) if isinstance(found, dict) else [("", each) for each in found]
            pairs = [(name, _whole(str(label), label)) for name, label in pairs]
        else:
            pairs = list(_lines(text))
        for name, label in pairs:
            if type(label) is not int:
                raise ValueError("the label of {} is {!r}, not a class's number".format(name or "a sample", label))
        if not any(name for name, _ in pairs):
            return [label for _, label in pairs]
        labels = {}  # type: Dict[str, int]
        for name, label in pairs:
            if not name or labels.setdefault(name, label) != label:
                raise ValueError("{} has two labels".format(name) if name else "only some lines name their sample")
        return labels


def _whole(text: str, otherwise: Any) -> Any:
    """numpy and spreadsheets write 3 as 3.0, or as 3.0e+00."""
    is_number = re.fullmatch(r"-?[0-9]{1,9}(\.[0-9]*)?(e\+?0[0-8])?", text.lower())
    return int(float(text)) if is_number and float(text).is_integer() else otherwise


def _lines(text: str) -> Iterator[Tuple[str, Any]]:
    lines = [line.strip().rstrip(",;") for line in text.splitlines()]
    for at, line in enumerate(line for line in lines if line and not line.startswith(("#", "sep="))):
        *names, word = (word.strip("\"' \t") for word in re.split(r"[\s,;](?=[^\s,;]+$)", line))
        label = _whole(word, word)
        if at or label is not word:  # the first may be a heading
            yield "".join(names).rstrip(",;\"' \t"), label


def _composed(name: str) -> str:
    """macOS may store an accent apart from its letter."""
    return unicodedata.normalize("NFC", name)


def read(paths: Sequence[str], ports: Ports, labels: Optional[str], data: Dict[str, Any]) -> Iterator[Sample]:
    """`data` has the spec's `limit` and `label_array`. Raises BadData, which names the sample."""
    samples = _unlabelled(paths, data.get("root") or root(paths), ports, data["label_array"])
    if labels:
        given = _read_labels(labels)
        if data["limit"] and isinstance(given, list):
            raise BadData("data.labels: with data.limit they cannot be counted, so each needs its sample's name")
        samples = _labelled(samples, paths, given)
    for count, sample in enumerate(samples, 1):
        if sample.label is not None and sample.label < 0:
            raise BadData("the sample {} has the label {}; classes count from 0".format(sample.name, sample.label))
        yield sample
        if count == data["limit"]:
            return


def _unlabelled(paths: Sequence[str], folder: str, ports: Ports, label_array: Optional[str]) -> Iterator[Sample]:
    for path in paths:
        name = os.path.relpath(path, folder)
        with _reading("the sample " + name):
            yield from (_of_numpy if path.lower().endswith(NUMPY) else _of_raw)(path, name, ports, label_array)


def _labelled(samples: Iterator[Sample], paths: Sequence[str], labels: Any) -> Iterator[Sample]:
    if isinstance(labels, list):
        if list(paths) != sorted(paths):
            raise BadData(
                "data.labels: it is unclear whether 2 comes before 10; put each sample's name before its label"
            )
        keys = {index: index for index in range(len(labels))}  # type: Dict[Any, Any]
        labels = dict(enumerate(labels))
    else:  # a list of images' labels fits the arrays that were made of them
        keys = {_composed(os.path.splitext(name)[0]): name for name in labels}
        keys.update((_composed(name), name) for name in labels)
    for index, sample in enumerate(samples):
        key = keys.get(_composed(sample.name), keys.get(index))
        if key not in labels:
            raise BadData("data.labels: the sample {} has no label".format(sample.name))
        yield sample._replace(label=labels.pop(key))
    for key in labels:
        raise BadData(
            "data.labels: there is no sample {}".format(key)
            if isinstance(key, str)
            else "data.labels: it has {} labels, but the last sample is number {}, {}".format(
                len(keys), index + 1, sample.name
            )
        )
