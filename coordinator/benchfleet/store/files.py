"""Files that are named by their hash or an id: blobs, large journals and unfinished uploads."""

import os
import re
from pathlib import Path

from benchfleet_protocol.util.files import hash_file

MISMATCH = "does not match its hash"


def own_files(folder: Path) -> list[Path]:
    """Lists the files that are named by a hash or an id. Anything else was put there by somebody else."""
    return [path for path in folder.glob("*") if re.fullmatch("[0-9a-f]{16,64}", path.name) and path.is_file()]


def read(path: Path, offset: int, length: int) -> bytes:
    with path.open("rb") as file:
        return os.pread(file.fileno(), length, offset)


def damage(path: Path) -> str | None:
    """Checks a file against the hash that names it. Returns what is wrong, such as "is missing", or None."""
    try:
        return None if hash_file(path) == path.name else MISMATCH
    except OSError as error:
        return "is missing" if isinstance(error, FileNotFoundError) else f"cannot be read ({error.strerror})"


def discard_if_damaged(path: Path) -> bool:
    """Deletes a file that does not match the hash that names it, so that it can be sent again."""
    if damaged := bool(damage(path)):
        path.unlink(missing_ok=True)
    return damaged
