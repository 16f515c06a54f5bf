"""Reads samples, one at a time, from .npy, .npz and raw files. Runs on Python 3.5.

The runner reads an agent's datasets with it, and the client checks the files that it sends, by the same rules.
"""

import contextlib
import glob
import os
import re
from typing import Any, Dict, Iterator, List, Mapping, NamedTuple, Optional, Sequence, Tuple, Union

from .faults import BadData
from .label_names import ByName, InOrder
from .label_table import Wanted
from .labels import read_labels
from .npy import Array, integers, open_arrays, reading, take
from .recorder import Tensor, format_shape
from .sizes import byte_size, element_count

NUMPY = (".npy", ".npz")
RAW = (".y", ".raw", ".bin")
# The roles that inputs' usual names tell. A text model's inputs all have one shape and type, so only these differ.
_ROLES = ("mask", "token_type|segment", "position", "label", "input_(word_)?ids")

Sample = NamedTuple("Sample", [("name", str), ("tensors", Dict[str, Tensor]), ("label", Optional[int])])
# By input, for one sample: its `dtype` and `shape`, the axes that are `free` to vary, and the `raw_size` of a frame.
# A `quantised` input takes that type of integers as well.
Ports = Dict[str, Dict[str, Any]]


def _natural(text: str) -> List[Any]:
    """Returns a sort key by which 2 comes before 10."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]{1,30})", text))]


def match(patterns: Sequence[str], labels: Optional[str]) -> List[str]:
    """Finds the sample files, with 2 before 10.

    A folder or pattern means the samples among its files, less the file of `labels`.
    """
    matched = set()
    for pattern in patterns:
        folder, rest = pattern, ""
        while folder and not os.path.exists(folder):  # what exists is no pattern, whatever brackets it has
            folder, rest = os.path.dirname(folder), os.path.join(os.path.basename(folder), rest).rstrip("/")
        is_many = rest or os.path.isdir(folder)
        paths = glob.glob(os.path.join(glob.escape(folder), rest or "*"), recursive=True) if is_many else [folder]
        paths = [os.path.abspath(path) for path in paths if not os.path.isdir(path)]
        samples = [path for path in paths if path.lower().endswith(NUMPY + RAW) or not is_many]
        samples = [path for path in samples if not (labels and _is_same(path, labels))]
        if not samples:
            raise BadData("data.files: {} matches no file{}".format(pattern, _describe_other_matches(paths, labels)))
        broken = [path for path in samples if not os.path.isfile(path)]
        if broken:
            raise BadData("data.files: {} is a broken link, or no plain file".format(broken[0]))
        matched.update(samples)
    stems = {}  # type: Dict[str, str]
    for path in sorted(matched):
        if stems.setdefault(os.path.splitext(path)[0], path) != path:
            raise BadData("data.files: {} and {} would be one sample".format(stems[os.path.splitext(path)[0]], path))
    return sorted(matched, key=lambda path: (_natural(path), path))


def _is_same(path: str, other: str) -> bool:
    return os.path.exists(path) and os.path.exists(other) and os.path.samefile(path, other)


def _describe_other_matches(paths: Sequence[str], labels: Optional[str]) -> str:
    """Says what a pattern matched, if that was no sample."""
    others = [path for path in paths if not (labels and _is_same(path, labels))]
    if others:
        return " of samples ({}), only such as {}".format(", ".join(NUMPY + RAW), os.path.basename(min(others)))
    return " but that of data.labels; labels inside an .npz are named by data.label_array" if paths else ""


def root(paths: Sequence[str]) -> str:
    """Returns the deepest folder that holds all the files. Samples are named relative to it."""
    return os.path.commonpath([os.path.dirname(path) for path in paths])


def _split(name: str, array: Array, spec: Dict[str, Any]) -> Tuple[int, List[int]]:
    """Returns how many samples the array holds, and the shape of one. They may be stacked along a first axis."""
    types = [spec[key] for key in ("dtype", "quantised") if key in spec]
    if array.dtype not in types and (array.dtype, spec["dtype"]) != ("float32", "float16"):
        raise ValueError("{} is {}, but the model takes {}".format(name, array.dtype, " or ".join(types)))
    wanted = ["?" if at in spec.get("free", ()) else size for at, size in enumerate(spec["shape"])]
    extra = len(array.shape) - len(wanted)
    fits = extra >= 0 and all(want in ("?", size) for want, size in zip(wanted, array.shape[extra:]))
    if not fits or array.shape[1:extra] not in ([], [1]):
        raise ValueError(
            "{} is {}, but a sample of it is {}".format(name, format_shape(array.shape), format_shape(wanted))
        )
    return array.shape[0] if extra else 1, array.shape[extra:]


def _by_input(arrays: Dict[str, Array], specs: Ports, outputs: Sequence[str]) -> Dict[str, Array]:
    """Names arrays for their inputs, where a model's inputs were renamed and there is one way to pair them."""
    if len(arrays) != len(specs):
        return arrays
    spare = set(arrays) - set(specs)
    paired = dict(arrays)
    for name in sorted(set(specs) - set(arrays)):
        fitting = [key for key in spare if len(specs) == 1 or _fits(arrays[key], specs[name])]
        if len(fitting) == 1 and fitting[0] in paired:
            if fitting[0] in outputs or len({_role(name), _role(fitting[0])} - {None}) > 1:
                what = "an output of the model" if fitting[0] in outputs else "another input"
                raise ValueError("it lacks the input {}; its array {} is named for {}".format(name, fitting[0], what))
            paired[name] = paired.pop(fitting[0])
    return paired


