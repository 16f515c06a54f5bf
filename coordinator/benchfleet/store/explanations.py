"""What `explain` found. Each belongs to the job of its run B, and is collected with that."""

from typing import Any

from benchfleet_protocol.errors import BadInput

from .database import Store, from_json, to_json
from .jobs import counts


def save(store: Store, id: str, job: str, document: Any) -> None:
    counts(store, job)
    store.rows("INSERT OR REPLACE INTO explanations VALUES (?, ?, ?)", id, job, to_json(document))


def read(store: Store, id: str) -> Any:
    if not (row := store.row("SELECT document FROM explanations WHERE id = ?", id)):
        raise BadInput(f"the coordinator has no explanation {id}; its job may have been collected")
    return from_json(row[0])
