"""A run's inputs, as a loaded engine takes them."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import inputs
from ..recorder import Fault, Recorder, Tensor, format_shape
from ..wildcards import matching, merged, open_to
from .trt_build import is_generated
from .trt_engine import Engine
from .trt_library import VERSION

_NARROWED = {("int64", "int32"), ("float64", "float32"), ("float32", "float16")}


def of_built(loaded: Engine, settings: dict[str, Any], recorder: Recorder) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """A built engine declares its inputs only once it is loaded. Returns them, and what the spec says of each."""
    for pattern in settings["inputs"]:
        if not any(matching(name, [pattern]) for name in loaded.inputs):
            raise Fault(f"inputs.{pattern}: the engine has no such input; it has {', '.join(loaded.inputs)}")
    given, said = {}, {}
    for name, (least, dynamic) in loaded.least_shapes(settings["optimization_profile"]).items():
        own = said[name] = merged(name, open_to(name, settings["inputs"], loaded.inputs))
        described = {"dtype": loaded.dtypes[name], "shape": least, **own}
        shape = format_shape(described["shape"])
        if name in loaded.gives_shape and "shape" in own and "file" not in own:  # as in trtexec, these are its values
            if len(own["shape"]) != np.prod(least):
                raise Fault(f"input {name} gives a shape of {np.prod(least)} sizes, so it cannot be {shape}")
            given[name] = inputs.from_array(np.array(own["shape"], loaded.dtypes[name]).reshape(least))
            said[name] = {"range": True}
            continue
        if dynamic and "shape" not in own:
            recorder.warning("dim_defaulted", f"{name} has dynamic dimensions, so it is {shape}. Set it with --shape.")
        if not dynamic and described["shape"] != least:
            raise Fault(f"input {name} is {shape}, but the engine takes {format_shape(least)}")
        if "file" in own and "dtype" not in own and name in loaded.packed:
            raise Fault(f"the engine takes {name} in a layout of its own, so a raw file is ambiguous; give a .npy file")
        given[name] = value = inputs.make(name, described, settings["seed"])
        if len(value.data) != (size := inputs.byte_size(value.dtype, value.shape)):
            raise Fault(f"the file for {name} has {len(value.data):,} bytes, but {shape} of {value.dtype} is {size:,}")
    recorder.conditions(shapes={name: list(value.shape) for name, value in given.items()})
    return given, said


def with_shape_values(
    loaded: Engine, given: dict[str, Tensor], said: dict[str, Any], settings: dict[str, Any], recorder: Recorder
) -> dict[str, Tensor]:
    """An input that gives a shape cannot be noise, so unless it was given it gets what the engine was tuned for."""
    found = dict(given)
    for name in (each for each in loaded.inputs if each in loaded.gives_shape and is_generated(said[each])):
        count = int(np.prod(given[name].shape))
        if "build" in settings:
            values = settings["build"]["shapes"].get(name, [[1] * count] * 3)[1]
        else:
            values = loaded.usual_values(name, settings["optimization_profile"])
        if len(values) != count:  # before 10, the bindings give only the first
            raise Fault(
                f"input {name} gives a shape, whose sizes TensorRT {VERSION} does not tell; pass --shape {name}=..."
            )
        found[name] = inputs.from_array(np.array(values, given[name].dtype).reshape(given[name].shape))
        told = f"{name} gives a shape and has no values, so it is {format_shape(values)}."
        recorder.warning("dim_defaulted", f"{told} Set them with --shape {name}=...")
    return found


def narrowed(name: str, value: Tensor, dtype: str) -> Tensor:
    """In the engine's type, where that is a narrower one of the same kind."""
    if value.dtype == dtype:
        return value
    if (value.dtype, dtype) not in _NARROWED:
        raise Fault(f"input {name} holds {value.dtype} but the engine takes {dtype}; convert it with astype")
    wide = inputs.to_array(value)
    with np.errstate(over="ignore"):
        narrow = wide.astype(dtype)
    if not np.array_equal(*((wide, narrow) if dtype == "int32" else map(np.isfinite, (wide, narrow)))):
        raise Fault(f"input {name} has values beyond {dtype}, which is what TensorRT {VERSION} takes for it")
    return inputs.from_array(narrow)
