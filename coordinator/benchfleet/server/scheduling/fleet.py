"""The agents and devices that the scheduler knows, and who may use which."""

from dataclasses import replace

from benchfleet_protocol.errors import AccessRefused
from benchfleet_protocol.requests import ChangeHold
from benchfleet_protocol.util.units import timestamp

from ...results import Device, Hold
from ...store.changes import Claimed, DeviceChanged, DeviceStatus, OpenJob
from .state import AgentState

_GOOD = DeviceStatus()


class Fleet:
    def __init__(self, standings: dict[str, DeviceStatus], quarantine_after: int, lease_s: float) -> None:
        self.agents: dict[str, AgentState] = {}
        self.standings = standings
        self._quarantine_after, self._lease_s = quarantine_after, lease_s

    def standing(self, device: str) -> DeviceStatus:
        return self.standings.get(device, _GOOD)

    def set_standing(self, device: str, standing: DeviceStatus) -> list[DeviceChanged]:
        if standing == (before := self.standing(device)):
            return []
        self.standings[device] = standing
        return [DeviceChanged(device, standing, len(standing.faults) > len(before.faults))]

    def set_faults(self, device: str, faults: list[str]) -> list[DeviceChanged]:
        return self.set_standing(device, replace(self.standing(device), faults=faults))

    def _hold(self, device: str, now: float, job: OpenJob | None = None) -> tuple[str, Claimed] | None:
        """What keeps `job`, or just anyone, off the device."""
        standing = self.standing(device)
        if standing.drained:
            return "drained", standing.drained
        reserved = standing.reserved
        if reserved and now < (reserved.until or 0) and not (job and job.owner == reserved.by):
            return "reserved", reserved
        if len(standing.faults) >= self._quarantine_after and not (job and job.health_check):
            reason = f"{len(standing.faults)} lab faults in a row; `benchfleet doctor --on {device}` checks it"
            return "quarantined", Claimed("benchfleet", reason)
        return None

    def unavailable_reason(self, device: str, job: OpenJob, now: float) -> str | None:
        """Why the device will not take this job's runs even when it is free."""
        name, _, own = device.partition("/")
        agent = self.agents.get(name)
        if (
            agent is None
            or agent.embedded != job.attached
            or all(capabilities.name != own for capabilities in agent.capabilities.devices)
        ):
            return "gone from the fleet"
        if hold := self._hold(device, now, job):
            return f"{hold[0]} by {hold[1].by}" + (f" ({hold[1].reason})" if hold[1].reason else "")
        # After our own restart an agent has one lease's time to come back.
        expected = agent.session_id is None and now - agent.heard <= self._lease_s
        return None if agent.present or expected else "offline"

    def change_holds(
        self, devices: list[str], request: ChangeHold, by: str, admin: bool, now: float
    ) -> list[DeviceChanged]:
        for device in devices if request.action in ("reserve", "release") else []:
            reserved = self.standing(device).reserved
            if (
                reserved
                and now < (reserved.until or 0)
                and reserved.by != by
                and not (admin and request.action == "release")
            ):
                raise AccessRefused(f"{device} is reserved by {reserved.by}; only they or an admin can release it")
        changes = []
        for device in devices:
            standing = self.standing(device)
            if request.action in ("drain", "resume"):
                standing = replace(standing, drained=Claimed(by, request.reason) if request.action == "drain" else None)
            else:
                claim = Claimed(by, request.reason, now + request.seconds)
                standing = replace(standing, reserved=claim if request.action == "reserve" else None)
            changes += self.set_standing(device, standing)
        return changes

    def devices(self, now: float, embedded: bool = False) -> list[Device]:
        agents = [agent for _, agent in sorted(self.agents.items()) if agent.embedded == embedded]
        agents = [agent for agent in agents if agent.present or not agent.capabilities.transient]
        return [device for agent in agents for device in self._describe(agent, now)]

    def _describe(self, agent: AgentState, now: float) -> list[Device]:
        problems, devices = list(agent.capabilities.problems), []
        if agent.twin_seen is not None and now - agent.twin_seen < self._lease_s:
            problems.append(
                "two hosts use this agent's key, and the second gets no work; join it anew with --join and --name"
            )
        for capabilities in agent.capabilities.devices:
            name = f"{agent.name}/{capabilities.name}"
            state, hold = "offline" if not agent.present else "busy" if name in agent.busy().values() else "idle", None
            if held := self._hold(name, now):
                state, claim = held
                hold = Hold(claim.by, claim.reason, timestamp(claim.until) if claim.until else None)
            versions = {
                engine: each.get("default") or min(each.values())
                for engine, each in capabilities.engines.items()
                if each
            }
            facts = {**capabilities.facts, **versions, "kind": capabilities.name.partition(":")[0]}
            about_host = (
                problems,
                agent.clock_offset_s,
                agent.capabilities.notes,
                agent.capabilities.programs,
                agent.capabilities.datasets,
            )
            devices.append(
                Device(
                    name,
                    state,
                    capabilities.engines,
                    agent.capabilities.labels,
                    facts,
                    hold,
                    *about_host,
                    agent.capabilities.features,
                )
            )
        return devices
