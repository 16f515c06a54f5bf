"""What the scheduler keeps in memory."""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Any

from benchfleet_protocol.messages import AttemptStatus, Blob, Capabilities, DeviceId, Message, Task

from ...results import RunError
from ...store.changes import OpenJob
from ...store.origin import RunOrigin


@dataclass(eq=False)
class ScheduledJob:
    """A job that has queued or running runs."""

    info: OpenJob
    open_runs: int = 0
    queues: "dict[tuple[frozenset[str], float], RunQueue]" = field(default_factory=dict)
    turns: dict[str, int] = field(default_factory=dict)  # by agent: when it last served this job
    rebooted: set[str] = field(default_factory=set)  # the agents whose hosts rebooted under it


@dataclass(eq=False)
class ScheduledRun:
    """A queued or running run."""

    id: str
    job: ScheduledJob
    task: Task
    pool: frozenset[str]
    wait_s: float
    tries: int
    follows: bool = False  # it is the second of a pair
    origin: RunOrigin | None = None
    queue: "RunQueue | None" = None  # while it is queued
    lease: "Lease | None" = None  # of its latest attempt, until the journal of that one is committed

    def on(self, device: str, attempt: str = "") -> AttemptStatus:
        """Returns an attempt of this run on a device, as its agent would hold it."""
        return AttemptStatus(attempt, DeviceId.parse(device).name, shares_host=self.task.shares_host)


@dataclass(eq=False)
class RunQueue:
    """A job's queued runs that wait for the same devices."""

    job: ScheduledJob
    pool: frozenset[str]
    wait_s: float
    runs: deque[ScheduledRun] = field(default_factory=deque)
    blocked_since: float | None = None


class RunQueues:
    """The queues of all jobs, by the devices that they wait for. A queue exists only while it has runs."""

    def __init__(self) -> None:
        self.by_device: dict[str, dict[RunQueue, None]] = defaultdict(dict)  # oldest first

    def add(self, run: ScheduledRun, pool: frozenset[str] | None = None, first: bool = False) -> None:
        """Queues a run for its own pool of devices, or for a part of that."""
        key = pool or run.pool, run.wait_s
        if key not in run.job.queues:
            run.job.queues[key] = RunQueue(run.job, *key)
            for device in key[0]:
                self.by_device[device][run.job.queues[key]] = None
        run.queue = run.job.queues[key]
        run.queue.runs.insert(0 if first else len(run.queue.runs), run)

    def remove(self, run: ScheduledRun) -> None:
        """Takes a run out of its queue, if it is in one."""
        queue, run.queue = run.queue, None
        if queue:
            queue.runs.remove(run)
            queue.blocked_since = None
            if not queue.runs:
                del queue.job.queues[queue.pool, queue.wait_s]
                for device in queue.pool:
                    del self.by_device[device][queue]


@dataclass(eq=False)
class Lease:
    """An attempt's claim on its device. It lapses if the agent falls silent."""

    attempt: str
    run: ScheduledRun
    device: str
    offered_to: str | None = None  # the agent's session that may start it; None once it has, or after our restart
    started: float = 0.0
    accepted: bool = False  # its agent has been heard to hold it

    @property
    def agent(self) -> str:
        return DeviceId.parse(self.device).agent


@dataclass(eq=False)
class AgentState:
    """What the scheduler knows of one agent."""

    name: str
    capabilities: Capabilities
    heard: float  # when its last status came
    embedded: bool = False  # a command's own: it takes that command's jobs alone, and is not remembered
    session_id: str | None = None  # None until it is heard after our restart
    seq: int = 0
    route: object = None
    online: bool = False
    leaving: bool = False
    probed: float = -1.0  # when it was last sent a message to test its connection
    held: dict[str, AttemptStatus] = field(default_factory=dict)  # what it says that it holds
    leases: dict[str, Lease] = field(default_factory=dict)  # what we want it to hold
    clock_offset_s: float | None = None
    other_session: tuple[str, float] | None = None  # a second session with this key, and when it first asked
    duplicate_seen: float | None = None  # when two sessions were last seen alive at once
    draining_for: RunQueue | None = None  # its next run needs the whole host, and waits for runs that share it

    @property
    def present(self) -> bool:
        return self.online and not self.leaving

    def device_names(self) -> list[str]:
        return [f"{self.name}/{device.name}" for device in self.capabilities.devices]

    def busy(self) -> list[AttemptStatus]:
        """Returns the attempts that the agent holds or has been given."""
        leased = {attempt: lease.run.on(lease.device, attempt) for attempt, lease in self.leases.items()}
        return list((leased | self.held).values())


@dataclass(frozen=True)
class FinishedAttempt:
    """An attempt whose journal has arrived whole, with its result and whom to blame for an error."""

    attempt: str
    job: str
    device: str
    journal: Blob
    error: RunError | None
    result: dict[str, Any] | None = None
    rebooted: bool = False
    final: bool = False  # the fault is the coordinator's own, and no other attempt would escape it
    device_at_fault: bool = True  # whether any other lab fault counts against the device
    ended: float | None = None  # if its journal tells


@dataclass(frozen=True)
class Send:
    """A message that is to go out once the changes before it are committed."""

    route: object
    message: Message
