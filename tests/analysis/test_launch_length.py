"""The length that pilots choose for a comparison's launches, and the error rates that follow from it."""

import os
from collections import Counter

import numpy as np
import pytest

from benchfleet.analysis import launch_length
from benchfleet.analysis.launch_length import FULL, Length
from benchfleet.analysis.summary import jitter_percent
from benchfleet.results import ComparisonConfig
from simulated_runs import Device, pilot_of, run_of, timed_experiment

pytestmark = pytest.mark.no_cover


def steady(ms, **options):
    return pilot_of(np.full(max(round(500 / ms), 3), float(ms)), **options)


def chosen(*pilots, metric="median", timeout_s=None):
    return launch_length.choose(pilots, ComparisonConfig(metric), timeout_s)


@pytest.mark.parametrize(
    ("ms", "metric", "expected"),
    [
        (20, "median", Length(0.25, 10)),
        (20, "compute_ms.median", Length(0.25, 10)),
        (20, "mean", Length(1, 10)),
        (20, "throughput", Length(1, 10)),
        (20, "p90", Length(3, 29)),
        (20, "p95", Length(3, 59)),
        (20, "p99", Length(3, 299)),
        (1.5, "p99", Length(1.5, 299)),
        (0.1, "latency_ms.p99", Length(1, 299)),
    ],
)
def test_the_length_suits_the_metric(ms, metric, expected):
    assert chosen(steady(ms), steady(ms), metric=metric) == expected


@pytest.mark.parametrize("metric", ["power_w", "peak_memory_mib", "latency_ms.max", "iterations", "walltime_s"])
def test_a_metric_that_depends_on_the_length_gets_no_pilots(metric):
    assert launch_length.statistic_of(metric) is None


def test_the_side_that_needs_more_sets_the_length_of_both():
    jittery = pilot_of(np.tile([20, 24, 24, 20, 22.0], 5))
    warming = pilot_of(np.linspace(24, 20, 25))
    assert 0.5 < chosen(steady(20), jittery).duration_s == chosen(jittery, jittery).duration_s < 3
    assert chosen(steady(20), warming) == Length(1, 10)
    assert chosen(steady(20), run_of(20)) == FULL  # a pilot without its figures


def test_jitter_leaves_out_spikes_and_drift():
    random = np.random.RandomState(0)
    noise = np.exp(random.normal(0, 0.03, 2000))
    disturbed = noise * np.repeat([1, 1.5, 1, 1.3], 500) * np.where(np.arange(2000) % 100, 1, 3)
    assert jitter_percent(noise) == pytest.approx(3, rel=0.1) == jitter_percent(disturbed)


def test_a_time_limit_of_the_spec_is_kept():
    assert chosen(steady(10), steady(100), metric="p99", timeout_s=20).iterations == 100


def test_only_launches_that_save_time_get_more_pairs():
    def limit(pilot, metric="median"):
        return launch_length.pair_limit([pilot] * 2, chosen(pilot, metric=metric), ComparisonConfig(metric))

    assert [limit(steady(20)), limit(steady(20), "mean"), limit(steady(20), "p99")] == [160, 80, 40]
    assert [limit(steady(1000)), limit(steady(20, overhead_s=30))] == [40, 40]
    assert chosen(steady(20, overhead_s=30)) == FULL


def outcome(slowdown, noisy, with_pilots, trials):
    """Returns each verdict's share of the trials, and their mean time in seconds."""
    random = np.random.RandomState(0)
    devices = [Device(random, slowdown, noisy) for _ in range(trials)]
    verdicts = Counter(timed_experiment(device, with_pilots).verdict for device in devices)
    shares = {verdict: verdicts[verdict] / trials for verdict in ("pass", "slower")}
    return shares | {"seconds": round(np.mean([device.now for device in devices]))}


@pytest.mark.extended
@pytest.mark.parametrize("noisy", [False, True])
@pytest.mark.parametrize("slowdown", [0, 0.03, 0.10])
def test_short_launches_are_right_as_often_as_full_ones(slowdown, noisy):
    trials = int(os.environ.get("BENCHFLEET_TRIALS", 100))
    short, full = (outcome(slowdown, noisy, with_pilots, trials) for with_pilots in (True, False))
    print(f"{slowdown=} {noisy=} {short=} {full=}")
    right, wrong = ("slower", "pass") if slowdown > 0.05 else ("pass", "slower")
    assert short[wrong] <= 0.01
    assert short[right] >= full[right] - 0.02
    assert short["seconds"] < full["seconds"] or short[right] > full[right]
