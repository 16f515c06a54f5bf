"""Finds and kills the processes that a runner started, wherever they went.

Killing a process group misses a child that made its own, as `timeout`, `mpirun` and daemons do. So a runner gets a
mark in its environment, which its descendants inherit. The mark names the agent, so that a later agent can tell that
its owner has died.
"""

import contextlib
import itertools
import os
import signal
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

VARIABLE = "BENCH_RUNNER_MARK"
ROUNDS = 10  # a process may fork while its family is being stopped

_numbers = itertools.count()


class _Process(NamedTuple):
    parent: int
    session: int
    started: str


def pids() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdecimal()} if os.path.isdir("/proc") else set()


def _process(pid: int) -> _Process | None:
    """Describes a process, unless it has ended."""
    with contextlib.suppress(OSError, IndexError):
        fields = Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
        return None if fields[0] == "Z" else _Process(int(fields[1]), int(fields[3]), fields[19])
    return None


def _identity(pid: int) -> str:
    """Returns a lasting name for a live process. Its number alone is reused, and means another in a container."""
    with contextlib.suppress(OSError):
        if process := _process(pid):
            return f"{os.stat('/proc/self/ns/pid').st_ino}:{pid}:{process.started}"
    return ""


def new_mark() -> str:
    """Returns a value of VARIABLE that names this agent and one of its runners."""
    return f"{_identity(os.getpid())}:{next(_numbers)}"


def _mark_of(pid: int) -> str:
    with contextlib.suppress(OSError):
        variables = b"\0" + Path(f"/proc/{pid}/environ").read_bytes()
        return variables.partition(f"\0{VARIABLE}=".encode())[2].partition(b"\0")[0].decode(errors="replace")
    return ""


def kill_descendants(runner: int, mark: str, older: set[int]) -> None:
    """Kills a runner, its session, whatever has its mark, and their children.

    `older` are the processes that were there before it, and are spared.
    """
    _kill(lambda pid, process: process.session == runner or _mark_of(pid) == mark, older, [runner])


def kill_abandoned() -> None:
    """Kills what the runners of dead agents left running."""
    namespace = _identity(os.getpid()).partition(":")[0]

    def abandoned(pid: int, process: _Process) -> bool:
        owner = _mark_of(pid).rpartition(":")[0]
        its_namespace, _, rest = owner.partition(":")
        agent = rest.partition(":")[0]
        return its_namespace == namespace and agent.isdecimal() and _identity(int(agent)) != owner

    _kill(abandoned, {os.getpid()}, [])


def _kill(belongs: Callable[[int, _Process], bool], spared: set[int], victims: list[int]) -> None:
    """Kills `victims`, the processes for which `belongs` holds, and their children.

    All are stopped before any is killed: a parent that saw its child die would go on, and succeed.
    """
    _signal(victims, signal.SIGSTOP)
    for _ in range(ROUNDS):
        live = {pid: process for pid in pids() - spared - set(victims) if (process := _process(pid))}
        new = {pid for pid, process in live.items() if belongs(pid, process) or process.parent in victims}
        while children := {pid for pid, process in live.items() if process.parent in new} - new:
            new |= children
        if not new:
            break
        _signal(new, signal.SIGSTOP)
        victims += new
    _signal(victims, signal.SIGKILL)


def _signal(processes: Iterable[int], number: int) -> None:
    for pid in processes:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)
