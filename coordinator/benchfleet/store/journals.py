"""Sealed journals by their hash. A small one is a row of the index: a synced file for each would slow the runs."""

import hashlib
import os
from pathlib import Path

from benchfleet_protocol.files import hash_file
from benchfleet_protocol.journal import Journal

from .database import Store


def source(store: Store, sha256: str) -> Path | bytes:
    row = store.row("SELECT data FROM small_journals WHERE sha256 = ?", sha256)
    return bytes(row[0]) if row else store.journals / sha256


def open_sealed(store: Store, sha256: str) -> Journal:
    return Journal.open(source(store, sha256))


def read(held: Path | bytes, offset: int, length: int) -> bytes:
    if isinstance(held, bytes):
        return held[offset : offset + length]
    with held.open("rb") as file:
        return os.pread(file.fileno(), length, offset)


def damage(held: Path | bytes, sha256: str) -> str | None:
    try:
        found = hashlib.sha256(held).hexdigest() if isinstance(held, bytes) else hash_file(held)
    except OSError as error:
        return "is missing" if isinstance(error, FileNotFoundError) else f"cannot be read ({error.strerror})"
    return None if found == sha256 else "does not match its hash"
