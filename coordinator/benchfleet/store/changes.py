"""The changes that the scheduler asks the store to record, and what the store gives back after a restart. No I/O."""

from dataclasses import dataclass, field
from typing import Any

from benchfleet_protocol.messages import Blob, Capabilities, Task
from benchfleet_protocol.requests import Plan, Point
from benchfleet_protocol.util.units import timestamp

from ..results import Hold, RunError, State
from .origin import JobOrigin, RunOrigin

PILOT = -1  # the `repeat` of a comparison's pilot run, which clients never see


@dataclass(frozen=True)
class OpenJob:
    """A job that has queued or running runs, as the scheduler needs it."""

    id: str
    owner: str
    priority: int = 0
    health_check: bool = False
    attached: bool = False  # it runs on a command's own agent, and ends with that command
    origin: JobOrigin | None = None


@dataclass(frozen=True)
class OpenRun:
    """A queued or running run, as the scheduler needs it."""

    id: str
    task: Task
    pool: frozenset[str]  # the devices that may take it
    wait_s: float
    tries: int = 0  # since it was submitted, or retried by hand
    attempt: str | None = None  # its latest, unless the journal of that one is committed
    device: str = ""  # of that attempt
    running: bool = False
    follows: bool = False  # as in `Placed`
    origin: RunOrigin | None = None

    @staticmethod
    def new(run: "Placed", point: Point) -> "OpenRun":
        origin = RunOrigin(run.id, run.point, run.repeat, run.follows, point.case, point.params)
        return OpenRun(run.id, point.task, run.pool, point.wait_s, follows=run.follows, origin=origin)


@dataclass(frozen=True)
class Placed:
    """A new run: one point of the plan, on one pool of devices."""

    id: str
    point: int
    pool: frozenset[str]
    repeat: int
    follows: bool = False  # it is the second of a pair, and nothing may run between the two on their host


@dataclass(frozen=True)
class StoredHold:
    """A `Hold` as the scheduler and the index keep it, with `until` in Unix time and not as rounded text."""

    by: str
    reason: str
    until: float | None = None

    def is_active(self, now: float) -> bool:
        """Tells whether a reservation still lasts."""
        return now < (self.until or 0)

    def to_result(self) -> Hold:
        return Hold(self.by, self.reason, timestamp(self.until) if self.until else None)


@dataclass(frozen=True)
class DeviceStatus:
    """A device's drain, reservation and recent faults, which outlast the coordinator."""

    drained: StoredHold | None = None
    reserved: StoredHold | None = None
    faults: list[str] = field(default_factory=list)  # the jobs of its lab faults since it last finished a run
    awaits_doctor: bool = False  # it was power-cycled


@dataclass(frozen=True)
class PowerStatus:
    """What the coordinator must remember of an agent, to decide whether to cycle it or others."""

    stopped: bool = False  # it said that it was leaving, and has not been heard since
    cycles: list[float] = field(default_factory=list)  # when the automatic ones of the last hour began
    problem: str | None = None  # why its last power command failed
    silent_since: float | None = None  # once its lease is over
    requests: list[str] = field(default_factory=list)  # the ids of the last few from admins


@dataclass(frozen=True)
class JobSubmitted:
    job: OpenJob
    plan: Plan
    runs: list[Placed]
    time: float


@dataclass(frozen=True)
class RunsAdded:
    """More runs for a job that has their points and pools already."""

    job: str
    runs: list[Placed]


@dataclass(frozen=True)
class JobCancelled:
    id: str
    time: float | None = None


@dataclass(frozen=True)
class AttemptStarted:
    id: str
    run: str
    device: str
    labels: dict[str, str]
    time: float | None = None


@dataclass(frozen=True)
class AttemptChanged:
    id: str
    state: str  # running; lost; retried, after a lab fault; superseded, by a newer attempt or a cancel; counted
    error: RunError | None = None
    journal: Blob | None = None


@dataclass(frozen=True)
class SmallJournalAdded:
    """A small journal, which is committed together with its run's result."""

    sha256: str
    data: bytes


@dataclass(frozen=True)
class JournalUnread:
    """A note that the coordinator could not parse the attempt's journal, and is to try again."""

    attempt: str


@dataclass(frozen=True)
class RunChanged:
    id: str
    job: str
    state: State
    error: RunError | None = None
    result: dict[str, Any] | None = None
    ended: float | None = None


@dataclass(frozen=True)
class AgentChanged:
    name: str
    capabilities: Capabilities


@dataclass(frozen=True)
class DeviceChanged:
    name: str
    status: DeviceStatus
    blamed: bool = False  # the change is one more fault


@dataclass(frozen=True)
class PowerChanged:
    agent: str
    status: PowerStatus


@dataclass(frozen=True)
class Audited:
    """An entry of the audit log, for the changes that it is committed with."""

    by: str
    action: str
    subject: str
    detail: str = ""


Change = (
    JobSubmitted
    | RunsAdded
    | JobCancelled
    | AttemptStarted
    | AttemptChanged
    | SmallJournalAdded
    | JournalUnread
    | RunChanged
    | AgentChanged
    | DeviceChanged
    | PowerChanged
    | Audited
)
