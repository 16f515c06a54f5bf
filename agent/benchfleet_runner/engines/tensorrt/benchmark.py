"""The TensorRT engine's passes."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import time
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ... import data, inputs, passes
from ...build_cache import BuildCache
from ...cuda import devices, loop
from ...cuda.driver import open_driver
from ...recorder import Recorder, Tensor
from . import build_process, building, engine_inputs
from .builder_config import Target
from .building import SerializedEngine
from .library import API, VERSION, explained, load_plugins
from .loaded_engine import LoadedEngine, Profiler

if TYPE_CHECKING:
    from ...request import Request
    from .settings import TensorRtSettings


def run(request: Request, recorder: Recorder) -> None:
    settings: TensorRtSettings = request["settings"]
    recorder.conditions(engine_version=VERSION)
    ordinal = devices.claim(request, recorder)
    with passes.translate_errors("inference failed", explained):
        plugins = load_plugins(settings["plugins"], request["plugins"])
        kind, _, core = request["device"].partition(":")
        hashes = tuple(
            hashlib.sha256(Path(path).read_bytes()).hexdigest() if os.path.isfile(path) else path for path in plugins
        )
        target = Target(devices.devices()[f"cuda:{ordinal}"], int(core) if kind == "dla" else None, hashes)
        given, dump_plan = {}, None
        if "build" in settings:
            given = {name: inputs.make(name, spec, settings["seed"]) for name, spec in settings["inputs"].items()}
            make = functools.partial(build_process.build_in_child, request, ordinal)
            plan = building.obtain(settings, given, target, BuildCache(request["cache"]), make)
            if "dump" in settings:  # now, while the time limit is the one for building
                dump_plan = building.obtain(settings, given, target, BuildCache(request["cache"]), make, dump=True)
            recorder.conditions(engine_cached=plan.build_s is None)
        else:
            plan = SerializedEngine(Path(settings["model"]).read_bytes())
        _record_plan(plan, settings, recorder)
        with contextlib.closing(open_driver(settings, ordinal)) as driver:
            started = time.perf_counter()
            loaded = LoadedEngine(plan.data, settings, ordinal, target.dla, driver)
            recorder.metric("load_s", time.perf_counter() - started, "s")
            feed = _passes(loaded, given, settings, recorder)
            if dump_plan:
                recorder.begin("dump")
                loaded.contexts.clear()
                outputs = [name for name in loaded.dtypes if name not in loaded.inputs]
                _dump(
                    LoadedEngine(dump_plan.data, settings, ordinal, target.dla, driver),
                    feed,
                    settings,
                    outputs,
                    recorder,
                )


def _passes(
    loaded: LoadedEngine, given: dict[str, Tensor], settings: TensorRtSettings, recorder: Recorder
) -> dict[str, Tensor]:
    """Runs every pass but the dump. Returns the inputs in the engine's types."""
    driver = loaded.driver
    index = settings["optimization_profile"]
    specs = settings["inputs"]
    if "build" not in settings:
        given, specs = engine_inputs.make_for_engine_file(loaded, settings, recorder)
        if loaded.name == building.SPEED_ONLY:
            recorder.warning(
                "speed_only", "The engine was built with made-up int8 scales, so its outputs mean nothing."
            )
    given = engine_inputs.with_shape_values(loaded, given, specs, settings, recorder)
    inputs.record(given, recorder, always=settings["keep_inputs"])

    def typed(values: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: engine_inputs.narrowed(name, values[name], loaded.dtypes[name]) for name in loaded.inputs}

    feed = loaded.pack(typed(given), index)
    profiles = loaded.profiles()
    profile_count = len(settings["build"].get("profiles") or [0]) if "build" in settings else len(profiles)

    def make_query(set_number: int, stream: Any) -> Any:
        """Makes a query. Before 10, an engine that was built here has its profiles once for each stream set."""
        offset = set_number * profile_count if len(profiles) > profile_count else 0
        return loaded.query(feed, index + offset, set_number, stream)

    iterations, outputs = loop.measure(driver, make_query, feed, settings, recorder)
    recorder.peak_memory()
    recorder.metric("context_memory_mib", loaded.context_memory() / 2**20, "MiB")
    for name, tensor in loaded.unpack(outputs).items():
        recorder.tensor("output", name, tensor)
    if "data" in settings:
        slot = loop.run_once(driver, make_query, feed).free[0]

        def infer(sample: dict[str, Tensor]) -> dict[str, Tensor]:
            with passes.translate_errors("inference failed", explained):
                return loaded.unpack(slot.infer(loaded.pack(typed(sample), index)))

        data.run(settings, given, infer, recorder)
    recorder.file("layers", loaded.layers().encode())
    recorder.file("profiles", json.dumps(profiles[:profile_count]).encode())
    if "nodes" in settings and API < (8, 6):  # whose inspector does not name them
        recorder.file("nodes", Path(settings["nodes"]).read_bytes())
    if settings["profile"]:
        _profile(loaded, loop.run_once(driver, make_query, feed), iterations, recorder)
    return typed(given)


def _record_plan(plan: SerializedEngine, settings: TensorRtSettings, recorder: Recorder) -> None:
    recorder.conditions(engine_sha256=hashlib.sha256(plan.data).hexdigest())
    recorder.metric("engine_size_mib", len(plan.data) / 2**20, "MiB")
    if plan.build_s is not None:
        recorder.metric("build_s", plan.build_s, "s")
    if plan.ignored_timings:
        message = "The timing cache is not from this TensorRT version and GPU, so the build started a new one."
        recorder.warning("timing_cache_ignored", message)
    if settings["keep_engine"]:
        recorder.file("engine", plan.data)
    if plan.timing_cache and settings["build"]["timing_cache"] is not True:
        recorder.file("timing_cache", plan.timing_cache)


def _profile(loaded: LoadedEngine, stream_set: Any, iterations: int, recorder: Recorder) -> None:
    profiler = Profiler(loaded.contexts[0])
    rows: list[dict[tuple[str, int], int]] = []

    def step() -> None:
        slot = stream_set.free[0]
        slot.submit(transfers=False)
        loaded.driver.finish(stream_set.compute)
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


def _dump(
    loaded: LoadedEngine, given: dict[str, Tensor], settings: TensorRtSettings, outputs: list[str], recorder: Recorder
) -> None:
    index = settings["optimization_profile"]
    wanted = settings["dump"]
    feed = loaded.pack(given, index)
    values = loaded.unpack(loop.run_once(loaded.driver, functools.partial(loaded.query, feed, index), feed).results())
    for role, names in ("layer", wanted), ("dump_output", outputs):
        for name in names:
            if name in values:
                recorder.tensor(role, name, values[name])
    missing = [name for name in wanted if name not in values]
    recorder.missing_layers(missing, "TensorRT folded them, or cannot output their kind")
