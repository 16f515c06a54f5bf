"""Made-up runs, and comparisons on a simulated device."""

import itertools
import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from benchfleet.analysis import compare, launch_length
from benchfleet.analysis.summary import jitter_percent, middle
from benchfleet.analysis.warnings import timing_warnings
from benchfleet.results import ComparisonConfig, Metric, Run, Stats, Summary

IDS = itertools.count()


def run_of(ms, device="a/cpu", repeat=0, side=None, conditions=(), **others):
    stats = Stats(ms, ms, ms, ms, ms, ms, 2 * ms, 0)
    summary = Summary(200, 0, 1, 1000 / ms, None, 1, None, stats, None, None, None, None, stats, None)
    fields = {
        "job": "j",
        "state": "succeeded",
        "case": None,
        "engine": "e",
        "environment": None,
        "attempts": 1,
        **others,
    }
    params = {"side": side} if side else {}
    return Run(
        id=str(next(IDS)),
        device=device,
        repeat=repeat,
        params=params,
        summary=summary,
        conditions=dict(conditions),
        **fields,
    )


def experiment(random, slowdown, noise=0.02, config=ComparisonConfig()):  # noqa: B008
    """As a coordinator runs it. The device heats by 3% over some ten runs, and wanders by 0.3% at each."""
    runs, walk, wanted = [], 0.0, compare.interim_sample_sizes(config.pairs)[0]
    while wanted:
        for _ in range(wanted):
            for side in random.permutation(["A", "B"]):
                walk += random.normal(0, 0.003)
                drift = 0.03 * (1 - math.exp(-len(runs) / 10)) + walk
                ms = math.exp(drift + random.normal(0, noise)) * (1 + slowdown * (side == "B"))
                runs.append(run_of(ms, repeat=len(runs) // 2, side=str(side)))
        wanted = compare.more_pairs(runs, config)
    return compare.compare_paired("j", runs, config)


class Device:
    """Runs a model of 20 ms, iteration by iteration, on a clock of its own.

    Iterations have 3% noise, correlated by 0.8, and 1% of them are spikes. Launches have 2% noise. The device heats by
    3% and wanders. A `noisy` host also jumps, about every 3 s, among speeds that are up to 30% apart.
    """

    START_S = 0.65  # to start a process, load the model and warm up

    def __init__(self, random, slowdown, noisy):
        self.random, self.slowdown, self.noisy = random, slowdown, noisy
        self.now = self.walk = 0.0
        self.jumps, self.levels = np.cumsum(random.exponential(3, 2000)), random.choice([1, 1, 1.15, 1.3], 2001)

    def latencies_ms(self, side, length):
        random, ms = self.random, 20 * (1 + self.slowdown * (side == "B"))
        count = max(length.iterations, math.ceil(1000 * length.duration_s / ms))
        times = self.now + self.START_S + np.arange(count) * ms / 1000
        self.walk += random.normal(0, 0.003 * math.sqrt((times[-1] - self.now) / 3.65))
        self.now = times[-1]
        noise = np.convolve(random.normal(0, 0.018, count + 19), 0.8 ** np.arange(20), "valid")
        drift = 0.03 * (1 - np.exp(-times / 36)) + self.walk
        spikes = 1 + (random.random_sample(count) < 0.01) * random.exponential(0.5, count)
        host = self.levels[np.searchsorted(self.jumps, times)] if self.noisy else 1
        return ms * np.exp(drift + noise + random.normal(0, 0.02)) * spikes * host


def pilot_of(latencies_ms, overhead_s=0.65):
    run, count = run_of(float(np.median(latencies_ms))), len(latencies_ms)
    summary = replace(run.summary, iterations=count, walltime_s=float(np.sum(latencies_ms)) / 1000)
    trace = SimpleNamespace(latency_ms=latencies_ms, pace=None)
    metrics = {launch_length.OVERHEAD: overhead_s, launch_length.JITTER: jitter_percent(latencies_ms)}
    return replace(
        run,
        summary=summary,
        metrics={name: Metric(value, "", "lower") for name, value in metrics.items()},
        warnings=list(timing_warnings(summary, trace, 5)),
    )


def timed_experiment(device, with_pilots, config=ComparisonConfig()):  # noqa: B008
    """As a coordinator runs it, with pilots or with full launches. `device.now` is then the time that it took."""
    length, conditions = launch_length.FULL, {}
    if with_pilots:
        pilots = [pilot_of(device.latencies_ms(side, launch_length.PILOT)) for side in "AB"]
        length = launch_length.choose(pilots, config)
        conditions = {launch_length.PAIR_LIMIT: launch_length.pair_limit(pilots, length, config)}
    runs, wanted = [], compare.FIRST_SAMPLE_SIZE
    while wanted:
        for _ in range(wanted):
            for side in "AB" if device.random.randint(2) else "BA":
                ms = middle(np.sort(device.latencies_ms(side, length)))
                runs.append(run_of(ms, repeat=len(runs) // 2, side=side, conditions={} if runs else conditions))
        wanted = compare.more_pairs(runs, config)
    return compare.compare_paired("j", runs, config)