def _role(name: str) -> Optional[str]:
    return next((role for role in _ROLES if re.search(role, name.lower())), None)


def _fits(array: Array, spec: Dict[str, Any]) -> bool:
    try:
        return bool(_split("", array, spec))
    except ValueError:
        return False


def _read_numpy(path: str, name: str, specs: Ports, data: Mapping[str, Any]) -> Iterator[Sample]:
    with contextlib.ExitStack() as stack:
        arrays = open_arrays(path, stack)
        label_array = data["label_array"]
        if label_array and label_array not in arrays:
            raise ValueError("it has no array {} for its labels".format(label_array))
        labels = arrays.pop(label_array) if label_array else None
        arrays = _by_input(arrays, specs, data.get("outputs", []))
        missing = set(specs) - set(arrays)
        if missing:
            raise ValueError("it lacks the input {}; it has {}".format(min(missing), ", ".join(arrays) or "one array"))
        split = {key: _split(key, arrays[key], spec) for key, spec in specs.items()}
        counts = {count for count, _ in split.values()} | ({element_count(labels.shape)} if labels else set())
        if len(counts) > 1 or min(counts) < 1:
            raise ValueError("its arrays hold {} samples".format(" and ".join(map(str, sorted(counts)))))
        count = counts.pop()
        label_values = integers(labels) if labels else iter(lambda: None, 0)
        for index in range(count):
            tensors = {}
            for key, (_, shape) in split.items():
                array = arrays[key]
                tensors[key] = Tensor(array.dtype, shape, memoryview(array.read(byte_size(array.dtype, shape))))
            yield Sample(_numbered(name, index, count), tensors, next(label_values))


def _read_raw(path: str, name: str, specs: Ports, data: Mapping[str, Any]) -> Iterator[Sample]:
    if not path.lower().endswith(RAW) or len(specs) != 1 or data["label_array"]:
        raise ValueError("samples are .npy or .npz files; or {}, for one input and no label".format(", ".join(RAW)))
    ((key, spec),) = specs.items()
    if "quantised" in spec:
        raise ValueError(
            "a raw file does not tell if it holds float32 or {}; save it as .npy".format(spec["quantised"])
        )
    whole = byte_size(spec["dtype"], spec["shape"])
    step = spec.get("raw_size", whole)
    count, rest = divmod(os.path.getsize(path), step or 1)
    if rest or not count:
        raise ValueError("it is no whole number of {} frames of {:,} bytes".format(format_shape(spec["shape"]), step))
    with open(path, "rb") as file:
        for index in range(count):
            tensor = Tensor(spec["dtype"], spec["shape"], memoryview(take(file, step).ljust(whole, b"\0")))
            yield Sample(_numbered(name, index, count), {key: tensor}, None)


def _numbered(name: str, index: int, count: int) -> str:
    stem = os.path.splitext(name)[0]
    return stem if count == 1 else "{}[{}]".format(stem, index)


def read(paths: Sequence[str], specs: Ports, labels: Optional[str], data: Mapping[str, Any]) -> Iterator[Sample]:
    """Reads the samples with their labels. Raises BadData, which names the sample.

    `data` has the spec's `limit`, `label_array` and `output`, and the model's `outputs` where they are known.
    """
    folder = data.get("root") or root(paths)
    samples = _unlabelled(paths, folder, specs, data)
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


def _unlabelled(paths: Sequence[str], folder: str, specs: Ports, data: Mapping[str, Any]) -> Iterator[Sample]:
    for path in paths:
        name = os.path.relpath(path, folder)
        with reading("the sample " + name):
            yield from (_read_numpy if path.lower().endswith(NUMPY) else _read_raw)(path, name, specs, data)


def _labelled(samples: Iterator[Sample], labels: Union[ByName, InOrder]) -> Iterator[Sample]:
    for sample in samples:
        yield sample._replace(label=labels.take(sample.name))
    labels.refuse_rest()
