"""Which runs the scheduler lets overlap on a host, and what it says of those that wait. No sockets and no clock."""

import itertools
from dataclasses import replace

import pytest

from benchfleet.server.scheduling.scheduler import Scheduler
from benchfleet.server.scheduling.settings import Settings
from benchfleet.server.scheduling.state import FinishedAttempt, Send
from benchfleet.store.changes import AttemptStarted, OpenJob, OpenRun
from benchfleet_agent.state_machine import AgentStateMachine
from benchfleet_protocol import messages
from benchfleet_protocol.errors import AccessRefused
from benchfleet_protocol.messages import Blob, Capabilities, DeviceCapabilities, Status, Task
from benchfleet_protocol.requests import ChangeHold

GPUS = "cuda:0", "cuda:1", "cuda:2"
SERVER = {"cpu": [], **{name: [f"GPU-{name[-1]}"] for name in GPUS}}
TASK = Task("engine", {}, {}, 1, 1)


class Host:
    """A scheduler and the state machine of its one agent, `a`, which hear each other at once."""

    def __init__(self, resources=SERVER, **capabilities):
        ids = itertools.count(1)
        devices = [DeviceCapabilities(name, {}, resources=held) for name, held in resources.items()]
        self.scheduler = Scheduler(Settings(), lambda: f"{next(ids):08x}", {}, {}, 0)
        self.agent = AgentStateMachine("f" * 8, "a", Capabilities(devices, **capabilities), [])
        self.attempts, self.order = {}, []
        self.carry(self.agent.connected(0))

    def carry(self, actions):
        for action in actions:
            if isinstance(action, Status):
                self.carry(self.scheduler.status("a", "a", action, 0))
            elif isinstance(action, Send):
                self.carry(self.agent.ordered(messages.decode(messages.encode(action.message))[0], 0))
            elif isinstance(action, AttemptStarted):
                self.attempts[action.run] = action
                self.order.append(action.run)

    def submit(self, job, on, runs=1, shares=True, task=TASK, owner="ann", **keys):
        pool, task = frozenset(f"a/{name}" for name in on), replace(task, shares_host=shares)
        queued = [OpenRun(f"{job}{number}", task, pool, 60) for number in range(runs)]
        self.carry(self.scheduler.add(OpenJob(job, owner, **keys), queued, 0))

    def running(self):
        return [run for run, attempt in self.attempts.items() if attempt.id in self.agent.held]

    def finish(self, *runs):
        for run in runs or self.running():
            attempt = self.attempts[run]
            finished = FinishedAttempt(attempt.id, run[0], attempt.device, Blob("", 0), None)
            self.carry(self.scheduler.finish(finished, 0))
            self.carry(self.agent.delivered(attempt.id, 0))

    def reasons(self, job):
        ((ids, wait),) = self.scheduler.queued_runs(job, 0)
        return list(itertools.islice(wait.reasons(), len(ids)))


@pytest.mark.parametrize(
    ("resources", "first", "second", "overlap"),
    [
        (SERVER, ("cuda:0", True), ("cuda:1", True), True),
        (SERVER, ("cuda:0", True), ("cuda:0", True), False),
        (SERVER, ("cuda:0", True), ("cuda:1", False), False),
        (SERVER, ("cuda:0", False), ("cuda:1", True), False),
        (SERVER, ("cuda:0", True), ("cpu", True), False),
        (SERVER, ("cpu", True), ("cuda:0", True), False),
        ({"cuda:0": ["soc"], "dla:0": ["soc"]}, ("cuda:0", True), ("dla:0", True), False),
        ({"cuda:0": [], "cuda:1": []}, ("cuda:0", True), ("cuda:1", True), False),  # as an older agent offers them
    ],
)
def test_runs_overlap_only_on_disjoint_resources_and_if_both_allow_it(resources, first, second, overlap):
    host = Host(resources)
    for job, (device, shares) in zip("jk", (first, second), strict=True):
        host.submit(job, [device], shares=shares)
    assert host.order == host.running() == (["j0", "k0"] if overlap else ["j0"])
    host.finish("j0")
    assert host.running() == ["k0"]


def test_an_agent_that_names_no_resources_keeps_its_slots():
    host = Host(dict.fromkeys(GPUS, ()), slots=2)
    host.submit("j", GPUS, runs=5, shares=False)
    assert host.running() == ["j0", "j1"]


def test_a_lone_run_and_a_sweep_that_shares_take_the_host_in_turns():
    host = Host()
    host.submit("s", GPUS, runs=100)
    host.submit("h", ["cuda:1"], runs=2, shares=False)
    host.finish("s0", "s1")
    assert host.running() == ["s2"]
    turns = []
    for _ in range(4):
        host.finish()
        turns.append(host.running())
    assert turns == [["h0"], ["s3", "s4", "s5"], ["h1"], ["s6", "s7", "s8"]]


