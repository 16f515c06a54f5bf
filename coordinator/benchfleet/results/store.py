"""The outcomes of checking, backing up, cleaning and rebuilding a store."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from benchfleet_protocol.serde import OPEN

from .base import Result, Row, flat_rows
from .status import LAB_FAULT, OK


class _WithProblems(Result):
    problems: list[str]

    @property
    def exit_status(self) -> int:
        return LAB_FAULT if self.problems else OK

    def to_dict(self) -> Any:
        return {"ok": self.ok, **super().to_dict()}


@dataclass(frozen=True, repr=False)
class StoreCheck(_WithProblems):
    """How many journals and blobs were verified. It is ok if there are no problems."""

    journals: int
    blobs: int
    problems: list[str]

    _repr_fields = "ok", "journals", "blobs", "problems"


@dataclass(frozen=True, repr=False)
class StoreBackup(Result):
    """A finished backup."""

    path: str
    files: int
    copied_bytes: int

    _repr_fields = "path", "files", "copied_bytes"


@dataclass(frozen=True)
class CollectedJob:
    """A job that loses its layer dumps, or goes whole."""

    id: str
    name: str
    what: Annotated[Literal["dumps", "job"], OPEN]
    bytes: int


@dataclass(frozen=True, repr=False)
class GarbageReport(_WithProblems):
    """What garbage collection deleted, or would, with a row for each job. It is ok if all that could go has gone."""

    deleted: bool
    jobs: list[CollectedJob]
    blobs: int  # how many files no job needs
    bytes: int
    files: list[str] = field(default_factory=list)
    unknown_journals: int = 0  # those that the index does not know, which are kept
    problems: list[str] = field(default_factory=list)

    _repr_fields = "deleted", "jobs", "bytes"
    _columns = tuple(CollectedJob.__annotations__)

    def _rows(self) -> list[Row]:
        return flat_rows(self.jobs)


@dataclass(frozen=True)
class RecoveredJob:
    """A job that has regained runs."""

    id: str
    name: str
    runs: int


@dataclass(frozen=True, repr=False)
class StoreRebuild(_WithProblems):
    """What was added to the index, with a row for each job. It is ok if every journal could be read."""

    journals: int
    jobs: list[RecoveredJob]
    problems: list[str]
    damaged_index: str | None = None  # where a damaged index was moved to

    _repr_fields = "ok", "journals", "jobs"
    _columns = tuple(RecoveredJob.__annotations__)

    def _rows(self) -> list[Row]:
        return flat_rows(self.jobs)
