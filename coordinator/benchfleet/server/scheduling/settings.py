"""The values that a lab can tune in its coordinator. `server.config` reads them; the scheduler may import no I/O."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Settings:
    """The keys of `coordinator.toml`. A field that ends in `_s` is a time, and its key lacks that ending."""

    heartbeat_s: float | None = None  # by default these two follow the size of the fleet
    lease_s: float | None = None
    attempts: int = 3
    quarantine_after: int = 3
    interpret_timeout_s: float = 300.0
    blob_gib: float = 64.0
    journal_gib: float = 32.0
    power_after_s: float = 120.0
    power_timeout_s: float = 60.0
    power_cycles_per_hour: int = 3
    power: dict[str, list[str]] = field(default_factory=dict)  # each agent's command
