"""Writes the files that a user asks for, whole or not at all."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from benchfleet_protocol.errors import BadInput

from ..formats.exports import destination


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Reports an OS error inside the block as one of writing `path`."""
    try:
        yield
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}", "cannot_write") from None


def write_file(path: Path, pieces: Iterable[str | bytes]) -> None:
    with writing(path), destination(path) as file:
        file.writelines(
            piece.encode(errors="backslashreplace") if isinstance(piece, str) else piece for piece in pieces
        )
