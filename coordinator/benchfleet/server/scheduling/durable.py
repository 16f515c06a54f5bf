"""Joins the scheduler to the store: one thread commits its changes in order, and only then lets its messages go."""

import contextlib
import platform
import queue
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any, TypeVar

from benchfleet_protocol.errors import LabError
from benchfleet_protocol.util.files import new_id
from benchfleet_protocol.util.logs import Log

from ...store import queue as stored
from ...store.changes import (
    AttemptChanged,
    AttemptStarted,
    Change,
    DeviceChanged,
    JobCancelled,
    JobSubmitted,
    RunChanged,
)
from ...store.database import Store, error_code, explain
from . import pilots
from .scheduler import Action, Scheduler
from .settings import Settings
from .state import Send

T = TypeVar("T")
_DONE: "Future[None]" = Future()
_DONE.set_result(None)

STALL_S = 5.0  # how often a direct write looks whether the writer is stuck


class Stalled(LabError):
    """The writer is waiting for room on the disk."""

    code = "disk_full"


@dataclass
class _Work:
    """An event's actions, or a direct write, waiting for the writer."""

    actions: list[Action] = field(default_factory=list)
    write: Callable[[], Any] | None = None
    transaction: bool = True
    done: "Future[Any]" = field(default_factory=Future)


def _uptime() -> float:
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


def _steady_clock() -> Callable[[], float]:
    """Returns a clock of Unix time that never steps."""
    epoch = time.time() - _uptime()
    return lambda: epoch + _uptime()


