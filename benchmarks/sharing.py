"""Runs that share a host: how much sooner a sweep ends, and what neighbours cost."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import gpus
import models
from benchfleet.api.demo import demo_model
from benchfleet_protocol.requests import GetOverview
from common import Row, in_turns, ratio, seconds
from lab import Lab, cpu_sets


def cpu_sets_sweep() -> Iterator[Row]:
    """Both sides run on the same two sets, so that each run has one thread."""
    model, values = demo_model(Path.cwd()), {"on": "*/cpu:*", "pick": "any", "timing.iterations": 200}
    with Lab(Path.cwd()) as lab:
        admin, _ = lab.serve(heartbeat="2s"), lab.agent("a", config=cpu_sets())

        def sweep_s(isolation: str) -> float:
            def run() -> None:
                assert admin.run(model, {**values, "isolation": isolation}, sweep={"seed": list(range(8))}).ok

            return seconds(run)

        pairs = in_turns(lambda: sweep_s("device"), lambda: sweep_s("host"), 5)
        yield ratio("a sweep on two CPU sets, sharing / one at a time", pairs, "s", most=0.6)
        (cost,) = admin.doctor("a", neighbours=True).neighbours
        detail = f"{cost.verdict}: {cost.low:.3f} to {cost.high:.3f} in {cost.pairs} pairs"
        yield Row("  median beside a neighbour / alone", cost.ratio, detail)


def gpus_sweep() -> Iterator[Row]:
    """Each sweep has a new model, which must be fetched and built. Stand-in GPUs take no time, so the runs sleep."""
    values = {"engine": "tensorrt", "on": "a", "pick": "any", "timing.warmup": "0", "timing.iterations": 2}
    seeds, builds, transfers = itertools.count(), [], []
    with Lab(Path.cwd()) as lab:
        admin = lab.serve(heartbeat="2s")
        lab.agent("a", config=gpus.simulated(gpus=",".join(["A"] * 8), mig=1))

        def sweep_s(isolation: str) -> float:
            model, jobs = models.dense(seed=next(seeds), width=1024), []
            sent = lab.ask(GetOverview())["moved_bytes"]["out"]
            keys = {**values, "isolation": isolation, "options.start_delay": "5s"}
            took = seconds(lambda: jobs.append(admin.run(model, keys, sweep={"seed": list(range(8))})))
            builds.append(sum("build_s" in run.metrics for run in gpus.succeeded(jobs[0])))
            transfers.append((lab.ask(GetOverview())["moved_bytes"]["out"] - sent) / Path(model).stat().st_size)
            return took

        pairs = in_turns(lambda: sweep_s("device"), lambda: sweep_s("host"), 3)
    yield ratio("a sweep on eight GPUs, sharing / one at a time", pairs, "s", most=0.25)
    yield Row("  builds in a sweep, at most", max(builds), most=1, least=1)
    yield Row("  bytes sent / the model's, at most", max(transfers), most=1.01, least=1)


BENCHMARKS = cpu_sets_sweep, gpus_sweep
