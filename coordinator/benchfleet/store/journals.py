"""Committed journals, by their hash.

A large journal is a file. A small one is a row of the index, because a synced file for each would slow the runs.
`get` returns either as a `StoredJournal`, so that readers need not know which.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from benchfleet_protocol.journal import DamagedRecord, Entry, Journal
from benchfleet_protocol.messages import Blob
from benchfleet_protocol.util import scratch
from benchfleet_protocol.util.files import sync

from . import files
from .database import JOURNALS, Store

EMPTY = hashlib.sha256().hexdigest()  # recorded for an attempt whose journal could not be had


class StoredJournal(ABC):
    """A journal's bytes, wherever the store keeps them."""

    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def open(self, strict: bool = True) -> Journal: ...

    @abstractmethod
    def read(self, offset: int, length: int) -> bytes: ...

    @abstractmethod
    def damage(self) -> str | None:
        """Checks the journal against its hash. Returns what is wrong, or None."""

    @abstractmethod
    def for_worker(self) -> tuple[str | int, bytes]:
        """Returns what a worker process is sent: a path and no bytes, or a length and so many bytes."""

    def readable_entries(self, size: int) -> tuple[list[Entry], str | None]:
        """Indexes a journal that should have `size` bytes, and says what is wrong with it.

        If it is cut short, the pass in which it ends is left out: half a trace would pass for a whole one.
        """
        try:
            entries = self.open(strict=False).entries
        except FileNotFoundError:
            return [], "is missing"
        except (OSError, DamagedRecord) as error:
            return [], f"cannot be read ({getattr(error, 'strerror', None) or error})"
        if (entries[-1].end if entries else 0) >= size:
            return entries, None
        last_pass = max((entry.start for entry in entries if entry.header["kind"] == "pass"), default=0)
        kept = [entry for entry in entries if entry.start <= last_pass or entry.header["kind"] == "output"]
        return kept, "is cut short or damaged"


@dataclass(frozen=True)
class JournalFile(StoredJournal):
    """A journal in a file, which is named by its hash once it is committed."""

    path: Path

    def exists(self) -> bool:
        return self.path.exists()

    def open(self, strict: bool = True) -> Journal:
        return Journal.open(self.path, strict)

    def read(self, offset: int, length: int) -> bytes:
        return files.read(self.path, offset, length)

    def damage(self) -> str | None:
        return files.damage(self.path)

    def for_worker(self) -> tuple[str | int, bytes]:
        return str(self.path), b""


@dataclass(frozen=True)
class SmallJournal(StoredJournal):
    """A journal that is, or will be, a row of the index."""

    sha256: str
    data: bytes

    def exists(self) -> bool:
        return True

    def open(self, strict: bool = True) -> Journal:
        return Journal.open(self.data, strict)

    def read(self, offset: int, length: int) -> bytes:
        return self.data[offset : offset + length]

    def damage(self) -> str | None:
        return None if hashlib.sha256(self.data).hexdigest() == self.sha256 else files.MISMATCH

    def for_worker(self) -> tuple[str | int, bytes]:
        return len(self.data), self.data


def get(store: Store, sha256: str) -> StoredJournal:
    """Returns the committed journal with this hash. Its file may be missing."""
    if sha256 == EMPTY:
        return SmallJournal(sha256, b"")
    row = store.row("SELECT data FROM small_journals WHERE sha256 = ?", sha256)
    return SmallJournal(sha256, bytes(row[0])) if row else JournalFile(store.journals / sha256)


def incoming(store: Store, attempt: str) -> StoredJournal:
    """Returns what has arrived of a journal that is not yet committed."""
    return JournalFile(store.incoming / attempt)


def write(home: Path, pieces: Iterable[bytes]) -> Blob:
    """Stores a journal as a file, durably."""
    digest = hashlib.sha256()
    with scratch.file(home, 0o666) as (draft, descriptor), open(descriptor, "wb", closefd=False) as file:
        for piece in pieces:
            digest.update(piece)
            file.write(piece)
        file.flush()
        sync(draft)
        (folder := home / JOURNALS).mkdir(exist_ok=True)
        draft.replace(folder / digest.hexdigest())
        sync(folder)
        return Blob(digest.hexdigest(), file.tell())
