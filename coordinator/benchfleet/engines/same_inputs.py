"""Gives B the inputs of A, where B's were renamed or cast. Generated values follow from an input's name and type."""

from dataclasses import replace
from typing import Any

from benchfleet_protocol.messages import Task

from ..analysis.tensor_pairing import pair
from ..journal.settings import TaskSettings
from .binding import input_file_name
from .sources import FileResolver


def share(a: Task, b: Task, sources: FileResolver) -> tuple[Task, Task]:
    """Returns the two tasks, with B fed the values of A's inputs wherever their names or types differ.

    The inputs' hashes then differ, so both tasks keep their inputs, and a check can see that the values are the same.
    """
    settings_a, settings_b = TaskSettings.from_wire(a.settings), TaskSettings.from_wire(b.settings)
    inputs_a, inputs_b = _tensor_inputs(settings_a), _tensor_inputs(settings_b)
    paired = pair(_types_and_shapes(inputs_a), _types_and_shapes(inputs_b))
    changed = [
        (name_a, name_b)
        for name_a, name_b in paired.items()
        if (name_a, inputs_a[name_a]["dtype"]) != (name_b, inputs_b[name_b]["dtype"])
    ]
    if not changed:
        return a, b
    inputs, files = dict(settings_b.engine["inputs"]), dict(b.files)
    for name_a, name_b in changed:
        given, wanted = inputs_a[name_a], inputs_b[name_b]
        same_kind = ("float" in given["dtype"]) == ("float" in wanted["dtype"])
        if "file" not in wanted and given["shape"] == wanted["shape"] and same_kind:
            blob = sources.blob_of(_cast(a, settings_a, name_a, wanted["dtype"], sources))
            files[file := input_file_name(blob)] = blob
            inputs[name_b] = {"dtype": wanted["dtype"], "shape": wanted["shape"], "file": file}
    settings_b = replace(settings_b, engine={**settings_b.engine, "inputs": inputs})
    return _keeping_inputs(a, settings_a), _keeping_inputs(replace(b, files=files), settings_b)


def _keeping_inputs(task: Task, settings: TaskSettings) -> Task:
    collect = replace(settings.collect, keep_inputs=True)
    return replace(task, settings=replace(settings, collect=collect).to_wire())


def _tensor_inputs(settings: TaskSettings) -> dict[str, Any]:
    """Returns the inputs that are single tensors of a known type and shape."""
    inputs = settings.engine.get("inputs") or {}
    return {
        name: value for name, value in inputs.items() if isinstance(value, dict) and {"dtype", "shape"} <= value.keys()
    }


def _types_and_shapes(inputs: dict[str, Any]) -> dict[str, Any]:
    return {name: (tensor["dtype"], tensor["shape"]) for name, tensor in inputs.items()}


def input_values(task: Task, sources: FileResolver) -> dict[str, Any]:
    """Returns the values that the task's runner will give to each input that is a single tensor."""
    settings = TaskSettings.from_wire(task.settings)
    return {name: _values(task, settings, name, sources) for name in _tensor_inputs(settings)}


def _values(task: Task, settings: TaskSettings, name: str, sources: FileResolver) -> Any:
    from benchfleet_runner.inputs import generate

    from ..journal import tensors

    given = settings.engine["inputs"][name]
    if "file" in given:
        data = sources.paths[task.files[given["file"]]].read_bytes()
    else:
        data = bytes(generate(name, given["dtype"], given["shape"], settings.seed, given.get("range")).data)
    return tensors.decode(given["dtype"], given["shape"], data)


def _cast(task: Task, settings: TaskSettings, name: str, dtype: str, sources: FileResolver) -> bytes:
    """Returns the values that the task gives its input `name`, converted to `dtype`."""
    from ..journal import tensors

    return tensors.encode(_values(task, settings, name, sources).astype(tensors.numpy_type(dtype)))
