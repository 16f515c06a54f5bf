"""Runs the power commands, and `doctor` on the agents that come back. `scheduling.power` decides when."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from benchfleet_protocol.errors import LabError
from benchfleet_protocol.messages import DeviceId
from benchfleet_protocol.requests import PowerCycle
from benchfleet_protocol.util.logs import Log
from benchfleet_protocol.util.units import timestamp

from ..store.changes import Audited
from .scheduling.durable import DurableScheduler
from .scheduling.settings import Settings

POLL_S = 0.25


def run_command(command: list[str], folder: Path, timeout_s: float) -> str | None:
    """Runs a power command, and returns how it failed, or None. What it leaves running in the background stays."""
    try:
        with tempfile.TemporaryFile() as output:  # not a pipe, which such a process would keep open
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, cwd=folder, start_new_session=True
            )
            try:
                if not (status := process.wait(timeout_s)):
                    return None
                failure = f"exited with status {status}" if status > 0 else f"was killed by signal {-status}"
            except subprocess.TimeoutExpired:
                failure = f"did not end within {timeout_s:g} s"
                with contextlib.suppress(OSError):  # one that sudo started is not ours to kill
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
            output.seek(max(output.seek(0, os.SEEK_END) - 300, 0))
            said = " ".join(output.read(300).decode(errors="replace").split())
    except (OSError, ValueError) as error:
        return f"cannot be started: {getattr(error, 'strerror', None) or error}"
    return f"{failure}: {said}" if said else failure


class PowerControl:
    """Cycles one agent at a time, since many power strips mishandle two requests at once."""

    def __init__(self, durable: DurableScheduler, settings: Settings, home: Path, log: Log) -> None:
        self._durable, self._settings, self._home, self._log = durable, settings, home, log
        self._one_at_a_time = threading.Lock()
        self._closed = threading.Event()
        self._threads: list[threading.Thread] = []

    def start(self) -> None:
        """Starts to watch the agents that have a command."""
        for problem in self._durable.query(lambda scheduler, now: scheduler.power.unknown_agents()):
            self._log.warning("unknown agent", reason=problem)
        if self._settings.power:
            threading.Thread(target=self._keep_cycling, daemon=True).start()
            self._threads.append(checking := threading.Thread(target=self._keep_checking, daemon=True))
            checking.start()

    def close(self) -> None:
        """Ends any `doctor`, and waits for a power command: ended half way, it might leave its board off."""
        self._closed.set()
        with self._one_at_a_time:
            for thread in self._threads:
                thread.join()

    def cycle_by_request(self, request: PowerCycle, by: str) -> None:
        """Cycles an agent for an admin, and raises if that is refused or fails."""
        agent, ask = request.agent, self._durable.query
        with self._one_at_a_time:
            if request.id not in ask(lambda scheduler, now: scheduler.power.status(agent).requests):
                if self._closed.is_set():
                    raise LabError("the coordinator is shutting down")
                ask(lambda scheduler, now: scheduler.power.require_may_cycle(agent, by, now))
                self._log.info("power cycle requested", agent=agent, by=by)
                self._cycle(agent, request.id, by)
            if problem := ask(lambda scheduler, now: scheduler.power.status(agent).problem):
                raise LabError(f"{agent} was not power-cycled: {problem}")

    def _keep_cycling(self) -> None:
        while not self._closed.wait(POLL_S):
            with self._one_at_a_time, contextlib.suppress(LabError):  # the coordinator is shutting down
                # While the store is stalled, agents get no replies, so their silence means nothing.
                if not (self._durable.stalled or self._closed.is_set()) and (agent := self._next_to_cycle()):
                    self._cycle(agent)

    def _next_to_cycle(self) -> str | None:
        return self._durable.query(lambda scheduler, now: scheduler.power.next_to_cycle(now))

    def _cycle(self, agent: str, request: str | None = None, by: str = "benchfleet") -> None:
        entry = Audited(by, "power-cycle", agent, "" if request else "it had been offline for too long")
        self._durable.apply(lambda scheduler, now: [entry, *scheduler.power.cycle_began(agent, now, request)]).result()
        self._log.warning("power cycle", agent=agent)
        command, began = self._settings.power[agent], timestamp(time.time())
        failure = run_command(command, self._home, self._settings.power_timeout_s)
        problem = failure and f"the command {Path(command[0]).name} of {began} {failure}"
        if problem:
            self._log.error("power command failed", agent=agent, reason=failure)
        self._durable.apply(lambda scheduler, now: scheduler.power.cycle_ended(agent, problem, now)).result()

    def _keep_checking(self) -> None:
        while not self._closed.wait(POLL_S):
            if devices := self._durable.query(lambda scheduler, now: scheduler.power.next_to_check(now)):
                self._threads.append(checking := threading.Thread(target=self._check, args=(devices,), daemon=True))
                checking.start()

    def _check(self, devices: list[str]) -> None:
        """Runs `doctor`, which tells the scheduler of the devices that pass.

        It has a process of its own, since it loads engines and their plug-ins.
        """
        agent = DeviceId.parse(devices[0]).agent
        command = [sys.executable, "-m", "benchfleet", "doctor", "--on", agent, "--json"]
        variables = {**os.environ, "BENCHFLEET_HOME": str(self._home), "BENCHFLEET_LOGIN": ""}
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=variables) as process:
            while True:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    report, _ = process.communicate(timeout=POLL_S)
                    break
                if self._closed.is_set():
                    return process.kill()
        if not (failure := _first_failure(report, devices)):
            self._log.info("doctor passed", agent=agent)
        else:
            problem = f"doctor failed after the last cycle: {failure}"
            self._log.error("doctor failed", agent=agent, reason=problem)
            self._durable.apply(lambda scheduler, now: scheduler.power.check_failed(agent, problem))


def _first_failure(report: bytes, devices: list[str]) -> str | None:
    """Returns why one of these devices failed, by the output of `doctor --json`."""
    try:
        document = json.loads(report)
    except ValueError:
        return "it gave no report"
    if "error" in document:
        return str(document["error"]["message"])
    findings = (each for device in document["devices"] if device["name"] in devices for each in device["findings"])
    return next((finding["message"] for finding in findings if finding["level"] == "failure"), None)
