"""The coordinator's real scheduling, ingest and commit code and the agent's state machine, in one thread.

The network loses, repeats and delays messages, and both sides crash at will. The coordinator then loses what it had
not committed or synced. The work of its threads is queued, and done in whatever order the test chooses. Only the
sockets, the runner and the parser of journals are stand-ins.
"""

import hashlib
import itertools
import json
import os
import random
import shutil
import tempfile
from collections import Counter
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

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

from benchfleet.analysis.compare import SIDE, more_pairs
from benchfleet.results import ComparisonConfig, Job, RunError
from benchfleet.server.access import Caller
from benchfleet.server.ingest import transfers
from benchfleet.server.ingest.ingester import ResultIngester
from benchfleet.server.ingest.parsed import ParsedJournal
from benchfleet.server.scheduling.durable import DurableScheduler
from benchfleet.server.scheduling.paired_runs import place_pairs
from benchfleet.server.scheduling.settings import Settings
from benchfleet.store import jobs, journals, maintenance, queue
from benchfleet.store.changes import JobSubmitted, OpenJob, OpenRun, Placed
from benchfleet.store.database import Store
from benchfleet_agent.state_machine import AgentStateMachine, Reconnect, Start, Stop
from benchfleet_protocol import serde, transfer
from benchfleet_protocol.messages import (
    Assignments,
    AttemptStatus,
    Capabilities,
    CommitUpload,
    DeviceCapabilities,
    Put,
    Refused,
    Status,
    Task,
    UploadAck,
)
from benchfleet_protocol.requests import Plan, Point

SETTINGS = Settings(heartbeat_s=1, lease_s=8, quarantine_after=6)
POINT = Point(Task("engine", {}, {}, 1, 1), [], "cpu", wait_s=20)
SHARING = replace(POINT, task=replace(POINT.task, shares_host=True))
COMPARISON = ComparisonConfig(metric="time", pairs=2)
RESULT = {"metrics": {"time": {"value": 1.0, "unit": "ms", "better": "lower"}}}
ENGINES = {"engine": {"default": "1"}}
RESOURCES = {"cpu": [], "cpu:0": ["core:0"], "cuda:0": ["GPU-0"], "cuda:1": ["soc"], "dla:0": ["soc"]}  # of agent b
CAPABILITIES = {
    "a": Capabilities([DeviceCapabilities("cpu", ENGINES), DeviceCapabilities("cuda:0", ENGINES)]),  # an older agent
    "b": Capabilities([DeviceCapabilities(name, ENGINES, resources=held) for name, held in RESOURCES.items()]),
}
DEVICES = {f"{name}/{device.name}" for name, host in CAPABILITIES.items() for device in host.devices}
POOLS = [*({device} for device in sorted(DEVICES)), DEVICES, DEVICES - {"a/cpu", "a/cuda:0", "b/cpu"}]
AGENTS = st.sampled_from(list(CAPABILITIES))
INDEX = st.integers(0, 30)

# A journal's size decides its way: within its commit, as a file, or as a file that another thread hashes.
SMALL, MEDIUM, LARGE = 64, 80, 96
CHUNK = 48
REACHED = Counter()  # how often each path was taken, over all examples
SYNCED = {}  # by path: how much of the file would survive a power cut


def journal_of(attempt, fault):
    size = [SMALL, MEDIUM, LARGE][int(attempt, 16) % 3]
    return json.dumps({"attempt": attempt, "fault": fault}).encode().ljust(size)


def commit_of(attempt, data):
    sha256 = hashlib.sha256(data).hexdigest()
    return CommitUpload("journal", attempt, len(data), sha256, data=data if len(data) == SMALL else None)


class Packet(NamedTuple):
    agent: str
    message: object
    attempt: str | None = None  # that an acknowledgement is for, in place of a `ref`


class Threads(Executor):
    """Stands for the transfers' threads. Work waits until the test runs it."""

    def __init__(self):
        self.waiting = []

    def submit(self, work, *arguments):
        self.waiting.append((future := Future(), work, arguments))
        return future

    def run(self, index):
        future, work, arguments = self.waiting.pop(index % len(self.waiting))
        future.set_result(work(*arguments))


class Workers:
    """Stands for the pool of worker processes, and reads the journals of `journal_of`."""

    def __init__(self, threads):
        self.threads = threads

    def submit(self, journal, attempt):
        return self.threads.submit(self.parse, journal, attempt)

    @staticmethod
    def parse(journal, attempt):
        content = json.loads(journal.read(0, LARGE))
        assert content["attempt"] == attempt
        return ParsedJournal(RunError(content["fault"], "fault")) if content["fault"] else ParsedJournal(None, RESULT)


class Log:
    def __init__(self):
        self.errors = []

    def info(self, event, **values):
        pass

    def error(self, event, **values):
        self.errors.append((event, values))

    warning = info
    exception = error


