"""The verdict on whether B is slower than A."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from benchfleet_protocol.serde import OPEN

from .base import Result, Row, point_columns
from .conditions import Difference
from .diff import TokenAgreement
from .runs import RunError
from .status import CANCELLED, DIFFERENT, INCONCLUSIVE, OK, SLOWER, worst

Verdict = Annotated[Literal["pass", "slower", "inconclusive"], OPEN]


@dataclass(frozen=True)
class LayerChange:
    """A layer's mean time on each side over several runs, and the confidence interval of its change."""

    name: str
    type: str | None
    nodes: list[str]
    a_ms: float | None
    b_ms: float | None
    delta_ms: float
    low_ms: float | None
    high_ms: float | None
    conversion: bool

    @property
    def is_significant(self) -> bool:
        """Whether the interval leaves out 0."""
        return self.low_ms is not None and self.high_ms is not None and not self.low_ms <= 0 <= self.high_ms


@dataclass(frozen=True)
class CellComparison:
    """The verdict for one device and sweep point.

    `ratio` is B over A, inverted where needed so that above 1 is worse, and `low` and `high` are its confidence
    interval. `a` and `b` are each side's typical value.
    """

    case: str | None
    device: str | None
    params: dict[str, Any]
    verdict: Verdict = "inconclusive"
    ratio: float | None = None
    low: float | None = None
    high: float | None = None
    pairs: int | None = None
    runs: list[str] = field(default_factory=list)
    a: float | None = None
    b: float | None = None
    unit: str = ""
    note: str | None = None
    needed: int | None = None  # how many runs on each side would probably settle it
    conditions: list[Difference] = field(default_factory=list)
    outputs_agree: bool | None = None
    failed: bool = False  # a run failed, so the evidence is incomplete
    complete: bool = False  # all runs succeeded, and there are enough. `inconclusive="pass"` applies only then
    outputs_inconclusive: bool = False  # outputs were to be checked, and there was nothing to compare
    layers: list[LayerChange] | None = None
    errors: list[RunError] = field(default_factory=list)  # of the failed runs, each once
    cancelled: bool = False  # some of its pairs were
    generation: TokenAgreement | None = None  # the check of outputs, where the runs generated tokens


@dataclass(frozen=True, repr=False)
class Comparison(Result):
    """Whether B is slower than A, with a row for each cell. It is ok if every cell passes and no outputs differ."""

    id: str | None  # the job's, if it was measured in pairs
    metric: str
    margin: float
    verdict: Verdict
    cells: list[CellComparison]  # the worst first
    unmatched: list[str] = field(default_factory=list)
    inconclusive: str | None = None  # pass or fail, if such a verdict is to count as one of those
    state: str | None = None  # of its job; or of one of its two, if that did not run to its end
    jobs: list[str] = field(default_factory=list)  # A's and B's, if it was not
    caveat: str | None = None

    _repr_fields = "verdict", "ok", "metric", "cells"

    @property
    def exit_status(self) -> int:
        return worst(map(self.cell_status, self.cells)) if self.cells else INCONCLUSIVE

    @property
    def outcome(self) -> str:
        """The one word for it: `outputs differ`, else its verdict; or in place of `inconclusive`, why there is none."""
        if any(cell.outputs_agree is False for cell in self.cells):
            return "outputs differ"
        if self.verdict == "slower":
            return self.verdict
        if self.state in ("queued", "running", "cancelled") and (self.id or self.verdict != "pass"):
            return self.state
        if any(cell.errors for cell in self.cells):
            return "failed"
        return "inconclusive" if any(cell.outputs_inconclusive for cell in self.cells) else self.verdict

    def cell_status(self, cell: CellComparison) -> int:
        """Returns the exit status that this cell would give alone."""
        statuses = [self._timing_status(cell), *(error.exit_status for error in cell.errors)]
        if cell.outputs_agree is False:
            statuses.append(DIFFERENT)
        if cell.outputs_inconclusive:
            statuses.append(INCONCLUSIVE)
        return worst(statuses)

    def _timing_status(self, cell: CellComparison) -> int:
        if cell.verdict != "inconclusive":
            return OK if cell.verdict == "pass" else SLOWER
        if cell.cancelled:
            return CANCELLED
        if cell.complete and self.inconclusive:
            return OK if self.inconclusive == "pass" else SLOWER
        return INCONCLUSIVE

    def _rows(self) -> list[Row]:
        columns = "verdict", "ratio", "low", "high", "a", "b", "unit", "pairs", "outputs_agree", "note"
        return [
            {
                **point_columns(cell.case, cell.params),
                "device": cell.device,
                "metric": self.metric,
                "ok": self.cell_status(cell) == OK,
                **{column: getattr(cell, column) for column in columns},
            }
            for cell in self.cells
        ]
