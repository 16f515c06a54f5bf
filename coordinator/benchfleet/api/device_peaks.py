"""Measures a device's peak bandwidth and throughput by a job of small probes. That stored job is their record."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.util import scratch

from ..formats.graph_files import read_device_peaks
from ..graph.cost import NOMINAL
from ..graph.ops import ELEMENTWISE
from ..results import Job, Run
from ..results.graphs import DevicePeaks, MeasuredPeaks, PeaksReport
from ..transport.connection import Connection
from .arguments import Values
from .jobs import Waiter, jobs_named, notify_of_failures

JOB_NAME = "ceilings"
JOBS_SEARCHED = 200
LANES_PER_MULTIPROCESSOR = 2048

# Each probe's op, and its shapes: one small enough for a board's CPU and its caches, one that fills a large GPU.
PROBES: dict[str, tuple[str, list[list[int]]]] = {
    "launch": ("Add", [[1]]),
    "bandwidth": ("Add", [[1 << 24]]),
    "vector": ("Tanh", [[1 << 16], [1 << 22]]),
    "matrix": ("MatMul", [[512, 512], [2048, 2048]]),
}


def measure(waiter: Waiter, values: Values, half: bool) -> PeaksReport:
    """Runs the probes. With `half`, the rates are measured in float16 too."""
    from .submission import submit_spec

    with scratch.folder() as folder:
        cases = list(_probe_cases(folder, half, values.get("engine")))
        spec = {"name": JOB_NAME, "timing": {"duration": "500ms", "iterations": 3}, "case": cases}
        id = submit_spec(waiter.connection, spec, values)
    notify_of_failures(waiter.connection, job := waiter.wait_or_cancel(id))
    if other := next(filter(_is_in_another_precision, job.runs), None):
        raise BadInput(
            f"the probe {other.case} was computed in {other.conditions['precision']}, and not in its own type; "
            "leave out options.precision, and pass `half=True` for float16's rates",
            "conflict",
        )
    return PeaksReport(job.id, peaks_in(job), job.exit_status)


def _is_in_another_precision(run: Run) -> bool:
    own = "fp16" if "float16" in str(run.case) else "fp32"
    return bool(run.conditions.get("precision", own) != own)


def _probe_cases(folder: Path, half: bool, engine: str | None) -> Iterator[dict[str, Any]]:
    from ..engines import OnnxEngine, registry

    if engine and not isinstance(registry.load(engine), OnnxEngine):
        raise BadInput(f"the probes are ONNX models, which the {engine} engine does not take", "unsupported")
    half_options = dict(registry.load(engine).half_options) if engine else {}
    for probe, (op, shapes) in PROBES.items():
        for dtype in ("float32", "float16") if half and probe in ("vector", "matrix") else ("float32",):
            for shape in shapes:
                path = folder / f"{probe}-{dtype}-{shape[0]}.onnx"
                path.write_bytes(_probe_model(probe, op, dtype, shape))
                options = {"options": half_options} if dtype == "float16" and half_options else {}
                yield {"case": f"{probe} {dtype} {shape[0]}", "model": str(path), **options}


def _probe_model(name: str, op: str, dtype: str, shape: list[int]) -> bytes:
    from onnx import helper

    from ..formats.onnx_graph import element_type

    input_names = ["a"] if op == "Tanh" else ["a", "b"]
    *inputs, output = (
        helper.make_tensor_value_info(tensor, element_type(dtype), shape) for tensor in [*input_names, "y"]
    )
    graph = helper.make_graph([helper.make_node(op, input_names, ["y"])], name, inputs, [output])
    return bytes(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7).SerializeToString()
    )


def peaks_in(job: Job) -> list[MeasuredPeaks]:
    """Returns the peaks of each device and engine on which the job's probes succeeded."""
    runs = defaultdict(list)
    for run in job.runs:
        if run.state == "succeeded" and run.summary and not _is_in_another_precision(run):
            runs[str(run.device), run.engine].append(run)
    return [
        MeasuredPeaks(device, engine, peaks)
        for (device, engine), device_runs in runs.items()
        if (peaks := _peaks(job, device_runs))
    ]


def _peaks(job: Job, runs: list[Run]) -> DevicePeaks | None:
    """Derives the rates from each probe's fastest iteration, since they are to be bounds."""
    rates: dict[str, dict[str, float]] = defaultdict(dict)
    for run in runs:
        probe, dtype, size = [*str(run.case).split(), "", "", ""][:3]
        assert run.summary
        ns = (run.summary.compute_ms or run.summary.latency_ms).min * 1e6
        if probe in PROBES and size.isdigit() and ns:
            work = {
                "launch": 1,
                "bandwidth": 12 * int(size),
                "vector": ELEMENTWISE["Tanh"] * int(size),
                "matrix": 2 * int(size) ** 3,
            }
            rates[probe][dtype] = max(rates[probe].get(dtype, 0), work[probe] / ns)
    if not all("float32" in rates[probe] for probe in PROBES):
        return None
    conditions = runs[0].conditions
    threads = f" on {conditions['threads']} threads" if "threads" in conditions and "gpu" not in conditions else ""
    return DevicePeaks(
        source=f"measured on {runs[0].device} with {runs[0].engine}{threads}, {job.created_at[:10]} (job {job.id[:8]})",
        bandwidth_gb_s=rates["bandwidth"]["float32"],
        vector_gflops=rates["vector"],
        matrix_gflops=rates["matrix"],
        lanes=int(conditions.get("multiprocessors", 0)) * LANES_PER_MULTIPROCESSOR or 1,
        launch_us=1e-3 / rates["launch"]["float32"],
    )


def stored(connection: Connection, device: str, engine: str | None = None) -> DevicePeaks | None:
    """Returns a device's newest peaks that were measured with this engine, or with any if none is named."""
    for job in jobs_named(connection, JOB_NAME, JOBS_SEARCHED):
        for measured in peaks_in(job):
            if measured.device == device and engine in (None, measured.engine):
                return measured.ceilings
    return None


def named(connection: Connection, name: str | None, runs: Sequence[Run] = ()) -> DevicePeaks:
    """Returns the peaks of a file, a device or `nominal`. Tells if they are not of the `runs`' device and engine."""
    if not name or name == "nominal":
        return NOMINAL
    if name.endswith(".toml") or Path(name).is_file():
        return read_device_peaks(Path(name))
    of_same_engine = stored(connection, name, runs[0].engine) if runs else None
    if not (peaks := of_same_engine or stored(connection, name)):
        raise BadInput(
            f"`ceilings`: {name} is no file, and no device whose ceilings are stored; "
            "`benchfleet ceilings` measures them",
            "not_found",
        )
    others = ((run.device, run.engine) for run in runs if not of_same_engine or run.device != name)
    for device, engine in dict.fromkeys(others):
        connection.notify(f"These ceilings are not those of {device} with {engine}: they were {peaks.source}.")
    return peaks
