"""A run, and what was measured in it."""

import json
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from benchfleet_protocol import serde
from benchfleet_protocol.serde import OPEN
from benchfleet_protocol.util.nested import flatten

from .base import Result, Row, scalar
from .status import BAD_INPUT, CANCELLED, INCONCLUSIVE, JOB_FAULT, LAB_FAULT, OK, SLOWER

State = Annotated[Literal["queued", "running", "succeeded", "failed", "cancelled"], OPEN]
OPEN_STATES = ("queued", "running")
WARNING_CODES = """
    array_renamed d2h_bound dim_defaulted dim_ignored dim_mismatch drift dumps_unmatched emulated enqueue_bound
    few_iterations files_unmatched frames_left gpu_shared groups_unused h2d_bound host_bound key_shadowed
    labels_shifted layers_missing layers_on_gpu layers_unknown log_cut memory_floor missed_deadlines multiple_streams
    no_gpu_profile nodes_on_cpu nodes_on_cuda non_finite_output not_cooled one_cold_inference only_startup
    partial_round precision_narrowed precision_unused precision_widened profile_truncated scale_unknown size_ignored
    speed_only throttled timing_cache_ignored unchecked unlike_cores unstable warming_up input_clipped signatures_left
    xnnpack_unused not_generating
""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Stats:
    """Statistics of one time over a run's iterations. Only an imported summary may lack the mean or a percentile."""

    min: float
    max: float
    mean: float | None
    median: float
    p90: float | None
    p95: float | None
    p99: float | None
    cv_percent: float | None


@dataclass(frozen=True)
class CoreSummary:
    """The frames that one core took, or one pipeline of cores."""

    iterations: int
    throughput_qps: float | None
    latency_ms: Stats
    compute_ms: Stats | None


@dataclass(frozen=True)
class Summary:
    """A run's times and throughput. What was not measured is None."""

    iterations: int | None
    warmup_iterations: int | None
    walltime_s: float
    throughput_qps: float | None
    samples_per_s: float | None
    total_compute_s: float | None
    missed_deadlines: int | None
    latency_ms: Stats
    end_to_end_ms: Stats | None
    response_ms: Stats | None
    enqueue_ms: Stats | None
    h2d_ms: Stats | None
    compute_ms: Stats | None
    d2h_ms: Stats | None
    cores: dict[str, CoreSummary] | None = None


@dataclass(frozen=True)
class Generation:
    """The figures of a run that generated tokens. What was not measured is None.

    `ttft_ms` is the time to a request's first token, `itl_ms` each gap between two tokens, and `tpot_ms` a request's
    mean gap. The rates count the whole batch. `tokens` are those of the first sequence of the last request.
    """

    prompt_tokens: int
    new_tokens: int
    batch: int
    ttft_ms: Stats | None = None
    itl_ms: Stats | None = None
    tpot_ms: Stats | None = None
    prefill_tokens_per_s: float | None = None
    decode_tokens_per_s: float | None = None
    tokens: list[int] | None = None


@dataclass(frozen=True)
class Metric:
    """A single measured value, such as peak memory. `better` is `lower` or `higher`."""

    value: float
    unit: str
    better: str


@dataclass(frozen=True)
class RunWarning:
    """A reason to doubt a run's figures."""

    code: str
    message: str


@dataclass(frozen=True)
class RunError:
    """Why a run failed. The fault is the job's (the workload), or the lab's (the infrastructure)."""

    fault: Annotated[Literal["job", "lab"], OPEN]
    message: str
    bad_input: bool = False  # what only the agent could find wrong, such as a sample in its dataset

    @property
    def exit_status(self) -> int:
        return BAD_INPUT if self.bad_input else JOB_FAULT if self.fault == "job" else LAB_FAULT


@dataclass(frozen=True)
class Check:
    """A budget, and how a run or cell fared. A value that was not measured is None, and fails."""

    metric: str
    limit: float
    value: float | None
    ok: bool
    bound: Annotated[Literal["min", "max"], OPEN]


@dataclass(frozen=True)
class Window:
    """A tenth of a long run. The readings are medians, and the GPU's where it has them."""

    start_s: float
    iterations: int
    median_ms: float
    max_ms: float
    clock_mhz: float | None
    temperature_c: float | None
    power_w: float | None


