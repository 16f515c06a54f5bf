"""The coordinator's end of file transfer. All of it stays off the bus loop."""

import hashlib
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from benchfleet_protocol.errors import AccessRefused, BadInput
from benchfleet_protocol.messages import Blob, Chunk, Get, Have, Put, Seal
from benchfleet_protocol.transfer import MAX_CHUNK, DamagedInTransfer, Partial

from ..results import RunError
from ..store import journals, queue
from ..store.database import Store
from .access import Caller, check_attempt
from .judge import Judge, files_of
from .parking import Parking
from .settings import Settings

LANES, ARRIVING = 4, 10_000
EMPTY = hashlib.sha256().hexdigest()


def _fault(seal: Seal) -> RunError | None:
    return RunError("lab", seal.fault[:2000]) if seal.fault else None


class Transfers:
    def __init__(self, store: Store, settings: Settings, judge: Judge) -> None:
        self._store, self._settings, self._judge = store, settings, judge
        self._lanes = [ThreadPoolExecutor(1) for _ in range(LANES)]
        self._syncers = [ThreadPoolExecutor(1) for _ in range(LANES)]
        self._arriving: dict[str, Partial] = {}  # so that their folder is synced only once
        self.parking = Parking()
        self._moved = [{"in": 0, "out": 0} for _ in range(LANES)]  # each is counted by its lane's thread alone
        self.last_read: dict[str, float] = {}  # by caller, to tell a backup that is slow from one that is dead

    def lane(self, id: str) -> ThreadPoolExecutor:
        """One thread has each file, so its chunks stay in order."""
        return self._lanes[int(id, 16) % LANES]

    def moved(self) -> dict[str, int]:
        return {direction: sum(lane[direction] for lane in self._moved) for direction in ("in", "out")}

    def close(self) -> None:
        for executor in *self._lanes, *self._syncers:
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
            done = (self._store.blobs / message.id).exists()
        if size < 0 or (size > limit_gib * 2**30 and not (isinstance(message, Seal) and message.kind == "journal")):
            raise BadInput(
                f"a {message.kind} of {size:,} bytes is past the coordinator's {message.kind}_gib of {limit_gib:g}"
            )
        return None if done else self._arriving.get(message.id) or Partial(self._store.incoming / message.id)

    def put(self, caller: Caller, put: Put) -> "Have | Future[Have]":
        partial = self._partial(caller, put, put.offset + len(put.data))
        if partial is None:
            return Have(put.offset + len(put.data), sealed=True)
        partial.append(put.offset, put.data)
        self._moved[int(put.id, 16) % LANES]["in"] += len(put.data)
        if len(self._arriving) < ARRIVING:
            self._arriving[put.id] = partial
        # Apart from the lane, so that one sync covers the chunks that come meanwhile.
        return self._syncers[int(put.id, 16) % LANES].submit(lambda: Have(partial.synced_size()))

    def seal(self, caller: Caller, seal: Seal) -> "Have | Future[Have]":
        partial = self._partial(caller, seal, seal.size)
        if partial is None:
            return Have(seal.size, sealed=True)
        if seal.data:
            self._moved[int(seal.id, 16) % LANES]["in"] += len(seal.data)
            if seal.kind == "journal" and seal.size <= self._settings.journal_gib * 2**30:
                return self._seal_small(seal, seal.data, partial)
            partial.append(0, seal.data)
        if partial.size >= seal.size:
            self._arriving.pop(seal.id, None)
        if seal.kind == "blob":
            return partial.seal(seal.size, seal.sha256, self._store.blobs / seal.sha256)
        if seal.size > self._settings.journal_gib * 2**30:
            partial.path.unlink(missing_ok=True)
            error = RunError(
                "job",
                f"the journal is past the coordinator's journal_gib of {self._settings.journal_gib:g}; collect less",
            )
            empty = Blob(EMPTY, 0)
            (self._store.journals / EMPTY).touch()
            return self._judge.conclude(seal.id, empty, error)
        destination = self._store.journals / seal.sha256
        if destination.exists() and destination.stat().st_size == seal.size:
            partial.path.unlink(missing_ok=True)
        elif not (have := partial.seal(seal.size, seal.sha256, destination)).sealed:
            return have
        return self._judge.conclude(seal.id, Blob(seal.sha256, seal.size), _fault(seal))

    def _seal_small(self, seal: Seal, data: bytes, partial: Partial) -> "Have | Future[Have]":
        self._arriving.pop(seal.id, None)
        partial.path.unlink(missing_ok=True)  # what came of it during the run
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
