"""A bundle's file: a ZIP archive, without compression, of one job.

Members are only ever read by the names that the job gives them, and nothing is unpacked by a name. Without compression,
none can be larger than the file.
"""

import contextlib
import hashlib
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from benchfleet_protocol.errors import BadInput, LabError
from benchfleet_protocol.messages import Blob
from benchfleet_protocol.util.files import replacing

VERSION = 1
MARK = "benchfleet-bundle"  # the first member, which has the version
RECORD = "job.json"
MAX_RECORD = 1 << 30
PIECE = 1 << 20
_NAME_OFFSET = 30  # of the first member's name, in any ZIP file


def recognises(path: Path) -> bool:
    """Tells a bundle by its first bytes, so that one which is cut short is known too."""
    if not path.is_file():
        return False
    with contextlib.suppress(OSError), path.open("rb") as file:
        start = file.read(_NAME_OFFSET + len(MARK))
        return start[_NAME_OFFSET:] == MARK.encode() or (path.suffix == ".bundle" and b"PK".startswith(start[:2]))
    return False


def write(path: Path, record: bytes, blobs: Iterable[tuple[Blob, Iterable[bytes]]]) -> None:
    """Writes a job's record, and its journals and files under their hashes. It fails if any does not match."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(MARK), f"{VERSION}\n")
        archive.writestr(zipfile.ZipInfo(RECORD), record)
        for blob, pieces in blobs:
            digest = hashlib.sha256()
            with archive.open(zipfile.ZipInfo(blob.sha256), "w", force_zip64=True) as member:
                for piece in pieces:
                    digest.update(piece)
                    member.write(piece)
            if digest.hexdigest() != blob.sha256:
                raise LabError(
                    f"the store's file {blob.sha256[:12]} is damaged; run `benchfleet store check`", "damaged"
                )


class Reader:
    """An open bundle. Whatever is wrong with the file is raised as `BadInput`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._reading():
            self._archive = zipfile.ZipFile(path)

    def close(self) -> None:
        self._archive.close()

    def record(self) -> bytes:
        """Checks the version and the members, and returns the job's record."""
        members = self._archive.infolist()
        with self._reading(), self._archive.open(MARK) as mark:
            version = int(mark.read(16))
        if version > VERSION:
            message = f"{self._path} has format {version}, and this benchfleet reads up to {VERSION}; upgrade it"
            raise BadInput(message, "version_mismatch")
        for member in members:
            if member.filename not in (MARK, RECORD) and not re.fullmatch("[0-9a-f]{64}", member.filename):
                raise self._refusal(f"it has a member {member.filename[:80]!r}, which no bundle has")
        is_packed = any(member.compress_type != zipfile.ZIP_STORED for member in members)
        if is_packed or sum(member.file_size for member in members) > self._path.stat().st_size:
            raise self._refusal("it would unpack to more than its own size, so it was changed after it was exported")
        with self._reading():
            if self._archive.getinfo(RECORD).file_size > MAX_RECORD:
                raise BadInput(f"the job in {self._path} is past the limit of 1 GiB", "too_large")
            return self._archive.read(RECORD)

    def pieces(self, blob: Blob) -> Iterator[bytes]:
        """Yields a journal or file, and raises at its end if it is not what the job says."""
        digest, size = hashlib.sha256(), 0
        with self._reading(), self._archive.open(blob.sha256) as member:
            while piece := member.read(PIECE):
                digest.update(piece)
                size += len(piece)
                yield piece
        if Blob(digest.hexdigest(), size) != blob:
            raise self._damage()

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, EOFError, RuntimeError, OSError, OverflowError):
            raise self._damage() from None

    def _damage(self) -> BadInput:
        return BadInput(f"the bundle {self._path} is damaged or cut short; copy or export it again", "damaged")

    def _refusal(self, why: str) -> BadInput:
        return BadInput(f"{self._path} is refused: {why}", "invalid_file")
