"""The real scheduler, agent machine, store and receiving file, on a network that loses, repeats and delays.

Both sides crash at will. The coordinator then loses what it had not committed or synced.
"""

import hashlib
import itertools
import os
import random
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from benchfleet.results import RunError
from benchfleet.server.scheduling.scheduler import Scheduler
from benchfleet.server.scheduling.state import FinishedAttempt, Send
from benchfleet.server.settings import Settings
from benchfleet.store import maintenance, queue
from benchfleet.store.changes import JobSubmitted, OpenJob, OpenRun, Placed
from benchfleet.store.database import Store
from benchfleet_agent.state_machine import AgentStateMachine, Reconnect, Start, Stop
from benchfleet_protocol import transfer
from benchfleet_protocol.messages import (
    Assignments,
    AttemptStatus,
    Blob,
    Capabilities,
    DeviceCapabilities,
    Refused,
    Status,
    Task,
)
from benchfleet_protocol.requests import Plan, Point

SETTINGS = Settings(heartbeat_s=1, lease_s=8, quarantine_after=6)
TASK = Task("engine", {}, {}, 1, 1)
OFFERS = {
    "a": Capabilities([DeviceCapabilities("cpu", {})]),
    "b": Capabilities([DeviceCapabilities("cpu", {}), DeviceCapabilities("cuda:0", {})], slots=2),
}
POOLS = [{"a/cpu"}, {"b/cpu"}, {"b/cuda:0"}, {"a/cpu", "b/cpu", "b/cuda:0"}]
AGENTS, INDEX = st.sampled_from(list(OFFERS)), st.integers(0, 30)
SYNCED = {}  # how much of each file would survive a power cut


def content(attempt):
    return attempt.encode()


class Host:
    def __init__(self):
        self.spool = {}  # attempt -> device; this survives a crash
        self.outcomes = {}  # of those that have ended
        self.acknowledged = {}


