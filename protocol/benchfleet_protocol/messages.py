"""The envelope, and the messages of agents and of file transfer. docs/protocol.md describes the conversations."""

from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import msgpack

from . import serde
from .errors import AccessRefused, BadInput, BenchfleetError, LabError
from .serde import Malformed

VERSION = 1
MAX_MESSAGE = 1 << 20
LOCAL = "local"  # an embedded agent's default name, which no enrolled agent may take
NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9._@-]{0,62}"
ID_PATTERN = r"[0-9a-f]{8,64}"
DEVICE_PATTERN = r"[a-z][a-z0-9]{0,15}(:[0-9]{1,3})?"

# These become file names, so their form is checked on arrival.
Id = Annotated[str, ID_PATTERN]
Sha256 = Annotated[str, r"[0-9a-f]{64}"]
RelativePath = Annotated[str, r"(?!(.*/)?\.\.?(/|$))[^/\x00\n]+(/[^/\x00\n]+)*"]
Name = Annotated[str, NAME_PATTERN]
DeviceName = Annotated[str, DEVICE_PATTERN]
Role = Literal["agent", "viewer", "operator", "admin"]

_TYPES: dict[str, type["Message"]] = {}


class Message:
    """The base of every message, which is a frozen dataclass. `wire_name` is its `type`, and never changes."""

    wire_name: ClassVar[str]

    def __init_subclass__(cls, wire_name: str) -> None:
        cls.wire_name = wire_name
        _TYPES[wire_name] = cls


class Undecodable(Malformed):
    """Bytes that are not a message this release can read. `ref` and `code` are for the refusal."""

    def __init__(self, message: str, ref: int = 0, code: str = "malformed") -> None:
        super().__init__(message)
        self.ref, self.code = ref, code


def encode(message: Message, ref: int = 0) -> bytes:
    """Packs a message. `ref` numbers a request, and its reply carries the same number."""
    return msgpack.packb({"v": VERSION, "type": message.wire_name, "ref": ref, **serde.dump(message)})


def decode(data: bytes | memoryview) -> tuple[Message, int]:
    """Unpacks and checks a message. Returns it with its `ref`."""
    if len(data) > MAX_MESSAGE:
        raise Undecodable(f"a message of {len(data)} bytes is past the limit of 1 MiB")
    try:
        fields = msgpack.unpackb(data, max_array_len=1 << 16, max_map_len=1 << 16, max_ext_len=0)
    except (ValueError, TypeError) as error:
        raise Undecodable(f"not a msgpack message: {error}") from None
    if not isinstance(fields, dict) or type(fields.get("v")) is not int or type(fields.get("ref", 0)) is not int:
        raise Undecodable("not a benchfleet message")
    if type(fields.get("type")) is not str:
        raise Undecodable("the message has no type")
    ref = fields.get("ref", 0)
    name = fields["type"][:60]
    if fields["v"] > VERSION and name != "Refused":
        problem = f"protocol {fields['v']} is too new for a peer that speaks {VERSION}; upgrade the coordinator first"
        raise Undecodable(problem, ref, "version")
    if name not in _TYPES:
        raise Undecodable(f"the message type {name!r} is unknown; upgrade the coordinator first", ref, "version")
    try:
        return serde.load(_TYPES[name], fields), ref
    except Malformed as error:
        raise Undecodable(f"malformed {name}: {error}", ref) from None


@dataclass(frozen=True)
class Refused(Message, wire_name="Refused"):
    """The reply to a request that failed. `code` is the kind of error, and `error_code` its cause."""

    code: str
    message: str
    error_code: str | None = None

    @staticmethod
    def because(error: BenchfleetError) -> "Refused":
        """Makes the refusal that carries an error to the peer."""
        code = "input" if isinstance(error, BadInput) else "access" if isinstance(error, AccessRefused) else "lab"
        return Refused(code, str(error), error.code)

    def error(self) -> BenchfleetError:
        """Returns the error that the peer raised."""
        kind = {"input": BadInput, "access": AccessRefused}.get(self.code, LabError)
        code: Any = "version_mismatch" if self.code == "version" else self.error_code  # a newer peer may know more
        return kind(self.message, code)


class DeviceId(NamedTuple):
    """A device's full name, such as `orin-1/cuda:0`, in its two parts."""

    agent: str
    name: str

    @staticmethod
    def parse(full_name: str) -> "DeviceId":
        agent, _, name = full_name.partition("/")
        return DeviceId(agent, name)

    @property
    def kind(self) -> str:
        """The name without its number, such as `cuda`."""
        return self.name.partition(":")[0]

    @property
    def is_cpu_set(self) -> bool:
        return self.name.startswith("cpu:")

    def __str__(self) -> str:
        return f"{self.agent}/{self.name}"


@dataclass(frozen=True)
class Blob:
    """A file, known by its content."""

    sha256: Sha256
    size: int


@dataclass(frozen=True)
class EnvironmentTask:
    """An admin's task for the agent itself. `releases` lists the versions that fit its one requirement."""

    action: Literal["create", "remove", "releases"]
    name: Name
    requirements: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Task:
    """All that an agent needs to run an attempt. `benchfleet.journal.settings` has the types of `settings`."""

    engine: str
    settings: dict[str, Any]
    files: dict[RelativePath, Blob]
    timeout_s: float
    build_timeout_s: float
    environment: str | None = None
    progress_renews: bool = False  # whether `timeout_s` starts again with each sign of progress
    programs: list[str] = field(default_factory=list)  # the names that the agent's config must define
    datasets: list[str] = field(default_factory=list)
    cool_to_c: float | None = None  # what the device is to cool to before the timing pass
    cool_timeout_s: float = 0.0
    features: list[str] = field(default_factory=list)  # what an agent must offer, or it would misread the settings
    spec_keys: list[str] = field(default_factory=list)  # those that the engine's runner side must understand
    plugins: list[str] = field(default_factory=list)  # the libraries that the agent's config must name
    shares_host: bool = False  # whether runs on other resources may overlap it
    environment_task: EnvironmentTask | None = field(default=None, metadata=serde.key(omit_none=True))  # for no runner


