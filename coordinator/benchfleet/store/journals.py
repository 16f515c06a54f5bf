"""Sealed journals by their hash. A small one is a row of the index: a synced file for each would slow the runs."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from benchfleet_protocol.journal import DamagedRecord, Entry, Journal
from benchfleet_protocol.messages import Blob
from benchfleet_protocol.util import scratch
from benchfleet_protocol.util.files import hash_file, sync

from .database import JOURNALS, Store

EMPTY = hashlib.sha256().hexdigest()  # of an attempt whose journal could not be had


def source(store: Store, sha256: str) -> Path | bytes:
    if sha256 == EMPTY:
        return b""
    row = store.row("SELECT data FROM small_journals WHERE sha256 = ?", sha256)
    return bytes(row[0]) if row else store.journals / sha256


def exists(store: Store, sha256: str) -> bool:
    held = source(store, sha256)
    return isinstance(held, bytes) or held.exists()


def open_sealed(store: Store, sha256: str) -> Journal:
    return Journal.open(source(store, sha256))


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


def readable(held: Path | bytes, size: int) -> tuple[list[Entry], str | None]:
    """Indexes a journal that should have `size` bytes, and says what is wrong with it.

    Of one that is cut short, the pass in which it ends is left out: half a trace would pass for a whole one.
    """
    try:
        entries = Journal.open(held, strict=False).entries
    except FileNotFoundError:
        return [], "is missing"
    except (OSError, DamagedRecord) as error:
        return [], f"cannot be read ({getattr(error, 'strerror', None) or error})"
    if (entries[-1].end if entries else 0) >= size:
        return entries, None
    last_pass = max((entry.start for entry in entries if entry.header["kind"] == "pass"), default=0)
    kept = [entry for entry in entries if entry.start <= last_pass or entry.header["kind"] == "output"]
    return kept, "is cut short or damaged"


def read(held: Path | bytes, offset: int, length: int) -> bytes:
    if isinstance(held, bytes):
        return held[offset : offset + length]
    with held.open("rb") as file:
        return os.pread(file.fileno(), length, offset)


def discard_if_damaged(path: Path) -> bool:
    """Deletes a file that does not match the hash that names it, so that it can be sent again."""
    if damaged := bool(damage(path, path.name)):
        path.unlink(missing_ok=True)
    return damaged


def damage(held: Path | bytes, sha256: str) -> str | None:
    try:
        found = hashlib.sha256(held).hexdigest() if isinstance(held, bytes) else hash_file(held)
    except OSError as error:
        return "is missing" if isinstance(error, FileNotFoundError) else f"cannot be read ({error.strerror})"
    return None if found == sha256 else "does not match its hash"
