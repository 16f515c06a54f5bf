"""ONNX Runtime's session. Each pass opens the model again, since profiling and dumping change what is run."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
from typing import TYPE_CHECKING, Any, Callable, Iterator

import onnxruntime as ort

from ... import inputs, onnx_nodes, passes, profiling
from ...cuda import devices
from ...faults import Fault
from ...recorder import Recorder, Tensor
from ...session import Graph, Session, Tensors
from . import conversion, profiler, tidl_provider, tidl_traces
from .calls import Call, fault, open_session, output_names
from .graph import OrtGraph
from .profiler import CPU, CUDA, TENSORRT

if TYPE_CHECKING:
    from .settings import OrtSettings


class OrtSession(Session):
    """An ONNX model on one execution provider."""

    settings: OrtSettings
    _session: Any
    _call: Any

    def start(self) -> None:
        settings, recorder = self.settings, self.recorder
        settings["threads"] = settings["threads"] or self.request["cores"]
        recorder.conditions(engine_version=ort.__version__, threads=settings["threads"])
        provider = settings["provider"] = _find_provider(
            settings["provider"] or (CPU if self.device == "cpu" else CUDA)
        )
        recorder.conditions(provider=provider)
        if self.device.startswith("cuda"):
            settings["provider_options"]["device_id"] = str(devices.claim(self.request, recorder))
            _preload(provider)
        self._on_c7x = provider == tidl_provider.PROVIDER
        if self._on_c7x:
            recorder.must_release()  # the C7x's firmware keeps a network until its session is destroyed
        # A provider may take no node, with no error. On a C7x, TI's time stamps tell where the nodes ran.
        self._needs_trial = provider != CPU and not self._on_c7x
        self._feed, self._tensors = conversion.make_feed(settings["inputs"], settings["seed"])
        inputs.record(self._tensors, recorder, always=settings["keep_inputs"])

    def load(self) -> None:
        """Opens the model. On an accelerator that is a trial, which lasts up to its first result."""
        self._session = open_session(self.settings["model"], self.settings, profile=self._needs_trial)
        if self._needs_trial:
            with passes.translate_errors(passes.INFERENCE, fault):
                Call(self._session, self._feed, self.settings).step()

    def load_graphs(self, files: list[str], trial: Callable[[dict[str, Graph]], None]) -> dict[str, Graph]:
        """Opens each graph. On an accelerator it first checks where their nodes run, and lets it choose its kernels."""
        settings = self.settings
        on_gpu = self.device.startswith("cuda")
        device = ("cuda", int(settings["provider_options"]["device_id"])) if on_gpu else ("cpu", 0)

        def opened(profile: bool) -> dict[str, Any]:
            graphs: dict[str, Any] = {file: OrtGraph(open_session(file, settings, profile), device) for file in files}
            if self._needs_trial:
                with passes.translate_errors(passes.INFERENCE, fault):
                    trial(graphs)
            return graphs

        if self._needs_trial:
            paths = [graph.session.end_profiling() for graph in opened(profile=True).values()]
            for path in paths if settings["generate"]["new_tokens"] > 1 else paths[:1]:  # the last may not have run
                profiler.check_placement(path, settings["provider"], self.recorder)
            gc.collect()
        return opened(profile=False)

    def _unload(self) -> None:
        """Frees the last pass's session, for which a device may have no room beside the next."""
        self._session = self._call = self.timers = None
        gc.collect()

    def inputs(self) -> Tensors:
        return self._tensors

    def bind(self, inputs: Tensors) -> Callable[[], object]:
        """Binds the run's own feed, which unlike `inputs` can have sequences and optionals."""
        if self._needs_trial:
            profiler.check_placement(self._session.end_profiling(), self.settings["provider"], self.recorder)
            self._unload()
            self._session = open_session(self.settings["model"], self.settings)
        self._call = Call(self._session, self._feed, self.settings)
        if self._needs_trial:
            self._call.step()  # in which a provider searches for kernels, or builds for the inputs' shapes
        self.recorder.conditions(call="run_with_iobinding" if self._call.binding else "run")
        if self._on_c7x:
            self.timers = tidl_provider.Stamps(self._session, self._call.step)
        step: Callable[[], object] = self._call.step
        return step

    def measure(self, inputs: Tensors) -> int:
        iterations = super().measure(inputs)
        if isinstance(self.timers, tidl_provider.Stamps):
            self.timers.record(self.recorder)
        return iterations

    def outputs(self) -> Tensors:
        return dict(self._call.outputs(output_names(self._session)))

    def infer(self, inputs: Tensors) -> Tensors:
        self._call = Call(self._session, {name: tensor.numpy() for name, tensor in inputs.items()}, self.settings)
        self._call.step()
        return self.outputs()

    def measure_layers(self, inputs: Tensors, iterations: int) -> None:
        self._unload()
        profile(self.settings, self._feed, iterations, self.recorder)

    def layers(self) -> list[str]:
        return []  # they are in a file, and ONNX Runtime fails if it lacks one

    def dump(self, inputs: Tensors) -> Iterator[tuple[str, Tensor]]:
        self._unload()
        if self._on_c7x:
            _dump_traces(self.settings, self._feed, self.recorder)
        else:
            yield from _dump(self.settings, self._feed, self.recorder)

    def fault(self, what: str, error: Exception) -> Fault:
        return fault(what, error)