@dataclass(frozen=True)
class Assignment:
    """An attempt that an agent is to start on one of its devices."""

    attempt: Id
    device: DeviceName
    task: Task
    origin: dict[str, Any] | None = None  # its job and run, for the journal, from which a lost index is rebuilt
    more_follow: bool = False  # a run of the same engine and environment is probably next, so its runner may be started


@dataclass(frozen=True)
class DeviceCapabilities:
    """One device of an agent, with the engines that can run on it."""

    name: DeviceName
    engines: dict[str, dict[str, str]]  # engine -> environment -> version
    facts: dict[str, str] = field(default_factory=dict)
    resources: list[str] = field(default_factory=list)  # what a run on it holds; none means the whole host


@dataclass(frozen=True)
class CreatedEnvironment:
    """What `env create` was asked for, and the version of each package that it installed."""

    requirements: list[str]
    packages: dict[str, str]


@dataclass(frozen=True)
class Capabilities:
    """All that an agent offers."""

    devices: list[DeviceCapabilities]
    labels: dict[str, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)  # what is broken
    slots: int = 1  # runs at a time, if no device names its resources
    notes: list[str] = field(default_factory=list)  # what is merely absent, and why
    programs: list[str] = field(default_factory=list)
    datasets: list[str] = field(default_factory=list)
    transient: bool = False  # the host is only borrowed: once away, it is not expected back
    features: list[str] = field(default_factory=list)
    spec_keys: dict[str, dict[str, list[str]]] = field(default_factory=dict)  # engine -> environment -> those it knows
    plugins: list[str] = field(default_factory=list)
    environments: dict[str, CreatedEnvironment] = field(default_factory=dict)
    allow_packages: list[str] | None = None  # None from an agent that is too old to create environments


@dataclass(frozen=True)
class AttemptStatus:
    """An attempt that an agent holds, from its start until its journal is committed."""

    attempt: Id
    device: DeviceName
    phase: str = "fetch"
    progress: dict[str, float] = field(default_factory=dict)
    shares_host: bool = False  # as its task says


@dataclass(frozen=True)
class Status(Message, wire_name="Status"):
    """An agent's whole state. `session_id` is new at each start, and `seq` grows within it."""

    session_id: Id = field(metadata=serde.key("life"))
    seq: int
    held: list[AttemptStatus]
    # Sent at the start and after a change, until the coordinator replies.
    capabilities: Capabilities | None = field(default=None, metadata=serde.key("offer"))
    name: Name = LOCAL  # used only for an embedded agent: any other is named by its key
    leaving: bool = False
    clock: float | None = None  # Unix time, only to report the offset


@dataclass(frozen=True)
class Assignments(Message, wire_name="Orders"):
    """The attempts that an agent is to start and to stop, given its status number `seen`."""

    session_id: Id = field(metadata=serde.key("life"))
    seen: int
    start: list[Assignment]
    stop: list[Id]
    heartbeat_s: float


@dataclass(frozen=True)
class Put(Message, wire_name="Put"):
    """One chunk of an upload. The reply is an `UploadAck`."""

    kind: Literal["blob", "journal"]
    id: Id  # a blob's hash, a journal's attempt
    offset: int
    data: bytes


@dataclass(frozen=True)
class CommitUpload(Message, wire_name="Seal"):
    """A request to verify an upload against its size and hash, and to keep it. The reply is an `UploadAck`."""

    kind: Literal["blob", "journal"]
    id: Id
    size: int
    sha256: Sha256
    fault: str | None = None  # a lab fault that the journal itself could not be made to hold
    data: bytes | None = None  # the whole of a small file, which saves two round trips


@dataclass(frozen=True)
class UploadAck(Message, wire_name="Have"):
    """The number of bytes that the receiver has synced. The sender always goes on from this offset."""

    offset: int
    committed: bool = field(default=False, metadata=serde.key("sealed"))
    damaged: bool = False


@dataclass(frozen=True)
class Get(Message, wire_name="Get"):
    """A request for one chunk of a file. The kind `parked` is a reply that was too large for a message."""

    kind: Literal["blob", "journal", "parked"]
    id: Id
    offset: int
    length: int
    attempt: Id | None = None  # the attempt whose files include the blob, which entitles the sender to it


@dataclass(frozen=True)
class Chunk(Message, wire_name="Chunk"):
    """The reply to a `Get`."""

    data: bytes


@dataclass(frozen=True)
class Enrol(Message, wire_name="Enrol"):
    """A request, sent under an invitation's key, to have `key` admitted in its place."""

    key: str
    name: Name
    agent: bool


@dataclass(frozen=True)
class Ping(Message, wire_name="Ping"):
    """A request for a `Welcome`."""


@dataclass(frozen=True)
class Welcome(Message, wire_name="Welcome"):
    """The name and role that the coordinator knows the sender by."""

    name: str
    role: Annotated[Role, serde.OPEN]
    labels: dict[str, str] = field(default_factory=dict)  # of the agent that this one replaces


def choose_environment(offered: dict[str, str], wanted: str | None) -> str | None:
    """Chooses among the environments that have an engine: the one asked for, else `default`, else the only one."""
    if wanted is None and "default" not in offered and len(offered) == 1:
        return next(iter(offered))
    return (wanted or "default") if (wanted or "default") in offered else None
