"""What `explain` found. Errors are relative L2, and the largest float stands for a NaN or an infinity."""

from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class LayerError:
    """`own_error` is of its `tensor`, with nothing inherited. `impact` is the outputs' error from that alone."""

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
class Explanation:
    """`ok` is whether the outputs agree, and None if there was nothing to compare."""

    id: str
    ok: bool | None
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

    @property
    def exit_status(self) -> int:
        return {True: 0, False: 4, None: 5}[self.ok]

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return asdict(self)

    def to_pandas(self) -> Any:
        """A row for each layer. It needs pandas."""
        import pandas

        return pandas.DataFrame(map(asdict, self.layers), columns=list(LayerError.__annotations__))

    def __repr__(self) -> str:
        first = f", first={self.layers[0].name!r}" if self.layers else ""
        return f"Explanation(id={self.id[:8]!r}, ok={self.ok}, output_error={self.output_error:.3g}{first})"
