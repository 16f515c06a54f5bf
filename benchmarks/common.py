"""What the benchmarks share: how two things take turns, and how a result is told."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent


@dataclass(frozen=True)
class Row:
    """`value` is held against the limits. A row with neither is only shown."""

    name: str
    value: float
    detail: str = ""
    most: float | None = None
    least: float | None = None

    @property
    def missed(self) -> bool:
        return (self.most is not None and self.value > self.most) or (
            self.least is not None and self.value < self.least
        )

    def __str__(self) -> str:
        target = f"<= {self.most:g}" if self.most is not None else "" if self.least is None else f">= {self.least:g}"
        return f"{self.name:54} {self.value:8.4g} {target:8} {'MISSED' * self.missed:6} {self.detail}"


@contextlib.contextmanager
def in_a_new_home() -> Iterator[None]:
    with tempfile.TemporaryDirectory(prefix="benchfleet-") as folder:
        os.chdir(folder)
        os.environ.update(BENCHFLEET_HOME=f"{folder}/home", BENCHFLEET_LOCK_DIR=folder)
        try:
            yield
        finally:
            os.chdir(ROOT)


def in_turns(
    ours: Callable[[], float], theirs: Callable[[], float], rounds: int, first: int = 0
) -> list[tuple[float, float]]:
    """Who goes first alternates."""
    return [(ours(), theirs()) if turn % 2 else (theirs(), ours())[::-1] for turn in range(first, first + rounds)]


def ratio(name: str, pairs: list[tuple[float, float]], unit: str, **limit: float) -> Row:
    """The median of the rounds' ratios."""
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    return Row(name, statistics.median(a / b for a, b in pairs), f"{ours:.4g} against {theirs:.4g} {unit}", **limit)


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def launch_s(*command: object) -> float:
    return seconds(lambda: subprocess.run(list(map(str, command)), check=True, capture_output=True))


def mebibytes(pid: int, field: str = "VmHWM") -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition(f"{field}:")[2].split()[0]) / 1024


def cores(pid: int, over_s: float) -> float:
    """How much of a core the process uses."""

    def used_ns() -> int:
        return sum(int(each.read_text().split()[0]) for each in Path(f"/proc/{pid}/task").glob("*/schedstat"))

    before = used_ns()
    time.sleep(over_s)
    return (used_ns() - before) / 1e9 / over_s
