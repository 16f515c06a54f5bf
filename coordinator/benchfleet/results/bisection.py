"""What `bisect` found. A version is one of the values that it was given, or a release of the package."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from benchfleet_protocol.serde import OPEN

from .base import Result, Row, flat_rows
from .comparison import LayerChange
from .conditions import Difference
from .status import DIFFERENT, INCONCLUSIVE, OK, SLOWER

BisectVerdict = Annotated[Literal["found", "none", "inconclusive"], OPEN]


@dataclass(frozen=True)
class BisectStep:
    """One comparison of two versions. `verdict` is `compare`'s, or `agree`, `differ` or `inconclusive` for outputs."""

    a: Any
    b: Any
    verdict: str
    job: str
    ratio: float | None = None
    low: float | None = None
    high: float | None = None
    pairs: int | None = None
    note: str | None = None


@dataclass(frozen=True, repr=False)
class Bisection(Result):
    """Which version made it slower or wrong, with a row for each comparison. It is ok if the verdict is `none`.

    If one was `found`, `ratio` is `first_bad` over `last_good`, measured afresh. Otherwise it is that of the two ends.
    """

    id: str
    verdict: BisectVerdict
    last_good: Any
    first_bad: Any
    ratio: float | None
    low: float | None
    high: float | None
    comparisons: int
    skipped: list[Any]  # the versions that could not be installed or run
    layers: list[LayerChange] | None  # between the two versions, the greatest change first
    key: str  # the spec's key, or the package
    versions: list[Any]
    device: str
    check_outputs: bool
    margin: float
    steps: list[BisectStep]
    skip_reasons: list[str]  # one for each of `skipped`
    conditions: list[Difference] = field(default_factory=list)  # what differs between the two versions
    environments: list[str] = field(default_factory=list)  # those of the two releases, which are kept
    notes: list[str] = field(default_factory=list)

    _repr_fields = "id", "verdict", "last_good", "first_bad"
    _columns = tuple(BisectStep.__annotations__)

    @property
    def exit_status(self) -> int:
        found = DIFFERENT if self.check_outputs else SLOWER
        return {"found": found, "none": OK}.get(self.verdict, INCONCLUSIVE)

    def _rows(self) -> list[Row]:
        return flat_rows(self.steps)
