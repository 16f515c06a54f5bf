"""Checks devices' health by a short real run, with a known output, on each of their engines."""

import contextlib
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchfleet_protocol.messages import DeviceId
from benchfleet_protocol.requests import DoctorPassed, Point
from benchfleet_protocol.util import scratch
from benchfleet_protocol.util.files import new_id

from ..analysis.health import findings, neighbours_finding
from ..engines import Engine, registry
from ..journal.settings import TaskSettings
from ..results import ComparisonConfig, Device, Run
from ..results.doctor import DeviceHealth, Finding, HealthReport
from ..spec import document
from ..transport import embedded
from ..transport.connection import Connection, Need
from . import neighbours, submission
from .bundle import Bundle
from .files import writing
from .fleet import list_devices
from .inspection import inspect_model
from .jobs import Waiter


def doctor(
    waiter: Waiter,
    on: str | None,
    bundle_path: Path | None,
    sharing: ComparisonConfig | None = None,
    model: str | None = None,
) -> HealthReport:
    """Checks the devices that `on` selects, or else this machine's. With `sharing`, it measures neighbours too."""
    if model:
        inspect_model(model, None, Path.cwd())  # a wrong name is refused before anything runs
    with _bundling(waiter.connection, bundle_path, of_this_machine=on is None) as bundle:
        if on is None:
            embedded.forget_probes(waiter.connection.home.path)
        devices = list_devices(waiter.connection, on or "all")
        engines, problems = registry.load_all()
        runs = _run_checks(waiter, devices, engines)
        useful_hosts = {DeviceId.parse(device.name).agent for device in devices if device.engines}
        health = []
        for device in devices:
            device_runs = [run for run in runs if run.device == device.name]
            host_is_useful = DeviceId.parse(device.name).agent in useful_hosts
            health.append(DeviceHealth(device.name, findings(device, device_runs, host_is_useful)))
            health[-1].findings.extend(_unchecked(device, device_runs, engines, problems))
        healthy = [device for device, found in zip(devices, health, strict=True) if HealthReport([found]).ok]
        if cycled := [device.name for device in healthy if device.awaits_doctor]:
            waiter.connection.call(DoctorPassed(cycled), Need.CONTROL)
        costs = neighbours.measure(waiter, healthy, model, sharing) if sharing and healthy else []
        for found in health:
            found.findings.extend(neighbours_finding(cost) for cost in costs if cost.device == found.name)
        report = HealthReport(health, costs)
        if bundle:
            bundle.add("findings.json", report.to_dict)
            bundle.add_devices(waiter.connection, on or "all", runs)
    return report


def _unchecked(
    device: Device, runs: list[Run], engines: dict[str, Engine], problems: dict[str, str]
) -> Iterator[Finding]:
    """Yields a finding for each of a device's engines that had no run."""
    for name in sorted(device.engines.keys() - {run.engine for run in runs}) if device.state != "offline" else []:
        if name in engines:
            yield Finding("engine", "note", f"{name} is there, and has no health check")
        else:
            why = problems.get(name, "its plug-in is not installed here")
            yield Finding("engine", "warning", f"{name} was not checked: {why}", "Install or mend it on this machine.")


def _run_checks(waiter: Waiter, devices: list[Device], engines: dict[str, Engine]) -> list[Run]:
    """Runs one job, with a case for each engine, environment and kind of device."""
    device_names = defaultdict(list)
    for device in devices:
        for engine in engines if device.state != "offline" else []:
            for environment in device.engines.get(engine, {}):
                device_names[engine, environment, device.facts["kind"]].append(device.name)
    known_outputs, cases = {}, []
    with scratch.folder() as folder:
        for (engine, environment, kind), on in device_names.items():
            case = f"{engine} in {environment}" + ("" if kind == "cpu" else f" on {kind}")
            if check := engines[engine].health_check(Path(tempfile.mkdtemp(dir=folder)), kind):
                spec, known_outputs[case] = check
                cases.append({**spec, "case": case, "engine": engine, "environment": environment, "on": on})
        if not cases:
            return []
        table = {"name": "doctor", "priority": 100, "wait": "2s", "timing": {"duration": "500ms"}, "case": cases}
        with submission.prepared(waiter.connection, document.read(table)) as (plan, files):
            points = [_as_check(point, known_outputs[str(point.case)]) for point in plan.points]
            submission.send(waiter.connection, id := new_id(), replace(plan, points=points, health_check=True), files)
    job = waiter.wait_or_cancel(id)
    if job.counts.get("cancelled"):  # which says nothing of the devices
        raise KeyboardInterrupt
    return job.runs


def _as_check(point: Point, known_outputs: dict[str, list[float]]) -> Point:
    """Gives a point the outputs that it must produce. It may run on any kind of device, since its case names them."""
    settings = TaskSettings.from_wire(point.task.settings)
    settings = replace(settings, analysis=replace(settings.analysis, known_outputs=known_outputs))
    return replace(point, task=replace(point.task, settings=settings.to_wire()), kinds=[])


@contextlib.contextmanager
def _bundling(connection: Connection, path: Path | None, of_this_machine: bool) -> Iterator[Bundle | None]:
    """Writes the bundle however the checks end, with the error if they fail."""
    if path is None:
        yield None
        return
    bundle = Bundle()
    try:
        yield bundle
    except Exception as error:
        bundle.note("doctor", error)
        raise
    finally:
        if of_this_machine:
            bundle.add_this_machine(connection.home.path)
        with writing(path):
            bundle.write(path)
        connection.notify(f"Wrote {path}")
