"""Keeps a worker process that parses journals, so that a crash or an endless loop spares the coordinator."""

import contextlib
import json
import os
import select
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Union

from .fork import Fork
from .parsed import ParsedJournal

if TYPE_CHECKING:  # a command starts its worker before it imports the store
    from ...store.journals import StoredJournal

Process = Union["subprocess.Popen[bytes]", Fork]

POLL_MS = 100
LOAD_S = 60.0
_VARIABLES = {"OPENBLAS_NUM_THREADS": "1"}
STDERR_TAIL = 4000  # bytes


class WorkerDied(Exception):
    """The worker ended, or could not be started."""


def _spawn() -> Process:
    return subprocess.Popen(
        [sys.executable, "-m", "benchfleet.server.ingest.worker"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        cwd="/",
        env={**os.environ, **_VARIABLES, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path[1:]))},
        start_new_session=True,
    )


def _main() -> None:
    os.environ.update(_VARIABLES)
    from .worker import main

    main()


class WorkerProcess:
    """A worker process, started on demand. Only one thread may use it, but any may call `kill`."""

    def __init__(self) -> None:
        self._process: Process | None = None
        self._closed = self._ready = False
        self._stdout = self._stderr = b""

    def start(self, may_fork: bool = False) -> Process:
        """Starts the process unless it is running. Call it early to overlap the worker's imports with other work.

        A fork need not import what this process has, which is most of what the worker needs.
        """
        if self._closed:
            raise OSError("the coordinator is shutting down")
        if self._process is None or self._process.poll() is not None:
            self._end()
            # Its own session keeps Ctrl-C away. It ends when its stdin closes, however we do.
            self._process = Fork(_main) if may_fork and threading.active_count() == 1 else _spawn()
        return self._process

    def wait_until_loaded(self, timeout_s: float = LOAD_S) -> Process:
        """Starts the process if need be, and waits until it has imported all that it needs."""
        process = self.start()
        if not self._ready:
            self._read_line(process, lambda seconds: seconds > timeout_s)
            self._ready = True
        return process

    def parse(
        self, journals: Sequence[tuple["StoredJournal", str]], timeout_s: float, give_up: Callable[[float], bool]
    ) -> Iterator[ParsedJournal]:
        """Yields the result of each journal, which is given with its attempt's id.

        Raises TimeoutError if one takes `timeout_s`, or once `give_up` returns true for the seconds that it has taken.
        """
        try:
            process = self.wait_until_loaded(max(timeout_s, LOAD_S))
            assert process.stdin
            listed, bodies = [], []
            for journal, attempt in journals:
                path_or_length, body = journal.for_worker()
                listed.append([path_or_length, attempt])
                bodies.append(body)
            process.stdin.write(b"".join([json.dumps(listed).encode(), b"\n", *bodies]))
            process.stdin.flush()
            for _ in journals:
                yield ParsedJournal.from_json(
                    self._read_line(process, lambda seconds: seconds > timeout_s or give_up(seconds))
                )
        except TimeoutError:
            self._end()
            raise
        except (OSError, ValueError) as error:
            self._end()
            raise WorkerDied(str(error)) from None

    def _read_line(self, process: Process, too_late: Callable[[float], bool]) -> bytes:
        assert process.stdout and process.stderr
        started = time.monotonic()
        stdout = process.stdout.fileno()
        pipes = select.poll()
        for pipe in process.stdout, process.stderr:
            pipes.register(pipe, select.POLLIN)
        while b"\n" not in self._stdout:
            ready = dict(pipes.poll(POLL_MS))
            if ready.keys() - {stdout}:
                self._stderr = (self._stderr + os.read(process.stderr.fileno(), 1 << 16))[-STDERR_TAIL:]
            if stdout in ready:
                if not (more := os.read(stdout, 1 << 20)):
                    status = process.wait()
                    raise OSError(f"it was killed by signal {-status}" if status < 0 else f"it exited with {status}")
                self._stdout += more
            elif too_late(time.monotonic() - started):
                raise TimeoutError
        line, _, self._stdout = self._stdout.partition(b"\n")
        return line

    def take_stderr(self) -> str:
        """Returns the end of what workers have printed since the last call."""
        printed, self._stderr = self._stderr, b""
        return printed.decode(errors="replace").strip()

    def _end(self) -> None:
        process, self._process = self._process, None
        self._ready = False
        self._stdout = b""
        if process:
            with contextlib.suppress(OSError), process:
                process.kill()

    def kill(self) -> None:
        """Ends the worker for good. Safe from any thread."""
        self._closed = True
        if process := self._process:
            process.kill()

    def close(self) -> None:
        self.kill()
        self._end()
