"""The commands under `store`, while the coordinator goes on serving; and the upkeep that needs no command."""

import threading
import time
from typing import Any

from benchfleet_protocol.errors import LabError
from benchfleet_protocol.requests import Backup, CheckStore, CollectGarbage, Rebuild
from benchfleet_protocol.util import scratch
from benchfleet_protocol.util.logs import Log

from ..store import disk, garbage, maintenance, queue
from ..store.database import INDEX, Store
from .access import Caller
from .config import FILE, KEY_FILE
from .gc import Collector
from .ingest.ingester import ResultIngester
from .ingest.transfers import Transfers
from .large_replies import REPLY_KEPT_S
from .rebuild import rebuild_index
from .scheduling.durable import DurableScheduler

TIDY_EVERY_S, LONGEST_PAUSE_S = 30.0, 6 * 3600.0


def tidy(store: Store) -> None:
    """Deletes what killed processes left half written, and tops up the reserve. The caller holds the home's lock."""
    for folder in store.home, store.home / "cache":
        scratch.sweep(folder)
    if any(store.incoming.glob("*")):
        for path in garbage.stalled_transfers(store, time.time()):
            scratch.remove(path)
    store.fill_reserve()


class Maintenance:
    def __init__(
        self, store: Store, core: DurableScheduler, transfers: Transfers, ingester: ResultIngester, jobs: threading.Lock
    ) -> None:
        self._store, self._core, self._transfers, self._ingester, self._jobs = store, core, transfers, ingester, jobs
        self._turn = threading.Lock()
        self._backups: dict[str, tuple[str, str]] = {}  # who is making each, and the id of its parked index

    def answer(self, caller: Caller, request: CheckStore | Backup | CollectGarbage | Rebuild) -> Any:
        with self._turn:
            match request:
                case CheckStore():
                    return maintenance.check(self._store)
                case CollectGarbage():
                    return self._collect(request)
                case Rebuild():
                    return rebuild_index(self._store, self._core, self._ingester.workers, caller.name)
            return self._end_backup(request.id) if request.done else self._start_backup(caller, request.id)

    def keep_tidy(self, stop: threading.Event, log: Log) -> None:
        """Tidies until `stop` is set. Journals that could not be read are tried again, ever less often."""
        pause_s, read_at = TIDY_EVERY_S, 0.0
        while not stop.is_set():
            try:
                with self._turn:
                    tidy(self._store)
                self._transfers.large_replies.expire()
                if time.monotonic() >= read_at:
                    self._ingester.read_again()
                    pause_s = min(2 * pause_s, LONGEST_PAUSE_S) if queue.unread(self._store) else TIDY_EVERY_S
                    read_at = time.monotonic() + pause_s
            except Exception as error:
                if not stop.is_set():
                    log.error("upkeep failed", reason=str(error))
            stop.wait(TIDY_EVERY_S)

    def _start_backup(self, caller: Caller, id: str) -> dict[str, Any]:
        home = self._store.home
        cramped = self._store.read_only or disk.room(home) < 2 * (home / INDEX).stat().st_size
        with scratch.folder(None if cramped else home) as folder:
            files = maintenance.snapshot(self._store, path := folder / INDEX)
            parked = self._transfers.large_replies.add(path.open("rb"))
            index = {"size": path.stat().st_size, "id": parked}
        self._backups[id], self._transfers.last_read[caller.name] = (caller.name, parked), time.monotonic()
        texts = {name: (home / name).read_bytes().hex() for name in (KEY_FILE, FILE) if (home / name).exists()}
        return {"index": index, "files": files, "small": texts}

    def _end_backup(self, id: str) -> None:
        if backup := self._backups.pop(id, None):
            self._transfers.large_replies.drop(backup[1])

    def _collect(self, request: CollectGarbage) -> dict[str, Any]:
        backing_up = [
            who for who, _ in self._backups.values() if time.monotonic() - self._transfers.last_read[who] < REPLY_KEPT_S
        ]
        if request.delete and backing_up:
            raise LabError(f"{backing_up[0]} is making a backup; collect when it has ended")
        return Collector(self._store, self._core, self._jobs).collect(request)
