"""Holds `explain`, the output check and layer times against published models. docs/explain.md has the method.

Runs the parts that are named, or all: faults, repairs, times, speed, reductions. Exits 1 if a target is missed.
"""

import contextlib
import json
import os
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import benchfleet
import corpus
import plugins
import real_tokens
from common import BIN, Row, in_a_new_home, in_turns, launch_s, mebibytes, ratio
from corpus import answers, faults
from helpers import descendants

ONCE = {"timing.warmup": "0", "timing.iterations": 1}
FAULTS = {"resnet18": 45, "resnet50": 30, "minilm": 45, "vit": 15, "detr": 15, "whisper": 15}
RESNETS = "resnet18", "resnet50"
DAMAGED = "coarse weights", "/layer3/layer3.0/conv2/Conv"


def command(*words: object) -> Any:
    done = subprocess.run([BIN / "benchfleet", *map(str, words), "--json"], capture_output=True, text=True)
    return json.loads(done.stdout)


@dataclass
class Outcome:
    """`rank` is the faulty layer's place in `explain`, and `first_rank` among the tensors out of tolerance."""

    run: str
    error: float
    passes: bool
    changed: int
    answers: int
    rank: int | None = None
    first_rank: int | None = None


class Subject:
    """A float model, against which its other forms are run on its samples."""

    def __init__(self, client: benchfleet.Client, name: str) -> None:
        self.client, self.name, self.model = client, name, corpus.model(name)
        self.products = faults.products(self.model)
        self.run, self.outputs = self._answers(self.model)
        self._dumps: dict[str, str] = {}

    def _answers(self, model: Path | str) -> tuple[str, list[dict[str, Any]]]:
        (run,) = self.client.run(model, {**ONCE, "data.files": corpus.samples(self.name)}).runs
        return run.id, [{key: each[None] for key, each in one.outputs.items()} for one in self.client.answers(run.id)]

    def judge(self, model: Path | str) -> Outcome:
        run, outputs = self._answers(model)
        with np.errstate(all="ignore"):
            errors = [
                np.max([np.linalg.norm(b[key] - a[key]) / np.linalg.norm(a[key]) for key in a])
                for a, b in zip(self.outputs, outputs, strict=True)
            ]
        error = float(np.nan_to_num(np.sqrt(np.mean(np.square(errors))), nan=np.inf, posinf=np.inf))
        passes = all(each.ok for each in self.client.diff(self.run, run).outputs)
        return Outcome(run, error, passes, *answers.changed(self.name, self.outputs, outputs))

    def plant(self, form: str, kind: str, node: str, strength: float = 1) -> str:
        feed = next(iter(corpus.feeds(self.name).values()))
        return faults.plant(corpus.model(self.name, form), "faulty.onnx", kind, node, strength, feed)

    def rank(self, outcome: Outcome, node: str) -> None:
        found = self.client.explain(self.run, outcome.run, worst=1)
        (sample,), dumped = found.samples, self.client.jobs(1)[0].id
        outcome.rank = next((at for at, each in enumerate(found.layers, 1) if node in each.nodes), None)
        if sample not in self._dumps:
            path = corpus.samples(self.name) / f"{sample}.npz"
            inputs = {"inputs": {name: {"file": path} for name in np.load(path)}}
            self._dumps[sample] = self.client.run(self.model, {**ONCE, **inputs, "collect.layers": True}).id
        own = {self.products[node], *(each.tensor for each in found.layers if node in each.nodes)}
        outside = [each.name for each in self.client.diff(self._dumps[sample], dumped).values if each.ok is False]
        outcome.first_rank = next((at for at, name in enumerate(outside, 1) if name in own), None)


def chosen_faults(subject: Subject) -> Iterator[tuple[str, str, str, float]]:
    """Each kind in turn, with a seeded choice of form, node and strength."""
    chance = random.Random(subject.name)
    nodes = [each for each in subject.products if subject.name in RESNETS or "MatMul" in each]  # those in int8
    for number in range(FAULTS[subject.name]):
        kind = faults.KINDS[number % len(faults.KINDS)]
        form = "fp16" if "fp16" in kind else chance.choice(corpus.FORMS)
        yield form, kind, chance.choice(nodes), chance.choice([0.25, 0.5, 1, 2])


def share(name: str, found: list[bool], **limit: float) -> Row:
    return Row(name, 100 * sum(found) / len(found), f"{sum(found)} of {len(found)}", **limit)


