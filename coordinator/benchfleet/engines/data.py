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
from benchfleet_runner.faults import BadData

from ..results import RunWarning
from .prepared import Prepared
from .setup import Data
from .sources import FileResolver

ARCHIVE = "samples.tar"


def _agent_path(key: str, reference: str) -> dict[str, str] | None:
    """Returns the dataset and path that a `{datasets.NAME}/PATH` names, or None for a file of the client's."""
    if not reference.startswith("{"):
        return None
    match = re.fullmatch(r"\{datasets\.([\w.-]+)\}(?:/+(.*))?", reference)
    if not match or ".." in (match[2] or "").split("/"):
        raise BadInput(
            f"data.{key}: expected {{datasets.NAME}}, or a path below it without .., got {reference}", "invalid_value"
        )
    return {"dataset": match[1], "path": match[2] or ""}


def _local_labels(data: Data, sources: FileResolver) -> str | None:
    return str(sources.locate(data.labels)) if data.labels and not _agent_path("labels", data.labels) else None


def _local_files(data: Data, sources: FileResolver) -> list[str]:
    """Returns the samples' files on this machine. There are none if the samples are on the agent."""
    patterns = [str(sources.folder(pattern)) for pattern in data.files if not _agent_path("files", pattern)]
    if patterns and len(patterns) < len(data.files):
        raise BadInput("data.files: samples are all sent with the job, or all on the agent", "conflict")
    labels = _local_labels(data, sources)
    try:
        return sources.memoize(("samples", labels, *patterns), lambda: sample_files.match(patterns, labels))
    except BadData as error:
        raise BadInput(str(error), "not_found") from None


def first_shapes(data: Data, sources: FileResolver) -> dict[str, list[int]]:
    """Returns the shapes of the arrays in the first file, by name. A file that cannot be read is reported later."""
    with contextlib.suppress(Exception), contextlib.ExitStack() as stack:
        arrays = npy.open_arrays(_local_files(data, sources)[0], stack)
        return {name: array.shape for name, array in arrays.items() if name != data.label_array}
    return {}


def add(data: Data, prepared: Prepared, sources: FileResolver) -> None:
    """Checks the samples, and adds their files and settings to `prepared`."""
    paths, labels = _local_files(data, sources), _local_labels(data, sources)
    inputs = _sample_inputs(data, prepared)
    settings = data.model_dump(exclude={"files", "labels"})
    outputs = prepared.outputs or []
    if outputs and (data.labels or data.label_array) and data.output not in outputs and (data.output or outputs[1:]):
        raise BadInput(
            f"data.output must name the output that has the classes; {suggest(data.output or '', outputs)}",
            "unknown_name" if data.output else "ambiguous",
        )
    if paths and inputs:  # a built engine's inputs are known only on its target
        check_settings = {**settings, "outputs": outputs}
        sources.memoize(
            ("checked", repr(check_settings), repr(data), repr(inputs)),
            lambda: _check(paths, inputs, labels, check_settings),
        )
        prepared.warnings += _renamed_array_warnings(first_shapes(data, sources).keys(), inputs.keys(), paths[0])

    folder = sample_files.root(paths) if paths else ""
    shipped = {f"samples/{os.path.relpath(path, folder)}": path for path in paths[: data.limit]}
    files = [] if paths else [_agent_path("files", pattern) for pattern in data.files]
    labels_location = _agent_path("labels", data.labels or "")
    if labels:
        labels_location = {"dataset": "", "path": f"labels/{Path(labels).name}"}
        shipped[labels_location["path"]] = labels
    if shipped:
        prepared.files = {**prepared.files, ARCHIVE: sources.memoize(repr(shipped), lambda: _pack(shipped, sources))}
    prepared.settings["data"] = {
        **settings,
        "files": files,
        "labels": labels_location,
        "ports": inputs,
        "archive": shipped and ARCHIVE,
    }
    prepared.datasets = sorted({location["dataset"] for location in [*files, labels_location] if location} - {""})


def _sample_inputs(data: Data, prepared: Prepared) -> sample_files.Ports | None:
    """Returns the type and shape that one sample must have for each input: a row of the batch, if they share one."""
    if prepared.inputs is None:
        return None
    skip = 1 if prepared.batch and not data.whole else 0  # the batch's axis
    inputs = {}
    for name, tensor in prepared.inputs.items():
        if not isinstance(tensor, dict) or not re.fullmatch(r"bool|u?int(8|16|32|64)|float(16|32|64)", tensor["dtype"]):
            raise BadInput(f"data: the input {name} is not a tensor of a type that a .npy file can hold", "unsupported")
        free = [] if skip and prepared.batch != 1 else [axis - skip for axis in tensor.get("free", []) if axis >= skip]
        inputs[name] = {"dtype": tensor["dtype"], "shape": tensor["shape"][skip:], "free": free}
        inputs[name] |= {key: tensor[key] for key in ("raw_size", "quantised") if key in tensor}
    return inputs


def _check(paths: list[str], inputs: sample_files.Ports, labels: str | None, settings: dict[str, Any]) -> None:
    """Reads every sample as the runner will, so that a bad one is refused before the job is sent."""
    try:
        for _ in sample_files.read(paths, inputs, labels, settings):
            pass
    except BadData as error:
        raise BadInput(str(error), "invalid_file") from None


def _renamed_array_warnings(arrays: Set[str], inputs: Set[str], path: str) -> list[RunWarning]:
    """Warns where an array was taken for an input of another name."""
    named = sorted(name for name in arrays - inputs if not re.fullmatch(r"|arr_\d+", name))
    if not (named and inputs - arrays):
        return []
    message = f"{Path(path).name} has no array called {', '.join(sorted(inputs - arrays))}"
    return [RunWarning("array_renamed", f"{message}, so {', '.join(named)} stood in. Check that it is for this model.")]


def read_samples(
    data: Data, inputs: sample_files.Ports, names: Sequence[str], scratch: Path
) -> dict[str, dict[str, Any]]:
    """Returns the arrays of the named samples, where the files still have them. The paths in `data` are absolute."""
    from ..journal.tensors import decode

    paths = _local_files(data, FileResolver(scratch, scratch, scratch))
    try:
        return {
            sample.name: {
                name: decode(tensor.dtype, tensor.shape, bytes(tensor.data)) for name, tensor in sample.tensors.items()
            }
            for sample in sample_files.read(paths, inputs, None, data.model_dump())
            if sample.name in names
        }
    except BadData as error:
        raise BadInput(str(error), "invalid_file") from None


def _pack(files: dict[str, str], sources: FileResolver) -> Blob:
    """Packs files into a tar archive. It has no times or owners, so that the same samples give the same blob."""
    packed = sources.scratch / new_id()
    with tarfile.open(packed, "w") as archive:
        for name, path in files.items():
            member = tarfile.TarInfo(name)
            member.size = os.path.getsize(path)
            with open(path, "rb") as file:
                archive.addfile(member, file)
    return sources.blob(packed)
