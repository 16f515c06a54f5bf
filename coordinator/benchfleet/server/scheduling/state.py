"""What the scheduler keeps in memory."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from benchfleet_protocol.messages import AttemptStatus, Blob, Capabilities, Message, Task

from ...results import RunError
from ...store.changes import OpenJob
from ...store.origin import RunOrigin


@dataclass(eq=False)
class ScheduledJob:
    about: OpenJob
    open_runs: int = 0
    lanes: "dict[tuple[frozenset[str], float], RunQueue]" = field(default_factory=dict)
    turns: dict[str, int] = field(default_factory=dict)  # by agent: when it last served this job
    rebooted: set[str] = field(default_factory=set)  # agents


@dataclass(eq=False)
class ScheduledRun:
    id: str
    job: ScheduledJob
    task: Task
    pool: frozenset[str]
    wait_s: float
    tries: int
    follows: bool = False  # it is the second of a pair
    origin: RunOrigin | None = None
    lane: "RunQueue | None" = None  # while it is queued
    lease: "Lease | None" = None  # of its newest attempt, until that is sealed


@dataclass(eq=False)
class RunQueue:
    """A job's queued runs that wait for the same devices."""

    job: ScheduledJob
    pool: frozenset[str]
    wait_s: float
    runs: deque[ScheduledRun] = field(default_factory=deque)
    blocked_since: float | None = None


@dataclass(eq=False)
class Lease:
    attempt: str
    run: ScheduledRun
    device: str
    offered_to: str | None = None  # the agent's life that may start it; None once it has, or after our restart
    started: float = 0.0
    accepted: bool = False  # its agent has been heard to hold it

    @property
    def agent(self) -> str:
        return self.device.partition("/")[0]


@dataclass(eq=False)
class AgentState:
    name: str
    capabilities: Capabilities
    heard: float
    embedded: bool = False  # a command's own: it takes that command's jobs alone, and is not remembered
    session_id: str | None = None  # None until it is heard after our restart
    seq: int = 0
    route: object = None
    online: bool = False
    leaving: bool = False
    probed: float = -1.0
    held: dict[str, AttemptStatus] = field(default_factory=dict)
    leases: dict[str, Lease] = field(default_factory=dict)
    clock_offset_s: float | None = None
    rival: tuple[str, float] | None = None  # another life with this key, and when it first asked
    twin_seen: float | None = None

    @property
    def present(self) -> bool:
        return self.online and not self.leaving

    def busy(self) -> dict[str, str]:
        """The device of each attempt that it holds or has been given."""
        held = {attempt: f"{self.name}/{held.device}" for attempt, held in self.held.items()}
        return {**held, **{attempt: lease.device for attempt, lease in self.leases.items()}}


@dataclass(frozen=True)
class FinishedAttempt:
    """A journal that has arrived whole, and what it came to."""

    attempt: str
    job: str
    device: str
    journal: Blob
    error: RunError | None
    result: dict[str, Any] | None = None
    rebooted: bool = False
    final: bool = False  # the fault is the coordinator's own, and no other attempt would escape it
    device_at_fault: bool = True  # of any other lab fault


@dataclass(frozen=True)
class Send:
    route: object
    message: Message
