"""Further views of a stored job: grouped cells, its best configurations, its logs and its aliases."""

from dataclasses import dataclass, field

from benchfleet_protocol import serde

from .base import Result
from .comparison import Comparison
from .jobs import Cell, Job
from .runs import RunError, State

_OPTIONAL = serde.key(omit_none=True)


@dataclass(frozen=True)
class BestConfig:
    """A device's best sweep point. `cell` is None if no point meets the conditions."""

    device: str | None
    case: str | None
    cell: Cell | None
    value: float | None
    candidates: int  # how many points meet the conditions
    of: int


@dataclass(frozen=True, kw_only=True)
class GroupCell(Cell):
    """The runs of one sweep point on all the devices that share a label or condition."""

    group: str | None


@dataclass(frozen=True, repr=False)
class JobDetails(Job):
    """A job with what `Client.show` adds. If it is a comparison, it is ok only if that passes."""

    groups: list[GroupCell] | None = field(default=None, metadata=_OPTIONAL)
    best: list[BestConfig] | None = field(default=None, metadata=_OPTIONAL)
    comparison: Comparison | None = field(default=None, metadata=_OPTIONAL)

    @property
    def ok(self) -> bool | None:  # type: ignore[override]
        return self.comparison.ok if self.comparison else super().ok

    @property
    def exit_status(self) -> int:
        return self.comparison.exit_status if self.comparison else super().exit_status


@dataclass(frozen=True)
class RunLog:
    """What the runner of a run's latest attempt printed."""

    run: str
    state: State
    output: str
    error: RunError | None
    device: str | None
    lost_attempts: list[str]  # what became of the earlier attempts of a failed run


@dataclass(frozen=True, repr=False)
class Pin(Result):
    """An alias that was given to a job, or taken from it."""

    job: str
    alias: str
    previous: str | None = None  # the job that the alias was moved from

    _repr_fields = "job", "alias"


@dataclass(frozen=True, repr=False)
class Export(Result):
    """The file or folder that was written."""

    format: str
    path: str

    _repr_fields = "format", "path"
