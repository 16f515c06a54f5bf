"""Says why queued runs wait: for which device, who holds that, and how many runs go first."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from benchfleet_protocol.messages import AttemptStatus, DeviceId
from benchfleet_protocol.sharing import conflicts, resources_of

from .dispatch import candidates
from .fleet import Fleet
from .state import AgentState, RunQueue, RunQueues, ScheduledJob


@dataclass(frozen=True)
class Wait:
    """Why a queue's runs wait."""

    cause: str
    ahead: int = 0  # the runs of other queues that go before its first
    in_turn: list[int] = field(default_factory=list)  # the further runs of each job that takes turns with it

    def reasons(self) -> Iterator[str]:
        """Yields the reason for each of the queue's runs in turn, without end.

        With `in_turn` of [1, 3], three runs come between its first and its third: two of the second job's and one of
        the first's. So its runs are behind 0, 3, 5, 7, 8, ... others.
        """
        ahead, rivals, lengths = self.ahead, len(self.in_turn), Counter(self.in_turn)
        for position in itertools.count():
            yield self.cause + (f"; behind {ahead:,} queued run{'s' if ahead > 1 else ''}" if ahead else "")
            rivals -= lengths[position]
            ahead += 1 + rivals


def explain(queue: RunQueue, queues: RunQueues, fleet: Fleet, now: float) -> Wait:
    """Returns why a queue waits. Of several devices that could take it, it describes the first."""
    if not (device := _first_usable(queue, fleet, now)):
        return Wait(str(fleet.blocked_reason(queue.pool, queue.job.info, now)))
    agent = fleet.agents[DeviceId.parse(device).agent]
    if not agent.present:
        return Wait(f"{device} has not reconnected since the coordinator started")

    wanted = queue.runs[0].on(device)
    rivals = {
        other: None
        for its_device, other in candidates(agent, queues, fleet, now)
        if other is queue or conflicts(agent.capabilities, wanted, [other.runs[0].on(its_device)])
    }
    earlier = list(itertools.takewhile(lambda other: other is not queue, rivals))
    holders = conflicts(agent.capabilities, wanted, agent.busy())
    if holders:
        cause = _held(agent, wanted, holders)
    elif earlier:
        cause = f"{device} is kept free for {_whose(earlier[0].job)}, which needs the whole host"
    else:
        cause = f"{device} is about to take it"
    if len(queue.pool) > 1:
        cause += f", and no other of its {len(queue.pool):,} devices is free"
    return Wait(cause, *_runs_before(queue, list(rivals), set(earlier)))


def waits_for_own_job(queue: RunQueue, fleet: Fleet, now: float) -> bool:
    """Tells whether a queue waits only for runs of its own job, as a sweep on a host of its own does."""
    if not (device := _first_usable(queue, fleet, now)):
        return False
    agent = fleet.agents[DeviceId.parse(device).agent]
    holders = conflicts(agent.capabilities, queue.runs[0].on(device), agent.busy())
    jobs = {agent.leases[held.attempt].run.job for held in holders if held.attempt in agent.leases}
    if not holders and agent.draining_for:
        jobs.add(agent.draining_for.job)
    return agent.present and jobs <= {queue.job}


def _first_usable(queue: RunQueue, fleet: Fleet, now: float) -> str | None:
    usable = (device for device in sorted(queue.pool) if not fleet.unavailable_reason(device, queue.job.info, now))
    return next(usable, None)


def _held(agent: AgentState, wanted: AttemptStatus, holders: list[AttemptStatus]) -> str:
    holder = min(holders, key=lambda held: (held.device != wanted.device, held.device))
    lease = agent.leases.get(holder.attempt)
    who = _whose(lease.run.job) if lease else "an attempt that is ending"
    device = f"{agent.name}/{wanted.device}"
    if holder.device == wanted.device:
        return f"{device} is held by {who}"
    if not resources_of(agent.capabilities, wanted):
        return f"{device} needs the whole host, and {holder.device} is held by {who}"
    if not resources_of(agent.capabilities, holder):
        return f"{device} is held by {who}, whose run on {holder.device} has the whole host"
    return f"{device} shares its resources with {holder.device}, which is held by {who}"


def _whose(job: ScheduledJob) -> str:
    return f"{job.info.owner}'s job {job.info.id[:8]}"


def _runs_before(queue: RunQueue, rivals: list[RunQueue], earlier: set[RunQueue]) -> tuple[int, list[int]]:
    """Returns a `Wait`'s `ahead` and `in_turn`. A job of the same priority gets one run in between two of this one."""
    ahead, priority = 0, queue.job.info.priority
    in_turn: Counter[ScheduledJob] = Counter()
    for other in rivals:
        if other.job.info.priority > priority or (other.job is queue.job and other in earlier):
            ahead += len(other.runs)
        elif other.job.info.priority == priority and other.job is not queue.job:
            in_turn[other.job] += len(other.runs)
    go_first = {other.job for other in earlier} & in_turn.keys()
    return ahead + len(go_first), [count - (job in go_first) for job, count in in_turn.items()]
