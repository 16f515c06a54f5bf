"""What benchfleet adds to a measurement."""

import ctypes
import functools
import os
import re
import statistics
import subprocess
import sys
import time
from array import array
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime as ort

import benchfleet
import gpus
import models
from benchfleet.formats import squeezenet
from benchfleet.journal import passes
from benchfleet_protocol.journal import Journal
from benchfleet_runner import timing
from benchfleet_runner.engines.onnxruntime.calls import Call, open_session
from benchfleet_runner.engines.onnxruntime.profiler import CPU
from common import BIN, ROOT, Row, in_turns, ratio, seconds

SETTINGS = {"provider": CPU, "provider_options": {}, "threads": 1, "optimization": "all", "random": False}


def _ours_ms(step, calls: int) -> float:
    timing.fill(step, stamps := array("q", bytes(16 * calls)), calls, sys.maxsize, 0)
    return statistics.median(end - start for start, end in zip(stamps[::2], stamps[1::2], strict=True)) / 1e6


def python_loop() -> Iterator[Row]:
    """One session for both, since two sessions of one model differ by more than the loops do."""
    session, values = open_session(models.relu(shape=(1, 16)), SETTINGS), np.ones((1, 16), np.float32)
    step, binding = Call(session, {"x": values}, SETTINGS).step, session.io_binding()
    binding.bind_cpu_input("x", values)
    binding.bind_output("y")

    def bare() -> float:
        times = []
        for _ in range(1000):
            start = time.perf_counter_ns()
            session.run_with_iobinding(binding)
            times.append(time.perf_counter_ns() - start)
        return statistics.median(times) / 1e6

    yield ratio("loop on one op / bare Python loop", in_turns(lambda: _ours_ms(step, 1000), bare, 200), "ms", most=1.1)


def _native() -> ctypes.CDLL:
    """Linked to the library in ONNX Runtime's own wheel."""
    (library,) = Path(ort.__file__).parent.glob("capi/libonnxruntime.so.*")
    headers = next(Path(os.environ["ONNXRUNTIME_HEADERS"]).rglob("onnxruntime_cxx_api.h")).parent
    command = ["c++", "-O2", "-std=c++17", "-shared", "-fPIC", f"-I{headers}", ROOT / "benchmarks/loop.cpp", library]
    subprocess.run([*command, "-o", "loop.so"], check=True)
    ctypes.CDLL(str(library))
    native = ctypes.CDLL(str(Path("loop.so").absolute()))
    native.open_loop.restype, native.call_ms.restype = ctypes.c_void_p, ctypes.c_double
    return native


def native_loop() -> Iterator[Row]:
    """Each side has a session of its own, so there are many sessions."""
    Path("demo.onnx").write_bytes(squeezenet.build())
    native, pairs, values = _native(), [], np.random.default_rng(0).random((1, 3, 224, 224), np.float32)
    for _ in range(20):
        described = values.ctypes, values.ctypes.shape, ctypes.c_size_t(values.ndim), ctypes.c_size_t(values.size)
        loop = ctypes.c_void_p(native.open_loop(b"demo.onnx", *described))
        step = Call(open_session("demo.onnx", SETTINGS), {"images": values}, SETTINGS).step
        pairs += in_turns(functools.partial(_ours_ms, step, 1), functools.partial(native.call_ms, loop), 60)[10:]
        native.close_loop(loop)
    yield ratio("loop on SqueezeNet / C++ loop", pairs, "ms", most=1.02)

    def timed(command: list[object], figure: str) -> tuple[float, float]:
        started = time.perf_counter()
        output = subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stdout
        return float(re.search(figure, output)[1]), time.perf_counter() - started

    ours = [BIN / "benchfleet", "run", "demo.onnx", "--iterations", 300, "--json"]
    theirs = [
        BIN / "polygraphy",
        "run",
        "demo.onnx",
        "--onnxrt",
        "--sequential-runners",
        "--warm-up",
        40,
        "--iterations",
        300,
    ]
    rounds = in_turns(
        lambda: timed(ours, r'"mean": ([\d.]+)'), lambda: timed(theirs, r"inference time: ([\d.]+) ms"), 5
    )
    yield ratio("  reported mean / Polygraphy's", [(a[0], b[0]) for a, b in rounds], "ms")
    yield ratio("  process time / Polygraphy's", [(a[1], b[1]) for a, b in rounds], "s")


def summary() -> Iterator[Row]:
    """Real runs, whose journals are then interpreted as the coordinator's worker does it."""
    with benchfleet.connect() as client:
        values = {"timing.warmup": "0", "options.threads": 1}
        runs = client.run(models.relu(shape=(1, 16)), values, sweep={"timing.iterations": [10**7, 10**6]}).runs
    paths = sorted(Path("home/journals").iterdir(), key=lambda path: -path.stat().st_size)
    timers = (functools.partial(seconds, lambda path=path: passes.interpret(Journal.open(path))) for path in paths)
    yield ratio("summary of 10 million iterations / 1 million", in_turns(*timers, 7), "s", most=13)
    peaks = tuple(run.metrics["peak_memory_mib"].value for run in runs)
    yield ratio("  the runner's peak memory", [peaks], "MiB", most=1.05)


def driver_calls() -> Iterator[Row]:
    """On the stand-ins, for one input and one output. trtexec's are counted in its sampleInference.cpp, of 10.3."""
    calls = Path("calls").absolute()
    gpus.configure(gpus.simulated(calls=calls))
    with benchfleet.connect() as client:

        def count(iterations: int, timing: dict[str, bool]) -> int:
            calls.write_bytes(b"")
            spec = {"model": models.relu(), "engine": "tensorrt", "timing": timing}
            gpus.succeeded(client.run(spec, {"timing.warmup": "0", "timing.iterations": iterations}))
            return calls.stat().st_size

        count(1, {})  # which builds the engine
        for graph, transfers, theirs in (True, True, 19), (True, False, 11), (False, True, 19):
            timing = {"cuda_graph": graph, "transfers": transfers}
            ours = (count(300, timing) - count(100, timing)) / 200
            name = f"calls for a query, {'with' if graph else 'no'} graph, {'with' if transfers else 'no'} transfers"
            yield Row(name, ours, f"trtexec makes {theirs}", most=theirs if graph else None)


BENCHMARKS = python_loop, native_loop, driver_calls, summary
