"""A graph's estimated cost, a device's peak rates, and the roofline that holds one against the other."""

from dataclasses import dataclass, field

from benchfleet_protocol import serde

from .base import Result, Row, flat_rows
from .status import OK

_OPTIONAL = serde.key(omit_none=True)


@dataclass(frozen=True)
class DevicePeaks:
    """A device's peak bandwidth and throughput, its ceilings. A type that has no rate of its own has float32's."""

    source: str
    bandwidth_gb_s: float
    vector_gflops: dict[str, float]
    matrix_gflops: dict[str, float]
    lanes: int = 1
    lanes_per_unit: int = 1024
    launch_us: float = 0.0


@dataclass(frozen=True)
class MeasuredPeaks:
    """The peaks of one device with one engine."""

    device: str
    engine: str
    ceilings: DevicePeaks


@dataclass(frozen=True, repr=False)
class PeaksReport(Result):
    """The peaks that a job measured, with a row for each device. It is ok if that job is."""

    job: str
    devices: list[MeasuredPeaks]
    job_status: int

    _repr_fields = "job", "ok", "devices"

    @property
    def exit_status(self) -> int:
        return self.job_status

    def _rows(self) -> list[Row]:
        return flat_rows(self.devices)


@dataclass(frozen=True)
class Cost:
    """The estimated cost of a subgraph. docs/graphs.md has the definitions."""

    macs: int
    flops: int
    bytes: int
    memory_us: float
    compute_us: float
    roof_us: float  # the larger of those two; for several parts, the sum of that
    time_us: float
    dma_ratio: float
    saturation: float
    mix_saturation: float
    cost_type: str


@dataclass(frozen=True)
class Subgraph:
    """One part of a split graph. `ops` are named by their output tensors."""

    name: str
    ops: list[str]
    cost: Cost
    file: str | None = field(default=None, metadata=_OPTIONAL)


@dataclass(frozen=True)
class UnpricedOp:
    """An op that has no cost rule, so that only its bytes are counted."""

    op: str
    type: str


@dataclass(frozen=True)
class PartTime:
    """A subgraph's bound and its measured time. `share_of_roof` is its roofline bound over the measured time."""

    bound_ms: float
    measured_ms: float | None
    share_of_roof: float | None


@dataclass(frozen=True)
class GraphMeasurement:
    """The times of a graph and its parts on one device."""

    device: str
    ceilings: DevicePeaks
    whole: PartTime
    split: PartTime | None
    parts: list[PartTime]
    cuts_ms: float | None  # what the parts together take more than the whole


@dataclass(frozen=True)
class GraphEstimate:
    """The cost of a graph and its parts, by the `full` or the `naive` estimate."""

    name: str
    ceilings: DevicePeaks
    estimate: str
    whole: Cost
    split: Cost | None
    boundary_bytes: int
    parts: list[Subgraph]
    unpriced: list[UnpricedOp]


@dataclass(frozen=True, repr=False)
class GraphReport(Result, GraphEstimate):
    """A graph's split and cost, with a row for the whole and for each part. If it was measured, it is ok if that is."""

    op_count: int
    naive: GraphEstimate | None = field(default=None, metadata=_OPTIONAL)  # if both estimates were asked for
    listing: list[str] | None = field(default=None, metadata=_OPTIONAL)  # its ops, as lines of text
    measured: list[GraphMeasurement] | None = field(default=None, metadata=_OPTIONAL)
    job: str | None = field(default=None, metadata=_OPTIONAL)
    job_status: int | None = field(default=None, metadata=_OPTIONAL)

    _repr_fields = "name", "op_count", "parts"

    @property
    def exit_status(self) -> int:
        return self.job_status or OK

    def _rows(self) -> list[Row]:
        costs = [("whole", self.whole), *((part.name, part.cost) for part in self.parts)]
        rows = [{"part": name, **serde.dump(cost)} for name, cost in costs]
        return [
            {"device": measured.device, **row, **serde.dump(time)}
            for measured in self.measured or []
            for row, time in zip(rows, [measured.whole, *measured.parts], strict=True)
        ] or rows


@dataclass(frozen=True)
class LayerBound:
    """A layer's time against its roofline bound. The bound is None if its ops are unknown or have no cost rule."""

    name: str
    type: str | None
    measured_ms: float
    ops: list[str]
    bound_ms: float | None = None
    above_ms: float | None = None
    share_of_roof: float | None = None
    limit: str | None = None  # memory or compute
    flops: int = 0
    bytes: int = 0


@dataclass(frozen=True, repr=False)
class Roofline(Result):
    """A profiled run's layers, with a row for each, the furthest above its bound first."""

    run: str
    ceilings: DevicePeaks
    layers: list[LayerBound]

    _repr_fields = "run", "layers"

    def _rows(self) -> list[Row]:
        return flat_rows(self.layers)
