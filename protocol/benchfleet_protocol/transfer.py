"""The one resumable, windowed transfer that blobs and journals share. The side that dialled drives it."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from .errors import LabError
from .link import ANSWER_S, Link
from .messages import MAX_MESSAGE, Chunk, CommitUpload, Get, Put, UploadAck
from .util.files import hash_file, sync

WINDOW = 16  # chunks in flight
SMALL = 32 << 10  # on the slowest link that works, this still arrives before its reply times out
MIN_CHUNK = 8 << 10
MAX_CHUNK = 512 << 10  # of a download, for which the coordinator sets the limit
MAX_UPLOAD_CHUNK = MAX_MESSAGE - (4 << 10)


# Once it has freed a block this large, glibc keeps smaller ones for reuse. Else every chunk is mapped and zeroed anew.
bytes(WINDOW * MAX_UPLOAD_CHUNK)


class DamagedInTransfer(LabError):
    """A file was cut short, or twice did not match its hash."""

    code = "damaged"


class _Window:
    """The requests in flight. Chunks shrink on a slow link, so that heartbeats behind them still get through."""

    def __init__(self, link: Link, max_chunk: int) -> None:
        self.link, self._max_chunk = link, max_chunk
        self.chunk = 2 * MIN_CHUNK
        self.in_flight: deque[tuple[int, int, float]] = deque()

    def send(self, message: Put | Get, end: int) -> None:
        self.in_flight.append((self.link.send(message), end, time.monotonic()))

    def pop_oldest(self) -> tuple[int, int]:
        """Returns the oldest request's ref and the offset at which its chunk ends, and adapts the chunk size."""
        ref, end, sent = self.in_flight.popleft()
        is_quick = time.monotonic() - sent < 0.2
        self.chunk = min(self.chunk * 2, self._max_chunk) if is_quick else max(self.chunk // 2, MIN_CHUNK)
        return ref, end


def _never() -> bool:
    return False


def upload(link: Link, put: Put, path: Path, size: int, interrupted: Callable[[], bool] = _never) -> int:
    """Sends `path` from `put.offset` towards `size`, and returns the offset that the receiver has reached."""
    window = _Window(link, MAX_UPLOAD_CHUNK)
    sent = acknowledged = put.offset
    with path.open("rb") as file:
        while True:
            while sent < size and len(window.in_flight) < WINDOW and not interrupted():
                data = os.pread(file.fileno(), min(window.chunk, size - sent), sent)
                if not data:
                    raise DamagedInTransfer(f"{path} shrank while it was being sent")
                window.send(replace(put, offset=sent, data=data), sent + len(data))
                sent += len(data)
            if not window.in_flight:
                return acknowledged
            ref, end = window.pop_oldest()
            acknowledged = link.answer(ref, UploadAck).offset
            if not end <= acknowledged <= sent:
                window.in_flight.clear()
                sent = acknowledged


class Delivery:
    """The upload and commit of a whole file, over as many links as that takes."""

    def __init__(self, commit: CommitUpload, path: Path) -> None:
        self.commit, self._path = commit, path
        self._failed_commits = 0

    def ask(self, link: Link) -> UploadAck:
        """Asks the receiver to commit the file. If it lacks some, the reply says where to go on."""
        # Before it replies, the receiver hashes the file, perhaps on a slow disk.
        ack = link.call(self.commit, UploadAck, ANSWER_S + self.commit.size / 10e6)
        self._failed_commits += ack.damaged
        if self._failed_commits > 1:
            raise DamagedInTransfer(f"the {self.commit.kind} arrived damaged twice")
        return ack

    def send(self, link: Link, offset: int, interrupted: Callable[[], bool] = _never) -> None:
        """Uploads the file from `offset` on."""
        upload(link, Put(self.commit.kind, self.commit.id, offset, b""), self._path, self.commit.size, interrupted)

    def complete(self, link: Link) -> None:
        """Uploads until the receiver has committed the file. A small one travels within the commit."""
        if 0 < self.commit.size <= SMALL and self.commit.data is None:
            with self._path.open("rb") as file:
                self.commit = replace(self.commit, data=file.read(self.commit.size))
        while not (ack := self.ask(link)).committed:
            self.send(link, ack.offset)


def download(link: Link, get: Get, interrupted: Callable[[], bool] = _never) -> Iterator[bytes]:
    """Yields the bytes that `get` describes, however many, in chunks."""
    window = _Window(link, MAX_CHUNK)
    requested = received = get.offset
    last = get.offset + get.length
    while True:
        while requested < last and len(window.in_flight) < WINDOW and not interrupted():
            length = min(window.chunk, last - requested)
            window.send(replace(get, offset=requested, length=length), requested + length)
            requested += length
        if not window.in_flight:
            return
        ref, end = window.pop_oldest()
        data = link.answer(ref, Chunk).data
        received += len(data)
        if received != end:
            raise DamagedInTransfer(
                f"the coordinator's {get.kind} {get.id[:12]} is cut short; run `benchfleet store check`"
            )
        yield data


class Partial:
    """The receiving end of an upload: a file that only grows, until it is committed or thrown away."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._folder_synced = False
        self._appends = self._synced_appends = self._synced_size = 0

    @property
    def size(self) -> int:
        try:
            return self.path.stat().st_size
        except FileNotFoundError:
            return 0

    def append(self, offset: int, data: bytes) -> int:
        """Keeps what is new in `data`, and nothing if it would leave a hole. Returns the number of this append."""
        if 0 <= offset <= (size := self.size):
            if not size:
                self.path.parent.mkdir(exist_ok=True)  # whoever needs room may delete the folder
            with self.path.open("ab") as file:
                file.write(memoryview(data)[size - offset :])
        self._appends += 1
        return self._appends

    def size_after(self, append: int) -> int:
        """Returns how many bytes are durable once that append is. One sync serves all the appends before it."""
        if append > self._synced_appends:
            appends = self._appends
            self._synced_size, self._synced_appends = self.synced_size(), appends
        return self._synced_size

    def synced_size(self) -> int:
        """Syncs the file, and returns how many bytes are sure to be durable. Another thread may append meanwhile."""
        if size := self.size:
            sync(self.path)
            if not self._folder_synced:
                sync(self.path.parent)
                self._folder_synced = True
        return size

    def commit(self, size: int, sha256: str, destination: Path) -> UploadAck:
        """Verifies a complete file and moves it to `destination`, durably. One that is damaged is deleted.

        It hashes the file on disk, not the chunks as they came, because the sender deletes its copy on this reply.
        """
        if self.size < size:
            return UploadAck(self.synced_size())
        self.append(self.size, b"")
        if self.size > size or hash_file(self.path) != sha256:
            self.path.unlink()
            self._folder_synced = False
            return UploadAck(0, damaged=True)
        sync(self.path)
        destination.parent.mkdir(exist_ok=True)
        self.path.replace(destination)
        sync(destination.parent)
        return UploadAck(size, committed=True)
