"""The agents and devices that the scheduler knows, and who may use which."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from benchfleet_protocol.errors import AccessRefused
from benchfleet_protocol.messages import DeviceId
from benchfleet_protocol.requests import ChangeHold
from benchfleet_protocol.util.units import timestamp

from ...results import Device
from ...store.changes import Audited, Change, DeviceChanged, DeviceStatus, OpenJob, StoredHold
from .heartbeat import Heartbeat
from .state import AgentState

_GOOD = DeviceStatus()


class Fleet:
    def __init__(self, statuses: dict[str, DeviceStatus], quarantine_after: int, heartbeat: Heartbeat) -> None:
        self.agents: dict[str, AgentState] = {}
        self.statuses = statuses
        self._quarantine_after = quarantine_after
        self.heartbeat = heartbeat
        self.power_problems: Callable[[AgentState, float], Iterable[str]] = lambda agent, now: ()

    def status_of(self, device: str) -> DeviceStatus:
        return self.statuses.get(device, _GOOD)

    def set_status(self, device: str, status: DeviceStatus) -> list[DeviceChanged]:
        if status == (before := self.status_of(device)):
            return []
        self.statuses[device] = status
        return [DeviceChanged(device, status, len(status.faults) > len(before.faults))]

    def set_faults(self, device: str, faults: list[str]) -> list[DeviceChanged]:
        """Replaces the list of jobs whose lab faults count against the device."""
        return self.set_status(device, replace(self.status_of(device), faults=faults))

    def set_awaits_doctor(self, devices: list[str], awaits: bool) -> list[Change]:
        changed = (self.set_status(device, replace(self.status_of(device), awaits_doctor=awaits)) for device in devices)
        return [change for changes in changed for change in changes]

    def _same_cores(self, device: str) -> list[str]:
        """Returns the device, and those that are the same hardware by another name: a CPU's sets, or a set's CPU."""
        host, _, name = device.partition("/")  # not as a DeviceId, since this is asked for every queue all the time
        if name.startswith("cpu:"):
            return [device, f"{host}/cpu"]
        offered = self.agents[host].capabilities.devices if name == "cpu" and host in self.agents else []
        return [device, *[f"{host}/{other.name}" for other in offered if other.name.startswith("cpu:")]]

    def user_hold(self, device: str, now: float, owner: str | None = None) -> tuple[str, StoredHold] | None:
        """Returns the drain or reservation that keeps this owner, or anybody, off the device, with its state."""
        for name in self._same_cores(device):
            status = self.status_of(name)
            state, hold = ("drained", status.drained) if status.drained else ("reserved", status.reserved)
            if hold and (status.drained or (hold.is_active(now) and hold.by != owner)):
                if name != device:
                    hold = replace(hold, reason=", ".join(filter(None, [f"as {name}", hold.reason])))
                return state, hold
        return None

    def _hold(self, device: str, now: float, job: OpenJob | None = None) -> tuple[str, StoredHold] | None:
        """Returns the state and the hold that keep `job`, or any job, off the device."""
        if held := self.user_hold(device, now, job.owner if job else None):
            return held
        status = self.status_of(device)
        if len(status.faults) >= self._quarantine_after and not (job and job.health_check):
            reason = f"{len(status.faults)} lab faults in a row; `benchfleet doctor --on {device}` checks it"
            return "quarantined", StoredHold("benchfleet", reason)
        agent = self.agents.get(DeviceId.parse(device).agent) if status.awaits_doctor else None
        if agent and agent.present and not (job and job.health_check):
            reason = f"its power command was run, and it has not passed `benchfleet doctor --on {agent.name}` since"
            return "quarantined", StoredHold("benchfleet", reason)
        return None

    def unavailable_reason(self, device: str, job: OpenJob, now: float) -> str | None:
        """Says why the device will not take this job's runs even when it is free. Returns None if it will."""
        device_id = DeviceId.parse(device)
        agent = self.agents.get(device_id.agent)
        if (
            agent is None
            or agent.embedded != job.attached
            or all(offered.name != device_id.name for offered in agent.capabilities.devices)
        ):
            return "gone from the fleet"
        if held := self._hold(device, now, job):
            state, hold = held
            return f"{state} by {hold.by}" + (f" ({hold.reason})" if hold.reason else "")
        # After our own restart an agent has one lease's time to come back.
        expected = agent.session_id is None and now - agent.heard <= self.heartbeat.lease_s
        return None if agent.present or expected else "offline"

    def blocked_reason(self, pool: frozenset[str], job: OpenJob, now: float) -> str | None:
        """Says why no device of the pool will take this job's runs. Returns None if one will."""
        if not all(self.unavailable_reason(device, job, now) for device in pool):
            return None
        return "; ".join(self._explain(device, job, now) for device in sorted(pool)[:3])

    def _explain(self, device: str, job: OpenJob, now: float) -> str:
        """Says why a device is unavailable, and for an offline one what its power command has done about it."""
        state = self.unavailable_reason(device, job, now)
        reason = f"{device} is {state}"
        if state != "offline":
            return reason
        problem = next(iter(self.power_problems(self.agents[DeviceId.parse(device).agent], now)), None)
        if problem:
            return f"{reason} (power: {problem})"
        return f"{reason}, and its power command was run" if self.status_of(device).awaits_doctor else reason

    def change_holds(self, devices: list[str], request: ChangeHold, by: str, admin: bool, now: float) -> list[Change]:
        """Drains, resumes, reserves or releases all the devices, or none if one is reserved by somebody else."""
        affected = {"reserve": [name for device in devices for name in self._same_cores(device)], "release": devices}
        for device in affected.get(request.action, []):
            reserved = self.status_of(device).reserved
            if (
                reserved
                and reserved.is_active(now)
                and reserved.by != by
                and not (admin and request.action == "release")
            ):
                raise AccessRefused(f"{device} is reserved by {reserved.by}; only they or an admin can release it")
        changes: list[Change] = []
        until = f"until {timestamp(now + request.seconds)}" if request.action == "reserve" else ""
        for device in devices:
            status = self.status_of(device)
            if request.action in ("drain", "resume"):
                status = replace(status, drained=StoredHold(by, request.reason) if request.action == "drain" else None)
            else:
                hold = StoredHold(by, request.reason, now + request.seconds)
                status = replace(status, reserved=hold if request.action == "reserve" else None)
            if changed := self.set_status(device, status):
                detail = ": ".join(filter(None, [until, request.reason]))
                changes += [*changed, Audited(by, request.action, device, detail)]
        return changes

    def devices(self, now: float, embedded: bool = False) -> list[Device]:
        """Describes the devices of the enrolled agents, or else of the embedded ones."""
        agents = [agent for _, agent in sorted(self.agents.items()) if agent.embedded == embedded]
        agents = [agent for agent in agents if agent.present or not agent.capabilities.transient]
        return [device for agent in agents for device in self._describe(agent, now)]

    def _describe(self, agent: AgentState, now: float) -> list[Device]:
        host = agent.capabilities
        problems = [*host.problems, *(f"power: {problem}" for problem in self.power_problems(agent, now))]
        if agent.duplicate_seen is not None and now - agent.duplicate_seen < self.heartbeat.lease_s:
            problems.append(
                "two hosts use this agent's key, and the second gets no work; join it anew with --join and --name"
            )
        devices = []
        busy = {attempt.device for attempt in agent.busy()}
        for offered in host.devices:
            device_id = DeviceId(agent.name, offered.name)
            name = str(device_id)
            state = "offline" if not agent.present else "busy" if offered.name in busy else "idle"
            state, hold = self._hold(name, now) or (state, None)
            versions = {
                engine: by_environment.get("default") or min(by_environment.values())
                for engine, by_environment in offered.engines.items()
                if by_environment
            }
            device = Device(
                name=name,
                state=state,
                engines=offered.engines,
                labels=host.labels,
                facts={**offered.facts, **versions, "kind": device_id.kind},
                hold=hold.to_result() if hold else None,
                problems=problems,
                clock_offset_s=agent.clock_offset_s,
                notes=host.notes,
                programs=host.programs,
                datasets=host.datasets,
                features=host.features,
                spec_keys=host.spec_keys,
                plugins=host.plugins,
                resources=offered.resources,
                awaits_doctor=self.status_of(name).awaits_doctor,
                environments=host.environments,
                allow_packages=host.allow_packages,
            )
            devices.append(device)
        return devices
