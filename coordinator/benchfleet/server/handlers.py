"""Replies to clients' requests. Each runs in a thread of its own, and may wait for the disk."""

import json
import time
from typing import TYPE_CHECKING, Any

from benchfleet_protocol import requests, serde
from benchfleet_protocol.errors import BadInput, LabError
from benchfleet_protocol.messages import Blob, Message

from ..analysis.selector import select
from ..results import OPEN_STATES, Device
from ..store import garbage, jobs, keys, searches
from ..store.changes import Audited
from . import progress, queries, submissions
from .access import Caller
from .ingest.bundles import import_bundle
from .ingest.imports import import_runs
from .maintenance import Maintenance
from .replies import PublicAddress
from .services import Services

if TYPE_CHECKING:
    from ..results.searches import SearchResult

MAX_RESULT = 64 << 20
YEAR_S = 365 * 86400


class RequestHandler:
    """Takes each request to the code that handles it, under the lock that it needs."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self.maintenance = Maintenance(services)

    def handle(self, caller: Caller, request: Message) -> Any:
        """Returns the reply to a request that `access` has allowed, as a value that can be written as JSON."""
        services = self._services
        store, durable = services.store, services.durable
        match request:
            case requests.GetJob():
                return progress.with_reasons(services, queries.handle(store, request))
            case requests.QueryRuns():
                return [progress.with_reasons(services, job) for job in queries.handle(store, request)]
            case _ if isinstance(request, queries.QUERIES):
                return queries.handle(store, request)
            case requests.Watch(job):
                return progress.watch(services, job)
            case requests.GetOverview():
                return progress.overview(services) if services.public else None
            case requests.ListDevices(selector, local):
                devices = services.devices(local)
                return devices if selector == "all" else select(selector, devices)
            case requests.ChangeHold():
                return _change_hold(services, caller, request)
            case requests.DoctorPassed(names):
                passed = [device.name for device in services.devices() if device.name in names]
                return durable.apply(lambda scheduler, now: scheduler.doctor_passed(passed, now)).result()
            case requests.PowerCycle():
                if not services.public:
                    raise LabError("no coordinator is serving this home; start `benchfleet serve`", "unsupported")
                return services.power.cycle_by_request(request, caller.name)
            case requests.Invite():
                return _invite(services, caller, request)
            case requests.Revoke(name):
                durable.write(lambda: keys.revoke(store, name, caller.name, time.time()))
                return durable.apply(lambda scheduler, now: scheduler.remove(name, now)).result()
            case requests.CheckStore() | requests.Backup() | requests.CollectGarbage() | requests.Rebuild():
                return self.maintenance.handle(caller, request)
        store.require_writable()
        if durable.stalled and not isinstance(request, requests.Cancel):
            raise LabError(durable.stalled, "disk_full")
        # These two parse journals, which may take minutes, before they take the lock.
        if isinstance(request, requests.Import):
            return import_runs(store, durable, services.ingester, caller, request, services.jobs_lock)
        if isinstance(request, requests.Retry):
            return submissions.retry(services, caller, request)
        with services.jobs_lock:
            return self._handle_locked(caller, request)

    def _handle_locked(self, caller: Caller, request: Message) -> Any:
        services = self._services
        store, durable = services.store, services.durable
        match request:
            case requests.ClaimBlobs(job, blobs):
                return durable.write(lambda: garbage.claim(store, job, blobs, time.time()))
            case requests.Submit():
                return submissions.submit(services, caller, request)
            case requests.ChangeEnvironment():
                return submissions.change_environment(services, caller, request)
            case requests.Rerun():
                return submissions.rerun(services, caller, request)
            case requests.SaveSearch(id, job, blob, kind):
                document = _read_result(services, blob, kind)
                return durable.write(lambda: searches.save(store, id, job, kind, document))
            case requests.Cancel(job):
                left = sum(count for state, count in jobs.counts(store, job).items() if state in OPEN_STATES)
                entry = [Audited(caller.name, "cancel", job, f"runs left: {left}")] if left else []
                return durable.apply(lambda scheduler, now: [*entry, *scheduler.cancel(job, now)]).result()
            case requests.Pin(job, alias, remove):
                return durable.write(lambda: jobs.pin(store, job, alias, remove, caller.name))
            case requests.ImportBundle():
                return import_bundle(store, durable, caller, request)
        raise BadInput(f"{type(request).__name__} is not a request", "unsupported")


def _read_result(services: Services, blob: Blob, kind: str) -> "SearchResult":
    from ..results.searches import result_type  # late, since every command's own coordinator loads this module

    path = services.store.blobs / blob.sha256
    if not path.exists() or path.stat().st_size > MAX_RESULT:
        raise BadInput("the search's result was not uploaded, or is past the limit of 64 MiB", "too_large")
    try:
        return serde.load(result_type(kind), json.loads(path.read_bytes()))
    except (ValueError, RecursionError) as error:
        raise BadInput(f"the search's result is malformed: {error}", "invalid_value") from None


def _change_hold(services: Services, caller: Caller, request: requests.ChangeHold) -> list[Device]:
    if request.action == "reserve" and not 0 < request.seconds <= YEAR_S:
        raise BadInput("a reservation lasts for more than no time and at most a year", "invalid_value")
    names = [device.name for device in select(request.selector, services.devices())]
    admin = caller.role == "admin"
    services.durable.apply(lambda scheduler, now: scheduler.hold(names, request, caller.name, admin, now)).result()
    return [device for device in services.devices() if device.name in names]


def _invite(services: Services, caller: Caller, request: requests.Invite) -> PublicAddress:
    if not services.public:
        raise LabError("no coordinator is serving this home; start `benchfleet serve`, then invite")
    if request.seconds > YEAR_S:
        raise BadInput("an invitation lasts for at most a year", "invalid_value")
    services.durable.write(lambda: keys.invite(services.store, request, caller.name, time.time()))
    return PublicAddress(services.public.address, services.public.server_key)
