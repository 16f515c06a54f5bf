"""What follows a journal's seal: it is interpreted, and its run made final. One thread does it all."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchfleet_protocol import typed
from benchfleet_protocol.files import new_id
from benchfleet_protocol.messages import Blob, Have, Seal

from ..results import RunError
from ..store import jobs, journals, queue
from ..store.changes import JournalKept
from ..store.database import Store
from .core import Core
from .interpreter import Interpreter
from .pairs import sealing
from .settings import Settings
from .state import Sealed


def files_of(store: Store, attempt: dict[str, Any]) -> dict[str, str]:
    return {name: blob["sha256"] for name, blob in jobs.point_of(store, attempt["run"])["task"]["files"].items()}


class Judge:
    def __init__(self, store: Store, core: Core, settings: Settings, interpreter: Interpreter) -> None:
        self._store, self._core, self._settings, self._interpreter = store, core, settings, interpreter
        self.thread = ThreadPoolExecutor(1)  # the only one that may call `conclude`
        self._committing: dict[str, Future[Have]] = {}  # by attempt

    def close(self) -> None:
        self._interpreter.close()
        self.thread.shutdown(cancel_futures=True)

    def _interpret(self, path: Path | bytes, attempt: str) -> dict[str, Any]:
        return self._interpreter.interpret(path, attempt, self._settings.interpret_timeout_s)

    def interpret(self, path: Path, attempt: str) -> dict[str, Any]:
        """A journal that no agent brought, in its turn with those that they did."""
        return self.thread.submit(self._interpret, path, attempt).result()

    def conclude(self, seal: Seal, journal: Blob, error: RunError | None, data: bytes = b"") -> "Have | Future[Have]":
        """Answers once the run's new state is durable, since the agent then deletes its copy.

        The next journal is interpreted meanwhile, so that many share a commit.
        """
        if repeated := self._committing.get(seal.id):
            return repeated
        attempt = queue.attempt(self._store, seal.id)
        if attempt["journal"] is not None:
            return Have(seal.size, sealed=True)
        result, rebooted, lost_input = None, False, False
        if error is None:
            result = self._interpret(data or self._store.journals / journal.sha256, seal.id)
            found, rebooted = result.pop("error"), result.pop("rebooted", False)
            error = found and typed.load(RunError, found)
            if result.pop("never_ran", False) and (blob := self._discard_damaged(attempt)):
                message = f"the coordinator's copy of {blob} is damaged or missing; submit again, which restores it"
                error, lost_input = RunError("lab", message), True
        sealed = Sealed(seal.id, attempt["job"], attempt["device"], journal, error, result, rebooted, lost_input)
        happen, kept = sealing(self._store, sealed, new_id), [JournalKept(journal.sha256, data)] if data else []
        committed = self._core.event(lambda scheduler, now: [*kept, *happen(scheduler, now)])
        answer = self._committing[seal.id] = Future()

        def tell(done: "Future[None]") -> None:
            del self._committing[seal.id]
            if failure := done.exception():
                answer.set_exception(failure)
            else:
                answer.set_result(Have(seal.size, sealed=True))

        committed.add_done_callback(tell)
        return answer

    def _discard_damaged(self, attempt: dict[str, Any]) -> str | None:
        """An agent that could not get a run's files may not be to blame. Returns the name of one that is."""
        for name, blob in files_of(self._store, attempt).items():
            if journals.damage(path := self._store.blobs / blob, blob):
                path.unlink(missing_ok=True)
                return name
        return None
