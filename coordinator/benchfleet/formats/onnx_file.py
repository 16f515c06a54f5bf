"""Reads an ONNX file without its weights, and fetches those that turn out to be needed.

A large tensor inside the file is made to look external, with its place in the file instead of a location.
"""

import mmap
import posixpath
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from benchfleet_protocol.errors import BadInput
from benchfleet_runner import protobuf

from . import model_kinds
from .text import refuse_lfs_pointer

MAX_MESSAGE = 2**31  # protobuf's own limit
SMALL = 1024  # bytes of a tensor that is kept, since it may be a shape
_PLACE = "benchfleet_place"
_MANY = 100  # fields of a tensor or an attribute, which is then a list that protobuf reads faster

FindSibling = Callable[[str], Path]  # finds a file of external weights by its name


def outline(path: Path) -> Any:
    """Returns the model, in which each large tensor has its type and shape but no values."""
    import onnx
    from google.protobuf.message import DecodeError

    refuse_lfs_pointer(path)
    model = onnx.ModelProto()
    size = path.stat().st_size
    if 0 < size < MAX_MESSAGE:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                model.ParseFromString(_without_weights(data, slice(0, size), model.DESCRIPTOR))
            except (DecodeError, ValueError, RecursionError):
                model.Clear()
    if not (model.ir_version and model.graph.output and model.opset_import):
        model_kinds.refuse_others(path, model_kinds.ONNX)
        what = f"is truncated or is not an ONNX model ({size:,} bytes)" if size else "is empty"
        raise BadInput(f"{path} {what}; export or copy it again", "invalid_file")
    return model


def _without_weights(data: mmap.mmap, message: slice, descriptor: Any) -> bytes:
    """Returns a serialised message in which each large tensor has only its place in the file."""
    if message.stop - message.start <= SMALL:
        return data[message]
    if descriptor.name in ("TensorProto", "AttributeProto") and any(
        islice(protobuf.fields(data, message), _MANY, None)
    ):
        return data[message]
    if descriptor.name == "TensorProto":
        return _without_values(data, message)
    pieces = []
    for key, start, value in protobuf.fields(data, message):
        field = descriptor.fields_by_number.get(key >> 3) if value.stop - value.start > SMALL else None
        if field and field.message_type:
            pieces.append(protobuf.sized(field.number, _without_weights(data, value, field.message_type)))
        else:
            pieces.append(data[start : value.stop])
    return b"".join(pieces)


def _without_values(data: mmap.mmap, message: slice) -> bytes:
    import onnx

    tensor = onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL)
    names = "raw_data", "float_data", "double_data", "int32_data", "int64_data", "uint64_data"
    values = {tensor.DESCRIPTOR.fields_by_name[name].number for name in names}
    kept = [slice(start, span.stop) for key, start, span in protobuf.fields(data, message) if key >> 3 not in values]
    if message.stop - message.start - sum(span.stop - span.start for span in kept) <= SMALL:
        return data[message]
    tensor.external_data.add(key=_PLACE, value=f"{message.start} {message.stop}")
    return b"".join(data[span] for span in kept) + bytes(tensor.SerializeToString())


def parts(message: Any) -> Iterator[Any]:
    """Yields every node and tensor, however deep in subgraphs, attributes and functions."""
    if message.DESCRIPTOR.name in ("NodeProto", "TensorProto"):
        yield message
    if message.DESCRIPTOR.name not in ("TensorProto", "ValueInfoProto"):
        for descriptor, value in message.ListFields():
            if descriptor.message_type:
                for child in [value] if hasattr(value, "ListFields") else value:
                    yield from parts(child)


@dataclass(frozen=True)
class Place:
    """Where a tensor's values are. With no `location`, that is the whole tensor in the model's own file."""

    location: str | None
    offset: int
    length: int | None  # None for the rest of the file


def place_of(part: Any) -> Place | None:
    """Returns None for a node, and for a tensor that holds its values. Raises ValueError for a damaged entry."""
    if part.DESCRIPTOR.name != "TensorProto" or part.data_location != part.EXTERNAL:
        return None
    entry = {item.key: item.value for item in part.external_data}
    if _PLACE in entry:
        start, stop = map(int, entry[_PLACE].split())
        return Place(None, start, stop - start)
    offset = int(entry.get("offset") or 0)
    length = int(entry["length"]) if entry.get("length") else None
    if "location" not in entry or min(offset, length or 0) < 0:
        raise ValueError(f"the external data entry of {part.name} is damaged")
    return Place(entry["location"], offset, length)


def weight_file(model: str, location: str, size: int, find_sibling: FindSibling) -> Path:
    """Finds a file of external weights, which may be a link, and checks that it has `size` bytes."""
    name = posixpath.normpath(location)
    if name.startswith("/") or name.split("/")[0] in ("..", "."):
        raise BadInput(
            f"{model}: its weight file {location} is outside the model's folder, which ONNX forbids", "invalid_file"
        )
    try:
        path = find_sibling(name)
    except BadInput as error:
        raise error.within(f"{model} needs the weight file {location} beside it") from None
    refuse_lfs_pointer(path)
    if (actual := path.stat().st_size) < size:
        raise BadInput(
            f"the weight file {path} is truncated: it has {actual:,} bytes and {model} needs {size:,}", "damaged"
        )
    return path


class Weights:
    """Reads the values that an outline lacks. onnx's own loader refuses links, and the hub's cache is made of them."""

    def __init__(self, path: Path, find_sibling: FindSibling | None = None) -> None:
        self._path = path
        self._find_sibling = find_sibling or self._in_folder
        self._files: dict[str, Path] = {}

    def _in_folder(self, name: str) -> Path:
        if not (path := self._path.parent / name).is_file():
            raise BadInput(f"{path}: no such file", "not_found")
        return path

    def _find_once(self, name: str) -> Path:
        if name not in self._files:
            self._files[name] = self._find_sibling(name)
        return self._files[name]

    def fill(self, model: Any, external: bool = True) -> None:
        """Reads in the values of each tensor of `model`, which is made of pieces of the outline.

        Unless `external`, those in files of their own stay there.
        """
        wanted = [(part, place) for part in parts(model) if (place := place_of(part))]
        wanted = [(part, place) for part, place in wanted if external or place.location is None]
        if model.ByteSize() + sum(place.length or 0 for _, place in wanted) >= MAX_MESSAGE:
            raise BadInput(
                "with its weights it is past the limit of 2 GiB for a part that is written or run", "too_large"
            )
        for tensor, place in wanted:
            path = self._path
            end = place.offset + (place.length or 0)
            if place.location is not None:
                path = weight_file(path.name, place.location, end, self._find_once)
            with path.open("rb") as file:
                file.seek(place.offset)
                data = file.read(place.length)
            if place.location is None:
                tensor.ParseFromString(data)
            else:
                tensor.raw_data, tensor.data_location = data, tensor.DEFAULT
                del tensor.external_data[:]
