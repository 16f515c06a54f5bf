"""Reads other tools' text, as people save it."""

import json
import re
from pathlib import Path

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.util.files import BLOCK, decode_text

MAX_FILE = 1 << 30
_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[@-~]|\(B)")  # colours and cursor moves; `tput sgr0` adds the second
_SPELT_ESCAPE = re.compile(r"(?:\^\[|#033)\[[0-9;]*[mK]")  # by `gh run view` and `cat -v`, or by syslog
_FENCE = re.compile(r"^```\w*$", re.MULTILINE)
_RECORD = re.compile(r'^\{(?= *"log"|.*"MESSAGE").*', re.MULTILINE)


def decode(data: bytes) -> str:
    """Returns the text with plain line ends and no colour codes."""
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
        is_absent = isinstance(error, FileNotFoundError)
        raise BadInput(f"{path}: {error.strerror}", "not_found" if is_absent else "invalid_file") from None
    if size > MAX_FILE:
        raise BadInput(f"{path} is past the limit of 1 GiB for an imported file", "too_large")
    return decode(b"".join(pieces))


def unwrapped(log: str) -> str:
    """Takes a log's lines out of the JSON of Docker or journalctl, and drops what pasting it has added."""

    def message(line: re.Match[str]) -> str:
        try:
            record = json.loads(line[0])
        except (ValueError, RecursionError):
            return line[0]
        content = record.get("log", record.get("MESSAGE"))
        if isinstance(content, list) and all(type(byte) is int and 0 <= byte < 256 for byte in content):
            content = bytes(content).decode(errors="replace")  # how journalctl writes a line that has colours
        return _ESCAPE.sub("", content).rstrip("\r\n") if isinstance(content, str) else line[0]

    return _FENCE.sub("", _SPELT_ESCAPE.sub("", _RECORD.sub(message, log))).replace("\xa0", " ")


def refuse_lfs_pointer(path: Path) -> None:
    """Raises if the file is only a Git LFS pointer."""
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise BadInput(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`", "invalid_file")
