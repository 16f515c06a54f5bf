"""The client's part of backing up, cleaning and rebuilding a store."""

import hashlib
from dataclasses import replace
from pathlib import Path

from benchfleet_protocol.errors import BadInput, LabError
from benchfleet_protocol.messages import Get
from benchfleet_protocol.requests import Backup, CheckStore, CollectGarbage, Rebuild
from benchfleet_protocol.util import scratch
from benchfleet_protocol.util.files import hash_file, new_id, replacing

from ..results.store import GarbageReport, StoreBackup, StoreCheck, StoreRebuild
from ..server.config import FILE, KEY_FILE
from ..server.replies import Snapshot
from ..store import disk
from ..store.database import INDEX
from ..store.rebuild import set_aside_if_damaged
from ..transport.connection import SLOW_S, Connection, Need

BACKUP_MARKER = "benchfleet-backup"


def check(connection: Connection) -> StoreCheck:
    return connection.fetch(CheckStore(), StoreCheck, Need.READ, SLOW_S)


def collect_garbage(connection: Connection, request: CollectGarbage) -> GarbageReport:
    """Frees space. On a full disk it first releases the reserve, without which no coordinator could start."""
    if request.delete and connection.runs_locally and disk.is_full(connection.home.path):
        disk.release_reserve(connection.home.path)
    return connection.fetch(request, GarbageReport, Need.CONTROL if request.delete else Need.READ, SLOW_S)


def rebuild(connection: Connection) -> StoreRebuild:
    """Rebuilds the index. A damaged one is first set aside, since no coordinator could start on it."""
    damaged_index = None
    if connection.runs_locally and (lock := connection.home.lock()):
        with lock:
            damaged_index = set_aside_if_damaged(connection.home.path)
    rebuilt = connection.fetch(Rebuild(), StoreRebuild, Need.CONTROL, SLOW_S)
    return replace(rebuilt, damaged_index=str(damaged_index) if damaged_index else None)


def back_up(connection: Connection, folder: Path) -> StoreBackup:
    """Copies the store into a folder that is itself a home.

    Into an earlier backup, only new files are copied. The index goes last, so a backup is never half new.
    """
    in_use = (folder / "lock").exists()
    if in_use or (folder.exists() and any(folder.iterdir()) and not (folder / BACKUP_MARKER).is_file()):
        problem = "in use as a home" if in_use else "neither empty nor a backup"
        raise BadInput(f"{folder} is {problem}; choose another folder", "conflict")
    id, problems = new_id(), []
    snapshot = connection.fetch(Backup(id), Snapshot, Need.CONTROL, SLOW_S)
    draft, copied_bytes = folder / f"{INDEX}.new", snapshot.index.size
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / BACKUP_MARKER).touch()
        for swept in folder, folder / "blobs", folder / "journals":
            scratch.sweep(swept)
        with replacing(draft, 0o600) as file:
            file.writelines(connection.download(Get("parked", snapshot.index.id, 0, snapshot.index.size)))
        for stored in snapshot.files:
            path = folder / ("blobs" if stored.kind == "blob" else "journals") / Path(stored.id).name
            if path.exists() and hash_file(path) == stored.id:
                continue
            if stored.size is not None and _copy(connection, Get(stored.kind, stored.id, 0, stored.size), path):
                copied_bytes += stored.size
            else:
                problems.append(f"{stored.kind} {stored.id} is missing or damaged in the store")
        for name in snapshot.small.keys() & {FILE, KEY_FILE}:
            with replacing(folder / name, 0o600) as file:
                file.write(bytes.fromhex(snapshot.small[name]))
        draft.replace(folder / INDEX)
    finally:
        scratch.remove(draft)
        connection.try_once(Backup(id, done=True))
    if problems:
        message = f"the backup lacks {len(problems)} files: {problems[0]}\nRun `benchfleet store check`."
        raise LabError(message, "damaged")
    return StoreBackup(str(folder), len(snapshot.files), copied_bytes)


def _copy(connection: Connection, get: Get, path: Path) -> bool:
    """Downloads a file, and tells whether it has the hash that names it."""
    digest = hashlib.sha256()
    with replacing(path) as file:
        for data in connection.download(get):
            digest.update(data)
            file.write(data)
    return digest.hexdigest() == get.id
