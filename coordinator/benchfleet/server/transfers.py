"""The coordinator's end of file transfer, and what follows a journal's seal. All of it stays off the bus loop."""

import hashlib
import os
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

from benchfleet_protocol import typed
from benchfleet_protocol.errors import AccessRefused, BadInput, LabError
from benchfleet_protocol.files import new_id
from benchfleet_protocol.messages import Blob, Chunk, Get, Have, Put, Seal
from benchfleet_protocol.requests import Reply
from benchfleet_protocol.transfer import MAX_CHUNK, DamagedInTransfer, Partial

from ..results import RunError
from ..store import jobs, journals, queue
from ..store.changes import JournalKept
from ..store.database import Store
from .access import Caller, check_attempt
from .core import Core
from .interpreter import Interpreter
from .pairs import sealing
from .settings import Settings
from .state import Sealed

LANES, ARRIVING = 4, 10_000
PARKED_S = 600.0
EMPTY = hashlib.sha256().hexdigest()


def _files(store: Store, attempt: dict[str, Any]) -> dict[str, str]:
    return {name: blob["sha256"] for name, blob in jobs.point_of(store, attempt["run"])["task"]["files"].items()}


def _fault(seal: Seal) -> RunError | None:
    return RunError("lab", seal.fault[:2000]) if seal.fault else None


