"""A run's raw data: its times per iteration, and its outputs per sample."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from .base import data_frame

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


@dataclass(frozen=True)
class Answer:
    """What a model gave for one sample. `inputs` is a hash of the sample's values."""

    name: str
    label: int | None
    inputs: str
    outputs: "dict[str, NDArray[Any]]"
    attention_mask: str | None = None  # a 0 or a 1 for each token, where the sample is padded


@dataclass(frozen=True)
class Pace:
    """The schedule of a fixed-rate run."""

    period_ns: int
    deadline_ns: int
    due: int  # queries; more than were run, if the run gave up


@dataclass(frozen=True, repr=False)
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
    token_ns: "NDArray[np.int64] | None" = None  # a row for each request: how long each of its tokens took

    def __repr__(self) -> str:
        return f"Trace(iterations={len(self.latency_ms)}, warmup={self.warmup}, phases={list(self.duration_ns)})"

    def _in_latency(self) -> list[str]:
        return (
            ["host"]
            if "host" in self.start_ns
            else [phase for phase in ("h2d", "compute", "d2h") if phase in self.start_ns]
        )

    @cached_property
    def latency_ms(self) -> "NDArray[np.float64]":
        """The latency of each iteration after the warm-up: the host's time, or else copy in, compute and copy out."""
        first, *rest = (self.duration_ns[phase][self.warmup :] for phase in self._in_latency())
        return sum(rest, first) / 1e6

    @cached_property
    def span_ns(self) -> "tuple[NDArray[np.int64], NDArray[np.int64]]":
        """When each iteration started and ended, warm-up included."""
        first, last = self._in_latency()[0], self._in_latency()[-1]
        return self.start_ns[first], self.start_ns[last] + self.duration_ns[last]

    def to_pandas(self) -> Any:
        """Returns a row for each iteration, warm-up included. It needs pandas."""
        return data_frame(trace_columns(self))


def lane_names(trace: Trace) -> "NDArray[np.str_]":
    """Returns the name of each iteration's core or stream, which is empty where there is only one."""
    import numpy as np

    if trace.streams is not None:
        return np.char.add("stream ", trace.streams.astype(str))
    return np.full(len(trace.span_ns[0]), "") if trace.cores is None else trace.cores


def trace_columns(trace: Trace) -> "dict[str, NDArray[Any]]":
    """Returns the `traces` table of one run, by column."""
    import numpy as np

    starts = trace.span_ns[0]
    iterations = np.arange(len(starts))
    return {
        "iteration": iterations,
        "warmup": iterations < trace.warmup,
        "lane": lane_names(trace),
        "start_s": starts / 1e9,
        "latency_ms": Trace(trace.start_ns, trace.duration_ns).latency_ms,
        **{f"{phase}_ms": durations / 1e6 for phase, durations in trace.duration_ns.items()},
    }


def token_columns(trace: Trace) -> "dict[str, NDArray[Any]]":
    """Returns the `tokens` table of one run, by column. Token 0 is a request's first."""
    import numpy as np

    assert trace.token_ns is not None
    iterations, tokens = (indices.ravel() for indices in np.indices(trace.token_ns.shape))
    return {
        "iteration": iterations,
        "warmup": iterations < trace.warmup,
        "token": tokens,
        "time_ms": trace.token_ns.ravel() / 1e6,
    }
