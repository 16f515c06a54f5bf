"""The data pass: samples go through the engine untimed, and their outputs are recorded. Runs on Python 3.5."""

import hashlib
import itertools
import json
import os
import re
import shutil
import tarfile
import time
from typing import TYPE_CHECKING, Any, Callable, Dict, Iterator, List, Optional

from . import sample_files
from .faults import BadData, Fault
from .recorder import PIECE, Recorder, Tensor
from .sample_files import Sample
from .sizes import element_count

if TYPE_CHECKING:
    from .request import Location, Request, Settings

Infer = Callable[[Dict[str, Tensor]], Dict[str, Tensor]]
SENT = "sent-samples"


def locate(request: "Request") -> None:
    """Finds the sample files, and unpacks those that came with the job.

    This precedes loading the model, so that a mistake costs little.
    """
    data = request["settings"]["data"]

    def path(location: "Location") -> str:
        return os.path.join(request["datasets"][location["dataset"]] if location["dataset"] else SENT, location["path"])

    sent = list(_unpack(data["archive"])) if data["archive"] else []
    data["labels_path"] = path(data["labels"]) if data["labels"] else None
    if data["files"]:
        data["paths"] = sample_files.match([path(file).rstrip("/") for file in data["files"]], data["labels_path"])
    else:
        data["paths"] = [name for name in sent if name != data["labels_path"]]
        data["root"] = os.path.join(SENT, "samples")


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


def run(settings: "Settings", feed: Dict[str, Tensor], infer: Infer, recorder: Recorder) -> None:
    """Runs every sample, and records its outputs.

    `feed` has the inputs that were timed. Samples fill its batch, and the last is repeated to fill the rest.
    """
    recorder.begin("data")
    data = settings["data"]
    leading = {tensor.shape[0] if tensor.shape else None for tensor in feed.values()}
    batch = None if data["whole"] or len(leading) > 1 else leading.pop()
    specs = data["ports"] or {
        name: {"dtype": tensor.dtype, "shape": list(tensor.shape[1:] if batch else tensor.shape)}
        for name, tensor in feed.items()
    }
    samples = sample_files.read(data["paths"], specs, data["labels_path"], data)
    if "keep" in data:
        _record_inputs(samples, data["keep"], recorder)
    pending = bytearray()
    digest = hashlib.sha256()
    count = 0
    reported = time.monotonic()
    for group in iter(lambda: list(itertools.islice(samples, batch or 1)), []):
        try:
            outputs = infer(
                {
                    name: _stacked([_narrowed(sample.tensors[name], specs[name]) for sample in group], batch)
                    for name in feed
                }
            )
        except Fault as error:
            raise type(error)("the sample {}: {}".format(group[0].name, error), error.fault) from None
        for row, sample in enumerate(group):
            identity = _identity(sample)
            digest.update(identity.encode())
            for part in _encode_outputs(
                sample, identity, {name: _row(name, output, row, batch) for name, output in outputs.items()}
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


def _record_inputs(samples: Iterator[Sample], names: List[str], recorder: Recorder) -> None:
    """Records these samples' inputs and passes over all the rest, for a client that cannot read the agent's dataset."""
    for sample in samples:
        for name, tensor in sample.tensors.items() if sample.name in names else ():
            recorder.tensor("sample", json.dumps([sample.name, name]), tensor)


def _narrowed(tensor: Tensor, spec: Dict[str, Any]) -> Tensor:
    """Rounds a float32 sample for a float16 input, so that one set of files serves both forms of a model."""
    if tensor.dtype in (spec["dtype"], spec.get("quantised")):
        return tensor
    import numpy as np  # which every engine with such inputs has

    try:
        with np.errstate(over="raise"):
            return Tensor("float16", tensor.shape, np.frombuffer(tensor.data, "<f4").astype("<f2").view(np.uint8).data)
    except FloatingPointError:
        raise BadData("it has values past 65504, and the model takes float16") from None


def _stacked(tensors: List[Tensor], batch: Optional[int]) -> Tensor:
    """Joins the samples' tensors into one batch, which is padded with the last."""
    if not batch:
        return tensors[0]
    if any(tensor.dtype != tensors[0].dtype for tensor in tensors):
        raise BadData("its batch mixes real values with quantised ones; save all samples in one type")
    rows = tensors + tensors[-1:] * (batch - len(tensors))
    data = bytearray().join(row.data for row in rows)
    return Tensor(rows[0].dtype, [batch] + list(rows[0].shape), memoryview(data))


def _row(name: str, output: Tensor, row: int, batch: Optional[int]) -> Tensor:
    """Returns one sample's part of a batch's output."""
    splits = batch and list(output.shape[:1]) == [batch]
    if not batch or batch == 1:
        return output._replace(shape=output.shape[1:]) if splits else output
    if not splits or output.dtype == "string" or len(output.data) % batch:
        message = "the output {} has no row for each sample in a batch of {}; run a batch of 1, or set data.whole"
        raise BadData(message.format(name, batch))
    size = len(output.data) // batch
    return Tensor(output.dtype, output.shape[1:], output.data[row * size : (row + 1) * size])


def _identity(sample: Sample) -> str:
    """Returns a hash of the sample's values alone, since engines name inputs differently."""
    hashes = sorted(hashlib.sha256(tensor.data).digest() for tensor in sample.tensors.values())
    return hashlib.sha256(b"".join(hashes)).hexdigest()[:16]


def _attention_mask(sample: Sample) -> str:
    """Returns a 0 or a 1 for each token of a text model.

    It is empty for other models, and for one with a decoder, whose outputs are for other tokens.
    """
    names = [name for name in sample.tensors if re.search("(attention|input)_mask|decoder", name)]
    if len(names) != 1 or "decoder" in names[0] or len(sample.tensors[names[0]].shape) > 2:
        return ""
    mask = sample.tensors[names[0]]
    count = element_count(mask.shape)
    data = bytes(mask.data)
    size = len(data) // max(count, 1)
    return "".join("1" if any(data[at * size : (at + 1) * size]) else "0" for at in range(count))


def _encode_outputs(sample: Sample, identity: str, outputs: Dict[str, Tensor]) -> Iterator[Any]:
    """Yields a sample's entry in the `answers` records: a line of JSON, and then the bytes of each output."""
    described = [
        {"name": name, "dtype": output.dtype, "shape": list(output.shape), "size": len(output.data)}
        for name, output in outputs.items()
    ]
    header = {"name": sample.name, "inputs": identity, "label": sample.label, "outputs": described}
    mask = _attention_mask(sample)
    if "0" in mask:
        header["attention_mask"] = mask
    yield json.dumps(header, separators=(",", ":")).encode() + b"\n"
    for output in outputs.values():
        yield output.data
