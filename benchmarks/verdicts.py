"""Runs real comparisons: ResNet-18 must never be slower than itself, and never pass with 20% more work.

Exits 1 if either happens. docs/compare.md has the results.
"""

import contextlib
import multiprocessing
import os
import random
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import onnx

import benchfleet
import corpus
from common import in_a_new_home


def heavier_resnet(resnet: Path) -> Path:
    """Writes a ResNet-18 in which three of the 3x3 convolutions are applied twice. Each adds 6.4% to its work."""
    model = onnx.load(resnet)
    shapes = {tensor.name: list(tensor.dims) for tensor in model.graph.initializer}
    nodes = list(model.graph.node)
    for channels in 64, 128, 256:
        square = [channels, channels, 3, 3]
        at, node = next((at, n) for at, n in enumerate(nodes) if n.op_type == "Conv" and shapes[n.input[1]] == square)
        nodes.insert(at, first := onnx.NodeProto())
        first.CopyFrom(node)
        first.name = first.output[0] = node.input[0] = f"added_{channels}"
    graph = model.graph
    model.graph.CopyFrom(onnx.helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer))
    onnx.save(model, path := Path("heavier.onnx").absolute())
    return path


def _disturb() -> None:
    """Takes a share of one core, which jumps to a new level every few seconds."""
    levels = random.Random(0)
    while True:
        share, until = levels.uniform(0, 0.5), time.monotonic() + levels.expovariate(1 / 4)
        while (now := time.monotonic()) < until:
            while time.monotonic() < now + 0.01 * share:
                pass
            time.sleep(0.01 * (1 - share))


@contextlib.contextmanager
def noisy_neighbour() -> Iterator[None]:
    (process := multiprocessing.Process(target=_disturb, daemon=True)).start()
    try:
        yield
    finally:
        process.kill()


def tally(title: str, a: Path, b: Path, times: int) -> Counter[str]:
    started = time.perf_counter()
    with benchfleet.connect() as client:
        cells = [client.compare(a, b, {"options.threads": 1}).cells[0] for _ in range(times)]
    verdicts, ratios = Counter(cell.verdict for cell in cells), [cell.ratio for cell in cells]
    pairs, seconds = sum(cell.pairs for cell in cells) / times, (time.perf_counter() - started) / times
    print(f"{title}: {dict(verdicts)}; ratios {min(ratios):.3f} to {max(ratios):.3f};", end=" ")
    print(f"on average {pairs:.0f} pairs and {seconds:.0f} s", flush=True)
    return verdicts


def main(times: int = 10) -> bool:
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # one core, so that the neighbour takes time from the runs
    wrong = 0
    with in_a_new_home():
        heavier = heavier_resnet(resnet := corpus.model("resnet18"))
        for host, noise in ("as it is", contextlib.nullcontext), ("with a noisy neighbour", noisy_neighbour):
            with noise():
                wrong += tally(f"itself, {host}", resnet, resnet, times)["slower"]
                wrong += tally(f"20% more work, {host}", resnet, heavier, times)["pass"]
    return not wrong


if __name__ == "__main__":
    sys.exit(not main(*map(int, sys.argv[1:])))
