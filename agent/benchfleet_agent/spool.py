"""The journals that this agent has not delivered yet, a folder to each attempt."""

import contextlib
import hashlib
import os
import shutil
from pathlib import Path
from typing import Any

from benchfleet_protocol import journal
from benchfleet_protocol.files import sync
from benchfleet_protocol.messages import Held, Seal

from . import host
from .outcome import Failure, mebibytes


def left_over(spool: Path) -> list[Held]:
    """The attempts of the agent's last life."""
    names = [folder.name.partition(".") for folder in sorted(spool.glob("*.*"))]
    return [Held(attempt, device, "upload") for attempt, _, device in names]


class Spooled:
    """One attempt's folder: its journal, and the `work` folder in which the runner runs."""

    def __init__(self, spool: Path, held: Held, limit: int) -> None:
        self._attempt = held.attempt
        self._folder = spool / f"{held.attempt}.{held.device}"
        self.path, self.work = self._folder / "journal", self._folder / "work"
        self._limit = self._room = limit
        self._size = 0
        self._hash = hashlib.sha256()

    def create(self, **attempt: Any) -> None:
        self.work.mkdir(parents=True)
        self.path.touch()
        self._room = int(shutil.disk_usage(self._folder).free * 0.9)  # a board with a full disk may not boot
        self.note("attempt", format=journal.FORMAT, attempt=self._attempt, boot=host.boot_id(), **attempt)
        for path in self.path, self._folder, self._folder.parent:
            sync(path)

    def note(self, kind: str, body: bytes = b"", **fields: Any) -> None:
        self.append(journal.encode({"kind": kind, **fields}, body))

    def append(self, record: bytes) -> None:
        if self._size + len(record) > self._limit:
            limit = mebibytes(self._limit)
            raise Failure("job", f"the journal is past the agent's spool_size of {limit}; collect less, or raise it")
        if self._size + len(record) > self._room:
            raise Failure("lab", f"the agent's disk is full: it had room for {mebibytes(self._room)} of journal")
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

    def synced_size(self) -> int:
        size = self._size
        sync(self.path)
        return size

    def finish(self, failure: Failure | None, rebooted: bool = False) -> Seal:
        """Ends the journal with its outcome. If the disk will not take that, the seal carries the news."""
        shutil.rmtree(self.work, ignore_errors=True)
        error = failure and {"fault": failure.fault, "message": str(failure)}
        try:
            self._write(journal.encode({"kind": "outcome", "error": error, "rebooted": rebooted}))
            sync(self.path)
        except OSError as problem:
            return self._seal(f"the agent could not write its journal: {problem.strerror}")
        return self._seal()

    def recover(self) -> Seal:
        """Keeps what is whole of a journal from the last life, and ends it if it had not ended."""
        boot, kind = host.boot_id(), ""
        try:
            self.path.touch()
            for record in journal.intact_records(self.path):
                kind, boot = record.header["kind"], record.header.get("boot", boot)
                self._hash.update(record.raw)
                self._size += len(record.raw)
            os.truncate(self.path, self._size)
            sync(self.path)
        except OSError as problem:
            return self.abandon(f"the agent could not read its journal: {problem.strerror}")
        if kind == "outcome":
            return self._seal()
        rebooted = boot != host.boot_id()
        return self.finish(
            Failure("lab", f"the {'host rebooted' if rebooted else 'agent restarted'} during the run"), rebooted
        )

    def abandon(self, why: str) -> Seal:
        """A seal for an empty journal, where the real one cannot be delivered."""
        return Seal("journal", self._attempt, 0, hashlib.sha256().hexdigest(), why)

    def _seal(self, fault: str | None = None) -> Seal:
        return Seal("journal", self._attempt, self._size, self._hash.hexdigest(), fault)

    def delete(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
