"""What benchfleet adds to a measurement, as ratios to bare scripts in the same run. Exits 1 if a target is missed."""

import compileall
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from array import array
from collections.abc import Callable
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime as ort
from onnx import TensorProto, helper

from benchfleet.formats import squeezenet
from benchfleet_runner import timing
from benchfleet_runner.engines.onnxruntime import CPU, Call, open_session

SETTINGS = {"provider": CPU, "provider_options": {}, "threads": 1, "optimization": "all", "random": False}

BARE_SCRIPT = """
import sys, time, numpy as np, onnxruntime as ort
session = ort.InferenceSession(sys.argv[1])
binding = session.io_binding()
binding.bind_cpu_input("x", x := np.ones((1, 16), np.float32))
binding.bind_output("y")
times = []
for _ in range(100):
    start = time.perf_counter_ns()
    session.run_with_iobinding(binding)
    times.append(time.perf_counter_ns() - start)
print(np.median(times))
"""


def one_op() -> bytes:
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 16]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "relu", [x], [y])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9).SerializeToString()


def take_turns(ours: Callable[[], float], bare: Callable[[], float], rounds: int) -> tuple[float, float, float]:
    """Both medians, and the median of the rounds' ratios. Who goes first alternates."""
    pairs = [(ours(), bare()) if turn % 2 else (bare(), ours())[::-1] for turn in range(rounds + 2)][2:]
    return *map(statistics.median, zip(*pairs, strict=True)), statistics.median(a / b for a, b in pairs)


def loops(model: Path, shape: tuple[int, ...], calls: int, rounds: int) -> tuple[float, float, float]:
    """One session for both, since two sessions of one model differ by more than the loops do."""
    session: ort.InferenceSession = open_session(str(model), SETTINGS)
    name, values = session.get_inputs()[0].name, np.random.default_rng(0).random(shape, np.float32)
    step, stamps = Call(session, {name: values}, SETTINGS).step, array("q", bytes(16 * calls))
    binding = session.io_binding()
    binding.bind_cpu_input(name, values)
    binding.bind_output(session.get_outputs()[0].name)

    def ours() -> float:
        timing.fill(step, stamps, calls, sys.maxsize, 0)
        return statistics.median(end - start for start, end in zip(stamps[::2], stamps[1::2], strict=True)) / 1e6

    def bare() -> float:
        times = []
        for _ in range(calls):
            start = time.perf_counter_ns()
            session.run_with_iobinding(binding)
            times.append(time.perf_counter_ns() - start)
        return statistics.median(times) / 1e6

    return take_turns(ours, bare, rounds)


def wall_ms(*command: object) -> float:
    started = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return 1000 * (time.perf_counter() - started)


def main() -> bool:
    for package in "coordinator", "protocol", "agent":  # as pip does when it installs, and did for the bare script's
        compileall.compile_dir(Path(__file__).parent.parent / package, quiet=1)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["BENCHFLEET_HOME"] = f"{folder}/home"
        relu, demo = Path(folder, "relu.onnx"), Path(folder, "demo.onnx")
        relu.write_bytes(one_op())
        demo.write_bytes(squeezenet.build())
        ours = functools.partial(
            wall_ms, Path(sys.executable).with_name("benchfleet"), "run", relu, "--iterations", 100
        )
        bare = functools.partial(wall_ms, sys.executable, "-c", BARE_SCRIPT, relu)
        rows = [
            ("loop median, one op", 1.10, loops(relu, (1, 16), 1000, 200)),
            ("loop median, demo network", 1.02, loops(demo, (1, 3, 224, 224), 3, 200)),
            ("whole run, 100 iterations", 5, take_turns(ours, bare, 15)),
            ("the same with --warmup 0", 5, take_turns(functools.partial(ours, "--warmup", 0), bare, 15)),
        ]
    print(f"{'':27} {'ours ms':>10} {'bare ms':>10} {'ratio':>7} {'target':>7}")
    for name, target, (a, b, ratio) in rows:
        print(f"{name:27} {a:10.4g} {b:10.4g} {ratio:7.3f} {target:7.2f}  {'' if ratio <= target else 'MISSED'}")
    return all(ratio <= target for _, target, (_, _, ratio) in rows)


if __name__ == "__main__":
    sys.exit(not main())
