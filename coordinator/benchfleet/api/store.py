"""The client's part of `store gc` and `store rebuild`: what must be done before a coordinator can even start."""

from typing import Any

from benchfleet_protocol.requests import CollectGarbage, Rebuild

from ..store import disk
from ..store.rebuild import set_aside_if_damaged
from ..transport.connection import SLOW_S, Connection, Need


def collect(connection: Connection, request: CollectGarbage) -> dict[str, Any]:
    if request.delete and connection.runs_locally and disk.is_full(connection.home.path):
        disk.release_reserve(connection.home.path)
    return dict(connection.call(request, Need.CONTROL if request.delete else Need.READ, SLOW_S))


def rebuild_index(connection: Connection) -> dict[str, Any]:
    aside = None
    if connection.runs_locally and (lock := connection.home.lock()):
        with lock:
            aside = set_aside_if_damaged(connection.home.path)
    return {**connection.call(Rebuild(), Need.CONTROL, SLOW_S), "damaged_index": aside and str(aside)}
