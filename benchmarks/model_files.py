"""The memory that reading a model takes, against the size of its files."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import models
from common import BIN, Row

WIDTH = 7240  # of a square weight of 200 MiB

# A child starts with its parent's peak, so a small process stands between.
_MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def peak_mib(*arguments: str) -> float:
    line = [sys.executable, "-c", _MEASURE, str(BIN / "benchfleet"), *arguments]
    return int(subprocess.run(line, check=True, stdout=subprocess.PIPE).stdout) / 1024


def model_memory() -> Iterator[Row]:
    for where in "inside", "external":
        model = models.dense(f"{where}/model.onnx", width=WIDTH, external=where == "external")
        size = sum(path.stat().st_size for path in Path(where).iterdir()) / 2**20
        for command, *flags in ["inspect"], ["graph", "--dim", "batch=1", "-e"], ["run", "--dry-run"]:
            peak = peak_mib(command, model, *flags)
            yield Row(f"{command}'s peak memory / files, weights {where}", peak / size, f"{peak:.0f} MiB", most=3)


BENCHMARKS = (model_memory,)
