"""The agent's side of the conversation as a state machine: an event and the time go in, actions come out.

The agent reports all that it holds, again and again, and the coordinator replies with all that it wants. Nothing
depends on a single message. The one danger is a late copy of old assignments, which could start an attempt that has
been delivered and forgotten; `_fence` shuts those out.
"""

from dataclasses import dataclass

from benchfleet_protocol.messages import Assignment, Assignments, AttemptStatus, Capabilities, Status
from benchfleet_protocol.sharing import conflicts

SILENT_HEARTBEATS = 8


@dataclass(frozen=True)
class Start:
    """The action of starting an attempt."""

    order: Assignment


@dataclass(frozen=True)
class Stop:
    """The action of stopping an attempt."""

    attempt: str


@dataclass(frozen=True)
class Reconnect:
    """The action of dropping a silent connection and making another."""


Action = Status | Start | Stop | Reconnect


class AgentStateMachine:
    """What an agent holds and has reported. A `Status` among the returned actions is to be sent."""

    def __init__(self, session_id: str, name: str, capabilities: Capabilities, recovered: list[AttemptStatus]) -> None:
        self.held = {status.attempt: status for status in recovered}
        self.known = False  # whether the coordinator has registered our capabilities
        self.leaving = False
        self._session_id = session_id
        self._name = name
        self._capabilities = capabilities
        self._seq = 0
        self._changed_at = 0  # the first status with changed capabilities, until the coordinator has seen one
        self._fence = 0  # assignments made before the coordinator saw this status are out of date
        self._heartbeat_s = 1.0
        self._last_sent = self._last_received = 0.0

    def connected(self, now: float) -> list[Action]:
        """Handles a new connection."""
        self.not_known(now)
        self._fence = self._seq + 1
        return [self._status(now)]

    def not_known(self, now: float) -> None:
        """Notes that the coordinator has not registered us. The next heartbeat carries the capabilities again."""
        self.known = False
        self._last_received = now

    def ordered(self, assignments: Assignments, now: float) -> list[Action]:
        """Handles the coordinator's assignments, unless they are out of date or for another session."""
        if assignments.session_id != self._session_id:
            return []
        self._last_received = now
        if assignments.seen < self._fence:
            return []
        self.known, self._heartbeat_s = True, assignments.heartbeat_s
        if assignments.seen >= self._changed_at:
            self._changed_at = 0
        actions: list[Action] = [Stop(attempt) for attempt in assignments.stop if attempt in self.held]
        for assignment in assignments.start:
            status = AttemptStatus(assignment.attempt, assignment.device, shares_host=assignment.task.shares_host)
            if self._can_start(status):
                self.held[status.attempt] = status
                actions += [Start(assignment), self._status(now)]
        return actions

    def advanced(self, status: AttemptStatus, now: float) -> list[Action]:
        """Handles an attempt's new phase or progress."""
        self.held[status.attempt] = status
        return [self._status(now)]

    def capabilities_changed(self, capabilities: Capabilities, now: float) -> list[Action]:
        """Offers new capabilities, with every status until the coordinator replies to one."""
        self._capabilities = capabilities
        self._changed_at = self._seq + 1
        return [self._status(now)]

    @property
    def is_up_to_date(self) -> bool:
        """Whether the coordinator has the present capabilities."""
        return self.known and not self._changed_at

    def delivered(self, attempt: str, now: float) -> list[Action]:
        """Forgets an attempt whose journal has been delivered."""
        del self.held[attempt]
        self._fence = self._seq + 1
        return [self._status(now)]

    def leave(self, now: float) -> list[Action]:
        """Stops taking attempts, and tells the coordinator so."""
        self.leaving = True
        return [self._status(now)]

    def tick(self, now: float) -> list[Action]:
        """Sends a heartbeat if one is due, or reconnects if the coordinator has been silent for too long."""
        if now - self._last_received > SILENT_HEARTBEATS * self._heartbeat_s:
            return [Reconnect()]
        return [self._status(now)] if now >= self.next_heartbeat else []

    @property
    def next_heartbeat(self) -> float:
        return self._last_sent + self._heartbeat_s

    def _can_start(self, status: AttemptStatus) -> bool:
        return not (
            self.leaving or status.attempt in self.held or conflicts(self._capabilities, status, self.held.values())
        )

    def _status(self, now: float) -> Status:
        self._seq += 1
        self._last_sent = now
        capabilities = None if self.is_up_to_date else self._capabilities
        return Status(self._session_id, self._seq, list(self.held.values()), capabilities, self._name, self.leaving)
