"""The TensorRT engine's passes."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from .. import data, inputs, passes
from ..built import Built
from ..cuda import devices, loop
from ..cuda.driver import Driver, fault, open_driver
from ..recorder import Fault, Recorder, Tensor, format_shape
from . import trt_build
from .trt_build import Plan, Target
from .trt_engine import Engine, Profiler
from .trt_library import API, VERSION, load_plugins

_NARROWED = {("int64", "int32"), ("float64", "float32")}  # what TensorRT does to types that it lacks


def run(request: dict[str, Any], recorder: Recorder) -> None:
    settings = request["settings"]
    recorder.conditions(engine_version=VERSION)
    ordinal = devices.claim(request, recorder)
    with contextlib.closing(open_driver(settings, ordinal)) as driver, passes.blaming("inference failed", fault):
        plugins = load_plugins(settings["plugins"], request["plugins"])
        kind, _, core = request["device"].partition(":")
        hashes = tuple(
            hashlib.sha256(Path(path).read_bytes()).hexdigest() if os.path.isfile(path) else path for path in plugins
        )
        target = Target(devices.devices()[f"cuda:{ordinal}"], int(core) if kind == "dla" else None, hashes)
        _passes(settings, target, Built(request["cache"]), driver, recorder)


def _passes(settings: dict[str, Any], target: Target, cache: Built, driver: Driver, recorder: Recorder) -> None:
    exposing = None
    if "build" in settings:
        given = {name: inputs.make(name, described, settings["seed"]) for name, described in settings["inputs"].items()}
        plan = trt_build.obtain(settings, given, target, cache)
        if "dump" in settings:  # now, while the time limit is the one for building
            exposing = trt_build.obtain(settings, given, target, cache, dump=True)
        recorder.conditions(engine_cached=plan.build_s is None)
    else:
        plan = Plan(Path(settings["model"]).read_bytes())
    _record_plan(plan, settings, recorder)

    started = time.perf_counter()
    loaded = Engine(plan.data, target.dla, driver)
    recorder.metric("load_s", time.perf_counter() - started, "s")
    recorder.metric("context_memory_mib", loaded.context_memory() / 2**20, "MiB")
    if "build" not in settings:
        given = _fit_inputs(loaded, settings, recorder)
    inputs.record(given, recorder, always=settings["keep_inputs"])
    feed = {name: _narrow(name, given[name], loaded.dtypes[name]) for name in loaded.inputs}

    def make_query(lane: int, stream: Any) -> Any:
        own = lane if trt_build.profile_copies(settings) > 1 else 0
        return loaded.query(feed, settings["optimization_profile"] + own, lane, stream)

    iterations, outputs = loop.measure(driver, make_query, feed, settings, recorder)
    recorder.peak_memory()
    for name, tensor in outputs.items():
        recorder.tensor("output", name, tensor)
    if "data" in settings:
        slot = loop.run_once(driver, make_query, feed).free[0]

        def infer(sample: dict[str, Tensor]) -> dict[str, Tensor]:
            with passes.blaming("inference failed", fault):
                return slot.infer({name: _narrow(name, sample[name], loaded.dtypes[name]) for name in feed})

        data.run(settings, given, infer, recorder)
    recorder.file("layers", loaded.layers().encode())
    if "nodes" in settings and API < (8, 6):  # whose inspector does not name them
        recorder.file("nodes", Path(settings["nodes"]).read_bytes())
    if settings["profile"]:
        _profile(loaded, loop.run_once(driver, make_query, feed), iterations, recorder)
    if exposing:
        recorder.begin("dump")
        loaded.contexts.clear()
        _dump(Engine(exposing.data, target.dla, driver), feed, settings["dump"], list(outputs), recorder)


def _record_plan(plan: Plan, settings: dict[str, Any], recorder: Recorder) -> None:
    recorder.conditions(engine_sha256=hashlib.sha256(plan.data).hexdigest())
    recorder.metric("engine_size_mib", len(plan.data) / 2**20, "MiB")
    if plan.build_s is not None:
        recorder.metric("build_s", plan.build_s, "s")
    if settings["keep_engine"]:
        recorder.file("engine", plan.data)
    if plan.timing_cache and settings["build"]["timing_cache"] is not True:
        recorder.file("timing_cache", plan.timing_cache)


def _fit_inputs(loaded: Engine, settings: dict[str, Any], recorder: Recorder) -> dict[str, Tensor]:
    """A built engine declares its inputs only once it is loaded."""
    for name in settings["inputs"].keys() - set(loaded.inputs):
        raise Fault(f"inputs.{name}: the engine has no such input; it has {', '.join(loaded.inputs)}")
    given = {}
    for name, (least, dynamic) in loaded.least_shapes(settings["optimization_profile"]).items():
        described = {"dtype": loaded.dtypes[name], "shape": least, **settings["inputs"].get(name, {})}
        shape = format_shape(described["shape"])
        if dynamic and "shape" not in settings["inputs"].get(name, {}):
            recorder.warning("dim_defaulted", f"{name} has dynamic dimensions, so it is {shape}. Set it with --shape.")
        if not dynamic and described["shape"] != least:
            raise Fault(f"input {name} is {shape}, but the engine takes {format_shape(least)}")
        given[name] = value = inputs.make(name, described, settings["seed"])
        if len(value.data) != (size := inputs.byte_size(value.dtype, value.shape)):
            raise Fault(f"the file for {name} has {len(value.data):,} bytes, but {shape} of {value.dtype} is {size:,}")
    recorder.conditions(shapes={name: list(value.shape) for name, value in given.items()})
    return given


def _narrow(name: str, value: Tensor, dtype: str) -> Tensor:
    if value.dtype == dtype:
        return value
    if (value.dtype, dtype) not in _NARROWED:
        raise Fault(f"input {name} holds {value.dtype} but the engine takes {dtype}; convert it with astype")
    wide = inputs.to_array(value)
    narrow = wide.astype(dtype)
    if dtype == "int32" and not np.array_equal(wide, narrow):
        raise Fault(f"input {name} has values beyond int32, which is all that TensorRT {VERSION} takes")
    return inputs.from_array(narrow)


def _profile(loaded: Engine, lane: Any, iterations: int, recorder: Recorder) -> None:
    profiler = Profiler(loaded.contexts[0])
    rows: list[dict[tuple[str, int], int]] = []

    def step() -> None:
        slot = lane.free[0]
        slot.submit(transfers=False)
        loaded.driver.finish(lane.compute)
        seen: Counter[str] = Counter()  # layers can share a name, and one in a loop runs many times
        rows.append({})
        for name, ms in profiler.take():
            seen[name] += 1
            rows[-1][name, seen[name]] = round(ms * 1e6)

    with recorder.quiet("profile"):
        step()
        passes.repeat(step, passes.PROFILE_S, min(iterations, 3), min(iterations, passes.PROFILE_ROWS))
    layers = dict.fromkeys(key for row in rows for key in row)
    passes.record_profile([({"name": key[0]}, [row.get(key, 0) for row in rows[1:]]) for key in layers], recorder)


def _dump(loaded: Engine, feed: dict[str, Tensor], chosen: list[str], outputs: list[str], recorder: Recorder) -> None:
    values = loop.run_once(loaded.driver, functools.partial(loaded.query, feed, 0), feed).results()
    for role, names in ("layer", chosen), ("dump_output", outputs):
        for name in names:
            if name in values:
                recorder.tensor(role, name, values[name])
    missing = [name for name in chosen if name not in values]
    recorder.missing_layers(missing, "TensorRT folded them, or cannot output their kind")
