"""Replies to the requests that only read the store. A client calls these itself when no coordinator is running."""

import time
from typing import Any

from benchfleet_protocol import requests
from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.messages import Get, Message
from benchfleet_protocol.transfer import DamagedInTransfer

from ..store import audit, files, job_lists, job_records, jobs, journals, keys, queue, searches
from ..store.database import Store
from .replies import JournalIndex

QUERIES = (
    requests.ResolveId,
    requests.GetJob,
    requests.GetSearch,
    requests.ListJobs,
    requests.SearchJobs,
    requests.ListEndedJobs,
    requests.GetJobRecord,
    requests.ListAudit,
    requests.QueryRuns,
    requests.GetJournalIndex,
    requests.ListKeys,
)


def handle(store: Store, request: Message) -> Any:
    """Returns the reply to one of `QUERIES`."""
    match request:
        case requests.ResolveId(wanted):
            return jobs.find(store, wanted)
        case requests.GetJob(job):
            return jobs.whole(store, job)
        case requests.GetSearch(id):
            return searches.read(store, id)
        case requests.ListJobs():
            return job_lists.recent(store, request)
        case requests.SearchJobs():
            return job_lists.search(store, request)
        case requests.ListEndedJobs(limit):
            return job_lists.ended_last(store, limit)
        case requests.GetJobRecord(job):
            return job_records.read(store, job)
        case requests.ListAudit():
            return audit.newest(store, request)
        case requests.QueryRuns(name, limit):
            return jobs.named(store, name, limit)
        case requests.GetJournalIndex(run):
            return _journal_index(store, run)
        case requests.ListKeys():
            return keys.listing(store, time.time())
    raise BadInput(f"{request.wire_name} is not a query", "unsupported")


def _journal_index(store: Store, run: str) -> JournalIndex:
    attempt = jobs.newest_attempt(store, run)
    if not attempt:
        return JournalIndex(None, succeeded=False, entries=[])
    if sha256 := attempt["journal"]:
        entries, problem = journals.get(store, sha256).readable_entries(attempt["size"])
    else:
        entries, _ = journals.incoming(store, attempt["id"]).readable_entries(0)
        problem = None  # it is still arriving
    succeeded = attempt["state"] == "counted" and attempt["error"] is None
    return JournalIndex(sha256 or attempt["id"], succeeded, entries, problem)


def read_file(store: Store, get: Get) -> bytes:
    """Returns a range of a blob or a journal."""
    try:
        if get.kind == "blob":
            return files.read(store.blobs / get.id, get.offset, get.length)
        return _journal(store, get.id).read(get.offset, get.length)
    except FileNotFoundError:
        raise DamagedInTransfer(
            f"the coordinator has no {get.kind} {get.id[:12]}; run `benchfleet store check`"
        ) from None


def _journal(store: Store, id: str) -> journals.StoredJournal:
    """Finds a journal by its hash, or by its attempt, which is all that names it until it is committed."""
    sha256 = id if len(id) == 64 else queue.attempt(store, id)["journal"]
    return journals.get(store, sha256) if sha256 else journals.incoming(store, id)
