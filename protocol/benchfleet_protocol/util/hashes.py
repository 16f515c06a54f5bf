"""Remembers the hashes of large files, so that a model is not read again for each run."""

import contextlib
import json
from pathlib import Path

from .files import replacing

LARGE = 16 << 20  # a smaller file is hashed each time


class RememberedHash:
    """One file's hash, kept in the file `note`. It holds while the `stamp` that it was saved with is the same."""

    def __init__(self, note: Path) -> None:
        self._note = note

    def recall(self, stamp: list[object]) -> str | None:
        with contextlib.suppress(OSError, ValueError, TypeError):
            sha256, saved = json.loads(self._note.read_bytes())
            return str(sha256) if saved == stamp else None
        return None

    def save(self, stamp: list[object], sha256: str) -> None:
        with contextlib.suppress(OSError), replacing(self._note) as file:
            file.write(json.dumps([sha256, stamp]).encode())
