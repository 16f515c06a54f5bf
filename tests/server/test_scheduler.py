"""The scheduler's policies, and selectors. No sockets and no clock."""

import itertools

import pytest

from benchfleet import BadInput, Device, LabError
from benchfleet.analysis.selector import select
from benchfleet.results import RunError
from benchfleet.server.scheduling.placement import place
from benchfleet.server.scheduling.scheduler import Scheduler
from benchfleet.server.scheduling.settings import Settings
from benchfleet.server.scheduling.state import FinishedAttempt
from benchfleet.store.changes import AttemptStarted, OpenJob, OpenRun, RunChanged
from benchfleet_protocol.errors import AccessRefused
from benchfleet_protocol.messages import AttemptStatus, Blob, Capabilities, DeviceCapabilities, Status, Task
from benchfleet_protocol.requests import ChangeHold, Plan, Point
from helpers import raises

TASK = Task("engine", {}, {}, 1, 1)
LAB = RunError("lab", "disk full")


class ScriptedFleet:
    """A scheduler whose agents do as they are told."""

    def __init__(self, *names):
        self.count, self.now = itertools.count(1), 0
        self.scheduler = Scheduler(Settings(), lambda: f"{next(self.count):08x}", {}, {}, 0)
        self.running, self.started, self.runs, self.talking = {}, [], {}, set(names)
        self.wait(1)

    def note(self, actions):
        for action in actions:
            if isinstance(action, AttemptStarted):
                self.running[action.device[0]] = action
                self.started.append(f"{action.run}@{action.device[0]}")
            elif isinstance(action, RunChanged):
                self.runs[action.id] = action

    def report(self, name):
        held = [AttemptStatus(self.running[name].id, "cpu")] if name in self.running else []
        self.note(
            self.scheduler.status(
                name,
                name,
                Status("f" * 8, next(self.count), held, Capabilities([DeviceCapabilities("cpu", {})])),
                self.now,
            )
        )

    def submit(self, job, runs=1, on="a", wait_s=60, owner="ann", **keys):
        pool = frozenset(f"{name}/cpu" for name in on)
        self.note(
            self.scheduler.add(
                OpenJob(job, owner, **keys), [OpenRun(f"{job}{n}", TASK, pool, wait_s) for n in range(runs)], self.now
            )
        )

    def finish(self, name="a", error=None, rebooted=False, **blame):
        attempt = self.running.pop(name)
        self.note(
            self.scheduler.finish(
                FinishedAttempt(
                    attempt.id, attempt.run[0], attempt.device, Blob("", 0), error, rebooted=rebooted, **blame
                ),
                self.now,
            )
        )
        self.report(name)

    def wait(self, seconds):
        for _ in range(seconds):
            self.now += 1
            for name in sorted(self.talking):
                self.report(name)
            self.note(self.scheduler.tick(self.now))

    def hold(self, action, by="ann", admin=False, **keys):
        self.note(self.scheduler.hold(["a/cpu"], ChangeHold("a", action, **keys), by, admin, self.now))

    def states(self):
        return [device.state for device in self.scheduler.fleet.devices(self.now)]


def test_jobs_take_turns_and_priority_goes_first():
    lab = ScriptedFleet("a")
    lab.submit("s", runs=5000)
    lab.submit("t", runs=2)
    lab.submit("u", runs=2, priority=1)
    for _ in range(7):
        lab.finish()
    assert " ".join(lab.started).replace("@a", "") == "s0 u0 u1 t0 s1 t1 s2 s3"


def test_a_jobs_fault_is_final_and_a_labs_is_tried_three_times_then_quarantines():
    lab = ScriptedFleet("a")
    lab.submit("j", runs=3)
    lab.finish(error=RunError("job", "bad model"))
    for _ in range(3):
        lab.finish(error=LAB)
    assert lab.started == ["j0@a", "j1@a", "j1@a", "j1@a"]
    assert lab.runs["j1"].error == RunError("lab", "disk full (attempt 3 of 3)")
    assert lab.states() == ["quarantined"]
    lab.submit("h", runs=2, health_check=True)
    lab.finish(error=RunError("job", "wrong output"))
    assert lab.states() == ["quarantined"]
    lab.finish()
    assert lab.started[-1] == "j2@a"


