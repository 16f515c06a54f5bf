"""Starts a runner before its attempt, so that Python and the engine load while other work is done."""

import contextlib
import json
import socket
import threading
import time
from pathlib import Path

from .config import Environment
from .process import RunnerProcess

KEPT_S = 5.0  # a runner that waited for longer might hold a library that has been upgraded since


class StandbyRunner(RunnerProcess):
    """A runner that imports an engine and then waits. Like any other, it serves one attempt."""

    def __init__(self, environment: Environment, engine: str) -> None:
        self.environment, self.engine = environment, engine
        self.expires = time.monotonic() + KEPT_S
        self._locks, runner_end = socket.socketpair()
        with runner_end, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(self._locks)
            super().__init__(environment, "run", Path("/"), [runner_end.fileno()], [json.dumps({"standby": engine})])
            self._resources.enter_context(on_failure.pop_all())

    def assign(self, folder: Path, lock: int) -> None:
        """Gives the runner the folder and the host's lock that a new runner would inherit."""
        # The runner never reads this socket. A descriptor that waits in it stays open for as long as the socket does.
        socket.send_fds(self._locks, [b"lock"], [lock])
        temporary = self.environment.env.get("TMPDIR", str(folder))
        self.send_line(json.dumps({"folder": str(folder), "temporary_folder": temporary}))


class Standby:
    """Keeps at most one standby runner, for `KEPT_S`. Any thread may use it."""

    def __init__(self) -> None:
        self._runner: StandbyRunner | None = None
        self._lock = threading.RLock()

    def start(self, environment: Environment, engine: str) -> None:
        """Starts a runner. If that fails, the attempt starts its own and reports the cause."""
        with self._lock, contextlib.suppress(OSError):
            self.close()
            self._runner = StandbyRunner(environment, engine)

    def take(self, environment: Environment, engine: str, folder: Path, lock: int) -> RunnerProcess | None:
        """Returns the standby runner, assigned to an attempt, if it is of that environment and engine. Else ends it."""
        with self._lock:
            self.expire()
            runner = self._runner
            if runner and (runner.environment, runner.engine) == (environment, engine) and not runner.ended():
                with contextlib.suppress(OSError):  # it has ended just now
                    runner.assign(folder, lock)
                    self._runner = None
                    return runner
            self.close()
            return None

    def expire(self) -> None:
        """Ends the standby runner if it has waited for too long."""
        with self._lock:
            if self._runner and time.monotonic() > self._runner.expires:
                self.close()

    def close(self) -> None:
        """Ends the standby runner, if there is one."""
        with self._lock:
            if self._runner:
                self._runner.close()
            self._runner = None
