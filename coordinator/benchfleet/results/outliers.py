"""The slow devices among devices of one kind."""

from dataclasses import dataclass, field
from typing import Any

from benchfleet_protocol import serde

from .base import Result, Row, point_columns
from .conditions import Difference
from .status import INCONCLUSIVE, OK, SLOWER, worst


@dataclass(frozen=True)
class PeerDifference(Difference):
    """A condition that sets a device apart. `value` is its own, and `peers` is that of the rest of its group."""

    a: Any = field(metadata=serde.key("peers"))
    b: Any = field(metadata=serde.key("value"))

    @property
    def peers(self) -> Any:
        return self.a

    @property
    def value(self) -> Any:
        return self.b


@dataclass(frozen=True)
class Outlier:
    """A device that is slower than its group. `ratio` is against the group's median, and above 1 is worse."""

    device: str
    ratio: float
    confirmed: bool
    differences: list[PeerDifference]
    group: str
    case: str | None
    params: dict[str, Any]
    ratio_again: float | None = None


@dataclass(frozen=True)
class DeviceGroup:
    """Devices of one kind at one sweep point. It is `judged` if it has enough of them."""

    name: str
    case: str | None
    params: dict[str, Any]
    devices: list[str]
    launches: int  # the runs of the device that has the fewest
    judged: bool


@dataclass(frozen=True, repr=False)
class Outliers(Result):
    """The outliers of a job, with a row for each device of each group.

    It is ok if some group could be judged, every device was measured, and none is a suspect.
    """

    outliers: list[Outlier]
    groups: list[DeviceGroup]
    unmeasured: list[str]  # devices with no result at some point
    cleared: list[Outlier] = field(default_factory=list)  # suspects that measuring again did not bear out
    confirmation: str | None = None  # the job that measured again
    confirmation_status: int = OK  # the exit status of its failed or cancelled runs
    id: str | None = None  # under which it is stored, if suspects were measured again

    _repr_fields = "ok", "outliers", "groups"
    _columns = "group", "case", "device", "verdict", "ratio", "ratio_again"

    @property
    def exit_status(self) -> int:
        statuses = [self.confirmation_status]
        statuses += [SLOWER if outlier.confirmed else INCONCLUSIVE for outlier in self.outliers]
        if self.unmeasured or not any(group.judged for group in self.groups):
            statuses.append(INCONCLUSIVE)
        return worst(statuses)

    def _rows(self) -> list[Row]:
        return [self._row(group, device) for group in self.groups for device in group.devices]

    def _row(self, group: DeviceGroup, device: str) -> Row:
        row = {"group": group.name, **point_columns(group.case, group.params), "device": device}
        for suspect in *self.outliers, *self.cleared:
            if (suspect.group, suspect.case, suspect.params, suspect.device) == (
                (group.name, group.case, group.params, device)
            ):
                verdict = "confirmed" if suspect.confirmed else "suspect" if suspect in self.outliers else "cleared"
                return {**row, "verdict": verdict, "ratio": suspect.ratio, "ratio_again": suspect.ratio_again}
        return {**row, "verdict": "normal" if group.judged else "not judged", "ratio": None, "ratio_again": None}
