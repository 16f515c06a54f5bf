"""The coordinator's end of file transfer. None of it runs on the bus loop."""

import re
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any

from benchfleet_protocol.errors import AccessRefused, BadInput, LabError
from benchfleet_protocol.messages import Blob, Chunk, CommitUpload, Get, Put, UploadAck
from benchfleet_protocol.transfer import MAX_CHUNK, Partial

from ...results import RunError
from ...store import disk, files, journals, queue
from ...store.database import Store
from .. import queries
from ..access import Caller, check_attempt
from ..large_replies import ReplySpool
from ..scheduling.settings import Settings
from .ingester import ResultIngester, input_files

THREADS = 4  # of each kind
MAX_ARRIVING = 10_000  # unfinished uploads that are remembered
SLOW_TO_HASH = 64 << 20  # a file of this size is hashed in another thread
REFUSAL_S = 30.0  # for how long a journal that had no room is taken to be waiting
MODEL_FILE = r"(encoder/|prefill/|decode/)?model/"  # how the name of one begins, among a task's files


def _thread_number(id: str) -> int:
    return int(id, 16) % THREADS


def _fault(commit: CommitUpload) -> RunError | None:
    return RunError("lab", commit.fault[:2000]) if commit.fault else None


def _mebibytes(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"


class Transfers:
    """Handles `Put`, `CommitUpload` and `Get`. Each must be called on the thread that `thread_for` gives."""

    def __init__(
        self,
        store: Store,
        settings: Settings,
        ingester: ResultIngester,
        make_executor: Callable[[int], Executor] = ThreadPoolExecutor,
    ) -> None:
        self._store, self._settings, self._ingester = store, settings, ingester
        self._threads = [make_executor(1) for _ in range(THREADS)]
        self._syncers = [make_executor(1) for _ in range(THREADS)]
        self._hashers = make_executor(THREADS)
        self._hashing: dict[str, Future[Any]] = {}
        self._no_room: dict[str, tuple[str, float]] = {}  # by attempt: why its journal was refused, and when
        self._arriving: dict[str, Partial] = {}  # so that their folder is synced only once
        self.large_replies = ReplySpool()
        self._moved = [{"in": 0, "out": 0} for _ in range(THREADS)]  # each is counted by one thread alone
        self.last_read: dict[str, float] = {}  # by caller, to tell a backup that is slow from one that is dead

    def thread_for(self, id: str) -> Executor:
        """Returns the one thread that handles a file, so that its chunks stay in order."""
        return self._threads[_thread_number(id)]

    def moved(self) -> dict[str, int]:
        """Returns the bytes received and sent since the start."""
        return {direction: sum(counts[direction] for counts in self._moved) for direction in ("in", "out")}

    def refusal(self, attempt: str) -> str | None:
        """Says why the attempt's journal is waiting on its agent, if it is."""
        why, when = self._no_room.get(attempt, (None, 0.0))
        return why if time.monotonic() - when < REFUSAL_S else None

    def close(self) -> None:
        for executor in *self._threads, *self._syncers, self._hashers:
            executor.shutdown(cancel_futures=True)
        self.large_replies.close()

    def _partial(self, caller: Caller, message: Put | CommitUpload, size: int) -> Partial | None:
        """Checks an upload's sender, id and size. Returns its file so far, or None if it is committed already."""
        limit_gib = self._settings.blob_gib if message.kind == "blob" else self._settings.journal_gib
        if message.kind == "journal":
            attempt = queue.attempt(self._store, message.id)
            check_attempt(caller, attempt["device"])
            committed = attempt["journal"] is not None
        elif len(message.id) != 64 or (isinstance(message, CommitUpload) and message.sha256 != message.id):
            raise BadInput("a blob's id is its SHA-256", "invalid_value")
        else:
            blob = self._store.blobs / message.id
            if isinstance(message, CommitUpload) and blob.exists() and blob.stat().st_size != size:
                files.discard_if_damaged(blob)
            committed = blob.exists()
        # The commit of too large a journal gets through, to fail its run.
        ends_attempt = isinstance(message, CommitUpload) and message.kind == "journal"
        if size < 0 or (size > limit_gib * 2**30 and not ends_attempt):
            raise BadInput(
                f"a {message.kind} of {size:,} bytes is past the coordinator's {message.kind}_gib of {limit_gib:g}",
                "too_large",
            )
        return None if committed else self._arriving.get(message.id) or Partial(self._store.incoming / message.id)

    def put(self, caller: Caller, put: Put) -> "UploadAck | Future[UploadAck]":
        """Appends a chunk, and acknowledges only what is synced."""
        partial = self._partial(caller, put, put.offset + len(put.data))
        if partial is None:
            return UploadAck(put.offset + len(put.data), committed=True)
        if put.data:
            self._need_room(put.kind, len(put.data))
        append = partial.append(put.offset, put.data)
        self._moved[_thread_number(put.id)]["in"] += len(put.data)
        if len(self._arriving) < MAX_ARRIVING:
            self._arriving[put.id] = partial
        # In another thread, so that one sync covers the chunks that come meanwhile.
        return self._syncers[_thread_number(put.id)].submit(lambda: UploadAck(partial.size_after(append)))

    def _need_room(self, kind: str, size: int) -> None:
        self._store.require_writable()
        if size > (room := disk.room(self._store.home)):
            raise LabError(
                f"the coordinator's disk is full: a {'file' if kind == 'blob' else kind} needs {_mebibytes(size)} "
                f"more, and there is room for {_mebibytes(room)}; `benchfleet store gc` makes room",
                "disk_full",
            )

    def commit(self, caller: Caller, commit: CommitUpload) -> "UploadAck | Future[UploadAck]":
        """Verifies and keeps a complete upload, or says how much of it has come. A journal goes on to the ingester."""
        partial = self._partial(caller, commit, commit.size)
        if partial is None:
            return UploadAck(commit.size, committed=True)
        if hashing := self._hashing.get(commit.id):
            return hashing
        if commit.data:
            self._moved[_thread_number(commit.id)]["in"] += len(commit.data)
        if commit.kind == "journal":
            self._no_room.pop(commit.id, None)
            if commit.data and commit.size <= self._settings.journal_gib * 2**30:
                return self._commit_small(commit, commit.data, partial)
            if not commit.size:
                self._discard_upload(commit, partial)
                lost = _fault(commit) or RunError("lab", "the journal is empty")
                return self._ingester.finalize(commit.id, Blob(journals.EMPTY, 0), lost)
            if why := self._hopeless_reason(commit, partial):
                self._discard_upload(commit, partial)
                return self._ingester.finalize(commit.id, Blob(journals.EMPTY, 0), RunError("job", why))
            destination = self._store.journals / commit.sha256
            if destination.exists() and destination.stat().st_size == commit.size:
                self._discard_upload(commit, partial)
                return self._ingester.finalize(commit.id, Blob(commit.sha256, commit.size), _fault(commit))
        try:
            self._need_room(commit.kind, commit.size - partial.size)
        except LabError as error:
            self._discard_upload(commit, partial)  # the sender has it all, and others may fit in its place
            if commit.kind == "journal":
                self._no_room[commit.id] = str(error), time.monotonic()
            raise
        if commit.data:
            partial.append(0, commit.data)
        if partial.size < max(commit.size, SLOW_TO_HASH):
            return self._commit_file(commit, partial)
        # Hashing would hold up the other files of this thread.
        hashing = self._hashing[commit.id] = self._hashers.submit(self._commit_file, commit, partial)
        hashing.add_done_callback(lambda _: self._hashing.pop(commit.id))
        return hashing

    def _hopeless_reason(self, commit: CommitUpload, partial: Partial) -> str | None:
        """Says why a journal is not worth waiting for, with its device idle meanwhile. Returns None if it is."""
        home = self._store.home
        lacking = commit.size - partial.size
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

    def _discard_upload(self, commit: CommitUpload, partial: Partial) -> None:
        self._arriving.pop(commit.id, None)
        partial.path.unlink(missing_ok=True)

    def _commit_file(self, commit: CommitUpload, partial: Partial) -> "UploadAck | Future[UploadAck]":
        if partial.size >= commit.size:
            self._arriving.pop(commit.id, None)
        folder = self._store.blobs if commit.kind == "blob" else self._store.journals
        ack = partial.commit(commit.size, commit.sha256, folder / commit.sha256)
        if commit.kind == "blob" or not ack.committed:
            return ack
        return self._ingester.finalize(commit.id, Blob(commit.sha256, commit.size), _fault(commit))

    def _commit_small(self, commit: CommitUpload, data: bytes, partial: Partial) -> "UploadAck | Future[UploadAck]":
        self._discard_upload(commit, partial)  # what came of it during the run
        if len(data) != commit.size or journals.SmallJournal(commit.sha256, data).damage():
            return UploadAck(0, damaged=True)
        return self._ingester.finalize(commit.id, Blob(commit.sha256, commit.size), _fault(commit), data)

    def get(self, caller: Caller, get: Get) -> Chunk:
        """Returns a chunk of a file, if the caller is entitled to it."""
        if get.offset < 0 or not 0 <= get.length <= MAX_CHUNK:
            raise BadInput(f"a chunk has up to {MAX_CHUNK} bytes", "invalid_value")
        if caller.role == "agent":
            attempt = queue.attempt(self._store, get.attempt or "")
            check_attempt(caller, attempt["device"])
            if attempt["journal"] or get.id not in input_files(self._store, attempt).values():
                raise AccessRefused("the blob belongs to no open attempt of this agent")
        elif caller.role == "operator" and get.kind == "blob":
            inputs = input_files(self._store, queue.attempt(self._store, get.attempt or ""))
            if not any(re.match(MODEL_FILE, name) and blob == get.id for name, blob in inputs.items()):
                raise AccessRefused("of a run's files, an operator may fetch only its model")
        self.last_read[caller.name] = time.monotonic()
        if get.kind == "parked":
            return Chunk(self.large_replies.read(get))
        data = queries.read_file(self._store, get)
        self._moved[_thread_number(get.id)]["out"] += len(data)
        return Chunk(data)
