"""Reads a journal: the append-only record of all that an attempt produced. docs/formats.md lists its records."""

import contextlib
import functools
import io
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchfleet_runner.records import PREFIX, DamagedRecord, Decoder, Record, encode, lengths, parse_header

from .messages import Blob
from .util.files import read_range

__all__ = [
    "FORMAT",
    "AttemptHeader",
    "DamagedRecord",
    "Decoder",
    "Entry",
    "Journal",
    "Record",
    "encode",
    "first_header",
    "intact_records",
]

FORMAT = 1


@dataclass(frozen=True)
class Entry:
    """A record's header, and the record's range of bytes in its journal."""

    header: dict[str, Any]
    start: int
    end: int


@dataclass(frozen=True)
class AttemptHeader:
    """What a journal's first record says of its attempt. An import has no files, and may have no settings."""

    id: str
    device: str  # its name on the agent, such as cuda:0
    engine: str
    settings: dict[str, Any]
    files: dict[str, Blob]
    conditions: dict[str, Any]
    imported: bool


class Journal:
    """A journal whose headers are in memory, and whose bodies are read on demand from a file or across the network."""

    def __init__(self, entries: list[Entry], read: Callable[[int, int], Iterable[bytes]]) -> None:
        self.entries = entries
        self._read = read
        if entries and entries[0].header.get("format", FORMAT) > FORMAT:
            raise DamagedRecord(f"journal format {entries[0].header['format']} needs a newer benchfleet")

    @staticmethod
    def open(source: Path | bytes, strict: bool = True) -> "Journal":
        """Indexes the whole records. A journal that is still arriving may end in part of one.

        A damaged record raises `DamagedRecord` if `strict`, and otherwise ends the index.
        """
        entries = []
        start = 0
        tolerated = () if strict else (DamagedRecord,)
        with (
            io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file,
            contextlib.suppress(*tolerated),
        ):
            size = file.seek(0, os.SEEK_END)
            file.seek(0)
            while start + PREFIX.size <= size:
                header_size, body_size = lengths(file.read(PREFIX.size))
                end = start + PREFIX.size + header_size + body_size
                if end > size:
                    break
                entries.append(Entry(parse_header(file.read(header_size)), start, end))
                start = file.seek(end)
        if isinstance(source, bytes):
            return Journal(entries, lambda start, end: [source[start:end]])
        return Journal(entries, lambda start, end: read_range(source, start, end))

    @functools.cached_property
    def attempt(self) -> AttemptHeader:
        header = self.entries[0].header if self.entries else {}
        task = header.get("task", {})
        return AttemptHeader(
            id=header.get("attempt", ""),
            device=header.get("device", ""),
            engine=task.get("engine", ""),
            settings=task.get("settings", {}),
            files={name: Blob(blob["sha256"], blob["size"]) for name, blob in task.get("files", {}).items()},
            conditions=header.get("conditions", {}),
            imported=bool(header.get("imported")),
        )

    def find(self, kind: str) -> list[Entry]:
        return [entry for entry in self.entries if entry.header["kind"] == kind]

    def headers(self, kind: str) -> list[dict[str, Any]]:
        return [entry.header for entry in self.find(kind)]

    def records(self, entries: list[Entry]) -> Iterator[Record]:
        """Reads these records and verifies their checksums.

        Neighbours are read in one go, which matters on a slow link.
        """
        spans: list[list[int]] = []
        for entry in entries:
            if spans and 0 <= entry.start - spans[-1][1] <= 1 << 16:
                spans[-1][1] = entry.end
            else:
                spans.append([entry.start, entry.end])
        wanted = {entry.start for entry in entries}
        for position, end in spans:
            decoder = Decoder()
            for data in self._read(position, end):
                for record in decoder.feed(data):
                    if position in wanted:
                        yield record
                    position += len(record.raw)
            if position != end:
                raise DamagedRecord("the journal is cut short")

    def file(self, name: str) -> bytes | None:
        """Returns a file of the engine's own that the runner kept, or None."""
        entries = [entry for entry in self.find("file") if entry.header["name"] == name]
        return b"".join(record.body for record in self.records(entries)) if entries else None

    def output(self) -> str:
        """Returns what the runner printed."""
        return b"".join(record.body for record in self.records(self.find("output"))).decode(errors="replace")


def intact_records(path: Path) -> Iterator[Record]:
    """Yields the records up to the first that is torn or damaged, as a power cut leaves them."""
    decoder = Decoder()
    try:
        for data in read_range(path, 0, path.stat().st_size):
            yield from decoder.feed(data)
    except DamagedRecord:
        return


def first_header(path: Path) -> dict[str, Any]:
    """Reads the header of a journal's first record. It is empty if that is damaged."""
    with contextlib.suppress(StopIteration):
        return next(intact_records(path)).header
    return {}
