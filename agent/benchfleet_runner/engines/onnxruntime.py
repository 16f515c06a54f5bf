"""The ONNX Runtime engine. Each pass has a session of its own, since profiling and dumping change what is run."""

from __future__ import annotations

import contextlib
import functools
import gc
import glob
import importlib
import os
import time
from typing import Any, Callable, Iterator

# numpy's BLAS threads would spin for a while after they start, and nothing here uses them.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["TIDL_RT_PERFSTATS"] = "1"  # without which TI's provider keeps no time stamps

import onnxruntime as ort

from .. import inputs, passes, timing
from ..cuda import devices
from ..recorder import Fault, Recorder, Tensor
from . import onnx_nodes, ort_profile, ort_tidl, ort_traces, ort_values

CPU, CUDA, TENSORRT = "CPUExecutionProvider", "CUDAExecutionProvider", "TensorrtExecutionProvider"
LEVELS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}


def probe() -> dict[str, Any]:
    providers = ort.get_available_providers()
    found = ort_tidl.probe(ort.__version__, providers)
    gpus = devices.usable() if CUDA in providers else {}
    site = os.path.dirname(os.path.dirname(ort.__file__))
    if CUDA not in providers and glob.glob(os.path.join(glob.escape(site), "onnxruntime_gpu-*.dist-info")):
        found["note"] = (
            "has no CUDA provider, since the package onnxruntime has overwritten onnxruntime-gpu: "
            "pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu"
        )
    offered = {"cpu": {}, **gpus, **found["devices"]}
    return {**found, "version": ort.__version__, "devices": offered, "features": ["ort_format"]}


def run(request: dict[str, Any], recorder: Recorder) -> None:
    settings = request["settings"]
    settings["threads"] = settings["threads"] or request["cores"]
    recorder.begin("load")
    recorder.conditions(engine_version=ort.__version__, threads=settings["threads"])
    provider = _find_provider(settings["provider"] or (CPU if request["device"] == "cpu" else CUDA))
    settings["provider"] = provider
    recorder.conditions(provider=provider)
    if request["device"].startswith("cuda"):
        settings["provider_options"]["device_id"] = str(devices.claim(request, recorder))
        _preload(provider)
    if provider == ort_tidl.PROVIDER:
        recorder.must_release()  # the C7x's firmware keeps a network until its session is destroyed
    feed, tensors = ort_values.make_feed(settings["inputs"], settings["seed"])
    inputs.record(tensors, recorder, always=settings["keep_inputs"])

    if provider not in (CPU, ort_tidl.PROVIDER):  # whose own stamps tell
        _try_out(settings, feed, recorder)
        gc.collect()
    iterations = _time(settings, feed, tensors, recorder)
    if settings["profile"]:
        gc.collect()  # the last pass's session, for which a device may have no room beside the next
        _profile(settings, feed, iterations, recorder)
    if "dump" in settings:
        gc.collect()
        recorder.begin("dump")
        (_dump_traces if provider == ort_tidl.PROVIDER else _dump)(settings, feed, recorder)


def _preload(provider: str) -> None:
    """Loads CUDA, cuDNN and TensorRT from NVIDIA's wheels, which are on no search path."""
    if hasattr(ort, "preload_dlls"):
        ort.preload_dlls()
    if provider == TENSORRT:
        with contextlib.suppress(ImportError):
            importlib.import_module("tensorrt_libs")


def _time(settings: dict[str, Any], feed: dict[str, Any], tensors: dict[str, Tensor], recorder: Recorder) -> int:
    started = time.perf_counter()
    session = open_session(settings["model"], settings)
    load_s = time.perf_counter() - started
    call = Call(session, feed, settings)
    if settings["provider"] in (CPU, ort_tidl.PROVIDER):
        recorder.metric("load_s", load_s, "s")
    else:
        with _inference_errors():
            call.step()  # in which a provider searches for kernels, or builds for the inputs' shapes
    recorder.conditions(call="run_with_iobinding" if call.binding else "run")
    with _inference_errors():
        stamps = ort_tidl.Stamps(session, call.step) if settings["provider"] == ort_tidl.PROVIDER else None
        with recorder.quiet("timing"):
            iterations = timing.measure(call.step, settings["timing"], recorder, stamps)
    if stamps:
        stamps.record(recorder)
    recorder.peak_memory()
    for name, tensor in call.outputs(_output_names(session)):
        recorder.tensor("output", name, tensor)
    if "data" in settings:  # by the very session that was timed
        from .. import data  # late: reading archives takes a tenth of a short run to load

        data.run(settings, tensors, functools.partial(_infer, session, settings), recorder)
    return iterations


