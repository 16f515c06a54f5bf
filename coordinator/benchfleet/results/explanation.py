"""What `explain` found. Errors are relative L2, and the largest float stands for a NaN or an infinity."""

from dataclasses import dataclass, field

from benchfleet_protocol import serde

from .base import Result, Row, flat_rows
from .status import DIFFERENT, INCONCLUSIVE, OK


@dataclass(frozen=True)
class LayerError:
    """The error that one layer adds to its `tensor`, and the `impact` of that alone on the outputs."""

    name: str
    type: str
    nodes: list[str]
    tensor: str
    own_error: float
    impact: float


@dataclass(frozen=True)
class Repair:
    """B with `nodes` of A put back. `latency_ratio` is against B, with its interval in `low` and `high`."""

    file: str
    nodes: list[str]
    output_error: float
    latency_ratio: float | None
    low: float | None
    high: float | None
    latency_ms: float | None
    layers: list[str]
    size_bytes: int


@dataclass(frozen=True, repr=False)
class Explanation(Result):
    """Which layers cause B's error, with a row for each. It is ok if the outputs agree."""

    id: str
    outputs_agree: bool | None = field(metadata=serde.key("ok"))
    output_error: float
    layers: list[LayerError]  # the greatest impact first
    a: str  # the runs
    b: str
    device: str | None  # B's
    reason: str | None = None  # why it is not ok
    samples: list[str] = field(default_factory=list)  # those that the errors are of, with [data]
    fusion: bool = False  # B is wrong when timed and right when dumped
    dumped_error: float | None = None  # of B's outputs while it was dumped
    repair: Repair | None = None
    notes: list[str] = field(default_factory=list)

    _repr_fields = "id", "ok", "output_error", "layers"
    _columns = tuple(LayerError.__annotations__)

    @property
    def ok(self) -> bool | None:  # type: ignore[override]
        """Whether the outputs agree. It is None if there was nothing to compare."""
        return self.outputs_agree

    @property
    def exit_status(self) -> int:
        return {True: OK, False: DIFFERENT, None: INCONCLUSIVE}[self.outputs_agree]

    def _rows(self) -> list[Row]:
        return flat_rows(self.layers)
