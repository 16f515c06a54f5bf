"""`[data]` on the client: finds and checks the samples, and packs those that go with the job."""

import contextlib
import os
import re
import tarfile
from collections.abc import Sequence, Set
from pathlib import Path
from typing import Any

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.messages import Blob
from benchfleet_protocol.util.files import new_id
from benchfleet_protocol.util.suggest import suggest
from benchfleet_runner import npy, sample_files
from benchfleet_runner.recorder import BadData

from ..results import RunWarning
from .base import Prepared
from .setup import Data
from .sources import FileResolver

ARCHIVE = "samples.tar"


def _on_agent(key: str, reference: str) -> dict[str, str] | None:
    if not reference.startswith("{"):
        return None
    match = re.fullmatch(r"\{datasets\.([\w.-]+)\}(?:/+(.*))?", reference)
    if not match or ".." in (match[2] or "").split("/"):
        raise BadInput(f"data.{key}: expected {{datasets.NAME}}, or a path below it without .., got {reference}")
    return {"dataset": match[1], "path": match[2] or ""}


def _local_labels(data: Data, sources: FileResolver) -> str | None:
    return str(sources.locate(data.labels)) if data.labels and not _on_agent("labels", data.labels) else None


def _local_files(data: Data, sources: FileResolver) -> list[str]:
    patterns = [str(sources.folder(each)) for each in data.files if not _on_agent("files", each)]
    if patterns and len(patterns) < len(data.files):
        raise BadInput("data.files: samples are all sent with the job, or all on the agent")
    labels = _local_labels(data, sources)
    try:
        return sources.memoize(("samples", labels, *patterns), lambda: sample_files.match(patterns, labels))
    except BadData as error:
        raise BadInput(str(error)) from None


def first_shapes(data: Data, sources: FileResolver) -> dict[str, list[int]]:
    """Of the arrays in the first file, by name. A file that cannot be read is reported later."""
    with contextlib.suppress(Exception), contextlib.ExitStack() as stack:
        arrays = npy.open_arrays(_local_files(data, sources)[0], stack)
        return {name: array.shape for name, array in arrays.items() if name != data.label_array}
    return {}


def add(data: Data, prepared: Prepared, sources: FileResolver) -> None:
    paths, labels, ports = _local_files(data, sources), _local_labels(data, sources), _ports(data, prepared)
    settings = data.model_dump(exclude={"files", "labels"})
    named = prepared.outputs or []
    if named and (data.labels or data.label_array) and data.output not in named and (data.output or named[1:]):
        raise BadInput(f"data.output must name the output that has the classes; {suggest(data.output or '', named)}")
    if paths and ports:  # a built engine's inputs are known only on its target
        known = {**settings, "outputs": named}
        sources.memoize(("checked", repr(known), repr(data), repr(ports)), lambda: _check(paths, ports, labels, known))
        prepared.warnings += _renamed(first_shapes(data, sources).keys(), ports.keys(), paths[0])

    folder = sample_files.root(paths) if paths else ""
    sent = {f"samples/{os.path.relpath(path, folder)}": path for path in paths[: data.limit]}
    files = [] if paths else [_on_agent("files", each) for each in data.files]
    place = _on_agent("labels", data.labels or "")
    if labels:
        place = {"dataset": "", "path": f"labels/{Path(labels).name}"}
        sent[place["path"]] = labels
    if sent:
        prepared.files = {**prepared.files, ARCHIVE: sources.memoize(repr(sent), lambda: _pack(sent, sources))}
    prepared.settings["data"] = {
        **settings,
        "files": files,
        "labels": place,
        "ports": ports,
        "archive": sent and ARCHIVE,
    }
    prepared.datasets = sorted({each["dataset"] for each in [*files, place] if each} - {""})


def _ports(data: Data, prepared: Prepared) -> sample_files.Ports | None:
    """What one sample must be: a row of the batch, where the inputs share one."""
    if prepared.inputs is None:
        return None
    skip, ports = int(bool(prepared.batch) and not data.whole), {}
    for name, port in prepared.inputs.items():
        if not isinstance(port, dict) or not re.fullmatch(r"bool|u?int(8|16|32|64)|float(16|32|64)", port["dtype"]):
            raise BadInput(f"data: the input {name} is not a tensor of a type that a .npy file can hold")
        free = [] if skip and prepared.batch != 1 else [axis - skip for axis in port.get("free", []) if axis >= skip]
        ports[name] = {"dtype": port["dtype"], "shape": port["shape"][skip:], "free": free}
        ports[name] |= {"raw_size": port["raw_size"]} if "raw_size" in port else {}
    return ports


def _check(paths: list[str], ports: sample_files.Ports, labels: str | None, settings: dict[str, Any]) -> None:
    try:
        for _ in sample_files.read(paths, ports, labels, settings):
            pass
    except BadData as error:
        raise BadInput(str(error)) from None


def _renamed(arrays: Set[str], inputs: Set[str], path: str) -> list[RunWarning]:
    """Warns where an array was taken for an input of another name."""
    named = sorted(name for name in arrays - inputs if not re.fullmatch(r"|arr_\d+", name))
    if not (named and inputs - arrays):
        return []
    told = f"{Path(path).name} has no array called {', '.join(sorted(inputs - arrays))}"
    return [RunWarning("array_renamed", f"{told}, so {', '.join(named)} stood in. Check that it is for this model.")]


def read_samples(
    data: Data, ports: sample_files.Ports, names: Sequence[str], scratch: Path
) -> dict[str, dict[str, Any]]:
    """The arrays of those of these samples that the files still have. The paths in `data` are absolute."""
    from ..journal.tensors import decode

    paths = _local_files(data, FileResolver(scratch, scratch, scratch))
    try:
        return {
            sample.name: {
                name: decode(each.dtype, each.shape, bytes(each.data)) for name, each in sample.tensors.items()
            }
            for sample in sample_files.read(paths, ports, None, data.model_dump())
            if sample.name in names
        }
    except BadData as error:
        raise BadInput(str(error)) from None


def _pack(files: dict[str, str], sources: FileResolver) -> Blob:
    """With no times or owners, so that the same samples are the same blob."""
    packed = sources.scratch / new_id()
    with tarfile.open(packed, "w") as archive:
        for name, path in files.items():
            member = tarfile.TarInfo(name)
            member.size = os.path.getsize(path)
            with open(path, "rb") as file:
                archive.addfile(member, file)
    return sources.blob(packed)
