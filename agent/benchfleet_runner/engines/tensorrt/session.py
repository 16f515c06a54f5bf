"""The TensorRT engine's session."""

from __future__ import annotations

import functools
import hashlib
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable

from ... import inputs
from ...build_cache import BuildCache
from ...cuda import devices, loop
from ...cuda.session import CudaSession
from ...faults import Fault
from ...recorder import Recorder, Tensor
from ...session import Layer, Tensors
from . import build_process, building, engine_inputs
from .builder_config import Target
from .building import SerializedEngine
from .library import API, VERSION, explained, load_plugins
from .loaded_engine import LoadedEngine, Profiler

if TYPE_CHECKING:
    from .settings import TensorRtSettings


class TensorRtSession(CudaSession):
    """An engine that is built here, or came built, on a GPU or a DLA."""

    settings: TensorRtSettings
    why_not_dumped = "TensorRT folded them, or cannot output their kind"

    def start(self) -> None:
        """Builds the engine, or takes it from the cache."""
        request, settings = self.request, self.settings
        self.recorder.conditions(engine_version=VERSION)
        self._ordinal = ordinal = devices.claim(request, self.recorder)
        plugins = load_plugins(settings["plugins"], request["plugins"])
        kind, _, core = self.device.partition(":")
        hashes = tuple(
            hashlib.sha256(Path(path).read_bytes()).hexdigest() if os.path.isfile(path) else path for path in plugins
        )
        self._dla = int(core) if kind == "dla" else None
        if "build" in settings:
            self._given = inputs.make_all(settings["inputs"], settings["seed"])
            target = Target(devices.devices()[f"cuda:{ordinal}"], self._dla, hashes)
            make = functools.partial(build_process.build_in_child, request, ordinal)
            obtain = functools.partial(
                building.obtain, settings, self._given, target, BuildCache(request["cache"], self.recorder), make
            )
            self._plan = obtain()
            if "dump" in settings:  # now, while the time limit is the one for building
                self._dump_plan = obtain(dump=True)
            self.recorder.conditions(engine_cached=self._plan.build_s is None)
        else:
            self._plan = SerializedEngine(Path(settings["model"]).read_bytes())
        _record_plan(self._plan, settings, self.recorder)
        self._driver = self.open_driver(ordinal)
        self._index = settings["optimization_profile"]
        self._untimed: Any = None

    def load(self) -> None:
        self._loaded = self._deserialize(self._plan)

    def _deserialize(self, plan: SerializedEngine) -> LoadedEngine:
        return LoadedEngine(plan.data, self.settings, self._ordinal, self._dla, self._driver)

    def inputs(self) -> Tensors:
        """Returns the inputs, which for an engine that came built can be made only once it is loaded."""
        loaded, settings, recorder = self._loaded, self.settings, self.recorder
        if "build" in settings:
            given, specs = self._given, settings["inputs"]
        else:
            given, specs = engine_inputs.make_for_engine_file(loaded, settings, recorder)
            if loaded.name == building.SPEED_ONLY:
                recorder.warning(
                    "speed_only", "The engine was built with made-up int8 scales, so its outputs mean nothing."
                )
        given = engine_inputs.with_shape_values(loaded, given, specs, settings, recorder)
        inputs.record(given, recorder, always=settings["keep_inputs"])
        return given

    def _typed(self, values: Tensors) -> Tensors:
        loaded = self._loaded
        return {name: engine_inputs.narrowed(name, values[name], loaded.dtypes[name]) for name in loaded.inputs}

    def host_inputs(self, inputs: Tensors) -> Tensors:
        return self._feed

    def query(self, set_number: int, stream: Any) -> Any:
        """Makes a query. Before 10, an engine that was built here has its profiles once for each stream set."""
        offset = set_number * self._profile_count if len(self._profiles) > self._profile_count else 0
        return self._loaded.query(self._feed, self._index + offset, set_number, stream)

    def measure(self, inputs: Tensors) -> int:
        loaded, settings, recorder = self._loaded, self.settings, self.recorder
        self._feed = loaded.pack(self._typed(inputs), self._index)
        self._profiles = profiles = loaded.profiles()
        self._profile_count = len(settings["build"].get("profiles") or [0]) if "build" in settings else len(profiles)
        iterations = super().measure(inputs)
        recorder.metric("context_memory_mib", loaded.context_memory() / 2**20, "MiB")
        recorder.file("layers", loaded.layers().encode())
        recorder.file("profiles", json.dumps(profiles[: self._profile_count]).encode())
        if "nodes" in settings and API < (8, 6):  # whose inspector does not name them
            recorder.file("nodes", Path(settings["nodes"]).read_bytes())
        return iterations

    def outputs(self) -> Tensors:
        return self._loaded.unpack(self.last_outputs)

    def infer(self, inputs: Tensors) -> Tensors:
        self._untimed = self._untimed or loop.run_once(self._driver, self.query, self._feed)
        packed = self._loaded.pack(self._typed(inputs), self._index)
        return self._loaded.unpack(self._untimed.free[0].infer(packed))

    def profile(self, inputs: Tensors) -> Callable[[], list[Layer]]:
        stream_set = loop.run_once(self._driver, self.query, self._feed)
        profiler = Profiler(self._loaded.contexts[0])

        def step() -> list[Layer]:
            stream_set.free[0].submit(transfers=False)
            self._driver.finish(stream_set.compute)
            return [Layer(name, round(ms * 1e6)) for name, ms in profiler.take()]

        return step

    def dump(self, inputs: Tensors) -> list[tuple[str, Tensor]]:
        self._untimed = None
        self._loaded.contexts.clear()
        outputs = [name for name in self._loaded.dtypes if name not in self._loaded.inputs]
        loaded = self._deserialize(self._dump_plan)
        feed = loaded.pack(self._typed(inputs), self._index)
        stream_set = loop.run_once(self._driver, functools.partial(loaded.query, feed, self._index), feed)
        values = loaded.unpack(stream_set.results())
        return [(name, values[name]) for name in [*self.layers(), *outputs] if name in values]

    def fault(self, what: str, error: Exception) -> Fault:
        return explained(what, error)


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
