"""Finds the coordinator, or starts one, and carries requests to it through outages."""

import contextlib
import enum
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from benchfleet_protocol.errors import BadInput, BenchfleetError, Unreachable
from benchfleet_protocol.keys import Credential
from benchfleet_protocol.link import ANSWER_S, Link
from benchfleet_protocol.messages import Blob, CommitUpload, Get, Message, Put, UploadAck
from benchfleet_protocol.requests import Reply
from benchfleet_protocol.transfer import DamagedInTransfer, Delivery, download
from benchfleet_protocol.util import scratch
from benchfleet_protocol.util.files import hash_file
from benchfleet_protocol.util.units import parse_duration

from ..server.ingest.worker_process import WorkerProcess
from . import embedded
from .home import Home

T = TypeVar("T")

SLOW_S = 6 * 3600.0  # for requests that read the whole store


class Need(enum.IntEnum):
    """What a request needs when no coordinator is serving."""

    READ = 0  # the store alone, so it never waits
    CONTROL = 1  # a scheduler: another command's will do
    MEASURE = 2  # an agent of our own


class Connection:
    def __init__(self, home: Home, local: bool, notify: Callable[[str], None], patience_s: float | None = None) -> None:
        self.home, self.local, self.notify = home, local, notify
        self._login = None if local else home.login()
        self.served = False  # by `benchfleet serve` on this home: once seen, there is no falling back from it
        self._need: Need | None = None
        self._borrowed = False  # another command's embedded coordinator, which may end at any time
        self._credential = Credential("")
        self._link: Link | None = None
        self._reached = self._told_of_wait = False
        self._embedded = contextlib.ExitStack()
        self._interpreter = WorkerProcess()  # for the next embedded coordinator
        try:
            usual_s = parse_duration(os.environ.get("BENCHFLEET_PATIENCE") or "5m")
        except ValueError as error:
            raise BadInput(f"BENCHFLEET_PATIENCE: {error}") from None
        self._patience_s = usual_s if patience_s is None else patience_s

    @property
    def runs_locally(self) -> bool:
        """Whether jobs go to this machine, rather than to a fleet."""
        if not (self._login or self.served) and (self._need is None or self._borrowed):
            self.served = bool((serving := self.home.serving()) and serving.fleet)
        return self.local or not (self._login or self.served)

    def expect_to_measure(self) -> None:
        """Lets an embedded coordinator's worker load while the spec is prepared, not while it is measured."""
        if self._need != Need.MEASURE and self.runs_locally and not self.served:
            self._interpreter.start()

    def close(self) -> None:
        self._disconnect()
        self._interpreter.close()
        self._interpreter = WorkerProcess()

    def _disconnect(self) -> None:
        self._drop_link()
        self._need = None
        self._embedded.close()

    def _drop_link(self) -> None:
        if self._link:
            self._link.close()
        self._link = None

    def _waiting(self) -> None:
        if not self._told_of_wait:
            self.notify("Another benchfleet command is measuring on this machine; waiting for it to end.")
        self._told_of_wait = True

    def _open(self, need: Need) -> None:
        self._disconnect()
        self._credential = self._login or Credential(self._endpoint(need))
        self._need = need

    def _endpoint(self, need: Need) -> str:
        self._borrowed = False
        while True:
            serving = self.home.serving()
            if serving and serving.fleet:
                self.served, endpoint = True, serving.endpoint
            elif self.served:
                raise Unreachable(f"the coordinator that served {self.home.path} has stopped")
            elif need == Need.READ or (need == Need.CONTROL and self.home.read_only):
                return self._embedded.enter_context(embedded.coordinator(self.home, None, WorkerProcess()))
            elif serving and need == Need.CONTROL:
                self._borrowed = True
                return serving.endpoint
            elif lock := self.home.lock():
                endpoint = self._embedded.enter_context(embedded.coordinator(self.home, lock, self._interpreter))
                self._interpreter = WorkerProcess()
            else:
                self._waiting()
                time.sleep(0.1)
                continue
            if not self.served or (self.local and need == Need.MEASURE):
                self._embedded.enter_context(embedded.agent(self.home, endpoint, self._waiting))
            return endpoint

    def _persist(self, need: Need, work: Callable[[Link], T]) -> T:
        """Does `work`, which must be safe to repeat. A coordinator that was never reached is not waited for."""
        lost: float | None = None
        while True:
            try:
                if self._need is None or self._need < need:
                    self._open(need)
                self._link = self._link or Link(self._credential)
                self._reached = True
                return work(self._link)
            except Unreachable as error:
                if self._link and self._link.answered:
                    lost = None  # this is a new outage
                self._drop_link()
                if lost is None and self._reached and not self._borrowed:
                    self.notify(f"{error}; trying again for {self._patience_s:g} s")
                lost = lost or time.monotonic()
                if not (self._reached or self._borrowed) or time.monotonic() - lost > self._patience_s:
                    raise
                if self.served or self._borrowed:
                    self._need = None  # the endpoint changes with each start
                time.sleep(min(0.05 + (time.monotonic() - lost) / 4, 3))

    def call(self, request: Message, need: Need = Need.READ, timeout_s: float = 3 * ANSWER_S) -> Any:
        def ask(link: Link) -> Any:
            reply = link.call(request, Reply, timeout_s)
            return json.loads(
                b"".join(download(link, Get("parked", reply.spool_id, 0, reply.size))) if reply.spool_id else reply.json
            )

        return self._persist(need, ask)

    def try_once(self, request: Message) -> None:
        """On the way out, when there is no time to reconnect."""
        if self._link:
            with contextlib.suppress(BenchfleetError):
                self._link.call(request, Reply, timeout_s=5)

    def admit(self, size: int) -> None:
        """Raises if a blob of this size would be refused. An empty piece at its end is enough to ask."""
        self._persist(Need.MEASURE, lambda link: link.call(Put("blob", "0" * 64, size, b""), UploadAck))

    def upload(self, blob: Blob, path: Path) -> None:
        try:
            self._persist(
                Need.MEASURE, Delivery(CommitUpload("blob", blob.sha256, blob.size, blob.sha256), path).complete
            )
        except DamagedInTransfer:
            raise BadInput(f"{path} changed while it was being sent; submit again once it is written") from None

    def upload_bytes(self, pieces: Iterable[bytes]) -> Blob:
        with scratch.folder() as folder:
            with (path := folder / "blob").open("wb") as file:
                file.writelines(pieces)
            self.upload(blob := Blob(hash_file(path), path.stat().st_size), path)
        return blob

    def download(self, get: Get) -> Iterator[bytes]:
        """In slices, so that memory stays flat, a broken link resumes, and callers may interleave other requests."""
        for start in range(get.offset, get.offset + get.length, 8 << 20):
            part = replace(get, offset=start, length=min(8 << 20, get.offset + get.length - start))
            yield from self._persist(Need.READ, lambda link, part=part: list(download(link, part)))  # type: ignore[misc]
