"""The agents and devices that the scheduler knows, and who may use which."""

from dataclasses import replace

from benchfleet_protocol.errors import AccessRefused
from benchfleet_protocol.requests import ChangeHold

from ..results import Device, Hold
from ..store.changes import Claimed, DeviceChanged, OpenJob, Standing
from ..units import timestamp
from .state import Agent

_GOOD = Standing()


class Fleet:
    def __init__(self, standings: dict[str, Standing], quarantine_after: int, lease_s: float) -> None:
        self.agents: dict[str, Agent] = {}
        self.standings = standings
        self._quarantine_after, self._lease_s = quarantine_after, lease_s

    def standing(self, device: str) -> Standing:
        return self.standings.get(device, _GOOD)

    def set_standing(self, device: str, standing: Standing) -> list[DeviceChanged]:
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

    def obstacle(self, device: str, job: OpenJob, now: float) -> str | None:
        """Why the device will not take this job's runs even when it is free."""
        name, _, own = device.partition("/")
        agent = self.agents.get(name)
        if agent is None or agent.embedded != job.attached or all(offer.name != own for offer in agent.offer.devices):
            return "gone from the fleet"
        if hold := self._hold(device, now, job):
            return f"{hold[0]} by {hold[1].by}" + (f" ({hold[1].reason})" if hold[1].reason else "")
        # After our own restart an agent has one lease's time to come back.
        expected = agent.life is None and now - agent.heard <= self._lease_s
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
        agents = [agent for agent in agents if agent.present or not agent.offer.transient]
        return [device for agent in agents for device in self._describe(agent, now)]

    def _describe(self, agent: Agent, now: float) -> list[Device]:
        problems, devices = list(agent.offer.problems), []
        if agent.twin_seen is not None and now - agent.twin_seen < self._lease_s:
            problems.append(
                "two hosts use this agent's key, and the second gets no work; join it anew with --join and --name"
            )
        for offer in agent.offer.devices:
            name = f"{agent.name}/{offer.name}"
            state, hold = "offline" if not agent.present else "busy" if name in agent.busy().values() else "idle", None
            if held := self._hold(name, now):
                state, claim = held
                hold = Hold(claim.by, claim.reason, timestamp(claim.until) if claim.until else None)
            versions = {
                engine: each.get("default") or min(each.values()) for engine, each in offer.engines.items() if each
            }
            facts = {**offer.facts, **versions, "kind": offer.name.partition(":")[0]}
            about_host = problems, agent.clock_offset_s, agent.offer.notes, agent.offer.programs, agent.offer.datasets
            devices.append(
                Device(name, state, offer.engines, agent.offer.labels, facts, hold, *about_host, agent.offer.features)
            )
        return devices