@pytest.mark.parametrize(("blame", "tries"), [({"device_at_fault": False}, 3), ({"final": True}, 1)])
def test_a_fault_that_is_not_the_devices_neither_counts_against_it_nor_clears_it(blame, tries):
    lab = ScriptedFleet("a")
    lab.submit("k")
    lab.finish(error=LAB)
    lab.note(lab.scheduler.cancel("k", lab.now))
    lab.finish()
    lab.submit("j")
    for _ in range(tries):
        lab.finish(error=LAB, **blame)
    assert (lab.runs["j0"].state, lab.scheduler.fleet.status_of("a/cpu").faults) == ("failed", ["k"])


@pytest.mark.parametrize("comes_back", [True, False])
def test_an_assignment_that_the_coordinators_restart_lost_is_not_the_devices_fault(comes_back):
    lab = ScriptedFleet()
    lab.scheduler = Scheduler(
        Settings(), lambda: "b" * 8, {"a": Capabilities([DeviceCapabilities("cpu", {})])}, {}, lab.now
    )
    run = OpenRun("j0", TASK, frozenset(["a/cpu"]), 600, tries=1, attempt="a" * 8, device="a/cpu", running=True)
    lab.scheduler.add(OpenJob("j", "ann"), [run], lab.now)
    if comes_back:
        lab.report("a")
    else:
        lab.wait(40)
    assert (lab.runs["j0"].state, lab.scheduler.fleet.status_of("a/cpu").faults) == ("queued", [])


def test_an_attempt_that_an_agent_held_and_dropped_is_its_fault():
    lab = ScriptedFleet("a")
    lab.submit("j")
    lab.report("a")
    del lab.running["a"]
    lab.report("a")
    assert lab.scheduler.fleet.status_of("a/cpu").faults == ["j"]


def test_a_retry_prefers_another_device_but_does_not_insist():
    lab = ScriptedFleet("a", "b")
    lab.submit("x", on="b")
    lab.submit("j", on="ab", wait_s=5)
    lab.finish("a", LAB)
    assert "a" not in lab.running
    lab.talking.remove("b")
    lab.wait(40)
    assert lab.started == ["x0@b", "j0@a", "j0@a"]


def test_an_offline_device_is_waited_for_but_a_busy_one_for_ever():
    lab = ScriptedFleet("a", "b")
    lab.talking.remove("b")
    lab.wait(31)
    lab.submit("j", runs=2, on="a", wait_s=10)
    lab.submit("k", runs=2, on="b", wait_s=10)
    lab.wait(10)
    assert not lab.runs
    assert list(lab.scheduler.waiting("k", lab.now)) == ["b/cpu is offline"]
    lab.wait(1)
    assert {id: run.error.fault for id, run in lab.runs.items()} == {"k0": "lab", "k1": "lab"}


def test_a_lost_attempt_that_turns_up_is_taken_back_unless_a_newer_has_started():
    lab = ScriptedFleet("a", "b", "c")
    lab.submit("j", on="a")
    lab.submit("k", on="bc")
    lab.talking = {"c"}
    lab.wait(31)
    assert (lab.runs["j0"].state, lab.started[-1]) == ("queued", "k0@c")
    lab.finish("a")
    lab.finish("b")
    assert (lab.runs["j0"].state, lab.started.count("j0@a")) == ("succeeded", 1)
    assert lab.runs["k0"].state != "succeeded"


def test_a_coordinator_that_stalled_extends_every_lease():
    lab = ScriptedFleet("a")
    lab.submit("j")
    lab.talking.clear()
    lab.now += 3600
    lab.wait(25)
    assert not lab.runs


def test_a_job_under_which_two_hosts_reboot_is_stopped_and_they_are_not_blamed():
    lab = ScriptedFleet("a", "b", "c")
    lab.submit("j", runs=5, on="abc")
    lab.finish("a", LAB, rebooted=True)
    assert not any(run.error for run in lab.runs.values())
    lab.finish("b", LAB, rebooted=True)
    assert [run.error for run in lab.runs.values()] == [
        RunError("job", "the job was stopped because a and b rebooted under it")
    ] * 5
    assert not any(status.faults for status in lab.scheduler.fleet.statuses.values())


