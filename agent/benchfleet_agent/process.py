"""The agent's child processes, such as runners: how they are started, read and ended."""

import contextlib
import fcntl
import os
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from . import orphans
from .config import Environment

ENTRY_POINT = Path(__file__).parent.parent / "benchfleet_runner" / "__main__.py"


def _variables(environment: Environment, folder: Path) -> dict[str, str]:
    """Returns the runner's environment variables."""
    # Logins are not the runner's business, and our own module path would break another Python.
    private = ("BENCHFLEET_",) if environment.python == sys.executable else ("BENCHFLEET_", "PYTHONPATH", "PYTHONHOME")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(private)}
    return {
        **inherited,
        "TMPDIR": str(folder),
        "PYTHONUNBUFFERED": "1",
        **environment.env,
        "ORT_DISABLE_TELEMETRY": "1",
        "OPENVINO_TELEMETRY_OPTOUT": "1",
    }


class ChildProcess:
    """A running child, with its pipes. It inherits the descriptors `locks`, and dies with the agent.

    `command` is given the descriptor to which the child may write records.
    """

    def __init__(
        self, command: Callable[[int], list[str]], environment: Environment, folder: Path, locks: Sequence[int] = ()
    ) -> None:
        self._mark = orphans.new_mark()
        self._older = orphans.pids()
        with contextlib.ExitStack() as child_ends, contextlib.ExitStack() as agent_ends:
            records, records_end = os.pipe()
            lifeline_end, lifeline = os.pipe()
            for stack, descriptor in (
                (agent_ends, records),
                (agent_ends, lifeline),
                (child_ends, records_end),
                (child_ends, lifeline_end),
            ):
                stack.callback(os.close, descriptor)
            self._child = subprocess.Popen(
                command(records_end),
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
            self._die_with_agent(lifeline_end)
            self._resources = agent_ends.pop_all()
        assert self._child.stdin and self._child.stdout
        self._stdin = self._resources.enter_context(self._child.stdin)
        self._pipes = self._resources.enter_context(selectors.DefaultSelector())
        self._pipes.register(records, selectors.EVENT_READ, "records")
        self._pipes.register(self._resources.enter_context(self._child.stdout), selectors.EVENT_READ, "output")
        self._unsent = b""
        os.set_blocking(self._stdin.fileno(), False)

    def _die_with_agent(self, lifeline_end: int) -> None:
        """Has the kernel kill the runner's whole group when the lifeline closes, however the agent dies."""
        if sys.platform == "linux":
            fcntl.fcntl(lifeline_end, fcntl.F_SETOWN, -self.pid)
            fcntl.fcntl(lifeline_end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(lifeline_end, fcntl.F_SETFL, os.O_ASYNC)
            with contextlib.suppress(OSError):  # when memory runs out, the runner should go before the agent
                Path(f"/proc/{self.pid}/oom_score_adj").write_text("1000")

    def send_line(self, line: str) -> None:
        """Queues a line for stdin. It never blocks, so that a runner that does not read still meets its time limit."""
        self._unsent += line.encode() + b"\n"
        self._write()

    def _write(self) -> None:
        with contextlib.suppress(BlockingIOError, BrokenPipeError):
            self._unsent = self._unsent[os.write(self._stdin.fileno(), self._unsent) :]

    def read(self, timeout_s: float) -> Iterator[tuple[str, bytes]]:
        """Yields what has arrived, each piece with the name of its pipe: "records" or "output"."""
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

    def drain(self) -> Iterator[tuple[str, bytes]]:
        """Yields what is left in the pipes after `kill`. It is bounded: an unkillable child may go on writing."""
        for _ in range(8):
            yield from self.read(0)

    def finish(self, timeout_s: float) -> dict[str, bytes]:
        """Waits for a short task to end, or kills it at the time limit. Returns the last MiB of each pipe."""
        received = {"records": b"", "output": b""}
        deadline = time.monotonic() + timeout_s
        while not self.ended() and time.monotonic() < deadline:
            for pipe, data in self.read(0.1):
                received[pipe] = (received[pipe] + data)[-(1 << 20) :]
        self.kill()
        for pipe, data in self.drain():
            received[pipe] += data
        return received

    def stop(self, timeout_s: float) -> bytes:
        """Asks the runner to end, and kills it at the time limit. Returns what it printed meanwhile."""
        os.kill(self.pid, signal.SIGTERM)
        return self.finish(timeout_s)["output"]

    def close(self) -> None:
        self.kill()
        self._resources.close()


class RunnerProcess(ChildProcess):
    """A runner in an environment's Python. Its `action` is `probe` or `run`."""

    def __init__(
        self,
        environment: Environment,
        action: str,
        folder: Path,
        locks: Sequence[int] = (),
        arguments: Sequence[str] = (),
    ) -> None:
        start = [os.path.expanduser(environment.python), str(ENTRY_POINT), action]
        super().__init__(lambda records: [*start, str(records), *arguments], environment, folder, locks)
