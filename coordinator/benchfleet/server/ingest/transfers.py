"""The coordinator's end of file transfer. All of it stays off the bus loop."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from benchfleet_protocol.errors import AccessRefused, BadInput, LabError
from benchfleet_protocol.messages import Blob, Chunk, CommitUpload, Get, Put, UploadAck
from benchfleet_protocol.transfer import MAX_CHUNK, Partial

from ...results import RunError
from ...store import disk, journals, queue
from ...store.database import Store
from .. import queries
from ..access import Caller, check_attempt
from ..large_replies import ReplySpool
from ..settings import Settings
from .ingester import ResultIngester, files_of

LANES, ARRIVING = 4, 10_000
SLOW_TO_HASH = 64 << 20
REFUSAL_S = 30.0  # for how long a journal that had no room is taken to be waiting


def _fault(commit: CommitUpload) -> RunError | None:
    return RunError("lab", commit.fault[:2000]) if commit.fault else None


def _mebibytes(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"


class Transfers:
    def __init__(self, store: Store, settings: Settings, ingester: ResultIngester) -> None:
        self._store, self._settings, self._ingester = store, settings, ingester
        self._lanes = [ThreadPoolExecutor(1) for _ in range(LANES)]
        self._syncers = [ThreadPoolExecutor(1) for _ in range(LANES)]
        self._hashers = ThreadPoolExecutor(LANES)
        self._hashing: dict[str, Future[Any]] = {}
        self._no_room: dict[str, tuple[str, float]] = {}  # by attempt: why its journal was refused, and when
        self._arriving: dict[str, Partial] = {}  # so that their folder is synced only once
        self.large_replies = ReplySpool()
        self._moved = [{"in": 0, "out": 0} for _ in range(LANES)]  # each is counted by its lane's thread alone
        self.last_read: dict[str, float] = {}  # by caller, to tell a backup that is slow from one that is dead

    def lane(self, id: str) -> ThreadPoolExecutor:
        """One thread has each file, so its chunks stay in order."""
        return self._lanes[int(id, 16) % LANES]

    def moved(self) -> dict[str, int]:
        return {direction: sum(lane[direction] for lane in self._moved) for direction in ("in", "out")}

    def refusal(self, attempt: str) -> str | None:
        """Says why the attempt's journal is waiting on its agent, if it is."""
        why, when = self._no_room.get(attempt, (None, 0.0))
        return why if time.monotonic() - when < REFUSAL_S else None

    def close(self) -> None:
        for executor in *self._lanes, *self._syncers, self._hashers:
            executor.shutdown(cancel_futures=True)
        self.large_replies.close()

    def _partial(self, caller: Caller, message: Put | CommitUpload, size: int) -> Partial | None:
        """None if the file is sealed already."""
        limit_gib = self._settings.blob_gib if message.kind == "blob" else self._settings.journal_gib
        if message.kind == "journal":
            attempt = queue.attempt(self._store, message.id)
            check_attempt(caller, attempt["device"])
            done = attempt["journal"] is not None
        elif len(message.id) != 64 or (isinstance(message, CommitUpload) and message.sha256 != message.id):
            raise BadInput("a blob's id is its SHA-256")
        else:
            blob = self._store.blobs / message.id
            if isinstance(message, CommitUpload) and blob.exists() and blob.stat().st_size != size:
                journals.discard_if_damaged(blob)
            done = blob.exists()
        if size < 0 or (
            size > limit_gib * 2**30 and not (isinstance(message, CommitUpload) and message.kind == "journal")
        ):
            raise BadInput(
                f"a {message.kind} of {size:,} bytes is past the coordinator's {message.kind}_gib of {limit_gib:g}"
            )
        return None if done else self._arriving.get(message.id) or Partial(self._store.incoming / message.id)

    def put(self, caller: Caller, put: Put) -> "UploadAck | Future[UploadAck]":
        partial = self._partial(caller, put, put.offset + len(put.data))
        if partial is None:
            return UploadAck(put.offset + len(put.data), committed=True)
        if put.data:
            self._need_room(put.kind, len(put.data))
        partial.append(put.offset, put.data)
        self._moved[int(put.id, 16) % LANES]["in"] += len(put.data)
        if len(self._arriving) < ARRIVING:
            self._arriving[put.id] = partial
        # Apart from the lane, so that one sync covers the chunks that come meanwhile.
        return self._syncers[int(put.id, 16) % LANES].submit(lambda: UploadAck(partial.synced_size()))

    def _need_room(self, kind: str, size: int) -> None:
        if self._store.read_only:
            raise LabError(f"{self._store.home} is read-only")
        if size > (room := disk.room(self._store.home)):
            raise LabError(
                f"the coordinator's disk is full: a {'file' if kind == 'blob' else kind} needs {_mebibytes(size)} "
                f"more, and there is room for {_mebibytes(room)}; `benchfleet store gc` makes room"
            )

    def commit(self, caller: Caller, commit: CommitUpload) -> "UploadAck | Future[UploadAck]":
        partial = self._partial(caller, commit, commit.size)
        if partial is None:
            return UploadAck(commit.size, committed=True)
        if hashing := self._hashing.get(commit.id):
            return hashing
        if commit.data:
            self._moved[int(commit.id, 16) % LANES]["in"] += len(commit.data)
        if commit.kind == "journal":
            self._no_room.pop(commit.id, None)
            if commit.data and commit.size <= self._settings.journal_gib * 2**30:
                return self._seal_small(commit, commit.data, partial)
            if not commit.size:
                self._forget(commit, partial)
                lost = _fault(commit) or RunError("lab", "the journal is empty")
                return self._ingester.finalize(commit.id, Blob(journals.EMPTY, 0), lost)
            if why := self._never_taken(commit, partial):
                self._forget(commit, partial)
                return self._ingester.finalize(commit.id, Blob(journals.EMPTY, 0), RunError("job", why))
            destination = self._store.journals / commit.sha256
            if destination.exists() and destination.stat().st_size == commit.size:
                self._forget(commit, partial)
                return self._ingester.finalize(commit.id, Blob(commit.sha256, commit.size), _fault(commit))
        try:
            self._need_room(commit.kind, commit.size - partial.size)
        except LabError as error:
            self._forget(commit, partial)  # the sender has it all, and others may fit in its place
            if commit.kind == "journal":
                self._no_room[commit.id] = str(error), time.monotonic()
            raise
        if commit.data:
            partial.append(0, commit.data)
        if partial.size < max(commit.size, SLOW_TO_HASH):
            return self._seal_file(commit, partial)
        hashing = self._hashing[commit.id] = self._hashers.submit(
            self._seal_file, commit, partial
        )  # the lane has others
        hashing.add_done_callback(lambda _: self._hashing.pop(commit.id))
        return hashing

    def _never_taken(self, commit: CommitUpload, partial: Partial) -> str | None:
        """Says why a journal is not worth waiting for, with its device idle meanwhile."""
        home, lacking = self._store.home, commit.size - partial.size
        if commit.size > self._settings.journal_gib * 2**30:
            return f"the journal is past the coordinator's journal_gib of {self._settings.journal_gib:g}; collect less"
        if lacking > disk.room(home):
            if commit.size > disk.capacity(home):
                return (
                    f"the journal takes {_mebibytes(commit.size)}, more than the coordinator's whole disk; collect less"
                )
            if not queue.is_open(self._store, queue.attempt(self._store, commit.id)["run"]):
                return "the coordinator had no room for the journal, and its run had ended"
        return None

    def _forget(self, commit: CommitUpload, partial: Partial) -> None:
        self._arriving.pop(commit.id, None)
        partial.path.unlink(missing_ok=True)

    def _seal_file(self, commit: CommitUpload, partial: Partial) -> "UploadAck | Future[UploadAck]":
        if partial.size >= commit.size:
            self._arriving.pop(commit.id, None)
        folder = self._store.blobs if commit.kind == "blob" else self._store.journals
        have = partial.commit(commit.size, commit.sha256, folder / commit.sha256)
        if commit.kind == "blob" or not have.committed:
            return have
        return self._ingester.finalize(commit.id, Blob(commit.sha256, commit.size), _fault(commit))

    def _seal_small(self, commit: CommitUpload, data: bytes, partial: Partial) -> "UploadAck | Future[UploadAck]":
        self._forget(commit, partial)  # what came of it during the run
        if len(data) != commit.size or journals.damage(data, commit.sha256):
            return UploadAck(0, damaged=True)
        return self._ingester.finalize(commit.id, Blob(commit.sha256, commit.size), _fault(commit), data)

    def get(self, caller: Caller, get: Get) -> Chunk:
        if get.offset < 0 or not 0 <= get.length <= MAX_CHUNK:
            raise BadInput(f"a chunk has up to {MAX_CHUNK} bytes")
        if caller.role == "agent":
            attempt = queue.attempt(self._store, get.attempt or "")
            check_attempt(caller, attempt["device"])
            if attempt["journal"] or get.id not in files_of(self._store, attempt).values():
                raise AccessRefused("the blob belongs to no open attempt of this agent")
        elif caller.role == "operator" and get.kind == "blob":
            files = files_of(self._store, queue.attempt(self._store, get.attempt or ""))
            if not any(name.startswith("model/") and blob == get.id for name, blob in files.items()):
                raise AccessRefused("of a run's files, an operator may fetch only its model")
        self.last_read[caller.name] = time.monotonic()
        if get.kind == "parked":
            return Chunk(self.large_replies.read(get))
        data = queries.read_file(self._store, get)
        self._moved[int(get.id, 16) % LANES]["out"] += len(data)
        return Chunk(data)
