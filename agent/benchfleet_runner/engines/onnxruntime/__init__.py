"""The ONNX Runtime engine. Each pass has a session of its own, since profiling and dumping change what is run."""

from __future__ import annotations

import contextlib
import functools
import gc
import glob
import importlib
import os
import time
from typing import TYPE_CHECKING, Any

# numpy's BLAS threads would spin for a while after they start, and nothing here uses them.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["TIDL_RT_PERFSTATS"] = "1"  # without which TI's provider keeps no time stamps

import onnxruntime as ort

from ... import inputs, passes, timing
from ...cuda import devices
from ...recorder import Fault, Recorder, Tensor
from . import conversion, onnx_nodes, profiler, tidl_provider, tidl_traces
from .profiler import CPU, CUDA, TENSORRT
from .session import Call, inference_errors, open_session, output_names

if TYPE_CHECKING:
    from ...request import Request
    from .settings import OrtSettings


def probe() -> dict[str, Any]:
    providers = ort.get_available_providers()
    report = tidl_provider.probe(ort.__version__, providers)
    gpus = devices.usable() if CUDA in providers else {}
    site = os.path.dirname(os.path.dirname(ort.__file__))
    if CUDA not in providers and glob.glob(os.path.join(glob.escape(site), "onnxruntime_gpu-*.dist-info")):
        report["note"] = (
            "has no CUDA provider, since the package onnxruntime has overwritten onnxruntime-gpu: "
            "pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu"
        )
    offered = {"cpu": {}, **gpus, **report["devices"]}
    return {**report, "version": ort.__version__, "devices": offered, "features": ["ort_format"]}


def run(request: Request, recorder: Recorder) -> None:
    settings: OrtSettings = request["settings"]
    settings["threads"] = settings["threads"] or request["cores"]
    recorder.begin("load")
    recorder.conditions(engine_version=ort.__version__, threads=settings["threads"])
    provider = _find_provider(settings["provider"] or (CPU if request["device"] == "cpu" else CUDA))
    settings["provider"] = provider
    recorder.conditions(provider=provider)
    if request["device"].startswith("cuda"):
        settings["provider_options"]["device_id"] = str(devices.claim(request, recorder))
        _preload(provider)
    if provider == tidl_provider.PROVIDER:
        recorder.must_release()  # the C7x's firmware keeps a network until its session is destroyed
    feed, tensors = conversion.make_feed(settings["inputs"], settings["seed"])
    inputs.record(tensors, recorder, always=settings["keep_inputs"])

    if provider not in (CPU, tidl_provider.PROVIDER):  # TI's time stamps tell where its nodes ran
        _trial_run(settings, feed, recorder)
        gc.collect()
    iterations = _timing_pass(settings, feed, tensors, recorder)
    if settings["profile"]:
        gc.collect()  # the last pass's session, for which a device may have no room beside the next
        _profile(settings, feed, iterations, recorder)
    if "dump" in settings:
        gc.collect()
        recorder.begin("dump")
        (_dump_traces if provider == tidl_provider.PROVIDER else _dump)(settings, feed, recorder)


def _preload(provider: str) -> None:
    """Loads CUDA, cuDNN and TensorRT from NVIDIA's wheels, which are on no search path."""
    if hasattr(ort, "preload_dlls"):
        ort.preload_dlls()
    if provider == TENSORRT:
        with contextlib.suppress(ImportError):
            importlib.import_module("tensorrt_libs")


def _timing_pass(settings: OrtSettings, feed: dict[str, Any], tensors: dict[str, Tensor], recorder: Recorder) -> int:
    """Runs the timing pass and the data pass in one session. Returns the iterations measured."""
    started = time.perf_counter()
    session = open_session(settings["model"], settings)
    load_s = time.perf_counter() - started
    call = Call(session, feed, settings)
    if settings["provider"] in (CPU, tidl_provider.PROVIDER):
        recorder.metric("load_s", load_s, "s")
    else:
        with inference_errors():
            call.step()  # in which a provider searches for kernels, or builds for the inputs' shapes
    recorder.conditions(call="run_with_iobinding" if call.binding else "run")
    with inference_errors():
        stamps = tidl_provider.Stamps(session, call.step) if settings["provider"] == tidl_provider.PROVIDER else None
        with recorder.quiet("timing"):
            iterations = timing.measure(call.step, settings["timing"], recorder, stamps)
    if stamps:
        stamps.record(recorder)
    recorder.peak_memory()
    for name, tensor in call.outputs(output_names(session)):
        recorder.tensor("output", name, tensor)
    if "data" in settings:  # by the very session that was timed
        from ... import data

        data.run(settings, tensors, functools.partial(_infer, session, settings), recorder)
    return iterations


def _infer(session: Any, settings: OrtSettings, sample: dict[str, Tensor]) -> dict[str, Tensor]:
    with inference_errors():
        call = Call(session, {name: inputs.to_array(tensor) for name, tensor in sample.items()}, settings)
        call.step()
    outputs = call.outputs(output_names(session))
    # The values are copied, since their memory is freed with the call.
    return {name: tensor._replace(data=memoryview(bytes(tensor.data))) for name, tensor in outputs}


def _profile(settings: OrtSettings, feed: dict[str, Any], timed: int, recorder: Recorder) -> None:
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
    with recorder.quiet("profile"), inference_errors():
        warmup = passes.repeat(step, settings["timing"]["warmup_s"], min(1, most - 1), most // 4)
        room = min(timed, most - warmup)
        measured = passes.repeat(step, passes.PROFILE_S, min(room, 3), room)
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
    with inference_errors():
        call = Call(open_session(settings["model"], tracing), feed, settings)
        tidl_traces.dump(call.step, settings["dump"], batches, recorder)


def _dump(settings: OrtSettings, feed: dict[str, Any], recorder: Recorder) -> None:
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
    with inference_errors():
        call.step()
        for role, group in ("layer", names[first:]), ("dump_output", names[:first]):
            for name, tensor in call.outputs(group):
                recorder.tensor(role, name, tensor)


def _find_provider(wanted: str) -> str:
    available: list[str] = ort.get_available_providers()
    for provider in available:
        if provider.lower() == wanted.lower():
            return provider
    raise Fault(
        f"this ONNX Runtime has no {wanted}, only {', '.join(available)}; "
        "install a build that has it and name it as an environment in agent.toml"
    )


def _trial_run(settings: OrtSettings, feed: dict[str, Any], recorder: Recorder) -> None:
    """Times loading up to the first result, and checks where the nodes ran: a provider may take none, with no error."""
    started = time.perf_counter()
    trial = open_session(settings["model"], settings, profile=True)
    with inference_errors():
        Call(trial, feed, settings).step()
    recorder.metric("load_s", time.perf_counter() - started, "s")
    profiler.check_placement(trial.end_profiling(), settings["provider"], recorder)
