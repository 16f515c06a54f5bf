"""The runner's parts, in this process."""

import hashlib
import io
import json
from pathlib import Path

import numpy as np
import pytest

from benchfleet.analysis.summary import summarise
from benchfleet.journal.readers import read_trace
from benchfleet_protocol.journal import Journal
from benchfleet_runner import inputs, timing
from benchfleet_runner.engines.onnxruntime import profiler
from benchfleet_runner.recorder import Recorder
from benchfleet_runner.sizes import byte_size


class Clock:
    """Each call takes 1 ms, and each write to the pipe 100 ms."""

    def __init__(self):
        self.ns, self.data = 0, b""

    def perf_counter_ns(self):
        return self.ns

    def sleep(self, seconds):
        self.ns += round(seconds * 1e9)

    def write(self, data):
        self.data += data
        self.sleep(0.1)

    def flush(self):
        Path("journal").write_bytes(self.data)


@pytest.mark.parametrize(
    ("warmup_s", "duration_s", "iterations", "idle_s", "expected"),
    [
        (0.2, 3, 10, 0, (200, 3000, 1000)),
        (0, 0, 1234, 0, (0, 1234, 1000)),
        (0.01, 0.005, 700, 0, (10, 700, 1000)),
        (0.01, 0, 1001, 0.003, (10, 1001, 1001 / 4.001)),
    ],
)
def test_the_loop_meets_its_limits_and_a_slow_pipe_costs_no_throughput(
    monkeypatch, warmup_s, duration_s, iterations, idle_s, expected
):
    monkeypatch.setattr(timing, "time", clock := Clock())
    monkeypatch.setattr(timing, "BUFFER_ROWS", 300)
    settings = {"warmup_s": warmup_s, "duration_s": duration_s, "iterations": iterations, "idle_s": idle_s}
    timing.measure(lambda: clock.sleep(0.001), settings, Recorder(clock, io.BytesIO()))
    journal = Journal.open(Path("journal"))
    summary = summarise(read_trace(journal))
    assert (summary.warmup_iterations, summary.iterations, summary.throughput_qps) == pytest.approx(expected)
    assert summary.latency_ms.max == 1
    assert journal.headers("progress")[-1] == {"kind": "progress", "iterations": expected[1], "mean_ms": 1}


def test_generated_inputs_depend_on_seed_name_type_and_shape_alone():
    def values(name="x", dtype="float32", shape=(2, 8), seed=0):
        return bytes(inputs.generate(name, dtype, shape, seed).data)

    assert len({values(), values(), values("y"), values(shape=(8, 2)), values(seed=1), values(dtype="int32")}) == 5
    # Stored runs are compared with new ones, so these bytes must never change.
    assert hashlib.sha256(values() + values(dtype="int64")).hexdigest()[:16] == "9bf0ed09e8496bbd"


def test_a_range_includes_both_ends_for_integers():
    assert set(inputs.generate("x", "uint8", [999], 0, [253, 255]).numpy()) == {253, 254, 255}
    floats = inputs.generate("x", "float32", [999], 0, [2, 3]).numpy()
    assert 2 <= floats.min() < 2.1
    assert 2.9 < floats.max() <= 3


@pytest.mark.parametrize(
    ("dtype", "size"),
    [("bool", 15), ("float64", 120), ("bfloat16", 30), ("float8_e4m3fn", 15), ("float4_e2m1fn", 8), ("uint2", 4)],
)
def test_a_tensors_size_is_that_of_its_generated_bytes(dtype, size):
    assert byte_size(dtype, [3, 5]) == size
    assert len(inputs.generate("x", dtype, [3, 5], 0).data) == size


def write_profile(*runs):
    events = []
    for kernels in runs:
        for index, (name, provider, duration) in enumerate(kernels):
            args = {"op_name": name.title(), "provider": provider, "node_index": str(index)}
            events.append({"cat": "Node", "name": f"{name}_kernel_time", "ts": 0, "dur": duration, "args": args})
        events.append({"cat": "Session", "name": "model_run", "ts": 0, "dur": sum(kernel[2] for kernel in kernels) + 5})
    Path("profile.json").write_text("[\n" + ",\n".join(map(json.dumps, events)) + "\n]\n")
    return "profile.json"


def test_a_profile_leaves_warmup_out_and_keeps_namesakes_apart():
    runs = [[("conv", "A", first), ("conv", "A", 1)] for first in (9000, 10, 20)]
    with open("journal", "wb") as pipe:
        profiler.record(write_profile(*runs), 1, "model.onnx", [], Recorder(pipe, io.BytesIO()))
    journal = Journal.open(Path("journal"))
    (record,) = journal.records(journal.find("profile"))
    assert np.frombuffer(record.body, "<i8").tolist() == [10_000, 20_000, 1000, 1000]
    assert journal.headers("metric")[0]["value"] == 0.021


def test_nodes_left_on_the_cpu_give_a_warning():
    path = write_profile([("conv", "CUDAExecutionProvider", 1), ("shape", "CPUExecutionProvider", 1)])
    with open("journal", "wb") as pipe:
        profiler.check_placement(path, "CUDAExecutionProvider", Recorder(pipe, io.BytesIO()))
    (warning,) = Journal.open(Path("journal")).headers("warning")
    assert warning["code"] == "nodes_on_cpu"
    assert "1 of 2 nodes on the CPU (1 Shape)" in warning["message"]
