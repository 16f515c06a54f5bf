"""The client's part of `store rebuild`: an index that is damaged must go before a coordinator can start on it."""

from typing import Any

from benchfleet_protocol.requests import Rebuild

from ..store.rebuild import set_aside_if_damaged
from .connection import SLOW_S, Connection, Need


def rebuild_index(connection: Connection) -> dict[str, Any]:
    aside = None
    if connection.runs_locally and (lock := connection.home.lock()):
        with lock:
            aside = set_aside_if_damaged(connection.home.path)
    return {**connection.call(Rebuild(), Need.CONTROL, SLOW_S), "damaged_index": aside and str(aside)}
