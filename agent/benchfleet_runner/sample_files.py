"""Reads samples, one at a time, from .npy, .npz and raw files. Runs on Python 3.5.

The runner reads an agent's datasets with it, and the client checks the files that it sends, by the same rules.
"""

import contextlib
import glob
import os
import re
from typing import Any, Dict, Iterator, List, NamedTuple, Optional, Sequence, Tuple, Union

from .label_names import ByName, InOrder
from .label_table import Wanted
from .labels import read_labels
from .npy import Array, byte_size, integers, open_arrays, reading, take
from .recorder import BadData, Tensor, format_shape

NUMPY, RAW = (".npy", ".npz"), (".y", ".raw", ".bin")
# What the usual names say that an input is for. Those of a text model all have one shape and type.
_ROLES = ("mask", "token_type|segment", "position", "label", "input_(word_)?ids")

Sample = NamedTuple("Sample", [("name", str), ("tensors", Dict[str, Tensor]), ("label", Optional[int])])
# By input, for one sample: its `dtype` and `shape`, the axes that are `free` to vary, and the `raw_size` of a frame.
Ports = Dict[str, Dict[str, Any]]


def _natural(text: str) -> List[Any]:
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]{1,30})", text))]


def match(patterns: Sequence[str], but: Optional[str]) -> List[str]:
    """Finds the files, with 2 before 10. A folder or pattern means the samples among them, less the labels, `but`."""
    found = set()
    for pattern in patterns:
        folder, rest = pattern, ""
        while folder and not os.path.exists(folder):  # what exists is no pattern, whatever brackets it has
            folder, rest = os.path.dirname(folder), os.path.join(os.path.basename(folder), rest).rstrip("/")
        is_many = rest or os.path.isdir(folder)
        paths = glob.glob(os.path.join(glob.escape(folder), rest or "*"), recursive=True) if is_many else [folder]
        paths = [os.path.abspath(path) for path in paths if not os.path.isdir(path)]
        samples = [path for path in paths if path.lower().endswith(NUMPY + RAW) or not is_many]
        samples = [path for path in samples if not (but and _is_same(path, but))]
        if not samples:
            raise BadData("data.files: {} matches no file{}".format(pattern, _instead(paths, but)))
        for broken in (path for path in samples if not os.path.isfile(path)):
            raise BadData("data.files: {} is a broken link, or no plain file".format(broken))
        found.update(samples)
    stems = {}  # type: Dict[str, str]
    for path in sorted(found):
        if stems.setdefault(os.path.splitext(path)[0], path) != path:
            raise BadData("data.files: {} and {} would be one sample".format(stems[os.path.splitext(path)[0]], path))
    return sorted(found, key=lambda path: (_natural(path), path))


def _is_same(path: str, other: str) -> bool:
    return os.path.exists(path) and os.path.exists(other) and os.path.samefile(path, other)


def _instead(paths: Sequence[str], labels: Optional[str]) -> str:
    """Says what a pattern matched, if that was no sample."""
    others = [path for path in paths if not (labels and _is_same(path, labels))]
    if others:
        return " of samples ({}), only such as {}".format(", ".join(NUMPY + RAW), os.path.basename(min(others)))
    return " but that of data.labels; labels inside an .npz are named by data.label_array" if paths else ""


def root(paths: Sequence[str]) -> str:
    return os.path.commonpath([os.path.dirname(path) for path in paths])


def _split(name: str, array: Array, port: Dict[str, Any]) -> Tuple[int, List[int]]:
    """How many samples it holds, and the shape of one. They may be stacked along a first axis."""
    if array.dtype != port["dtype"] and (array.dtype, port["dtype"]) != ("float32", "float16"):
        raise ValueError("{} is {}, but the model takes {}".format(name, array.dtype, port["dtype"]))
    wanted = ["?" if at in port.get("free", ()) else size for at, size in enumerate(port["shape"])]
    extra = len(array.shape) - len(wanted)
    fits = extra >= 0 and all(want in ("?", size) for want, size in zip(wanted, array.shape[extra:]))
    if not fits or array.shape[1:extra] not in ([], [1]):
        raise ValueError(
            "{} is {}, but a sample of it is {}".format(name, format_shape(array.shape), format_shape(wanted))
        )
    return array.shape[0] if extra else 1, array.shape[extra:]


def _by_input(arrays: Dict[str, Array], ports: Ports, outputs: Sequence[str]) -> Dict[str, Array]:
    """Names arrays for their inputs, where a model's inputs were renamed and there is one way to pair them."""
    if len(arrays) != len(ports):
        return arrays
    spare, paired = set(arrays) - set(ports), dict(arrays)
    for name in sorted(set(ports) - set(arrays)):
        fitting = [each for each in spare if len(ports) == 1 or _fits(arrays[each], ports[name])]
        if len(fitting) == 1 and fitting[0] in paired:
            if fitting[0] in outputs or len({_role(name), _role(fitting[0])} - {None}) > 1:
                what = "an output of the model" if fitting[0] in outputs else "another input"
                raise ValueError("it lacks the input {}; its array {} is named for {}".format(name, fitting[0], what))
            paired[name] = paired.pop(fitting[0])
    return paired


