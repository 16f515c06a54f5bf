"""Measures what neighbours cost a device, in pairs: one run with the host to itself, and one beside busy devices."""

import contextlib
import math
import random
import time
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from benchfleet_protocol.errors import BadInput, LabError
from benchfleet_protocol.messages import DeviceId
from benchfleet_protocol.requests import Watch
from benchfleet_protocol.util.files import new_id

from ..analysis.compare import interim_sample_sizes, sequential_test
from ..engines import OnnxEngine, registry
from ..results import OPEN_STATES, ComparisonConfig, Device, Progress, Run
from ..results.comparison import CellComparison
from ..results.doctor import NeighbourCost
from ..spec import document
from ..transport.connection import Need
from . import jobs, submission
from .demo import demo_model
from .jobs import Waiter

PATIENCE_S = 10.0
TIMED = {"duration": "500ms"}
LOAD = {"warmup": "0", "duration": "5m"}  # it is cancelled much sooner, unless the client dies


def measure(waiter: Waiter, devices: list[Device], model: str | None, config: ComparisonConfig) -> list[NeighbourCost]:
    """Returns the cost for the first device of each kind, on each host where two of these devices can overlap."""
    model = model or str(demo_model(waiter.connection.home.path))
    hosts = defaultdict(list)
    for device in devices:
        if device.resources and _engine(device):
            hosts[DeviceId.parse(device.name).agent].append(device)
    costs = []
    for shareable in hosts.values():
        for device in {device.facts["kind"]: device for device in reversed(shareable)}.values():
            if beside := [other for other in shareable if not set(other.resources) & set(device.resources)]:
                costs.append(_Experiment(replace(waiter, on_progress=None), model, device, beside).cost(config))
    if not costs:
        raise BadInput(
            "`neighbours`: no two of these devices can run ONNX models at once, which takes two GPUs or "
            "`cpu_sets` in agent.toml on one host. A Jetson's devices never overlap",
            "no_device",
        )
    return costs


def _engine(device: Device) -> str | None:
    """Returns an engine of the device that runs ONNX models: TensorRT if it has that."""
    names = sorted(device.engines.keys() & set(registry.BUILT_IN), key=lambda name: (name != "tensorrt", name))
    return next((name for name in names if isinstance(registry.load(name), OnnxEngine)), None)


@dataclass(frozen=True)
class _Experiment:
    """One device, and the others of its host that are kept busy beside it."""

    waiter: Waiter
    model: str
    device: Device
    beside: list[Device]

    def cost(self, config: ComparisonConfig) -> NeighbourCost:
        """Adds pairs, each in random order, until `compare`'s test decides."""
        logs: list[float] = []
        for size in interim_sample_sizes(config.pairs):
            pairs = f"pairs {len(logs) + 1} to {size}"
            self.waiter.connection.notify(f"Measuring {self.device.name} with and without neighbours: {pairs}")
            while len(logs) < size:
                if random.getrandbits(1):
                    alone, beside_others = self._alone(), self._beside_others()
                else:
                    beside_others, alone = self._beside_others(), self._alone()
                logs.append(math.log(_median_ms(beside_others) / _median_ms(alone)))
            if (cell := sequential_test(CellComparison(None, None, {}), logs, config)).verdict != "inconclusive":
                break
        beside = [DeviceId.parse(device.name).name for device in self.beside]
        return NeighbourCost(
            self.device.name, beside, config.margin, cell.verdict, cell.ratio, cell.low, cell.high, len(logs)
        )

    def _alone(self) -> Run:
        return self._result(self._submit([self.device], TIMED, "host"))

    def _beside_others(self) -> Run:
        """Returns a run that began after every other device was in its timing loop, and ended before they left it."""
        with contextlib.ExitStack() as stack:
            stack.callback(jobs.cancel, self.waiter.connection, load := self._submit(self.beside, LOAD, "device"))
            self._await_timing(load, is_loaded=False)
            stack.callback(jobs.cancel, self.waiter.connection, id := self._submit([self.device], TIMED, "device"))
            self._await_timing(id, is_loaded=True)
            run = self._result(id)
            if jobs.get_job(self.waiter.connection, load).counts != {"running": len(self.beside)}:
                raise LabError(f"a neighbour of {self.device.name} stopped while it was measured; try again")
            return run

    def _await_timing(self, id: str, is_loaded: bool) -> None:
        """Waits until all of a job's runs are being timed, or it has succeeded.

        It gives up if other work holds it back while our load runs, since that work may be waiting for the load.
        """
        connection, free_at = self.waiter.connection, time.monotonic()
        while True:
            progress = connection.fetch(Watch(id), Progress, Need.CONTROL)
            phases = [run.phase for run in progress.active]
            if progress.counts.keys() - {*OPEN_STATES, "succeeded"}:
                raise _failure(next(run for run in jobs.get_job(connection, id).runs if run.state not in OPEN_STATES))
            if "queued" not in progress.counts and set(phases) <= {"timing"}:
                return
            if not ((progress.waiting or "lock" in phases) and (is_loaded or "timing" in phases)):
                free_at = time.monotonic()
            elif time.monotonic() - free_at > PATIENCE_S:
                why = next(iter(progress.waiting), "another agent is measuring there")
                raise LabError(f"neighbours cannot be measured on a host that has other work: {why}", "conflict")
            connection.check_deadline("the neighbours to start")

    def _result(self, id: str) -> Run:
        (run,) = self.waiter.wait_or_cancel(id).runs
        if run.state == "cancelled":
            raise KeyboardInterrupt
        if run.error:
            raise _failure(run)
        return run

    def _submit(self, devices: list[Device], timing: dict[str, Any], isolation: str) -> str:
        cases = [{"case": device.name, "on": device.name, "engine": _engine(device)} for device in devices]
        table = {"name": "doctor", "priority": 100, "wait": "2s", "model": self.model, "isolation": isolation}
        spec = document.read({**table, "timing": timing, "case": cases})
        with submission.prepared(self.waiter.connection, spec) as (plan, files):
            submission.send(self.waiter.connection, id := new_id(), plan, files)
        return id


def _median_ms(run: Run) -> float:
    assert run.summary
    return run.summary.latency_ms.median


def _failure(run: Run) -> LabError:
    cause = run.error.message if run.error else f"it ended as {run.state}"
    return LabError(f"neighbours cannot be measured, since a run on {run.device} failed: {cause}")
