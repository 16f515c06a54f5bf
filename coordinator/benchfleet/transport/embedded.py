"""Runs a coordinator and an agent in the client's own process. They are a fleet's code, in threads, over ipc://."""

import contextlib
import os
import threading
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

AGENT_FOLDER = "embedded-agent"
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
def coordinator(home: Home, lock: IO[bytes] | None, worker: WorkerProcess) -> Iterator[str]:
    """Runs a coordinator, and yields its endpoint. Without the home's lock it can only read."""
    with contextlib.ExitStack() as stack:
        stack.callback(worker.close)
        if lock:
            stack.enter_context(lock)
            worker.start()
        from ..server.coordinator import Coordinator
        from ..server.maintenance import tidy
        from ..store.queue import cancel_attached

        server = stack.enter_context(
            contextlib.closing(Coordinator(home.path, stack.enter_context(_log(home)), worker))
        )
        if lock:
            cancel_attached(server.store)
            tidy(server.store)
            stack.callback(server.store.fill_reserve)
            stack.enter_context(home.announcing(Serving(server.endpoint, fleet=False)))
        stack.enter_context(_in_thread(server.serve, server.stop))
        yield server.endpoint


def probes(home: Path) -> dict[str, Any]:
    """Probes each of this machine's environments for engines and devices. It needs no coordinator."""
    from benchfleet_agent.config import read_config
    from benchfleet_agent.probe import probe

    config = read_config(home)
    with scratch.folder() as folder:
        return {
            name: probe(environment, folder, config.probe_timeout) for name, environment in config.environments.items()
        }


def forget_probes(home: Path) -> None:
    """Has this machine's agent probe its engines anew when it next starts."""
    from benchfleet_agent import probe

    probe.forget_probes(home / AGENT_FOLDER)


@contextlib.contextmanager
def agent(home: Home, endpoint: str, wait: Callable[[], None]) -> Iterator[None]:
    """Runs this machine's agent. It calls `wait` for as long as another client has that."""
    from benchfleet_agent.config import read_config
    from benchfleet_agent.daemon import Agent

    folder = home.path / AGENT_FOLDER
    while not (lock := try_lock(folder / "lock")):
        wait()
    with lock, _log(home) as log:
        daemon = Agent(
            folder, read_config(home.path), Credential(endpoint), log, embedded=True, inbox=home.path / "incoming"
        )
        with _in_thread(daemon.run, daemon.stop):
            if not daemon.joined.wait(JOIN_S):
                raise LabError(f"this machine's agent did not start; see {home.path / 'embedded.log'}")
            yield
