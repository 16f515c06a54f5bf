"""The journals that this agent has not delivered yet, a folder to each attempt."""

import contextlib
import hashlib
import os
import re
import shutil
import time
from pathlib import Path
from typing import Any

from benchfleet_protocol import journal
from benchfleet_protocol.messages import DEVICE_PATTERN, ID_PATTERN, AttemptStatus, CommitUpload
from benchfleet_protocol.util import scratch
from benchfleet_protocol.util.files import sync
from benchfleet_runner.faults import Fault, NoRoom

from .disk import USABLE_SHARE, format_mebibytes
from .sensors import host

KEPT_START = 128 << 10  # the bytes that `truncate` keeps


def undelivered_attempts(spool: Path) -> list[AttemptStatus]:
    """Lists the attempts that an earlier session left. Whatever else is in the spool is not ours, and is left alone."""
    names = (
        re.fullmatch(rf"({ID_PATTERN})\.({DEVICE_PATTERN})", path.name) for path in spool.iterdir() if path.is_dir()
    )
    return sorted(
        (AttemptStatus(name[1], name[2], "upload") for name in names if name), key=lambda status: status.attempt
    )


class JournalWriter:
    """One attempt's folder: its journal, and the `work` folder in which the runner runs."""

    def __init__(self, spool: Path, status: AttemptStatus, limit: int) -> None:
        self._attempt = status.attempt
        self._began: float | None = None  # on the monotonic clock, if that was in this session
        self._folder = spool / f"{status.attempt}.{status.device}"
        self.path, self.work = self._folder / "journal", self._folder / "work"
        self._limit = self._room = limit
        self._shares = 1
        self._size = 0
        self._succeeded = False
        self._hash = hashlib.sha256()
        self._start = 0, self._hash.copy()  # the size and hash of its first records

    def create(self, **attempt: Any) -> None:
        """Makes the folder, and starts the journal with an `attempt` record of these fields."""
        self._began = time.monotonic()
        self.work.mkdir(parents=True)
        self.path.touch()
        self.note("attempt", format=journal.FORMAT, attempt=self._attempt, boot=host.boot_id(), **attempt)
        for path in self.path, self._folder, self._folder.parent:
            sync(path)

    def measure_room(self, shares: int = 1) -> None:
        """Limits the journal to most of the space that is free now, or to one of so many equal shares of that."""
        self._shares = shares
        self._room = self._size + int(shutil.disk_usage(self._folder).free * USABLE_SHARE / shares)

    def note(self, kind: str, body: bytes = b"", **fields: Any) -> None:
        """Appends a record that the agent makes itself."""
        self.append(journal.encode({"kind": kind, **fields}, body))

    def append(self, record: bytes) -> None:
        """Appends an encoded record. Raises a Fault if it is past the spool's limit or the disk's room."""
        if self._size + len(record) > self._limit:
            limit = format_mebibytes(self._limit)
            raise Fault(f"the journal is past the agent's spool_size of {limit}; collect less, or raise it")
        if self._size + len(record) > self._room:
            message = f"the journal needs more than the {format_mebibytes(self._room)} that the agent has room for"
            shared = f' in each of {self._shares} runs at once; with isolation = "host" a run has all the room'
            raise NoRoom(message + shared * (self._shares > 1))
        self._write(record)

    def _write(self, record: bytes) -> None:
        try:
            with self.path.open("ab") as file:
                file.write(record)
        except OSError:
            with contextlib.suppress(OSError):
                os.truncate(self.path, self._size)
            raise
        self._hash.update(record)
        self._size += len(record)
        if self._size <= KEPT_START or not self._start[0]:
            self._start = self._size, self._hash.copy()

    def truncate(self) -> None:
        """Keeps only the first records. A journal that did not fit is no result, and would fill the next disk too."""
        if self._size > self._start[0]:
            os.truncate(self.path, self._start[0])
            self._size, self._hash = self._start[0], self._start[1].copy()

    def synced_size(self) -> int:
        """Flushes the journal to the disk, and returns a size up to which it is durable."""
        size = self._size
        sync(self.path)
        return size

    def finish(self, failure: Fault | None, rebooted: bool = False) -> CommitUpload:
        """Ends the journal with its outcome. If the disk will not take that, the returned message reports the fault."""
        scratch.remove(self.work)
        error = failure and {"fault": failure.fault, "message": str(failure)}
        blame = {"device_at_fault": False} if failure and not failure.device_at_fault else {}
        took = {} if self._began is None else {"elapsed_s": round(time.monotonic() - self._began, 6)}
        try:
            self._write(journal.encode({"kind": "outcome", "error": error, "rebooted": rebooted, **blame, **took}))
            sync(self.path)
        except OSError as problem:
            return self._commit_message(f"the agent could not write its journal: {problem.strerror}")
        self._succeeded = not failure
        return self._commit_message()

    def recover(self) -> CommitUpload:
        """Keeps the intact records of a journal from an earlier session, and ends it if it had not ended."""
        boot = host.boot_id()
        kind = ""
        try:
            for record in journal.intact_records(self.path):
                kind, boot = record.header["kind"], record.header.get("boot", boot)
                self._succeeded = kind == "outcome" and not record.header.get("error")
                self._hash.update(record.raw)
                self._size += len(record.raw)
            if kind == "outcome":  # nothing is written, so a disk that has turned read-only costs no result
                return self._commit_message()
            os.truncate(self.path, self._size)
        except FileNotFoundError:
            pass  # the agent died before it made the journal
        except OSError as problem:
            return self.abandon(f"the agent could not read its journal: {problem.strerror}")
        rebooted = boot != host.boot_id()
        return self.finish(
            Fault(f"the {'host rebooted' if rebooted else 'agent restarted'} during the run", "lab"), rebooted
        )

    def abandon(self, reason: str) -> CommitUpload:
        """Returns the message that commits an empty journal, for when the real one cannot be delivered."""
        return CommitUpload("journal", self._attempt, 0, hashlib.sha256().hexdigest(), reason)

    def _commit_message(self, fault: str | None = None) -> CommitUpload:
        return CommitUpload("journal", self._attempt, self._size, self._hash.hexdigest(), fault)

    def set_aside(self) -> Path | None:
        """Keeps a result that the coordinator has no place for, under the name that it would have in a store."""
        if self._succeeded:
            with contextlib.suppress(OSError):
                (folder := self._folder.parent.with_name("refused")).mkdir(exist_ok=True)
                return self.path.replace(folder / self._hash.hexdigest())
        return None

    def delete(self) -> bool:
        """Removes the folder, and returns whether it is gone."""
        scratch.remove(self._folder)
        return not self._folder.exists()
