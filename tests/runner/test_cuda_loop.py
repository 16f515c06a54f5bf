"""The CUDA loop against the simulated driver, where every copy and kernel takes a known time."""

import io
import itertools
from pathlib import Path

import numpy as np
import pytest

import models
from benchfleet.analysis.summary import summarise
from benchfleet.analysis.warnings import timing_warnings
from benchfleet.engines.setup import Timing
from benchfleet.engines.sources import FileResolver
from benchfleet.formats.trtexec import flags
from benchfleet.journal.readers import read_trace
from benchfleet.spec import document, plan
from benchfleet_protocol.journal import Journal
from benchfleet_runner.cuda import loop, streams
from benchfleet_runner.cuda.driver import fault
from benchfleet_runner.recorder import Recorder, Tensor
from simulated_gpu import Gpu, Race

X = np.arange(8, dtype=np.float32)


class Doubling:
    def __init__(self, gpu, stream, compute_ms, enqueue_ms, buffers):
        self._gpu, self._stream, self._compute_ms, self._enqueue_ms = gpu, stream, compute_ms, enqueue_ms
        self._x, self._y = buffers or (gpu.allocate(X.nbytes), gpu.allocate(X.nbytes))
        self.inputs = {"x": self._x}

    def bind(self):
        pass

    def enqueue(self):
        def double():
            self._gpu.memory[self._y].view(np.float32)[:] = 2 * self._gpu.memory[self._x].view(np.float32)

        self._gpu.launch(self._stream, self._compute_ms, [self._x], [self._y], double)
        self._gpu.sleep(self._enqueue_ms / 1000)

    def capture(self):
        return self._gpu.capture(self._stream, self.enqueue)

    def outputs(self):
        return [streams.Output("y", "float32", X.shape, self._y, X.nbytes)]

    def host_outputs(self):
        return {}


@pytest.fixture
def measure(monkeypatch):
    def run(h2d=0.3, compute=1.0, d2h=0.2, enqueue=0.0, shared_buffers=False, write_s=0.0, settings=None, **timing):
        run.gpu = gpu = Gpu(h2d, d2h)
        for module in loop, streams:
            monkeypatch.setattr(module, "time", gpu)
        timing = Timing(**{"warmup": "20ms", "iterations": 300, **timing})
        buffers = shared_buffers and (gpu.allocate(X.nbytes), gpu.allocate(X.nbytes))

        class Pipe(io.BytesIO):
            def write(self, data):
                gpu.sleep(write_s * (b'"trace"' in data))
                super().write(data)

        _, outputs = loop.measure(
            gpu,
            lambda _, stream: Doubling(gpu, stream, compute, enqueue, buffers),
            {"x": Tensor.from_numpy(X)},
            {**(settings or {}), "timing": timing.effective(), "cuda": timing.cuda()},
            Recorder(pipe := Pipe(), io.BytesIO(b"go\n")),
        )
        Path("journal").write_bytes(pipe.getvalue())
        run.journal = Journal.open(Path("journal"))
        np.testing.assert_array_equal(outputs["y"].numpy(), 2 * X)
        run.trace = read_trace(run.journal)
        summary = summarise(run.trace)
        run.warnings = [warning.code for warning in timing_warnings(summary, run.trace, 1, timing.streams)]
        return summary

    return run


def test_trtexecs_sleep_time_comes_once_before_the_warm_up_and_is_in_no_figure(measure, tmp_path):
    def timed(flag):
        spec = flags.parse([f"--onnx={models.relu()}", flag]).spec | {"engine": "tensorrt"}
        (point,) = plan.make_plan(document.read(spec, {}), FileResolver(tmp_path, tmp_path, tmp_path)).points
        summary = measure(settings=point.task.settings)
        return summary, np.array([measure.journal.headers("trace")[0]["origin_ns"], measure.gpu.host.ns])

    (plain, start_and_end), (delayed, later) = timed("--sleepTime=0"), timed("--sleepTime=1500")
    assert delayed == plain
    assert list(later - start_and_end) == [1.5e9, 1.5e9]


def test_copies_hide_behind_compute_and_all_eight_stamps_are_right(measure):
    summary = measure()
    assert (summary.h2d_ms.median, summary.compute_ms.median, summary.d2h_ms.median) == pytest.approx(
        (0.301, 1, 0.2), abs=0.002
    )
    assert summary.throughput_qps == pytest.approx(1000, rel=0.01)
    assert summary.iterations == 300
    # A query is submitted when the one before last has been copied out, and so waits for the last.
    assert summary.end_to_end_ms.median == pytest.approx(2, abs=0.02)
    assert measure.warnings == []
    assert measure.gpu.waits >= {"block"}

    starts, durations = measure.trace.start_ns, measure.trace.duration_ns
    ends = {phase: starts[phase] + durations[phase] for phase in starts}
    assert list(starts) == ["enqueue", "h2d", "compute", "d2h"]
    assert (ends["h2d"] <= starts["compute"] + 1).all()
    assert (abs(ends["compute"] - starts["d2h"]) <= 1).all()
    assert (ends["h2d"][2:] < ends["compute"][1:-1]).all()
    assert (abs(starts["compute"][1:] - ends["compute"][:-1]) <= 1).all()
    assert (abs(starts["enqueue"] - starts["h2d"])[2:] < 10_000).all()
    assert (durations["enqueue"] == 1000).all()
    assert starts["compute"][measure.trace.warmup - 1] < 20e6 <= starts["compute"][measure.trace.warmup]


