"""What a worker makes of a journal."""

import json
from dataclasses import dataclass, field
from typing import Any

from benchfleet_protocol import serde

from ...results import RunError


@dataclass(frozen=True)
class ParsedJournal:
    """A run's error and result, and what tells whom to blame for the error."""

    error: RunError | None
    result: dict[str, Any] = field(default_factory=dict)  # the `RunResult` as it is stored, without its error
    ended: float | None = None  # by the coordinator's clock, if the journal tells
    rebooted: bool = False  # the host rebooted during the attempt
    device_at_fault: bool = True  # whether a lab fault counts against the device
    never_ran: bool = False  # the attempt failed before its runner started, perhaps over a damaged input file
    damaged: bool = False  # the journal is not whole
    unread: str | None = None  # why the coordinator, through its own fault, could not read the journal

    @staticmethod
    def unreadable(why: str) -> "ParsedJournal":
        message = (
            f"the coordinator could not read the journal: {why}. It is kept, and `benchfleet retry` reads it again"
        )
        return ParsedJournal(RunError("lab", message), unread=why)

    def to_json(self) -> str:
        return json.dumps({**vars(self), "error": serde.dump(self.error)})

    @staticmethod
    def from_json(text: bytes) -> "ParsedJournal":
        """Reads a worker's reply. The worker has checked the result, which is too large to check again."""
        fields = json.loads(text)
        return ParsedJournal(**{**fields, "error": fields["error"] and serde.load(RunError, fields["error"])})
