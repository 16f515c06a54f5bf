"""How the time to read, split and estimate a graph grows, and how well estimates rank the parts of ResNet-50.

Exits 1 if ten times the ops take over fifteen times as long.
"""

import json
import os
import subprocess
import sys
import tempfile
import time

import numpy as np

import composites
from benchfleet.formats import composite
from benchfleet.graph import cost, fusion


def seconds(count):
    path, times = composites.random_kernel(np.random.RandomState(0), count), []
    for _ in range(3):
        start = time.perf_counter()
        graph = composite.read(path).graph
        cost.total_cost([cost.estimate(graph, part, cost.NOMINAL) for part in fusion.split(graph, cost.NOMINAL)])
        times.append(time.perf_counter() - start)
    return min(times)


def command(*arguments):
    line = [sys.executable, "-m", "benchfleet", *map(str, arguments), "--set", "options.threads=1", "--json"]
    return json.loads(subprocess.run(line, check=True, capture_output=True).stdout)


def rank_correlation(a, b):
    """Spearman's, with ties at their mean rank."""
    ranks = [[np.mean(side < value) + np.mean(side == value) / 2 for value in side] for side in map(np.array, (a, b))]
    return np.corrcoef(*ranks)[0, 1]


def main():
    small, large = seconds(2_000), seconds(20_000)
    print(f"2,000 ops: {small:.2f} s; 20,000 ops: {large:.2f} s, {large / small:.1f}x")
    command("ceilings")
    report = command(
        "graph", composites.resnet50(), "-s", "auto", "--measure", "--warmup", "50ms", "--duration", "200ms"
    )
    (measured,) = report["measured"]
    times = [part["measured_ms"] for part in measured["parts"]]
    for name, estimates in (
        ("bounds", [part["bound_ms"] for part in measured["parts"]]),
        ("MACs alone", [part["cost"]["macs"] for part in report["parts"]]),
    ):
        print(f"ResNet-50's {len(times)} parts, ranked by {name}: {rank_correlation(estimates, times):.2f}")
    faster = sum(part["measured_ms"] < part["bound_ms"] for part in measured["parts"])
    print(f"{faster} parts beat their bound. Whole: {measured['whole']}. Parts: {measured['split']}")
    return large > 15 * small


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["BENCHFLEET_HOME"] = f"{folder}/home"
        sys.exit(main())
