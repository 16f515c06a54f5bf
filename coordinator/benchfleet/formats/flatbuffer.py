"""Reads the tables of a FlatBuffers file that may be damaged. A field goes by its number in the schema."""

import mmap
import struct
from typing import Any

READS_PER_BYTE = 4  # tables may share a vector, so without a limit a small file could take hours


class Damaged(ValueError):
    """An offset or a length leads out of the file."""


class File:
    """A file's bytes, with every read checked."""

    def __init__(self, data: bytes | mmap.mmap) -> None:
        self._data = data
        self._reads_left = READS_PER_BYTE * len(data) + (1 << 20)

    def root(self) -> "Table":
        return Table(self, self.follow(0))

    def check(self, at: int, size: int) -> None:
        """Raises unless the file has these bytes. It does not read them."""
        if at < 0 or at + size > len(self._data):
            raise Damaged(f"it has {len(self._data):,} bytes, and refers to byte {at + size:,}")

    def read(self, kind: str, at: int, count: int = 1) -> tuple[Any, ...]:
        """Returns `count` values of a type, which is a letter of the `struct` module."""
        self.check(at, count * struct.calcsize(f"<{kind}"))
        self._reads_left -= count
        if self._reads_left < 0:
            raise Damaged("its tables overlap")
        return struct.unpack_from(f"<{count}{kind}", self._data, at)

    def follow(self, at: int) -> int:
        """Returns where the offset at this place leads."""
        return at + int(self.read("I", at)[0])


class Table:
    """A table. A field that is left out reads as 0, or as empty."""

    def __init__(self, file: File, at: int) -> None:
        self._file, self._at = file, at
        self._offsets = at - file.read("i", at)[0]
        self._field_count = file.read("H", self._offsets)[0] // 2 - 2

    def _place(self, field: int) -> int | None:
        offset = self._file.read("H", self._offsets + 4 + 2 * field)[0] if field < self._field_count else 0
        return self._at + offset if offset else None

    def number(self, field: int, kind: str) -> int:
        at = self._place(field)
        return 0 if at is None else int(self._file.read(kind, at)[0])

    def span(self, field: int, kind: str) -> tuple[int, int]:
        """Returns where a vector's items start and how many it has, without reading them."""
        if (at := self._place(field)) is None:
            return 0, 0
        start = self._file.follow(at)
        count = self._file.read("I", start)[0]
        self._file.check(start + 4, count * struct.calcsize(f"<{kind}"))
        return start + 4, count

    def numbers(self, field: int, kind: str, most: int = 1 << 32) -> list[Any]:
        at, count = self.span(field, kind)
        return list(self._file.read(kind, at, min(count, most)))

    def text(self, field: int) -> str:
        return bytes(self._file.read("s", *self.span(field, "s"))[0]).decode(errors="replace")

    def table(self, field: int) -> "Table | None":
        at = self._place(field)
        return None if at is None else Table(self._file, self._file.follow(at))

    def tables(self, field: int) -> list["Table"]:
        at, count = self.span(field, "I")
        return [Table(self._file, self._file.follow(at + 4 * item)) for item in range(count)]
