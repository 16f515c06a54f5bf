"""Made-up runs, and comparisons on a simulated device."""

import itertools
import math

from benchfleet.analysis import compare
from benchfleet.results import ComparisonConfig, Run, Stats, Summary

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
