"""Decides when an agent is power-cycled, and when `doctor` checks it afterwards. `server.power` does both."""

import difflib
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from benchfleet_protocol.errors import AccessRefused, BadInput
from benchfleet_protocol.messages import DeviceId
from benchfleet_protocol.util.suggest import suggest

from ...store.changes import Change, PowerChanged, PowerStatus
from .fleet import Fleet
from .settings import Settings
from .state import AgentState

HOUR_S = 3600.0
_NEW = PowerStatus()


class PowerPolicy:
    """The state of the agents that have a power command. Each event returns the changes to commit."""

    def __init__(self, fleet: Fleet, settings: Settings, statuses: dict[str, PowerStatus], hostname: str = "") -> None:
        """`hostname` is the coordinator's."""
        self._fleet, self._settings, self._statuses, self._hostname = fleet, settings, statuses, hostname
        self._not_before: dict[str, float] = {}  # by agent: the end of its last cycle, or of an outage of our own
        self._checked: dict[str, object] = {}  # by agent: the session and devices that `doctor` was last started for
        self._failed_checks: dict[str, str] = {}
        self.cycled_while_up: set[str] = set()  # until they pass: their reboots are not their runs' doing

    # Events

    def heard(self, agent: AgentState) -> list[Change]:
        status = self.status(agent.name)
        if not self._is_remembered(agent) or (status.stopped == agent.leaving and status.silent_since is None):
            return []
        return self._set(agent.name, stopped=agent.leaving, silent_since=None)

    def fell_silent(self, agent: AgentState) -> list[Change]:
        """Notes when an agent was last heard, which a restart of the coordinator would otherwise forget."""
        is_news = agent.session_id is not None and self.status(agent.name).silent_since is None
        return self._set(agent.name, silent_since=agent.heard) if is_news and self._is_remembered(agent) else []

    def cycle_began(self, name: str, now: float, request: str | None = None) -> list[Change]:
        """Takes the agent's devices out of service. `request` is the id of an admin's, if there is one."""
        agent = self._fleet.agents[name]
        self._not_before[name] = math.inf
        self._checked.pop(name, None)
        self._failed_checks.pop(name, None)
        if agent.present:
            self.cycled_while_up.add(name)
        if request:
            changes = self._set(name, requests=[*self.status(name).requests[-9:], request])
        else:
            changes = self._set(name, cycles=[*self._recent_cycles(name, now), now])
        return changes + self._fleet.set_awaits_doctor(agent.device_names(), True)

    def cycle_ended(self, name: str, problem: str | None, now: float) -> list[Change]:
        self._not_before[name] = now
        return self._set(name, problem=problem, stopped=self.status(name).stopped and bool(problem))

    def check_failed(self, name: str, problem: str) -> list[Change]:
        self._failed_checks[name] = problem
        return []

    def doctor_passed(self, devices: list[str]) -> list[Change]:
        self.cycled_while_up -= {DeviceId.parse(device).agent for device in devices}
        return self._fleet.set_awaits_doctor(devices, False)

    # Decisions

    def status(self, name: str) -> PowerStatus:
        return self._statuses.get(name, _NEW)

    def next_to_cycle(self, now: float) -> str | None:
        """Returns the agent that has waited longest for its cycle, if one is due."""
        due = []
        for agent in self._switched():
            if not self._is_wanted_back(agent, now):
                continue
            if self._is_cut_off(agent, now):
                self._not_before[agent.name] = now  # once the network is back, it gets the whole time to reconnect
            elif now - self._offline_since(agent) >= self._settings.power_after_s:
                due.append(agent)
        due = [agent for agent in due if not self._is_capped(agent.name, now)]
        return min(due, key=self._offline_since).name if due else None

    def next_to_check(self, now: float) -> list[str]:
        """Returns the devices to check of an agent that has come back from a cycle, once each time that it does."""
        fleet = self._fleet
        for agent in self._switched():
            cycled = [name for name in agent.device_names() if fleet.status_of(name).awaits_doctor]
            devices = [name for name in cycled if not fleet.user_hold(name, now)]
            is_back = agent.present and agent.heard > self._not_before.get(agent.name, 0)
            if devices and is_back and self._checked.get(agent.name) != (agent.session_id, devices):
                self._checked[agent.name] = agent.session_id, devices
                return devices
        return []

    def require_may_cycle(self, name: str, by: str, now: float) -> None:
        """Raises unless an admin may cycle this agent."""
        enrolled = self._enrolled()
        if name not in enrolled:
            raise BadInput(f"there is no agent {name}; {suggest(name, enrolled)}", "not_found")
        if name not in self._settings.power:
            raise BadInput(
                f"{name} has no command under [power] in coordinator.toml"
                + "".join(f"; {problem}" for problem in self.unknown_agents()[:3]),
                "unknown_name",
            )
        for device in self._fleet.agents[name].device_names():
            if (hold := self._fleet.status_of(device).reserved) and hold.is_active(now) and hold.by != by:
                raise AccessRefused(f"{device} is reserved by {hold.by}; `benchfleet release {name}` ends that")

    # What users are told

    def unknown_agents(self) -> list[str]:
        """Returns a message for each name in `[power]` that no agent has."""
        enrolled = self._enrolled()
        without = [name for name in enrolled if name not in self._settings.power]
        return [
            f"[power] in coordinator.toml names {name}, but no such agent has joined"
            + (f"; {suggest(name, without)}" if without else "")
            for name in self._settings.power
            if name not in enrolled
        ]

    def problems(self, agent: AgentState, now: float) -> Iterator[str]:
        """Yields what has gone wrong with an agent's power, and why it is not cycled though it is offline."""
        name = agent.name
        if agent.embedded:
            return
        if name not in self._settings.power:
            unknown = [each for each in self._settings.power if each not in self._fleet.agents]
            for misspelt in difflib.get_close_matches(name, unknown, 1):
                yield f"it has no command, and [power] names {misspelt}, which is no agent"
            return
        if problem := self.status(name).problem:
            yield problem
        awaits_doctor = any(self._fleet.status_of(device).awaits_doctor for device in agent.device_names())
        if awaits_doctor and name in self._failed_checks:
            yield self._failed_checks[name]
        if self._is_wanted_back(agent, now) and self._is_cut_off(agent, now):
            yield "it is not cycled while no other agent is heard either, since the coordinator may be cut off"
        elif self._is_wanted_back(agent, now) and self._is_capped(name, now):
            yield f"its command was run {len(self._recent_cycles(name, now))} times in the last hour, which is the most"

    def _enrolled(self) -> list[str]:
        return [name for name, agent in self._fleet.agents.items() if agent.capabilities.devices and not agent.embedded]

    def _switched(self) -> list[AgentState]:
        agents = (self._fleet.agents.get(name) for name in self._settings.power)
        return [agent for agent in agents if agent and not agent.embedded]

    @staticmethod
    def _is_remembered(agent: AgentState) -> bool:
        return not (agent.embedded or agent.capabilities.transient)

    def _set(self, name: str, **values: Any) -> list[Change]:
        self._statuses[name] = replace(self.status(name), **values)
        return [PowerChanged(name, self._statuses[name])]

    def _recent_cycles(self, name: str, now: float) -> list[float]:
        return [began for began in self.status(name).cycles if now - began < HOUR_S]

    def _is_capped(self, name: str, now: float) -> bool:
        return len(self._recent_cycles(name, now)) >= self._settings.power_cycles_per_hour

    def _is_expected(self, agent: AgentState) -> bool:
        """Tells whether an agent should be running."""
        return bool(agent.capabilities.devices) and self._is_remembered(agent) and not self.status(agent.name).stopped

    def _is_wanted_back(self, agent: AgentState, now: float) -> bool:
        is_held = any(self._fleet.user_hold(device, now) for device in agent.device_names())
        # After our own restart it may be backing off. Otherwise, by now we know whether others fell silent too.
        grace_s = self._fleet.heartbeat.lease_s if agent.session_id is None else 4 * self._fleet.heartbeat.interval_s
        return self._is_expected(agent) and now - agent.heard > grace_s and not (agent.online or is_held)

    def _offline_since(self, agent: AgentState) -> float:
        return max(agent.heard, self._not_before.get(agent.name, agent.heard))

    def _is_cut_off(self, agent: AgentState, now: float) -> bool:
        """Tells whether the fault may be the coordinator's: others fell silent with this agent, and none is heard.

        An agent on the coordinator's own host says nothing about the network to the others.
        """
        heartbeat_s, is_remote = self._fleet.heartbeat.interval_s, self._is_remote(agent)
        others = [
            other
            for other in self._fleet.agents.values()
            if other is not agent and self._is_expected(other) and (self._is_remote(other) or not is_remote)
        ]
        ours, theirs = self._last_heard(agent), max(map(self._last_heard, others), default=-math.inf)
        one_is_heard = theirs > max(ours + 2 * heartbeat_s, now - 3 * heartbeat_s)
        all_went_earlier = theirs < ours - self._fleet.heartbeat.lease_s
        return not (one_is_heard or all_went_earlier)

    def _last_heard(self, agent: AgentState) -> float:
        since = self.status(agent.name).silent_since
        return agent.heard if since is None else since

    def _is_remote(self, agent: AgentState) -> bool:
        return agent.capabilities.devices[0].facts.get("hostname") != self._hostname
