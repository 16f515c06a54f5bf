"""Declares a LiteRT model's inputs as a spec sees them. A quantised one takes real values by default."""

from dataclasses import replace

from ...results.models import ModelInfo, TensorSpec
from ..binding import is_raw
from ..prepared import Prepared
from ..setup import Setup
from ..sources import FileResolver


def declare(model: ModelInfo, setup: Setup, sources: FileResolver) -> ModelInfo:
    """Returns the model with its inputs as they are to be fed."""
    inputs = []
    for number, tensor in enumerate(model.inputs):
        if tensor.scale and not _has_own_type(tensor, setup, sources):
            tensor = replace(tensor, dtype="float32")
        if setup.data:  # only a dimension with a name takes its size from the first sample
            shape = [
                f"input{number}_axis{axis}" if size is None and (axis or setup.data.whole) else size
                for axis, size in enumerate(tensor.shape or [])
            ]
            tensor = replace(tensor, shape=shape)
        inputs.append(tensor)
    return replace(model, inputs=inputs)


def _has_own_type(tensor: TensorSpec, setup: Setup, sources: FileResolver) -> bool:
    """Tells whether an input comes from a file of the model's own integers. A raw file is taken for one."""
    if not (file := tensor.name in setup.inputs and setup.inputs[tensor.name].file):
        return False
    from ...formats import input_files  # late, since it imports numpy

    path = sources.locate(file)
    return is_raw(path) or sources.memoize(
        (path, "has the type", tensor.name, tensor.dtype),
        lambda: bool(getattr(input_files.read(path, tensor), "dtype", None) == tensor.dtype),
    )


def take_either_type(model: ModelInfo, prepared: Prepared) -> None:
    """Lets the samples of a quantised input hold real values or its own integers."""
    for tensor in model.inputs:
        if tensor.scale and prepared.inputs:
            prepared.inputs[tensor.name] |= {"dtype": "float32", "quantised": tensor.dtype}