def test_a_reservation_serves_its_holder_until_it_runs_out():
    lab = ScriptedFleet("a")
    lab.hold("reserve", seconds=10)
    lab.submit("b", owner="bob")
    lab.submit("j")
    lab.finish()
    assert (lab.started, lab.states()) == (["j0@a"], ["reserved"])
    for action in "reserve", "release":
        with raises("access_refused", AccessRefused) as caught:
            lab.hold(action, by="bob", seconds=1)
        assert "by ann" in str(caught.value)
    lab.wait(10)
    assert lab.started == ["j0@a", "b0@a"]


def test_a_drain_lets_a_run_finish_and_starts_no_other():
    lab = ScriptedFleet("a")
    lab.submit("j", runs=2)
    lab.hold("drain", reason="new fan")
    lab.finish()
    assert list(lab.scheduler.waiting("j", lab.now)) == ["a/cpu is drained by ann (new fan)"]
    lab.hold("resume")
    assert lab.started == ["j0@a", "j1@a"]


def device(name, environments=("default",), **labels):
    return Device(
        name, "idle", {"engine": dict.fromkeys(environments, "1")}, labels, {"kind": name.split("/")[1].split(":")[0]}
    )


DEVICES = [
    device("orin-1/cuda:0", rack="x"),
    device("orin-1/dla:0", rack="x"),
    device("orin-2/cuda:0", ("old", "new"), rack="y"),
    device("big/cuda:0", ("vendor",), rack="x"),
]


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ("all", [0, 2, 3]),
        ("orin-*", [0, 2]),
        ("Orin-1", [0]),
        ("orin-1/*", [0, 1]),
        ("kind=dla", [1]),
        ("rack=x, orin*", [0]),
        ("rack != x", [2]),
        ("fan!=on", [0, 2, 3]),
    ],
)
def test_selectors(selector, expected):
    assert select(selector, DEVICES, "cuda") == [DEVICES[index] for index in expected]


def test_a_selector_that_matches_nothing_says_which_term_excluded_what():
    with raises("no_device", LabError) as caught:
        select("orin-2,rack=x", DEVICES)
    assert "orin-2 excluded orin-1/cuda:0, orin-1/dla:0, big/cuda:0;" in str(caught.value)
    assert "rack=x excluded orin-2/cuda:0 (y)" in str(caught.value)
    with raises("invalid_value", BadInput):
        select("a,,b", DEVICES)


def test_pick_and_environments():
    def pools(pick, environment=None):
        point = Point(Task("engine", {}, {}, 1, 1, environment), ["orin-*", "big"], "cuda", pick)
        runs, notes = place(Plan("job", [point], {}), DEVICES, str)
        return [sorted(name.split("/")[0] for name in run.pool) for run in runs], notes

    assert pools("all")[0] == [["orin-1"], ["big"]]
    assert "orin-2/cuda:0 has engine in the environments old, new" in pools("all")[1][0]
    assert pools("any")[0] == pools("one-per:rack")[0] == [["big", "orin-1"]]
    assert pools("all", "new")[0] == [["orin-2"]]
    with raises("no_device", LabError) as caught:
        pools("all", "newest")
    assert "not in newest" in str(caught.value)


def test_a_version_is_that_of_the_runs_own_environment():
    versions = {"engine": {"default": "8.6.1", "new": "10.3.0"}}
    devices = [Device("a/cpu", "idle", versions, {}, {"kind": "cpu", "engine": "8.6.1"})]

    def placed(environment, selector):
        point = Point(Task("engine", {}, {}, 1, 1, environment), [selector], "cpu")
        return place(Plan("job", [point], {}), devices, lambda: "id")[0]

    assert placed("new", "engine=10.*")
    assert placed(None, "engine=8.*")
    with raises("no_device", LabError) as caught:
        placed("new", "engine=8.*")
    assert "a/cpu (10.3.0)" in str(caught.value)
