"""What benchfleet adds to a measurement with LiteRT, on ResNet-18."""

import functools
import io
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import benchfleet
import corpus
from benchfleet.engines.litert import ENGINE, Options
from benchfleet.engines.setup import Setup
from benchfleet.engines.sources import FileResolver
from benchfleet_runner import engines
from benchfleet_runner.recorder import Recorder, Tensor
from common import Row, in_turns, ratio
from corpus.tflite import convert
from measuring import _ours_ms

MODEL, SHAPE, CALLS = "resnet18.tflite", (1, 3, 224, 224), 40
BARE_SCRIPT = f"""
import time, numpy as np
from ai_edge_litert.interpreter import Interpreter
interpreter = Interpreter({MODEL!r}, num_threads=1)
interpreter.allocate_tensors()
interpreter.set_tensor(0, np.random.default_rng(0).uniform(-1, 1, {SHAPE}).astype("f"))
times = []
for _ in range(5 + {CALLS}):
    start = time.perf_counter_ns()
    interpreter.invoke()
    times.append(time.perf_counter_ns() - start)
print(np.median(times[5:]) / 1e6)
"""


def _our_step(values: np.ndarray) -> Callable[[], object]:
    """The step that a run times, from the engine's own session."""
    prepared = ENGINE.prepare(Setup(model=MODEL), Options(), FileResolver(Path(), Path(), Path()))
    request = {"device": "cpu", "settings": {**prepared.settings, "model": MODEL}}
    session = engines.load("litert").create_session(request, Recorder(io.BytesIO(), io.BytesIO()))
    session.start()
    session.load()
    return session.bind({"image": Tensor.from_numpy(values)})


def _bare_call(values: np.ndarray) -> Callable[[], float]:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(MODEL, num_threads=1)
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, values)

    def call_ms() -> float:
        start = time.perf_counter_ns()
        interpreter.invoke()
        return (time.perf_counter_ns() - start) / 1e6

    return call_ms


def litert_loop() -> Iterator[Row]:
    """The sides take turns call by call, so that other load hits both. Interpreters differ, so there are many."""
    convert(corpus.model("resnet18"), MODEL)
    pairs, values = [], np.random.default_rng(0).uniform(-1, 1, SHAPE).astype("f")
    for _ in range(10):
        pairs += in_turns(functools.partial(_ours_ms, _our_step(values), 1), _bare_call(values), CALLS + 4)[4:]
    yield ratio("LiteRT loop on ResNet-18 / bare invoke() loop", pairs, "ms", least=0.98, most=1.02)

    def script_ms() -> float:
        return float(subprocess.run([sys.executable, "-c", BARE_SCRIPT], check=True, capture_output=True).stdout)

    with benchfleet.connect() as client:
        runs = in_turns(
            lambda: client.run(MODEL, {"timing.iterations": CALLS}).runs[0].summary.latency_ms.median, script_ms, 10
        )
    yield ratio("LiteRT run's median / bare script's", runs, "ms")


BENCHMARKS = [litert_loop]
