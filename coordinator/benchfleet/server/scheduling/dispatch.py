"""Chooses the queued runs that a host starts next."""

from collections.abc import Iterator

from benchfleet_protocol.messages import AttemptStatus
from benchfleet_protocol.sharing import conflicts, resources_of

from .fleet import Fleet
from .state import AgentState, RunQueue, RunQueues

Candidate = tuple[str, RunQueue]  # a device, and a queue whose first run could use it


def candidates(agent: AgentState, queues: RunQueues, fleet: Fleet, now: float) -> Iterator[Candidate]:
    """Yields the queues that wait for an agent's devices, in the order in which they are served.

    The second run of a pair goes first, then the highest priority, then a run for which the host is being emptied,
    then the job that was served longest ago.
    """

    def rank(candidate: Candidate) -> tuple[bool, int, bool, int]:
        _, queue = candidate
        turn = queue.job.turns.get(agent.name, 0)
        return not queue.runs[0].follows, -queue.job.info.priority, queue is not agent.draining_for, turn

    devices = [name for name in agent.device_names() if not fleet.status_of(name).drained]
    waiting = [(device, queue) for device in devices for queue in queues.by_device[device]]
    for device, queue in sorted(waiting, key=rank):
        if queue.runs and not fleet.unavailable_reason(device, queue.job.info, now):
            yield device, queue


def startable(agent: AgentState, queues: RunQueues, fleet: Fleet, now: float) -> Iterator[Candidate]:
    """Yields each candidate that can start now. The caller leases its first run before it asks for the next.

    One that must wait keeps those behind it off its resources, so runs that share cannot starve one that does not.
    """
    host = agent.capabilities
    if _is_full(agent, busy := agent.busy()):
        return
    ahead: list[AttemptStatus] = []
    draining_for = None
    for device, queue in candidates(agent, queues, fleet, now):
        wanted = queue.runs[0].on(device)
        if not conflicts(host, wanted, busy + ahead):
            yield device, queue
            if _is_full(agent, busy := agent.busy()):
                break
        elif resources_of(host, wanted):
            ahead.append(wanted)
        elif any(resources_of(host, attempt) for attempt in busy):
            draining_for = queue
            break
    agent.draining_for = draining_for


def _is_full(agent: AgentState, busy: list[AttemptStatus]) -> bool:
    """Tells whether an attempt has the whole host. Most have, so this spares most statuses a look at the queues."""
    host = agent.capabilities
    return len(busy) >= host.slots and not all(resources_of(host, attempt) for attempt in busy)
