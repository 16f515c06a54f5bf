"""Handles the commands under `store` while the coordinator goes on serving, and the upkeep that needs no command."""

import threading
import time
from typing import Any, NamedTuple

from benchfleet_protocol.errors import LabError
from benchfleet_protocol.requests import Backup, CheckStore, CollectGarbage, Rebuild
from benchfleet_protocol.util import scratch
from benchfleet_protocol.util.logs import Log

from ..results.store import GarbageReport
from ..store import disk, garbage, maintenance, queue
from ..store.database import INDEX, Store
from .access import Caller
from .config import FILE, KEY_FILE
from .gc import Collector
from .large_replies import REPLY_KEPT_S
from .rebuild import rebuild_index
from .replies import BackupFile, Snapshot, SpooledFile
from .services import Services

TIDY_EVERY_S = 30.0
LONGEST_PAUSE_S = 6 * 3600.0  # between tries of a journal that could not be read


def tidy(store: Store) -> None:
    """Deletes what killed processes left half written, and tops up the reserve. The caller holds the home's lock."""
    for folder in store.home, store.home / "cache":
        scratch.sweep(folder)
    if any(store.incoming.glob("*")):
        for path in garbage.stalled_transfers(store, time.time()):
            scratch.remove(path)
    store.fill_reserve()


class _Backup(NamedTuple):
    by: str
    spool_id: str  # of its copy of the index


class Maintenance:
    """Handles the `store` commands, one at a time."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._store = services.store
        self._transfers = services.transfers
        self._lock = threading.Lock()
        self._backups: dict[str, _Backup] = {}  # those under way

    def handle(self, caller: Caller, request: CheckStore | Backup | CollectGarbage | Rebuild) -> Any:
        with self._lock:
            match request:
                case CheckStore():
                    return maintenance.check(self._store).to_dict()
                case CollectGarbage():
                    return self._collect(caller, request).to_dict()
                case Rebuild():
                    workers = self._services.ingester.workers
                    return rebuild_index(self._store, self._services.durable, workers, caller.name).to_dict()
            return self._end_backup(request.id) if request.done else self._start_backup(caller, request.id)

    def keep_tidy(self, stop: threading.Event, log: Log) -> None:
        """Tidies until `stop` is set. Journals that could not be read are tried again, ever less often."""
        pause_s = TIDY_EVERY_S
        read_at = 0.0
        while not stop.is_set():
            try:
                with self._lock:
                    tidy(self._store)
                self._transfers.large_replies.expire()
                if time.monotonic() >= read_at:
                    self._services.ingester.read_again()
                    pause_s = min(2 * pause_s, LONGEST_PAUSE_S) if queue.unread(self._store) else TIDY_EVERY_S
                    read_at = time.monotonic() + pause_s
            except Exception as error:
                if not stop.is_set():
                    log.error("upkeep failed", reason=str(error))
            stop.wait(TIDY_EVERY_S)

    def _start_backup(self, caller: Caller, id: str) -> Snapshot:
        """Copies the index into the reply spool, and lists the files that go with it."""
        home = self._store.home
        no_room = self._store.read_only or disk.room(home) < 2 * (home / INDEX).stat().st_size
        with scratch.folder(None if no_room else home) as folder:
            paths = maintenance.snapshot(self._store, copy := folder / INDEX)
            index = SpooledFile(self._transfers.large_replies.add(copy.open("rb")), copy.stat().st_size)
        files = [
            BackupFile(kind, path.name, path.stat().st_size if path.exists() else None)
            for kind in paths
            for path in paths[kind]
        ]
        self._backups[id] = _Backup(caller.name, index.id)
        self._transfers.last_read[caller.name] = time.monotonic()
        small = {name: (home / name).read_bytes().hex() for name in (KEY_FILE, FILE) if (home / name).exists()}
        return Snapshot(index, files, small)

    def _end_backup(self, id: str) -> None:
        if backup := self._backups.pop(id, None):
            self._transfers.large_replies.drop(backup.spool_id)

    def _collect(self, caller: Caller, request: CollectGarbage) -> GarbageReport:
        backing_up = [
            name
            for name, _ in self._backups.values()
            if time.monotonic() - self._transfers.last_read[name] < REPLY_KEPT_S
        ]
        if request.delete and backing_up:
            raise LabError(f"{backing_up[0]} is making a backup; collect when it has ended", "conflict")
        return Collector(self._store, self._services.durable, self._services.jobs_lock, caller.name).collect(request)
