"""`compare` on real runs: a model must never be slower than itself, and one with a fifth more work must never pass.

Exits 1 if either happens.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

SAME, HEAVIER = 20, 10
FLAGS = ["--warmup", "30ms", "--duration", "150ms", "--set", "options.threads=1", "--json"]


def chain(path, layers):
    weights = np.random.RandomState(0).randn(layers, 256, 256).astype(np.float32) / 16
    nodes = [helper.make_node("MatMul", [f"t{at}", f"w{at}"], [f"t{at + 1}"]) for at in range(layers)]
    ends = [[helper.make_tensor_value_info(f"t{at}", TensorProto.FLOAT, [64, 256])] for at in (0, layers)]
    graph = helper.make_graph(
        nodes, "chain", *ends, [numpy_helper.from_array(matrix, f"w{at}") for at, matrix in enumerate(weights)]
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path)
    return path


def tally(title, a, b, times):
    cells = []
    for _ in range(times):
        done = subprocess.run(
            [sys.executable, "-m", "benchfleet", "compare", a, b, *FLAGS], capture_output=True, text=True
        )
        cells += json.loads(done.stdout)["cells"]
    verdicts, ratios = Counter(cell["verdict"] for cell in cells), [cell["ratio"] for cell in cells]
    pairs = sum(cell["pairs"] for cell in cells) / times
    print(
        f"{title}: {dict(verdicts)}; ratios {min(ratios):.3f} to {max(ratios):.3f}; {pairs:.0f} pairs on average",
        flush=True,
    )
    return verdicts


def main():
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["BENCHFLEET_HOME"] = f"{folder}/home"
        ten, twelve = chain("ten.onnx", 10), chain("twelve.onnx", 12)
        same, heavier = tally("itself", ten, ten, SAME), tally("20% more work", ten, twelve, HEAVIER)
    sys.exit(1 if same["slower"] or heavier["pass"] else 0)


if __name__ == "__main__":
    main()
