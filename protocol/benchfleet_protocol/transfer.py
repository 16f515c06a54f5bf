"""The one resumable, windowed transfer that blobs and journals share. The side that dialled drives it."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from .errors import LabError
from .link import ANSWER_S, Link
from .messages import Chunk, CommitUpload, Get, Put, UploadAck
from .util.files import hash_file, sync

WINDOW = 16
SMALL = 32 << 10  # on the slowest link that works, this still arrives before its answer is given up
MIN_CHUNK, MAX_CHUNK = 8 << 10, 512 << 10


# Once it has freed a block this large, glibc keeps smaller ones for reuse. Else every chunk is mapped and zeroed anew.
bytes(WINDOW * MAX_CHUNK)


class DamagedInTransfer(LabError):
    """A file failed its seal twice."""


class _Window:
    """Requests in flight. Chunks shrink on a slow link, so that heartbeats behind them still get through."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.chunk = 2 * MIN_CHUNK
        self.flying: deque[tuple[int, int, float]] = deque()

    def send(self, message: Put | Get, end: int) -> None:
        self.flying.append((self.link.send(message), end, time.monotonic()))

    def land(self) -> tuple[int, int]:
        """The oldest request's ref, and the offset at which its chunk ends."""
        ref, end, sent = self.flying.popleft()
        self.chunk = (
            min(self.chunk * 2, MAX_CHUNK) if time.monotonic() - sent < 0.2 else max(self.chunk // 2, MIN_CHUNK)
        )
        return ref, end


def _never() -> bool:
    return False


def upload(link: Link, put: Put, path: Path, size: int, interrupted: Callable[[], bool] = _never) -> int:
    """Sends `path` from `put.offset` towards `size`, and returns the offset that the receiver has reached."""
    window, sent, have = _Window(link), put.offset, put.offset
    with path.open("rb") as file:
        while True:
            while sent < size and len(window.flying) < WINDOW and not interrupted():
                data = os.pread(file.fileno(), min(window.chunk, size - sent), sent)
                if not data:
                    raise DamagedInTransfer(f"{path} shrank while it was being sent")
                window.send(replace(put, offset=sent, data=data), sent + len(data))
                sent += len(data)
            if not window.flying:
                return have
            ref, end = window.land()
            have = link.answer(ref, UploadAck).offset
            if not end <= have <= sent:
                window.flying.clear()
                sent = have


class Delivery:
    """Brings a whole file to the receiver and has it sealed, over as many links as that takes."""

    def __init__(self, commit: CommitUpload, path: Path) -> None:
        self.commit, self._path = commit, path
        self._failed_seals = 0

    def ask(self, link: Link) -> UploadAck:
        # Before it answers, the receiver hashes the file, perhaps on a slow disk.
        have = link.call(self.commit, UploadAck, ANSWER_S + self.commit.size / 10e6)
        self._failed_seals += have.damaged
        if self._failed_seals > 1:
            raise DamagedInTransfer(f"the {self.commit.kind} arrived damaged twice")
        return have

    def send(self, link: Link, offset: int, interrupted: Callable[[], bool] = _never) -> None:
        upload(link, Put(self.commit.kind, self.commit.id, offset, b""), self._path, self.commit.size, interrupted)

    def complete(self, link: Link) -> None:
        if 0 < self.commit.size <= SMALL and self.commit.data is None:
            with self._path.open("rb") as file:
                self.commit = replace(self.commit, data=file.read(self.commit.size))
        while not (have := self.ask(link)).committed:
            self.send(link, have.offset)


def download(link: Link, get: Get, interrupted: Callable[[], bool] = _never) -> Iterator[bytes]:
    """The bytes that `get` describes, however many."""
    window, asked, have, last = _Window(link), get.offset, get.offset, get.offset + get.length
    while True:
        while asked < last and len(window.flying) < WINDOW and not interrupted():
            length = min(window.chunk, last - asked)
            window.send(replace(get, offset=asked, length=length), asked + length)
            asked += length
        if not window.flying:
            return
        ref, end = window.land()
        data = link.answer(ref, Chunk).data
        have += len(data)
        if have != end:
            raise DamagedInTransfer(
                f"the coordinator's {get.kind} {get.id[:12]} is cut short; run `benchfleet store check`"
            )
        yield data


class Partial:
    """The receiving end: a file that only grows, until it is sealed or thrown away."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._named = False  # durably

    @property
    def size(self) -> int:
        try:
            return self.path.stat().st_size
        except FileNotFoundError:
            return 0

    def append(self, offset: int, data: bytes) -> None:
        """Keeps what is new in `data`, and nothing if it would leave a hole."""
        if 0 <= offset <= (size := self.size):
            if not size:
                self.path.parent.mkdir(exist_ok=True)  # whoever needs room may delete the folder
            with self.path.open("ab") as file:
                file.write(memoryview(data)[size - offset :])

    def synced_size(self) -> int:
        """Another thread may append meanwhile."""
        if size := self.size:
            sync(self.path)
            if not self._named:
                sync(self.path.parent)
                self._named = True
        return size

    def commit(self, size: int, sha256: str, destination: Path) -> UploadAck:
        """Hashes the file, not what was written to it: the sender will delete its copy on this word."""
        if self.size < size:
            return UploadAck(self.synced_size())
        self.append(self.size, b"")
        if self.size > size or hash_file(self.path) != sha256:
            self.path.unlink()
            self._named = False
            return UploadAck(0, damaged=True)
        sync(self.path)
        destination.parent.mkdir(exist_ok=True)
        self.path.replace(destination)
        sync(destination.parent)
        return UploadAck(size, committed=True)
