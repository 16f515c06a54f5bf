"""`--exportTimes`: a JSON object to each query."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...results import Trace

PHASES = {"enqueue": "Enq", "h2d": "H2d", "compute": "Compute", "d2h": "D2h"}
LONGEST_MS = 1e12

Column = NDArray[np.int64]


def parse(text: str) -> Trace:
    """Returns the queries' times, or raises ValueError. Nothing in the file says which rows are warm-up."""
    rows = json.loads(text)

    def column(key: str) -> Column:
        try:
            values = np.array([row[key] for row in rows], np.float64)
        except (KeyError, TypeError, OverflowError):
            raise ValueError(f"a query has no number for {key}") from None
        if values.ndim != 1 or not (np.abs(values) < LONGEST_MS).all():
            raise ValueError(f"{key} is not a time in every query")
        return np.round(values * 1e6).astype(np.int64)

    names = dict(PHASES)
    if "inMs" in rows[0]:  # 7.x. In 7.1 and 7.2 the stamps of the enqueue and the input hold each other's values
        names = {"enqueue": "In", "h2d": "Enq"} if "startEnqMs" in rows[0] else {"h2d": "In"}
        names |= {"compute": "Compute", "d2h": "Out"}
    starts = {phase: column(f"start{name}Ms") for phase, name in names.items()}
    # Stamps have six digits, so past a second they step by 0.01 ms. Durations have keys of their own.
    keys = ("inMs", "computeMs", "outMs") if "inMs" in rows[0] else ("h2dMs", "computeMs", "d2hMs")
    durations = dict(zip(("h2d", "compute", "d2h"), map(column, keys), strict=True))
    if "enqueue" in names:
        durations = {"enqueue": column(f"end{names['enqueue']}Ms") - starts["enqueue"], **durations}
    if any((values < 0).any() for values in durations.values()):
        raise ValueError("a query has a negative duration")

    if "endToEndMs" in rows[0]:
        starts["d2h"] = starts["h2d"] + column("endToEndMs") - durations["d2h"]
    elif not (durations["h2d"].any() or durations["d2h"].any()):  # transfers were off
        starts["d2h"] = starts["compute"] + durations["compute"]
    else:  # rounding must not make a query shorter than its parts
        starts["d2h"] = np.maximum(starts["d2h"], starts["h2d"] + durations["h2d"] + durations["compute"])
    return Trace(starts, durations)


def with_warmup(trace: Trace, warmup_s: float) -> Trace:
    """Returns the trace with the queries that start within `warmup_s` marked as warm-up."""
    warm = trace.start_ns["compute"] >= round(warmup_s * 1e9)
    return replace(trace, warmup=int(warm.argmax()) if warm.any() else len(warm))


def complete(trace: Trace, warmup_s: float) -> Trace:
    """Returns the trace as trtexec would have it: all four phases, no gaps, and a warm-up that ends at `warmup_s`."""
    if "host" in trace.start_ns:  # this phase is the latency, and trtexec has no place for it
        trace = replace(
            trace, start_ns={"compute": trace.start_ns["host"]}, duration_ns={"compute": trace.duration_ns["host"]}
        )
    start, zeros = trace.start_ns["compute"], np.zeros_like(trace.start_ns["compute"])
    starts = {"enqueue": start, "h2d": start, "d2h": start + trace.duration_ns["compute"], **trace.start_ns}
    durations = {phase: trace.duration_ns.get(phase, zeros) for phase in PHASES}
    gap_starts, lengths = np.array(sorted([(-(2**62), 0), *trace.gaps])).T
    paused = np.cumsum(lengths)[np.searchsorted(gap_starts, starts["h2d"], side="right") - 1]
    gapless = start - paused
    boundary = round(warmup_s * 1e9)
    if gapless[trace.warmup] < boundary or (gapless[: trace.warmup] >= boundary).any():
        paused += gapless[trace.warmup] - boundary
    return Trace({phase: starts[phase] - paused for phase in PHASES}, durations, trace.warmup)


def write(trace: Trace, warmup_s: float) -> Iterator[str]:
    """Yields the file in pieces, to the nanosecond. It has the keys of 8.2, the version that has them all."""
    trace = complete(trace, warmup_s)
    columns: dict[str, Any] = {}
    starts, durations = trace.start_ns, trace.duration_ns
    for phase, name in PHASES.items():
        columns[f"start{name}Ms"], columns[f"end{name}Ms"] = starts[phase], starts[phase] + durations[phase]
    columns |= {f"{phase}Ms": durations[phase] for phase in ("h2d", "compute", "d2h")}
    columns["latencyMs"] = durations["h2d"] + durations["compute"] + durations["d2h"]
    columns["endToEndMs"] = columns["endD2hMs"] - columns["startH2dMs"]
    template = "{{ " + ", ".join(f'"{key}" : {{}}' for key in columns) + " }}\n"
    yield "[\n"
    for number, row in enumerate(np.array(list(columns.values())).T / 1e6):
        yield (", " if number else "  ") + template.format(*row.tolist())
    yield "]\n"