def planted() -> Iterator[Row]:
    sound: list[Outcome] = []
    faulty: list[Outcome] = []
    doubled: list[Outcome] = []
    for name in corpus.MODELS:
        with in_a_new_home(), benchfleet.connect() as client:
            subject = Subject(client, name)
            plain = {form: subject.judge(corpus.model(name, form)) for form in corpus.FORMS}
            for form, each in plain.items():
                print(f"  {name} {form}: {each}", flush=True)
            sound += plain.values()
            for form, kind, node, strength in [("qdq", *DAMAGED, 1)] * (name == "resnet18") + [*chosen_faults(subject)]:
                faulty.append(each := subject.judge(subject.plant(form, kind, node, strength)))
                if each.error >= 2 * plain[form].error:
                    subject.rank(each, node)
                    doubled.append(each)
                print(f"  {name} {form}, {kind} x{strength} at {node}: {each}", flush=True)
    yield Row("faults that double the error", len(doubled), f"of {len(faulty)} planted", least=100)
    yield share("explain: first, %", [each.rank == 1 for each in doubled], least=90)
    yield share("explain: in the first three, %", [each.rank in (1, 2, 3) for each in doubled], least=98)
    yield share("first out of tolerance: first, %", [each.first_rank == 1 for each in doubled])
    yield share("first out of tolerance: in the first three, %", [each.first_rank in (1, 2, 3) for each in doubled])
    yield share("sound models that pass, %", [each.passes for each in sound if not each.changed], least=100)
    yield share(
        "models broken as they come that fail, %", [not each.passes for each in sound if each.changed], least=100
    )
    yield share(
        "faults that change answers and fail, %", [not each.passes for each in faulty if each.changed], least=100
    )
    yield share("milder faults that pass, %", [each.passes for each in faulty if not each.changed])


def repairs() -> Iterator[Row]:
    nodes = "/layer3/layer3.0/conv2/Conv", "/layer2/layer2.1/conv1/Conv", "/layer4/layer4.0/conv2/Conv"
    cases = [
        ("qdq", "coarse weights", nodes[0], 2),
        ("qdq", "clipped range", nodes[1], 2),
        ("qdq", "swapped channels", nodes[2], 2),
        ("operator", "wrong scale", nodes[0], 2),
        ("operator", "clipped range", nodes[1], 2),
        ("fp16", "fp16 overflow", nodes[1], 2),
        ("dynamic", None, None, 0),
    ]
    for name in RESNETS:
        with in_a_new_home(), benchfleet.connect() as client:
            subject = Subject(client, name)
            for form, kind, node, strength in cases:
                model = subject.plant(form, kind, node, strength) if kind and node else corpus.model(name, form)
                title = f"{name} {form}, {kind or 'as it comes'}"
                found = client.explain(subject.run, subject.judge(model).run, repair="repaired.onnx")
                if not (repair := found.repair):
                    yield Row(f"{title}: repaired", 0, " ".join(found.notes), least=1)
                    continue
                after = subject.judge(repair.file)
                detail = f"{len(repair.layers)} layers, error {found.output_error:.3g} to {repair.output_error:.3g}"
                yield Row(f"{title}: passes", after.passes, f"{detail}, {repair.latency_ratio:.2f}x B's time", least=1)
                yield Row(f"{title}: size, %", 100 * repair.size_bytes / subject.model.stat().st_size, most=60)


def times() -> Iterator[Row]:
    flags = "--profile", "--duration", "300ms", "--set", "options.threads=1"
    with in_a_new_home():
        for name in RESNETS:
            for form in corpus.FORMS[1:]:
                pair = corpus.model(name), corpus.model(name, form)
                rows = command("compare", *pair, *flags, "--pairs", 2)["cells"][0]["layers"]
                small = [row["a_ms"] for row in rows if row["a_ms"] and row["b_ms"] and 0 < len(row["nodes"]) <= 4]
                matched = 100 * sum(small) / sum(row["a_ms"] or 0 for row in rows)
                yield Row(f"{name} {form}: A's time in small matched rows, %", matched, f"{len(rows)} rows", least=90)
        model = corpus.model("resnet18")
        rows = [
            row
            for _ in range(20)
            for row in command("compare", model, model, *flags, "--pairs", 10)["cells"][0]["layers"]
        ]
        yield share(
            "against itself: rows that leave out 0, %",
            [not row["low_ms"] <= 0 <= row["high_ms"] for row in rows],
            most=7,
        )


