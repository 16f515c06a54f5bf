"""One attempt from order to seal, in a thread of its own: fetch, lock, run, deliver."""

import contextlib
import errno
import functools
import json
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from benchfleet_protocol import __version__, serde
from benchfleet_protocol.errors import AccessRefused, BadInput, LabError, Unreachable
from benchfleet_protocol.keys import Credential
from benchfleet_protocol.link import Link
from benchfleet_protocol.messages import (
    Assignment,
    AttemptStatus,
    Blob,
    CommitUpload,
    Get,
    Put,
    Task,
    UploadAck,
    choose_environment,
)
from benchfleet_protocol.transfer import DamagedInTransfer, Delivery, download, upload
from benchfleet_protocol.util import scratch
from benchfleet_protocol.util.logs import Log
from benchfleet_protocol.util.retry import retrying

from . import host
from .cache import Cache
from .config import Config
from .measurement_gate import MeasurementGate, lock_host
from .outcome import Failure, NoRoom, mebibytes
from .process import RunnerProcess
from .spool import JournalWriter
from .supervisor import Supervisor

UPLOAD_EVERY_S = 1.0
RECOVERY_S = 30.0
LEAST_ROOM = 1 << 20  # with less, a disk is full for every job


@dataclass(frozen=True)
class Delivered:
    attempt: str


@dataclass(frozen=True)
class AgentContext:
    """What the attempts of one agent share."""

    config: Config
    credential: Credential
    spool: Path
    cache: Cache
    quiet: MeasurementGate
    closed: threading.Event  # the agent is exiting: what is undelivered stays in the spool
    tell: Callable[[AttemptStatus | Delivered], None]
    log: Log
    inbox: Path | None = None  # where a coordinator on the same disk receives journals
    undeleted: set[JournalWriter] = field(default_factory=set)  # delivered while the disk was read-only


def _granted(what: str, wanted: list[str], paths: dict[str, str]) -> dict[str, str]:
    for name in wanted:
        if name not in paths or not Path(paths[name]).exists():
            raise Failure("lab", f"this agent no longer has the {what} {name}")
    return {name: paths[name] for name in wanted}


