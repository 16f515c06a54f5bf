"""Other tools' text, as people save it."""

import re
from pathlib import Path

from benchfleet_protocol.errors import BadInput

MAX_FILE = 1 << 30
UTF_16 = b"\xff\xfe", b"\xfe\xff"


def decode(data: bytes) -> str:
    """With plain line ends and no colour codes."""
    text = data.decode("utf-16" if data[:2] in UTF_16 else "utf-8-sig", errors="replace")
    return re.sub(r"\x1b\[[\d;]*[mK]", "", re.sub(r"\r+\n?", "\n", text))


def read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = b"" if path.stat().st_size > MAX_FILE else file.read(path.stat().st_size or MAX_FILE + 1)
            too_large = len(data) > MAX_FILE or bool(file.read(1))
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from None
    if too_large:
        raise BadInput(f"{path} is past the limit of 1 GiB for an imported file")
    return decode(data)