def _preload(provider: str) -> None:
    """Loads CUDA, cuDNN and TensorRT from NVIDIA's wheels, which are on no search path."""
    if hasattr(ort, "preload_dlls"):
        ort.preload_dlls()
    if provider == TENSORRT:
        with contextlib.suppress(ImportError):
            importlib.import_module("tensorrt_libs")


def profile(settings: OrtSettings, feed: dict[str, Any], timed: int, recorder: Recorder) -> None:
    """Runs the profile pass, for as many inferences as the profiler has room for."""
    events = settings["nodes"] + 2
    if settings.get("repeats_nodes"):  # so only a trial tells how many events an inference makes
        path = _profiled(settings, feed, 1, 1, recorder)[0]
        events = profiler.count_events(path)
        if events > profiler.USUAL_EVENTS:
            profiler.record(path, 0, settings["model"], list(feed), recorder, 1)
            return
        os.remove(path)
        gc.collect()
    path, warmup, measured = _profiled(settings, feed, profiler.inferences_for(events), timed, recorder)
    profiler.record(path, warmup, settings["model"], list(feed), recorder, measured)


def _profiled(
    settings: OrtSettings, feed: dict[str, Any], most: int, timed: int, recorder: Recorder
) -> tuple[str, int, int]:
    """Runs up to `most` inferences. Returns the profiler's file, and how many were warm-up and measured."""
    try:
        keep_graph = settings["provider"] in (CPU, CUDA) and not settings["model"].endswith(".ort")
        model = onnx_nodes.with_names(settings["model"]) if keep_graph else settings["model"]
        session = open_session(model, settings, profile=True, keep_graph=keep_graph)
    except Fault:  # an older release cannot save a graph of over 2 GB, and the times matter more
        profiler.drop_optimised_graph()
        session = open_session(settings["model"], settings, profile=True)
    step = Call(session, feed, settings).step
    with recorder.quiet("profile"):
        warmup = profiling.repeat(step, settings["timing"]["warmup_s"], min(1, most - 1), most // 4)
        room = min(timed, most - warmup)
        measured = profiling.repeat(step, profiling.PROFILE_S, min(room, 3), room)
    return session.end_profiling(), warmup, measured


def _dump_traces(settings: OrtSettings, feed: dict[str, Any], recorder: Recorder) -> None:
    """Dumps layers by TI's traces. The artifacts are for the model as it is, so it can be given no more outputs."""
    if tidl_traces.log_reader_is_stopped():
        reason = "TI's log reader writes them, and is not running; start it with /opt/vision_apps/vision_apps_init.sh"
        recorder.warning("layers_missing", f"No traces were asked of the C7x: {reason}.")
        return
    tracing: OrtSettings = {
        **settings,
        "provider_options": {**settings["provider_options"], "debug_level": tidl_traces.LEVEL},
    }
    batches = {len(value) for value in feed.values() if getattr(value, "ndim", 0)}
    call = Call(open_session(settings["model"], tracing), feed, settings)
    tidl_traces.dump(call.step, settings["dump"], batches, recorder)


def _dump(settings: OrtSettings, feed: dict[str, Any], recorder: Recorder) -> Iterator[tuple[str, Tensor]]:
    """Dumps layers by running a copy of the model that has them as outputs."""
    import shutil

    # Concatenated protobuf messages merge, so appending the extra outputs needs no ONNX library here.
    exposed = settings["model"] + ".exposed"
    with open(exposed, "wb") as out:
        for part in settings["model"], settings["dump"]["outputs"]:
            with open(part, "rb") as source:
                shutil.copyfileobj(source, out)
    session = open_session(exposed, settings)
    names, first = output_names(session), settings["dump"]["first"]
    if not all(conversion.bindable(spec.type) for spec in session.get_inputs()):
        raw = [spec.name for spec in session.get_outputs()[first:] if conversion.is_raw(spec.type)]
        recorder.missing_layers(raw, "ONNX Runtime cannot give their type for a model that takes text or sequences")
        names = [name for name in names if name not in raw]
    call = Call(session, feed, settings, names)
    call.step()
    yield from call.outputs(names[first:] + names[:first])


def _find_provider(wanted: str) -> str:
    available: list[str] = ort.get_available_providers()
    for provider in available:
        if provider.lower() == wanted.lower():
            return provider
    raise Fault(
        f"this ONNX Runtime has no {wanted}, only {', '.join(available)}; "
        "install a build that has it and name it as an environment in agent.toml"
    )
