"""Runs uv, which makes virtual environments and installs wheels into them."""

import contextlib
import os
import re
import shutil
import sysconfig
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from benchfleet_runner.exits import describe_exit
from benchfleet_runner.faults import Fault, NoRoom

from .config import Environment
from .process import ChildProcess

WHEELS_ONLY = "--only-binary", ":all:"  # so that no package's build script runs
_OUT_OF_REACH = "error sending request|Failed to fetch|Request failed|HTTP status server error"


class NoSolution(Fault):
    """No set of wheels meets the requirements."""


@dataclass(frozen=True)
class Uv:
    """uv for the Python of `base`. All that it downloads stays in `folder`."""

    base: Environment
    folder: Path
    locks: Sequence[int]
    log: Callable[[bytes], None]
    check_stop: Callable[[], None]

    def create(self, path: Path, requirements: Sequence[str]) -> dict[str, str]:
        """Makes an environment that can be moved, and returns its packages' versions."""
        self._run("venv", "--relocatable", "--no-project", "--python", self._base_python(), str(path))
        python = "--python", str(path / "bin" / "python")
        self._run("pip", "install", *python, *WHEELS_ONLY, "--", *requirements)
        return _pins(self._run("pip", "freeze", "--quiet", *python, logged=False))

    def releases(self, requirement: str) -> list[str]:
        """Returns the versions that meet a requirement and have a wheel for this host, the oldest first.

        uv cannot list them, so it is asked for the newest again and again. That way they come from its own indexes.
        """
        versions: list[str] = []
        path = self.folder / "requirements.in"
        command = ["pip", "compile", "--quiet", "--no-deps", "--python", self._base_python(), *WHEELS_ONLY]
        command += ["--prerelease", "explicit"]  # or those would follow, out of order, once the releases ran out
        path.write_text(f"{requirement}\n")
        with contextlib.suppress(NoSolution):
            while pins := _pins(self._run(*command, "--output-file", "pins.txt", str(path), read="pins.txt")):
                ((name, version),) = pins.items()
                versions.insert(0, version)
                path.write_text(f"{path.read_text()}{name}!={version}\n")
        return versions

    def _base_python(self) -> str:
        python = os.path.expanduser(self.base.python)
        return shutil.which(python) or python  # uv would take a bare name for a version

    def _run(self, *arguments: str, logged: bool = True, read: str | None = None) -> str:
        """Runs a command of uv's. Returns what it printed, or else the file to `read`."""
        search_path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
        if not (program := shutil.which("uv", path=search_path)):
            raise Fault("this agent has no uv; install it with pip beside the agent, or put it on the agent's PATH")
        ours = {"UV_CACHE_DIR": str(self.folder / "cache"), "UV_PYTHON_DOWNLOADS": "never", "NO_COLOR": "1"}
        environment = replace(self.base, env=self.base.env | ours)
        output = b""
        with contextlib.closing(
            ChildProcess(lambda _: [program, *arguments], environment, self.folder, self.locks)
        ) as process:
            while not process.ended():
                self.check_stop()
                output += b"".join(data for _, data in process.read(0.1))
            status = process.kill()
            output += b"".join(data for _, data in process.drain())
        if logged and output:
            self.log(output)
        if status:
            raise _failure(status, output.decode(errors="replace"))
        return (self.folder / read).read_text() if read else output.decode(errors="replace")


def _pins(text: str) -> dict[str, str]:
    return dict(re.findall(r"(?m)^([\w.-]+)==(\S+)", text))


def _failure(status: int, output: str) -> Fault:
    """Returns the fault of a failed command. An index that is out of reach says nothing of the packages."""
    said = " ".join(re.sub(r"(?s).*?^error: ", "", output, count=1, flags=re.MULTILINE).split())[:600]
    if "No space left on device" in output:
        return NoRoom(f"uv failed: {said}")
    if status < 0:
        return Fault(f"uv {describe_exit(status)}", "lab", device_at_fault=False)
    if re.search(_OUT_OF_REACH, output):
        return Fault(f"uv cannot reach the package index: {said}", "lab", device_at_fault=False)
    return (NoSolution if "No solution found" in output else Fault)(f"uv failed: {said}")
