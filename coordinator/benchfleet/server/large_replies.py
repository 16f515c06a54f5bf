"""Keeps the replies that are too large for a message, to be fetched like files."""

import os
import tempfile
import threading
import time
from typing import IO

from benchfleet_protocol.errors import LabError
from benchfleet_protocol.messages import Get
from benchfleet_protocol.requests import Reply
from benchfleet_protocol.transfer import MAX_CHUNK
from benchfleet_protocol.util.files import new_id

REPLY_KEPT_S = 600.0


class ReplySpool:
    """Open files by id. One that goes unread for ten minutes is dropped."""

    def __init__(self) -> None:
        self._files: dict[str, tuple[IO[bytes], float]] = {}  # with when each was last read
        self._lock = threading.Lock()

    def close(self) -> None:
        for file, _ in self._files.values():
            file.close()

    def read(self, get: Get) -> bytes:
        with self._lock:
            if get.id not in self._files:
                raise LabError("the coordinator no longer has this reply; ask again", "not_found")
            file = self._files[get.id][0]
            self._files[get.id] = file, time.monotonic()
            return os.pread(file.fileno(), get.length, get.offset)

    def reply(self, text: str) -> Reply:
        """Makes the reply for a JSON text: the text itself if it fits a message, else its id in the spool."""
        if len(text) <= MAX_CHUNK:
            return Reply(text)
        file = tempfile.TemporaryFile()  # noqa: SIM115
        file.write(text.encode())
        file.flush()
        return Reply(spool_id=self.add(file), size=len(text))

    def drop(self, id: str) -> None:
        with self._lock:
            if id in self._files:
                self._files.pop(id)[0].close()

    def expire(self) -> None:
        with self._lock:
            for id, (file, last_read) in list(self._files.items()):
                if time.monotonic() - last_read > REPLY_KEPT_S or len(self._files) > 200:
                    file.close()
                    del self._files[id]

    def add(self, file: IO[bytes]) -> str:
        """Takes over an open file, and returns its id."""
        self.expire()
        with self._lock:
            self._files[id := new_id()] = file, time.monotonic()
        return id
