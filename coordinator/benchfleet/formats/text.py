"""Other tools' text, as people save it."""

import re
from pathlib import Path

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.files import BLOCK, decode_text

MAX_FILE = 1 << 30
_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[@-~]|\(B)")  # colours and cursor moves; `tput sgr0` adds the second


def decode(data: bytes) -> str:
    """With plain line ends and no colour codes."""
    return _ESCAPE.sub("", decode_text(data, "replace"))


def read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            size = path.stat().st_size
            pieces = [file.read(size)] if size <= MAX_FILE else []
            while size <= MAX_FILE and (more := file.read(BLOCK)):  # a pipe has no size
                pieces.append(more)
                size += len(more)
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from None
    if size > MAX_FILE:
        raise BadInput(f"{path} is past the limit of 1 GiB for an imported file")
    return decode(b"".join(pieces))


def refuse_placeholder(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise BadInput(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")
