"""Fixed-rate load against scripted engines on a virtual clock, and drift over a long run."""

import io
import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import models
from benchfleet import Trace
from benchfleet.analysis import drift
from benchfleet.analysis.summary import summarise
from benchfleet.engines.setup import Timing
from benchfleet.journal.readers import read_trace
from benchfleet_agent.sensors import host
from benchfleet_protocol.journal import Journal
from benchfleet_runner import pacing, timing
from benchfleet_runner.recorder import Recorder
from gpus import codes, failure, succeeded
from helpers import QUICK


class Clock(io.BytesIO):
    """The module `time`, and a pipe on which a trace takes 100 ms to write."""

    ns = 0

    def perf_counter_ns(self):
        return self.ns

    def perf_counter(self):
        return self.ns / 1e9

    def sleep(self, seconds):
        self.ns += round(seconds * 1e9)

    def write(self, data):
        self.sleep(0.1 * (b'"trace"' in data))
        super().write(data)

    def result(self):
        Path("journal").write_bytes(self.getvalue())
        trace = read_trace(Journal.open(Path("journal")))
        return summarise(trace), trace.duration_ns["response"][trace.warmup :] / 1e6


@pytest.fixture
def clock(monkeypatch):
    made = Clock()
    monkeypatch.setattr(pacing, "SPIN_NS", 0)
    monkeypatch.setattr(pacing, "BUFFER_ROWS", 25)
    for module in timing, pacing:
        monkeypatch.setattr(module, "time", made)
    return made


def scripted(clock, times_ms, **keys):
    times, settings = iter(times_ms), Timing(warmup="0", **keys).effective()
    timing.measure(lambda: clock.sleep(next(times) / 1000), settings, Recorder(clock, io.BytesIO()))
    return clock.result()


def test_a_stall_is_charged_to_all_that_queued_behind_it(clock):
    service = [4] * 20 + [100] + [4] * 179  # ten periods, and a write of the buffer falls within its queue
    summary, responses = scripted(clock, service, rate=100, duration="2s")
    # Lindley's recursion: a query waits for what the one before it had left at the end of its period.
    assert responses.tolist() == list(itertools.accumulate(service, lambda last, own: max(last - 10, 0) + own))
    assert summary.missed_deadlines == (100 - 10) / (10 - 4) == 15
    assert (summary.latency_ms.max, summary.latency_ms.p99, summary.response_ms.p99) == (100, 4, 94)
    assert (summary.iterations, summary.throughput_qps) == (200, 100)


def test_overload_shows_and_a_hopeless_run_gives_up(clock):
    summary, responses = scripted(clock, itertools.repeat(1000), rate=100, duration="1s")
    assert (summary.iterations, summary.missed_deadlines, summary.throughput_qps) == (13, 100, 1)
    assert responses[-1] == 13_000 - 120


def test_several_cores_take_frames_at_once_and_each_end_is_seen(clock):
    def core(name):
        began = []

        def finish():
            clock.ns = max(clock.ns, began[-1] + 25_000_000)
            return [began[-1], clock.ns - began[-1]]

        return pacing.Server(lambda: began.append(clock.ns), finish, name)

    settings = Timing(warmup="0", rate="100/s", iterations=60, deadline="30ms").effective()
    pacing.measure([core(name) for name in "abcd"], ["host"], 0, settings, Recorder(clock, io.BytesIO()))
    summary, responses = clock.result()
    assert set(responses) == {25}
    assert summary.missed_deadlines == 0
    assert [core.iterations for core in summary.cores.values()] == [15] * 4


def test_a_long_run_shows_its_course_and_warns_of_drift():
    def windows(seconds, end_ms, end_mhz=1000):
        starts = np.arange(seconds * 10) * 10**8
        trace = Trace({"compute": starts}, {"compute": np.where(starts < 15e9, 5e6, end_ms * 1e6).astype(np.int64)})
        samples = [
            {"time_ns": at, "gpu_mhz": 1000 if at < 15e9 else end_mhz, "temperature_c": 40 + at // 10**10 * 30}
            for at in starts.tolist()
        ]
        return drift.time_windows(trace, samples)

    assert windows(3, 5) is None
    assert drift.drift(windows(20, 5.1)) == []
    assert [window.median_ms for window in windows(20, 8)] == [5] * 7 + [6.5, 8, 8]
    noisy = [replace(window, median_ms=5 + at % 2) for at, window in enumerate(windows(20, 5))]
    assert drift.drift(noisy) == []
    level, random = windows(20, 5), np.random.RandomState(0)

    def drifts(values):
        return bool(
            drift.drift([replace(window, median_ms=value) for window, value in zip(level, values, strict=True)])
        )

    assert sum(drifts(random.normal(5, 0.4, 10)) for _ in range(2000)) < 20
    assert all(drifts(np.linspace(5, 6, 10) + random.normal(0, 0.03, 10)) for _ in range(200))
    assert drifts([5] * 9 + [5.3])
    (warning,) = drift.drift(windows(20, 8, 600))
    assert "latency from 5 to 8 ms, clock from 1000 to 600 MHz, temperature from 40 to 70 C" in warning.message


def test_a_device_cools_before_it_is_timed(client, monkeypatch):
    def run(temperatures, **keys):
        readings = itertools.chain(temperatures, itertools.repeat(temperatures[-1]))
        monkeypatch.setattr(
            host, "telemetry", lambda **_: {"temperature_c": value} if (value := next(readings)) else {}
        )
        return client.run(models.relu(), {**QUICK, "timing.rate": 200, "timing.cool_to": "45C", **keys})

    cooled = succeeded(run([70, 70, 44]))
    assert cooled.conditions["start_temperature_c"] == 44
    assert cooled.conditions["cooling_s"] > 0
    assert "not_cooled" not in codes(cooled)
    assert cooled.summary.response_ms.min >= cooled.summary.latency_ms.min
    assert "not_cooled" in codes(succeeded(run([70], **{"timing.cool_timeout": "0"})))
    assert "no temperature sensor" in failure(run([None]))
