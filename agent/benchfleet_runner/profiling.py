"""The profile pass: repeats an inference, and records each layer's time in it. Runs on Python 3.5."""

import struct
import time
from collections import Counter, OrderedDict
from typing import Any, Callable, Dict, Iterable, List, Optional, Tuple

from .recorder import Recorder

PROFILE_S = 1.0
PROFILE_ROWS = 2000
LAYERS_PER_RECORD = 8


class Layer:
    """A layer's time in one inference.

    `nodes` are the model's nodes that it covers, if they are known. `error_ns` is how far off the time may be, where
    such errors cancel in the mean. A layer gets no median if that is large.
    """

    def __init__(
        self, name: str, ns: int, type: Optional[str] = None, nodes: Optional[List[str]] = None, error_ns: int = 0
    ) -> None:
        self.name, self.ns, self.type, self.nodes, self.error_ns = name, ns, type, nodes, error_ns


def measure(step: Callable[[], Iterable[Layer]], iterations: int, recorder: Recorder) -> None:
    """Profiles one inference as a warm-up, and then up to `iterations` for a second."""
    rows = []  # type: List[Dict[Tuple[str, int], int]]
    headers = OrderedDict()  # type: Dict[Tuple[str, int], Dict[str, Any]]

    def add_row() -> None:
        seen = Counter()  # type: Dict[str, int]  # layers can share a name, and one in a loop runs many times
        rows.append({})
        for layer in step():
            seen[layer.name] += 1
            key = layer.name, seen[layer.name]
            rows[-1][key] = round(layer.ns)
            headers[key] = {"name": layer.name, "type": layer.type, "nodes": layer.nodes, "error_ns": layer.error_ns}

    with recorder.quiet("profile"):
        add_row()
        repeat(add_row, PROFILE_S, min(iterations, 3), min(iterations, PROFILE_ROWS))
    record([(header, [row.get(key, 0) for row in rows[1:]]) for key, header in headers.items()], recorder)


def repeat(step: Callable[[], object], duration_s: float, least: int, most: int) -> int:
    """Calls `step` for `duration_s`, but from `least` to `most` times. Returns how many."""
    deadline, count = time.perf_counter() + duration_s, 0
    while count < least or (count < most and time.perf_counter() < deadline):
        step()
        count += 1
    return count


def record(layers: List[Tuple[Dict[str, Any], List[int]]], recorder: Recorder) -> None:
    """Writes the `profile` records. Each layer comes with its nanoseconds in every iteration."""
    for first in range(0, len(layers), LAYERS_PER_RECORD):
        headers, times = zip(*layers[first : first + LAYERS_PER_RECORD])
        body = b"".join(struct.pack("<{}q".format(len(row)), *row) for row in times)
        recorder.write("profile", body, layers=headers, rows=len(times[0]))