class Transfers:
    def __init__(self, store: Store, core: Core, settings: Settings, interpreter: Interpreter) -> None:
        self._store, self._core, self._settings, self._interpreter = store, core, settings, interpreter
        self._lanes = [ThreadPoolExecutor(1) for _ in range(LANES)]
        self._syncers = [ThreadPoolExecutor(1) for _ in range(LANES)]
        self._judge = ThreadPoolExecutor(1)
        self._arriving: dict[str, Partial] = {}  # with their hashes so far
        self._parked: dict[str, tuple[IO[bytes], float]] = {}
        self._committing: dict[str, Future[Have]] = {}  # by attempt
        self._parking = threading.Lock()
        self._moved = [{"in": 0, "out": 0} for _ in range(LANES + 1)]  # one for each lane's thread, and the judge's
        self.last_read: dict[str, float] = {}  # by caller, to tell a backup that is slow from one that is dead

    def lane(self, id: str) -> ThreadPoolExecutor:
        """One thread has each file, so its chunks stay in order."""
        return self._lanes[int(id, 16) % LANES]

    def moved(self) -> dict[str, int]:
        return {direction: sum(lane[direction] for lane in self._moved) for direction in ("in", "out")}

    def close(self) -> None:
        self._interpreter.close()
        for executor in *self._lanes, *self._syncers, self._judge:
            executor.shutdown(cancel_futures=True)
        for file, _ in self._parked.values():
            file.close()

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

    def receive_seal(self, caller: Caller, seal: Seal) -> tuple[ThreadPoolExecutor, Callable[[], Any]]:
        """What to do with it, and on which thread."""
        if seal.kind == "journal" and seal.data and seal.size <= self._settings.journal_gib * 2**30:
            return self._judge, lambda: self._seal_small(caller, seal)
        return self.lane(seal.id), lambda: self._seal(caller, seal)

    def _seal_small(self, caller: Caller, seal: Seal) -> "Have | Future[Have]":
        assert seal.data
        check_attempt(caller, queue.attempt(self._store, seal.id)["device"])
        self._moved[LANES]["in"] += len(seal.data)
        self._arriving.pop(seal.id, None)
        (self._store.incoming / seal.id).unlink(missing_ok=True)
        if len(seal.data) != seal.size or journals.damage(seal.data, seal.sha256):
            return Have(0, damaged=True)
        return self._conclude(seal, Blob(seal.sha256, seal.size), _fault(seal), seal.data)

    def _seal(self, caller: Caller, seal: Seal) -> "Have | Future[Any]":
        partial = self._partial(caller, seal, seal.size)
        if partial is None:
            return Have(seal.size, sealed=True)
        self._arriving.pop(seal.id, None)
        if seal.data:
            partial.append(0, seal.data)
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
            return self._judge.submit(self._conclude, seal, empty, error)
        destination = self._store.journals / seal.sha256
        if destination.exists() and destination.stat().st_size == seal.size:
            partial.path.unlink(missing_ok=True)
        elif not (have := partial.seal(seal.size, seal.sha256, destination)).sealed:
            return have
        return self._judge.submit(self._conclude, seal, Blob(seal.sha256, seal.size), _fault(seal))

    def _interpret(self, path: Path | bytes, attempt: str) -> dict[str, Any]:
        return self._interpreter.interpret(path, attempt, self._settings.interpret_timeout_s)

    def interpret(self, path: Path, attempt: str) -> dict[str, Any]:
        """A journal that no agent brought, in its turn with those that they did."""
        return self._judge.submit(self._interpret, path, attempt).result()

    def _conclude(self, seal: Seal, journal: Blob, error: RunError | None, data: bytes = b"") -> "Have | Future[Have]":
        """Answers once the run's new state is durable, since the agent then deletes its copy.

        The next journal is interpreted meanwhile, so that many share a commit.
        """
        if repeated := self._committing.get(seal.id):
            return repeated
        attempt = queue.attempt(self._store, seal.id)
        if attempt["journal"] is not None:
            return Have(seal.size, sealed=True)
        result, rebooted, lost_input = None, False, False
        if error is None:
            result = self._interpret(data or self._store.journals / journal.sha256, seal.id)
            found, rebooted = result.pop("error"), result.pop("rebooted", False)
            error = found and typed.load(RunError, found)
            if result.pop("never_ran", False) and (blob := self._discard_damaged(attempt)):
                message = f"the coordinator's copy of {blob} is damaged or missing; submit again, which restores it"
                error, lost_input = RunError("lab", message), True
        sealed = Sealed(seal.id, attempt["job"], attempt["device"], journal, error, result, rebooted, lost_input)
        happen, kept = sealing(self._store, sealed, new_id), [JournalKept(journal.sha256, data)] if data else []
        committed = self._core.event(lambda scheduler, now: [*kept, *happen(scheduler, now)])
        answer = self._committing[seal.id] = Future()

        def tell(done: "Future[None]") -> None:
            del self._committing[seal.id]
            if failure := done.exception():
                answer.set_exception(failure)
            else:
                answer.set_result(Have(seal.size, sealed=True))

        committed.add_done_callback(tell)
        return answer

    def _discard_damaged(self, attempt: dict[str, Any]) -> str | None:
        """An agent that could not get a run's files may not be to blame. Returns the name of one that is."""
        for name, blob in _files(self._store, attempt).items():
            if journals.damage(path := self._store.blobs / blob, blob):
                path.unlink(missing_ok=True)
                return name
        return None

    def get(self, caller: Caller, get: Get) -> Chunk:
        if get.offset < 0 or not 0 <= get.length <= MAX_CHUNK:
            raise BadInput(f"a chunk has up to {MAX_CHUNK} bytes")
        if caller.role == "agent":
            attempt = queue.attempt(self._store, get.attempt or "")
            check_attempt(caller, attempt["device"])
            if attempt["journal"] or get.id not in _files(self._store, attempt).values():
                raise AccessRefused("the blob belongs to no open attempt of this agent")
        self.last_read[caller.name] = time.monotonic()
        if get.kind == "parked":
            with self._parking:
                if get.id not in self._parked:
                    raise LabError("the coordinator no longer has this answer; ask again")
                file = self._parked[get.id][0]
                self._parked[get.id] = file, time.monotonic()
                return Chunk(os.pread(file.fileno(), get.length, get.offset))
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

    def reply(self, text: str) -> Reply:
        if len(text) <= MAX_CHUNK:
            return Reply(text)
        file = tempfile.TemporaryFile()  # noqa: SIM115
        file.write(text.encode())
        file.flush()
        return Reply(parked=self.park(file), size=len(text))

    def park(self, file: IO[bytes]) -> str:
        with self._parking:
            for id, (old, used) in list(self._parked.items()):
                if time.monotonic() - used > PARKED_S or len(self._parked) > 200:
                    old.close()
                    del self._parked[id]
            self._parked[id := new_id()] = file, time.monotonic()
        return id
