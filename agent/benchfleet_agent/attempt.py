"""Carries out one attempt in its own thread: fetches the files, locks the host, runs, and uploads the journal."""

import contextlib
import errno
import functools
import json
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchfleet_protocol import __version__, serde
from benchfleet_protocol.errors import LabError, Unreachable
from benchfleet_protocol.messages import (
    Assignment,
    AttemptStatus,
    Blob,
    CommitUpload,
    DeviceCapabilities,
    DeviceId,
    EnvironmentTask,
    Task,
    choose_environment,
)
from benchfleet_protocol.util import scratch
from benchfleet_protocol.util.retry import retrying
from benchfleet_runner.faults import Fault, NoRoom

from . import cpus, environments, resources
from .config import Environment
from .context import AgentContext, CapabilitiesChanged, Delivered
from .disk import MIN_FREE_BYTES, format_mebibytes
from .neighbours import Neighbours
from .process import RunnerProcess
from .sensors import host
from .spool import JournalWriter
from .supervisor import Supervisor
from .transfers import Transfers
from .uv import Uv

RECOVERY_S = 30.0


def _configured_paths(kind: str, names: list[str], paths: dict[str, str]) -> dict[str, str]:
    """Returns the paths that the agent's config gives to these programs or datasets."""
    for name in names:
        if name not in paths or not Path(paths[name]).exists():
            raise Fault(f"this agent no longer has the {kind} {name}", "lab")
    return {name: paths[name] for name in names}