def peak_mib(*words: object) -> float:
    """Of the command's processes together, read 20 times a second."""
    process, peak = subprocess.Popen(list(map(str, words)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL), 0.0
    while process.poll() is None:
        with contextlib.suppress(OSError, IndexError):  # one has just ended
            peak = max(peak, mebibytes(process.pid) + sum(mebibytes(pid, "VmRSS") for pid in descendants(process.pid)))
        time.sleep(0.05)
    assert process.returncode == 0
    return peak


def speed() -> Iterator[Row]:
    from polygraphy.json import save_json

    a, b = corpus.model("resnet50"), corpus.model("resnet50", "qdq")
    sample = corpus.samples("resnet50") / "chelsea.npz"
    ours = BIN / "benchfleet", "explain", a, b, "--input", f"image={sample}"

    def polygraphy_s() -> float:
        command = BIN / "polygraphy", "run"
        flags = "--onnxrt", "--onnx-outputs", "mark", "all", "--load-inputs", "inputs.json"
        started = time.perf_counter()
        subprocess.run([*command, a, *flags, "--save-outputs", "a.json"], check=True, capture_output=True)
        done = subprocess.run([*command, b, *flags, "--load-outputs", "a.json"], capture_output=True, text=True)
        assert "Accuracy Summary" in done.stdout  # it exits 1, since it finds the tensors out of its tolerance
        return time.perf_counter() - started

    def explain_s() -> float:
        with in_a_new_home():
            return launch_s(*ours)

    with in_a_new_home():
        folder = Path.cwd()
        save_json([dict(np.load(sample))], "inputs.json")
        yield Row("explain on ResNet-50: peak memory, MiB", peak_mib(*ours), most=2e9 / 2**20)
        pairs = in_turns(explain_s, lambda: os.chdir(folder) or polygraphy_s(), 5)
        yield ratio("explain on ResNet-50, against Polygraphy", pairs, "s", most=3)


def reductions() -> Iterator[Row]:
    """Has a test engine miscompute a random node, or two that are fused, and holds `reduce` against Polygraphy's."""
    for name, polygraphy_checks in ("resnet50", 14), ("minilm", 15):
        with in_a_new_home(), benchfleet.connect() as client:
            os.environ["PYTHONPATH"] = site = plugins.install_standin("planted")
            sys.path.insert(0, site)
            sample = min(corpus.samples(name).iterdir())
            values = {"engine": "planted", "inputs": {key: {"file": sample} for key in np.load(sample)}}
            for what, tries, faulty in zip(("one node", "two fused nodes"), (20, 3), float_nodes(name), strict=True):
                found, checks, invisible = [], [], 0
                while len(found) < tries:
                    wrong = faulty.pop()
                    result = client.reduce(corpus.model(name), values, set_b={"options.wrong": wrong}, output="out")
                    shutil.rmtree("out", ignore_errors=True)
                    client.store_gc(older_than=0, delete=True)
                    print(wrong, result.nodes, result.checks, result.reason or "", file=sys.stderr)
                    if "outputs agree" in (result.reason or ""):  # as when a normalisation undoes it
                        invisible += 1
                    else:
                        found.append(result.nodes == wrong)
                        checks.append(result.checks)
                yield share(f"{name}: exactly the {what}", found, least=95)
                detail = f"{min(checks)} to {max(checks)}; {invisible} more faults did not reach the outputs"
                yield Row(
                    f"{name}: checks for {what}", np.mean(checks), detail, polygraphy_checks if tries > 3 else None
                )


def float_nodes(name: str) -> tuple[list[list[str]], list[list[str]]]:
    """Returns in random order the nodes that compute floats, and the pairs of those that an engine could fuse."""
    graph = onnx.shape_inference.infer_shapes(onnx.load(corpus.model(name))).graph
    floats = {port.name for port in [*graph.value_info, *graph.output] if port.type.tensor_type.elem_type == 1}
    nodes = [node for node in graph.node if node.op_type != "Constant" and node.output[0] in floats]
    readers = {node.name: [other for other in graph.node if node.output[0] in other.input] for node in nodes}
    pairs = [[first, after[0].name] for first, after in readers.items() if len(after) == 1 and after[0].name in readers]
    singles = [[name] for name in readers]
    return random.Random(0).sample(singles, len(singles)), random.Random(0).sample(pairs, len(pairs))


PARTS = {"faults": planted, "repairs": repairs, "times": times, "speed": speed, "reductions": reductions}
PARTS |= {"tokens": real_tokens.tokens, "token_faults": real_tokens.token_faults}


def main(names: list[str]) -> bool:
    if set(names) - PARTS.keys():
        sys.exit(f"the parts are: {' '.join(PARTS)}")
    missed = False
    for name in names or PARTS:
        for row in PARTS[name]():
            print(row, flush=True)
            missed |= row.missed
    return not missed


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]))
