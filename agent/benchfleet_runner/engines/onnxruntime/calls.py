"""Opens an ONNX Runtime session, and prepares an inference in it."""

from __future__ import annotations

import functools
import os
from typing import TYPE_CHECKING, Any, Callable, Iterator

import onnxruntime as ort

from ...faults import Fault
from ...recorder import Tensor
from . import conversion, profiler, tidl_provider
from .profiler import CPU, CUDA, TENSORRT

if TYPE_CHECKING:
    from .settings import OrtSettings

LEVELS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}


def open_session(model: str, settings: OrtSettings, profile: bool = False, keep_graph: bool = False) -> Any:
    """Opens a session on the run's provider, and raises if another would run in its place."""
    provider = settings["provider"]
    options = ort.SessionOptions()
    options.intra_op_num_threads = settings["threads"]  # always set: the default pool ignores CPU affinity
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, LEVELS[settings["optimization"]])
    options.enable_profiling = profile
    if profile and "generate" in settings:  # the default name has only the second in it, and there are several graphs
        options.profile_file_prefix = model
    if keep_graph:  # which a provider that compiles its nodes would refuse
        profiler.keep_optimised_graph(options)
    providers = {provider: settings["provider_options"]}
    if provider == TENSORRT:  # so that it builds once, and the profile is of the engine that was timed
        cache = {"trt_engine_cache_enable": "True", "trt_engine_cache_path": f"{model}.engines"}
        providers[provider] = {**cache, **providers[provider]}
    if "device_id" in settings["provider_options"] and "tensorrt" in provider.lower():
        providers[CUDA] = {"device_id": providers[provider]["device_id"]}  # what TensorRT leaves stays on the GPU
    if provider == tidl_provider.PROVIDER:
        providers[CPU] = {}
    try:
        session = ort.InferenceSession(model, options, list(providers), list(providers.values()), enable_fallback=False)
    except Exception as error:
        raise fault("ONNX Runtime cannot load the model", error) from error
    session.disable_fallback()  # older releases ignore the argument
    if provider not in session.get_providers():
        hint = ", such as the major version of libnvinfer that it was built for" if provider == TENSORRT else ""
        raise Fault(f"{provider} failed to start, so another would have run; the log says what is missing{hint}")
    return session


class Call:
    """One inference, ready to repeat: `step` runs it and `outputs` reads what the last one gave."""

    def __init__(
        self, session: Any, feed: dict[str, Any], settings: OrtSettings, names: list[str] | None = None
    ) -> None:
        self._session, self._feed = session, feed
        self._names = names or output_names(session)
        self._results: list[Any] = []
        self.binding: Any = None
        self.step: Callable[[], object] = self._run
        types = {spec.name: spec.type for spec in session.get_outputs()}
        self._unreadable = [name for name in self._names if not conversion.bindable(types[name])]
        self._bound = [name for name in self._names if conversion.bindable(types[name])]
        # Only a binding gives the types that numpy lacks, and only `run` gives text and sequences.
        needs_run = self._unreadable and not any(conversion.is_raw(types[name]) for name in self._names)
        can_bind = all(conversion.bindable(spec.type) for spec in session.get_inputs())
        if needs_run or not can_bind or settings["provider"] == tidl_provider.PROVIDER:
            return  # TI's stamps are taken in `run`
        self.binding = session.io_binding()
        self._bind()
        if settings["provider"] == CPU and not settings["random"] and not self._unreadable:
            self.step = functools.partial(session.run_with_iobinding, self.binding)
        else:
            self.step = self._bind_and_run

    def _bind(self) -> None:
        for name, value in self._feed.items():
            if isinstance(value, ort.OrtValue):
                self.binding.bind_ortvalue_input(name, value)
            else:
                self.binding.bind_cpu_input(name, value)
        for name in self._bound:
            self.binding.bind_output(name)

    def _bind_and_run(self) -> None:
        # Binding is what copies inputs to an accelerator, and what lets an output change shape between calls.
        self._bind()
        self._session.run_with_iobinding(self.binding)
        self.binding.synchronize_outputs()

    def _run(self) -> None:
        self._results = self._session.run(self._names, self._feed)

    def outputs(self, names: list[str]) -> Iterator[tuple[str, Tensor]]:
        values = dict(zip(self._bound, self.binding.get_outputs()) if self.binding else zip(self._names, self._results))
        if self.binding and (again := [name for name in names if name in self._unreadable]):
            values.update(zip(again, self._session.run(again, self._feed)))
        for name in names:
            yield from conversion.flatten(name, values[name])


def output_names(session: Any) -> list[str]:
    return [output.name for output in session.get_outputs()]


def fault(what: str, error: Exception) -> Fault:
    text = " ".join(str(error).replace(os.getcwd(), ".").split())
    if "bad_alloc" in text or "Failed to allocate memory" in text:
        return Fault(f"the runner ran out of memory: {text}")
    hint = "; set inputs.NAME.range or inputs.NAME.file" if "out of data bounds" in text else ""
    return Fault(f"{what}: {text}{hint}")
