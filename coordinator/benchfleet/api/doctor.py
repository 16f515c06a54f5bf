"""A short real run with a known output on each engine of each device."""

from collections.abc import Callable
from dataclasses import replace

from benchfleet_protocol.util import scratch
from benchfleet_protocol.util.files import new_id

from .. import engines
from ..analysis.health import findings
from ..results import Job
from ..results.doctor import Finding
from ..spec import document
from ..transport.connection import Connection
from . import submission
from .client import Client


def examine(connection: Connection, selector: str, wait: Callable[[str], Job]) -> dict[str, list[Finding]]:
    devices = Client(connection).devices(selector)
    able: dict[tuple[str, str, str], list[str]] = {}
    checkable = [name for name in engines.NAMES if hasattr(engines.load(name), "health_check")]
    for device in devices:
        for engine in checkable if device.state != "offline" else []:
            for environment in device.engines.get(engine, {}):
                able.setdefault((engine, environment, device.facts["kind"]), []).append(device.name)
    expected, cases = {}, []
    with scratch.folder() as folder:
        for (engine, environment, kind), on in able.items():
            case = f"{engine} in {environment}" + ("" if kind == "cpu" else f" on {kind}")
            spec, expected[case] = engines.load(engine).health_check(folder, kind)
            cases.append({**spec, "case": case, "engine": engine, "environment": environment, "on": on})
        runs = []
        if cases:
            table = {"name": "doctor", "priority": 100, "wait": "2s", "timing": {"duration": "500ms"}, "case": cases}
            with submission.prepared(connection, document.read(table)) as (plan, sources):
                for point in plan.points:
                    point.task.settings["expected"] = expected[str(point.case)]
                points = [replace(point, kinds=[]) for point in plan.points]  # each case names its devices
                submission.send(connection, job := new_id(), replace(plan, points=points, health_check=True), sources)
            runs = wait(job).runs
    useful = {device.name.partition("/")[0] for device in devices if device.engines}
    return {
        device.name: findings(
            device, [run for run in runs if run.device == device.name], device.name.partition("/")[0] in useful
        )
        for device in devices
    }
