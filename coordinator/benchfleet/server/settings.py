"""What a lab can tune in its coordinator."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    heartbeat_s: float = 2.0
    lease_s: float = 30.0
    attempts: int = 3
    quarantine_after: int = 3
    interpret_timeout_s: float = 300.0
    blob_gib: float = 64.0
    journal_gib: float = 32.0
