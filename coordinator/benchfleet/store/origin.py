"""What a journal says of its job and run, so that a lost index can be rebuilt from it."""

import json
from dataclasses import dataclass, field
from typing import Any

from benchfleet_protocol.messages import Id

MAX_COPIED_BYTES = 8 << 10  # every assignment and journal has a copy


@dataclass(frozen=True)
class JobOrigin:
    """What a rebuild needs to know of a job. `runs` is how many it had."""

    id: Id
    name: str
    owner: str
    created: float
    runs: int = 0
    tags: dict[str, str] = field(default_factory=dict)
    spec: dict[str, Any] = field(default_factory=dict)
    gate: dict[str, Any] | None = None
    attached: bool = False


@dataclass(frozen=True)
class RunOrigin:
    """What a rebuild needs to know of a run."""

    id: Id
    point: int
    repeat: int = 0
    follows: bool = False
    case: str | None = None
    params: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Origin:
    """The `origin` of an assignment, and of a journal's first record. Field names are its keys."""

    job: JobOrigin
    run: RunOrigin
    device: str
    started: float = 0.0
    labels: dict[str, str] = field(default_factory=dict)


def if_small(table: dict[str, Any]) -> dict[str, Any]:
    """Returns a job's spec or tags, or an empty table if that is too large to copy into every journal."""
    return table if len(json.dumps(table)) <= MAX_COPIED_BYTES else {}
