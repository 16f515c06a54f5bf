"""A short real run with a known output on each engine of each device."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from benchfleet_protocol.files import new_id

from .. import engines
from ..analysis.health import Finding, findings
from ..results import Job
from ..spec import document
from . import submission
from .api import Client
from .connection import Connection


def examine(connection: Connection, selector: str, wait: Callable[[str], Job]) -> dict[str, list[Finding]]:
    devices = Client(connection).devices(selector)
    expected, cases = {}, []
    with tempfile.TemporaryDirectory(prefix="benchfleet-") as folder:
        for engine in engines.NAMES:
            spec, expected[engine] = engines.load(engine).health_check(Path(folder))
            able = [
                (name, each.name)
                for each in devices
                if each.state != "offline"
                for name in each.engines.get(engine, {})
            ]
            for environment in dict(able):
                on = [device for name, device in able if name == environment]
                cases.append(
                    {
                        **spec,
                        "case": f"{engine} in {environment}",
                        "engine": engine,
                        "environment": environment,
                        "on": on,
                    }
                )
        runs = []
        if cases:
            table = {"name": "doctor", "priority": 100, "wait": "2s", "timing": {"duration": "500ms"}, "case": cases}
            with submission.prepared(connection, document.read(table)) as (plan, sources):
                for point in plan.points:
                    point.task.settings["expected"] = expected[point.task.engine]
                submission.send(connection, job := new_id(), replace(plan, health_check=True), sources)
            runs = wait(job).runs
    return {device.name: findings(device, [run for run in runs if run.device == device.name]) for device in devices}
