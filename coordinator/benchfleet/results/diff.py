"""The differences between two runs, in their values and their times per layer."""

from dataclasses import dataclass, field

from .base import Result, Row, flat_rows
from .conditions import Difference
from .status import DIFFERENT, INCONCLUSIVE, OK


@dataclass(frozen=True)
class Tolerance:
    """The error allowed in each value: atol + rtol x (its size, or the tensor's root mean square if that is more)."""

    atol: float
    rtol: float
    cosine: float


@dataclass(frozen=True)
class ValueDiff:
    """The difference in one tensor. `ok` is None if it cannot be compared."""

    name: str
    ok: bool | None
    max_abs: float | None = None
    cosine: float | None = None
    nan: int = 0  # how many values are NaN or infinite on only one side
    name_b: str | None = None
    note: str | None = None
    error: float | None = None  # relative L2


@dataclass(frozen=True)
class WorstSample:
    """One of the samples for which an output differs most."""

    name: str
    ok: bool
    cosine: float | None
    max_abs: float | None
    top1_agrees: bool | None
    note: str | None


@dataclass(frozen=True)
class Agreement:
    """How well one output agrees. `ok` is None if there was nothing to compare; `reason` says why it is not True."""

    name: str
    count: int
    ok: bool | None
    within_percent: float | None
    top1_percent: float | None
    mean_cosine: float | None
    min_cosine: float | None
    max_abs: float | None
    worst: list[WorstSample]
    kind: str
    reason: str | None


@dataclass(frozen=True)
class TokenAgreement:
    """How B's next-token distributions agree with A's, when both are fed A's tokens. KL divergence is in nats.

    `first_diverging` is the first token, from 0, at which they part when each generates freely. `margin` is by how
    much A preferred its token there, in logits. `reason` says why `ok` is not True, or what was not measured.
    """

    ok: bool | None
    reason: str | None = None
    positions: int = 0
    kl_mean: float | None = None
    kl_max: float | None = None
    kl_limit: float | None = None  # of the mean
    top1_percent: float | None = None
    first_diverging: int | None = None
    margin: float | None = None
    near_tie: bool | None = None


@dataclass(frozen=True)
class TimeDiff:
    """The times of the smallest sets of layers that cover the same nodes on both sides.

    If it is not `matched`, it is a layer of one side alone. `nodes` are A's. A `conversion` of layout or type was
    inserted by an engine or a quantiser, and has no nodes.
    """

    name: str
    a_ms: float | None
    b_ms: float | None
    delta_ms: float
    matched: bool
    a: list[str]
    b: list[str]
    type: str | None
    nodes: list[str]
    conversion: bool


@dataclass(frozen=True, repr=False)
class Diff(Result):
    """How two runs differ. It is ok if every output was compared and no tensor diverges.

    Its table has a row for each tensor; failing those, for each output, or for each layer's time.
    """

    a: str
    b: str
    conditions: list[Difference]
    times: list[TimeDiff]
    first_diverging: str | None = None
    first_changed: str | None = None  # by any amount
    values: list[ValueDiff] = field(default_factory=list)
    only_a: list[str] = field(default_factory=list)
    only_b: list[str] = field(default_factory=list)
    outputs_left: list[str] = field(default_factory=list)  # A's that were not compared
    precision: str | None = None
    tolerance: Tolerance | None = None
    samples: list[Agreement] = field(default_factory=list)  # `outputs` again, where both runs had [data]
    first_jump: str | None = None  # where the error leaps, in a reduced precision
    outputs: list[Agreement] = field(default_factory=list)
    by_value: bool | None = None  # whether any value out of tolerance diverges, or only one that spoils an output
    generation: TokenAgreement | None = None  # in place of the values, where both runs generated tokens

    _repr_fields = "a", "b", "ok", "first_diverging"

    @property
    def exit_status(self) -> int:
        return DIFFERENT if self.first_diverging else INCONCLUSIVE if self.outputs_left else OK

    def _rows(self) -> list[Row]:
        return flat_rows([self.generation] if self.generation else self.values or self.outputs or self.times)
