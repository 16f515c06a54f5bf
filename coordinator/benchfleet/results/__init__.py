"""What runs produced, as typed values. Field names are the keys of the JSON that commands print."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Literal

from benchfleet_protocol.typed import OPEN

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

State = Annotated[Literal["queued", "running", "succeeded", "failed", "cancelled"], OPEN]
OPEN_STATES = ("queued", "running")
WARNING_CODES = """
    array_renamed d2h_bound dim_defaulted dim_ignored dim_mismatch drift dumps_unmatched emulated enqueue_bound
    few_iterations files_unmatched frames_left gpu_shared groups_unused h2d_bound host_bound key_shadowed
    labels_shifted layers_missing layers_on_gpu layers_unknown log_cut memory_floor missed_deadlines multiple_streams
    no_gpu_profile nodes_on_cpu nodes_on_cuda non_finite_output not_cooled one_cold_inference only_startup
    partial_round precision_unused precision_widened profile_truncated scale_unknown size_ignored speed_only throttled
    timing_cache_ignored unchecked unlike_cores unstable warming_up
""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Stats:
    """The mean or a percentile is None only in a summary that was imported without it."""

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
    """What was not measured is None."""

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
class Metric:
    value: float
    unit: str
    better: str


@dataclass(frozen=True)
class RunWarning:
    code: str
    message: str


@dataclass(frozen=True)
class RunError:
    fault: Annotated[Literal["job", "lab"], OPEN]
    message: str
    bad_input: bool = False  # what only the agent could find wrong, such as a sample in its dataset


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
class Answer:
    """What a model gave for one sample. `inputs` is a hash of the sample's values."""

    name: str
    label: int | None
    inputs: str
    outputs: "dict[str, NDArray[Any]]"
    attention_mask: str | None = None  # a 0 or a 1 for each token, where the sample is padded


@dataclass(frozen=True)
class LayerTime:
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
class Result:
    """What a journal comes to."""

    error: RunError | None = None
    summary: Summary | None = None
    histogram: Histogram | None = None
    metrics: dict[str, Metric] = field(default_factory=dict)
    conditions: dict[str, Any] = field(default_factory=dict)
    warnings: list[RunWarning] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    course: list[Window] | None = None
    profile: list[LayerTime] | None = None


@dataclass(frozen=True)
class Attempt:
    """One try at a run. Only one whose state is `counted` gives figures."""

    id: str
    device: str
    state: str
    error: RunError | None = None


@dataclass(frozen=True, kw_only=True)
class Run(Result):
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


@dataclass(frozen=True)
class Spread:
    """One figure over several runs. `spread_percent` is their range over their median."""

    median: float
    min: float
    max: float
    spread_percent: float | None


@dataclass(frozen=True)
class Cell:
    """The runs that differ only by repeat."""

    case: str | None
    params: dict[str, Any]
    device: str | None
    runs: list[str]
    succeeded: int
    latency_ms: Spread | None  # of the runs' medians
    p99_ms: Spread | None
    throughput_qps: Spread | None
    samples_per_s: Spread | None
    metrics: dict[str, Spread] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)  # each as its worst run had it
    unbeaten: bool | None = None  # whether no other cell of its device is better in both latency and throughput


@dataclass(frozen=True)
class Gate:
    """What a comparison asks. `margin` is a fraction, and `pairs` the most that a cell may take."""

    metric: str = "median"
    margin: float = 0.05
    pairs: int = 40
    inconclusive: str | None = None  # pass or fail
    check_outputs: bool = False


@dataclass(frozen=True)
class Job:
    id: str
    name: str
    owner: str
    created_at: str
    tags: dict[str, str]
    spec: dict[str, Any]
    state: State
    counts: dict[str, int]  # runs by state
    aliases: list[str] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    cells: list[Cell] = field(default_factory=list)
    gate: Gate | None = None  # if it is a comparison
    explanations: list[str] = field(default_factory=list)  # the ids of those whose B is one of its runs


def job_state(counts: dict[str, int]) -> State:
    if any(counts.get(state) for state in OPEN_STATES):
        return "queued" if counts.get("queued") == sum(counts.values()) else "running"
    return "failed" if counts.get("failed") else "cancelled" if counts.get("cancelled") else "succeeded"


@dataclass(frozen=True)
class Activity:
    """A run under way."""

    run: str
    device: str
    case: str | None
    params: dict[str, Any]
    phase: str
    progress: dict[str, float]
    job: str = ""


@dataclass(frozen=True)
class Progress:
    state: State
    counts: dict[str, int]
    active: list[Activity]
    waiting: list[str]  # for which devices, and why


@dataclass(frozen=True)
class Hold:
    by: str
    reason: str
    until: str | None = None


@dataclass(frozen=True)
class Device:
    name: str
    state: str
    engines: dict[str, dict[str, str]]  # engine -> environment -> version
    labels: dict[str, str]
    facts: dict[str, str]
    hold: Hold | None = None
    problems: list[str] = field(default_factory=list)
    clock_offset_s: float | None = None
    notes: list[str] = field(default_factory=list)  # why its agent offers no GPU, or lacks an engine
    programs: list[str] = field(default_factory=list)
    datasets: list[str] = field(default_factory=list)
    features: list[str] = field(default_factory=list)  # what its agent understands beyond the first release


@dataclass(frozen=True)
class Overview:
    """A fleet at one moment. The counters are since its coordinator started."""

    devices: list[Device]
    active: list[Activity]
    queue: list[Job]  # the first of the open jobs, without their runs
    waiting: dict[str, list[str]]  # by job
    queued_runs: int
    faults: dict[str, int]
    moved_bytes: dict[str, int]


@dataclass(frozen=True)
class Pace:
    period_ns: int
    deadline_ns: int
    due: int  # queries; more than were run, if the run gave up


@dataclass(frozen=True)
class Trace:
    """Times per iteration in nanoseconds, by phase: `compute`, and on an accelerator `enqueue`, `h2d` and `d2h`.

    Where the host times a call and the device tells of its own part, there is `host`, which is then the latency; the
    others lie within it, and `compute` may be absent.

    The first `warmup` rows are the warm-up. `gaps` are the (start, duration) of the pauses in which the runner wrote
    the trace out. `cores` has the name of each iteration's core, on a device that has several.
    A paced run has the phase `response`, from when each query was due to its end.
    """

    start_ns: "dict[str, NDArray[np.int64]]"
    duration_ns: "dict[str, NDArray[np.int64]]"
    warmup: int = 0
    gaps: list[tuple[int, int]] = field(default_factory=list)
    cores: "NDArray[np.str_] | None" = None
    pace: Pace | None = None
    streams: "NDArray[np.int64] | None" = None  # each iteration's, where a GPU had several

    def _in_latency(self) -> list[str]:
        return (
            ["host"]
            if "host" in self.start_ns
            else [each for each in ("h2d", "compute", "d2h") if each in self.start_ns]
        )

    @cached_property
    def latency_ms(self) -> "NDArray[np.float64]":
        """Of each iteration after the warm-up: the host's time, or else copy in, compute and copy out."""
        first, *rest = (self.duration_ns[phase][self.warmup :] for phase in self._in_latency())
        return sum(rest, first) / 1e6

    @cached_property
    def span_ns(self) -> "tuple[NDArray[np.int64], NDArray[np.int64]]":
        """When each iteration started and ended, warm-up included."""
        first, last = self._in_latency()[0], self._in_latency()[-1]
        return self.start_ns[first], self.start_ns[last] + self.duration_ns[last]
