"""Gives B the inputs of A, where B's were renamed or cast. Generated values follow from an input's name and type."""

from dataclasses import replace
from typing import Any

from benchfleet_protocol.messages import Task

from ..analysis.ports import pair
from .sources import FileResolver


def share(a: Task, b: Task, sources: FileResolver) -> tuple[Task, Task]:
    """Both then keep their inputs, whose hashes differ, so that a check can see that the values do not."""
    first, second = (_tensors(task) for task in (a, b))
    paired = pair(*({name: (each["dtype"], each["shape"]) for name, each in side.items()} for side in (first, second)))
    unlike = {
        name: other for name, other in paired.items() if (name, first[name]["dtype"]) != (other, second[other]["dtype"])
    }
    if not unlike:
        return a, b
    inputs, files = dict(b.settings["inputs"]), dict(b.files)
    for name, other in unlike.items():
        given, wanted = first[name], second[other]
        same_kind = ("float" in given["dtype"]) == ("float" in wanted["dtype"])
        if "file" not in wanted and given["shape"] == wanted["shape"] and same_kind:
            blob = sources.blob_of(_cast(a, name, wanted["dtype"], sources))
            files[file := f"inputs/{blob.sha256[:16]}.bin"] = blob
            inputs[other] = {"dtype": wanted["dtype"], "shape": wanted["shape"], "file": file}
    settings = {**b.settings, "inputs": inputs, "keep_inputs": True}
    return replace(a, settings={**a.settings, "keep_inputs": True}), replace(b, settings=settings, files=files)


def _tensors(task: Task) -> dict[str, Any]:
    described = task.settings.get("inputs") or {}
    return {
        name: each for name, each in described.items() if isinstance(each, dict) and {"dtype", "shape"} <= each.keys()
    }


def _cast(task: Task, name: str, dtype: str, sources: FileResolver) -> bytes:
    from benchfleet_runner.inputs import generate

    from ..journal import tensors

    given = task.settings["inputs"][name]
    if "file" in given:
        data = sources.paths[task.files[given["file"]]].read_bytes()
    else:
        data = bytes(generate(name, given["dtype"], given["shape"], task.settings["seed"], given.get("range")).data)
    return tensors.encode(tensors.decode(given["dtype"], given["shape"], data).astype(tensors.numpy_type(dtype)))
