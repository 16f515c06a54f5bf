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
from .attempt import AgentContext, Attempt, Delivered
from .cache import Cache
from .config import Config
from .measurement_gate import MeasurementGate
from .probe import PROBE_S, make_offer
from .state_machine import Action, AgentStateMachine, Reconnect, Start, Stop

LEAVE_S = 5.0  # how long a shutdown tries to deliver


class Agent:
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
    ) -> None:
        """The caller holds the lock on `folder`. The agent leaves once it has held no attempt for `idle_s`."""
        (folder / "spool").mkdir(parents=True, exist_ok=True)
        self._log, self._notifier, self._idle_s = log, notifier or Notifier(), idle_s
        self._notifier.starting(PROBE_S * (len(config.environments) + 1))
        self._offer = replace(make_offer(config, folder, embedded), transient=idle_s < math.inf)
        self._machine = AgentStateMachine(
            new_id(), check_name(config.name or LOCAL), self._offer, spool.left_over(folder / "spool")
        )
        self._news: Mailbox[AttemptStatus | Delivered | None] = Mailbox()
        cache = Cache(folder / "cache", config.cache_size)
        self._bench = AgentContext(
            config,
            credential,
            folder / "spool",
            cache,
            MeasurementGate(),
            threading.Event(),
            self._news.put,
            log,
            inbox,
        )
        self._attempts: dict[str, Attempt] = {}
        self._threads: list[threading.Thread] = []
        self._stopping = threading.Event()
        self._complaint = ""
        self._idle_since = time.monotonic()
        self.joined = threading.Event()  # the coordinator has counted this agent in

    def stop(self) -> None:
        self._stopping.set()
        self._news.put(None)

    def run(self) -> None:
        """Serves until `stop` or the end of its idle time, reconnecting for ever."""
        for problem in self._offer.problems:
            self._log.info("not offered", reason=problem)
        if self._machine.held:
            orphans.kill_abandoned()
        for held in self._machine.held.values():
            self._spawn(held, Attempt.recover)
        self._notifier.ready()  # connected or not: a coordinator that is away is no fault of this host
        try:
            while not self._stopping.is_set():
                with contextlib.suppress(LabError):
                    retrying(LabError, self._stopping).copy(sleep=self._pause)(self._connect)
        finally:
            self._notifier.stopping()
            self._leave()
            self._bench.closed.set()
            for thread in self._threads:
                thread.join(LEAVE_S)
            self._news.close()
            self._log.info("stopped")

    def _pulse(self) -> float:
        """What is due whether or not there is a connection. Returns how long the loop may wait."""
        idle_left_s = math.inf
        if not (self._machine.held or self._stopping.is_set()):  # an attempt is held until its result is delivered
            idle_left_s = self._idle_since + self._idle_s - time.monotonic()
            if idle_left_s <= 0:
                self._log.info("idle; leaving", seconds=self._idle_s)
                self._stopping.set()
        return min(self._notifier.feed(), idle_left_s)

    def _abandoned(self) -> bool:
        self._pulse()
        return self._stopping.is_set()

    def _pause(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (left_s := deadline - time.monotonic()) > 0 and not self._stopping.wait(min(left_s, self._pulse())):
            pass

    def _connect(self) -> None:
        """One connection. Returns, so that the back-off starts afresh, if it was of any use."""
        self._machine.not_known(time.monotonic())
        try:
            with contextlib.closing(Link(self._bench.credential, self._abandoned)) as link:
                self._converse(link)
        except LabError as error:
            self._complain(str(error))
            if not self._machine.known:
                raise

    def _complain(self, reason: str) -> None:
        if reason != self._complaint:
            self._log.warning("not connected; trying again", reason=reason)
        self._complaint = reason

    def _converse(self, link: Link) -> None:
        machine, leave_by = self._machine, float("inf")
        self._take_news()  # of the time without a connection; the status that follows sums it up
        self._act(machine.connected(time.monotonic()), link)
        while not machine.leaving or (machine.held and time.monotonic() < leave_by):
            wait_s = self._pulse()
            if self._stopping.is_set() and not machine.leaving:
                leave_by = time.monotonic() + LEAVE_S
                self._act(self._leave(), link)
                continue
            wait_s = min(wait_s, min(machine.next_heartbeat, leave_by) - time.monotonic())
            received = link.receive(wait_s, self._news.fileno())
            if received:
                self._act(self._hear(received[0]), link)
            self._act(self._take_news(), link)
            self._act(machine.tick(time.monotonic()), link)
        link.close(linger_ms=200)  # for the last status

    def _leave(self) -> list[Action]:
        for attempt in self._attempts.values():
            attempt.stop("the agent was shut down during the run")
        return self._machine.leave(time.monotonic())

    def _hear(self, message: Message) -> list[Action]:
        if isinstance(message, Assignments):
            was_known = self._machine.known
            actions = self._machine.ordered(message, time.monotonic())
            if self._machine.known and not was_known:
                self._log.info("connected", coordinator=self._bench.credential.address)
                self._complaint = ""
                self.joined.set()
            return actions
        if isinstance(message, Refused):
            self._machine.not_known(time.monotonic())
            if message.code not in ("stranger", "twin"):
                raise message.error()
            self._complain(message.message)
        return []

    def _take_news(self) -> list[Action]:
        actions: list[Action] = []
        for news in self._news.drain():
            if isinstance(news, AttemptStatus):
                actions += self._machine.advanced(news, time.monotonic())
            elif news:
                del self._attempts[news.attempt]
                self._idle_since = time.monotonic()
                actions += self._machine.delivered(news.attempt, time.monotonic())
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
        order = start.order
        device = next((device for device in self._offer.devices if device.name == order.device), None)
        engines, facts = (device.engines, device.facts) if device else ({}, {})
        self._spawn(self._machine.held[order.attempt], lambda attempt: attempt.run(order, engines, facts))

    def _spawn(self, held: AttemptStatus, work: Callable[[Attempt], None]) -> None:
        attempt = self._attempts[held.attempt] = Attempt(self._bench, held)
        thread = threading.Thread(target=work, args=(attempt,), daemon=True)
        self._threads = [*(each for each in self._threads if each.is_alive()), thread]
        thread.start()
