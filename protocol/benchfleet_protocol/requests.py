"""What a client may ask. Each request can be repeated safely, and is answered by a Reply or a Refused."""

from dataclasses import dataclass, field
from typing import Any, Literal

from . import serde
from .messages import Blob, EnvironmentTask, Id, Message, Name, Role, Sha256, Task

MAX_RUNS = 100_000


@dataclass(frozen=True)
class Reply(Message, wire_name="Reply"):
    """The JSON text that answers a request. One too large for a message is fetched with `Get`, by `spool_id`."""

    json: str = ""
    spool_id: Id | None = field(default=None, metadata=serde.key("parked"))
    size: int = 0


@dataclass(frozen=True)
class Point:
    """One case at one point of its sweep, not yet given to devices."""

    task: Task
    on: list[str]
    kind: str  # the kind of device, where the selector names none
    pick: str = "all"
    wait_s: float = 600.0
    repeats: int = 1
    case: str | None = None
    params: dict[str, Any] = field(default_factory=dict)
    kinds: list[str] = field(default_factory=list)  # all that the task can run on; empty means any
    edit: str | None = None  # what is changed in a file of the user's, as a diff
    strict: bool = False  # whether a device that matches but cannot run it is an error
    open_length: bool = False  # whether a comparison may choose how long its runs measure
    open_pairs: bool = False  # whether it may then run more pairs than its gate says, if they are short


@dataclass(frozen=True)
class Plan:
    """A prepared spec. It travels as a JSON blob, because it may be larger than a message."""

    name: str
    points: list[Point]
    spec: dict[str, Any]
    tags: dict[str, str] = field(default_factory=dict)
    priority: int = 0
    health_check: bool = False
    gate: dict[str, Any] | None = None  # makes it a comparison, whose points are A and B in turn


@dataclass(frozen=True)
class ClaimBlobs(Message, wire_name="Claim"):
    """Keeps blobs from being collected until `job` is submitted."""

    job: Id
    blobs: list[Sha256]


@dataclass(frozen=True)
class Submit(Message, wire_name="Submit"):
    """Queues a job, whose `Plan` was uploaded as a blob. A dry run only says where its runs would go."""

    job: Id
    plan: Blob
    local: bool = False
    dry_run: bool = False


@dataclass(frozen=True)
class Import(Message, wire_name="Import"):
    """Makes a finished job with a run for each journal, which was uploaded as a blob."""

    job: Id
    attempt: Id
    journal: Blob
    engine: Name
    name: str
    origins: list[str]  # the files that it was made of
    tags: dict[str, str] = field(default_factory=dict)
    more: dict[Id, Blob] = field(default_factory=dict)  # the journals of further runs, by attempt


@dataclass(frozen=True)
class GetJobRecord(Message, wire_name="GetJobRecord"):
    """Asks for all that the index has of a finished job, for a bundle."""

    job: Id


@dataclass(frozen=True)
class ImportBundle(Message, wire_name="ImportBundle"):
    """Adds a job from another store, unless it is here. Its record, journals and files were uploaded as blobs."""

    record: Blob
    file: str  # the bundle's name


@dataclass(frozen=True)
class Rerun(Message, wire_name="Again"):
    """Queues a new job that repeats some runs of the job `source`, on the same devices and from the same files."""

    job: Id
    source: Id
    runs: list[Id]
    repeats: int
    tags: dict[str, str] = field(default_factory=dict)  # besides those of the source


@dataclass(frozen=True)
class ChangeEnvironment(Message, wire_name="ChangeEnvironment"):
    """Queues a job that gives the task to each agent that has a device in `on`."""

    job: Id
    task: EnvironmentTask
    on: list[str]
    local: bool = False
    tags: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class SaveSearch(Message, wire_name="SaveExplanation"):
    """Keeps a search's result, which was uploaded as a blob of JSON, with one of its jobs. `kind` is its command."""

    id: Id
    job: Id
    document: Blob
    kind: str = "explain"


@dataclass(frozen=True)
class GetSearch(Message, wire_name="GetExplanation"):
    id: Id


@dataclass(frozen=True)
class ResolveId(Message, wire_name="Find"):
    """Asks which job, run or search an alias or the start of an id names."""

    id: str


@dataclass(frozen=True)
class ResolvedId:
    """What an id names: a job, and perhaps one of its runs, or a search of some `kind` that is kept with it."""

    job: str
    run: str | None = None
    search: str | None = field(default=None, metadata=serde.key("explanation"))
    kind: str | None = None