class DurableScheduler:
    """A thread-safe `Scheduler` whose changes are committed before its messages are sent."""

    def __init__(
        self,
        store: Store,
        settings: Settings,
        fleet: bool,
        send: Callable[[Send], None],
        log: Log,
        clock: Callable[[], float] | None = None,
        new_id: Callable[[], str] = new_id,
    ) -> None:
        """With `fleet`, takes up the enrolled agents and their open jobs. An embedded coordinator leaves those be."""
        self._store, self._send, self._log = store, send, log
        self.now = clock or _steady_clock()
        self.new_id = new_id
        agents = dict(stored.agents(store)) if fleet else {}
        statuses, power = stored.device_statuses(store), stored.power_statuses(store)
        self._scheduler = Scheduler(settings, new_id, agents, statuses, self.now(), power, platform.node())
        for job in stored.open_job_ids(store, attached=False) if fleet else []:
            self._scheduler.add(*pilots.open_job(store, job), self.now())
        self._lock = threading.Lock()
        self._queue: queue.SimpleQueue[_Work | None] = queue.SimpleQueue()
        self.unwritten = 0  # events and direct writes that wait for the writer
        self._closing = threading.Event()
        self._changed = threading.Condition()
        self._versions: Counter[str] = Counter()  # by job, for `watch`
        self.writes = 0  # direct ones, counted once they are committed
        self.faults = {"job": 0, "lab": 0}
        self.failure: BaseException | None = None  # why nothing more can be written
        self.stalled: str | None = None  # why a commit is waiting
        self._writer = threading.Thread(target=self._write_all, daemon=True)

    def start(self) -> None:
        """Starts the writer thread. Without it, the caller must call `write_batch`."""
        self._writer.start()

    def apply(self, event: Callable[[Scheduler, float], Sequence[Action]]) -> "Future[None]":
        """Gives the scheduler an event. The future is done once its changes are durable and its messages sent."""
        with self._lock:
            actions = list(event(self._scheduler, self.now()))
            if not self.unwritten and all(isinstance(action, Send) for action in actions):
                self._send_messages(actions)  # a heartbeat does not wait for the disk
                return _DONE
            self._enqueue(work := _Work(actions))
        return work.done

    def query(self, question: Callable[[Scheduler, float], T]) -> T:
        """Asks the scheduler something. It may be ahead of the store."""
        with self._lock:
            return question(self._scheduler, self.now())

    def write(self, write: Callable[[], T], transaction: bool = True) -> T:
        """Runs a direct write on the writer thread, and waits for it.

        Raises `Stalled` if that is stuck on a full disk.
        """
        self._store.require_writable()
        work = _Work(write=write, transaction=transaction)
        with self._lock:
            self._enqueue(work)
        while not wait([work.done], STALL_S).done:
            if (stalled := self.stalled) and work.done.cancel():
                raise Stalled(stalled)
        result: T = work.done.result()
        return result

    def watch(self, job: str) -> Callable[[float], None]:
        """Returns a function that waits until one of the job's runs has ended since this call."""
        version = self._versions[job]

        def wait_for_change(timeout_s: float) -> None:
            with self._changed:
                self._changed.wait_for(lambda: self._versions[job] != version or self._closing.is_set(), timeout_s)

        return wait_for_change

    def close(self) -> None:
        with self._lock:
            self._closing.set()
            self._queue.put(None)
        with self._changed:
            self._changed.notify_all()
        self._writer.join()

    def _enqueue(self, work: _Work) -> None:
        self.unwritten += 1
        if self._closing.is_set():
            work.done.set_exception(LabError("the coordinator is shutting down"))
        else:
            self._queue.put(work)

    def _write_all(self) -> None:
        while self.write_batch():
            pass

    def write_batch(self) -> bool:
        """Waits for work, commits all that has queued up, and then sends its messages. Returns False once closed."""
        batch = [self._queue.get()]
        # Events that queued up share a commit. A direct write may fail, so it gets one of its own.
        while batch[-1] and not batch[-1].write and not self._queue.empty():
            batch.append(self._queue.get())
        works = [work for work in batch if work]
        self._commit([action for work in works for action in work.actions if not isinstance(action, Send)])
        for work in works:
            if work.done.set_running_or_notify_cancel():
                try:
                    self._finish(work)
                except Exception as error:
                    work.done.set_exception(error)
        with self._lock:
            self.unwritten -= len(works)
        return batch[-1] is not None

    def check_failure(self) -> None:
        """Raises the error that stopped the writer, if one has."""
        if self.failure:
            message = f"the coordinator cannot write to its store: {explain(self.failure)}"
            raise LabError(message, error_code(self.failure) or "cannot_write")

    def _finish(self, work: _Work) -> None:
        self.check_failure()
        if work.write:
            with self._store.transaction() if work.transaction else contextlib.nullcontext():
                result = work.write()
            self.writes += 1
            work.done.set_result(result)
        else:
            self._send_messages(work.actions)
            work.done.set_result(None)

    def _commit(self, changes: list[Change]) -> None:
        """Commits changes in one transaction.

        The scheduler has moved on, so this must succeed: a full disk is waited out, and anything else is fatal.
        """
        while changes and not self.failure:
            try:
                with self._store.transaction():
                    for change in changes:
                        stored.apply(self._store, change)
                self.stalled = None
                return self._announce(changes)
            except sqlite3.OperationalError as error:
                if not self.stalled:
                    self._log.error("cannot write to the store; waiting for room", reason=str(error))
                self.stalled = f"the coordinator cannot write to its store: {explain(error)}"
                if self._closing.wait(0.5) or self._store.read_only:
                    self.failure = error
            except Exception as error:
                self._log.exception("cannot write to the store")
                self.failure = error

    def _announce(self, changes: list[Change]) -> None:
        """Logs committed changes, counts faults, and wakes whoever watches their jobs."""
        with self._changed:
            for change in changes:
                if isinstance(change, JobSubmitted):
                    self._log.info("job submitted", job=change.job.id, owner=change.job.owner, runs=len(change.runs))
                elif isinstance(change, AttemptStarted):
                    self._log.info("attempt started", attempt=change.id, run=change.run, device=change.device)
                elif isinstance(change, AttemptChanged):
                    if change.error and change.state != "superseded":
                        self.faults[change.error.fault] += 1
                    self._log.info(
                        f"attempt {change.state}", attempt=change.id, error=change.error and change.error.message
                    )
                elif isinstance(change, DeviceChanged) and change.blamed:
                    self._log.warning("fault counted", device=change.name, in_a_row=len(change.status.faults))
                elif isinstance(change, RunChanged | JobCancelled):
                    self._versions[change.job if isinstance(change, RunChanged) else change.id] += 1
                    self._changed.notify_all()

    def _send_messages(self, actions: list[Action]) -> None:
        for action in actions:
            if isinstance(action, Send):
                self._send(action)
