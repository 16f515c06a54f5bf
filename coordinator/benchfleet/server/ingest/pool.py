"""Shares journals out among worker processes, so that a slow or fatal one holds up no other.

One worker takes all journals in batches. A journal that keeps others waiting, or under which the worker dies, is read
again by a worker of its own.
"""

import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from benchfleet_protocol.errors import LabError
from benchfleet_protocol.util.logs import Log

from ...store.journals import StoredJournal
from .parsed import ParsedJournal
from .worker_process import WorkerDied, WorkerProcess

BATCH = 16
EXTRA_WORKERS = 4
GIVE_WAY_S = 2.0  # how long a journal may keep others waiting
PAUSES_S = 0.0, 0.5, 1.0, 2.0  # before each new worker for a journal


@dataclass
class _Request:
    journal: StoredJournal
    attempt: str
    result: "Future[ParsedJournal]" = field(default_factory=Future)


class WorkerPool:
    """One worker that stays, and up to four more for the journals that give trouble."""

    def __init__(self, first: WorkerProcess, timeout_s: float, log: Log) -> None:
        self._first, self._timeout_s, self._log = first, timeout_s, log
        self._waiting: deque[_Request] = deque()
        self._thread = ThreadPoolExecutor(1)
        self._extra_threads = ThreadPoolExecutor(EXTRA_WORKERS)
        self._live = {first}
        self._closing = threading.Event()

    def submit(self, journal: StoredJournal, attempt: str) -> "Future[ParsedJournal]":
        """Queues a journal to be parsed. The future fails only if the coordinator shuts down."""
        self._waiting.append(request := _Request(journal, attempt))
        self._thread.submit(self._read_waiting)
        return request.result

    def close(self) -> None:
        self._closing.set()
        for worker in list(self._live):
            worker.kill()
        self._thread.shutdown()
        self._extra_threads.shutdown()
        self._first.close()

    def _read_waiting(self) -> None:
        while self._waiting:
            self._read_batch(deque(self._waiting.popleft() for _ in range(min(len(self._waiting), BATCH))))

    def _read_batch(self, batch: deque[_Request]) -> None:
        gave_way = False

        def give_way(seconds: float) -> bool:
            nonlocal gave_way
            gave_way = seconds > GIVE_WAY_S and (len(batch) > 1 or bool(self._waiting))
            return gave_way

        try:
            for result in self._first.parse(
                [(waiting.journal, waiting.attempt) for waiting in batch], self._timeout_s, give_way
            ):
                self._resolve(batch.popleft(), result)
        except (TimeoutError, WorkerDied) as error:
            request = batch.popleft()
            self._waiting.extendleft(reversed(batch))
            if isinstance(error, TimeoutError) and not gave_way:
                self._resolve(request, self._failure(request, error))
            else:
                if not gave_way:
                    self._failure(request, error)
                self._extra_threads.submit(self._read_alone, request)
        self._log_stderr(self._first)

    def _read_alone(self, request: _Request) -> None:
        """Parses one journal in a worker of its own, which is started again if it dies."""
        self._live.add(worker := WorkerProcess())
        result: ParsedJournal | None = None
        for pause_s in PAUSES_S:
            if self._closing.wait(pause_s):
                break
            try:
                (result,) = worker.parse([(request.journal, request.attempt)], self._timeout_s, lambda _: False)
                break
            except (TimeoutError, WorkerDied) as error:
                result = self._failure(request, error)
                if isinstance(error, TimeoutError):
                    break
        self._log_stderr(worker)
        worker.close()
        self._live.remove(worker)
        self._resolve(request, result)

    def _failure(self, request: _Request, error: Exception) -> ParsedJournal:
        """Logs that a worker died or timed out, and returns the result that says so."""
        late = f"it took over {self._timeout_s:g} s, its interpret_timeout"
        why = late if isinstance(error, TimeoutError) else f"its worker died ({error}); its log has more"
        if not self._closing.is_set():
            self._log.error("worker failed", attempt=request.attempt, reason=why)
        return ParsedJournal.unreadable(why)

    def _resolve(self, request: _Request, result: ParsedJournal | None) -> None:
        if self._closing.is_set() or result is None:  # the agent keeps the journal, and brings it again
            request.result.set_exception(LabError("the coordinator is shutting down"))
        else:
            request.result.set_result(result)

    def _log_stderr(self, worker: WorkerProcess) -> None:
        if printed := worker.take_stderr():
            self._log.warning("worker printed", stderr=printed)
