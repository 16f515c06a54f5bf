"""The agent's side of the conversation as a state machine: an event and the time go in, actions come out.

The agent reports all that it holds, again and again, and the coordinator answers with all that it wants. Nothing
depends on a single message. The one danger is a late copy of old orders, which could start an attempt that has
been delivered and forgotten; `_fence` shuts those out.
"""

from dataclasses import dataclass

from benchfleet_protocol.messages import Assignment, Assignments, AttemptStatus, Capabilities, Status

SILENT_HEARTBEATS = 8


@dataclass(frozen=True)
class Start:
    order: Assignment


@dataclass(frozen=True)
class Stop:
    attempt: str


@dataclass(frozen=True)
class Reconnect:
    pass


Action = Status | Start | Stop | Reconnect


class AgentStateMachine:
    def __init__(self, session_id: str, name: str, capabilities: Capabilities, recovered: list[AttemptStatus]) -> None:
        self.held = {held.attempt: held for held in recovered}
        self.known = False  # whether the coordinator has our offer
        self.leaving = False
        self._life, self._name, self._offer = session_id, name, capabilities
        self._seq = 0
        self._fence = 0  # orders given before the coordinator saw this status are out of date
        self._heartbeat_s = 1.0
        self._spoke = self._heard = 0.0

    def connected(self, now: float) -> list[Action]:
        self.not_known(now)
        self._fence = self._seq + 1
        return [self._status(now)]

    def not_known(self, now: float) -> None:
        """The coordinator is there, but does not count us in. The next heartbeat carries the offer again."""
        self.known = False
        self._heard = now

    def ordered(self, orders: Assignments, now: float) -> list[Action]:
        if orders.session_id != self._life:
            return []
        self._heard = now
        if orders.seen < self._fence:
            return []
        self.known, self._heartbeat_s = True, orders.heartbeat_s
        actions: list[Action] = [Stop(attempt) for attempt in orders.stop if attempt in self.held]
        for order in orders.start:
            if self._has_room(order):
                self.held[order.attempt] = AttemptStatus(order.attempt, order.device)
                actions += [Start(order), self._status(now)]
        return actions

    def advanced(self, held: AttemptStatus, now: float) -> list[Action]:
        self.held[held.attempt] = held
        return [self._status(now)]

    def delivered(self, attempt: str, now: float) -> list[Action]:
        del self.held[attempt]
        self._fence = self._seq + 1
        return [self._status(now)]

    def leave(self, now: float) -> list[Action]:
        self.leaving = True
        return [self._status(now)]

    def tick(self, now: float) -> list[Action]:
        if now - self._heard > SILENT_HEARTBEATS * self._heartbeat_s:
            return [Reconnect()]
        return [self._status(now)] if now >= self.next_heartbeat else []

    @property
    def next_heartbeat(self) -> float:
        return self._spoke + self._heartbeat_s

    def _has_room(self, order: Assignment) -> bool:
        taken = any(held.device == order.device for held in self.held.values())
        return not (self.leaving or taken or order.attempt in self.held) and len(self.held) < self._offer.slots

    def _status(self, now: float) -> Status:
        self._seq += 1
        self._spoke = now
        capabilities = None if self.known else self._offer
        return Status(self._life, self._seq, list(self.held.values()), capabilities, self._name, self.leaving)