@dataclass(frozen=True)
class GetJob(Message, wire_name="GetJob"):
    job: Id


@dataclass(frozen=True)
class ListJobs(Message, wire_name="ListJobs"):
    limit: int
    name: str | None = None
    name_like: str | None = None  # a glob
    owner: str | None = None
    tags: dict[str, str] = field(default_factory=dict)  # globs
    since: float | None = None  # Unix time
    until: float | None = None


@dataclass(frozen=True)
class SearchJobs(Message, wire_name="SearchJobs"):
    """Asks for a page of jobs, the newest first. It starts after the job `before`.

    Each word of `text` must begin a word of a job's name, tags, owner or id, unless one of its aliases has the text.
    """

    limit: int
    text: str = ""
    only_open: bool = False
    before: Id | None = None


@dataclass(frozen=True)
class ListEndedJobs(Message, wire_name="ListEndedJobs"):
    """Asks for the jobs that ended last, however long ago they were submitted."""

    limit: int


@dataclass(frozen=True)
class ListAudit(Message, wire_name="ListAudit"):
    """Asks for the newest entries of the audit log. `action` and `subject` are globs."""

    limit: int
    by: str | None = None
    action: str | None = None
    subject: str | None = None
    since: float | None = None  # Unix time
    until: float | None = None


@dataclass(frozen=True)
class QueryRuns(Message, wire_name="QueryRuns"):
    """Asks for the newest jobs of one name, with their runs. Profiles, histograms and time windows are left out."""

    name: str
    limit: int


@dataclass(frozen=True)
class Watch(Message, wire_name="Watch"):
    """Asks for a job's progress. The reply comes once one of its runs changes, or after half a second."""

    job: Id


@dataclass(frozen=True)
class GetOverview(Message, wire_name="GetOverview"):
    """Asks for the state of the whole fleet. A coordinator that serves no fleet replies with null."""


@dataclass(frozen=True)
class GetJournalIndex(Message, wire_name="Index"):
    """Asks for the record headers of a run's newest journal."""

    run: Id


@dataclass(frozen=True)
class Cancel(Message, wire_name="Cancel"):
    job: Id


@dataclass(frozen=True)
class Retry(Message, wire_name="Retry"):
    """Queues a job's failed runs again. To `resume` is to queue those that were cancelled or met a lab fault."""

    job: Id
    resume: bool = False


@dataclass(frozen=True)
class Pin(Message, wire_name="Pin"):
    """Gives a job an alias, which keeps it from being collected, or takes the alias away.

    The reply is the other job that had the alias, or null.
    """

    job: Id
    alias: Name
    remove: bool = False


@dataclass(frozen=True)
class ListDevices(Message, wire_name="ListDevices"):
    selector: str = "all"
    local: bool = False


@dataclass(frozen=True)
class ChangeHold(Message, wire_name="ChangeHold"):
    """Drains, resumes, reserves or releases the devices that match a selector."""

    selector: str
    action: Literal["drain", "resume", "reserve", "release"]
    reason: str = ""
    seconds: float = 0.0


@dataclass(frozen=True)
class PowerCycle(Message, wire_name="PowerCycle"):
    """Runs an agent's power command. A request that repeats an `id` does not run it again."""

    id: Id
    agent: str


@dataclass(frozen=True)
class DoctorPassed(Message, wire_name="DoctorPassed"):
    """Lets devices that were power-cycled take work again."""

    devices: list[str]


@dataclass(frozen=True)
class Invite(Message, wire_name="Invite"):
    """Registers an invitation. The admin makes its key pair, so the coordinator never holds its secret."""

    key: str
    role: Role
    uses: int
    seconds: float
    replace: str | None = None


@dataclass(frozen=True)
class ListKeys(Message, wire_name="ListKeys"):
    pass


@dataclass(frozen=True)
class Revoke(Message, wire_name="Revoke"):
    name: str


@dataclass(frozen=True)
class CheckStore(Message, wire_name="CheckStore"):
    pass


@dataclass(frozen=True)
class Backup(Message, wire_name="Backup"):
    """Starts a backup, which holds off collection until it is `done` or has read nothing for ten minutes."""

    id: Id
    done: bool = False


@dataclass(frozen=True)
class CollectGarbage(Message, wire_name="Collect"):
    """Deletes old layer dumps, old jobs and unused files. Unless `delete`, it only lists them."""

    dumps_older_s: float
    jobs_older_s: float | None
    delete: bool


@dataclass(frozen=True)
class Rebuild(Message, wire_name="Rebuild"):
    """Adds to the index the runs of every journal file that it does not know."""