class Attempt:
    def __init__(self, bench: AgentContext, held: AttemptStatus) -> None:
        self._bench, self._held = bench, held
        self._log = bench.log.bind(attempt=held.attempt)
        self._journal = JournalWriter(bench.spool, held, bench.config.spool_size)
        self._stopped, self._why = threading.Event(), ""
        self._link: Link | None = None
        self._laid_out = False

    def stop(self, why: str) -> None:
        self._why = self._why or why
        self._stopped.set()

    def run(self, order: Assignment, engines: dict[str, dict[str, str]], facts: dict[str, str]) -> None:
        failure = None
        try:
            self._execute(order, engines, facts)
        except Failure as error:
            failure = error
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            failure = NoRoom(f"on the agent: {error}") if full else Failure("lab", f"on the agent: {error}")
        except Exception as error:  # whatever went wrong, the coordinator must hear that the attempt is over
            self._log.exception("attempt failed")
            failure = Failure("lab", f"on the agent: {error}")
        with contextlib.suppress(OSError):
            failure = failure and self._diagnose(failure, order.task)
        commit = self._journal.finish(failure)
        if commit.fault:
            self._unlink_from_inbox()  # `recover` may yet append to it
        self._log.info("attempt ended", error=failure and str(failure))
        self._deliver(commit)

    def _diagnose(self, failure: Failure, task: Task) -> Failure:
        """Corrects the blame where the state of the disk tells more than the error did."""
        bench = self._bench
        # A program may do as it likes with its own files.
        if failure.fault == "job" and not task.programs and self._laid_out:
            if not self._journal.work.is_dir() or bench.cache.is_cut(task.files):
                return Failure("lab", f"the run's files were deleted or cut short on the agent: {failure}")
            if self._free() < LEAST_ROOM:  # libraries have their own words for it
                failure = NoRoom(f"the agent's disk filled up: {failure}")
        if isinstance(failure, NoRoom):
            scratch.remove(self._journal.work)
            self._journal.cut_back()
            if self._free() < LEAST_ROOM:
                bench.cache.evict(keep=0)
            if (room := self._free()) < LEAST_ROOM:
                return Failure("lab", f"the agent's disk is full: {mebibytes(room)} are free")
        return failure

    def _free(self) -> int:
        return shutil.disk_usage(self._bench.spool).free

    def recover(self) -> None:
        self._deliver(self._journal.recover())

    def _report(self, phase: str, progress: dict[str, float]) -> None:
        held = replace(self._held, phase=phase, progress=progress)
        if held != self._held:
            self._held = held
            self._bench.tell(held)

    def _check_stop(self) -> None:
        if self._stopped.is_set():
            raise Failure("lab", self._why, device_at_fault=False)

    def _execute(self, order: Assignment, engines: dict[str, dict[str, str]], facts: dict[str, str]) -> None:
        bench, task = self._bench, order.task
        name = choose_environment(engines.get(task.engine, {}), task.environment)
        bench.spool.mkdir(parents=True, exist_ok=True)
        conditions = {**facts, "agent_version": __version__, "environment": name, "disk_free_mib": self._free() >> 20}
        self._journal.create(device=order.device, task=serde.dump(task), conditions=conditions, origin=order.origin)
        if name is None:
            raise Failure("lab", f"{order.device} no longer has {task.engine} in the environment asked for")
        try:
            with bench.quiet.bulk():
                for trial in retrying(Unreachable, self._stopped):
                    with trial:
                        bench.cache.lay_out(task.files, self._journal.work, self._download)
        except LabError as error:
            self._check_stop()
            raise Failure("lab", f"cannot fetch the run's files: {error}", device_at_fault=False) from None
        self._laid_out = True
        self._journal.measure_room()

        place = {"device": order.device, "facts": facts, "cores": host.cores()}
        place |= {"cache": str(bench.cache.folder), "plugins": bench.config.plugins}
        place |= {
            "programs": _granted("program", task.programs, bench.config.programs),
            "datasets": _granted("dataset", task.datasets, bench.config.datasets),
        }
        with lock_host(self._wait_for_lock) as lock, self._sharing():
            self._check_stop()
            spawn = functools.partial(
                RunnerProcess, bench.config.environments[name], "run", self._journal.work, [lock.fileno()]
            )
            supervisor = Supervisor(task, self._journal, bench.quiet, bench.config.output_size, self._report)
            try:
                with contextlib.closing(spawn()) as process:
                    self._log.info("runner started", pid=process.pid, device=order.device, engine=task.engine)
                    supervisor.supervise(process, place, self._check_stop)
            except Failure:
                if supervisor.wants_recovery:
                    self._let_recover(spawn, task.engine)
                raise

    def _let_recover(self, spawn: Callable[[], RunnerProcess], engine: str) -> None:
        """A runner that died or was killed may have left its device in need of cleaning. The host is still locked."""
        with contextlib.suppress(OSError), contextlib.closing(spawn()) as process:
            process.tell(json.dumps({"engine": engine, "recover": True}))
            output = process.finish(RECOVERY_S)["output"]
            self._log.info("device recovered", output=output[-1000:].decode(errors="replace"))

    def _wait_for_lock(self, seconds: float) -> None:
        self._report("lock", {})
        self._stopped.wait(seconds)
        self._check_stop()

    @contextlib.contextmanager
    def _bulk_link(self) -> Iterator[Link]:
        """Opened on demand, and dropped at the first doubt."""
        self._link = self._link or Link(self._bench.credential, self._bench.closed.is_set)
        try:
            yield self._link
        except BaseException:
            self._close_link()
            raise

    def _close_link(self) -> None:
        if self._link:
            self._link.close()
        self._link = None

    def _download(self, blob: Blob, offset: int) -> Iterator[bytes]:
        self._check_stop()
        with self._bulk_link() as link:
            get = Get("blob", blob.sha256, offset, blob.size - offset, self._held.attempt)
            yield from download(link, get, self._stopped.is_set)

    def _sharing(self) -> contextlib.AbstractContextManager[None]:
        """Lets the coordinator have the journal as it grows: by a hard link if it can, which needs no second copy."""
        with contextlib.suppress(OSError):
            if inbox := self._bench.inbox:
                os.link(self._journal.path, inbox / self._held.attempt)
                return contextlib.nullcontext()
        return self._uploading()

    def _unlink_from_inbox(self) -> None:
        if self._bench.inbox:
            scratch.remove(self._bench.inbox / self._held.attempt)

    @contextlib.contextmanager
    def _uploading(self) -> Iterator[None]:
        """Sends the journal as it grows, between the passes that measure. `_deliver` makes up for any failure."""
        ended, quiet = threading.Event(), self._bench.quiet

        def send_so_far() -> None:
            # A link of its own, which gives way at once: a stalled network must not hold up a measurement.
            with contextlib.closing(Link(self._bench.credential, lambda: quiet.wanted() or ended.is_set())) as link:
                put = Put("journal", self._held.attempt, 0, b"")
                put = replace(put, offset=link.call(put, UploadAck).offset)
                upload(link, put, self._journal.path, self._journal.synced_size(), quiet.wanted)

        def keep_sending() -> None:
            while not ended.wait(UPLOAD_EVERY_S):
                with quiet.bulk(), contextlib.suppress(LabError, BadInput, OSError):
                    send_so_far()

        courier = threading.Thread(target=keep_sending, daemon=True)
        courier.start()
        try:
            yield
        finally:
            ended.set()
            courier.join()

    def _deliver(self, commit: CommitUpload) -> None:
        self._report("upload", {})
        try:
            try:
                self._send(commit)
            except (DamagedInTransfer, OSError) as error:
                self._send(self._journal.abandon(str(error)))
        except BadInput as error:  # a coordinator restored from an older backup has no place for it
            if kept := self._journal.set_aside():
                advice = "copy it to the coordinator's journals/, and run `benchfleet store rebuild`"
                self._log.warning("result refused and kept", reason=str(error), path=str(kept), advice=advice)
            else:
                self._log.warning("journal discarded", reason=str(error))
        except LabError:
            return
        finally:
            self._close_link()
        self._unlink_from_inbox()
        undeleted = self._bench.undeleted
        undeleted.add(self._journal)
        undeleted -= {each for each in list(undeleted) if each.delete()}
        self._bench.tell(Delivered(self._held.attempt))

    def _send(self, commit: CommitUpload) -> None:
        """Tries until the journal is sealed or the agent exits: a full or absent coordinator costs no result."""
        delivery = Delivery(commit, self._journal.path)
        for trial in retrying(LabError, self._bench.closed, unless=DamagedInTransfer):
            with trial, self._bench.quiet.bulk():
                try:
                    with self._bulk_link() as link:
                        delivery.complete(link)
                except LabError as error:
                    if not isinstance(error, Unreachable | AccessRefused):  # the control link reports those
                        self._log.warning("journal not delivered yet", reason=str(error))
                    raise
