"""What an engine makes of one point of a spec."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from benchfleet_protocol.messages import Blob

from ..results import RunWarning

# The names or patterns of the metrics that a run with a timing loop may have, besides its summary.
METRICS = """
    load_s build_s peak_memory_mib peak_gpu_memory_mib context_memory_mib engine_size_mib power_w ddr_*_mb
    energy_per_inference_mj top1_percent top5_percent profile_latency_ms profile_unaccounted_ms ti_latency_ms
""".split()  # noqa: SIM905


@dataclass
class Prepared:
    """What an engine makes of one point of a spec: the files and settings for its runner, and what the plan needs."""

    files: dict[str, Blob]
    settings: dict[str, Any]  # becomes `TaskSettings.engine`
    conditions: dict[str, Any]
    kinds: list[str]  # the kinds of device that can run it. A selector that names none means the first
    batch: int | None = None
    warnings: list[RunWarning] = field(default_factory=list)
    dims: list[str] = field(default_factory=list)  # the symbolic dimensions that the model has
    inputs: dict[str, Any] | None = None  # each one's `dtype`, `shape`, and the axes that samples are `free` to vary
    outputs: list[str] | None = None  # their names, if the model declares them
    metrics: Sequence[str] = tuple(METRICS)  # the names or patterns that a budget may have
    primary_metric: str | None = None  # for a program, the metric to compare by default
    has_timing_loop: bool = True
    # An agent must have these programs, datasets, plugins and features.
    programs: list[str] = field(default_factory=list)
    datasets: list[str] = field(default_factory=list)
    plugins: list[str] = field(default_factory=list)
    features: list[str] = field(default_factory=list)
    template_diff: str | None = None  # shown by a dry run
