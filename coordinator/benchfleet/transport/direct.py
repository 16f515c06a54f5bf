"""Reads a home's store in this process, so that reading needs no coordinator, socket or thread."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchfleet_protocol import requests
from benchfleet_protocol.errors import LabError
from benchfleet_protocol.messages import Get, Message
from benchfleet_protocol.transfer import DamagedInTransfer

from ..server import queries
from ..store import queue
from ..store.database import Store, explain, is_corrupt, to_json


class DirectReader:
    """Replies to read-only requests as a coordinator would."""

    def __init__(self, home: Path) -> None:
        self._store = Store(home)

    def close(self) -> None:
        self._store.close()

    def reply(self, request: Message) -> str:
        """Returns the JSON text of the reply."""
        with self._translating_errors():
            return to_json(self._handle(request)) or "null"

    def read(self, get: Get) -> bytes:
        with self._translating_errors():
            data = queries.read_file(self._store, get)
        if len(data) < get.length:
            message = f"the store's {get.kind} {get.id[:12]} is cut short; run `benchfleet store check`"
            raise DamagedInTransfer(message, "damaged")
        return data

    def has_open_local_jobs(self) -> bool:
        with self._translating_errors():
            return bool(queue.open_job_ids(self._store, attached=True))

    def _handle(self, request: Message) -> Any:
        match request:
            case requests.GetOverview():
                return None
            case requests.Invite():
                raise LabError(
                    "no coordinator is serving this home; start `benchfleet serve`, then invite", "unreachable"
                )
            case requests.CheckStore():
                from ..store import maintenance

                return maintenance.check(self._store)
            case requests.CollectGarbage(delete=False):
                from ..server.gc import Collector

                return Collector.preview(self._store, request)
        return queries.handle(self._store, request)

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.DatabaseError) as error:
            message = f"cannot read the store in {self._store.home}: {explain(error)}"
            raise LabError(message, "damaged" if is_corrupt(error) else None) from None