@dataclass(frozen=True)
class LayerTime:
    """The time of one layer in a profile."""

    name: str
    total_ms: float
    mean_ms: float
    median_ms: float | None
    percent: float
    type: str | None = None
    nodes: list[str] | None = None  # the model's nodes that were fused into it, where the engine tells


@dataclass(frozen=True)
class Histogram:
    """Latencies in equal bins from the least to p99, so that a few spikes do not squeeze all the rest into one."""

    edges_ms: list[float]
    counts: list[int]
    above: int


@dataclass(frozen=True, kw_only=True)
class RunResult:
    """The part of a run that is derived from its journal."""

    error: RunError | None = None
    summary: Summary | None = None
    histogram: Histogram | None = None
    metrics: dict[str, Metric] = field(default_factory=dict)
    conditions: dict[str, Any] = field(default_factory=dict)
    warnings: list[RunWarning] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    course: list[Window] | None = None
    profile: list[LayerTime] | None = None
    generation: Generation | None = None

    @property
    def time_windows(self) -> list[Window] | None:
        """The latency and sensor readings of a long run, by tenths. It is `course` in JSON."""
        return self.course


@dataclass(frozen=True)
class Attempt:
    """One try at a run. Only one whose state is `counted` gives figures."""

    id: str
    device: str
    state: str
    error: RunError | None = None


@dataclass(frozen=True, kw_only=True, repr=False)
class Run(Result, RunResult):
    """One measurement, in a fresh process on one device. It is ok if it succeeded and kept its budgets."""

    id: str
    job: str
    state: State
    case: str | None
    device: str | None
    engine: str
    environment: str | None
    params: dict[str, Any]
    repeat: int
    attempts: int
    attempt_log: list[Attempt] = field(default_factory=list)
    labels: dict[str, str] = field(default_factory=dict)  # the device's, when the run started
    follows: bool = False  # in a comparison, whether the coin made it the second of its pair
    # By the coordinator's clock: when its last attempt was given its device, and when it ended.
    started_at: str | None = None
    ended_at: str | None = None
    waiting: str | None = None  # why it is still queued

    _repr_fields = "id", "state", "device"

    @property
    def exit_status(self) -> int:
        if self.error:
            return self.error.exit_status
        if self.state != "succeeded":
            return CANCELLED if self.state == "cancelled" else INCONCLUSIVE
        return OK if all(check.ok for check in self.checks) else SLOWER

    def _rows(self) -> list[Row]:
        return [run_row(self)]


def run_row(run: Run, fixed_columns: bool = False) -> Row:
    """Returns a run's row of the `runs` table, which DataFrames, CSV and Parquet share.

    `fixed_columns` leaves out the swept keys and the metrics, whose columns differ from job to job.
    """
    row: Row = {"job": run.job, "run": run.id, "state": run.state, "case": run.case, "device": run.device}
    row.update(engine=run.engine, environment=run.environment, repeat=run.repeat)
    params, metrics = ({}, {}) if fixed_columns else (run.params, run.metrics)
    for key, value in params.items():
        row[f"params.{key}" if key in row else key] = scalar(value)
    if "isolation" in run.conditions and not fixed_columns:
        row["neighbours"] = run.conditions.get("neighbours", 0)
    figures = (serde.dump(run.summary) or {}) | (serde.dump(run.generation) or {})
    row.update(flatten({key: value for key, value in figures.items() if value is not None and key != "tokens"}))
    taken = {*row, "failed_checks", "warnings", "error"}
    row.update({f"metrics.{name}" if name in taken else name: metric.value for name, metric in metrics.items()})
    if run.checks:
        row["failed_checks"] = " ".join(check.metric for check in run.checks if not check.ok)
    row.update(warnings=" ".join(warning.code for warning in run.warnings), error=run.error and run.error.message)
    return row


def had_neighbours(run: Run) -> bool:
    """Tells whether other runs shared the run's host."""
    return bool(run.conditions.get("neighbours"))


def group_name(run: Run, key: str) -> str:
    """Returns the run's label or condition `key` as text, to group by."""
    value = run.labels.get(key, run.conditions.get(key))
    return "(none)" if value is None else value if isinstance(value, str) else json.dumps(value)


def lost_attempts(run: Run) -> list[str]:
    """Tells what became of a failed run's attempts, where its own error does not."""
    lines = (
        f"{attempt.state} on {attempt.device}: {attempt.error.message}"
        for attempt in run.attempt_log
        if run.error and attempt.error and attempt.error.message not in run.error.message
    )
    return list(dict.fromkeys(lines))
