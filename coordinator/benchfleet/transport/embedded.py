"""Runs a coordinator and an agent in the client's own process. They are a fleet's code, in threads, over ipc://."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from benchfleet_protocol.errors import LabError
from benchfleet_protocol.keys import Credential
from benchfleet_protocol.messages import Task
from benchfleet_protocol.util import scratch
from benchfleet_protocol.util.files import try_lock

from ..server.ingest.worker_process import WorkerProcess
from .embedded_log import EmbeddedLog
from .home import Home, Serving

if TYPE_CHECKING:
    from benchfleet_agent.standby import Standby as Standby

AGENT_FOLDER = "embedded-agent"
JOIN_S = 30.0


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
def coordinator(home: Home, lock: IO[bytes] | None, worker: WorkerProcess, measures: bool = False) -> Iterator[str]:
    """Runs a coordinator, and yields its endpoint. Without the home's lock it can only read."""
    with contextlib.ExitStack() as stack:
        stack.callback(worker.close)
        if lock:
            stack.enter_context(lock)
        if measures:
            worker.start()
            import benchfleet_agent.daemon  # noqa: F401  while the worker loads
        from ..server.coordinator import Coordinator
        from ..server.maintenance import tidy
        from ..store.queue import cancel_attached

        if measures:  # or its loading would compete with the first timing pass
            with contextlib.suppress(OSError):  # the coordinator deals with a worker that fails
                worker.wait_until_loaded()
        server = stack.enter_context(contextlib.closing(Coordinator(home.path, EmbeddedLog.open(home.path), worker)))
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


def standby(home: Home, task: Task) -> "Standby":
    """Starts the runner that a task will probably get from this machine's agent."""
    from benchfleet_agent.config import read_config
    from benchfleet_agent.standby import Standby

    started = Standby()
    if environment := read_config(home.path).environments.get(task.environment or "default"):
        started.start(environment, task.engine)
    return started


def forget_probes(home: Path) -> None:
    """Has this machine's agent probe its engines anew when it next starts."""
    from benchfleet_agent import probe

    probe.forget_probes(home / AGENT_FOLDER)


@contextlib.contextmanager
def agent(home: Home, endpoint: str, standby: "Standby | None", wait: Callable[[], None]) -> Iterator[None]:
    """Runs this machine's agent. It calls `wait` for as long as another client has that."""
    from benchfleet_agent.config import read_config
    from benchfleet_agent.daemon import Agent

    folder = home.path / AGENT_FOLDER
    while not (lock := try_lock(folder / "lock")):
        wait()
    with lock:
        log = EmbeddedLog.open(home.path)
        daemon = Agent(
            folder,
            read_config(home.path),
            Credential(endpoint),
            log,
            embedded=True,
            inbox=home.path / "incoming",
            standby=standby,
        )
        with _in_thread(daemon.run, daemon.stop):
            if not daemon.joined.wait(JOIN_S):
                raise LabError(f"this machine's agent did not start; see {home.path / 'embedded.log'}")
            yield
