"""A fleet's devices, environments, keys and invitations."""

from dataclasses import dataclass, field

from benchfleet_protocol import serde
from benchfleet_protocol.messages import CreatedEnvironment

from .base import Result, Row, flat_rows
from .jobs import Activity, Job
from .runs import RunError, State
from .status import CANCELLED, worst

_OPTIONAL = serde.key(omit_none=True)


@dataclass(frozen=True)
class Hold:
    """A drain, reservation or quarantine of a device."""

    by: str
    reason: str
    until: str | None = None


@dataclass(frozen=True)
class Device:
    """A device that an agent offers. Selectors match its `labels`, which a lab sets, and its `facts`."""

    name: str
    state: str
    engines: dict[str, dict[str, str]]  # engine -> environment -> version
    labels: dict[str, str]
    facts: dict[str, str]
    hold: Hold | None = None
    problems: list[str] = field(default_factory=list)
    clock_offset_s: float | None = None
    notes: list[str] = field(default_factory=list)  # why its agent offers no GPU, or lacks an engine
    programs: list[str] = field(default_factory=list)
    datasets: list[str] = field(default_factory=list)
    features: list[str] = field(default_factory=list)  # what its agent understands beyond the first release
    spec_keys: dict[str, dict[str, list[str]]] = field(default_factory=dict)  # engine -> environment -> those it knows
    plugins: list[str] = field(default_factory=list)  # the libraries that its agent's config names
    resources: list[str] = field(default_factory=list)  # what a run on it holds; none means the whole host
    awaits_doctor: bool = False  # it was power-cycled, and takes no work until `doctor` passes
    environments: dict[str, CreatedEnvironment] = field(default_factory=dict)  # those that `env create` made
    allow_packages: list[str] | None = None  # what `env create` may ask for; None if its agent is too old


@dataclass(frozen=True)
class Environment:
    """A Python on an agent. Only one that `env create` made has `requirements` and `packages`."""

    agent: str
    name: str
    engines: dict[str, str]  # their versions
    requirements: list[str] | None
    packages: dict[str, str] | None


@dataclass(frozen=True)
class AgentChange:
    """What `env create` or `env remove` did on one agent. `changed` is false if there was nothing to do."""

    agent: str
    run: str
    state: State
    changed: bool
    engines: dict[str, str]
    packages: dict[str, str]
    error: RunError | None


@dataclass(frozen=True, repr=False)
class EnvironmentChange(Result):
    """An environment that was created or removed, with a row for each agent. It is ok if all succeeded."""

    name: str
    job: str
    agents: list[AgentChange]

    _repr_fields = "name", "ok", "agents"

    @property
    def exit_status(self) -> int:
        failed = (agent for agent in self.agents if agent.state != "succeeded")
        return worst(agent.error.exit_status if agent.error else CANCELLED for agent in failed)

    def _rows(self) -> list[Row]:
        return flat_rows(self.agents)


@dataclass(frozen=True)
class Overview:
    """A fleet at one moment. The counters are since its coordinator started."""

    devices: list[Device]
    active: list[Activity]
    queue: list[Job]  # the first of the open jobs, without their runs
    waiting: dict[str, list[str]]  # by job
    queued_runs: int
    faults: dict[str, int]
    moved_bytes: dict[str, int]
    open_jobs: int = 0


@dataclass(frozen=True)
class AuditEntry:
    """Something that somebody did. `action` is the command's name, and `subject` the job, device, alias or key."""

    at: str
    by: str
    action: str
    subject: str
    detail: str


@dataclass(frozen=True)
class Key:
    """An enrolled key, or an open invitation. Only an invitation has `uses` and `expires_at`."""

    name: str
    role: str
    state: str  # active, revoked or open
    key: str | None = field(default=None, metadata=_OPTIONAL)
    created_at: str | None = field(default=None, metadata=_OPTIONAL)
    uses: int | None = field(default=None, metadata=_OPTIONAL)
    expires_at: str | None = field(default=None, metadata=_OPTIONAL)


@dataclass(frozen=True, repr=False)
class Invitation(Result):
    """A token with which an agent or a person joins. It is a secret, so neither its `repr` nor Jupyter shows it."""

    token: str

    def _repr_html_(self) -> str:
        return f"<code>{self!r}</code>"


@dataclass(frozen=True, repr=False)
class Login(Result):
    """Who a person has joined a fleet as. `login` is the secret for BENCHFLEET_LOGIN, if it was not saved."""

    name: str
    role: str
    address: str
    login: str | None = field(default=None, metadata=_OPTIONAL)

    _repr_fields = "name", "role", "address"

    def _rows(self) -> list[Row]:
        return [{"name": self.name, "role": self.role, "address": self.address}]


@dataclass(frozen=True, repr=False)
class PowerCycle(Result):
    """The name of an agent whose power command has succeeded."""

    cycled: str

    _repr_fields = ("cycled",)


@dataclass(frozen=True, repr=False)
class Revocation(Result):
    """The name of a key or an invitation that was revoked."""

    revoked: str

    _repr_fields = ("revoked",)
