"""A run's inputs, as a loaded engine takes them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from ... import inputs
from ...faults import Fault
from ...recorder import Recorder, Tensor, format_shape
from ...sizes import byte_size
from ...wildcards import matching, merged, open_to
from .building import is_generated
from .library import VERSION
from .loaded_engine import LoadedEngine

if TYPE_CHECKING:
    from .settings import TensorRtSettings

_NARROWED = {("int64", "int32"), ("float64", "float32"), ("float32", "float16")}


def make_for_engine_file(
    loaded: LoadedEngine, settings: TensorRtSettings, recorder: Recorder
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Returns the inputs for an engine file, and what the spec says of each.

    Such an engine declares its inputs only once it is loaded.
    """
    for pattern in settings["inputs"]:
        if not any(matching(name, [pattern]) for name in loaded.inputs):
            raise Fault(f"inputs.{pattern}: the engine has no such input; it has {', '.join(loaded.inputs)}")
    given, specs = {}, {}
    for name, (least, dynamic) in loaded.min_shapes(settings["optimization_profile"]).items():
        spec = specs[name] = merged(name, open_to(name, settings["inputs"], loaded.inputs))
        full_spec = {"dtype": loaded.dtypes[name], "shape": least, **spec}
        shape = format_shape(full_spec["shape"])
        if name in loaded.gives_shape and "shape" in spec and "file" not in spec:  # as in trtexec, these are its values
            if len(spec["shape"]) != np.prod(least):
                raise Fault(f"input {name} gives a shape of {np.prod(least)} sizes, so it cannot be {shape}")
            given[name] = Tensor.from_numpy(np.array(spec["shape"], loaded.dtypes[name]).reshape(least))
            specs[name] = {"range": True}
            continue
        if dynamic and "shape" not in spec:
            recorder.warning("dim_defaulted", f"{name} has dynamic dimensions, so it is {shape}. Set it with --shape.")
        if not dynamic and full_spec["shape"] != least:
            raise Fault(f"input {name} is {shape}, but the engine takes {format_shape(least)}")
        if "file" in spec and "dtype" not in spec and name in loaded.packed:
            raise Fault(f"the engine takes {name} in a layout of its own, so a raw file is ambiguous; give a .npy file")
        given[name] = value = inputs.make(name, full_spec, settings["seed"])
        if len(value.data) != (size := byte_size(value.dtype, value.shape)):
            raise Fault(f"the file for {name} has {len(value.data):,} bytes, but {shape} of {value.dtype} is {size:,}")
    recorder.conditions(shapes={name: list(value.shape) for name, value in given.items()})
    return given, specs


def with_shape_values(
    loaded: LoadedEngine,
    given: dict[str, Tensor],
    specs: dict[str, Any],
    settings: TensorRtSettings,
    recorder: Recorder,
) -> dict[str, Tensor]:
    """Returns the inputs, with the engine's opt values for each one that gives a shape and has no values.

    Such an input cannot be random.
    """
    feed = dict(given)
    for name in (key for key in loaded.inputs if key in loaded.gives_shape and is_generated(specs[key])):
        count = int(np.prod(given[name].shape))
        if "build" in settings:
            values = settings["build"]["shapes"].get(name, [[1] * count] * 3)[1]
        else:
            values = loaded.opt_values(name, settings["optimization_profile"])
        if len(values) != count:  # before 10, the bindings give only the first
            raise Fault(
                f"input {name} gives a shape, whose sizes TensorRT {VERSION} does not tell; pass --shape {name}=..."
            )
        feed[name] = Tensor.from_numpy(np.array(values, given[name].dtype).reshape(given[name].shape))
        message = f"{name} gives a shape and has no values, so it is {format_shape(values)}."
        recorder.warning("dim_defaulted", f"{message} Set them with --shape {name}=...")
    return feed


def narrowed(name: str, value: Tensor, dtype: str) -> Tensor:
    """Converts an input to the engine's type, where that is a narrower one of the same kind."""
    if value.dtype == dtype:
        return value
    if (value.dtype, dtype) not in _NARROWED:
        raise Fault(f"input {name} holds {value.dtype} but the engine takes {dtype}; convert it with astype")
    wide = value.numpy()
    with np.errstate(over="ignore"):
        narrow = wide.astype(dtype)
    if not np.array_equal(*((wide, narrow) if dtype == "int32" else map(np.isfinite, (wide, narrow)))):
        raise Fault(f"input {name} has values beyond {dtype}, which is what TensorRT {VERSION} takes for it")
    return Tensor.from_numpy(narrow)
