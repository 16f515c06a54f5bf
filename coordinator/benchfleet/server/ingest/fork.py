"""Runs a function in a fork of this process, which starts with all the modules that this one has loaded."""

import contextlib
import gc
import os
import signal
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn


class Fork:
    """A forked child in a session of its own, with the members of a `subprocess.Popen` that has three pipes.

    Only a process with a single thread can fork safely.
    """

    def __init__(self, main: Callable[[], None]) -> None:
        self.returncode: int | None = None
        (child_in, stdin), (stdout, child_out), (stderr, child_err) = os.pipe(), os.pipe(), os.pipe()
        self.stdin, self.stdout, self.stderr = os.fdopen(stdin, "wb"), os.fdopen(stdout, "rb"), os.fdopen(stderr, "rb")
        try:
            self.pid = os.fork()
            if not self.pid:
                _run_child(main, child_in, child_out, child_err)
        finally:
            for descriptor in child_in, child_out, child_err:
                os.close(descriptor)

    def poll(self) -> int | None:
        return self._reap(os.WNOHANG)

    def wait(self) -> int:
        return self._reap(0) or 0

    def kill(self) -> None:
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    def _reap(self, options: int) -> int | None:
        if self.returncode is None:
            pid, status = os.waitpid(self.pid, options)
            self.returncode = os.waitstatus_to_exitcode(status) if pid else None
        return self.returncode

    def __enter__(self) -> "Fork":
        return self

    def __exit__(self, *_: object) -> None:
        with self.stdin, self.stdout, self.stderr:
            self.wait()


def _run_child(main: Callable[[], None], *streams: int) -> NoReturn:
    """Drops what the child inherited and calls `main`. It never returns, since the parent's cleanup must not run."""
    status = 1
    try:
        gc.freeze()  # the parent's objects must not close their descriptors, whose numbers will be reused
        os.setsid()
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for number, descriptor in enumerate(streams):
            os.dup2(descriptor, number)
        for descriptor in map(int, os.listdir("/dev/fd")):
            if descriptor > 2:
                with contextlib.suppress(OSError):
                    os.close(descriptor)
        sys.stdin, sys.stdout, sys.stderr = os.fdopen(0), os.fdopen(1, "w"), os.fdopen(2, "w", buffering=1)
        os.chdir("/")
        main()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)