def _role(name: str) -> Optional[str]:
    return next((role for role in _ROLES if re.search(role, name.lower())), None)


def _fits(array: Array, port: Dict[str, Any]) -> bool:
    try:
        return bool(_split("", array, port))
    except ValueError:
        return False


def _of_numpy(path: str, name: str, ports: Ports, data: Dict[str, Any]) -> Iterator[Sample]:
    with contextlib.ExitStack() as stack:
        arrays, label_array = open_arrays(path, stack), data["label_array"]
        if label_array and label_array not in arrays:
            raise ValueError("it has no array {} for its labels".format(label_array))
        labels = arrays.pop(label_array) if label_array else None
        arrays = _by_input(arrays, ports, data.get("outputs", []))
        for missing in sorted(set(ports) - set(arrays)):
            raise ValueError("it lacks the input {}; it has {}".format(missing, ", ".join(arrays) or "one array"))
        split = {each: _split(each, arrays[each], port) for each, port in ports.items()}
        counts = {count for count, _ in split.values()} | ({byte_size("int8", labels.shape)} if labels else set())
        if len(counts) > 1 or min(counts) < 1:
            raise ValueError("its arrays hold {} samples".format(" and ".join(map(str, sorted(counts)))))
        count, given = counts.pop(), integers(labels) if labels else iter(lambda: None, 0)
        for index in range(count):
            tensors = {}
            for each, (_, shape) in split.items():
                array = arrays[each]
                tensors[each] = Tensor(array.dtype, shape, memoryview(array.read(byte_size(array.dtype, shape))))
            yield Sample(_numbered(name, index, count), tensors, next(given))


def _of_raw(path: str, name: str, ports: Ports, data: Dict[str, Any]) -> Iterator[Sample]:
    if not path.lower().endswith(RAW) or len(ports) != 1 or data["label_array"]:
        raise ValueError("samples are .npy or .npz files; or {}, for one input and no label".format(", ".join(RAW)))
    ((key, port),) = ports.items()
    whole = byte_size(port["dtype"], port["shape"])
    step = port.get("raw_size", whole)
    count, rest = divmod(os.path.getsize(path), step or 1)
    if rest or not count:
        raise ValueError("it is no whole number of {} frames of {:,} bytes".format(format_shape(port["shape"]), step))
    with open(path, "rb") as file:
        for index in range(count):
            tensor = Tensor(port["dtype"], port["shape"], memoryview(take(file, step).ljust(whole, b"\0")))
            yield Sample(_numbered(name, index, count), {key: tensor}, None)


def _numbered(name: str, index: int, count: int) -> str:
    stem = os.path.splitext(name)[0]
    return stem if count == 1 else "{}[{}]".format(stem, index)


def read(paths: Sequence[str], ports: Ports, labels: Optional[str], data: Dict[str, Any]) -> Iterator[Sample]:
    """Reads the samples with their labels. Raises BadData, which names the sample.

    `data` has the spec's `limit`, `label_array` and `output`, and the model's `outputs` where they are known.
    """
    folder = data.get("root") or root(paths)
    samples = _unlabelled(paths, folder, ports, data)
    if labels:
        files = [os.path.relpath(path, folder) for path in paths[: data["limit"]]]
        given = read_labels(labels, Wanted(files, data.get("output"), data.get("outputs", [])))
        if isinstance(given, dict):
            samples = _labelled(samples, ByName(given, os.path.basename(folder)))
        elif data["limit"]:
            raise BadData("data.labels: with data.limit they cannot be counted, so each needs its sample's name")
        elif list(paths) != sorted(paths):
            raise BadData(
                "data.labels: it is unclear whether 2 comes before 10; put each sample's name before its label"
            )
        else:
            samples = _labelled(samples, InOrder(given))
    for count, sample in enumerate(samples, 1):
        if sample.label is not None and sample.label < 0:
            raise BadData("the sample {} has the label {}; classes count from 0".format(sample.name, sample.label))
        yield sample
        if count == data["limit"]:
            return


def _unlabelled(paths: Sequence[str], folder: str, ports: Ports, data: Dict[str, Any]) -> Iterator[Sample]:
    for path in paths:
        name = os.path.relpath(path, folder)
        with reading("the sample " + name):
            yield from (_of_numpy if path.lower().endswith(NUMPY) else _of_raw)(path, name, ports, data)


def _labelled(samples: Iterator[Sample], labels: Union[ByName, InOrder]) -> Iterator[Sample]:
    for sample in samples:
        yield sample._replace(label=labels.take(sample.name))
    labels.refuse_rest()
