"""Leases devices to runs. A state machine: an event and the time go in, actions come out.

The actions of one event are committed together, and its messages leave only afterwards, so no agent ever hears of
something that a crash could undo.

    queued --lease--> running --seal--> succeeded | failed
      ^                  |
      +----lab fault-----+      a lost attempt that turns up again is taken back, while it is still the newest
"""

import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from benchfleet_protocol import serde
from benchfleet_protocol.messages import Assignment, Assignments, AttemptStatus, Capabilities, Refused, Status
from benchfleet_protocol.requests import ChangeHold

from ...results import RunError
from ...store.changes import (
    AgentChanged,
    AttemptChanged,
    AttemptStarted,
    Change,
    DeviceStatus,
    JobCancelled,
    OpenJob,
    OpenRun,
    RunChanged,
)
from ...store.origin import Origin
from ..settings import Settings
from .fleet import Fleet
from .state import AgentState, FinishedAttempt, Lease, RunQueue, ScheduledJob, ScheduledRun, Send

Action = Change | Send

HOSTS_REBOOTED = 2
PROBE_S = 0.5


def _origin(lease: Lease, agent: AgentState) -> dict[str, Any] | None:
    job, run = lease.run.job.about.origin, lease.run.origin
    return serde.dump(Origin(job, run, lease.device, lease.started, agent.capabilities.labels)) if job and run else None