def test_a_stream_of_new_jobs_that_share_does_not_starve_a_lone_run():
    host = Host()
    host.submit("h", ["cpu"], runs=2, shares=False)
    host.submit("a", GPUS)
    host.finish("h0")
    for job in "bcdefg":
        host.submit(job, GPUS)
        host.finish(host.running()[0])
    assert host.order[:3] == ["h0", "a0", "h1"]


def test_a_host_that_was_kept_free_for_a_cancelled_job_is_filled_at_once():
    host = Host()
    host.submit("s", GPUS, runs=9)
    host.submit("h", ["cpu"], shares=False)
    host.finish("s0")
    host.carry(host.scheduler.cancel("h", 0))
    assert host.running() == ["s1", "s2", "s3"]


def test_a_lone_run_whose_device_is_drained_keeps_nobody_waiting():
    host = Host()
    host.carry(host.scheduler.hold(["a/cpu"], ChangeHold("a", "drain"), "bob", False, 0))
    host.submit("h", ["cpu"], shares=False, priority=5)
    host.submit("s", GPUS, runs=3)
    assert host.running() == ["s0", "s1", "s2"]
    assert host.reasons("h") == ["a/cpu is drained by bob"]


def test_tasks_that_would_not_fit_in_one_message_all_start():
    host = Host()
    host.submit("j", GPUS, runs=3, task=replace(TASK, settings={"text": "x" * 500_000}))
    assert host.running() == ["j0", "j1", "j2"]


def test_a_queued_run_names_its_device_the_holder_and_the_runs_before_it():
    host = Host()
    host.submit("s", ["cuda:0"], runs=3, owner="bob")
    host.submit("t", ["cuda:0"], runs=3)
    host.submit("u", ["cuda:0"], runs=2, priority=1)
    held = "a/cuda:0 is held by bob's job s"
    assert host.reasons("u") == [held, f"{held}; behind 1 queued run"]
    foretold = {
        f"{job}{first + number}": int(f"{reason} behind 0".split("behind ")[1].split()[0])
        for job, first in (("s", 1), ("t", 0), ("u", 0))
        for number, reason in enumerate(host.reasons(job))
    }
    while host.running():
        host.finish()
    assert foretold == {run: place for place, run in enumerate(host.order[1:])}


def test_a_queued_run_says_what_keeps_it_off_a_free_device():
    host = Host()
    host.submit("s", ["cuda:0"], owner="bob")
    host.submit("h", ["cuda:1"], shares=False, owner="cat")
    host.submit("t", ["cuda:1", "cuda:2"])
    assert host.reasons("h") == ["a/cuda:1 needs the whole host, and cuda:0 is held by bob's job s"]
    others = ", and no other of its 2 devices is free"
    assert host.reasons("t") == [
        f"a/cuda:1 is kept free for cat's job h, which needs the whole host{others}; behind 1 queued run"
    ]
    host.submit("u", ["cuda:2"])
    host.finish("s0")
    assert host.reasons("u")[0].startswith("a/cuda:2 is held by cat's job h, whose run on cuda:1 has the whole host")


def test_progress_tells_of_other_jobs_and_not_of_a_jobs_own_runs():
    host = Host()
    host.submit("s", ["cpu"], runs=3, owner="bob")
    host.submit("t", ["cpu"])
    assert list(host.scheduler.waiting("s", 0)) == []
    assert list(host.scheduler.waiting("t", 0)) == ["a/cpu is held by bob's job s"]


@pytest.mark.parametrize("action", ["reserve", "drain"])
@pytest.mark.parametrize(("held", "free"), [("cpu", ["cuda:0"]), ("cpu:0", ["cpu:1", "cuda:0"])])
def test_a_hold_covers_the_same_cores_by_their_other_name(action, held, free):
    host = Host({"cpu": [], "cpu:0": ["core:0"], "cpu:1": ["core:1"], "cuda:0": ["GPU-0"]})
    host.carry(host.scheduler.hold([f"a/{held}"], ChangeHold("a", action, seconds=60), "bob", False, 0))
    host.submit("j", ["cpu", "cpu:0", "cpu:1", "cuda:0"], runs=9)
    assert [host.attempts[run].device for run in host.running()] == [f"a/{name}" for name in free]
    other = "cpu:0" if held == "cpu" else "cpu"
    host.submit("k", [other])
    assert host.reasons("k")[0].endswith(f"by bob (as a/{held})")
    if action == "reserve":
        with pytest.raises(AccessRefused):
            host.scheduler.hold([f"a/{other}"], ChangeHold("a", action, seconds=60), "ann", False, 0)
