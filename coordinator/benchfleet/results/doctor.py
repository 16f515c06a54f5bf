"""What the health checks found on each device."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from benchfleet_protocol.serde import OPEN

from .base import Result, Row, flat_rows
from .comparison import Verdict
from .status import LAB_FAULT, OK


@dataclass(frozen=True)
class Finding:
    """The outcome of one health check, with what to do about it."""

    check: str
    level: Annotated[Literal["ok", "note", "warning", "failure"], OPEN]
    message: str
    remedy: str | None = None


@dataclass(frozen=True)
class DeviceHealth:
    """The findings on one device."""

    name: str
    findings: list[Finding]


@dataclass(frozen=True)
class NeighbourCost:
    """A device's median latency while the devices `beside` it are busy, over that when it has the host to itself.

    `low` and `high` are the ratio's confidence interval. Sharing is safe at the margin if the verdict is `pass`.
    """

    device: str
    beside: list[str]
    margin: float
    verdict: Verdict
    ratio: float | None
    low: float | None
    high: float | None
    pairs: int


@dataclass(frozen=True, repr=False)
class HealthReport(Result):
    """The health of devices, with a row for each finding. It is ok if there is a device, and no check failed."""

    devices: list[DeviceHealth]
    neighbours: list[NeighbourCost] = field(default_factory=list)  # if they were measured

    _repr_fields = "ok", "devices"

    @property
    def exit_status(self) -> int:
        failed = any(finding.level == "failure" for device in self.devices for finding in device.findings)
        return LAB_FAULT if failed or not self.devices else OK

    def to_dict(self) -> Any:
        return {"ok": self.ok, **super().to_dict()}

    def _rows(self) -> list[Row]:
        return [row for device in self.devices for row in flat_rows(device.findings, device=device.name)]