class Scheduler:
    def __init__(
        self,
        settings: Settings,
        new_id: Callable[[], str],
        agents: dict[str, Capabilities],
        standings: dict[str, DeviceStatus],
        now: float,
    ) -> None:
        self.fleet = Fleet(standings, settings.quarantine_after, settings.lease_s)
        self.fleet.agents.update({name: AgentState(name, capabilities, now) for name, capabilities in agents.items()})
        self._settings, self._new_id = settings, new_id
        self._jobs: dict[str, ScheduledJob] = {}
        self._leases: dict[str, Lease] = {}  # by attempt, the lapsed ones too
        self._lanes: dict[str, dict[RunQueue, None]] = defaultdict(dict)  # by device, oldest first
        self._by_route: weakref.WeakValueDictionary[object, AgentState] = weakref.WeakValueDictionary()
        self._turn = 0
        self._ticked = self._lanes_watched = now
        self._actions: list[Action] = []

    # Events

    def add(self, about: OpenJob, runs: list[OpenRun], now: float) -> list[Action]:
        """Takes on runs that are new, retried by hand, or read back after a restart."""
        for stored in runs:
            job = self._jobs.setdefault(about.id, ScheduledJob(about))
            job.open_runs += 1
            run = ScheduledRun(
                stored.id, job, stored.task, stored.pool, stored.wait_s, stored.tries, stored.follows, stored.origin
            )
            if stored.attempt:
                run.lease = self._leases[stored.attempt] = Lease(stored.attempt, run, stored.device)
            if run.lease and stored.running and run.lease.agent in self.fleet.agents:
                self.fleet.agents[run.lease.agent].leases[run.lease.attempt] = run.lease
            else:
                self._enqueue(run)
        self._dispatch_all(now)
        return self._flush()

    def cancel(self, job_id: str, now: float) -> list[Action]:
        self._cancel(job_id)
        return self._flush()

    def status(self, name: str, route: object, status: Status, now: float, embedded: bool = False) -> list[Action]:
        agent = self.fleet.agents.get(name)
        if agent and agent.session_id == status.session_id:
            if status.seq <= agent.seq:
                return []
        elif agent and agent.present and now - agent.heard < 3 * self._settings.heartbeat_s:
            return self._refuse_rival(agent, route, status.session_id, now)
        elif status.capabilities is None:
            return [Send(route, Refused("stranger", "the coordinator has restarted"))]
        if status.capabilities and (agent is None or agent.capabilities != status.capabilities):
            agent = self.fleet.agents.setdefault(name, AgentState(name, status.capabilities, now, embedded))
            agent.capabilities = status.capabilities
            if not embedded:
                self._actions.append(AgentChanged(name, status.capabilities))
        assert agent
        if embedded and agent.session_id not in (None, status.session_id):
            self._cancel_attached()
        if agent.route != route:
            self._by_route.pop(agent.route, None)
            self._by_route[route] = agent
        agent.session_id, agent.seq, agent.route, agent.heard = status.session_id, status.seq, route, now
        agent.online, agent.leaving = True, status.leaving
        agent.held = {held.attempt: held for held in status.held}
        agent.clock_offset_s = None if status.clock is None else round(status.clock - now, 1)
        self._reconcile(agent, now)
        self._dispatch(agent, now)
        self._send(agent)
        if embedded and status.leaving:
            self._cancel_attached()
            del self.fleet.agents[name]
        return self._flush()

    def committed(self, committed: FinishedAttempt, now: float) -> list[Action]:
        lease, error = self._leases.get(committed.attempt), committed.error
        if lease is None:
            self._actions.append(AttemptChanged(committed.attempt, "superseded", error, committed.journal))
        else:
            self._take_back(lease)
            self._release(lease)
            run = lease.run
            if error and error.fault == "lab" and not committed.final:
                again = run.tries < self._settings.attempts
                self._actions.append(
                    AttemptChanged(lease.attempt, "retried" if again else "counted", error, committed.journal)
                )
                self._lab_fault(lease, error, committed.device_at_fault, now, committed.result)
            else:
                self._actions.append(AttemptChanged(lease.attempt, "counted", error, committed.journal))
                if not (committed.final or (error and run.job.about.health_check)):
                    self._actions += self.fleet.set_faults(lease.device, [])
                self._end(
                    run, RunChanged(run.id, committed.job, "failed" if error else "succeeded", error, committed.result)
                )
        if committed.rebooted and committed.job in self._jobs:
            self._note_reboot(self._jobs[committed.job], committed.device.partition("/")[0])
        if error:
            self._dispatch_all(now)
        return self._flush()

    def unreachable(self, route: object) -> list[Action]:
        """A message could not be sent. The agent keeps its leases: it may be running them still."""
        if agent := self._by_route.get(route):
            agent.online = False
        return []

    def remove(self, name: str, now: float) -> list[Action]:
        """The agent's key was revoked. Only its labels are kept, for whoever replaces it."""
        if agent := self.fleet.agents.get(name):
            agent.online = False
            for lease in list(agent.leases.values()):
                self._lose(lease, f"the key of {name} was revoked", False, now)
            del self.fleet.agents[name]
            self._actions.append(AgentChanged(name, Capabilities([], agent.capabilities.labels)))
            self._dispatch_all(now)
        return self._flush()

    def hold(self, devices: list[str], request: ChangeHold, by: str, admin: bool, now: float) -> list[Action]:
        self._actions += self.fleet.change_holds(devices, request, by, admin, now)
        self._dispatch_all(now)
        return self._flush()

    def tick(self, now: float) -> list[Action]:
        """Call several times a heartbeat."""
        stalled, self._ticked = now - self._ticked, now
        if stalled > 2 * self._settings.heartbeat_s:  # it was we who were away, so nobody's time has run
            for agent in self.fleet.agents.values():
                agent.heard = min(agent.heard + stalled, now)
            for lane in self._all_lanes():
                lane.blocked_since = None
        # An agent that keeps its heartbeat is given work when it speaks, so only the silent need a look.
        overdue = now - 1.5 * self._settings.heartbeat_s
        for agent in [each for each in self.fleet.agents.values() if each.heard < overdue]:
            self._watch_agent(agent, now)
        if any(isinstance(action, RunChanged) for action in self._actions):  # a lost run is queued again
            self._dispatch_all(now)
        if now - self._lanes_watched >= min(PROBE_S, self._settings.heartbeat_s / 4):
            self._lanes_watched = now
            for lane in self._all_lanes():
                self._watch_lane(lane, now)
        return self._flush()

    # Questions

    def open_jobs(self) -> list[str]:
        return sorted(self._jobs, key=lambda id: -self._jobs[id].about.priority)

    def open_runs(self, job_id: str) -> int:
        return self._jobs[job_id].open_runs if job_id in self._jobs else 0

    def queued(self) -> int:
        return sum(len(lane.runs) for lane in self._all_lanes())

    def active(self, job_id: str | None = None) -> list[tuple[Lease, AttemptStatus | None]]:
        agents = self.fleet.agents.values()
        leases = [(lease, agent.held.get(attempt)) for agent in agents for attempt, lease in agent.leases.items()]
        return [(lease, held) for lease, held in leases if job_id in (None, lease.run.job.about.id)]

    def waiting(self, job_id: str, now: float) -> list[str]:
        lanes = self._jobs[job_id].lanes.values() if job_id in self._jobs else []
        lost = [lease.device for lease, _ in self.active(job_id) if not self.fleet.agents[lease.agent].online]
        return [
            *(why for lane in lanes if (why := self._blocked(lane, now))),
            *(f"{each} is out of reach" for each in lost),
        ]

    # Agents

    def _refuse_rival(self, agent: AgentState, route: object, session_id: str, now: float) -> list[Action]:
        """Either the agent has restarted, or its key was copied. Sending to its last life soon tells which."""
        if agent.rival is None or agent.rival[0] != session_id:
            agent.rival = session_id, now
        elif agent.heard > agent.rival[1]:
            agent.twin_seen = now
        self._send(agent)
        message = f"another live agent has the key of {agent.name}"
        remedy = "; if this host was cloned, join it anew with --join and --name" if agent.twin_seen == now else ""
        return [*self._flush(), Send(route, Refused("twin", message + remedy))]

    def _reconcile(self, agent: AgentState, now: float) -> None:
        for attempt in agent.held:
            if (lease := self._leases.get(attempt)) and lease.agent == agent.name:
                lease.offered_to, lease.accepted = None, True
                self._take_back(lease)
        for lease in list(agent.leases.values()):
            if lease.attempt not in agent.held and (lease.offered_to != agent.session_id or agent.leaving):
                # An order may also have been lost in our own restart, or have come as the agent was leaving.
                dropped = lease.accepted or lease.offered_to not in (None, agent.session_id)
                self._lose(lease, f"{agent.name} no longer has the attempt", dropped, now)

    def _watch_agent(self, agent: AgentState, now: float) -> None:
        silent_s = now - agent.heard
        if silent_s > self._settings.lease_s:
            agent.online = False
            if agent.embedded:
                self._cancel_attached()
            # After our own restart, an agent may only be backing off.
            vanished = agent.session_id is not None and not agent.leaving
            for lease in list(agent.leases.values()):
                self._lose(lease, f"{agent.name} was not heard from for {self._settings.lease_s:g} s", vanished, now)
            if agent.embedded or agent.capabilities.transient:
                del self.fleet.agents[agent.name]
        elif agent.online and silent_s < 3 * self._settings.heartbeat_s and now - agent.probed >= PROBE_S:
            agent.probed = now
            self._send(agent)  # fails at once if its connection has closed

    def _send(self, agent: AgentState) -> None:
        if agent.session_id and agent.online:
            new = [lease for lease in agent.leases.values() if lease.offered_to == agent.session_id]
            start = [
                Assignment(lease.attempt, lease.device.partition("/")[2], lease.run.task, _origin(lease, agent))
                for lease in new
            ]
            stop = [attempt for attempt in agent.held if attempt not in agent.leases]
            self._actions.append(
                Send(agent.route, Assignments(agent.session_id, agent.seq, start, stop, self._settings.heartbeat_s))
            )

    # Leases

    def _dispatch_all(self, now: float) -> None:
        for agent in self.fleet.agents.values():
            if self._dispatch(agent, now):
                self._send(agent)

    def _dispatch(self, agent: AgentState, now: float) -> bool:
        """Fills the host's free slots: with the second of a pair, else by priority, else the job served longest ago."""

        def rank(choice: tuple[str, RunQueue]) -> tuple[bool, int, int]:
            _, lane = choice
            return not lane.runs[0].follows, -lane.job.about.priority, lane.job.turns.get(agent.name, 0)

        leased = False
        while self._jobs and agent.present and len(busy := agent.busy()) < agent.capabilities.slots:
            free = (
                name
                for capabilities in agent.capabilities.devices
                if (name := f"{agent.name}/{capabilities.name}") not in busy.values()
            )
            choices = [
                (device, lane)
                for device in free
                if not self.fleet.standing(device).drained
                for lane in self._lanes[device]
            ]
            able = (
                each
                for each in sorted(choices, key=rank)
                if not self.fleet.unavailable_reason(each[0], each[1].job.about, now)
            )
            if not (choice := next(able, None)):
                break
            device, lane = choice
            self._dequeue(run := lane.runs[0])
            if run.lease:
                self._release(run.lease)
            run.lease = lease = Lease(self._new_id(), run, device, agent.session_id, now)
            self._leases[lease.attempt] = agent.leases[lease.attempt] = lease
            self._turn += 1
            run.tries, run.job.turns[agent.name], leased = run.tries + 1, self._turn, True
            self._actions.append(AttemptStarted(lease.attempt, run.id, device, agent.capabilities.labels))
        return leased

    def _release(self, lease: Lease) -> None:
        del self._leases[lease.attempt]
        lease.run.lease = None
        if agent := self.fleet.agents.get(lease.agent):
            agent.leases.pop(lease.attempt, None)

    def _lose(self, lease: Lease, why: str, device_at_fault: bool, now: float) -> None:
        del self.fleet.agents[lease.agent].leases[lease.attempt]
        lease.offered_to, error = None, RunError("lab", why)
        self._actions.append(AttemptChanged(lease.attempt, "lost", error))
        self._lab_fault(lease, error, device_at_fault, now)

    def _take_back(self, lease: Lease) -> None:
        run = lease.run
        if run.lane:
            self._dequeue(run)
            if agent := self.fleet.agents.get(lease.agent):
                agent.leases[lease.attempt] = lease
            self._actions += self.fleet.set_faults(lease.device, self.fleet.standing(lease.device).faults[:-1])
            self._actions += [AttemptChanged(lease.attempt, "running"), RunChanged(run.id, run.job.about.id, "running")]

    def _lab_fault(
        self, lease: Lease, error: RunError, device_at_fault: bool, now: float, result: dict[str, Any] | None = None
    ) -> None:
        run, job = lease.run, lease.run.job.about
        # Quarantine protects other people's jobs, and a command's own agent has none.
        if device_at_fault and not job.attached:
            self._actions += self.fleet.set_faults(
                lease.device, [*self.fleet.standing(lease.device).faults, job.id][-100:]
            )
        if run.tries >= self._settings.attempts:
            error = RunError("lab", f"{error.message} (attempt {run.tries} of {self._settings.attempts})")
            self._end(run, RunChanged(run.id, job.id, "failed", error, result))
            return
        # A device that fails fast is always the free one, and would use up every try.
        others = run.pool - {lease.device}
        self._enqueue(
            run,
            others if any(not self.fleet.unavailable_reason(each, job, now) for each in others) else run.pool,
            first=True,
        )
        self._actions.append(RunChanged(run.id, job.id, "queued"))

    def _note_reboot(self, job: ScheduledJob, agent: str) -> None:
        job.rebooted.add(agent)
        if len(job.rebooted) >= HOSTS_REBOOTED:
            error = RunError(
                "job", f"the job was stopped because {' and '.join(sorted(job.rebooted))} rebooted under it"
            )
            for run in self._open_runs(job):
                if run.lease:
                    self._actions.append(AttemptChanged(run.lease.attempt, "superseded"))
                self._fail(run, error)
            for device, standing in list(self.fleet.standings.items()):
                self._actions += self.fleet.set_faults(
                    device, [each for each in standing.faults if each != job.about.id]
                )
            self._tell_stopped()

    # Runs

    def _all_lanes(self) -> list[RunQueue]:
        return [lane for job in self._jobs.values() for lane in job.lanes.values()]

    def _enqueue(self, run: ScheduledRun, pool: frozenset[str] | None = None, first: bool = False) -> None:
        key = pool or run.pool, run.wait_s
        if key not in run.job.lanes:
            run.job.lanes[key] = RunQueue(run.job, *key)
            for device in key[0]:
                self._lanes[device][run.job.lanes[key]] = None
        run.lane = run.job.lanes[key]
        run.lane.runs.insert(0 if first else len(run.lane.runs), run)

    def _dequeue(self, run: ScheduledRun) -> None:
        lane, run.lane = run.lane, None
        if lane:
            lane.runs.remove(run)
            lane.blocked_since = None
            if not lane.runs:
                del lane.job.lanes[lane.pool, lane.wait_s]
                for device in lane.pool:
                    del self._lanes[device][lane]

    def _blocked(self, lane: RunQueue, now: float) -> str | None:
        if not all(self.fleet.unavailable_reason(device, lane.job.about, now) for device in lane.pool):
            return None
        return "; ".join(
            f"{each} is {self.fleet.unavailable_reason(each, lane.job.about, now)}" for each in sorted(lane.pool)[:3]
        )

    def _watch_lane(self, lane: RunQueue, now: float) -> None:
        if not (why := self._blocked(lane, now)):
            lane.blocked_since = None
        elif lane.blocked_since is None:
            lane.blocked_since = now
        elif now - lane.blocked_since >= lane.wait_s:
            for run in list(lane.runs):
                if self._blocked(RunQueue(lane.job, run.pool, lane.wait_s), now):
                    self._fail(run, RunError("lab", f"{why}, and the job's wait of {lane.wait_s:g} s is over"))
                else:  # a retry that was steered away from a device, which is now all there is
                    self._dequeue(run)
                    self._enqueue(run, first=True)

    def _fail(self, run: ScheduledRun, error: RunError) -> None:
        self._end(run, RunChanged(run.id, run.job.about.id, "failed", error))

    def _end(self, run: ScheduledRun, change: RunChanged | None) -> None:
        self._dequeue(run)
        if run.lease:
            self._release(run.lease)
        run.job.open_runs -= 1
        if not run.job.open_runs:
            del self._jobs[run.job.about.id]
        if change:
            self._actions.append(change)

    def _open_runs(self, job: ScheduledJob) -> list[ScheduledRun]:
        return [
            *(run for lane in job.lanes.values() for run in lane.runs),
            *(each.run for each, _ in self.active(job.about.id)),
        ]

    def _tell_stopped(self) -> None:
        for agent in self.fleet.agents.values():
            if agent.held.keys() - agent.leases.keys():
                self._send(agent)

    def _cancel(self, job_id: str) -> None:
        for run in self._open_runs(self._jobs[job_id]) if job_id in self._jobs else []:
            self._end(run, None)
        self._actions.append(JobCancelled(job_id))
        self._tell_stopped()

    def _cancel_attached(self) -> None:
        for job in [job.about for job in self._jobs.values() if job.about.attached]:
            self._cancel(job.id)

    def _flush(self) -> list[Action]:
        actions, self._actions = self._actions, []
        return actions
