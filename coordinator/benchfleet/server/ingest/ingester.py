"""Takes a journal from its upload to its run's final state: has it parsed, commits the result, and acknowledges."""

import threading
from concurrent.futures import Future
from functools import partial
from typing import Any

from benchfleet_protocol.errors import BadInput, LabError
from benchfleet_protocol.messages import Blob, UploadAck
from benchfleet_protocol.util.logs import Log

from ...results import RunError
from ...store import files, jobs, journals, queue
from ...store.changes import PILOT, JournalUnread, SmallJournalAdded
from ...store.database import Store
from ..scheduling.durable import DurableScheduler
from ..scheduling.paired_runs import on_run_finished
from ..scheduling.scheduler import Action
from ..scheduling.state import FinishedAttempt
from .parsed import ParsedJournal
from .pool import WorkerPool


def input_files(store: Store, attempt: dict[str, Any]) -> dict[str, str]:
    """Returns the hashes of an attempt's input files, by name."""
    return {name: blob["sha256"] for name, blob in jobs.point_of(store, attempt["run"])["task"]["files"].items()}


class ResultIngester:
    def __init__(self, store: Store, durable: DurableScheduler, workers: WorkerPool, log: Log) -> None:
        self._store, self._durable, self._log = store, durable, log
        self.workers = workers
        self._acks: dict[str, Future[UploadAck]] = {}  # by attempt, until they are resolved
        self._lock = threading.Lock()

    def finalize(self, attempt: str, journal: Blob, error: RunError | None, data: bytes = b"") -> "Future[UploadAck]":
        """Parses a journal that has arrived whole, and commits its result.

        The future is the agent's acknowledgement. It resolves only once the run's new state is durable, because the
        agent then deletes its copy. `data` is the whole of a small journal. With an `error`, the journal is not read.
        """
        with self._lock:
            if repeated := self._acks.get(attempt):
                return repeated
            ack = self._acks[attempt] = Future()

        def resolve(failure: BaseException | None) -> None:
            with self._lock:
                del self._acks[attempt]
            if failure:
                ack.set_exception(failure)
            else:
                ack.set_result(UploadAck(journal.size, committed=True))

        def commit(parsing: "Future[ParsedJournal]") -> None:
            try:
                committing = self._commit(attempt, journal, data, parsing.result())
                committing.add_done_callback(lambda done: resolve(done.exception()))
            except Exception as failure:
                resolve(failure)

        if error:
            parsing: Future[ParsedJournal] = Future()
            parsing.set_result(ParsedJournal(error))
        elif data:
            parsing = self.workers.submit(journals.SmallJournal(journal.sha256, data), attempt)
        else:
            parsing = self.workers.submit(journals.JournalFile(self._store.journals / journal.sha256), attempt)
        parsing.add_done_callback(commit)
        return ack

    def _commit(self, attempt: str, journal: Blob, data: bytes, parsed: ParsedJournal) -> "Future[None]":
        path = self._store.journals / journal.sha256
        try:
            row = queue.attempt(self._store, attempt)
        except BadInput:  # `store gc` deleted the job while its journal was parsed
            path.unlink(missing_ok=True)
            raise
        if row["journal"]:  # a repeated upload, whose first copy was committed while this one was parsed
            return self._durable.apply(lambda scheduler, now: [])
        if (parsed.damaged or parsed.unread) and not data and files.discard_if_damaged(path):
            raise LabError(
                "the coordinator's copy of the journal was damaged before it was read; send it again", "damaged"
            )

        error = parsed.error
        final = bool(parsed.unread)
        if parsed.never_ran and (name := self._discard_damaged(row)):
            message = f"the coordinator's copy of {name} is damaged or missing; submit again, which restores it"
            error = RunError("lab", message)
            final = True
        finished = FinishedAttempt(
            attempt=attempt,
            job=row["job"],
            device=row["device"],
            journal=journal,
            error=error,
            result=parsed.result,
            rebooted=parsed.rebooted,
            ended=parsed.ended,
            final=final,
            device_at_fault=parsed.device_at_fault,
        )
        event = on_run_finished(self._store, finished, self._durable.new_id, self._log)
        changes: list[Action] = []
        if data:
            changes.append(SmallJournalAdded(journal.sha256, data))
        if parsed.unread and row["repeat"] != PILOT:  # a pilot's late result would change its cell's length
            changes.append(JournalUnread(attempt))
        return self._durable.apply(lambda scheduler, now: changes + event(scheduler, now))

    def _discard_damaged(self, attempt: dict[str, Any]) -> str | None:
        """Deletes the first of the attempt's input files that is corrupt in the store, and returns its name."""
        for name, blob in input_files(self._store, attempt).items():
            if files.discard_if_damaged(self._store.blobs / blob):
                return name
        return None

    def read_again(self, job: str | None = None) -> int:
        """Parses the journals that could not be read before, of one job or all. Returns how many runs now succeed."""
        count = 0
        for attempt, sha256 in queue.unread(self._store, job):
            parsed = self.workers.submit(journals.get(self._store, sha256), attempt).result()
            if not parsed.unread:
                count += self._durable.write(
                    partial(queue.settle_unread, self._store, attempt, parsed.error, parsed.result, parsed.ended)
                )
                self._log.info("journal read again", attempt=attempt)
        return count
