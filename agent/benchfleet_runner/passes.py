"""What the engines' passes have in common, apart from the timing loops."""

from __future__ import annotations

import contextlib
import time
import traceback
from typing import Any, Callable, Iterator

import numpy as np

from .recorder import Fault, Recorder

PROFILE_S = 1.0
PROFILE_ROWS = 2000
LAYERS_PER_RECORD = 8


@contextlib.contextmanager
def translate_errors(what: str, explain: Callable[[str, Exception], Fault]) -> Iterator[None]:
    """Turns a library's exceptions into the Fault that `explain` makes of `what` and the exception."""
    try:
        yield
    except (Fault, MemoryError, OSError):
        raise
    except Exception as error:
        traceback.print_exc()
        raise explain(what, error) from error


def repeat(step: Callable[[], object], duration_s: float, least: int, most: int) -> int:
    """Calls `step` for `duration_s`, but from `least` to `most` times. Returns how many."""
    deadline, count = time.perf_counter() + duration_s, 0
    while count < least or (count < most and time.perf_counter() < deadline):
        step()
        count += 1
    return count


def record_profile(layers: list[tuple[dict[str, Any], list[int]]], recorder: Recorder) -> None:
    """Writes the `profile` records. Each layer comes with its nanoseconds in every iteration."""
    for first in range(0, len(layers), LAYERS_PER_RECORD):
        headers, times = zip(*layers[first : first + LAYERS_PER_RECORD])
        recorder.write("profile", np.array(times, "<i8").tobytes(), layers=headers, rows=len(times[0]))
