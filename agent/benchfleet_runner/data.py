"""The data pass: samples go through the engine untimed, and their outputs are recorded. Runs on Python 3.5."""

import functools
import hashlib
import itertools
import json
import operator
import os
import re
import shutil
import tarfile
import time
from typing import Any, Callable, Dict, Iterator, List, Optional

from . import sample_files
from .recorder import PIECE, BadData, Fault, Recorder, Tensor
from .sample_files import Sample

Infer = Callable[[Dict[str, Tensor]], Dict[str, Tensor]]
SENT = "sent-samples"


def locate(request: Dict[str, Any]) -> None:
    """Finds the files, and unpacks those that came with the job. Before the model loads, so a mistake costs little."""
    data = request["settings"]["data"]

    def path(place: Dict[str, Any]) -> str:
        return os.path.join(request["datasets"][place["dataset"]] if place["dataset"] else SENT, place["path"])

    sent = list(_unpack(data["archive"])) if data["archive"] else []
    data["labels"] = data["labels"] and path(data["labels"])
    if data["files"]:
        data["paths"] = sample_files.match([path(each).rstrip("/") for each in data["files"]], data["labels"])
    else:
        data.update(paths=[each for each in sent if each != data["labels"]], root=os.path.join(SENT, "samples"))


def _unpack(path: str) -> Iterator[str]:
    with tarfile.open(path, "r|") as archive:
        for member in archive:
            source, target = archive.extractfile(member), os.path.normpath(os.path.join(SENT, member.name))
            if not (source and member.isfile() and target.startswith(SENT + "/")):
                raise Fault("the samples' archive has {}, which is no file in its folder".format(member.name))
            os.makedirs(os.path.dirname(target), exist_ok=True)
            with open(target, "wb") as file:
                shutil.copyfileobj(source, file)
            yield target


def run(settings: Dict[str, Any], feed: Dict[str, Tensor], infer: Infer, recorder: Recorder) -> None:
    """`feed` has the inputs that were timed. Samples fill its batch, and the last is repeated to fill the rest."""
    recorder.begin("data")
    data, leading = settings["data"], {tensor.shape[0] if tensor.shape else None for tensor in feed.values()}
    batch = None if data["whole"] or len(leading) > 1 else leading.pop()
    ports = data["ports"] or {
        name: {"dtype": tensor.dtype, "shape": list(tensor.shape[bool(batch) :])} for name, tensor in feed.items()
    }
    samples = sample_files.read(data["paths"], ports, data["labels"], data)
    if "keep" in data:
        _keep(samples, data["keep"], recorder)
    pending, digest, count, reported = bytearray(), hashlib.sha256(), 0, time.monotonic()
    for group in iter(lambda: list(itertools.islice(samples, batch or 1)), []):
        try:
            outputs = infer(
                {name: _stacked([_narrowed(each.tensors[name], ports[name]) for each in group], batch) for name in feed}
            )
        except Fault as error:
            raise type(error)("the sample {}: {}".format(group[0].name, error), error.fault) from None
        for row, sample in enumerate(group):
            identity = _identity(sample)
            digest.update(identity.encode())
            for part in _answer(
                sample, identity, {name: _row(name, each, row, batch) for name, each in outputs.items()}
            ):
                pending += part
        count += len(group)
        while len(pending) >= PIECE:
            recorder.write("answers", bytes(pending[:PIECE]))
            del pending[:PIECE]
        if time.monotonic() - reported > 0.5:
            reported = time.monotonic()
            recorder.write("progress", samples=count)
    recorder.write("answers", bytes(pending))
    recorder.conditions(data_samples=count, data_sha256=digest.hexdigest())


def _keep(samples: Iterator[Sample], names: List[str], recorder: Recorder) -> None:
    """Records these samples' inputs and passes over all the rest, for a client that cannot read the agent's dataset."""
    for sample in samples:
        for name, tensor in sample.tensors.items() if sample.name in names else ():
            recorder.tensor("sample", json.dumps([sample.name, name]), tensor)


def _narrowed(tensor: Tensor, port: Dict[str, Any]) -> Tensor:
    """Rounds a float32 sample for a float16 input, so that one set of files serves both forms of a model."""
    if tensor.dtype == port["dtype"]:
        return tensor
    import numpy as np  # which every engine with such inputs has

    try:
        with np.errstate(over="raise"):
            return Tensor("float16", tensor.shape, np.frombuffer(tensor.data, "<f4").astype("<f2").view(np.uint8).data)
    except FloatingPointError:
        raise BadData("it has values past 65504, and the model takes float16") from None


def _stacked(tensors: List[Tensor], batch: Optional[int]) -> Tensor:
    if not batch:
        return tensors[0]
    rows = tensors + tensors[-1:] * (batch - len(tensors))
    data = bytearray().join(each.data for each in rows)
    return Tensor(rows[0].dtype, [batch] + list(rows[0].shape), memoryview(data))


def _row(name: str, output: Tensor, row: int, batch: Optional[int]) -> Tensor:
    splits = batch and list(output.shape[:1]) == [batch]
    if not batch or batch == 1:
        return output._replace(shape=output.shape[1:]) if splits else output
    if not splits or output.dtype == "string" or len(output.data) % batch:
        message = "the output {} has no row for each sample in a batch of {}; run a batch of 1, or set data.whole"
        raise BadData(message.format(name, batch))
    size = len(output.data) // batch
    return Tensor(output.dtype, output.shape[1:], output.data[row * size : (row + 1) * size])


def _identity(sample: Sample) -> str:
    """Of its values alone, since engines name inputs differently."""
    hashes = sorted(hashlib.sha256(tensor.data).digest() for tensor in sample.tensors.values())
    return hashlib.sha256(b"".join(hashes)).hexdigest()[:16]


def _attention_mask(sample: Sample) -> str:
    """A 0 or a 1 for each token of a text model. The outputs of one with a decoder are for other tokens."""
    names = [name for name in sample.tensors if re.search("(attention|input)_mask|decoder", name)]
    if len(names) != 1 or "decoder" in names[0] or len(sample.tensors[names[0]].shape) > 2:
        return ""
    mask = sample.tensors[names[0]]
    count, data = functools.reduce(operator.mul, mask.shape, 1), bytes(mask.data)
    size = len(data) // max(count, 1)
    return "".join("1" if any(data[at * size : (at + 1) * size]) else "0" for at in range(count))


def _answer(sample: Sample, identity: str, outputs: Dict[str, Tensor]) -> Iterator[Any]:
    described = [
        {"name": name, "dtype": each.dtype, "shape": list(each.shape), "size": len(each.data)}
        for name, each in outputs.items()
    ]
    header = {"name": sample.name, "inputs": identity, "label": sample.label, "outputs": described}
    mask = _attention_mask(sample)
    if "0" in mask:
        header["attention_mask"] = mask
    yield json.dumps(header, separators=(",", ":")).encode() + b"\n"
    for each in outputs.values():
        yield each.data
