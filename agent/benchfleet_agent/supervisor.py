"""Watches one runner: copies its records and output to the journal, keeps its time limits, and says how it ended."""

import contextlib
import json
import math
import signal
import time
from collections.abc import Callable
from typing import Any

from benchfleet_protocol.journal import DamagedRecord, Decoder
from benchfleet_protocol.messages import Task
from benchfleet_runner.exits import describe_exit
from benchfleet_runner.faults import Fault, NoRoom

from .cpus import Cpus
from .measurement_gate import MeasurementGate
from .process import RunnerProcess
from .sensors import host
from .sensors.cooling import cool
from .sensors.sampler import Sampler, Target
from .spool import JournalWriter

EXIT_S = 5.0
TAIL_BYTES = 16 << 10

Report = Callable[[str, dict[str, float]], None]  # the phase, and running statistics


class Supervisor:
    """The agent's side of one run's pipes."""

    def __init__(
        self, task: Task, journal: JournalWriter, gate: MeasurementGate, output_size: int, report: Report
    ) -> None:
        self._task = task
        self._journal = journal
        self._gate = gate
        self._report = report
        self._decoder = Decoder()
        self._pass = "load"
        self._measuring = contextlib.ExitStack()
        self._limit = "build_timeout", task.build_timeout_s
        self._deadline = time.monotonic() + task.build_timeout_s
        self._outcome: dict[str, Any] | None = None  # the runner's `done` or `error`
        self._output_room = output_size
        self._tail = b""
        self._sampler: Sampler | None = None
        self._releases = False  # whether killing the runner would leave something on its device
        self.wants_recovery = False  # whether the device needs cleaning if the run fails
        self.on_done: Callable[[], None] = lambda: None  # called when the runner has succeeded, and has only to exit

    def supervise(
        self, process: RunnerProcess, host_request: dict[str, Any], cpus: Cpus | None, check_stop: Callable[[], None]
    ) -> None:
        """Returns if the runner finished its work, and raises a Fault if not.

        `host_request` has the keys of the request that describe this host, and `cpus` are those of a pinned runner.
        """
        self._process = process
        self._target = Target(process.pid, host_request["facts"].get("gpu_uuid"), cpus, host_request["device"] == "cpu")
        self._check_stop = check_stop
        process.send_line(json.dumps({"engine": self._task.engine, "settings": self._task.settings, **host_request}))
        with self._measuring:
            try:
                ended = self._watch()
            finally:
                if self._releases and not self._outcome and not process.ended():
                    self._copy("output", process.stop(EXIT_S))
            status = process.kill()
            for pipe, data in process.drain():
                self._copy(pipe, data)
        if self._output_room < 0:
            notice = f"\n[{-self._output_room} bytes past the agent's output_size were cut. The output ended:]\n"
            self._journal.note("output", notice.encode() + self._tail, cut=True)
        if self._outcome is None:
            # No crash gives SIGTERM. A batch system sends it to every process of a job that it ends.
            fault = "lab" if status == -signal.SIGTERM else "job"
            raise Fault(self._explain(status if ended else None), fault, device_at_fault=False)
        if self._outcome.get("no_room"):
            raise NoRoom(self._outcome["message"])
        if self._outcome["kind"] == "error":
            fault = "lab" if self._outcome["fault"] == "lab" else "job"
            raise Fault(self._outcome["message"], fault, device_at_fault=not self._outcome.get("stopped"))

    def counted_power_of(self, cpus: set[int]) -> bool:
        """Tells whether work on these CPUs is part of the power that was read during timing."""
        return bool(self._sampler and self._sampler.counts_power_of(cpus))

    def _watch(self) -> bool:
        """Follows the runner until it ends or meets its time limit. Returns whether it ended."""
        while not (ended := self._process.ended()) and time.monotonic() < self._deadline:
            if not self._outcome:
                self._check_stop()
            for pipe, data in self._process.read(0.1):
                self._copy(pipe, data)
            if self._sampler:
                self._sampler.write()
        return ended

    def _explain(self, status: int | None) -> str:
        """Returns the message for a runner that ended without an outcome. `status` is None if it timed out."""
        key, seconds = self._limit
        what = f"met its time limit of {seconds:g} s (timing.{key})" if status is None else describe_exit(status)
        lines = [line.strip() for line in self._tail.decode(errors="replace").splitlines() if line.strip()]
        # After a fatal signal Python prints its stack; the log has that, and what came before says more.
        useful = [line for line in lines if not line.startswith(('File "', "Extension modules", "Current thread"))]
        last = f"its last output: {' | '.join(useful[-3:])[-500:]}" if useful else "it printed nothing"
        return f"the runner {what} in the {self._pass} pass; {last}"

    def _copy(self, pipe: str, data: bytes) -> None:
        """Copies what came on one of the runner's pipes to the journal."""
        if pipe == "output":
            if self._output_room > 0:
                self._journal.note("output", data[: self._output_room])
            self._output_room -= len(data)
            self._tail = (self._tail + data)[-TAIL_BYTES:]
            return
        try:
            for record in self._decoder.feed(data):
                self._journal.append(record.raw)
                self._handle_record(record.header)
        except DamagedRecord as error:
            raise Fault(f"something in the runner wrote to its record pipe: {error}") from None

    def _handle_record(self, header: dict[str, Any]) -> None:
        """Acts on a record that changes the runner's phase or time limit."""
        if header["kind"] == "progress":
            if self._task.progress_renews:
                self._deadline = time.monotonic() + self._task.timeout_s
            self._report(self._pass, {key: value for key, value in header.items() if key != "kind"})
        elif header["kind"] == "build_wait":  # the other run has a limit of its own, and may yet be cancelled
            self._deadline = math.inf if header["waiting"] else time.monotonic() + self._limit[1]
            self._report("build_wait" if header["waiting"] else self._pass, {})
        elif header["kind"] == "recover":
            self.wants_recovery = True
        elif header["kind"] == "release":
            self._releases = True
        elif header["kind"] in ("done", "error"):
            self._outcome = header
            self._deadline = time.monotonic() + EXIT_S
            if header["kind"] == "done":
                self._measuring.close()  # first, so that the sensors count nothing of what follows
                self.on_done()
        elif header["kind"] == "pass":
            self._measuring.close()
            self._pass = header["name"]
            self._report(self._pass, {})
            if header["quiet"]:
                asked = time.monotonic()
                self._cool()
                self._start_measuring()
                self._deadline += time.monotonic() - asked
            if self._pass != "load" and self._limit[0] == "build_timeout":
                self._limit = "timeout", self._task.timeout_s
                self._deadline = time.monotonic() + self._task.timeout_s

    def _cool(self) -> None:
        """Lets the device cool just before timing, and not before the run: building an engine heats it."""

        def pause(temperature_c: float) -> None:
            self._check_stop()
            self._report("cooling", {"temperature_c": temperature_c})

        if self._pass == "timing" and (to_c := self._task.cool_to_c) is not None:
            values = cool(to_c, self._task.cool_timeout_s, self._target, pause)
            self._journal.note("telemetry", during=self._pass, values=values)
            self._report(self._pass, {})

    def _start_measuring(self) -> None:
        """Pauses transfers, starts the sensors, and tells the runner to go on."""
        cpus = self._target.cpus
        self._measuring.enter_context(self._gate.measuring())
        self._journal.note("telemetry", during=self._pass, values=host.telemetry(cpus=cpus))
        if self._pass == "timing":
            self._sampler = Sampler(self._journal.note, self._target)
            self._measuring.callback(self._sampler.close)
        load = host.OtherLoad(self._process.pid, cpus)
        name = self._pass
        self._measuring.callback(
            lambda: self._journal.note(
                "telemetry", during=name, values={**host.telemetry(cpus=cpus), "other_load_cores": load.cores()}
            )
        )
        self._process.send_line("go")