@dataclass
class Host:
    """An agent's machine. All but its state machine survives a crash."""

    machine: AgentStateMachine | None = None
    spool: dict = field(default_factory=dict)  # by attempt: its assignment
    journals: dict = field(default_factory=dict)  # of the attempts that have ended
    acknowledged: dict = field(default_factory=dict)  # by attempt: the offset that the coordinator last gave

    def end(self, attempt, fault):
        return self.journals.setdefault(attempt, journal_of(attempt, fault))


class World(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        SYNCED.clear()
        self.store = Store(Path(tempfile.mkdtemp(dir=".")))
        self.store.rows("PRAGMA synchronous = OFF")
        self.ids = (f"{number:016x}" for number in itertools.count(1))
        self.now = 0.0
        self.log = Log()
        self.network = []
        self.history = []  # the packets that have arrived, any of which may come again
        self.jobs = []
        self.comparisons = []
        self.started = set()
        self.delivered = {}  # by attempt: the journal that its agent has deleted
        self.final = {}  # by run: its row when it ended
        self.failures = []  # of futures, whose callbacks cannot raise
        self.hosts = {name: Host() for name in CAPABILITIES}
        self.crash_coordinator()
        for name in CAPABILITIES:
            self.crash_agent(name)

    # The coordinator's side

    @rule()
    def crash_coordinator(self):
        for path in self.store.incoming.iterdir():
            os.truncate(path, min(SYNCED.get(path, 0), path.stat().st_size))
        self.durable = DurableScheduler(
            self.store,
            SETTINGS,
            fleet=True,
            send=lambda send: self.network.append(Packet(send.route, send.message)),
            log=self.log,
            clock=lambda: self.now,
            new_id=self.ids.__next__,
        )
        self.threads = Threads()
        ingester = ResultIngester(self.store, self.durable, Workers(self.threads), self.log)
        self.transfers = transfers.Transfers(self.store, SETTINGS, ingester, lambda _: self.threads)
        self.no_acknowledged_byte_is_lost()

    @precondition(lambda self: self.durable.unwritten)
    @rule()
    def commit(self):
        REACHED["batch"] += self.durable.unwritten > 1
        self.durable.write_batch()
        self.durable.check_failure()

    @precondition(lambda self: self.threads.waiting)
    @rule(index=INDEX)
    def work(self, index):
        self.threads.run(index)

    @initialize(pools=st.lists(st.sampled_from(POOLS), min_size=2, max_size=5), name=AGENTS, seed=st.integers(0, 2**32))
    def begin(self, pools, name, seed):
        self.flow()
        self.compare(name)
        self.submit(pools)
        self.storm(seed)

    @rule(pools=st.lists(st.sampled_from(POOLS), min_size=1, max_size=3))
    def submit(self, pools):
        ids = [next(self.ids) for _ in pools]
        runs = [Placed(id, int(int(id, 16) % 4 > 0), frozenset(pool), 0) for id, pool in zip(ids, pools, strict=True)]
        self.add_job(Plan("job", [POINT, SHARING], {}), runs)

    @rule(name=AGENTS)
    def compare(self, name):
        points = [replace(POINT, on=[name], params={SIDE: side}) for side in "AB"]
        plan = Plan("comparison", points, {}, gate=serde.dump(COMPARISON))
        devices = self.durable.query(lambda scheduler, now: scheduler.fleet.devices(now))
        self.add_job(plan, place_pairs(plan, devices, self.ids.__next__)[0])
        self.comparisons.append(self.jobs[-1])

    def add_job(self, plan, placed):
        job = OpenJob(next(self.ids), "me")
        runs = [OpenRun.new(run, plan.points[run.point]) for run in placed]
        self.durable.apply(lambda scheduler, now: [JobSubmitted(job, plan, placed, 0), *scheduler.add(job, runs, now)])
        self.jobs.append(job.id)

    @rule(index=INDEX)
    def cancel(self, index):
        self.durable.apply(lambda scheduler, now: scheduler.cancel(self.jobs[index % len(self.jobs)], now))

    def coordinator_receives(self, name, message):
        if isinstance(message, Status):
            self.durable.apply(lambda scheduler, now: scheduler.status(name, name, message, now))
        else:
            handle = self.transfers.put if isinstance(message, Put) else self.transfers.commit
            self.reply(name, message.id, handle(Caller(name, "agent"), message))

    def reply(self, name, attempt, ack):
        """Sends an acknowledgement, which may be a future, or the future of one."""
        if not isinstance(ack, Future):
            self.network.append(Packet(name, ack, attempt))
        elif not ack.done():
            ack.add_done_callback(lambda _: self.reply(name, attempt, ack))
        elif ack.exception():
            self.failures.append(ack.exception())
        else:
            self.reply(name, attempt, ack.result())

    # The agents' side

    def act(self, name, actions):
        host = self.hosts[name]
        for action in actions:
            match action:
                case Status():
                    self.network.append(Packet(name, action))
                case Start(assignment):
                    attempt, device = assignment.attempt, assignment.device
                    assert attempt not in self.started, "an attempt was started twice"
                    for other in host.spool.values():  # an attempt that is only being delivered counts too
                        assert name == "b", "an older agent has two attempts"
                        assert assignment.task.shares_host and other.task.shares_host, "a lone run has company"
                        mine, its = set(RESOURCES[device]), set(RESOURCES[other.device])
                        assert mine and its and not mine & its, "two attempts hold one resource"
                        REACHED["overlap"] += 1
                    assert jobs.has_attempt(self.store, attempt), "an attempt was assigned before it was durable"
                    assert queue.attempt(self.store, attempt)["device"] == f"{name}/{device}"
                    self.started.add(attempt)
                    host.spool[attempt] = assignment
                case Stop(attempt):
                    host.end(attempt, "lab")
                case Reconnect():
                    self.reconnect(name)

    @rule(name=AGENTS)
    def crash_agent(self, name):
        host = self.hosts[name]
        for attempt in host.spool:
            host.end(attempt, "lab")
        held = [AttemptStatus(attempt, assignment.device) for attempt, assignment in host.spool.items()]
        host.machine = AgentStateMachine(next(self.ids), name, CAPABILITIES[name], held)
        self.reconnect(name)

    @rule(name=AGENTS)
    def reconnect(self, name):
        self.act(name, self.hosts[name].machine.connected(self.now))

    @rule(name=AGENTS, fault=st.sampled_from([None, None, "job", "lab"]))
    def finish_and_upload(self, name, fault):
        host = self.hosts[name]
        for attempt in host.spool:
            self.network.append(Packet(name, commit_of(attempt, host.end(attempt, fault))))

    def agent_receives(self, name, message, attempt):
        host = self.hosts[name]
        if isinstance(message, Assignments):
            self.act(name, host.machine.ordered(message, self.now))
        elif isinstance(message, Refused):
            host.machine.not_known(self.now)
        elif attempt in host.spool:
            assert not message.damaged
            data, offset = host.journals[attempt], message.offset
            if message.committed:
                assert queue.attempt(self.store, attempt)["journal"], "a journal was acknowledged before its commit"
                del host.spool[attempt]
                self.delivered[attempt] = data
                REACHED[len(data)] += 1
                self.act(name, host.machine.delivered(attempt, self.now))
            else:
                host.acknowledged[attempt] = offset
                put = Put("journal", attempt, offset, data[offset : offset + CHUNK])
                self.network.append(Packet(name, put if put.data else commit_of(attempt, data)))

    # The network and the clock

    @precondition(lambda self: self.network)
    @rule(index=INDEX, fate=st.sampled_from(["arrives", "arrives", "lost", "repeated"]))
    def carry(self, index, fate):
        packet = self.network[index % len(self.network)]
        if fate != "repeated":
            del self.network[index % len(self.network)]
        if fate != "lost":
            self.arrive(packet)
            self.history.append(packet)

    @precondition(lambda self: self.history)
    @rule(index=INDEX)
    def replay(self, index):
        self.arrive(self.history[-1 - index % len(self.history)])

    def arrive(self, packet):
        if isinstance(packet.message, Assignments | Refused | UploadAck):
            self.agent_receives(*packet)
        else:
            self.coordinator_receives(packet.agent, packet.message)

    @rule()
    def flow(self):
        """Lets everything under way finish, with no fault."""
        for _ in range(5000):
            if self.threads.waiting:
                self.work(0)
            elif self.durable.unwritten:
                self.commit()
            elif self.network:
                self.carry(0, "arrives")
            else:
                return
        raise AssertionError("the two sides never stop talking")

    @rule(seed=st.integers(0, 2**32))
    def storm(self, seed):
        """Takes many small steps, weighted so that work gets far enough to go wrong."""
        chance = random.Random(seed)
        pick = chance.choice
        fates = ["arrives"] * 8 + ["lost", "repeated"]
        steps = [
            (55, lambda: self.network and self.carry(pick([0, 0, 1, 5]), pick(fates))),
            (15, lambda: self.durable.unwritten and self.commit()),
            (15, lambda: self.threads.waiting and self.work(pick([0, 0, 1, 2]))),
            (6, lambda: self.history and self.replay(chance.randrange(40))),
            (4, lambda: self.finish_and_upload(pick("ab"), pick([None, None, None, "job", "lab"]))),
            (2, lambda: self.wait(pick([1, 1, 1, 1, 9]))),
            (0.7, lambda: self.submit(chance.choices(POOLS, k=3))),
            (0.2, lambda: self.compare(pick("ab"))),
            (0.5, lambda: self.cancel(chance.randrange(-2, 0))),
            (0.4, lambda: self.crash_agent(pick("ab"))),
            (0.6, self.crash_coordinator),
        ]
        for _, step in chance.choices(steps, [weight for weight, _ in steps], k=400):
            step()

    @rule(seconds=st.sampled_from([1, 1, 4, 9]))
    def wait(self, seconds):
        for _ in range(seconds):
            self.now += 1
            self.durable.apply(lambda scheduler, now: scheduler.tick(now))
        for name, host in self.hosts.items():
            self.act(name, host.machine.tick(self.now))

    # What must hold

    @invariant()
    def only_the_newest_attempt_counts_and_an_ended_run_never_changes(self):
        for run in self.store.rows("SELECT * FROM runs"):
            query = "SELECT id FROM attempts WHERE run = ? AND state = 'counted'"
            counted = [row["id"] for row in self.store.rows(query, run["id"])]
            allowed = {"succeeded": [[run["attempt"]]], "failed": [[], [run["attempt"]]]}
            assert counted in allowed.get(run["state"], [[]])
            assert run["tries"] <= SETTINGS.attempts
            if run["state"] not in ("queued", "running") or run["id"] in self.final:
                assert self.final.setdefault(run["id"], tuple(run)) == tuple(run)

    @invariant()
    def no_acknowledged_byte_is_lost(self):
        for attempt, data in self.delivered.items():
            stored = journals.get(self.store, queue.attempt(self.store, attempt)["journal"])
            assert stored.exists(), "a delivered journal was lost"
            assert stored.read(0, LARGE) == data
        for host in self.hosts.values():
            for attempt, offset in host.acknowledged.items():
                data = host.journals[attempt]
                whole = journals.get(self.store, hashlib.sha256(data).hexdigest())
                kept = whole if whole.exists() else journals.incoming(self.store, attempt)
                assert not offset or kept.read(0, offset) == data[:offset], "acknowledged bytes were lost"

    @invariant()
    def a_comparison_never_looks_finished_too_soon(self):
        for id in list(self.comparisons):
            if jobs.exists(self.store, id) and list(jobs.counts(self.store, id)) == ["succeeded"]:
                runs = serde.load(Job, jobs.whole(self.store, id)).runs
                assert more_pairs(runs, COMPARISON) == 0, "a comparison ended without the pairs that it needs"
                REACHED["added pairs"] += len(runs) > 2 * COMPARISON.pairs
                self.comparisons.remove(id)

    @invariant()
    def every_queued_run_says_why_it_waits(self):
        def count(scheduler, now):
            queues = [each for job in scheduler.open_jobs() for each in scheduler.queued_runs(job, now)]
            return sum(len(ids) for ids, wait in queues if next(wait.reasons()).startswith(("a/", "b/")))

        assert self.durable.query(count) == self.durable.query(lambda scheduler, now: scheduler.queued())

    @invariant()
    def nothing_fails_in_the_coordinator(self):
        assert self.failures == []
        assert self.log.errors == []

    def teardown(self):
        """Once faults stop, every run ends and every attempt that ever started is in the store."""
        for _ in range(400):
            self.flow()
            is_open = self.durable.unwritten or self.durable.query(lambda scheduler, now: scheduler.open_jobs())
            if not is_open and self.started == self.delivered.keys():
                break
            for name in self.hosts:
                self.finish_and_upload(name, None)
            self.wait(1)
        else:
            raise AssertionError("a run never ended, or a journal never arrived")
        assert not self.store.row(f"SELECT 1 FROM runs WHERE {queue.OPEN}")
        self.only_the_newest_attempt_counts_and_an_ended_run_never_changes()
        self.no_acknowledged_byte_is_lost()
        self.a_comparison_never_looks_finished_too_soon()
        self.nothing_fails_in_the_coordinator()
        assert maintenance.check(self.store).problems == []
        self.store.close()
        shutil.rmtree(self.store.home)


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("examples", [25, pytest.param(150, marks=pytest.mark.extended)])
def test_no_result_is_lost_or_counted_twice(monkeypatch, examples):
    monkeypatch.setattr(transfer, "sync", lambda path: SYNCED.update({path: path.stat().st_size}))
    monkeypatch.setattr(transfers, "SLOW_TO_HASH", LARGE)
    REACHED.clear()
    examples = int(os.environ.get("BENCHFLEET_SIMULATIONS", examples))
    run_state_machine_as_test(
        World, settings=settings(max_examples=examples, stateful_step_count=25, phases=[Phase.generate])
    )
    assert all(REACHED[path] for path in (SMALL, MEDIUM, LARGE, "batch", "added pairs", "overlap")), REACHED
