"""A coordinator and an agent of a command's own: the same code as a fleet's, in threads, talking over ipc://."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from benchfleet_protocol.errors import LabError
from benchfleet_protocol.keys import Credential
from benchfleet_protocol.util import scratch
from benchfleet_protocol.util.files import try_lock

from ..server.ingest.worker_process import WorkerProcess
from .home import Home, Serving

if TYPE_CHECKING:
    from benchfleet_protocol.util.logs import Log

JOIN_S = 30.0
MAX_LOG = 4 << 20


@contextlib.contextmanager
def _log(home: Home) -> Iterator["Log"]:
    from benchfleet_protocol.util.logs import logger

    path = home.path / "embedded.log"
    try:
        stream = path.open("w" if path.exists() and path.stat().st_size > MAX_LOG else "a")
    except OSError:  # a home that is read-only or full can still be read
        stream = Path(os.devnull).open("w")  # noqa: SIM115
    try:
        yield logger(stream)
    finally:
        with contextlib.suppress(OSError):
            stream.close()


@contextlib.contextmanager
def _in_thread(serve: Callable[[], None], stop: Callable[[], None]) -> Iterator[None]:
    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop()
        thread.join()


@contextlib.contextmanager
def coordinator(home: Home, lock: IO[bytes] | None, interpreter: WorkerProcess) -> Iterator[str]:
    """Gives its endpoint. Without the home's lock it is good only for reading."""
    with contextlib.ExitStack() as stack:
        stack.callback(interpreter.close)
        if lock:
            stack.enter_context(lock)
            interpreter.start()
        from ..server.coordinator import Coordinator
        from ..server.maintenance import tidy
        from ..store.queue import cancel_attached

        server = stack.enter_context(
            contextlib.closing(Coordinator(home.path, stack.enter_context(_log(home)), interpreter))
        )
        if lock:
            cancel_attached(server.store)
            tidy(server.store)
            stack.callback(server.store.fill_reserve)
            stack.enter_context(home.announcing(Serving(server.endpoint, fleet=False)))
        stack.enter_context(_in_thread(server.serve, server.stop))
        yield server.endpoint


def probes(home: Path) -> dict[str, Any]:
    """What a runner says in each of this machine's environments. It needs no coordinator."""
    from benchfleet_agent.config import read_config
    from benchfleet_agent.probe import probe

    with scratch.folder() as folder:
        return {name: probe(each, folder) for name, each in read_config(home).environments.items()}


@contextlib.contextmanager
def agent(home: Home, endpoint: str, waiting: Callable[[], None]) -> Iterator[None]:
    from benchfleet_agent.config import read_config
    from benchfleet_agent.daemon import Agent

    folder = home.path / "embedded-agent"
    while not (lock := try_lock(folder / "lock")):
        waiting()
        time.sleep(0.1)
    with lock, _log(home) as log:
        own = Agent(
            folder, read_config(home.path), Credential(endpoint), log, embedded=True, inbox=home.path / "incoming"
        )
        with _in_thread(own.run, own.stop):
            if not own.joined.wait(JOIN_S):
                raise LabError(f"this machine's agent did not start; see {home.path / 'embedded.log'}")
            yield
