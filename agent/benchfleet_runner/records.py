"""Record framing, the same on the runner's pipe and in a journal. Runs on Python 3.5.

A record is three little-endian 32-bit words (header length, body length, CRC-32 of the two lengths, the header and
the body), a JSON header with a `kind`, and a body of raw bytes.
"""

import json
import struct
import zlib
from typing import Any, Dict, Iterator, NamedTuple, Tuple

PREFIX = struct.Struct("<III")
MAX_HEADER = 1 << 20
MAX_BODY = 4 << 20

Record = NamedTuple("Record", [("header", Dict[str, Any]), ("body", bytes), ("raw", bytes)])


class DamagedRecord(ValueError):
    """The bytes are not a record: torn, zeroed or altered."""


def encode(header: Dict[str, Any], body: bytes = b"") -> bytes:
    text = json.dumps(header, separators=(",", ":"), allow_nan=False).encode("ascii")
    if len(text) > MAX_HEADER or len(body) > MAX_BODY:
        raise ValueError("a '{}' record is too large".format(header["kind"]))
    lengths = struct.pack("<II", len(text), len(body))
    return b"".join((lengths, struct.pack("<I", _checksum(lengths, text, body)), text, body))


def lengths(prefix: bytes) -> Tuple[int, int]:
    """Returns the sizes of the header and the body that follow a record's prefix."""
    header_size, body_size, _ = PREFIX.unpack(prefix)
    if not 0 < header_size <= MAX_HEADER or body_size > MAX_BODY:
        raise DamagedRecord("a record has an impossible length")
    return header_size, body_size


def parse_header(text: bytes) -> Dict[str, Any]:
    try:
        header = json.loads(text.decode("utf-8"))
    except (ValueError, RecursionError):
        raise DamagedRecord("a record's header is not JSON") from None
    if not isinstance(header, dict) or not isinstance(header.get("kind"), str):
        raise DamagedRecord("a record's header has no kind")
    return header


def _checksum(*parts: bytes) -> int:
    value = 0
    for part in parts:
        value = zlib.crc32(part, value)
    return value


class Decoder:
    """A parser that turns bytes, cut anywhere, into checked records."""

    def __init__(self) -> None:
        self.pending = bytearray()

    def feed(self, data: bytes) -> Iterator[Record]:
        self.pending += data
        while len(self.pending) >= PREFIX.size:
            header_size, body_size = lengths(bytes(self.pending[: PREFIX.size]))
            split = PREFIX.size + header_size
            if len(self.pending) < split + body_size:
                return
            raw = bytes(self.pending[: split + body_size])
            text, body = raw[PREFIX.size : split], raw[split:]
            if _checksum(raw[:8], text, body) != PREFIX.unpack_from(raw)[2]:
                raise DamagedRecord("a record fails its checksum")
            header = parse_header(text)
            del self.pending[: len(raw)]
            yield Record(header, body, raw)
