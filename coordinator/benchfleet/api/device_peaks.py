"""A device's ceilings, measured by a job of small probes. That job, in the store, is the record of them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchfleet_protocol import requests
from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.util import scratch

from ..formats.graph_files import read_ceilings
from ..graph.cost import NOMINAL
from ..graph.ops import ELEMENTWISE
from ..results import Job, Run
from ..results.graphs import DevicePeaks
from .client import Client

NAME = "ceilings"
LANES_PER_MULTIPROCESSOR = 2048

# Each probe's op, and its shapes: one small enough for a board's CPU and its caches, one that fills a large GPU.
PROBES: dict[str, tuple[str, list[list[int]]]] = {
    "launch": ("Add", [[1]]),
    "bandwidth": ("Add", [[1 << 24]]),
    "vector": ("Tanh", [[1 << 16], [1 << 22]]),
    "matrix": ("MatMul", [[512, 512], [2048, 2048]]),
}


def submit(client: Client, values: Mapping[str, Any], half: bool) -> str:
    """With `half`, the rates are measured in float16 too."""
    from onnx import helper

    from ..formats.onnx_graph import element_type

    cases: list[dict[str, Any]] = []
    with scratch.folder() as folder:
        for probe, (op, shapes) in PROBES.items():
            for dtype in ["float32", *["float16"] * (half and probe in ("vector", "matrix"))]:
                for shape in shapes:
                    *inputs, output = (
                        helper.make_tensor_value_info(name, element_type(dtype), shape)
                        for name in ("ay" if op == "Tanh" else "aby")
                    )
                    graph = helper.make_graph(
                        [helper.make_node(op, [each.name for each in inputs], ["y"])], probe, inputs, [output]
                    )
                    path = Path(folder, f"{len(cases)}.onnx")
                    path.write_bytes(
                        helper.make_model(
                            graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7
                        ).SerializeToString()
                    )
                    lowered = (
                        {"options": {"precision": "fp16"}}
                        if dtype == "float16" and values.get("engine") == "tensorrt"
                        else {}
                    )
                    cases.append({"case": f"{probe} {dtype} {shape[0]}", "model": str(path), **lowered})
        return client.submit({"name": NAME, "timing": {"duration": "500ms", "iterations": 3}, "case": cases}, values)


def of_job(job: Job) -> dict[tuple[str, str], DevicePeaks]:
    """By device and engine, for each on which the probes succeeded."""
    runs = defaultdict(list)
    for run in job.runs:
        if run.state == "succeeded" and run.summary:
            runs[str(run.device), run.engine].append(run)
    return {key: found for key, own in runs.items() if (found := _ceilings(job, own))}


def _ceilings(job: Job, runs: list[Run]) -> DevicePeaks | None:
    """From each probe's fastest iteration, since they are to be bounds."""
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
    known = runs[0].conditions
    threads = f" on {known['threads']} threads" if "threads" in known and "gpu" not in known else ""
    source = f"measured on {runs[0].device} with {runs[0].engine}{threads}, {job.created_at[:10]} (job {job.id[:8]})"
    lanes = int(known.get("multiprocessors", 0)) * LANES_PER_MULTIPROCESSOR or 1
    return DevicePeaks(
        source,
        rates["bandwidth"]["float32"],
        rates["vector"],
        rates["matrix"],
        lanes,
        launch_us=1e-3 / rates["launch"]["float32"],
    )


def stored(client: Client, device: str, engine: str | None = None) -> DevicePeaks | None:
    """The newest that were measured with this engine, or with any if none is named."""
    for listed in client._connection.call(requests.ListJobs(200, NAME)):
        for (name, used), found in of_job(client.job(listed["id"])).items():
            if name == device and engine in (None, used):
                return found
    return None


def named(client: Client, name: str | None, runs: Sequence[Run] = ()) -> DevicePeaks:
    """Finds the ceilings of a file, a device or `nominal`. Tells if they are not of the `runs`' device and engine."""
    if name in (None, "nominal"):
        return NOMINAL
    assert name
    if name.endswith(".toml") or Path(name).is_file():
        return read_ceilings(Path(name))
    own = stored(client, name, runs[0].engine) if runs else None
    if found := own or stored(client, name):
        for device, engine in dict.fromkeys((run.device, run.engine) for run in runs if not own or run.device != name):
            client._connection.notify(
                f"These ceilings are not those of {device} with {engine}: they were {found.source}."
            )
        return found
    raise BadInput(
        f"--ceilings: {name} is no file, and no device whose ceilings are stored; `benchfleet ceilings` measures them"
    )
