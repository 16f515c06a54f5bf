"""What the attempts of one agent share, and what they tell its loop."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from benchfleet_protocol.keys import Credential
from benchfleet_protocol.messages import AttemptStatus, Capabilities
from benchfleet_protocol.util.logs import Log

from .cache import Cache
from .config import Config
from .host_lock import HostLock
from .inventory import Inventory
from .neighbours import Occupancy
from .spool import JournalWriter
from .standby import Standby


@dataclass(frozen=True)
class Delivered:
    """Tells the agent's loop that the coordinator has committed or refused an attempt's journal."""

    attempt: str


@dataclass(frozen=True)
class CapabilitiesChanged:
    """Tells the agent's loop to offer new capabilities. It sets `registered` once the coordinator has them."""

    capabilities: Capabilities
    registered: threading.Event = field(default_factory=threading.Event)


Event = AttemptStatus | Delivered | CapabilitiesChanged


@dataclass(frozen=True)
class AgentContext:
    """What the attempts of one agent share."""

    config: Config
    credential: Credential
    spool: Path
    cache: Cache
    inventory: Inventory
    closed: threading.Event  # the agent is exiting: what is undelivered stays in the spool
    notify: Callable[[Event], None]  # posts to the agent's loop
    log: Log
    standby: Standby
    inbox: Path | None = None  # where a coordinator on the same disk receives journals
    host_lock: HostLock = field(default_factory=HostLock)
    occupancy: Occupancy = field(default_factory=Occupancy)
    undeleted: set[JournalWriter] = field(default_factory=set)  # delivered while the disk was read-only
