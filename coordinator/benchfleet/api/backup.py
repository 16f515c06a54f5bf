"""Copies a coordinator's store into a folder that is itself a home."""

import hashlib
from pathlib import Path
from typing import Any

from benchfleet_protocol.errors import BadInput, LabError
from benchfleet_protocol.messages import Get
from benchfleet_protocol.requests import Backup
from benchfleet_protocol.util import scratch
from benchfleet_protocol.util.files import hash_file, new_id, replacing

from ..server.config import FILE, KEY_FILE
from ..store.database import INDEX
from ..transport.connection import SLOW_S, Connection, Need

MARKER = "benchfleet-backup"


def back_up(connection: Connection, folder: Path) -> dict[str, Any]:
    """Into an earlier backup, only new files are copied. The index goes last, so a backup is never half new."""
    in_use = (folder / "lock").exists()
    if in_use or (folder.exists() and any(folder.iterdir()) and not (folder / MARKER).is_file()):
        raise BadInput(
            f"{folder} is {'in use as a home' if in_use else 'neither empty nor a backup'}; choose another folder"
        )
    id, copied, problems = new_id(), 0, []
    snapshot = connection.call(Backup(id), Need.CONTROL, SLOW_S)
    draft = folder / f"{INDEX}.new"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / MARKER).touch()
        for each in folder, folder / "blobs", folder / "journals":
            scratch.sweep(each)
        with replacing(draft, 0o600) as file:
            file.writelines(connection.download(Get("parked", snapshot["index"]["id"], 0, snapshot["index"]["size"])))
        for each in snapshot["files"]:
            path = folder / ("blobs" if each["kind"] == "blob" else "journals") / Path(each["id"]).name
            if path.exists() and hash_file(path) == each["id"]:
                continue
            if each["size"] is not None and _copy(connection, Get(each["kind"], each["id"], 0, each["size"]), path):
                copied += each["size"]
            else:
                problems.append(f"{each['kind']} {each['id']} is missing or damaged in the store")
        for name in snapshot["small"].keys() & {FILE, KEY_FILE}:
            with replacing(folder / name, 0o600) as file:
                file.write(bytes.fromhex(snapshot["small"][name]))
        draft.replace(folder / INDEX)
    finally:
        scratch.remove(draft)
        connection.try_once(Backup(id, done=True))
    if problems:
        raise LabError(f"the backup lacks {len(problems)} files: {problems[0]}\nRun `benchfleet store check`.")
    return {"path": str(folder), "files": len(snapshot["files"]), "copied_bytes": copied + snapshot["index"]["size"]}


def _copy(connection: Connection, get: Get, path: Path) -> bool:
    digest = hashlib.sha256()
    with replacing(path) as file:
        for data in connection.download(get):
            digest.update(data)
            file.write(data)
    return digest.hexdigest() == get.id
