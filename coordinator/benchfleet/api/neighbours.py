"""Measures what neighbours cost a device, in pairs: one run with the host to itself, and one beside busy devices."""

import contextlib
import math
import random
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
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
                costs.append(_Experiment(waiter, model, device, beside).cost(config))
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
            while len(logs) < size:
                median_ms = {is_shared: self._median_ms(is_shared) for is_shared in random.sample([False, True], 2)}
                logs.append(math.log(median_ms[True] / median_ms[False]))
            if (cell := sequential_test(CellComparison(None, None, {}), logs, config)).verdict != "inconclusive":
                break
        beside = [DeviceId.parse(device.name).name for device in self.beside]
        return NeighbourCost(
            self.device.name, beside, config.margin, cell.verdict, cell.ratio, cell.low, cell.high, len(logs)
        )

    def _median_ms(self, is_shared: bool) -> float:
        with self._load() if is_shared else contextlib.nullcontext():
            job = self.waiter.wait_or_cancel(self._submit([self.device], TIMED, "device" if is_shared else "host"))
            if job.counts.get("cancelled"):
                raise KeyboardInterrupt
            (run,) = job.runs
            if not run.summary:
                raise _failure(run)
            return run.summary.latency_ms.median

    @contextlib.contextmanager
    def _load(self) -> Iterator[None]:
        """Has every other device in its timing loop for the whole of the block, or raises."""
        connection = self.waiter.connection
        id = self._submit(self.beside, LOAD, "device")
        try:
            while not self._is_looping(id):
                connection.check_deadline("the neighbours to start")
            yield
            if not self._is_looping(id):
                raise LabError(f"a neighbour of {self.device.name} stopped while it was measured; try again")
        finally:
            jobs.cancel(connection, id)

    def _is_looping(self, id: str) -> bool:
        progress = self.waiter.connection.fetch(Watch(id), Progress, Need.CONTROL)
        if progress.counts.keys() - set(OPEN_STATES):
            job = jobs.get_job(self.waiter.connection, id)
            raise _failure(next(run for run in job.runs if run.state not in OPEN_STATES))
        is_timing = [run.phase == "timing" for run in progress.active]
        return "queued" not in progress.counts and all(is_timing)

    def _submit(self, devices: list[Device], timing: dict[str, Any], isolation: str) -> str:
        cases = [{"case": device.name, "on": device.name, "engine": _engine(device)} for device in devices]
        table = {"name": "doctor", "priority": 100, "wait": "2s", "model": self.model, "isolation": isolation}
        spec = document.read({**table, "timing": timing, "case": cases})
        with submission.prepared(self.waiter.connection, spec) as (plan, files):
            submission.send(self.waiter.connection, id := new_id(), plan, files)
        return id


def _failure(run: Run) -> LabError:
    cause = run.error.message if run.error else f"it ended as {run.state}"
    return LabError(f"neighbours cannot be measured, since a run on {run.device} failed: {cause}")
