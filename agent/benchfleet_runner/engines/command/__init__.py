"""The command engine: starts a program that the agent lists, never through a shell. Runs on Python 3.5."""

import contextlib
import glob
import hashlib
import json
import os
import re
import shutil
import signal
import subprocess
import time
from typing import TYPE_CHECKING, Any, Dict, List, NamedTuple

from ...exits import describe_exit, exit_status
from ...faults import Fault
from ...recorder import PIECE, Recorder, peak_kibibytes
from ...session import Session, Tensors

if TYPE_CHECKING:
    from ...request import Request
    from .settings import CommandSettings  # noqa: F401

PR_SET_CHILD_SUBREAPER = 36

Ending = NamedTuple(
    "Ending", [("start_ns", int), ("duration_ns", int), ("failure", str), ("cpu_s", float), ("peak_kib", int)]
)


def probe() -> Dict[str, Any]:
    offered = {"cpu": {}}  # type: Dict[str, Any]
    with contextlib.suppress(ImportError):  # a board's Python may lack ctypes
        from ...cuda import devices

        offered.update(devices.usable())
    return {"version": "1", "devices": offered, "runs_programs": True}


class ProgramSession(Session):
    """A run in which one of the agent's programs does the work, in place of a model and a timing loop."""

    in_process = False

    def find_program(self, name: str) -> str:
        program = self.request["programs"].get(name)
        if not program or not os.access(program, os.X_OK):
            raise Fault("the program {} is not, or no longer, on this agent".format(name), "lab")
        self.recorder.conditions(program_sha256=_sha256(program))
        return program

    def variables(self, own: Dict[str, str]) -> Dict[str, str]:
        """Returns the program's environment, in which it sees only the run's GPU."""
        gpus = "" if self.device.partition(":")[0] == "cpu" else _claim_gpu(self.request, self.recorder)
        return dict(dict(os.environ, **own), CUDA_VISIBLE_DEVICES=gpus)

    def inputs(self) -> Tensors:
        return {}

    def outputs(self) -> Tensors:
        return {}


class CommandSession(ProgramSession):
    """One start of any program."""

    def load(self) -> None:
        request, recorder = self.request, self.recorder
        settings = self.settings  # type: CommandSettings
        program = self.find_program(settings["program"])

        kind = self.device.partition(":")[0]
        values = {"datasets." + name: path for name, path in request["datasets"].items()}
        values.update({"folder": os.getcwd(), "device.name": self.device, "device.kind": kind})
        values["device.index"] = "-1" if kind == "cpu" else "0"  # among the GPUs that it sees
        self._variables = self.variables({name: _fill(pieces, values) for name, pieces in settings["env"].items()})
        unshare_hardlinks()
        if "template" in settings:
            _render(settings["template"], values, recorder)
        self._command = [program] + [_fill(argument, values) for argument in settings["args"]]

    def measure(self, inputs: Tensors) -> int:
        """Runs the program, and records the files that it wrote."""
        settings, recorder = self.settings, self.recorder
        before = {path: _stamp(path) for path in _files()}
        with recorder.quiet("timing"):
            ended = run_program(self._command, self._variables)
        recorder.metric("cpu_s", ended.cpu_s, "s")
        recorder.metric("peak_memory_mib", ended.peak_kib / 1024, "MiB")
        if ended.peak_kib <= (peak_kibibytes() or 0) + 1024:  # the kernel's count starts at this process's own size
            recorder.warning(
                "memory_floor", "The program is smaller than its runner, so peak_memory_mib is only a bound."
            )
        written = {pattern: _written(pattern, before) for pattern in settings["outputs"]}
        template = settings.get("template", {}).get("name")
        for name in sorted({name for names in written.values() for name in names}):
            _record_file(name, name + ".after" if name == template else name, recorder)
        missing = [pattern for pattern in settings["outputs"] if not written[pattern]]
        recorder.write(
            "program", missing=missing, start_ns=ended.start_ns, duration_ns=ended.duration_ns, failure=ended.failure
        )
        return 1


create_session = CommandSession


def _sha256(path: str) -> Any:
    digest = hashlib.sha256()
    with contextlib.suppress(PermissionError), open(path, "rb") as file:
        for data in iter(lambda: file.read(PIECE), b""):
            digest.update(data)
        return digest.hexdigest()


