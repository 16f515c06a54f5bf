"""Finds what this interpreter can run. Runs on Python 3.5.

Each engine is probed in a child process, and all at the same time, so one that crashes, hangs or prints harms no other.
"""

import contextlib
import functools
import importlib
import json
import os
import signal
import sys
import tempfile
import time
from collections import OrderedDict
from typing import Any, Callable, Dict, Optional

from . import engines
from .exits import describe_exit, exit_status
from .faults import Absent

NEVER = float("inf")

Report = Dict[str, Any]


def probe(
    known: Optional[Dict[str, Report]] = None, built_in_s: float = NEVER, plug_in_s: float = NEVER
) -> Dict[str, Any]:
    """Returns each engine's report, and the devices of each kind of accelerator.

    The `known` reports are kept. The others have a time limit, which is longer for an engine that is built in.
    """
    kept = known or {}
    children = OrderedDict()  # type: Dict[str, Optional[_Child]]

    def start(name: str, timeout_s: float) -> None:
        children[name] = None if name in kept else _Child(functools.partial(_engine, name), timeout_s)

    plug_ins = engines.plug_ins()
    for shared in ["session"] + (["cuda.driver"] if sys.version_info >= (3, 8) else []):  # once, and not in each child
        with contextlib.suppress(ImportError):  # a board's Python may lack ctypes
            importlib.import_module("benchfleet_runner." + shared)
    gpus = _Child(_gpus, built_in_s) if sys.version_info >= (3, 6) else None
    for name in engines.OLDEST_PYTHON:
        start(name, built_in_s)
    for name in plug_ins:
        start(name, plug_in_s)
    reports = OrderedDict((name, child.report() if child else kept[name]) for name, child in children.items())
    return {"engines": reports, "kinds": {"cuda": gpus.report()} if gpus else {}}


def _engine(name: str) -> Report:
    try:
        module = engines.load(name)
        report = module.probe()
    except ImportError as error:
        if name in engines.OLDEST_PYTHON and error.name in ("numpy", name):
            raise Absent(str(error)) from None
        raise
    if not (isinstance(report, dict) and "version" in report and isinstance(report.get("devices"), dict)):
        raise ValueError("its probe must return a dict of its version and its devices")
    devices = {device: {key: str(value) for key, value in facts.items()} for device, facts in report["devices"].items()}
    spec_keys = [str(key) for key in getattr(module, "SPEC_KEYS", ())]
    return dict(report, version=str(report["version"]), devices=devices, spec_keys=spec_keys, file=module.__file__)


def _gpus() -> Report:
    from .cuda.devices import devices

    return {"devices": devices()}


class _Child:
    """A forked process that makes one report."""

    def __init__(self, make: Callable[[], Report], timeout_s: float) -> None:
        self._result, self._output = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        self._timeout_s = timeout_s
        self._deadline = time.monotonic() + timeout_s
        self._pid = os.fork()
        if not self._pid:
            try:
                os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
                os.dup2(self._output.fileno(), 1)
                os.dup2(self._output.fileno(), 2)
                os.write(self._result.fileno(), _encoded_report(make))
            finally:
                os._exit(0)

    def report(self) -> Report:
        """Waits for the report. Where there is none, it says why: `absent` if nothing is wrong, else the `problem`."""
        status = self._wait()
        with self._result, self._output:
            self._result.seek(0)
            self._output.seek(0)
            result, output = self._result.read().decode(), self._output.read(1 << 20).decode(errors="replace")
        if status is None:
            message = "its probe did not end within {:g} s; see probe_timeout in agent.toml".format(self._timeout_s)
            return {"problem": message, "timed_out": True}
        if result:
            return dict(json.loads(result))
        # After a fatal signal Python prints its stack, and what came before says more.
        printed = " ".join(output.partition("Fatal Python error")[0].split())[-300:]
        return {"problem": "its probe {}{}".format(describe_exit(status), printed and ": " + printed)}

    def _wait(self) -> Optional[int]:
        """Returns the child's status, or kills it at the deadline and returns None."""
        while True:
            pid, status = os.waitpid(self._pid, os.WNOHANG)
            if pid:
                return exit_status(status)
            if time.monotonic() > self._deadline:
                os.kill(self._pid, signal.SIGKILL)
                return None
            time.sleep(0.002)


def _encoded_report(make: Callable[[], Report]) -> bytes:
    try:
        return json.dumps(make(), allow_nan=False).encode()
    except Absent as error:
        return json.dumps({"absent": str(error)[:500]}).encode()
    except BaseException as error:
        reason = str(error) if isinstance(error, Exception) else ""
        return json.dumps({"problem": (reason or repr(error))[:500]}).encode()
