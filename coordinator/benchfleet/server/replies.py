"""The replies that only the API's own code reads. Those that reach users are in `results`."""

from dataclasses import dataclass, field
from typing import Literal

from benchfleet_protocol.journal import Entry


@dataclass(frozen=True)
class JournalIndex:
    """The record headers of a run's latest journal. `problem` says how that is damaged."""

    id: str | None
    succeeded: bool
    entries: list[Entry]
    problem: str | None = None


@dataclass(frozen=True)
class PlacedRun:
    """A run of a dry run, by the number of its point."""

    point: int
    devices: list[str]
    repeat: int


@dataclass(frozen=True)
class Submitted:
    """The reply to a submit. Only a dry run has `runs`."""

    notes: list[str]
    runs: list[PlacedRun] = field(default_factory=list)


@dataclass(frozen=True)
class PublicAddress:
    """How others reach a coordinator."""

    address: str
    server_key: str


@dataclass(frozen=True)
class BackupFile:
    """A file of the store. Its `size` is None if it is missing."""

    kind: Literal["blob", "journal"]
    id: str
    size: int | None


@dataclass(frozen=True)
class SpooledFile:
    """A file that waits in the reply spool."""

    id: str
    size: int


@dataclass(frozen=True)
class Snapshot:
    """What a backup must copy. `small` has the key and the settings themselves, in hex."""

    index: SpooledFile
    files: list[BackupFile]
    small: dict[str, str]
