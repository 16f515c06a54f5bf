"""What follows a journal's seal: it is interpreted, and its run made final."""

import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchfleet_protocol import typed
from benchfleet_protocol.files import new_id
from benchfleet_protocol.messages import Blob, Have

from ..results import RunError
from ..store import jobs, journals, queue
from ..store.changes import JournalKept
from ..store.database import Store
from .core import Core
from .interpreter import Interpreter
from .pairs import sealing
from .scheduler import Action
from .settings import Settings
from .state import Sealed

BATCH = 16


def files_of(store: Store, attempt: dict[str, Any]) -> dict[str, str]:
    return {name: blob["sha256"] for name, blob in jobs.point_of(store, attempt["run"])["task"]["files"].items()}


@dataclass
class _Case:
    attempt: str
    journal: Blob
    data: bytes  # of a small one, which has no file
    error: RunError | None  # known without reading it
    answer: "Future[Have]"


class Judge:
    """Journals that come together are interpreted and committed together, which costs far less than by turns."""

    def __init__(self, store: Store, core: Core, settings: Settings, interpreter: Interpreter) -> None:
        self._store, self._core, self._settings, self._interpreter = store, core, settings, interpreter
        self._thread = ThreadPoolExecutor(1)
        self._waiting: deque[_Case] = deque()
        self._answers: dict[str, Future[Have]] = {}  # by attempt, until they are given
        self._lock = threading.Lock()

    def close(self) -> None:
        self._interpreter.close()
        self._thread.shutdown(cancel_futures=True)

    def interpret(self, path: Path, attempt: str) -> dict[str, Any]:
        """A journal that no agent brought, in its turn with those that they did."""
        return self._thread.submit(
            self._interpreter.interpret, [(path, attempt)], self._settings.interpret_timeout_s
        ).result()[0]

    def conclude(self, attempt: str, journal: Blob, error: RunError | None, data: bytes = b"") -> "Future[Have]":
        """Answers once the run's new state is durable, since the agent then deletes its copy."""
        with self._lock:
            if repeated := self._answers.get(attempt):
                return repeated
            answer = self._answers[attempt] = Future()
        self._waiting.append(_Case(attempt, journal, data, error, answer))
        self._thread.submit(self._take_batch)
        return answer

    def _take_batch(self) -> None:
        """A large journal may be slow, so it goes alone."""
        batch = [self._waiting.popleft()] if self._waiting else []
        while batch and batch[0].data and self._waiting and self._waiting[0].data and len(batch) < BATCH:
            batch.append(self._waiting.popleft())
        if batch:
            try:
                self._commit(batch).add_done_callback(lambda done: self._tell(batch, done.exception()))
            except Exception as error:
                self._tell(batch, error)

    def _commit(self, batch: list[_Case]) -> "Future[None]":
        rows = {case.attempt: queue.attempt(self._store, case.attempt) for case in batch}
        new = [case for case in batch if rows[case.attempt]["journal"] is None]
        unread = [
            (case.data or self._store.journals / case.journal.sha256, case.attempt) for case in new if not case.error
        ]
        results = iter(self._interpreter.interpret(unread, self._settings.interpret_timeout_s))
        sealed = [self._sealed(case, rows[case.attempt], None if case.error else next(results)) for case in new]
        events = [sealing(self._store, each, new_id) for each in sealed]
        kept: list[Action] = [JournalKept(case.journal.sha256, case.data) for case in new if case.data]
        return self._core.event(
            lambda scheduler, now: kept + [each for event in events for each in event(scheduler, now)]
        )

    def _sealed(self, case: _Case, attempt: dict[str, Any], result: dict[str, Any] | None) -> Sealed:
        error, rebooted, lost_input = case.error, False, False
        if result is not None:
            found, rebooted = result.pop("error"), result.pop("rebooted", False)
            error = found and typed.load(RunError, found)
            if result.pop("never_ran", False) and (blob := self._discard_damaged(attempt)):
                message = f"the coordinator's copy of {blob} is damaged or missing; submit again, which restores it"
                error, lost_input = RunError("lab", message), True
        return Sealed(
            case.attempt, attempt["job"], attempt["device"], case.journal, error, result, rebooted, lost_input
        )

    def _tell(self, batch: list[_Case], failure: BaseException | None) -> None:
        for case in batch:
            with self._lock:
                del self._answers[case.attempt]
            if failure:
                case.answer.set_exception(failure)
            else:
                case.answer.set_result(Have(case.journal.size, sealed=True))

    def _discard_damaged(self, attempt: dict[str, Any]) -> str | None:
        """An agent that could not get a run's files may not be to blame. Returns the name of one that is."""
        for name, blob in files_of(self._store, attempt).items():
            if journals.damage(path := self._store.blobs / blob, blob):
                path.unlink(missing_ok=True)
                return name
        return None
