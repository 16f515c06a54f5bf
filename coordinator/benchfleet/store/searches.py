"""The stored results of searches. Each is kept with one of its jobs, and is collected with that job."""

from typing import Any

from benchfleet_protocol.errors import BadInput

from .database import Store, from_json, to_json
from .jobs import require


def save(store: Store, id: str, job: str, kind: str, document: Any) -> None:
    require(store, job)
    insert = "INSERT OR REPLACE INTO searches (id, job, kind, document) VALUES (?, ?, ?, ?)"
    store.rows(insert, id, job, kind, to_json(document))


def read(store: Store, id: str) -> Any:
    if not (row := store.row("SELECT document FROM searches WHERE id = ?", id)):
        raise BadInput(f"the coordinator has no result {id}; its job may have been collected", "not_found")
    return from_json(row[0])