def _infer(session: Any, settings: dict[str, Any], sample: dict[str, Tensor]) -> dict[str, Tensor]:
    with _inference_errors():
        call = Call(session, {name: inputs.to_array(tensor) for name, tensor in sample.items()}, settings)
        call.step()
    outputs = call.outputs(_output_names(session))
    return {name: each._replace(data=memoryview(bytes(each.data))) for name, each in outputs}  # they die with the call


def _profile(settings: dict[str, Any], feed: dict[str, Any], timed: int, recorder: Recorder) -> None:
    events = settings["nodes"] + 2
    if settings.get("repeats_nodes"):  # so only a trial tells how many events an inference makes
        path = _profiled(settings, feed, 1, 1, recorder)[0]
        events = ort_profile.count_events(path)
        if events > ort_profile.USUAL_EVENTS:
            ort_profile.record(path, 0, settings["model"], list(feed), recorder, 1)
            return
        os.remove(path)
        gc.collect()
    path, warmup, measured = _profiled(settings, feed, ort_profile.inferences_for(events), timed, recorder)
    ort_profile.record(path, warmup, settings["model"], list(feed), recorder, measured)


def _profiled(
    settings: dict[str, Any], feed: dict[str, Any], most: int, timed: int, recorder: Recorder
) -> tuple[str, int, int]:
    """Runs up to `most` inferences. Returns the profiler's file, and how many were warm-up and measured."""
    try:
        keep_graph = settings["provider"] in (CPU, CUDA) and not settings["model"].endswith(".ort")
        model = onnx_nodes.with_names(settings["model"]) if keep_graph else settings["model"]
        session = open_session(model, settings, profile=True, keep_graph=keep_graph)
    except Fault:  # an older release cannot save a graph of over 2 GB, and the times matter more
        ort_profile.drop_optimised_graph()
        session = open_session(settings["model"], settings, profile=True)
    step = Call(session, feed, settings).step
    with recorder.quiet("profile"), _inference_errors():
        warmup = passes.repeat(step, settings["timing"]["warmup_s"], min(1, most - 1), most // 4)
        room = min(timed, most - warmup)
        measured = passes.repeat(step, passes.PROFILE_S, min(room, 3), room)
    return session.end_profiling(), warmup, measured


def _dump_traces(settings: dict[str, Any], feed: dict[str, Any], recorder: Recorder) -> None:
    """The artifacts are for the model as it is, so it can be given no more outputs."""
    if ort_traces.nobody_would_write():
        why = "TI's log reader writes them, and is not running; start it with /opt/vision_apps/vision_apps_init.sh"
        recorder.warning("layers_missing", f"No traces were asked of the C7x: {why}.")
        return
    tracing = {**settings, "provider_options": {**settings["provider_options"], "debug_level": ort_traces.LEVEL}}
    batches = {len(value) for value in feed.values() if getattr(value, "ndim", 0)}
    with _inference_errors():
        call = Call(open_session(settings["model"], tracing), feed, settings)
        ort_traces.dump(call.step, settings["dump"], batches, recorder)


def _dump(settings: dict[str, Any], feed: dict[str, Any], recorder: Recorder) -> None:
    import shutil

    # Concatenated protobuf messages merge, so appending the extra outputs needs no ONNX library here.
    exposed = settings["model"] + ".exposed"
    with open(exposed, "wb") as out:
        for part in settings["model"], settings["dump"]["outputs"]:
            with open(part, "rb") as source:
                shutil.copyfileobj(source, out)
    session = open_session(exposed, settings)
    names, first = _output_names(session), settings["dump"]["first"]
    if not all(ort_values.bindable(port.type) for port in session.get_inputs()):
        raw = [port.name for port in session.get_outputs()[first:] if ort_values.is_raw(port.type)]
        recorder.missing_layers(raw, "ONNX Runtime cannot give their type for a model that takes text or sequences")
        names = [name for name in names if name not in raw]
    call = Call(session, feed, settings, names)
    with _inference_errors():
        call.step()
        for role, own in ("layer", names[first:]), ("dump_output", names[:first]):
            for name, tensor in call.outputs(own):
                recorder.tensor(role, name, tensor)


def open_session(model: str, settings: dict[str, Any], profile: bool = False, keep_graph: bool = False) -> Any:
    provider = settings["provider"]
    options = ort.SessionOptions()
    options.intra_op_num_threads = settings["threads"]  # always set: the default pool ignores CPU affinity
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, LEVELS[settings["optimization"]])
    options.enable_profiling = profile
    if keep_graph:  # which a provider that compiles its nodes would refuse
        ort_profile.keep_optimised_graph(options)
    providers = {provider: settings["provider_options"]}
    if provider == TENSORRT:  # so that it builds once, and the profile is of the engine that was timed
        cache = {"trt_engine_cache_enable": "True", "trt_engine_cache_path": f"{model}.engines"}
        providers[provider] = {**cache, **providers[provider]}
    if "device_id" in settings["provider_options"] and "tensorrt" in provider.lower():
        providers[CUDA] = {"device_id": providers[provider]["device_id"]}  # what TensorRT leaves stays on the GPU
    if provider == ort_tidl.PROVIDER:
        providers[CPU] = {}
    try:
        session = ort.InferenceSession(model, options, list(providers), list(providers.values()), enable_fallback=False)
    except Exception as error:
        raise _fault("ONNX Runtime cannot load the model", error) from error
    session.disable_fallback()  # older releases ignore the argument
    if provider not in session.get_providers():
        hint = ", such as the major version of libnvinfer that it was built for" if provider == TENSORRT else ""
        raise Fault(f"{provider} failed to start, so another would have run; the log says what is missing{hint}")
    return session


