"""The stored results of `explain`. Each belongs to the job of its run B, and is collected with that job."""

from typing import Any

from benchfleet_protocol.errors import BadInput

from .database import Store, from_json, to_json
from .jobs import require


def save(store: Store, id: str, job: str, document: Any) -> None:
    require(store, job)
    store.rows("INSERT OR REPLACE INTO explanations (id, job, document) VALUES (?, ?, ?)", id, job, to_json(document))


def read(store: Store, id: str) -> Any:
    if not (row := store.row("SELECT document FROM explanations WHERE id = ?", id)):
        raise BadInput(f"the coordinator has no explanation {id}; its job may have been collected", "not_found")
    return from_json(row[0])
