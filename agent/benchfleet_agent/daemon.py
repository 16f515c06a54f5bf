"""The agent's loop: it carries events to the state machine and carries out its actions."""

import contextlib
import math
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from benchfleet_protocol.enrol import check_name
from benchfleet_protocol.errors import LabError, Unreachable
from benchfleet_protocol.keys import Credential
from benchfleet_protocol.link import Link
from benchfleet_protocol.messages import LOCAL, Assignments, AttemptStatus, Message, Refused, Status
from benchfleet_protocol.util.files import new_id
from benchfleet_protocol.util.logs import Log
from benchfleet_protocol.util.mailbox import Mailbox
from benchfleet_protocol.util.retry import retrying
from benchfleet_protocol.util.systemd import Notifier

from . import orphans, spool
from .attempt import AttemptWorker
from .cache import Cache
from .config import Config
from .context import AgentContext, CapabilitiesChanged, Event
from .inventory import Inventory
from .probe import time_limit_s
from .standby import Standby
from .state_machine import Action, AgentStateMachine, Reconnect, Start, Stop

LEAVE_S = 5.0  # how long a shutdown tries to deliver


class Agent:
    """The daemon: it keeps a connection to the coordinator, and starts a thread for each attempt."""

    def __init__(
        self,
        folder: Path,
        config: Config,
        credential: Credential,
        log: Log,
        embedded: bool = False,
        notifier: Notifier | None = None,
        idle_s: float = math.inf,
        inbox: Path | None = None,
        standby: Standby | None = None,
    ) -> None:
        """Probes the host.

        The caller holds the lock on `folder`. The agent leaves once it has held no attempt for `idle_s`.
        """
        (folder / "spool").mkdir(parents=True, exist_ok=True)
        self._log = log
        self._notifier = notifier or Notifier()
        self._idle_s = idle_s
        self._inventory = inventory = Inventory(config, folder, embedded, transient=idle_s < math.inf)
        self._notifier.starting(time_limit_s(config.probe_timeout) * (len(inventory.environments) + 1))
        inventory.probe_all()
        self._machine = AgentStateMachine(
            new_id(),
            check_name(config.name or LOCAL),
            inventory.capabilities,
            spool.undelivered_attempts(folder / "spool"),
        )
        self._events: Mailbox[Event | None] = Mailbox()
        self._unregistered: list[CapabilitiesChanged] = []
        cache = Cache(folder / "cache", config.cache_size)
        self._context = AgentContext(
            config=config,
            credential=credential,
            spool=folder / "spool",
            cache=cache,
            inventory=inventory,
            closed=threading.Event(),
            notify=self._events.put,
            log=log,
            standby=standby or Standby(),
            inbox=inbox,
        )
        self._attempts: dict[str, AttemptWorker] = {}
        self._threads: list[threading.Thread] = []
        self._stopping = threading.Event()
        self._disconnected_reason = ""
        self._idle_since = time.monotonic()
        self.joined = threading.Event()  # the coordinator has registered this agent

    def stop(self) -> None:
        self._stopping.set()
        self._events.put(None)

    def run(self) -> None:
        """Serves until `stop` or the end of its idle time, reconnecting for ever."""
        for problem in self._inventory.capabilities.problems:
            self._log.info("not offered", reason=problem)
        if self._machine.held:
            orphans.kill_abandoned()
        for status in self._machine.held.values():
            self._spawn(status, AttemptWorker.recover)
        self._notifier.ready()  # connected or not: a coordinator that is away is no fault of this host
        try:
            while not self._stopping.is_set():
                with contextlib.suppress(LabError):
                    retrying(LabError, self._stopping).copy(sleep=self._pause)(self._connect)
        finally:
            self._notifier.stopping()
            self._leave()
            self._context.closed.set()
            for thread in self._threads:
                thread.join(LEAVE_S)
            self._context.standby.close()
            self._events.close()
            self._log.info("stopped")

    def _housekeep(self) -> float:
        """Feeds the watchdog and checks the idle limit, connected or not. Returns how long the loop may wait."""
        self._context.standby.expire()
        idle_left_s = math.inf
        if not (self._machine.held or self._stopping.is_set()):  # an attempt is held until its result is delivered
            idle_left_s = self._idle_since + self._idle_s - time.monotonic()
            if idle_left_s <= 0:
                self._log.info("idle; leaving", seconds=self._idle_s)
                self._stopping.set()
        return min(self._notifier.feed(), idle_left_s)

    def _should_give_up(self) -> bool:
        self._housekeep()
        return self._stopping.is_set()

    def _pause(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (left_s := deadline - time.monotonic()) > 0 and not self._stopping.wait(min(left_s, self._housekeep())):
            pass

    def _connect(self) -> None:
        """Serves one connection. Returns if the agent got registered, so that the back-off restarts; else raises."""
        self._machine.not_known(time.monotonic())
        try:
            with contextlib.closing(Link(self._context.credential, self._should_give_up)) as link:
                self._exchange(link)
        except LabError as error:
            self._log_disconnected(str(error))
            if not self._machine.known:
                raise

    def _log_disconnected(self, reason: str) -> None:
        """Logs why the agent is not connected, unless that is what it logged last."""
        if reason != self._disconnected_reason:
            self._log.warning("not connected; trying again", reason=reason)
        self._disconnected_reason = reason

    def _exchange(self, link: Link) -> None:
        """Exchanges statuses and assignments until the agent has left. Raises if the connection fails."""
        machine = self._machine
        leave_by = math.inf
        self._drain_events()  # from while it was not connected; the next status covers them
        self._act(machine.connected(time.monotonic()), link)
        while not machine.leaving or (machine.held and time.monotonic() < leave_by):
            wait_s = self._housekeep()
            if self._stopping.is_set() and not machine.leaving:
                leave_by = time.monotonic() + LEAVE_S
                self._act(self._leave(), link)
                continue
            wait_s = min(wait_s, min(machine.next_heartbeat, leave_by) - time.monotonic())
            received = link.receive(wait_s, self._events.fileno())
            if received:
                self._act(self._receive(received[0]), link)
            self._act(self._drain_events(), link)
            self._act(machine.tick(time.monotonic()), link)
        link.close(linger_ms=200)  # for the last status

    def _leave(self) -> list[Action]:
        for attempt in self._attempts.values():
            attempt.stop("the agent was shut down during the run")
        return self._machine.leave(time.monotonic())

    def _receive(self, message: Message) -> list[Action]:
        if isinstance(message, Assignments):
            was_registered = self._machine.known
            actions = self._machine.ordered(message, time.monotonic())
            if self._machine.known and not was_registered:
                self._log.info("connected", coordinator=self._context.credential.address)
                self._disconnected_reason = ""
                self.joined.set()
            while self._unregistered and self._machine.is_up_to_date:
                self._unregistered.pop().registered.set()
            return actions
        if isinstance(message, Refused):
            self._machine.not_known(time.monotonic())
            if message.code not in ("stranger", "twin"):
                raise message.error()
            self._log_disconnected(message.message)
        return []

    def _drain_events(self) -> list[Action]:
        actions: list[Action] = []
        for event in self._events.drain():
            if isinstance(event, AttemptStatus):
                actions += self._machine.advanced(event, time.monotonic())
            elif isinstance(event, CapabilitiesChanged):
                self._unregistered.append(event)
                actions += self._machine.capabilities_changed(event.capabilities, time.monotonic())
            elif event:
                del self._attempts[event.attempt]
                self._idle_since = time.monotonic()
                actions += self._machine.delivered(event.attempt, time.monotonic())
        return actions

    def _act(self, actions: list[Action], link: Link) -> None:
        # Sending comes last: it may fail, and the machine already counts on the rest.
        for action in actions:
            if isinstance(action, Start):
                self._start(action)
            elif isinstance(action, Stop):
                self._attempts[action.attempt].stop("stopped by the coordinator")
        for action in actions:
            if isinstance(action, Status):
                link.send(replace(action, clock=time.time()))
            elif isinstance(action, Reconnect):
                raise Unreachable(f"the coordinator at {link.where} has gone silent")

    def _start(self, start: Start) -> None:
        assignment = start.order
        self._spawn(self._machine.held[assignment.attempt], lambda attempt: attempt.run(assignment))

    def _spawn(self, status: AttemptStatus, work: Callable[[AttemptWorker], None]) -> None:
        attempt = self._attempts[status.attempt] = AttemptWorker(self._context, status)
        thread = threading.Thread(target=work, args=(attempt,), daemon=True)
        self._threads = [*(running for running in self._threads if running.is_alive()), thread]
        thread.start()
