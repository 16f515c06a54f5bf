"""What the request handlers share."""

import threading
from dataclasses import dataclass, field

from benchfleet_protocol.errors import LabError
from benchfleet_protocol.keys import Credential

from ..results import Device
from ..store import jobs
from ..store.database import Store
from .ingest.ingester import ResultIngester
from .ingest.transfers import Transfers
from .power import PowerControl
from .scheduling.durable import DurableScheduler


@dataclass
class Services:
    """The parts of a running coordinator."""

    store: Store
    durable: DurableScheduler
    transfers: Transfers
    ingester: ResultIngester
    power: PowerControl
    # Held by whatever adds to, revives or deletes jobs and their files.
    jobs_lock: threading.Lock = field(default_factory=threading.Lock)
    public: Credential | None = None  # how others reach this coordinator, if it serves a fleet

    def devices(self, local: bool = False) -> list[Device]:
        """Lists the fleet's devices, or the embedded agent's if `local` or if there is no fleet."""
        return self.durable.query(lambda scheduler, now: scheduler.fleet.devices(now, local or not self.public))

    def require_scheduler_for(self, job: str) -> None:
        """Raises an error if the job is a fleet's, and this coordinator is only a command's own."""
        if not self.public and not jobs.is_attached(self.store, job):
            raise LabError("this job is a fleet's, and its coordinator is not running; start `benchfleet serve`")
