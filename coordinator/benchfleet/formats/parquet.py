"""A job as tidy Parquet tables. Their columns are the same for every job, so the files of many can be read as one."""

import contextlib
import json
from collections.abc import Callable, Iterator
from dataclasses import asdict, fields
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchfleet_protocol.journal import Journal

from ..analysis.figures import PHASES, RATES
from ..results import Job, Run, Stats, Trace
from .bodies import lanes_of, read_samples, read_trace
from .exports import destination

TEXT, WHOLE, REAL, FLAG = pa.string(), pa.int64(), pa.float64(), pa.bool_()
TIMED = "host", "enqueue", "h2d", "compute", "d2h", "response"
COLUMNS: dict[str, dict[str, Any]] = {
    "runs": {
        **dict.fromkeys(("job", "job_name"), TEXT),
        "created_at": pa.timestamp("ms", "UTC"),
        **dict.fromkeys(("state", "case_name", "device", "engine", "environment", "error", "warnings"), TEXT),
        **dict.fromkeys(("repeat", "iterations", "warmup_iterations", "missed_deadlines"), WHOLE),
        **dict.fromkeys(("walltime_s", "total_compute_s", *RATES), REAL),
        **{f"{phase}_{each.name}": REAL for phase in PHASES for each in fields(Stats)},
    },
    "traces": {
        "iteration": WHOLE,
        "warmup": FLAG,
        "lane": TEXT,
        **dict.fromkeys(("start_s", "latency_ms", *(f"{phase}_ms" for phase in TIMED)), REAL),
    },
    "attributes": {"kind": TEXT, "name": TEXT, "value": TEXT, "number": REAL},
    "metrics": {"name": TEXT, "value": REAL, "unit": TEXT, "better": TEXT},
    "checks": {"metric": TEXT, "bound": TEXT, "threshold": REAL, "value": REAL, "ok": FLAG},
    "layers": {"position": WHOLE, "name": TEXT, "type": TEXT, "mean_ms": REAL, "median_ms": REAL, "percent": REAL},
    "readings": {"time_s": REAL, "name": TEXT, "value": REAL},
}


def write(job: Job, journal_of: Callable[[Run], Journal], folder: Path) -> None:
    """One run's trace is in memory at a time."""
    schemas = {name: pa.schema({"run": TEXT, **columns}) for name, columns in COLUMNS.items()}
    rows: dict[str, list[dict[str, Any]]] = {name: [] for name in COLUMNS}
    with contextlib.ExitStack() as stack:
        files = {name: stack.enter_context(destination(folder / f"{name}.parquet")) for name in COLUMNS}
        writers = {name: stack.enter_context(pq.ParquetWriter(files[name], schemas[name])) for name in COLUMNS}
        for run in job.runs:
            journal = journal_of(run) if run.state == "succeeded" else None
            if journal and (trace := read_trace(journal)):
                writers["traces"].write_table(_trace(run, trace, schemas["traces"]))
            for name, row in _rows(job, run, read_samples(journal) if journal else []):
                rows[name].append({"run": run.id, **{key: _encodable(value) for key, value in row.items()}})
            for name, held in rows.items():
                if len(held) > 100_000 or run is job.runs[-1]:
                    writers[name].write_table(pa.Table.from_pylist(held, schemas[name]))
                    held.clear()


def _encodable(value: Any) -> Any:
    return value.encode(errors="replace").decode() if isinstance(value, str) else value


def _rows(job: Job, run: Run, samples: list[dict[str, Any]]) -> Iterator[tuple[str, dict[str, Any]]]:
    summary = asdict(run.summary) if run.summary else {}
    yield (
        "runs",
        {
            **vars(run),
            **summary,
            **{f"{phase}_{name}": value for phase in PHASES for name, value in (summary.get(phase) or {}).items()},
            "job_name": job.name,
            "created_at": datetime.fromisoformat(job.created_at.replace("Z", "+00:00")),
            "case_name": run.case,  # CASE is a word of SQL's
            "error": run.error and run.error.message,
            "warnings": " ".join(each.code for each in run.warnings),
        },
    )
    tables: dict[str, Any] = {"param": run.params, "label": run.labels, "tag": job.tags, "condition": run.conditions}
    for kind, table in tables.items():
        for name, value in table.items():
            text, number = value if isinstance(value, str) else json.dumps(value), type(value) in (int, float)
            yield "attributes", {"kind": kind, "name": name, "value": text, "number": float(value) if number else None}
    yield from (("metrics", {"name": name, **vars(each)}) for name, each in run.metrics.items())
    yield from (("checks", {"threshold": each.limit, **vars(each)}) for each in run.checks)
    yield from (("layers", {"position": at, **vars(each)}) for at, each in enumerate(run.profile or []))
    for sample in samples:
        numbers = ((key, value) for key, value in sample.items() if key != "time_ns" and type(value) in (int, float))
        yield from (
            ("readings", {"time_s": sample["time_ns"] / 1e9, "name": key, "value": value}) for key, value in numbers
        )


def _trace(run: Run, trace: Trace, schema: Any) -> Any:
    starts = trace.span_ns[0]
    numbers = np.arange(len(starts))
    columns = {
        "run": pa.repeat(run.id, len(starts)),
        "iteration": numbers,
        "warmup": numbers < trace.warmup,
        "lane": lanes_of(trace),
        "start_s": starts / 1e9,
        "latency_ms": Trace(trace.start_ns, trace.duration_ns).latency_ms,
        **{
            f"{phase}_ms": trace.duration_ns[phase] / 1e6 if phase in trace.duration_ns else pa.nulls(len(starts), REAL)
            for phase in TIMED
        },
    }
    return pa.table(columns, schema)
