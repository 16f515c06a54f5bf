"""Moves one attempt's bytes: its input files from the coordinator, and its journal back."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace

import zmq

from benchfleet_protocol.errors import AccessRefused, BadInput, LabError, Unreachable
from benchfleet_protocol.link import Link
from benchfleet_protocol.messages import Blob, CommitUpload, Get, Put, UploadAck
from benchfleet_protocol.transfer import DamagedInTransfer, Delivery, download, upload
from benchfleet_protocol.util import scratch
from benchfleet_protocol.util.retry import retrying

from .context import AgentContext
from .measurement_gate import MeasurementGate
from .spool import JournalWriter

UPLOAD_EVERY_S = 1.0


class Transfers:
    """An attempt's connections for files. They keep out of its measurements by `gate`."""

    def __init__(self, context: AgentContext, attempt: str, journal: JournalWriter) -> None:
        self._context, self._attempt, self._journal = context, attempt, journal
        self._log = context.log.bind(attempt=attempt)
        self.gate = MeasurementGate()
        self._zmq: zmq.Context[zmq.Socket[bytes]] | None = None
        self._link: Link | None = None

    @contextlib.contextmanager
    def on_own_thread(self) -> Iterator[None]:
        """Encrypts in a ZeroMQ thread of its own, which gets the CPUs of the thread that first connects."""
        with zmq.Context() as self._zmq:
            yield

    @contextlib.contextmanager
    def _connected(self) -> Iterator[Link]:
        """Yields the connection for transfers. It is opened on demand, and closed after any error."""
        self._link = self._link or Link(self._context.credential, self._context.closed.is_set, self._zmq)
        try:
            yield self._link
        except BaseException:
            self._close_link()
            raise

    def _close_link(self) -> None:
        if self._link:
            self._link.close()
        self._link = None

    def download(self, blob: Blob, offset: int, is_stopped: Callable[[], bool]) -> Iterator[bytes]:
        with self._connected() as link:
            get = Get("blob", blob.sha256, offset, blob.size - offset, self._attempt)
            yield from download(link, get, is_stopped)

    def share_journal(self) -> contextlib.AbstractContextManager[None]:
        """Lets the coordinator have the journal as it grows: by a hard link if it can, which needs no second copy."""
        with contextlib.suppress(OSError):
            if inbox := self._context.inbox:
                os.link(self._journal.path, inbox / self._attempt)
                return contextlib.nullcontext()
        return self._upload_in_background()

    def unlink_from_inbox(self) -> None:
        if self._context.inbox:
            scratch.remove(self._context.inbox / self._attempt)

    @contextlib.contextmanager
    def _upload_in_background(self) -> Iterator[None]:
        """Sends the journal as it grows, between the passes that measure. `deliver` makes up for any failure."""
        ended = threading.Event()
        gate = self.gate

        def send_so_far() -> None:
            # This link is separate, and gives way at once: a stalled network must not hold up a measurement.
            link = Link(self._context.credential, lambda: gate.wanted() or ended.is_set(), self._zmq)
            with contextlib.closing(link):
                put = Put("journal", self._attempt, 0, b"")
                put = replace(put, offset=link.call(put, UploadAck).offset)
                upload(link, put, self._journal.path, self._journal.synced_size(), gate.wanted)

        def keep_sending() -> None:
            while not ended.wait(UPLOAD_EVERY_S):
                with gate.bulk(), contextlib.suppress(LabError, BadInput, OSError):
                    send_so_far()

        uploader = threading.Thread(target=keep_sending, daemon=True)
        uploader.start()
        try:
            yield
        finally:
            ended.set()
            uploader.join()

    def deliver(self, commit: CommitUpload) -> bool:
        """Sends the journal and deletes it. Returns False if the agent exits first."""
        try:
            try:
                self._send(commit)
            except (DamagedInTransfer, OSError) as error:
                self._send(self._journal.abandon(str(error)))
        except BadInput as error:  # a coordinator restored from an older backup has no place for it
            if kept_path := self._journal.set_aside():
                advice = "copy it to the coordinator's journals/, and run `benchfleet store rebuild`"
                self._log.warning("result refused and kept", reason=str(error), path=str(kept_path), advice=advice)
            else:
                self._log.warning("journal discarded", reason=str(error))
        except LabError:
            return False
        finally:
            self._close_link()
        self.unlink_from_inbox()
        undeleted = self._context.undeleted
        undeleted.add(self._journal)
        undeleted -= {journal for journal in list(undeleted) if journal.delete()}
        return True

    def _send(self, commit: CommitUpload) -> None:
        """Retries until the journal is committed or the agent exits: a full or absent coordinator costs no result."""
        delivery = Delivery(commit, self._journal.path)
        for trial in retrying(LabError, self._context.closed, unless=DamagedInTransfer):
            with trial:
                try:
                    with self._connected() as link:
                        delivery.complete(link)
                except LabError as error:
                    if not isinstance(error, Unreachable | AccessRefused):  # the control link reports those
                        self._log.warning("journal not delivered yet", reason=str(error))
                    raise