class World(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp(dir="."))
        self.store = Store(self.folder)
        self.store.rows("PRAGMA synchronous = OFF")
        self.ids, self.now = (f"{number:016x}" for number in itertools.count(1)), 0.0
        self.network, self.jobs, self.started, self.delivered, self.final = [], [], set(), set(), {}
        self.history = []
        self.hosts = {name: Host() for name in OFFERS}
        self.crash_coordinator()
        for name in OFFERS:
            self.crash_agent(name)

    # The coordinator's side

    def happen(self, actions):
        self.uncommitted.append(actions)

    @precondition(lambda self: self.uncommitted)
    @rule()
    def commit(self):
        for action in self.uncommitted.pop(0):
            if isinstance(action, Send):
                self.network.append((action.route, action.message))
            else:
                queue.apply(self.store, action)

    @rule()
    def crash_coordinator(self):
        self.uncommitted, self.judged = [], set()
        for path in self.store.incoming.iterdir():
            os.truncate(path, SYNCED.get(path, 0))
        self.scheduler = Scheduler(
            SETTINGS, self.ids.__next__, dict(queue.agents(self.store)), queue.standings(self.store), self.now
        )
        for job in queue.open_job_ids(self.store, attached=False):
            self.scheduler.add(*queue.open_job(self.store, job), self.now)

    @initialize(pools=st.lists(st.sampled_from(POOLS), min_size=2, max_size=5), seed=st.integers(0, 2**32))
    def begin(self, pools, seed):
        self.flow()
        self.submit(pools)
        self.storm(seed)

    @rule(pools=st.lists(st.sampled_from(POOLS), min_size=1, max_size=3))
    def submit(self, pools):
        job, placed = OpenJob(next(self.ids), "me"), [Placed(next(self.ids), 0, frozenset(pool), 0) for pool in pools]
        submitted = JobSubmitted(job, Plan("job", [Point(TASK, [], "cpu", wait_s=20)], {}), placed, 0)
        self.happen(
            [submitted, *self.scheduler.add(job, [OpenRun(run.id, TASK, run.pool, 20) for run in placed], self.now)]
        )
        self.jobs.append(job.id)

    @rule(index=INDEX)
    def cancel(self, index):
        self.happen(self.scheduler.cancel(self.jobs[index % len(self.jobs)], self.now))

    def receive_bytes(self, name, attempt, offset, outcome):
        """A chunk and a seal in one, answered as the coordinator's transfers answer them."""
        row, data = queue.attempt(self.store, attempt), content(attempt)
        blob, partial = (
            Blob(hashlib.sha256(data).hexdigest(), len(data)),
            transfer.Partial(self.store.incoming / attempt),
        )
        if row["journal"] or attempt in self.judged:
            return self.happen([Send(name, (attempt, None))])
        if not (self.store.journals / blob.sha256).exists():
            partial.append(offset, data[offset : offset + 8])
            if not (have := partial.commit(blob.size, blob.sha256, self.store.journals / blob.sha256)).committed:
                return self.network.append((name, (attempt, have.offset)))
        self.judged.add(attempt)
        committed = FinishedAttempt(
            attempt, row["job"], row["device"], blob, outcome and RunError(outcome, "fault"), {}
        )
        self.happen([*self.scheduler.committed(committed, self.now), Send(name, (attempt, None))])

    # The agents' side

    def act(self, name, actions):
        host = self.hosts[name]
        for action in actions:
            if isinstance(action, Status):
                self.network.append((None, (name, action)))
            elif isinstance(action, Start):
                attempt, device = action.order.attempt, action.order.device
                assert attempt not in self.started, "an attempt was started twice"
                assert all(host.spool[each] != device for each in host.spool.keys() - host.outcomes), (
                    "a device runs two"
                )
                assert queue.attempt(self.store, attempt)["device"] == f"{name}/{device}", (
                    "ordered before it was durable"
                )
                self.started.add(attempt)
                host.spool[attempt] = device
            elif isinstance(action, Stop):
                host.outcomes.setdefault(action.attempt, "lab")
            elif isinstance(action, Reconnect):
                self.reconnect(name)

    @rule(name=AGENTS)
    def crash_agent(self, name):
        host = self.hosts[name]
        host.outcomes = {attempt: host.outcomes.get(attempt, "lab") for attempt in host.spool}
        host.machine = AgentStateMachine(
            next(self.ids), name, OFFERS[name], [AttemptStatus(*each) for each in host.spool.items()]
        )
        self.reconnect(name)

    @rule(name=AGENTS)
    def reconnect(self, name):
        self.act(name, self.hosts[name].machine.connected(self.now))

    @rule(name=AGENTS, outcome=st.sampled_from([None, None, "job", "lab"]))
    def finish_and_upload(self, name, outcome):
        host = self.hosts[name]
        for attempt in host.spool:
            self.network.append(
                (None, (name, attempt, host.acknowledged.get(attempt, 0), host.outcomes.setdefault(attempt, outcome)))
            )

    def hear(self, name, message):
        host = self.hosts[name]
        if isinstance(message, Assignments):
            self.act(name, host.machine.ordered(message, self.now))
        elif isinstance(message, Refused):
            host.machine.not_known(self.now)
        elif (attempt := message[0]) in host.spool and message[1] is not None:
            host.acknowledged[attempt] = message[1]
            self.network.append((None, (name, attempt, message[1], host.outcomes[attempt])))
        elif attempt in host.spool:
            del host.spool[attempt]
            self.delivered.add(attempt)
            self.act(name, host.machine.delivered(attempt, self.now))

    # The network and the clock

    @precondition(lambda self: self.network)
    @rule(index=INDEX, fate=st.sampled_from(["arrives", "arrives", "lost", "repeated"]))
    def carry(self, index, fate):
        to, message = self.network[index % len(self.network)]
        if fate != "repeated":
            del self.network[index % len(self.network)]
        if fate != "lost":
            self.arrive(to, message)
            self.history.append((to, message))

    @precondition(lambda self: self.history)
    @rule(index=INDEX)
    def replay(self, index):
        self.arrive(*self.history[-1 - index % len(self.history)])

    def arrive(self, to, message):
        if to:
            self.hear(to, message)
        elif isinstance(message[1], Status):
            self.happen(self.scheduler.status(message[0], message[0], message[1], self.now))
        else:
            self.receive_bytes(*message)

    @rule()
    def flow(self):
        """A good spell."""
        for _ in range(1000):
            while self.uncommitted:
                self.commit()
            if not self.network:
                return
            self.carry(0, "arrives")
        raise AssertionError("the two sides never stop talking")

    @rule(seed=st.integers(0, 2**32))
    def storm(self, seed):
        """Many small steps, weighted so that work gets far enough to go wrong."""
        chance = random.Random(seed)
        steps = [
            (
                40,
                lambda: (
                    self.network
                    and self.carry(chance.choice([0, 0, 1, 5]), chance.choice(["arrives"] * 8 + ["lost", "repeated"]))
                ),
            ),
            (35, lambda: self.uncommitted and self.commit()),
            (8, lambda: self.history and self.replay(chance.randrange(40))),
            (4, lambda: self.finish_and_upload(chance.choice("ab"), chance.choice([None, None, None, "job", "lab"]))),
            (3, lambda: self.wait(chance.choice([1, 1, 1, 1, 9]))),
            (1, lambda: self.submit(chance.choices(POOLS, k=2))),
            (0.7, lambda: self.cancel(chance.randrange(-2, 0))),
            (0.4, lambda: self.crash_agent(chance.choice("ab"))),
            (0.4, self.crash_coordinator),
        ]
        for _, step in chance.choices(steps, [weight for weight, _ in steps], k=300):
            step()
            if step == self.crash_coordinator:
                self.no_acknowledged_byte_is_lost()

    @rule(seconds=st.sampled_from([1, 1, 4, 9]))
    def wait(self, seconds):
        for _ in range(seconds):
            self.now += 1
            self.happen(self.scheduler.tick(self.now))
        for name, host in self.hosts.items():
            self.act(name, host.machine.tick(self.now))

    # What must hold

    @invariant()
    def only_the_newest_attempt_counts_and_an_ended_run_never_changes(self):
        for run in self.store.rows("SELECT * FROM runs"):
            counted = [
                row["id"]
                for row in self.store.rows("SELECT id FROM attempts WHERE run = ? AND state = 'counted'", run["id"])
            ]
            assert counted in {"succeeded": [[run["attempt"]]], "failed": [[], [run["attempt"]]]}.get(
                run["state"], [[]]
            )
            assert run["tries"] <= SETTINGS.attempts
            if run["state"] not in ("queued", "running") or run["id"] in self.final:
                assert self.final.setdefault(run["id"], tuple(run)) == tuple(run)

    @invariant()
    def no_acknowledged_byte_is_lost(self):
        for attempt in self.delivered:
            assert (self.store.journals / queue.attempt(self.store, attempt)["journal"]).read_bytes() == content(
                attempt
            )
        for host in self.hosts.values():
            for attempt, offset in host.acknowledged.items():
                committed = self.store.journals / hashlib.sha256(content(attempt)).hexdigest()
                assert (committed if committed.exists() else self.store.incoming / attempt).read_bytes()[
                    :offset
                ] == content(attempt)[:offset]

    def teardown(self):
        """Once faults stop, every run ends and every attempt that ever started is in the store."""
        for _ in range(400):
            self.flow()
            if not self.store.row(f"SELECT 1 FROM runs WHERE {queue.OPEN}") and self.started == self.delivered:
                break
            for name in self.hosts:
                self.finish_and_upload(name, None)
            self.wait(1)
        else:
            raise AssertionError("a run never ended, or a journal never arrived")
        self.only_the_newest_attempt_counts_and_an_ended_run_never_changes()
        self.no_acknowledged_byte_is_lost()
        assert maintenance.check(self.store)["problems"] == []
        self.store.close()
        shutil.rmtree(self.folder)


@pytest.mark.timeout(3600)
def test_no_result_is_lost_or_counted_twice(monkeypatch):
    monkeypatch.setattr(transfer, "sync", lambda path: SYNCED.update({path: path.stat().st_size}))
    examples = int(os.environ.get("BENCHFLEET_SIMULATIONS", 120))
    run_state_machine_as_test(
        World, settings=settings(max_examples=examples, stateful_step_count=25, phases=[Phase.generate])
    )