class AttemptWorker:
    """One attempt on this agent, from its assignment until its journal is delivered."""

    def __init__(self, context: AgentContext, status: AttemptStatus) -> None:
        self._context = context
        self._status = status
        self._log = context.log.bind(attempt=status.attempt)
        self._journal = JournalWriter(context.spool, status, context.config.spool_size)
        self._stopped = threading.Event()
        self._stop_reason = ""
        self._transfers = Transfers(context, status.attempt, self._journal)
        self._cpus: cpus.Cpus | None = None  # if it is pinned
        self._staged = False

    def stop(self, reason: str) -> None:
        """Asks the attempt to end. Any thread may call it, and the first reason is the one recorded."""
        self._stop_reason = self._stop_reason or reason
        self._stopped.set()

    def run(self, assignment: Assignment) -> None:
        """Runs the attempt and delivers its journal, whether or not it succeeds."""
        capabilities, task = self._context.inventory.capabilities, assignment.task
        offered = (device for device in capabilities.devices if device.name == assignment.device)
        device = next(offered, DeviceCapabilities(assignment.device, {}))
        self._cpus = resources.cpus_for(capabilities, device, task.shares_host)
        with contextlib.ExitStack() as stack:
            neighbours = stack.enter_context(self._context.occupancy.enter(self._cpus or cpus.allowed()))
            if self._cpus:
                stack.enter_context(self._transfers.on_own_thread())
            is_delivered = self._deliver(self._carry_out(assignment, device, neighbours))
        if is_delivered:  # only now, or the next attempt would count this one as a neighbour
            self._context.notify(Delivered(self._status.attempt))

    def _carry_out(self, assignment: Assignment, device: DeviceCapabilities, neighbours: Neighbours) -> CommitUpload:
        """Runs the attempt, ends its journal, and returns the message that commits that."""
        failure = None
        try:
            self._execute(assignment, device, neighbours)
        except Fault as error:
            failure = error
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            failure = NoRoom(f"on the agent: {error}") if full else Fault(f"on the agent: {error}", "lab")
        except Exception as error:  # whatever went wrong, the coordinator must hear that the attempt is over
            self._log.exception("attempt failed")
            failure = Fault(f"on the agent: {error}", "lab")
        with contextlib.suppress(OSError):
            failure = failure and self._diagnose(failure, assignment.task, neighbours)
        commit = self._journal.finish(failure)
        if commit.fault:
            self._transfers.unlink_from_inbox()  # `recover` may yet append to it
        self._log.info("attempt ended", error=failure and str(failure))
        return commit

    def _diagnose(self, failure: Fault, task: Task, neighbours: Neighbours) -> Fault:
        """Returns the failure, with its blame corrected where the state of the disk tells more than the error did."""
        context = self._context
        # A program may do as it likes with its own files.
        if failure.fault == "job" and not task.programs and self._staged:
            if not self._journal.work.is_dir() or context.cache.is_truncated(task.files):
                return Fault(f"the run's files were deleted or cut short on the agent: {failure}", "lab")
            if context.cache.has_rotted(task.files):
                return Fault(f"a model in the agent's cache was damaged: {failure}", "lab")
            if self._free_bytes() < MIN_FREE_BYTES:  # libraries report a full disk in many ways
                failure = NoRoom(f"the agent's disk filled up: {failure}")
        if isinstance(failure, NoRoom):
            scratch.remove(self._journal.work)
            self._journal.truncate()
            if self._free_bytes() < MIN_FREE_BYTES:
                context.cache.evict(keep=0)
            if (room := self._free_bytes()) < MIN_FREE_BYTES:
                message = f"the agent's disk is full: {format_mebibytes(room)} are free"
                return Fault(message, "lab", device_at_fault=not neighbours.count)  # one of them may have filled it
        return failure

    def _free_bytes(self) -> int:
        return shutil.disk_usage(self._context.spool).free

    def recover(self) -> None:
        """Delivers a journal that an earlier session of the agent left in the spool."""
        if self._deliver(self._journal.recover()):
            self._context.notify(Delivered(self._status.attempt))

    def _deliver(self, commit: CommitUpload) -> bool:
        self._report("upload", {})
        return self._transfers.deliver(commit)

    def _download(self, blob: Blob, offset: int) -> Iterator[bytes]:
        self._check_stop()
        return self._transfers.download(blob, offset, self._stopped.is_set)

    def _report(self, phase: str, progress: dict[str, float]) -> None:
        status = replace(self._status, phase=phase, progress=progress)
        if status != self._status:
            self._status = status
            self._context.notify(status)

    def _check_stop(self) -> None:
        if self._stopped.is_set():
            raise Fault(self._stop_reason, "lab", device_at_fault=False)

    def _pause(self, seconds: float) -> None:
        self._stopped.wait(seconds)
        self._check_stop()

    def _execute(self, assignment: Assignment, device: DeviceCapabilities, neighbours: Neighbours) -> None:
        context = self._context
        task = assignment.task
        environment = choose_environment(device.engines.get(task.engine, {}), task.environment)
        context.spool.mkdir(parents=True, exist_ok=True)
        conditions: dict[str, Any] = {
            **device.facts,
            **({"cpus": cpus.to_text(self._cpus)} if self._cpus else {}),
            "agent_version": __version__,
            "environment": environment,
            "disk_free_mib": self._free_bytes() >> 20,
            "neighbours": 0,
        }
        if created := context.inventory.created.get(environment or ""):
            conditions["packages"] = created.packages
        self._journal.create(device=device.name, task=serde.dump(task), conditions=conditions, origin=assignment.origin)
        if task.environment_task:
            return self._change_environment(task.environment_task, task.timeout_s)
        if environment is None:  # an admin may have removed it
            message = f"{device.name} no longer has {task.engine} in the environment asked for"
            raise Fault(message, "lab", device_at_fault=False)
        if self._cpus or task.shares_host:  # a standby runner is not pinned, and its loading would be a neighbour
            context.standby.close()
        self._pin()
        with context.cache.using(set(task.files.values()), functools.partial(self._wait_in, "cache")):
            self._report("fetch", {})
            self._stage(task)
            is_shared = task.shares_host and device.resources
            self._journal.measure_room(resources.most_at_once(context.inventory.capabilities) if is_shared else 1)
            self._run_runner(assignment, device, context.inventory.environments[environment], neighbours)

    def _change_environment(self, task: EnvironmentTask, timeout_s: float) -> None:
        """Does an admin's task while the host is locked. It ends only once the coordinator knows what has changed."""
        context = self._context
        context.standby.close()
        with context.host_lock.hold(functools.partial(self._wait_in, "lock")) as lock:
            self._report("environment", {})
            deadline = time.monotonic() + timeout_s

            def check_stop() -> None:
                self._check_stop()
                if time.monotonic() > deadline:
                    raise Fault(f"uv did not end within {timeout_s:g} s")

            def uv_in(folder: Path) -> Uv:
                log = functools.partial(self._journal.note, "output")
                return Uv(context.config.environments["default"], folder, [lock.fileno()], log, check_stop)

            outcome = environments.carry_out(task, context.config, context.inventory, uv_in)
        context.notify(changed := CapabilitiesChanged(context.inventory.capabilities))
        self._journal.note("conditions", values=outcome)
        while not (changed.registered.wait(0.1) or self._stopped.is_set()):
            pass

    def _pin(self) -> None:
        """Pins the attempt's thread. The runner, and every thread that either starts, inherits that."""
        if self._cpus:
            with contextlib.suppress(OSError):
                os.sched_setaffinity(0, self._cpus)
            if lost := self._cpus - cpus.allowed():
                raise Fault(f"this agent can no longer use the cores {cpus.to_text(lost)}; restart it", "lab")

    def _stage(self, task: Task) -> None:
        may_be_changed = bool(task.programs and task.shares_host)  # by a program, under a neighbour that reads them
        try:
            for trial in retrying(Unreachable, self._stopped):
                with trial:
                    self._context.cache.stage(
                        task.files, self._journal.work, self._download, self._pause, copy=may_be_changed
                    )
        except LabError as error:
            self._check_stop()
            raise Fault(f"cannot fetch the run's files: {error}", "lab", device_at_fault=False) from None
        self._staged = True

    def _run_runner(
        self, assignment: Assignment, device: DeviceCapabilities, environment: Environment, neighbours: Neighbours
    ) -> None:
        context, task, work = self._context, assignment.task, self._journal.work
        host_request = {
            "device": "cpu" if DeviceId("", device.name).kind == "cpu" else device.name,  # a set is all that it sees
            "facts": device.facts,
            "spec_keys": task.spec_keys,
            "cores": host.cores(),
            "cache": str(context.cache.folder),
            "plugins": context.config.plugins,
            "programs": _configured_paths("program", task.programs, context.config.programs),
            "datasets": _configured_paths("dataset", task.datasets, context.config.datasets),
        }
        with context.host_lock.hold(functools.partial(self._wait_in, "lock")) as lock, self._transfers.share_journal():
            self._check_stop()
            spawn = functools.partial(RunnerProcess, environment, "run", work, [lock.fileno()])
            supervisor = Supervisor(task, self._journal, self._transfers.gate, context.config.output_size, self._report)
            if assignment.more_follow and not (self._cpus or task.shares_host):
                supervisor.on_done = functools.partial(context.standby.start, environment, task.engine)
            try:
                standby = context.standby.take(environment, task.engine, work, lock.fileno())
                with contextlib.closing(standby or spawn()) as process:
                    self._log.info("runner started", pid=process.pid, device=device.name, engine=task.engine)
                    supervisor.supervise(process, host_request, self._cpus, self._check_stop)
            except Fault:
                if supervisor.wants_recovery:
                    self._recover_device(spawn, task.engine)
                with contextlib.suppress(Fault, OSError):  # the first error says more
                    self._note_neighbours(neighbours, supervisor)
                raise
            self._note_neighbours(neighbours, supervisor)

    def _note_neighbours(self, neighbours: Neighbours, supervisor: Supervisor) -> None:
        if neighbours.count:
            shared = {"power_shared": True} if supervisor.counted_power_of(set(neighbours.cpus)) else {}
            self._journal.note("conditions", values={"neighbours": neighbours.count, **shared})

    def _recover_device(self, spawn: Callable[[], RunnerProcess], engine: str) -> None:
        """Has a new runner clean the device after one that died or was killed. The host is still locked."""
        with contextlib.suppress(OSError), contextlib.closing(spawn()) as process:
            process.send_line(json.dumps({"engine": engine, "action": "recover"}))
            output = process.finish(RECOVERY_S)["output"]
            self._log.info("device recovered", output=output[-1000:].decode(errors="replace"))

    def _wait_in(self, phase: str, seconds: float) -> None:
        self._context.standby.close()  # it must not load while another agent measures
        self._report(phase, {})
        self._pause(seconds)