def _find_provider(wanted: str) -> str:
    available: list[str] = ort.get_available_providers()
    for provider in available:
        if provider.lower() == wanted.lower():
            return provider
    raise Fault(
        f"this ONNX Runtime has no {wanted}, only {', '.join(available)}; "
        "install a build that has it and name it as an environment in agent.toml"
    )


def _try_out(settings: dict[str, Any], feed: dict[str, Any], recorder: Recorder) -> None:
    """Times loading up to the first result, and checks where the nodes ran: a provider may take none, with no error."""
    started = time.perf_counter()
    trial = open_session(settings["model"], settings, profile=True)
    with _inference_errors():
        Call(trial, feed, settings).step()
    recorder.metric("load_s", time.perf_counter() - started, "s")
    ort_profile.check_placement(trial.end_profiling(), settings["provider"], recorder)


class Call:
    """One inference, ready to repeat: `step` runs it and `outputs` reads what the last one gave."""

    def __init__(
        self, session: Any, feed: dict[str, Any], settings: dict[str, Any], names: list[str] | None = None
    ) -> None:
        self._session, self._feed = session, feed
        self._names = names or _output_names(session)
        self._results: list[Any] = []
        self.binding: Any = None
        self.step: Callable[[], object] = self._run
        types = {port.name: port.type for port in session.get_outputs()}
        self._unreadable = [name for name in self._names if not ort_values.bindable(types[name])]
        self._bound = [name for name in self._names if ort_values.bindable(types[name])]
        # Only a binding gives the types that numpy lacks, and only `run` gives text and sequences.
        needs_run = self._unreadable and not any(ort_values.is_raw(types[name]) for name in self._names)
        can_bind = all(ort_values.bindable(port.type) for port in session.get_inputs())
        if needs_run or not can_bind or settings["provider"] == ort_tidl.PROVIDER:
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
            yield from ort_values.flatten(name, values[name])


def _output_names(session: Any) -> list[str]:
    return [output.name for output in session.get_outputs()]


def _inference_errors() -> contextlib.AbstractContextManager[None]:
    return passes.blaming("inference failed", _fault)


def _fault(what: str, error: Exception) -> Fault:
    text = " ".join(str(error).replace(os.getcwd(), ".").split())
    if "bad_alloc" in text or "Failed to allocate memory" in text:
        return Fault(f"the runner ran out of memory: {text}")
    hint = "; set inputs.NAME.range or inputs.NAME.file" if "out of data bounds" in text else ""
    return Fault(f"{what}: {text}{hint}")
