"""Finds the coordinator, or starts one, and carries requests to it through outages."""

import contextlib
import enum
import json
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from benchfleet_protocol import serde
from benchfleet_protocol.errors import BadInput, BenchfleetError, LabError, Unreachable, WaitTimeout
from benchfleet_protocol.keys import Credential
from benchfleet_protocol.link import ANSWER_S, Link
from benchfleet_protocol.messages import Blob, CommitUpload, Get, Message, Put, Task, UploadAck
from benchfleet_protocol.requests import Reply
from benchfleet_protocol.transfer import DamagedInTransfer, Delivery, download
from benchfleet_protocol.util import scratch
from benchfleet_protocol.util.files import hash_file
from benchfleet_protocol.util.units import parse_duration

from ..server.ingest.worker_process import WorkerProcess
from . import embedded
from .home import Home

if TYPE_CHECKING:
    from .direct import DirectReader
    from .embedded import Standby

T = TypeVar("T")

REPLY_S = 3 * ANSWER_S
SLOW_S = 6 * 3600.0  # for requests that read the whole store
IDLE_S = 0.4  # unused for this long, an embedded coordinator ends. Calls in a row share one
SLICE_BYTES = 8 << 20


class Need(enum.IntEnum):
    """What a request needs when no coordinator is serving."""

    READ = 0  # the store alone, so it never waits
    CONTROL = 1  # a scheduler: another command's will do
    MEASURE = 2  # an agent of our own


