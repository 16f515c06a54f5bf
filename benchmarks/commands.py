"""How long a user waits for a command."""

import functools
import json
import os
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import benchfleet
import corpus
import models
from common import BIN, ROOT, Row, in_turns, launch_s, ratio, seconds
from lab import Lab
from verdicts import heavier_resnet

FIRST_RELEASE = "2261c57"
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
LOAD_AND_RUN = """
import sys, numpy as np, onnxruntime as ort
options = ort.SessionOptions()
options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
session = ort.InferenceSession(sys.argv[1], options)
(port,) = session.get_inputs()
session.run(None, {port.name: np.ones((1, port.shape[1]), np.float32)})
"""


def one_run() -> Iterator[Row]:
    model = models.relu(shape=(1, 16))
    ours = functools.partial(launch_s, BIN / "benchfleet", "run", model, "--iterations", 100, "--warmup", "0s")
    bare = functools.partial(launch_s, sys.executable, "-c", BARE_SCRIPT, model)
    yield ratio("whole run / bare script", in_turns(ours, bare, 32)[2:], "s", most=2.5)


def short_commands() -> Iterator[Row]:
    numpy = functools.partial(launch_s, sys.executable, "-c", "import numpy")
    with Lab(Path.cwd()) as lab:
        lab.serve(heartbeat="2s")
        lab.agent("a")
        for word, most in ("--help", 2), ("devices", 3):
            pairs = in_turns(functools.partial(launch_s, BIN / "benchfleet", word), numpy, 31)
            yield ratio(f"benchfleet {word} / import numpy", pairs, "s", most=most)


def sweep() -> Iterator[Row]:
    model, seeds = models.relu(shape=(1, 16)), ",".join(map(str, range(50)))
    flags = "--on", "a", "--iterations", 100, "--warmup", 0, "--sweep", f"seed={seeds}"
    with Lab(Path.cwd()) as lab:
        lab.serve(heartbeat="2s")
        lab.agent("a")
        pairs = in_turns(
            lambda: launch_s(BIN / "benchfleet", "run", model, *flags),
            lambda: sum(launch_s(sys.executable, "-c", BARE_SCRIPT, model) for _ in range(50)),
            7,
        )
    yield ratio("sweep of 50 runs / 50 bare scripts", pairs, "s", most=1.05)


def large_model() -> Iterator[Row]:
    """Repeats a run of 2 GB. The file is in the page cache."""
    model = models.dense(width=22_400, external=True)
    flags = "--warmup", 0, "--iterations", 1, "--set", "options.optimization=none"
    ours = functools.partial(launch_s, BIN / "benchfleet", "run", model, *flags)
    ours()
    bare = functools.partial(launch_s, sys.executable, "-c", LOAD_AND_RUN, model)
    yield ratio("a repeat run of 2 GB / bare script", in_turns(ours, bare, 5), "s", most=1.3)


def remembered_hashes() -> Iterator[Row]:
    """Repeats a run of 2 GB through the API, with the remembered hashes and without."""
    model, home = models.dense(width=22_400, external=True), Path(os.environ["BENCHFLEET_HOME"])
    values = {"timing.warmup": "0", "timing.iterations": 1, "options.optimization": "none"}
    with benchfleet.connect() as client:

        def run_s(forget: bool) -> float:
            for note in [*home.glob("cache/hashes/*"), *home.rglob("*.verified")] if forget else []:
                note.unlink()
            return seconds(lambda: client.run(model, values).runs[0].summary.iterations)

        run_s(forget=False)
        pairs = in_turns(lambda: run_s(forget=False), lambda: run_s(forget=True), 5)
    yield ratio("a repeat run of 2 GB / one that hashes it twice", pairs, "s", most=0.8)


def comparisons() -> Iterator[Row]:
    """Times `compare` with its defaults. The number of pairs varies by chance, so this is a ratio of total times."""
    source = f"git+{ROOT.absolute().as_uri()}@{FIRST_RELEASE}"
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", "old", source], check=True)
    old = {"PYTHONPATH": str(Path("old").absolute()), "BENCHFLEET_HOME": str(Path("old-home").absolute())}
    resnet = corpus.model("resnet18")

    def compare_s(b: Path, variables: dict[str, str], cells: list[dict]) -> float:
        command, started = [sys.executable, "-m", "benchfleet", "compare", resnet, b, "--json"], time.perf_counter()
        cells += json.loads(subprocess.run(command, env=os.environ | variables, capture_output=True).stdout)["cells"]
        print(
            f"  {FIRST_RELEASE if variables else 'now'}: {cells[-1]['verdict']} in {cells[-1]['pairs']} pairs,", end=" "
        )
        print(f"{(taken_s := time.perf_counter() - started):.0f} s", flush=True)
        return taken_s

    def described(times: tuple[float, ...], cells: list[dict]) -> str:
        verdicts = ", ".join(f"{count} {name}" for name, count in Counter(cell["verdict"] for cell in cells).items())
        return (
            f"{statistics.mean(times):.0f} s, {statistics.mean(cell['pairs'] for cell in cells):.0f} pairs ({verdicts})"
        )

    for name, b in ("itself", resnet), ("20% more work", heavier_resnet(resnet)):
        now, then = [], []
        timers = functools.partial(compare_s, b, {}, now), functools.partial(compare_s, b, old, then)
        ours, theirs = zip(*in_turns(*timers, 2), strict=True)
        detail = f"{described(ours, now)} against {described(theirs, then)}"
        yield Row(f"compare with {name} / at {FIRST_RELEASE}", sum(ours) / sum(theirs), detail, most=0.33)


BENCHMARKS = one_run, short_commands, sweep, large_model, remembered_hashes, comparisons
