"""Reads and writes Collective Knowledge's results.

Those are tensorrt-time's `profiler.json`, and the `results.json` that its hook makes of that.
"""

import functools
import json
import math
import operator
from typing import Any

from ..results import LayerTime, Metric, Run, RunResult, RunWarning

MARK = r'(?s)\A\s*\{.*"per_layer_info"\s*:'
PROFILE = "profiler.json"
MODEL_KEY = "REAL_ENV_CK_CAFFE_MODEL"
COLD = RunWarning(
    "one_cold_inference",
    "tensorrt-time profiles one inference with no warm-up and no copies. Use repeats, and do not read it as latency.",
)


def _total(times: list[float]) -> float:
    """Adds from left to right, as CK does. From Python 3.12, `sum` rounds differently."""
    return functools.reduce(operator.add, times, 0.0)


def _number(value: Any, what: str) -> float:
    if type(value) not in (int, float) or not 0 <= value < 1e18:
        raise ValueError(f"{what} is {json.dumps(value)[:40]}, which is no figure")
    return float(value)


def parse(text: str) -> RunResult:
    """Reads the text of either file. Raises ValueError."""
    return read_document(json.loads(text))


def read_document(document: Any) -> RunResult:
    """Reads the parsed JSON of either file. Raises ValueError."""
    entries = document.get("per_layer_info") if isinstance(document, dict) else None
    if not isinstance(entries, list) or not entries:
        raise ValueError("its per_layer_info has no layers, so nothing was measured")
    if any(isinstance(entry, dict) and entry.get("direction", "forward") != "forward" for entry in entries):
        raise ValueError("it has a backward pass, and only inference can be read")
    if not all(isinstance(entry, dict) and isinstance(entry.get("name"), str) for entry in entries):
        raise ValueError("a layer has no name")
    times = [_number(entry.get("time_ms"), f"the time_ms of {entry['name']}") for entry in entries]
    if not (total := _total(times)):
        raise ValueError("all its layers took no time, so nothing was measured")
    if not math.isclose(declared := _number(document.get("time_fw_ms", total), "time_fw_ms"), total, rel_tol=1e-6):
        raise ValueError(f"its layers add up to {total:g} ms, but its time_fw_ms is {declared:g}")

    metrics = {"time_fw_ms": Metric(total, "ms", "lower")}
    if memory := _number(document.get("memory_bytes", 0), "memory_bytes"):  # 0 means that it was not measured
        metrics["peak_memory_mib"] = Metric(memory / 2**20, "MiB", "lower")
    model = {"model_file": str(document[MODEL_KEY])} if document.get(MODEL_KEY) else {}
    layers = [
        LayerTime(name=entry["name"], total_ms=ms, mean_ms=ms, median_ms=None, percent=100 * ms / total)
        for entry, ms in zip(entries, times, strict=True)
    ]
    return RunResult(metrics=metrics, conditions={"profile_iterations": 1, **model}, warnings=[COLD], profile=layers)


def write(run: Run, model: str, original: str | None) -> str:
    """Returns a run's profile as a `results.json`.

    `original` is the text that the profile was read from, if any. Its layers keep all their keys.
    """
    entries: list[dict[str, Any]] = (
        json.loads(original, parse_constant=lambda _: None)["per_layer_info"]
        if original
        else [{"name": layer.name, "time_ms": layer.mean_ms} for layer in run.profile or []]
    )
    layers = []
    for number, entry in enumerate(entries):
        index = entry.get("index", number)
        added = {"index": index, "time_s": entry["time_ms"] * 1e-3, "label": f"{str(index).zfill(2)}: {entry['name']}"}
        layers.append({**entry, **added, "timestamp": "0101 00:00:00.000000", "direction": "forward"})
    total = _total([layer["time_ms"] for layer in layers])
    peak = run.metrics.get("peak_gpu_memory_mib") or run.metrics.get("peak_memory_mib")
    memory = round(peak.value * 2**20) if peak else 0
    document = {
        MODEL_KEY: run.conditions.get("model_file", model),
        "per_layer_info": layers,
        **dict.fromkeys(("time_fw_ms", "time_fwbw_ms", "time_total_ms", "time_total_ms_kernel_0"), total),
        **dict.fromkeys(("time_fw_s", "time_fwbw_s", "time_total_s", "time_total_s_kernel_0"), total * 1e-3),
        "execution_time": total * 1e-3,
        **dict.fromkeys(("time_bw_ms", "time_bw_s"), 0.0),
        "memory_bytes": memory,
        "memory_kbytes": memory / 1e3,
        "memory_mbytes": memory / 1e6,
        "post_processed": "yes",
    }
    return json.dumps(document, indent=2, sort_keys=True) + "\n"