class Connection:
    """A client's way to a fleet's coordinator, to an embedded one, or straight to the store."""

    def __init__(
        self,
        home: Home,
        local: bool,
        notify: Callable[[str], None],
        patience_s: float | None = None,
        may_fork: bool = False,
    ) -> None:
        """`patience_s` is how long a lost coordinator is waited for. `may_fork` is for a process that is ours alone."""
        self.home, self.local, self.notify = home, local, notify
        self.served = False  # by `benchfleet serve` on this home: once seen, there is no falling back from it
        self._login = None if local else home.login()
        self._need: Need | None = None  # what the open link is good for
        self._borrowed = False  # the link is to another command's embedded coordinator, which may end at any time
        self._credential = Credential("")
        self._link: Link | None = None
        self._reader: DirectReader | None = None
        self._reached = False
        self._waiting_since: float | None = None
        self._embedded = contextlib.ExitStack()
        self._may_fork = may_fork
        self._worker = WorkerProcess()  # for the next embedded coordinator
        self._standby: Standby | None = None  # for the next embedded agent
        self._lock = threading.RLock()  # held during each operation, to keep the idle timer away
        self._depth = 0
        self._needed_at = 0.0  # when a request last needed more than the store
        self._deadline: float | None = None
        try:
            default_s = parse_duration(os.environ.get("BENCHFLEET_PATIENCE") or "5m")
        except ValueError as error:
            raise BadInput(f"BENCHFLEET_PATIENCE: {error}", "invalid_value") from None
        self._patience_s = default_s if patience_s is None else patience_s

    @property
    def runs_locally(self) -> bool:
        """Whether jobs go to this machine, rather than to a fleet."""
        return not self._has_fleet() or self.local

    @property
    def reads_directly(self) -> bool:
        """Whether no coordinator is in use, so that requests that only read go straight to the store."""
        return self._need is None and not self._has_fleet()

    def _has_fleet(self) -> bool:
        if not (self._login or self.served) and (self._need is None or self._borrowed):
            self.served = bool((serving := self.home.serving()) and serving.fleet)
        return bool(self._login or self.served)

    @contextlib.contextmanager
    def in_use(self, timeout_s: float | None = None) -> Iterator[None]:
        """Marks an operation. An embedded coordinator lasts through it, and its waits end after `timeout_s`."""
        with self._lock:
            outer_deadline = self._deadline
            if timeout_s is not None:
                self._deadline = time.monotonic() + timeout_s
            self._depth += 1
            try:
                yield
            finally:
                self._depth -= 1
                self._deadline = outer_deadline
                if not self._depth:
                    self._close_reader()

    def check_deadline(self, waiting_for: str) -> None:
        if self._deadline is not None and time.monotonic() >= self._deadline:
            raise WaitTimeout(f"`timeout` ran out while waiting for {waiting_for}")

    def expect_to_measure(self) -> None:
        """Lets an embedded coordinator's worker load while the spec is prepared, not while it is measured."""
        if self._will_embed():
            self._worker.start(self._may_fork)

    def expect_to_run(self, task: Task) -> None:
        """Lets the runner of a job's first task load while the embedded coordinator and agent do."""
        if self._will_embed() and not (self._standby or task.shares_host or self.home.announced()):
            self._standby = embedded.standby(self.home, task)

    def _will_embed(self) -> bool:
        return self._need != Need.MEASURE and self.runs_locally and not self.served

    def use_saved_login(self) -> None:
        """Sends later requests to the fleet that the home has just logged in to."""
        if not self.local:
            self.close()
            self._login = self.home.login()

    def close(self) -> None:
        with self._lock:
            self._disconnect()
            self._close_reader()
            self._worker.close()
            self._worker = WorkerProcess()
            if self._standby:
                self._standby.close()

    def _disconnect(self) -> None:
        self._drop_link()
        self._need = None
        self._embedded.close()

    def _drop_link(self) -> None:
        if self._link:
            self._link.close()
        self._link = None

    def _open_reader(self) -> "DirectReader":
        from .direct import DirectReader

        self._reader = self._reader or DirectReader(self.home.path)
        return self._reader

    def _close_reader(self) -> None:
        if self._reader:
            self._reader.close()
        self._reader = None

    def _wait_for_machine(self) -> None:
        """Pauses while another client has this machine. An idle one lets go before the user is told."""
        if self._standby:
            self._standby.close()
        self.check_deadline("another benchfleet command that is measuring on this machine")
        if self._waiting_since is None:
            self._waiting_since = time.monotonic()
        elif time.monotonic() - self._waiting_since > 3 * IDLE_S:
            self.notify("Another benchfleet command is measuring on this machine; waiting for it to end.")
            self._waiting_since = float("inf")
        time.sleep(0.1)

    def _open(self, need: Need) -> None:
        self._disconnect()
        self._close_reader()
        self._waiting_since = None
        try:
            self._credential = self._login or Credential(self._endpoint(need))
        except BaseException:
            self._embedded.close()
            raise
        self._need = need

    def _endpoint(self, need: Need) -> str:
        self._borrowed = False
        while True:
            serving = self.home.serving()
            if serving and serving.fleet:
                self.served, endpoint = True, serving.endpoint
            elif self.served:
                raise Unreachable(f"the coordinator that served {self.home.path} has stopped")
            elif need < Need.MEASURE and self.home.read_only:
                return self._embedded.enter_context(embedded.coordinator(self.home, None, WorkerProcess()))
            elif need < Need.MEASURE and serving:
                self._borrowed = True
                return serving.endpoint
            elif lock := self.home.lock():
                worker, self._worker = self._worker, WorkerProcess()
                coordinator = embedded.coordinator(self.home, lock, worker, measures=need == Need.MEASURE)
                endpoint = self._embedded.enter_context(coordinator)
            else:
                self._wait_for_machine()
                continue
            if not self.served or (self.local and need == Need.MEASURE):
                self._embedded.enter_context(embedded.agent(self.home, endpoint, self._standby, self._wait_for_machine))
                self._standby = None
                self._embedded.callback((closed := threading.Event()).set)
                threading.Thread(target=self._release_when_idle, args=(closed,), daemon=True).start()
            return endpoint

    def _release_when_idle(self, closed: threading.Event) -> None:
        """Ends the embedded coordinator and agent once they have no work, so that others can use the machine."""
        while not closed.wait(IDLE_S / 2):
            if time.monotonic() - self._needed_at > IDLE_S and self._lock.acquire(blocking=False):
                try:
                    with contextlib.suppress(LabError), self.in_use():
                        if not (closed.is_set() or self._open_reader().has_open_local_jobs()):
                            self._close_reader()
                            self._disconnect()
                    self._needed_at = time.monotonic()
                finally:
                    self._lock.release()

    def _persist(
        self, need: Need, work: Callable[[Link], T], read_directly: "Callable[[DirectReader], T] | None" = None
    ) -> T:
        """Does `work` until it gets through, so it must be safe to repeat.

        A coordinator that was never reached is not waited for.
        """
        lost_at: float | None = None
        with self.in_use():
            while True:
                if read_directly and need == Need.READ and self.reads_directly:
                    return read_directly(self._open_reader())
                try:
                    if self._need is None or self._need < need:
                        self._open(need)
                    self._link = self._link or Link(self._credential)
                    self._reached = True
                    return work(self._link)
                except Unreachable as error:
                    lost_at = self._pause_in_outage(error, lost_at)
                finally:
                    if need > Need.READ:
                        self._needed_at = time.monotonic()

    def _pause_in_outage(self, error: Unreachable, lost_at: float | None) -> float:
        """Waits before the next try, or raises once patience has run out. Returns when the outage began."""
        if self._link and self._link.answered:
            lost_at = None  # this is a new outage
        self._drop_link()
        if lost_at is None and self._reached and not self._borrowed:
            self.notify(f"{error}; trying again for {self._patience_s:g} s")
        lost_at = lost_at or time.monotonic()
        if not (self._reached or self._borrowed) or time.monotonic() - lost_at > self._patience_s:
            raise error
        if self.served or self._borrowed:
            self._need = None  # the endpoint changes with each start
        self.check_deadline(f"the coordinator ({error})")
        time.sleep(min(0.05 + (time.monotonic() - lost_at) / 4, 3))
        return lost_at

    def call(self, request: Message, need: Need = Need.READ, timeout_s: float = REPLY_S) -> Any:
        """Sends a request, and returns its reply as plain JSON values."""
        try:  # here, a caller's wrong argument is not taken for a fault of the lab
            serde.load(type(request), serde.dump(request))
        except serde.Malformed as error:
            raise BadInput(f"an argument is of the wrong type: {error}", "invalid_value") from None

        def over_link(link: Link) -> str | bytes:
            reply = link.call(request, Reply, timeout_s)
            if reply.spool_id:
                return b"".join(download(link, Get("parked", reply.spool_id, 0, reply.size)))
            return reply.json

        return json.loads(self._persist(need, over_link, lambda reader: reader.reply(request)))

    def fetch(self, request: Message, kind: type[T], need: Need = Need.READ, timeout_s: float = REPLY_S) -> T:
        """Sends a request, and returns its reply as a `kind`."""
        return serde.load(kind, self.call(request, need, timeout_s))

    def try_once(self, request: Message) -> None:
        """Sends a request if the link is open, and ignores failure. It is for cleaning up on the way out."""
        if self._link:
            with contextlib.suppress(BenchfleetError):
                self._link.call(request, Reply, timeout_s=5)

    def admit(self, size: int) -> None:
        """Raises if a blob of this size would be refused. An empty piece at its end is enough to ask."""
        self._persist(Need.MEASURE, lambda link: link.call(Put("blob", "0" * 64, size, b""), UploadAck))

    def upload(self, blob: Blob, path: Path) -> None:
        delivery = Delivery(CommitUpload("blob", blob.sha256, blob.size, blob.sha256), path)
        try:
            self._persist(Need.MEASURE, delivery.complete)
        except DamagedInTransfer:
            message = f"{path} changed while it was being sent; submit again once it is written"
            raise BadInput(message, "damaged") from None

    def upload_bytes(self, pieces: Iterable[bytes]) -> Blob:
        with scratch.folder() as folder:
            with (path := folder / "blob").open("wb") as file:
                file.writelines(pieces)
            self.upload(blob := Blob(hash_file(path), path.stat().st_size), path)
        return blob

    def download(self, get: Get) -> Iterator[bytes]:
        """Yields a range of a stored file.

        It goes in slices, so that memory stays flat, a broken link resumes, and other requests can come between.
        """
        end = get.offset + get.length
        for start in range(get.offset, end, SLICE_BYTES):
            part = replace(get, offset=start, length=min(SLICE_BYTES, end - start))
            yield from self._persist(Need.READ, partial(_download_slice, part), partial(_read_slice, part))


def _download_slice(get: Get, link: Link) -> list[bytes]:
    return list(download(link, get))


def _read_slice(get: Get, reader: "DirectReader") -> list[bytes]:
    return [reader.read(get)]
