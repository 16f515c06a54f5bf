"""A runner as an operating-system process: how it is started, read and ended."""

import contextlib
import fcntl
import os
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from . import orphans
from .config import Environment

ENTRY_POINT = Path(__file__).parent.parent / "benchfleet_runner" / "__main__.py"


def _variables(environment: Environment, folder: Path) -> dict[str, str]:
    # Logins are not the runner's business, and our own module path would break another Python.
    private = ("BENCHFLEET_",) if environment.python == sys.executable else ("BENCHFLEET_", "PYTHONPATH", "PYTHONHOME")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(private)}
    return {
        **inherited,
        "TMPDIR": str(folder),
        "PYTHONUNBUFFERED": "1",
        **environment.env,
        "ORT_DISABLE_TELEMETRY": "1",
    }


class RunnerProcess:
    def __init__(self, environment: Environment, action: str, folder: Path, locks: Sequence[int] = ()) -> None:
        self._mark, self._older = orphans.new_mark(), orphans.pids()
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            records, records_end = os.pipe()
            lifeline_end, lifeline = os.pipe()
            for stack, descriptor in (ours, records), (ours, lifeline), (theirs, records_end), (theirs, lifeline_end):
                stack.callback(os.close, descriptor)
            self._child = subprocess.Popen(
                [os.path.expanduser(environment.python), str(ENTRY_POINT), action, str(records_end)],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                cwd=folder,
                env={**_variables(environment, folder), orphans.VARIABLE: self._mark},
                pass_fds=[records_end, lifeline_end, *locks],
                start_new_session=True,
            )
            self.pid = self._child.pid
            self._tie(lifeline_end)
            self._resources = ours.pop_all()
        assert self._child.stdin and self._child.stdout
        self._stdin = self._resources.enter_context(self._child.stdin)
        self._pipes = self._resources.enter_context(selectors.DefaultSelector())
        self._pipes.register(records, selectors.EVENT_READ, "records")
        self._pipes.register(self._resources.enter_context(self._child.stdout), selectors.EVENT_READ, "output")
        self._unsent = b""
        os.set_blocking(self._stdin.fileno(), False)

    def _tie(self, lifeline_end: int) -> None:
        """Has the kernel kill the runner's whole group when the lifeline closes, however the agent dies."""
        if sys.platform == "linux":
            fcntl.fcntl(lifeline_end, fcntl.F_SETOWN, -self.pid)
            fcntl.fcntl(lifeline_end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(lifeline_end, fcntl.F_SETFL, os.O_ASYNC)
            with contextlib.suppress(OSError):  # when memory runs out, the runner should go before the agent
                Path(f"/proc/{self.pid}/oom_score_adj").write_text("1000")

    def tell(self, line: str) -> None:
        """Never blocks, so that a runner that does not read still meets its time limit."""
        self._unsent += line.encode() + b"\n"
        self._write()

    def _write(self) -> None:
        with contextlib.suppress(BlockingIOError, BrokenPipeError):
            self._unsent = self._unsent[os.write(self._stdin.fileno(), self._unsent) :]

    def read(self, timeout_s: float) -> Iterator[tuple[str, bytes]]:
        """What has come on the "records" and "output" pipes."""
        if self._unsent:
            self._write()
        for key, _ in self._pipes.select(timeout_s if self._pipes.get_map() else min(timeout_s, 0.002)):
            if data := os.read(key.fd, 1 << 20):
                yield key.data, data
            else:
                self._pipes.unregister(key.fileobj)

    def ended(self) -> bool:
        # Not reaped yet: until it is, nobody else can come to have its process group's number.
        return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None

    def kill(self) -> int:
        """Ends the runner and all that it started. Returns its exit status, or minus its signal."""
        if self._child.returncode is None:
            orphans.kill_descendants(self.pid, self._mark, self._older)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
        return self._child.wait()

    def rest(self) -> Iterator[tuple[str, bytes]]:
        """What is left in the pipes after `kill`. Bounded, since a child that cannot be killed may write on."""
        for _ in range(8):
            yield from self.read(0)

    def finish(self, timeout_s: float) -> dict[str, bytes]:
        """For a short task. Gives the last MiB of each pipe, once it has ended or, at the time limit, been killed."""
        received = {"records": b"", "output": b""}
        deadline = time.monotonic() + timeout_s
        while not self.ended() and time.monotonic() < deadline:
            for pipe, data in self.read(0.1):
                received[pipe] = (received[pipe] + data)[-(1 << 20) :]
        self.kill()
        for pipe, data in self.rest():
            received[pipe] += data
        return received

    def stop(self, timeout_s: float) -> bytes:
        """Asks it to end, and kills it at the time limit. Gives what it printed meanwhile."""
        os.kill(self.pid, signal.SIGTERM)
        return self.finish(timeout_s)["output"]

    def close(self) -> None:
        self.kill()
        self._resources.close()


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
    return f"was killed by {name}" + (", which usually means that it ran out of memory" if name == "SIGKILL" else "")
