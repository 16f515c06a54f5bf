"""What the scheduler asks the store to record, and what the store gives back after a restart. Values only."""

from dataclasses import dataclass, field
from typing import Any

from benchfleet_protocol.messages import Blob, Capabilities, Task
from benchfleet_protocol.requests import Plan, Point

from ..results import RunError, State
from .origin import JobOrigin, RunOrigin


@dataclass(frozen=True)
class OpenJob:
    id: str
    owner: str
    priority: int = 0
    health_check: bool = False
    attached: bool = False  # it runs on a command's own agent, and ends with that command
    origin: JobOrigin | None = None


@dataclass(frozen=True)
class OpenRun:
    id: str
    task: Task
    pool: frozenset[str]  # the devices that may take it
    wait_s: float
    tries: int = 0  # since it was submitted, or retried by hand
    attempt: str | None = None  # its newest, unless that is sealed
    device: str = ""  # that attempt's
    running: bool = False
    follows: bool = False
    origin: RunOrigin | None = None

    @staticmethod
    def new(run: "Placed", point: Point) -> "OpenRun":
        origin = RunOrigin(run.id, run.point, run.repeat, run.follows, point.case, point.params)
        return OpenRun(run.id, point.task, run.pool, point.wait_s, follows=run.follows, origin=origin)


@dataclass(frozen=True)
class Placed:
    """A new run: which point, on which pool of devices."""

    id: str
    point: int
    pool: frozenset[str]
    repeat: int
    follows: bool = False  # the run before it, with nothing between them on that host


@dataclass(frozen=True)
class Claimed:
    by: str
    reason: str
    until: float | None = None


@dataclass(frozen=True)
class DeviceStatus:
    """What the lab has decided about a device."""

    drained: Claimed | None = None
    reserved: Claimed | None = None
    faults: list[str] = field(default_factory=list)  # the jobs of its lab faults since it last finished a run


@dataclass(frozen=True)
class JobSubmitted:
    job: OpenJob
    plan: Plan
    runs: list[Placed]
    time: float


@dataclass(frozen=True)
class RunsAdded:
    """To a job that has their points and pools already."""

    job: str
    runs: list[Placed]


@dataclass(frozen=True)
class JobCancelled:
    id: str


@dataclass(frozen=True)
class AttemptStarted:
    id: str
    run: str
    device: str
    labels: dict[str, str]


@dataclass(frozen=True)
class AttemptChanged:
    id: str
    state: str  # running; lost; retried, after a lab fault; superseded, by a newer attempt or a cancel; counted
    error: RunError | None = None
    journal: Blob | None = None


@dataclass(frozen=True)
class JournalKept:
    sha256: str
    data: bytes


@dataclass(frozen=True)
class JournalUnread:
    """The coordinator could not interpret it, and is to try again."""

    attempt: str


@dataclass(frozen=True)
class RunChanged:
    id: str
    job: str
    state: State
    error: RunError | None = None
    result: dict[str, Any] | None = None


@dataclass(frozen=True)
class AgentChanged:
    name: str
    capabilities: Capabilities


@dataclass(frozen=True)
class DeviceChanged:
    name: str
    standing: DeviceStatus
    blamed: bool = False  # for one more fault


Change = (
    JobSubmitted
    | RunsAdded
    | JobCancelled
    | AttemptStarted
    | AttemptChanged
    | JournalKept
    | JournalUnread
    | RunChanged
    | AgentChanged
    | DeviceChanged
)
