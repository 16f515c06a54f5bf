"""Runs a fleet's coordinator on a home, until a signal stops it."""

import contextlib
import os
import resource
import signal
import sys
import time

from benchfleet_protocol import __version__
from benchfleet_protocol.errors import LabError
from benchfleet_protocol.util.logs import logger
from benchfleet_protocol.util.systemd import Notifier

from ..server.coordinator import Coordinator
from ..server.ingest.worker_process import WorkerProcess
from ..store.queue import cancel_attached
from .home import Home, Serving


def serve(home: Home, listen: str, advertise: str | None) -> None:
    deadline = time.monotonic() + 2  # a client that only reads, or is idle, soon lets go of the lock
    while not (lock := home.lock()):
        if time.monotonic() > deadline:
            raise LabError(
                f"another coordinator is running on the home {home.path}; stop it, or set another BENCHFLEET_HOME",
                "conflict",
            )
        time.sleep(0.05)
    with contextlib.suppress(ValueError):  # each agent takes a descriptor or two, and ZeroMQ spins when they run out
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    log, notifier = logger(sys.stderr), Notifier.take()
    with lock, contextlib.closing(Coordinator(home.path, log, WorkerProcess(), fleet=True)) as coordinator:
        cancel_attached(coordinator.store)
        address = coordinator.listen(listen, advertise)
        for number in signal.SIGTERM, signal.SIGINT:
            signal.signal(number, lambda *_: coordinator.stop())
        with home.announcing(Serving(coordinator.endpoint, fleet=True)):
            log.info("serving", address=address, home=str(home.path), pid=os.getpid(), version=__version__)
            notifier.ready()
            coordinator.serve(notifier.feed)
            notifier.stopping()
    log.info("stopped")
