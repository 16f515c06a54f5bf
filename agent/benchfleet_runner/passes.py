"""What the engines' passes have in common, apart from the timing loops."""

from __future__ import annotations

import contextlib
import time
import traceback
from typing import Callable, Iterator

import numpy as np

from .recorder import Fault, Recorder

PROFILE_S, PROFILE_ROWS = 1.0, 2000
LAYERS_PER_RECORD = 8


@contextlib.contextmanager
def blaming(what: str, explain: Callable[[str, Exception], Fault]) -> Iterator[None]:
    """Turns a library's exceptions into faults."""
    try:
        yield
    except (Fault, MemoryError, OSError):
        raise
    except Exception as error:
        traceback.print_exc()
        raise explain(what, error) from error


def repeat(step: Callable[[], object], duration_s: float, least: int, most: int) -> int:
    deadline, count = time.perf_counter() + duration_s, 0
    while count < least or (count < most and time.perf_counter() < deadline):
        step()
        count += 1
    return count


def record_profile(layers: list[tuple[dict[str, str], list[int]]], recorder: Recorder) -> None:
    """Each layer comes with its nanoseconds in every iteration."""
    for first in range(0, len(layers), LAYERS_PER_RECORD):
        described, times = zip(*layers[first : first + LAYERS_PER_RECORD])
        recorder.write("profile", np.array(times, "<i8").tobytes(), layers=described, rows=len(times[0]))


def warn_of_missing_layers(names: list[str], why: str, recorder: Recorder) -> None:
    if names:
        some = ", ".join(names[:3]) + (", ..." if names[3:] else "")
        recorder.warning("layers_missing", f"{len(names)} of the chosen tensors were not dumped ({some}): {why}.")


def record_peak_memory(recorder: Recorder) -> None:
    # Not getrusage: its maximum survives exec, so it would count the agent's memory.
    try:
        with open("/proc/self/status") as status:
            kibibytes = next(int(line.split()[1]) for line in status if line.startswith("VmHWM:"))
    except (OSError, StopIteration):
        return
    recorder.metric("peak_memory_mib", kibibytes / 1024, "MiB")
