"""Creates, lists and removes the environments of agents."""

from collections import defaultdict
from collections.abc import Sequence

from benchfleet_protocol.enrol import check_name
from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.messages import CreatedEnvironment, DeviceId, EnvironmentTask
from benchfleet_protocol.requests import ChangeEnvironment
from benchfleet_protocol.requirements import package_of
from benchfleet_protocol.util.files import new_id

from ..results.base import ResultList
from ..results.fleet import AgentChange, Environment, EnvironmentChange
from ..transport.connection import Connection, Need
from .fleet import list_devices
from .jobs import Waiter


def checked_requirements(requirements: Sequence[str]) -> list[str]:
    for requirement in requirements:
        package_of(str(requirement))
    return [requirement.replace(" ", "").strip() for requirement in requirements]


def create(waiter: Waiter, name: str, requirements: Sequence[str], on: list[str]) -> EnvironmentChange:
    if not requirements:
        raise BadInput("name at least one package, such as onnxruntime==1.23.2", "missing_argument")
    return _change(waiter, EnvironmentTask("create", check_name(name), checked_requirements(requirements)), on)


def remove(waiter: Waiter, name: str, on: list[str]) -> EnvironmentChange:
    return _change(waiter, EnvironmentTask("remove", check_name(name)), on)


def _change(waiter: Waiter, task: EnvironmentTask, on: list[str]) -> EnvironmentChange:
    connection = waiter.connection
    if not (on or connection.runs_locally):
        message = "with a fleet, say which agents: `on=SELECTOR`, or `local=True` for this machine"
        raise BadInput(message, "missing_argument")
    connection.call(request := ChangeEnvironment(new_id(), task, on, connection.runs_locally), Need.MEASURE)
    connection.home.remember(request.job, connection.runs_locally)
    job = waiter.wait_or_cancel(request.job)
    engines = {found.agent: found.engines for found in list_environments(connection, "all") if found.name == task.name}
    changes = [
        AgentChange(
            agent=(agent := DeviceId.parse(run.device or "").agent),
            run=run.id,
            state=run.state,
            changed=bool(run.conditions.get("changed")),
            engines=engines.get(agent, {}) if run.state == "succeeded" else {},
            packages=run.conditions.get("packages", {}),
            error=run.error,
        )
        for run in job.runs
    ]
    return EnvironmentChange(task.name, job.id, changes)


def list_environments(connection: Connection, selector: str) -> ResultList[Environment]:
    """Returns the environments that have an engine or were created, of each agent that has a matching device."""
    engines: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    created: dict[tuple[str, str], CreatedEnvironment] = {}
    for device in list_devices(connection, selector):
        agent = DeviceId.parse(device.name).agent
        created |= {(agent, name): made for name, made in device.environments.items()}
        for engine, versions in device.engines.items():
            for name, version in versions.items():
                engines[agent, name][engine] = version
    environments: ResultList[Environment] = ResultList()
    for agent, name in sorted(engines.keys() | created.keys()):
        made = created.get((agent, name))
        requirements, packages = (made.requirements, made.packages) if made else (None, None)
        environments.append(Environment(agent, name, engines[agent, name], requirements, packages))
    return environments
