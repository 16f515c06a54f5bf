"""`store check`, `store backup` and `store gc`, while the coordinator goes on serving."""

import contextlib
import threading
import time
from typing import Any

from benchfleet_protocol.errors import LabError
from benchfleet_protocol.files import new_id
from benchfleet_protocol.requests import Backup, CheckStore, Collect

from ..store import upkeep
from ..store.database import Store
from .access import Caller
from .config import FILE, KEY_FILE
from .core import Core
from .parking import PARKED_S
from .transfers import Transfers


class Caretaker:
    def __init__(self, store: Store, core: Core, transfers: Transfers, jobs: threading.Lock) -> None:
        self._store, self._core, self._transfers, self._jobs = store, core, transfers, jobs
        self._turn = threading.Lock()
        self._backups: dict[str, str] = {}  # who is making each

    def answer(self, caller: Caller, request: CheckStore | Backup | Collect) -> Any:
        with self._turn:
            if isinstance(request, CheckStore):
                return upkeep.check(self._store)
            if isinstance(request, Collect):
                return self._collect(request)
            return self._backups.pop(request.id, None) if request.done else self._start_backup(caller, request.id)

    def _start_backup(self, caller: Caller, id: str) -> dict[str, Any]:
        home, path = self._store.home, self._store.incoming / new_id()
        try:
            files = upkeep.snapshot(self._store, path)
            index = {"size": path.stat().st_size, "id": self._transfers.parking.park(path.open("rb"))}
        finally:
            path.unlink(missing_ok=True)
        self._backups[id], self._transfers.last_read[caller.name] = caller.name, time.monotonic()
        texts = {name: (home / name).read_bytes().hex() for name in (KEY_FILE, FILE) if (home / name).exists()}
        return {"index": index, "files": files, "small": texts}

    def _collect(self, request: Collect) -> dict[str, Any]:
        store, now = self._store, time.time()
        backing_up = [
            who for who in self._backups.values() if time.monotonic() - self._transfers.last_read[who] < PARKED_S
        ]
        if request.delete and backing_up:
            raise LabError(f"{backing_up[0]} is making a backup; collect when it has ended")
        jobs_before = 0.0 if request.jobs_older_s is None else now - request.jobs_older_s
        with self._jobs:
            garbage = upkeep.find_garbage(store, now - request.dumps_older_s, jobs_before, now)
            loose = [path for path in garbage.files if path.parent != store.journals and path.exists()]
            loose_bytes = sum(path.stat().st_size for path in loose)
            if request.delete:
                trimmed = {}
                for attempt, journal in garbage.trim:
                    with contextlib.suppress(ValueError):  # a damaged journal stays as it is, for `check` to report
                        trimmed[attempt] = upkeep.without_dumps(store, journal)
                self._core.write(lambda: upkeep.forget(store, garbage, trimmed, now))
                upkeep.delete_files(store, garbage)
        total = loose_bytes + sum(job["bytes"] for job in garbage.jobs)
        return {"deleted": request.delete, "jobs": garbage.jobs, "blobs": len(loose), "bytes": total}
