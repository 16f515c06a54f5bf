"""Plans the job that gives an environment task to each of some agents.

Its runs hold their whole host, so the scheduler keeps them apart from every measurement.
"""

from collections.abc import Callable

from benchfleet_protocol.errors import BadInput, LabError
from benchfleet_protocol.messages import DeviceId, EnvironmentTask, Task
from benchfleet_protocol.requests import ChangeEnvironment, Plan, Point
from benchfleet_protocol.requirements import not_allowed

from ...analysis.selector import list_some, select
from ...results import Device
from ...store.changes import Placed

TIMEOUT_S = 3600.0  # TensorRT's wheels are several gigabytes
WAIT_S = 60.0  # for an agent that is offline, drained or reserved


def plan_task(
    request: ChangeEnvironment, devices: list[Device], new_id: Callable[[], str]
) -> tuple[Plan, list[Placed]]:
    """Returns the job's plan and its runs. If any agent would refuse, none is asked."""
    task = request.task
    if (task.action == "remove") == bool(task.requirements):
        raise BadInput("name the packages to install, and none to remove an environment", "missing_argument")
    matched = (device for selector in request.on or ["all"] for device in select(selector, devices))
    agents = {DeviceId.parse(device.name).agent: device for device in matched}
    if task.action == "remove":
        agents = _having(task.name, agents)
    for agent, device in agents.items():
        _require_willing(agent, device, task)
    point = Point(Task("uv", {}, {}, TIMEOUT_S, TIMEOUT_S, environment_task=task), request.on, "cpu", wait_s=WAIT_S)
    spec = {"environment": task.name, "requirements": task.requirements}
    plan = Plan(f"env {task.action} {task.name}", [point], spec, request.tags)
    return plan, [Placed(new_id(), 0, frozenset([str(DeviceId(agent, "cpu"))]), 0) for agent in agents]


def _having(name: str, agents: dict[str, Device]) -> dict[str, Device]:
    """Returns the agents that have a created environment of this name, even a damaged one."""
    having = {
        agent: device
        for agent, device in agents.items()
        if name in device.environments or any(f"created environment {name} " in line for line in device.problems)
    }
    if not having:
        raise BadInput(
            f"`benchfleet env create` has made no environment {name} on {list_some(list(agents))}; "
            "`benchfleet env list` shows them, and those of agent.toml are removed there",
            "not_found",
        )
    return having


def _require_willing(agent: str, device: Device, task: EnvironmentTask) -> None:
    if device.allow_packages is None:
        raise LabError(f"the agent {agent} is too old to create environments; upgrade it", "version_mismatch")
    if refusal := not_allowed(task.requirements, device.allow_packages):
        raise BadInput(f"{agent}: {refusal}", "access_refused")
