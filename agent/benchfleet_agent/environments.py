"""Carries out an admin's task: creates an environment, removes one, or lists a package's releases."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchfleet_protocol import serde
from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.messages import CreatedEnvironment, EnvironmentTask
from benchfleet_protocol.requirements import not_allowed, package_of
from benchfleet_protocol.util import scratch
from benchfleet_runner.faults import Fault

from .config import Config
from .inventory import MANIFEST, Inventory
from .probe import probe
from .uv import NoSolution, Uv

Conditions = dict[str, Any]


def carry_out(task: EnvironmentTask, config: Config, inventory: Inventory, uv_in: Callable[[Path], Uv]) -> Conditions:
    """Does the task, and returns its outcome as conditions of the run. Doing it twice does no harm.

    An environment is made in a temporary folder, and gets its name in one step, so it is whole or absent.
    """
    try:
        if refusal := not_allowed(task.requirements, config.allow_packages):
            raise Fault(refusal)
    except BadInput as error:
        raise Fault(str(error)) from None
    inventory.folder.mkdir(exist_ok=True)
    with scratch.folder(inventory.folder) as draft:
        if task.action == "releases":
            return {"releases": uv_in(draft).releases(task.requirements[0])}
        if task.action == "remove":
            return {"changed": _remove(task.name, config, inventory, draft)}
        changed = _create(task, config, inventory, uv_in(draft))
        return {"changed": changed, "packages": inventory.created[task.name].packages}


def _remove(name: str, config: Config, inventory: Inventory, trash: Path) -> bool:
    path = inventory.folder / name
    if existed := path.exists():
        path.rename(trash / name)
    elif name in config.environments:
        raise Fault(f"the environment {name} is one of agent.toml, and only there can it be removed")
    inventory.remove(name)
    return existed


def _create(task: EnvironmentTask, config: Config, inventory: Inventory, uv: Uv) -> bool:
    path, requirements = inventory.folder / task.name, task.requirements
    if task.name in config.environments:
        raise Fault(f"agent.toml has an environment called {task.name}; choose another name")
    if path.exists():
        existing = inventory.created.get(task.name)
        if existing and sorted(existing.requirements) == sorted(requirements):
            return False
        made_of = f", of {' '.join(existing.requirements)}" if existing else ""
        raise Fault(f"there is an environment called {task.name}{made_of}; remove it, or choose another name")

    draft = uv.folder / "environment"

    def build(wanted: list[str]) -> tuple[dict[str, str], dict[str, Any]]:
        scratch.remove(draft)
        return uv.create(draft, wanted), probe(inventory.environment_in(draft), uv.folder, config.probe_timeout)

    packages, report = build(requirements)
    # Wheels that were built before NumPy 2 install with it, and then fail on import.
    if (problem := _problem(report)) and "numpy" in packages and "numpy" not in map(package_of, requirements):
        uv.log(f"{problem}\nTrying again with numpy<2.\n".encode())
        try:
            packages, report = build([*requirements, "numpy<2"])
        except NoSolution:
            raise Fault(problem) from None
    if problem := _problem(report):
        raise Fault(problem)
    created = CreatedEnvironment(requirements, packages)
    (draft / MANIFEST).write_text(json.dumps(serde.dump(created)))
    os.sync()  # so that it outlasts a power cut, and is not written back during the next timing pass
    uv.check_stop()
    draft.rename(path)
    inventory.add(task.name, created, report)
    return True


def _problem(report: dict[str, Any]) -> str | None:
    """Says what a probe found broken, if no engine for models works. Having none at all is no problem."""
    engines = report.get("engines", {})
    if any("version" in engine and not engine.get("runs_programs") for engine in engines.values()):
        return None
    broken = (f"{name} does not start: {engine['problem']}" for name, engine in engines.items() if "problem" in engine)
    problem = report.get("problem") or next(broken, None)
    return problem and f"its packages install, but {problem}"
