"""A run that another tool measured, and the journal that it becomes."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchfleet_protocol import journal, serde

from ..journal import tensors
from ..results import RunResult, Trace

PIECE = 1 << 20  # bytes in a record
ROWS_PER_RECORD = 1 << 15


@dataclass
class Imported:
    """A run of another tool. `reported` has the metrics as that tool gave them.

    Where there is a trace, the summary comes from that, unless the file `summary` has a more exact one.
    """

    engine: str
    reported: RunResult
    trace: Trace | None = None
    outputs: dict[str, NDArray[Any]] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)
    log: str = ""
    source: str = ""  # the file that it is known by
    settings: list[str] | None = None  # words for how it was run, where they are known
    circumstances: list[str] = field(default_factory=list)  # what may differ although the settings do not
    case: str | None = None  # sets it apart within its import. Runs with the same case are repeats


def records(run: Imported, attempt: str) -> Iterator[bytes]:
    """Yields the encoded records of the run's journal."""
    task = {"engine": run.engine, "settings": {}}
    first = {"format": journal.FORMAT, "attempt": attempt, "imported": True, "task": task, "conditions": {}}
    yield journal.encode({"kind": "attempt", **first} | ({"case": run.case} if run.case else {}))
    for _, piece in _pieces(run.log.encode(errors="replace")):
        yield journal.encode({"kind": "output"}, piece)
    for name, data in {"reported": json.dumps(serde.dump(run.reported)).encode(), **run.files}.items():
        for _, piece in _pieces(data):
            yield journal.encode({"kind": "file", "name": name}, piece)
    if run.trace:
        yield from _trace(run.trace)
    for name, array in run.outputs.items():
        data = tensors.encode(array)
        described = {"role": "output", "name": name, "sample": 0, "dtype": array.dtype.name, "shape": list(array.shape)}
        for offset, piece in _pieces(data):
            yield journal.encode({"kind": "tensor", **described, "offset": offset, "size": len(data)}, piece)
    yield journal.encode({"kind": "outcome", "error": None, "rebooted": False})


def _pieces(data: bytes) -> Iterator[tuple[int, bytes]]:
    return ((offset, data[offset : offset + PIECE]) for offset in range(0, max(len(data), 1), PIECE))


def _trace(trace: Trace) -> Iterator[bytes]:
    columns = np.array(
        [times[phase] for phase in trace.start_ns for times in (trace.start_ns, trace.duration_ns)], "<i8"
    )
    for warmup, part in (True, columns[:, : trace.warmup]), (False, columns[:, trace.warmup :]):
        for start in range(0, part.shape[1], ROWS_PER_RECORD):
            rows = part[:, start : start + ROWS_PER_RECORD]
            described = {"phases": list(trace.start_ns), "rows": rows.shape[1], "warmup": warmup, "gap": [0, 0]}
            yield journal.encode({"kind": "trace", **described}, rows.tobytes())
