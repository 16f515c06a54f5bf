"""What `reduce` found."""

from dataclasses import dataclass, field

from .base import Result, Row
from .status import INCONCLUSIVE, OK


@dataclass(frozen=True, repr=False)
class Reduction(Result):
    """The few nodes that still show a model's failure, with a row for each. It is ok if a reproducer was written.

    Otherwise `folder` is None, and `reason` says why.
    """

    id: str
    nodes: list[str]
    checks: int  # how many models were tried, the whole one and the confirmation included
    folder: str | None
    total_nodes: int  # of the whole model, without its constants
    device: str | None  # B's
    types: list[str] = field(default_factory=list)  # one for each of `nodes`
    failure: str | None = None
    reason: str | None = None
    versions: dict[str, str] = field(default_factory=dict)  # B's software, hardware and options
    notes: list[str] = field(default_factory=list)

    _repr_fields = "id", "nodes", "checks", "folder"
    _columns = "node", "type"

    @property
    def exit_status(self) -> int:
        return OK if self.folder else INCONCLUSIVE

    def _rows(self) -> list[Row]:
        return [{"node": node, "type": type} for node, type in zip(self.nodes, self.types, strict=True)]
