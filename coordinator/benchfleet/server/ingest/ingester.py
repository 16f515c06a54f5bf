"""What follows a journal's seal: it is interpreted, and its run made final."""

import threading
from concurrent.futures import Future
from typing import Any

from benchfleet_protocol import serde
from benchfleet_protocol.errors import LabError
from benchfleet_protocol.messages import Blob, UploadAck
from benchfleet_protocol.util.files import new_id
from benchfleet_protocol.util.logs import Log

from ...results import RunError
from ...store import jobs, journals, queue
from ...store.changes import JournalKept, JournalUnread
from ...store.database import Store
from ..scheduling.durable import DurableScheduler
from ..scheduling.paired_runs import on_run_finished
from ..scheduling.scheduler import Action
from ..scheduling.state import FinishedAttempt
from .pool import WorkerPool

_ON_BLAME = "error", "rebooted", "never_ran", "damaged", "unread", "device_at_fault"


def files_of(store: Store, attempt: dict[str, Any]) -> dict[str, str]:
    return {name: blob["sha256"] for name, blob in jobs.point_of(store, attempt["run"])["task"]["files"].items()}


def split(answer: dict[str, Any]) -> tuple[RunError | None, dict[str, Any]]:
    """Parts a worker's answer into the run's error and the result to store."""
    error = answer["error"] and serde.load(RunError, answer["error"])
    return error, {key: value for key, value in answer.items() if key not in _ON_BLAME}


class ResultIngester:
    def __init__(self, store: Store, core: DurableScheduler, workers: WorkerPool, log: Log) -> None:
        self._store, self._core, self.workers, self._log = store, core, workers, log
        self._answers: dict[str, Future[UploadAck]] = {}  # by attempt, until they are given
        self._lock = threading.Lock()

    def finalize(self, attempt: str, journal: Blob, error: RunError | None, data: bytes = b"") -> "Future[UploadAck]":
        """Answers once the run's new state is durable, since the agent then deletes its copy.

        `data` is the whole of a small journal. With an `error`, the journal is not read.
        """
        with self._lock:
            if repeated := self._answers.get(attempt):
                return repeated
            answer = self._answers[attempt] = Future()

        def tell(failure: BaseException | None) -> None:
            with self._lock:
                del self._answers[attempt]
            if failure:
                answer.set_exception(failure)
            else:
                answer.set_result(UploadAck(journal.size, committed=True))

        def commit(read: "Future[dict[str, Any]]") -> None:
            try:
                self._commit(attempt, journal, data, read.result()).add_done_callback(
                    lambda done: tell(done.exception())
                )
            except Exception as failure:
                tell(failure)

        if error:
            read: Future[dict[str, Any]] = Future()
            read.set_result({"error": serde.dump(error)})
        else:
            read = self.workers.read(data or self._store.journals / journal.sha256, attempt)
        read.add_done_callback(commit)
        return answer

    def _commit(self, attempt: str, journal: Blob, data: bytes, answer: dict[str, Any]) -> "Future[None]":
        row = queue.attempt(self._store, attempt)
        if row["journal"]:  # a repeat, which passed the first on its way
            return self._core.apply(lambda scheduler, now: [])
        path = self._store.journals / journal.sha256
        if (answer.get("damaged") or answer.get("unread")) and not data and journals.discard_if_damaged(path):
            raise LabError("the coordinator's copy of the journal was damaged before it was read; send it again")

        error, result = split(answer)
        final = bool(answer.get("unread"))
        if answer.get("never_ran") and (blob := self._discard_damaged(row)):
            message = f"the coordinator's copy of {blob} is damaged or missing; submit again, which restores it"
            error, final = RunError("lab", message), True
        blame = bool(answer.get("rebooted")), final, answer.get("device_at_fault", True)
        committed = FinishedAttempt(attempt, row["job"], row["device"], journal, error, result, *blame)
        event = on_run_finished(self._store, committed, new_id, self._log)
        kept: list[Action] = [JournalKept(journal.sha256, data)] if data else []
        kept += [JournalUnread(attempt)] if answer.get("unread") else []
        return self._core.apply(lambda scheduler, now: kept + event(scheduler, now))

    def _discard_damaged(self, attempt: dict[str, Any]) -> str | None:
        """Deletes the first of the attempt's input files that is corrupt in the store, and returns its name."""
        for name, blob in files_of(self._store, attempt).items():
            if journals.discard_if_damaged(self._store.blobs / blob):
                return name
        return None

    def read_again(self, job: str | None = None) -> int:
        """Interprets the journals that could not be read before, of one job or all. Returns how many now can."""
        count = 0
        for attempt, sha256 in queue.unread(self._store, job):
            answer = self.workers.read(journals.source(self._store, sha256), attempt).result()
            if not answer.get("unread"):
                count += self._core.write(lambda: queue.settle_unread(self._store, attempt, *split(answer)))  # noqa: B023
                self._log.info("journal read again", attempt=attempt)
        return count
