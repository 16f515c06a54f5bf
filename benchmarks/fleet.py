"""The daemons: how fast runs and bytes go through them, and what they cost at rest."""

import itertools
import math
import signal
import time
from collections.abc import Iterator
from pathlib import Path

import models
import rig
from benchfleet.analysis.compare import interim_sample_sizes, sequential_test
from benchfleet.formats import squeezenet
from benchfleet.results import ComparisonConfig
from benchfleet.results.comparison import CellComparison
from benchfleet_protocol.util.files import read_range
from common import Row, cores, in_turns, mebibytes, ratio, seconds
from helpers import until
from lab import Lab

GIB = 1 << 30
DUMP = {"on": "a", "timing.iterations": 1, "timing.warmup": "0", "collect.layers": "wide"}


def empty_runs() -> Iterator[Row]:
    """Compares runs a second with Dask's tasks.

    Dask runs only in its turns, since its idle workers would take a core. It gets the better of two tries.
    """
    model, count = models.relu(), 3000
    with rig.simulated_fleet("lab", 32, iterations=1) as lab, rig.bare("runs") as (_, address):

        def ours() -> float:
            started = time.perf_counter()
            job = lab.admin.run(model, {**rig.EMPTY_RUN, "repeats": count})
            assert job.counts == {"succeeded": count}
            return count / (time.perf_counter() - started)

        def dask() -> float:
            with rig.dask(32) as (client, _):
                return max(
                    count / seconds(lambda: client.gather(client.map(abs, range(count), pure=False))) for _ in range(2)
                )

        def bare() -> float:
            return count / seconds(lambda: rig.send_all(address, itertools.repeat(bytes(1500), count), 32))

        yield ratio("empty runs a second / Dask's tasks", in_turns(ours, dask, 3), "a second", least=1)
        yield ratio("  / bare loop with the same syncs", in_turns(ours, bare, 3), "a second")


def dumps() -> Iterator[Row]:
    """Times the delivery of 1 GiB. The coordinator is stopped while the runner writes, so that nothing else counts."""
    model = models.swelling(values=GIB // 4)
    with Lab(Path.cwd()) as lab:
        admin, agent = lab.serve(heartbeat="10s", lease="5m"), lab.agent("a")

        def ours() -> float:
            started, ended = (len(agent.events(event)) for event in ("runner started", "attempt ended"))
            job = admin.submit(model, DUMP)
            until(lambda: agent.events("runner started")[started:])
            lab.server.process.send_signal(signal.SIGSTOP)
            until(lambda: agent.events("attempt ended")[ended:], 120)
            lab.server.process.send_signal(signal.SIGCONT)
            return 1024 / seconds(lambda: admin.wait(job))

        def bare() -> float:
            path = max(Path("home/journals").iterdir(), key=lambda file: file.stat().st_size)
            with rig.bare("file") as (_, address):
                return 1024 / seconds(
                    lambda: rig.send_all(address, itertools.chain(read_range(path, 0, GIB), [b""]), 8)
                )

        yield ratio(
            "1 GiB of dumps / bare CURVE, SHA-256, fsync", in_turns(ours, bare, 5, first=1), "MiB/s", least=0.85
        )
        for name, daemon in ("coordinator", lab.server), ("agent", agent):
            yield Row(f"  the {name}'s peak memory, MiB", mebibytes(daemon.process.pid), most=150)


def backlog() -> Iterator[Row]:
    """Checks that a run's median does not suffer when it is queued behind a run that leaves 1 GiB."""
    Path("demo.onnx").write_bytes(squeezenet.build())
    model, config, logs = models.swelling(values=GIB // 4), ComparisonConfig(pairs=80), []
    with Lab(Path.cwd()) as lab:
        admin, _ = lab.serve(heartbeat="2s"), lab.agent("a")

        def median_ms(waiting: bool) -> float:
            for path in Path("home/journals").iterdir():  # or they would fill the disk
                path.unlink()
            if waiting:
                admin.submit(model, {**DUMP, "priority": 1})
            values = {"on": "a", "timing.duration": "1s", "options.threads": 1}
            return admin.run("demo.onnx", values).runs[0].summary.latency_ms.median

        for sample_size in interim_sample_sizes(config.pairs):
            pairs = in_turns(lambda: median_ms(True), lambda: median_ms(False), sample_size - len(logs))
            logs += [math.log(a / b) for a, b in pairs]
            if (cell := sequential_test(CellComparison(None, None, {}), logs, config)).verdict != "inconclusive":
                break
    detail = f"{cell.verdict}: {cell.ratio:.3f} ({cell.low:.3f} to {cell.high:.3f}) in {cell.pairs} pairs"
    yield Row("median behind a 1 GiB journal / idle, upper bound", cell.high, detail, most=1.05)


def idle_agent() -> Iterator[Row]:
    with Lab(Path.cwd()) as lab, rig.dask(1) as (_, (worker,)):
        admin, agent = lab.serve(heartbeat="2s"), lab.agent("a").process.pid
        admin.run(models.relu(), {"on": "a", "timing.iterations": 1})
        used = [100 * cores(pid, 20) for pid in (agent, worker)]
        sizes = [mebibytes(pid, "VmRSS") for pid in (agent, worker)]
    yield Row("idle agent, MiB", sizes[0], f"Dask's worker: {sizes[1]:.0f}", most=40)
    yield Row("idle agent, % of a core", used[0], f"Dask's worker: {used[1]:.2f}", most=0.5)


BENCHMARKS = empty_runs, dumps, backlog, idle_agent
