"""Answers the requests that only read the store. A client calls these itself when no coordinator is running."""

import time
from pathlib import Path
from typing import Any

from benchfleet_protocol import requests
from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.messages import Get, Message
from benchfleet_protocol.transfer import DamagedInTransfer

from ..store import explanations, jobs, journals, keys, queue
from ..store.database import Store
from .replies import JournalIndex

QUERIES = (
    requests.ResolveId,
    requests.GetJob,
    requests.GetExplanation,
    requests.ListJobs,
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
        case requests.GetExplanation(id):
            return explanations.read(store, id)
        case requests.ListJobs():
            return jobs.recent(store, request)
        case requests.QueryRuns(name, limit):
            return jobs.named(store, name, limit)
        case requests.GetJournalIndex(run):
            return _journal_index(store, run)
        case requests.ListKeys():
            return keys.listing(store, time.time())
    raise BadInput(f"{request.wire_name} is not a query")


def _journal_index(store: Store, run: str) -> JournalIndex:
    attempt = jobs.newest_attempt(store, run)
    if not attempt:
        return JournalIndex(None, succeeded=False, entries=[])
    if sha256 := attempt["journal"]:
        entries, problem = journals.readable(journals.source(store, sha256), attempt["size"])
    else:
        entries, problem = journals.readable(store.incoming / attempt["id"], 0)[0], None
    succeeded = attempt["state"] == "counted" and attempt["error"] is None
    return JournalIndex(sha256 or attempt["id"], succeeded, entries, problem)


def read_file(store: Store, get: Get) -> bytes:
    """Returns a range of a blob or a journal."""
    try:
        return journals.read(_source(store, get), get.offset, get.length)
    except FileNotFoundError:
        raise DamagedInTransfer(
            f"the coordinator has no {get.kind} {get.id[:12]}; run `benchfleet store check`", "damaged"
        ) from None


def _source(store: Store, get: Get) -> Path | bytes:
    if get.kind == "blob":
        return store.blobs / get.id
    # A journal goes by its hash once it is committed, and until then by its attempt.
    sha256 = get.id if len(get.id) == 64 else queue.attempt(store, get.id)["journal"]
    return journals.source(store, sha256) if sha256 else store.incoming / get.id