@pytest.mark.parametrize(
    ("settings", "period_ms", "warnings"),
    [
        ({"in_flight": 1}, 1.5, []),
        ({"h2d": 2}, 2, ["h2d_bound"]),
        ({"d2h": 2}, 2, ["d2h_bound"]),
        ({"enqueue": 3, "transfers": False}, 3, ["enqueue_bound"]),
        ({"enqueue": 3, "cuda_graph": True}, 1, []),
        ({"idle": "4ms"}, 4, []),
        ({"idle": "4ms", "in_flight": 1}, 5.5, []),
        ({"streams": 3, "in_flight": 1, "h2d": 0.01, "d2h": 0.01}, 1.01, ["unstable", "multiple_streams"]),
    ],
)
def test_the_slowest_stage_sets_the_pace(measure, settings, period_ms, warnings):
    summary = measure(**settings)
    assert (1000 / summary.throughput_qps, summary.iterations) == (pytest.approx(period_ms, rel=0.02), 300)
    assert measure.warnings == warnings


def test_without_transfers_nothing_is_copied_meanwhile(measure):
    summary = measure(h2d=50, d2h=50, transfers=False, spin_wait=True)
    assert summary.h2d_ms is summary.d2h_ms is None
    assert summary.latency_ms == summary.compute_ms
    assert summary.throughput_qps == pytest.approx(1000, rel=0.001)
    assert measure.gpu.waits == {"spin"}


def test_slots_that_shared_their_buffers_would_race(measure):
    assert measure(shared_buffers=True, in_flight=1).iterations == 300
    with pytest.raises(Race):
        measure(shared_buffers=True)


@pytest.mark.parametrize(("streams", "iterations", "warmup"), list(itertools.product([1, 3], [1, 7], ["0", "2500us"])))
def test_iterations_alone_means_exactly_that_many(measure, streams, iterations, warmup):
    summary = measure(streams=streams, iterations=iterations, warmup=warmup)
    assert summary.iterations == iterations
    assert (summary.warmup_iterations > 0) == (warmup != "0")


def test_both_limits_must_be_met_and_progress_is_reported(measure):
    assert measure(duration="1200ms", iterations=10).walltime_s == pytest.approx(1.2, abs=0.005)
    assert [round(header["mean_ms"], 3) for header in measure.journal.headers("progress")] == [1, 1]
    assert 300 <= measure(duration="10ms", iterations=300).iterations <= 302


def test_writing_a_full_buffer_to_a_slow_pipe_costs_no_throughput(measure, monkeypatch):
    monkeypatch.setattr(loop, "BUFFER_ROWS", 100)
    summary = measure(write_s=5, warmup="150ms", transfers=False)
    assert len(measure.journal.find("trace")) >= 4
    assert summary.iterations == 300
    assert summary.throughput_qps == pytest.approx(1000, rel=0.001)


def test_stamps_stay_precise_for_an_hour(measure):
    """A float32 count of milliseconds would by then step by 250,000 ns."""
    summary = measure(h2d=0.011, compute=0.037, idle="1s", in_flight=1, duration="1h", warmup="0")
    starts, durations = measure.trace.start_ns, measure.trace.duration_ns
    assert starts["compute"][-1] >= 3600e9
    assert set(durations["compute"]) == {37_000}
    assert summary.end_to_end_ms.max - summary.end_to_end_ms.min < 1e-5
    # The host's stamps are exact, so they show any drift in the GPU's.
    assert np.ptp(starts["h2d"] - starts["enqueue"]) < 3600 * 32


@pytest.mark.parametrize(
    ("error", "whose", "words"),
    [
        ("CUDA_ERROR_ECC_UNCORRECTABLE", "lab", "ECC"),
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", "lab", "unavailable"),
        ("cuMemAlloc failed: out of memory", "job", "the GPU ran out of memory"),
        ("CUDA_ERROR_ILLEGAL_ADDRESS", "job", "ILLEGAL"),
        ("cuDNN: shape mismatch in the current layer", "job", "mismatch"),
    ],
)
def test_only_a_sick_device_is_the_labs_fault(error, whose, words):
    assert fault("failed", error).fault == whose
    assert words in str(fault("failed", error))
