"""What runs produced, as typed values. Field names are the keys of the JSON that commands print."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

State = Literal["queued", "running", "succeeded", "failed", "cancelled"]
OPEN_STATES = ("queued", "running")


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
    fault: Literal["job", "lab"]
    message: str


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
    checks: list[dict[str, Any]] = field(default_factory=list)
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


@dataclass(frozen=True)
class Trace:
    """Times per iteration in nanoseconds, by phase: `compute`, and on an accelerator `enqueue`, `h2d` and `d2h`.

    Where the host times a call and the device tells of its own part, there is `host`, which is then the latency; the
    others lie within it, and `compute` may be absent.

    The first `warmup` rows are the warm-up. `gaps` are the (start, duration) of the pauses in which the runner wrote
    the trace out. `cores` has the name of each iteration's core, on a device that has several.
    """

    start_ns: "dict[str, NDArray[np.int64]]"
    duration_ns: "dict[str, NDArray[np.int64]]"
    warmup: int = 0
    gaps: list[tuple[int, int]] = field(default_factory=list)
    cores: "NDArray[np.str_] | None" = None

    def _in_latency(self) -> list[str]:
        return (
            ["host"]
            if "host" in self.start_ns
            else [each for each in ("h2d", "compute", "d2h") if each in self.start_ns]
        )

    @property
    def latency_ms(self) -> "NDArray[np.float64]":
        """Of each iteration after the warm-up: the host's time, or else copy in, compute and copy out."""
        first, *rest = (self.duration_ns[phase][self.warmup :] for phase in self._in_latency())
        return sum(rest, first) / 1e6

    @property
    def span_ns(self) -> "tuple[NDArray[np.int64], NDArray[np.int64]]":
        """When each iteration started and ended, warm-up included."""
        first, last = self._in_latency()[0], self._in_latency()[-1]
        return self.start_ns[first], self.start_ns[last] + self.duration_ns[last]
