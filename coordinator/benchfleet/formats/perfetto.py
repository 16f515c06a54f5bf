"""Writes runs as a timeline in the Trace Event format, which Perfetto and chrome://tracing open."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from benchfleet_protocol.journal import Journal

from ..journal.readers import read_sensor_readings, read_trace
from ..results import Run
from ..results.traces import lane_names

Slice = tuple[int, int, str]  # its start and duration in ns, and its name
Track = tuple[str, Iterable[Slice]]
PHASES = {"host": "host", "enqueue": "enqueue", "h2d": "H2D", "compute": "compute", "d2h": "D2H"}


def write(runs: Iterable[tuple[str, Run, Journal]]) -> Iterator[str]:
    """Yields the pieces of the file's text. Each named run is a process, and all start at time 0."""
    yield '{"displayTimeUnit": "ns", "traceEvents": ['
    events = (event for pid, run in enumerate(runs, 1) for event in _events(pid, *run))
    for number, event in enumerate(events):
        yield (",\n" if number else "\n") + json.dumps(event, separators=(",", ":"))
    yield "\n]}\n"


def _events(pid: int, title: str, run: Run, journal: Journal) -> Iterator[dict[str, Any]]:
    tracks, zero_ns, end_ns = _tracks(journal)
    if run.profile:
        ends = np.cumsum([0, *(round(layer.mean_ms * 1e6) for layer in run.profile)]).tolist()
        layers = [(end_ns + ends[at], ends[at + 1] - ends[at], layer.name) for at, layer in enumerate(run.profile)]
        tracks.append(("layers: means of a separate pass", layers))

    yield {"ph": "M", "pid": pid, "tid": 0, "name": "process_name", "args": {"name": title}}
    tid = pid * 100_000  # viewers take a thread's id to be unique among all processes
    for name, slices in tracks:
        rows: list[list[int]] = []  # each with its id, and when it is free
        for start, duration, what in slices:
            if not (row := next((row for row in rows if row[1] <= start), None)):  # queries that wait together
                tid += 1
                rows.append(row := [tid, 0])
                metadata = {"ph": "M", "pid": pid, "tid": tid}
                label = f"{name} ({len(rows)})" if len(rows) > 1 else name
                yield {**metadata, "name": "thread_name", "args": {"name": label}}
                yield {**metadata, "name": "thread_sort_index", "args": {"sort_index": tid}}
            row[1] = start + duration
            # A nanosecond short, or rounding to microseconds could make it overlap the next.
            times = {"ts": (start - zero_ns) / 1000, "dur": max(duration - 1, 0) / 1000}
            yield {"ph": "X", "pid": pid, "tid": row[0], "name": what, **times}
    for sample in read_sensor_readings(journal):
        for key, value in sample.items():
            if key != "time_ns" and type(value) in (int, float):
                at = max(sample["time_ns"] - zero_ns, 0) / 1000
                yield {"ph": "C", "pid": pid, "tid": 0, "name": key, "ts": at, "args": {"value": value}}


def _tracks(journal: Journal) -> tuple[list[Track], int, int]:
    """Returns the run's tracks, and the times at which they start and end."""
    if (trace := read_trace(journal)) is None:
        lengths = [header["duration_ns"] for header in journal.headers("program")]
        return [("program", [(0, length, "program")]) for length in lengths], 0, max(lengths, default=0)

    def slices(phase: str, rows: Any) -> Iterator[Slice]:
        starts, durations = trace.start_ns[phase], trace.duration_ns[phase]
        for row in rows[np.argsort(starts[rows], kind="stable")].tolist():
            yield int(starts[row]), int(durations[row]), "warm-up" if row < trace.warmup else PHASES[phase]

    lanes = lane_names(trace)
    tracks: list[Track] = [
        (f"{lane} {name}".strip(), slices(phase, np.flatnonzero(lanes == lane)))
        for lane in np.unique(lanes).tolist()
        for phase, name in PHASES.items()
        if phase in trace.start_ns
    ]
    if trace.pace:  # as slices, a backlog would take a track for each query in it
        late = np.flatnonzero(trace.duration_ns["response"][trace.warmup :] > trace.pace.deadline_ns) + trace.warmup
        deadlines = (trace.start_ns["response"][late] + trace.pace.deadline_ns).tolist()
        tracks.append(("missed deadlines", [(at, 0, "missed") for at in deadlines]))
    zero_ns = min(int(starts.min()) for starts in trace.start_ns.values())
    return tracks, zero_ns, int(trace.span_ns[1].max())