def _claim_gpu(request: "Request", recorder: Recorder) -> str:
    """Returns the value of CUDA_VISIBLE_DEVICES that shows the program only the run's GPU."""
    from ...cuda import devices

    ordinal, facts = devices.claim(request, recorder), request["facts"]
    # By UUID, since the agent may itself see only some GPUs. A Jetson has one, and may not know it by UUID.
    return str(ordinal if facts.get("gpu_integrated") == "true" else facts["gpu_uuid"])


def unshare_hardlinks() -> None:
    """Copies the files that share a blob.

    Files with the same bytes are hard links, and the program may write to one of them.
    """
    for path in _files():
        if os.stat(path).st_nlink > 2:
            os.replace(shutil.copyfile(path, path + ".own"), path)


def _files() -> List[str]:
    return [os.path.normpath(os.path.join(folder, name)) for folder, _, names in os.walk(".") for name in names]


def _stamp(path: str) -> Any:
    stat = os.stat(path)
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


def _fill(pieces: List[Any], values: Dict[str, str]) -> str:
    """Joins a template's pieces. Each is a text, or a placeholder with the rules for quoting its value."""

    def filled(name: str, quoting: Dict[str, Any]) -> str:
        refused = re.search(quoting["refuse"], values[name])
        if refused:
            raise Fault(
                "{} cannot hold the {!r} in {}, which is {{{}}} on this agent".format(
                    quoting["format"], refused.group(), values[name], name
                )
            )
        return "{0}{1}{0}".format(quoting["quote"], values[name].translate(str.maketrans(quoting["escape"])))

    return "".join(piece if isinstance(piece, str) else filled(piece["name"], piece["quoting"]) for piece in pieces)


def _render(template: Dict[str, str], values: Dict[str, str], recorder: Recorder) -> None:
    with open(template["pieces"]) as source:
        data = _fill(json.load(source), values).encode("utf-8", "surrogateescape")
    os.remove(template["pieces"])
    with open(template["name"], "xb") as file:
        file.write(data)
    _record_file(template["name"], template["name"], recorder)


def run_program(command: List[str], variables: Dict[str, str], stdout: Any = None) -> Ending:
    """Runs the program to its end, and kills whatever it leaves running."""
    _adopt_orphans()
    started = time.monotonic()
    try:  # it inherits the host's lock, and prints to the agent
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=stdout, env=variables, close_fds=False)
    except OSError as error:
        raise Fault("{} cannot be started: {}".format(command[0], error.strerror)) from None
    ended = 0
    while ended != child.pid:
        ended, status, usage = os.wait4(-1, 0)
    duration = time.monotonic() - started
    child.returncode = status
    _kill_children()
    failure = describe_exit(exit_status(status)) if status else ""
    return Ending(
        round(started * 1e9), round(duration * 1e9), failure, usage.ru_utime + usage.ru_stime, usage.ru_maxrss
    )


def _adopt_orphans() -> None:
    """Makes this process the parent of whatever the program leaves running, so that it can be found."""
    with contextlib.suppress(ImportError, AttributeError):  # a board's Python may lack ctypes
        import ctypes

        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _kill_children() -> None:
    with contextlib.suppress(OSError):
        while True:
            with open("/proc/self/task/{}/children".format(os.getpid())) as file:
                children = [int(pid) for pid in file.read().split()]
            if not children:
                return
            for child in children:  # whose own children then become ours
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)


def _written(pattern: str, before: Dict[str, Any]) -> List[str]:
    """Returns the files that match the pattern, but for those that are still as they were shipped."""
    names = [name for name in glob.glob(pattern, recursive=True) if os.path.isfile(name)]
    for name in names:
        if not os.path.realpath(name).startswith(os.path.join(os.path.realpath("."), "")):
            raise Fault("the output {} leads outside the run's folder, so it was not collected".format(name))
    return [name for name in names if _stamp(name) != before.get(name)]


def _record_file(path: str, name: str, recorder: Recorder) -> None:
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        for _ in range(0, max(size, 1), PIECE):
            recorder.write("file", file.read(PIECE), name="folder/" + name, size=size)
