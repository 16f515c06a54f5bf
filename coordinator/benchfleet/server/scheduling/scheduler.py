"""Leases devices to runs. A state machine: an event and the time go in, actions come out.

The actions of one event are committed together, and its messages leave only afterwards, so no agent ever hears of
something that a crash could undo.

    queued --lease--> running --commit--> succeeded | failed
      ^                  |
      +----lab fault-----+      a lost attempt that turns up again is taken back, while it is still the latest
"""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from benchfleet_protocol import serde
from benchfleet_protocol.messages import (
    Assignment,
    Assignments,
    AttemptStatus,
    Capabilities,
    DeviceId,
    Refused,
    Status,
    Task,
)
from benchfleet_protocol.requests import ChangeHold

from ...results import RunError, State
from ...store.changes import (
    PILOT,
    AgentChanged,
    AttemptChanged,
    AttemptStarted,
    Change,
    DeviceStatus,
    JobCancelled,
    OpenJob,
    OpenRun,
    PowerStatus,
    RunChanged,
)
from ...store.origin import Origin
from . import dispatch
from .fleet import Fleet
from .heartbeat import Heartbeat
from .power import PowerPolicy
from .settings import Settings
from .state import AgentState, FinishedAttempt, Lease, RunQueue, RunQueues, ScheduledJob, ScheduledRun, Send
from .waiting import Wait, explain, waits_for_own_job

Action = Change | Send

MAX_REBOOTED_HOSTS = 2  # a job under which this many hosts reboot is stopped
QUEUES_EXPLAINED = 64  # of a job's progress, which is asked for twice a second
PROBE_S = 0.5  # how often a silent agent's connection is tested
WATCHES_PER_HEARTBEAT = 25  # of all agents, so in a large fleet not at every tick


def _origin(lease: Lease, agent: AgentState) -> dict[str, Any] | None:
    """Returns what the attempt's journal is to say of its job and run."""
    job, run = lease.run.job.info.origin, lease.run.origin
    return serde.dump(Origin(job, run, lease.device, lease.started, agent.capabilities.labels)) if job and run else None


def _assignment(lease: Lease, agent: AgentState) -> Assignment:
    run, task = lease.run, lease.run.task
    following = queue.runs[0].task if (queue := run.job.queues.get((run.pool, run.wait_s))) else None
    more_follow = following is not None and (following.engine, following.environment) == (task.engine, task.environment)
    return Assignment(lease.attempt, DeviceId.parse(lease.device).name, task, _origin(lease, agent), more_follow)


