"""Watches one runner: copies its records and output to the journal, keeps its time limits, and says how it ended."""

import contextlib
import json
import signal
import time
from collections.abc import Callable
from typing import Any

from benchfleet_protocol.journal import DamagedRecord, Decoder
from benchfleet_protocol.messages import Task

from . import host
from .cooling import cool
from .measurement_gate import MeasurementGate
from .outcome import Failure, NoRoom
from .process import RunnerProcess, describe_exit
from .sampler import Sampler
from .spool import JournalWriter

EXIT_S = 5.0
TAIL = 16 << 10

Report = Callable[[str, dict[str, float]], None]  # the phase, and running statistics


class Supervisor:
    def __init__(
        self, task: Task, journal: JournalWriter, quiet: MeasurementGate, output_size: int, report: Report
    ) -> None:
        self._task, self._journal, self._quiet, self._report = task, journal, quiet, report
        self._decoder = Decoder()
        self._pass = "load"
        self._measuring = contextlib.ExitStack()
        self._limit = "build_timeout", task.build_timeout_s
        self._deadline = time.monotonic() + task.build_timeout_s
        self._last: dict[str, Any] | None = None  # the runner's `done` or `error`
        self._output_room, self._tail = output_size, b""
        self._sampler: Sampler | None = None
        self._releases = False  # whether killing the runner would leave something on its device
        self.wants_recovery = False  # should the run fail

    def supervise(self, process: RunnerProcess, place: dict[str, Any], check_stop: Callable[[], None]) -> None:
        """Returns if the runner finished its work, and raises a Failure if not. `place` tells it of this host."""
        self._process, self._gpu_uuid, self._check_stop = process, place["facts"].get("gpu_uuid"), check_stop
        process.tell(json.dumps({"engine": self._task.engine, "settings": self._task.settings, **place}))
        with self._measuring:
            try:
                ended = self._watch()
            finally:
                if self._releases and not self._last and not process.ended():
                    self._take("output", process.stop(EXIT_S))
            status = process.kill()
            for pipe, data in process.rest():
                self._take(pipe, data)
        if self._output_room < 0:
            notice = f"\n[{-self._output_room} bytes past the agent's output_size were cut. The output ended:]\n"
            self._journal.note("output", notice.encode() + self._tail, cut=True)
        if self._last is None:
            # No crash gives SIGTERM. A batch system sends it to every process of a job that it ends.
            fault = "lab" if status == -signal.SIGTERM else "job"
            raise Failure(fault, self._explain(status if ended else None), device_at_fault=False)
        if self._last.get("no_room"):
            raise NoRoom(self._last["message"])
        if self._last["kind"] == "error":
            fault = "lab" if self._last["fault"] == "lab" else "job"
            raise Failure(fault, self._last["message"], device_at_fault=not self._last.get("stopped"))

    def _watch(self) -> bool:
        """Follows the runner until it ends or meets its time limit. Returns whether it ended."""
        while not (ended := self._process.ended()) and time.monotonic() < self._deadline:
            if not self._last:
                self._check_stop()
            for pipe, data in self._process.read(0.1):
                self._take(pipe, data)
            if self._sampler:
                self._sampler.write()
        return ended

    def _explain(self, status: int | None) -> str:
        key, seconds = self._limit
        what = f"met its time limit of {seconds:g} s (timing.{key})" if status is None else describe_exit(status)
        lines = [line.strip() for line in self._tail.decode(errors="replace").splitlines() if line.strip()]
        # After a fatal signal Python prints its stack; the log has that, and what came before says more.
        telling = [line for line in lines if not line.startswith(('File "', "Extension modules", "Current thread"))]
        last = f"its last output: {' | '.join(telling[-3:])[-500:]}" if telling else "it printed nothing"
        return f"the runner {what} in the {self._pass} pass; {last}"

    def _take(self, pipe: str, data: bytes) -> None:
        if pipe == "output":
            if self._output_room > 0:
                self._journal.note("output", data[: self._output_room])
            self._output_room -= len(data)
            self._tail = (self._tail + data)[-TAIL:]
            return
        try:
            for record in self._decoder.feed(data):
                self._journal.append(record.raw)
                self._follow(record.header)
        except DamagedRecord as error:
            raise Failure("job", f"something in the runner wrote to its record pipe: {error}") from None

    def _follow(self, header: dict[str, Any]) -> None:
        if header["kind"] == "progress":
            if self._task.progress_renews:
                self._deadline = time.monotonic() + self._task.timeout_s
            self._report(self._pass, {key: value for key, value in header.items() if key != "kind"})
        elif header["kind"] == "recover":
            self.wants_recovery = True
        elif header["kind"] == "release":
            self._releases = True
        elif header["kind"] in ("done", "error"):
            self._last, self._deadline = header, time.monotonic() + EXIT_S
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
                self._limit, self._deadline = ("timeout", self._task.timeout_s), time.monotonic() + self._task.timeout_s

    def _cool(self) -> None:
        """Now, not before the launch: building an engine heats a device."""

        def pause(temperature_c: float) -> None:
            self._check_stop()
            self._report("cooling", {"temperature_c": temperature_c})

        if self._pass == "timing" and (to_c := self._task.cool_to_c) is not None:
            values = cool(to_c, self._task.cool_timeout_s, self._gpu_uuid, self._process.pid, pause)
            self._journal.note("telemetry", during=self._pass, values=values)
            self._report(self._pass, {})

    def _start_measuring(self) -> None:
        self._measuring.enter_context(self._quiet.measuring())
        self._journal.note("telemetry", during=self._pass, values=host.telemetry())
        if self._pass == "timing":
            self._sampler = Sampler(self._journal, self._gpu_uuid, self._process.pid)
            self._measuring.callback(self._sampler.close)
        load, name = host.OtherLoad(self._process.pid), self._pass
        self._measuring.callback(
            lambda: self._journal.note(
                "telemetry", during=name, values={**host.telemetry(), "other_load_cores": load.cores()}
            )
        )
        self._process.tell("go")
