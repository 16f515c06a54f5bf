"""Writes a job as tidy Parquet tables. Every job has the same columns, so the files of many can be read as one."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import fields
from datetime import datetime
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from benchfleet_protocol.journal import Journal

from ..analysis.metrics import GENERATION_METRICS, PHASES, RATES
from ..journal.readers import read_sensor_readings, read_trace
from ..results import Job, Run, Stats, Trace
from ..results.base import Row
from ..results.runs import run_row
from ..results.tables import TABLES
from ..results.traces import token_columns, trace_columns
from .exports import destination

TEXT = pa.string()
WHOLE = pa.int64()
REAL = pa.float64()
FLAG = pa.bool_()
TIMED = "host", "enqueue", "h2d", "compute", "d2h", "response"
COLUMNS: dict[str, dict[str, Any]] = {
    "runs": {
        **dict.fromkeys(("job", "job_name"), TEXT),
        "created_at": pa.timestamp("ms", "UTC"),
        **dict.fromkeys(("state", "case_name", "device", "engine", "environment", "error", "warnings"), TEXT),
        **dict.fromkeys(("repeat", "iterations", "warmup_iterations", "missed_deadlines"), WHOLE),
        **dict.fromkeys(("walltime_s", "total_compute_s", *RATES), REAL),
        **{f"{phase}_{statistic.name}": REAL for phase in PHASES for statistic in fields(Stats)},
        **dict.fromkeys(("prompt_tokens", "new_tokens", "batch"), WHOLE),
        **{name.replace(".", "_"): REAL for name in GENERATION_METRICS},
    },
    "traces": {
        "iteration": WHOLE,
        "warmup": FLAG,
        "lane": TEXT,
        **dict.fromkeys(("start_s", "latency_ms", *(f"{phase}_ms" for phase in TIMED)), REAL),
    },
    "tokens": {"iteration": WHOLE, "warmup": FLAG, "token": WHOLE, "time_ms": REAL},
    "attributes": {"kind": TEXT, "name": TEXT, "value": TEXT, "number": REAL},
    "metrics": {"name": TEXT, "value": REAL, "unit": TEXT, "better": TEXT},
    "checks": {"metric": TEXT, "bound": TEXT, "threshold": REAL, "value": REAL, "ok": FLAG},
    "layers": {"position": WHOLE, "name": TEXT, "type": TEXT, "mean_ms": REAL, "median_ms": REAL, "percent": REAL},
    "readings": {"time_s": REAL, "name": TEXT, "value": REAL},
}


def write(job: Job, journal_of: Callable[[Run], Journal], folder: Path) -> None:
    """Writes a file for each table into the folder. Only one run's trace is in memory at a time."""
    schemas = {name: pa.schema({"run": TEXT, **columns}) for name, columns in COLUMNS.items()}
    rows: dict[str, list[dict[str, Any]]] = {name: [] for name in COLUMNS}
    with contextlib.ExitStack() as stack:
        files = {name: stack.enter_context(destination(folder / f"{name}.parquet")) for name in COLUMNS}
        writers = {name: stack.enter_context(pq.ParquetWriter(files[name], schemas[name])) for name in COLUMNS}
        for run in job.runs:
            journal = journal_of(run) if run.state == "succeeded" else None
            if journal and (trace := read_trace(journal)):
                writers["traces"].write_table(_trace(run, trace, schemas["traces"]))
                if trace.token_ns is not None:
                    tokens = {"run": pa.repeat(run.id, trace.token_ns.size), **token_columns(trace)}
                    writers["tokens"].write_table(pa.table(tokens, schemas["tokens"]))
            for name, row in _rows(job, run, read_sensor_readings(journal) if journal else []):
                rows[name].append({"run": run.id, **{key: _encodable(value) for key, value in row.items()}})
            for name, buffered in rows.items():
                if len(buffered) > 100_000 or run is job.runs[-1]:
                    writers[name].write_table(pa.Table.from_pylist(buffered, schemas[name]))
                    buffered.clear()


def _encodable(value: Any) -> Any:
    return value.encode(errors="replace").decode() if isinstance(value, str) else value


def _rows(job: Job, run: Run, readings: list[dict[str, Any]]) -> Iterator[tuple[str, Row]]:
    """Yields a run's rows, each with its table's name. Columns are spelt so that SQL needs no quotes for them."""
    row = {column.replace(".", "_"): value for column, value in run_row(run, fixed_columns=True).items()}
    created_at = datetime.fromisoformat(job.created_at.replace("Z", "+00:00"))
    yield "runs", {**row, "job_name": job.name, "created_at": created_at, "case_name": run.case}
    for table, rows_of in TABLES.items():
        if table != "runs":
            yield from ((table, row) for row in rows_of(run, job.tags))
    for reading in readings:
        for name, value in reading.items():
            if name != "time_ns" and type(value) in (int, float):
                yield "readings", {"time_s": reading["time_ns"] / 1e9, "name": name, "value": value}


def _trace(run: Run, trace: Trace, schema: Any) -> Any:
    columns = trace_columns(trace)
    count = len(columns["iteration"])
    absent = {f"{phase}_ms": pa.nulls(count, REAL) for phase in TIMED}
    return pa.table({"run": pa.repeat(run.id, count), **absent, **columns}, schema)