class Scheduler:
    """The open jobs, the leases and the fleet. Each event returns the changes to commit and the messages to send."""

    def __init__(
        self,
        settings: Settings,
        new_id: Callable[[], str],
        agents: dict[str, Capabilities],
        statuses: dict[str, DeviceStatus],
        now: float,
        power: dict[str, PowerStatus] | None = None,
        hostname: str = "",
    ) -> None:
        self._heartbeat = Heartbeat(settings, len(agents), now)
        self.fleet = Fleet(statuses, settings.quarantine_after, self._heartbeat)
        self.fleet.agents.update({name: AgentState(name, capabilities, now) for name, capabilities in agents.items()})
        self.power = PowerPolicy(self.fleet, settings, power or {}, hostname)
        self.fleet.power_problems = self.power.problems
        self._settings = settings
        self._new_id = new_id
        self._jobs: dict[str, ScheduledJob] = {}
        self._leases: dict[str, Lease] = {}  # by attempt, the lapsed ones too
        self._queues = RunQueues()
        self._by_route: weakref.WeakValueDictionary[object, AgentState] = weakref.WeakValueDictionary()
        self._turn = 0  # counts leases, so that jobs can take turns
        self._ticked = self._queues_watched = self._agents_watched = now
        self._actions: list[Action] = []

    # Events

    def add(self, info: OpenJob, runs: list[OpenRun], now: float) -> list[Action]:
        """Takes on runs that are new, retried by hand, or read back after a restart."""
        for stored in runs:
            job = self._jobs.setdefault(info.id, ScheduledJob(info))
            job.open_runs += 1
            run = ScheduledRun(
                id=stored.id,
                job=job,
                task=stored.task,
                pool=stored.pool,
                wait_s=stored.wait_s,
                tries=stored.tries,
                follows=stored.follows,
                origin=stored.origin,
            )
            if stored.attempt:
                run.lease = self._leases[stored.attempt] = Lease(stored.attempt, run, stored.device)
            if run.lease and stored.running and run.lease.agent in self.fleet.agents:
                self.fleet.agents[run.lease.agent].leases[run.lease.attempt] = run.lease
            else:
                self._queues.add(run)
        self._dispatch_all(now)
        return self._flush()

    def replace_tasks(self, job_id: str, pool: frozenset[str], tasks: dict[int, Task]) -> list[Action]:
        """Gives a job's runs that are queued for a pool other tasks, by the numbers of their points. Pilots stay."""
        for queue in self._jobs[job_id].queues.values() if job_id in self._jobs else []:
            for run in queue.runs if queue.pool == pool else ():
                if run.origin and run.origin.point in tasks and run.origin.repeat != PILOT:
                    run.task = tasks[run.origin.point]
        return []

    def cancel(self, job_id: str, now: float) -> list[Action]:
        self._cancel(job_id, now)
        self._dispatch_all(now)  # a host may have been kept free for it
        return self._flush()

    def status(self, name: str, route: object, status: Status, now: float, embedded: bool = False) -> list[Action]:
        """Takes an agent's status: matches its attempts against the leases, gives it work, and replies."""
        agent = self.fleet.agents.get(name)
        if agent and agent.session_id == status.session_id:
            if status.seq <= agent.seq:
                return []
        elif agent and agent.present and now - agent.heard < 3 * self._heartbeat.interval_s:
            return self._refuse_other_session(agent, route, status.session_id, now)
        elif status.capabilities is None:
            return [Send(route, Refused("stranger", "the coordinator has restarted"))]
        if status.capabilities and (agent is None or agent.capabilities != status.capabilities):
            agent = self.fleet.agents.setdefault(name, AgentState(name, status.capabilities, now, embedded))
            agent.capabilities = status.capabilities
            if not embedded:
                self._actions.append(AgentChanged(name, status.capabilities))
        assert agent
        if embedded and agent.session_id not in (None, status.session_id):
            self._cancel_attached(now)
        if agent.route != route:
            self._by_route.pop(agent.route, None)
            self._by_route[route] = agent
        agent.session_id, agent.seq = status.session_id, status.seq
        agent.route = route
        agent.heard = now
        agent.online = True
        agent.leaving = status.leaving
        agent.held = {held.attempt: held for held in status.held}
        agent.clock_offset_s = None if status.clock is None else round(status.clock - now, 1)
        self._actions += self.power.heard(agent)
        self._reconcile(agent, now)
        self._dispatch(agent, now)
        self._send(agent)
        if embedded and status.leaving:
            self._cancel_attached(now)
            del self.fleet.agents[name]
        return self._flush()

    def finish(self, finished: FinishedAttempt, now: float) -> list[Action]:
        """Takes an attempt's result. It ends the run, unless it is a lab fault to retry or comes too late."""
        lease = self._leases.get(finished.attempt)
        error = finished.error
        if lease is None:
            self._actions.append(AttemptChanged(finished.attempt, "superseded", error, finished.journal))
        else:
            self._take_back(lease)
            self._release(lease)
            run = lease.run
            if error and error.fault == "lab" and not finished.final:
                will_retry = run.tries < self._settings.attempts
                self._actions.append(
                    AttemptChanged(lease.attempt, "retried" if will_retry else "counted", error, finished.journal)
                )
                self._lab_fault(lease, error, finished.device_at_fault, now, finished.result)
            else:
                self._actions.append(AttemptChanged(lease.attempt, "counted", error, finished.journal))
                if not (finished.final or (error and run.job.info.health_check)):
                    self._actions += self.fleet.set_faults(lease.device, [])
                state: State = "failed" if error else "succeeded"
                ended = min(finished.ended or now, now)
                self._end(run, RunChanged(run.id, finished.job, state, error, finished.result), ended)
        agent = DeviceId.parse(finished.device).agent
        if finished.rebooted and finished.job in self._jobs and agent not in self.power.cycled_while_up:
            self._note_reboot(self._jobs[finished.job], agent, now)
        if error:
            self._dispatch_all(now)
        return self._flush()

    def unreachable(self, route: object) -> list[Action]:
        """Marks an agent offline when a message to it cannot be sent.

        It keeps its leases: it may be running them still.
        """
        if agent := self._by_route.get(route):
            agent.online = False
        return []

    def remove(self, name: str, now: float) -> list[Action]:
        """Drops an agent whose key was revoked. Only its labels are kept, for whoever replaces it."""
        if agent := self.fleet.agents.get(name):
            agent.online = False
            for lease in list(agent.leases.values()):
                self._lose(lease, f"the key of {name} was revoked", now, device_at_fault=False)
            del self.fleet.agents[name]
            self._actions.append(AgentChanged(name, Capabilities([], agent.capabilities.labels)))
            self._dispatch_all(now)
        return self._flush()

    def hold(self, devices: list[str], request: ChangeHold, by: str, admin: bool, now: float) -> list[Action]:
        self._actions += self.fleet.change_holds(devices, request, by, admin, now)
        self._dispatch_all(now)
        return self._flush()

    def doctor_passed(self, devices: list[str], now: float) -> list[Action]:
        self._actions += self.power.doctor_passed(devices)
        self._dispatch_all(now)
        return self._flush()

    def tick(self, now: float) -> list[Action]:
        """Ends the leases of silent agents, and the runs that have waited too long.

        Call it several times a heartbeat.
        """
        stalled, self._ticked = now - self._ticked, now
        if stalled > 2 * self._heartbeat.interval_s:  # the coordinator itself was paused, so nobody's time has run
            for agent in self.fleet.agents.values():
                agent.heard = min(agent.heard + stalled, now)
            for queue in self._all_queues():
                queue.blocked_since = None
        self._heartbeat.follow(len(self.fleet.agents), now)
        if now - self._agents_watched >= self._heartbeat.interval_s / WATCHES_PER_HEARTBEAT:
            self._agents_watched = now
            # An agent that keeps its heartbeat is given work when it speaks, so only the silent need a look.
            overdue = now - 1.5 * self._heartbeat.interval_s
            for agent in [agent for agent in self.fleet.agents.values() if agent.heard < overdue]:
                self._watch_agent(agent, now)
        if any(isinstance(action, RunChanged) for action in self._actions):  # a lost run is queued again
            self._dispatch_all(now)
        if now - self._queues_watched >= min(PROBE_S, self._heartbeat.interval_s / 4):
            self._queues_watched = now
            for queue in self._all_queues():
                self._watch_queue(queue, now)
        return self._flush()

    # Queries

    def open_jobs(self) -> list[str]:
        """Returns the ids of the jobs that have queued or running runs, highest priority first."""
        return sorted(self._jobs, key=lambda id: -self._jobs[id].info.priority)

    def open_runs(self, job_id: str) -> int:
        return self._jobs[job_id].open_runs if job_id in self._jobs else 0

    def queued(self) -> int:
        """Counts the queued runs of all jobs."""
        return sum(len(queue.runs) for queue in self._all_queues())

    def active(self, job_id: str | None = None) -> list[tuple[Lease, AttemptStatus | None]]:
        """Returns the leases of one job or all, each with what its agent last said of the attempt."""
        agents = self.fleet.agents.values()
        leases = [(lease, agent.held.get(attempt)) for agent in agents for attempt, lease in agent.leases.items()]
        return [(lease, held) for lease, held in leases if job_id in (None, lease.run.job.info.id)]

    def waiting(self, job_id: str, now: float) -> Iterator[str]:
        """Yields the reasons why a job is held up by anything but its own runs."""
        for number, queue in enumerate(self._jobs[job_id].queues.values() if job_id in self._jobs else []):
            if why := self.fleet.blocked_reason(queue.pool, queue.job.info, now):
                yield why
            elif number < QUEUES_EXPLAINED and not waits_for_own_job(queue, self.fleet, now):
                yield next(explain(queue, self._queues, self.fleet, now).reasons())
        for lease, _ in self.active(job_id):
            if not self.fleet.agents[lease.agent].online:
                yield f"{lease.device} is out of reach"

    def queued_runs(self, job_id: str, now: float) -> list[tuple[list[str], Wait]]:
        """Returns the ids of the runs in each of a job's queues, with why they wait."""
        return [
            ([run.id for run in queue.runs], explain(queue, self._queues, self.fleet, now))
            for queue in (self._jobs[job_id].queues.values() if job_id in self._jobs else [])
        ]

    # Agents

    def _refuse_other_session(self, agent: AgentState, route: object, session_id: str, now: float) -> list[Action]:
        """Refuses a new session while the agent's current one seems alive.

        Either the agent has restarted, or its key was copied. A message to the current session soon tells which.
        """
        if agent.other_session is None or agent.other_session[0] != session_id:
            agent.other_session = session_id, now
        elif agent.heard > agent.other_session[1]:
            agent.duplicate_seen = now
        self._send(agent)
        message = f"another live agent has the key of {agent.name}"
        remedy = "; if this host was cloned, join it anew with --join and --name" if agent.duplicate_seen == now else ""
        return [*self._flush(), Send(route, Refused("twin", message + remedy))]

    def _reconcile(self, agent: AgentState, now: float) -> None:
        """Takes back the lost attempts that the agent holds after all, and gives up those that it no longer has."""
        for attempt in agent.held:
            if (lease := self._leases.get(attempt)) and lease.agent == agent.name:
                lease.offered_to = None
                lease.accepted = True
                self._take_back(lease)
        for lease in list(agent.leases.values()):
            if lease.attempt not in agent.held and (lease.offered_to != agent.session_id or agent.leaving):
                # An assignment may also have been lost in our own restart, or have come as the agent was leaving.
                dropped = lease.accepted or lease.offered_to not in (None, agent.session_id)
                self._lose(lease, f"{agent.name} no longer has the attempt", now, device_at_fault=dropped)

    def _watch_agent(self, agent: AgentState, now: float) -> None:
        """Tests a silent agent's connection, and gives up its attempts once the lease is over."""
        silent_s = now - agent.heard
        if silent_s > self._heartbeat.lease_s:
            agent.online = False
            self._actions += self.power.fell_silent(agent)
            if agent.embedded:
                self._cancel_attached(now)
            # After our own restart, an agent may only be backing off.
            vanished = agent.session_id is not None and not agent.leaving
            for lease in list(agent.leases.values()):
                self._lose(
                    lease,
                    f"{agent.name} was not heard from for {self._heartbeat.lease_s:g} s",
                    now,
                    device_at_fault=vanished,
                )
            if agent.embedded or agent.capabilities.transient:
                del self.fleet.agents[agent.name]
        elif agent.online and silent_s < 3 * self._heartbeat.interval_s and now - agent.probed >= PROBE_S:
            agent.probed = now
            self._send(agent)  # fails at once if its connection has closed

    def _send(self, agent: AgentState) -> None:
        """Sends an agent all that it should stop, and the next attempt to start.

        Several tasks might not fit in one message, and the agent asks again as soon as it has started one.
        """
        if agent.session_id and agent.online:
            offered = [lease for lease in agent.leases.values() if lease.offered_to == agent.session_id]
            start = [_assignment(lease, agent) for lease in offered[:1]]
            stop = [attempt for attempt in agent.held if attempt not in agent.leases]
            self._actions.append(
                Send(agent.route, Assignments(agent.session_id, agent.seq, start, stop, self._heartbeat.interval_s))
            )

    # Leases

    def _dispatch_all(self, now: float) -> None:
        for agent in self.fleet.agents.values():
            if self._dispatch(agent, now):
                self._send(agent)

    def _dispatch(self, agent: AgentState, now: float) -> bool:
        """Leases the host's free devices, and returns whether it leased any."""
        if not (self._jobs and agent.present):
            return False
        leased = False
        for device, queue in dispatch.startable(agent, self._queues, self.fleet, now):
            self._queues.remove(run := queue.runs[0])
            if run.lease:
                self._release(run.lease)
            run.lease = lease = Lease(self._new_id(), run, device, offered_to=agent.session_id, started=now)
            self._leases[lease.attempt] = agent.leases[lease.attempt] = lease
            self._turn += 1
            run.job.turns[agent.name] = self._turn
            run.tries += 1
            leased = True
            self._actions.append(AttemptStarted(lease.attempt, run.id, device, agent.capabilities.labels, now))
        return leased

    def _release(self, lease: Lease) -> None:
        del self._leases[lease.attempt]
        lease.run.lease = None
        if agent := self.fleet.agents.get(lease.agent):
            agent.leases.pop(lease.attempt, None)

    def _lose(self, lease: Lease, why: str, now: float, device_at_fault: bool) -> None:
        """Gives up an attempt as a lab fault. Its lease is remembered, in case the attempt turns up again."""
        del self.fleet.agents[lease.agent].leases[lease.attempt]
        lease.offered_to = None
        error = RunError("lab", why)
        self._actions.append(AttemptChanged(lease.attempt, "lost", error))
        self._lab_fault(lease, error, device_at_fault, now)

    def _take_back(self, lease: Lease) -> None:
        """Makes a lost attempt run again if its run is still queued, and forgives the device that fault."""
        run = lease.run
        if run.queue:
            self._queues.remove(run)
            if agent := self.fleet.agents.get(lease.agent):
                agent.leases[lease.attempt] = lease
            self._actions += self.fleet.set_faults(lease.device, self.fleet.status_of(lease.device).faults[:-1])
            self._actions += [AttemptChanged(lease.attempt, "running"), RunChanged(run.id, run.job.info.id, "running")]

    def _lab_fault(
        self, lease: Lease, error: RunError, device_at_fault: bool, now: float, result: dict[str, Any] | None = None
    ) -> None:
        """Counts a lab fault, and queues the run again or, after its last try, fails it."""
        run, job = lease.run, lease.run.job.info
        # Quarantine protects other people's jobs, and a command's own agent has none.
        if device_at_fault and not job.attached:
            self._actions += self.fleet.set_faults(
                lease.device, [*self.fleet.status_of(lease.device).faults, job.id][-100:]
            )
        if run.tries >= self._settings.attempts:
            error = RunError("lab", f"{error.message} (attempt {run.tries} of {self._settings.attempts})")
            self._end(run, RunChanged(run.id, job.id, "failed", error, result), now)
            return
        # A device that fails fast is always the free one, and would use up every try.
        others = run.pool - {lease.device}
        self._queues.add(
            run,
            others if any(not self.fleet.unavailable_reason(device, job, now) for device in others) else run.pool,
            first=True,
        )
        self._actions.append(RunChanged(run.id, job.id, "queued"))

    def _note_reboot(self, job: ScheduledJob, agent: str, now: float) -> None:
        """Stops a job under which several hosts have rebooted, and clears the faults that it caused."""
        job.rebooted.add(agent)
        if len(job.rebooted) >= MAX_REBOOTED_HOSTS:
            error = RunError(
                "job", f"the job was stopped because {' and '.join(sorted(job.rebooted))} rebooted under it"
            )
            for run in self._open_runs(job):
                if run.lease:
                    self._actions.append(AttemptChanged(run.lease.attempt, "superseded"))
                self._fail(run, error, now)
            for device, status in list(self.fleet.statuses.items()):
                self._actions += self.fleet.set_faults(
                    device, [job_id for job_id in status.faults if job_id != job.info.id]
                )
            self._tell_stopped()

    # Runs

    def _all_queues(self) -> list[RunQueue]:
        return [queue for job in self._jobs.values() for queue in job.queues.values()]

    def _watch_queue(self, queue: RunQueue, now: float) -> None:
        """Fails the runs that no device could take for the whole of their job's `wait`."""
        if not (why := self.fleet.blocked_reason(queue.pool, queue.job.info, now)):
            queue.blocked_since = None
        elif queue.blocked_since is None:
            queue.blocked_since = now
        elif now - queue.blocked_since >= queue.wait_s:
            for run in list(queue.runs):
                if self.fleet.blocked_reason(run.pool, queue.job.info, now):
                    self._fail(run, RunError("lab", f"{why}, and the job's wait of {queue.wait_s:g} s is over"), now)
                else:  # a retry that was steered away from a device, which is now all there is
                    self._queues.remove(run)
                    self._queues.add(run, first=True)

    def _fail(self, run: ScheduledRun, error: RunError, now: float) -> None:
        self._end(run, RunChanged(run.id, run.job.info.id, "failed", error), now)

    def _end(self, run: ScheduledRun, change: RunChanged | None, now: float) -> None:
        self._queues.remove(run)
        if run.lease:
            self._release(run.lease)
        run.job.open_runs -= 1
        if not run.job.open_runs:
            del self._jobs[run.job.info.id]
        if change:
            self._actions.append(replace(change, ended=now))

    def _open_runs(self, job: ScheduledJob) -> list[ScheduledRun]:
        return [
            *(run for queue in job.queues.values() for run in queue.runs),
            *(lease.run for lease, _ in self.active(job.info.id)),
        ]

    def _tell_stopped(self) -> None:
        """Tells each agent that holds an attempt without a lease to stop it."""
        for agent in self.fleet.agents.values():
            if agent.held.keys() - agent.leases.keys():
                self._send(agent)

    def _cancel(self, job_id: str, now: float) -> None:
        for run in self._open_runs(self._jobs[job_id]) if job_id in self._jobs else []:
            self._end(run, None, now)
        self._actions.append(JobCancelled(job_id, now))
        self._tell_stopped()

    def _cancel_attached(self, now: float) -> None:
        """Cancels the jobs of the embedded agent, which end with it."""
        for job in [job.info for job in self._jobs.values() if job.info.attached]:
            self._cancel(job.id, now)

    def _flush(self) -> list[Action]:
        actions, self._actions = self._actions, []
        return actions
