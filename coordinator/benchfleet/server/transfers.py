"""The coordinator's end of file transfer. All of it stays off the bus loop."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchfleet_protocol.errors import AccessRefused, BadInput, LabError
from benchfleet_protocol.messages import Blob, Chunk, Get, Have, Put, Seal
from benchfleet_protocol.transfer import MAX_CHUNK, DamagedInTransfer, Partial

from ..results import RunError
from ..store import disk, journals, queue
from ..store.database import Store
from .access import Caller, check_attempt
from .judge import Judge, files_of
from .parking import Parking
from .settings import Settings

LANES, ARRIVING = 4, 10_000
SLOW_TO_HASH = 64 << 20
REFUSAL_S = 30.0  # for how long a journal that had no room is taken to be waiting


def _fault(seal: Seal) -> RunError | None:
    return RunError("lab", seal.fault[:2000]) if seal.fault else None


def _mebibytes(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"


class Transfers:
    def __init__(self, store: Store, settings: Settings, judge: Judge) -> None:
        self._store, self._settings, self._judge = store, settings, judge
        self._lanes = [ThreadPoolExecutor(1) for _ in range(LANES)]
        self._syncers = [ThreadPoolExecutor(1) for _ in range(LANES)]
        self._hashers = ThreadPoolExecutor(LANES)
        self._hashing: dict[str, Future[Any]] = {}
        self._no_room: dict[str, tuple[str, float]] = {}  # by attempt: why its journal was refused, and when
        self._arriving: dict[str, Partial] = {}  # so that their folder is synced only once
        self.parking = Parking()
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
        self.parking.close()

    def _partial(self, caller: Caller, message: Put | Seal, size: int) -> Partial | None:
        """None if the file is sealed already."""
        limit_gib = self._settings.blob_gib if message.kind == "blob" else self._settings.journal_gib
        if message.kind == "journal":
            attempt = queue.attempt(self._store, message.id)
            check_attempt(caller, attempt["device"])
            done = attempt["journal"] is not None
        elif len(message.id) != 64 or (isinstance(message, Seal) and message.sha256 != message.id):
            raise BadInput("a blob's id is its SHA-256")
        else:
            blob = self._store.blobs / message.id
            if isinstance(message, Seal) and blob.exists() and blob.stat().st_size != size:
                journals.discard_if_damaged(blob)
            done = blob.exists()
        if size < 0 or (size > limit_gib * 2**30 and not (isinstance(message, Seal) and message.kind == "journal")):
            raise BadInput(
                f"a {message.kind} of {size:,} bytes is past the coordinator's {message.kind}_gib of {limit_gib:g}"
            )
        return None if done else self._arriving.get(message.id) or Partial(self._store.incoming / message.id)

    def put(self, caller: Caller, put: Put) -> "Have | Future[Have]":
        partial = self._partial(caller, put, put.offset + len(put.data))
        if partial is None:
            return Have(put.offset + len(put.data), sealed=True)
        if put.data:
            self._need_room(put.kind, len(put.data))
        partial.append(put.offset, put.data)
        self._moved[int(put.id, 16) % LANES]["in"] += len(put.data)
        if len(self._arriving) < ARRIVING:
            self._arriving[put.id] = partial
        # Apart from the lane, so that one sync covers the chunks that come meanwhile.
        return self._syncers[int(put.id, 16) % LANES].submit(lambda: Have(partial.synced_size()))

    def _need_room(self, kind: str, size: int) -> None:
        if self._store.read_only:
            raise LabError(f"{self._store.home} is read-only")
        if size > (room := disk.room(self._store.home)):
            raise LabError(
                f"the coordinator's disk is full: a {'file' if kind == 'blob' else kind} needs {_mebibytes(size)} "
                f"more, and there is room for {_mebibytes(room)}; `benchfleet store gc` makes room"
            )

    def seal(self, caller: Caller, seal: Seal) -> "Have | Future[Have]":
        partial = self._partial(caller, seal, seal.size)
        if partial is None:
            return Have(seal.size, sealed=True)
        if hashing := self._hashing.get(seal.id):
            return hashing
        if seal.data:
            self._moved[int(seal.id, 16) % LANES]["in"] += len(seal.data)
        if seal.kind == "journal":
            self._no_room.pop(seal.id, None)
            if seal.data and seal.size <= self._settings.journal_gib * 2**30:
                return self._seal_small(seal, seal.data, partial)
            if not seal.size:
                self._forget(seal, partial)
                lost = _fault(seal) or RunError("lab", "the journal is empty")
                return self._judge.conclude(seal.id, Blob(journals.EMPTY, 0), lost)
            if why := self._never_taken(seal, partial):
                self._forget(seal, partial)
                return self._judge.conclude(seal.id, Blob(journals.EMPTY, 0), RunError("job", why))
            destination = self._store.journals / seal.sha256
            if destination.exists() and destination.stat().st_size == seal.size:
                self._forget(seal, partial)
                return self._judge.conclude(seal.id, Blob(seal.sha256, seal.size), _fault(seal))
        try:
            self._need_room(seal.kind, seal.size - partial.size)
        except LabError as error:
            self._forget(seal, partial)  # the sender has it all, and others may fit in its place
            if seal.kind == "journal":
                self._no_room[seal.id] = str(error), time.monotonic()
            raise
        if seal.data:
            partial.append(0, seal.data)
        if partial.size < max(seal.size, SLOW_TO_HASH):
            return self._seal_file(seal, partial)
        hashing = self._hashing[seal.id] = self._hashers.submit(self._seal_file, seal, partial)  # the lane has others
        hashing.add_done_callback(lambda _: self._hashing.pop(seal.id))
        return hashing

    def _never_taken(self, seal: Seal, partial: Partial) -> str | None:
        """Says why a journal is not worth waiting for, with its device idle meanwhile."""
        home, lacking = self._store.home, seal.size - partial.size
        if seal.size > self._settings.journal_gib * 2**30:
            return f"the journal is past the coordinator's journal_gib of {self._settings.journal_gib:g}; collect less"
        if lacking > disk.room(home):
            if seal.size > disk.capacity(home):
                return (
                    f"the journal takes {_mebibytes(seal.size)}, more than the coordinator's whole disk; collect less"
                )
            if not queue.is_open(self._store, queue.attempt(self._store, seal.id)["run"]):
                return "the coordinator had no room for the journal, and its run had ended"
        return None

    def _forget(self, seal: Seal, partial: Partial) -> None:
        self._arriving.pop(seal.id, None)
        partial.path.unlink(missing_ok=True)

    def _seal_file(self, seal: Seal, partial: Partial) -> "Have | Future[Have]":
        if partial.size >= seal.size:
            self._arriving.pop(seal.id, None)
        folder = self._store.blobs if seal.kind == "blob" else self._store.journals
        have = partial.seal(seal.size, seal.sha256, folder / seal.sha256)
        if seal.kind == "blob" or not have.sealed:
            return have
        return self._judge.conclude(seal.id, Blob(seal.sha256, seal.size), _fault(seal))

    def _seal_small(self, seal: Seal, data: bytes, partial: Partial) -> "Have | Future[Have]":
        self._forget(seal, partial)  # what came of it during the run
        if len(data) != seal.size or journals.damage(data, seal.sha256):
            return Have(0, damaged=True)
        return self._judge.conclude(seal.id, Blob(seal.sha256, seal.size), _fault(seal), data)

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
            return Chunk(self.parking.read(get))
        try:
            data = journals.read(self._source(get), get.offset, get.length)
        except FileNotFoundError:
            raise DamagedInTransfer(
                f"the coordinator has no {get.kind} {get.id[:12]}; run `benchfleet store check`"
            ) from None
        self._moved[int(get.id, 16) % LANES]["out"] += len(data)
        return Chunk(data)

    def _source(self, get: Get) -> Path | bytes:
        if get.kind == "blob":
            return self._store.blobs / get.id
        # A journal goes by its hash once it is sealed, and until then by its attempt.
        sealed = get.id if len(get.id) == 64 else queue.attempt(self._store, get.id)["journal"]
        return journals.source(self._store, sealed) if sealed else self._store.incoming / get.id
