"""When agents are power-cycled, by the scheduler's clock; and real power commands on a fleet."""

import itertools
import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import models
from benchfleet.server.config import read_settings
from benchfleet.server.power import run_command
from benchfleet.server.scheduling.scheduler import Scheduler
from benchfleet.server.scheduling.settings import Settings
from benchfleet.store.changes import AttemptStarted, OpenJob, OpenRun, PowerChanged
from benchfleet_protocol.errors import AccessRefused
from benchfleet_protocol.messages import Capabilities, DeviceCapabilities, Status, Task
from benchfleet_protocol.requests import ChangeHold, PowerCycle
from helpers import BIN, QUICK, alive, cli, raises, until


class Rack:
    """A scheduler whose agents all have a power command, which brings none of them back."""

    def __init__(self, names, local="", **settings):
        self.settings = Settings(power={name: ["true"] for name in names}, **settings)
        self.offers = {
            name: Capabilities([DeviceCapabilities("cpu", {}, {"hostname": "here" if name in local else name})])
            for name in names
        }
        self.count, self.now, self.talking = itertools.count(1), 0, set(names)
        self.stored, self.cycled, self.started = {}, [], []
        self.restart({})
        self.wait(2)

    def restart(self, agents=None):
        agents = self.offers if agents is None else agents
        new_id = lambda: f"{next(self.count):08x}"  # noqa: E731
        self.scheduler = Scheduler(self.settings, new_id, agents, {}, self.now, dict(self.stored), "here")
        self.power = self.scheduler.power

    def note(self, actions):
        self.stored |= {each.agent: each.status for each in actions if isinstance(each, PowerChanged)}
        self.started += [each.run for each in actions if isinstance(each, AttemptStarted)]

    def report(self, name, leaving=False):
        status = Status("f" * 8, next(self.count), [], self.offers[name], leaving=leaving)
        self.note(self.scheduler.status(name, name, status, self.now))

    def wait(self, seconds):
        for _ in range(seconds):
            self.now += 1
            for name in sorted(self.talking):
                self.report(name)
            self.note(self.scheduler.tick(self.now))
            if name := self.power.next_to_cycle(self.now):
                self.cycled.append((name, self.now))
                self.note(self.power.cycle_began(name, self.now) + self.power.cycle_ended(name, None, self.now))

    def hold(self, action, by="ann"):
        self.scheduler.hold(["a/cpu"], ChangeHold("a", action, seconds=9000), by, False, self.now)

    def device(self):
        return self.scheduler.fleet.devices(self.now)[0]


@pytest.mark.parametrize("names", ["a", "abc"])
def test_a_silent_agent_is_cycled_after_power_after_and_at_most_three_times_an_hour(names):
    rack = Rack(names)
    rack.talking.remove("a")
    rack.wait(3500)
    assert rack.cycled == [("a", 122), ("a", 242), ("a", 362)]
    assert "run 3 times in the last hour" in rack.device().problems[0]
    rack.restart()
    rack.wait(300)
    assert rack.cycled[3:] == [("a", 122 + 3600)]


@pytest.mark.parametrize(("hold", "undo"), [("reserve", "release"), ("drain", "resume")])
def test_a_held_agent_is_left_alone(hold, undo):
    rack = Rack("ab")
    rack.hold(hold)
    rack.talking.remove("a")
    rack.wait(600)
    assert rack.cycled == []
    rack.hold(undo)
    rack.wait(1)
    assert len(rack.cycled) == 1


def test_an_agent_that_was_stopped_cleanly_is_left_alone_until_it_has_run_again():
    rack = Rack("ab")
    rack.talking.remove("a")
    rack.report("a", leaving=True)
    rack.wait(300)
    rack.restart()
    rack.wait(300)
    assert rack.cycled == []
    rack.report("a")
    rack.wait(120)
    assert len(rack.cycled) == 1


@pytest.mark.parametrize("local", ["", "c"])
def test_the_lab_is_not_cycled_when_the_coordinator_is_cut_off(local):
    rack = Rack("abc", local)
    rack.talking = set(local)
    rack.wait(1000)
    assert rack.cycled == []
    assert "the coordinator may be cut off" in rack.device().problems[0]
    rack.talking = {"b", "c"}
    rack.wait(118)
    assert rack.cycled == []  # `a` may only be slow to reconnect
    rack.wait(3)
    assert [name for name, _ in rack.cycled] == ["a"]


def test_two_agents_that_hang_together_are_cycled_while_a_third_is_heard():
    rack = Rack("abc")
    rack.talking = {"c"}
    rack.wait(125)
    assert [name for name, _ in rack.cycled] == ["a", "b"]


def test_an_agent_that_died_long_ago_does_not_pass_for_an_outage_after_a_restart():
    rack = Rack("ab")
    rack.talking.remove("b")
    rack.wait(500)
    rack.talking.remove("a")
    rack.wait(60)
    rack.restart()
    rack.wait(120)
    assert rack.cycled[-1][0] == "a"


def test_whoever_waits_for_an_offline_board_learns_that_its_switch_is_broken():
    rack = Rack("a")
    rack.talking.clear()
    rack.wait(120)
    pool, job = frozenset(["a/cpu"]), OpenJob("job", "ann")
    assert rack.scheduler.fleet.blocked_reason(pool, job, rack.now) == "a/cpu is offline, and its power command was run"
    rack.power.cycle_ended("a", "no such port", rack.now)
    assert rack.scheduler.fleet.blocked_reason(pool, job, rack.now) == "a/cpu is offline (power: no such port)"


def test_a_coordinator_that_was_paused_cycles_nobody():
    rack = Rack("a")
    rack.talking.clear()
    rack.now += 1000
    rack.wait(60)
    assert rack.cycled == []


def test_a_cycled_agent_gets_no_work_until_doctor_has_passed():
    rack = Rack("a")
    rack.talking.clear()
    rack.wait(120)
    assert rack.power.next_to_check(rack.now) == []
    run = OpenRun("run", Task("engine", {}, {}, 1, 1), frozenset(["a/cpu"]), 600)
    rack.scheduler.add(OpenJob("job", "ann"), [run], rack.now)
    rack.talking.add("a")
    rack.wait(5)
    assert (rack.started, rack.device().state) == ([], "quarantined")
    assert [rack.power.next_to_check(rack.now) for _ in range(2)] == [["a/cpu"], []]
    rack.note(rack.scheduler.doctor_passed(["a/cpu"], rack.now))
    assert rack.started == ["run"]


def test_an_admin_may_cycle_a_drained_agent_but_not_one_that_another_has_reserved():
    rack = Rack("a")
    rack.hold("drain")
    rack.hold("reserve", by="ann")
    rack.power.require_may_cycle("a", "ann", rack.now)
    with pytest.raises(AccessRefused, match="reserved by ann"):
        rack.power.require_may_cycle("a", "bob", rack.now)


@pytest.mark.parametrize(
    ("command", "failure"),
    [
        (["sh", "-c", "echo no such port >&2; exit 3"], "exited with status 3: no such port"),
        (["sh", "-c", "kill -9 $$"], "was killed by signal 9"),
        (["./missing"], "cannot be started: No such file or directory"),
        (["test", "$(touch made); *", "=", "$(touch made); *"], None),
    ],
)
def test_a_command_runs_without_a_shell_and_says_how_it_failed(command, failure):
    assert run_command(command, Path.cwd(), 60) == failure
    assert not Path("made").exists()


def test_a_command_that_hangs_is_killed_with_its_children():
    failure, _, pid = run_command(["sh", "-c", "sleep 999 & echo $!; wait"], Path.cwd(), 1).partition(": ")
    assert failure == "did not end within 1 s"
    until(lambda: not alive(pid))


def test_names_with_dots_and_numbers_among_the_arguments_are_taken_as_typed():
    Path("coordinator.toml").write_text('power_after = "5m"\n[power]\norin.lab = ["uhubctl", "-p", 2]')
    settings = read_settings(Path.cwd())
    assert (settings.power_after_s, settings.power) == (300, {"orin.lab": ["uhubctl", "-p", "2"]})


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ('[power]\norin = "uhubctl -a cycle"', "power.orin"),
        ("[power]\norin = []", "power.orin"),
        ('[power]\npower_after = "2m"', "power_after must come before"),
        ("power = 3", "power: "),
    ],
)
def test_a_wrong_power_table_is_refused_by_name(text, named):
    Path("coordinator.toml").write_text(text)
    with raises("invalid_value") as caught:
        read_settings(Path.cwd())
    assert named in str(caught.value)


def test_commands_run_one_at_a_time_and_their_failures_show(lab):
    alone = ["sh", "-c", "mkdir busy && sleep 0.2 && rmdir busy && echo >> cycles && test ! -e broken"]
    admin = lab.serve(settings=f'[power]\nboard-1 = {json.dumps(alone)}\nbord-2 = ["true"]')
    assert "bord-2" in lab.server.events("unknown agent")[-1]["reason"]
    lab.agent("board-1"), lab.agent("board-2")
    admin.drain("board-1")  # or doctor would start
    with ThreadPoolExecutor() as threads:
        people = [lab.person(name, "admin") for name in ("ann", "bob")]
        assert [each.cycled for each in threads.map(lambda one: one.power_cycle("board-1"), people)] == ["board-1"] * 2
    for _ in range(2):  # as after a lost reply
        lab.ask(PowerCycle("0" * 8, "board-1"))
    assert Path("home/cycles").read_text() == "\n" * 3

    Path("home/broken").touch()
    assert "exited with status 1" in cli("power-cycle", "board-1", status=6).stderr
    shown = " ".join(cli("devices").stdout.split())
    assert "board-1/cpu: power: the command sh of" in shown and "exited with status 1" in shown
    assert "board-2/cpu: power: it has no command, and [power] names bord-2" in shown
    for agent, code in ("board-2", "unknown_name"), ("bord-2", "not_found"):
        with raises(code) as caught:
            admin.power_cycle(agent)
        assert "bord-2" in str(caught.value)
    with pytest.raises(AccessRefused):
        lab.person("cat", "operator").power_cycle("board-1")


@pytest.mark.extended
def test_a_coordinator_that_is_restarted_finishes_its_command_and_does_not_repeat_it(lab):
    command = ["sh", "-c", "echo >> cycles; until [ -e go ]; do sleep 0.05; done; echo no port; exit 1"]
    lab.serve(settings=f"power.a = {json.dumps(command)}")
    lab.agent("a")
    ann = lab.person("ann", "admin")
    with ThreadPoolExecutor() as threads:
        asked = threads.submit(ann.power_cycle, "a")
        until(lambda: Path("home/cycles").exists())
        lab.server.process.terminate()
        until(lambda: not Path("home/serving.json").exists())
        Path("home/go").touch()
        assert lab.server.process.wait(60) == 0
        lab.server.start("serving")
        assert "no port" in str(asked.exception())
    assert Path("home/cycles").read_text() == "\n"


@pytest.fixture
def board(lab):
    """An agent whose first runner stops itself, and whose power command starts it again."""
    command = ["sh", "-c", '. ../variables; "$0" 2>> ../board.log & echo $! >> ../pids', str(BIN / "benchfleet-agent")]
    lab.serve(lease="2s", settings=f'power_after = "1s"\n[power]\nboard = {json.dumps(command)}')
    agent = lab.agent("board", holds=[1])
    Path("variables").write_text("".join(f"export {name}='{value}'\n" for name, value in agent.variables.items()))
    yield agent
    lab.server.stop()
    for pid in map(int, Path("pids").read_text().split()):
        if alive(pid):
            os.kill(pid, signal.SIGKILL)


@pytest.mark.extended
def test_a_killed_agent_comes_back_and_its_run_finishes_with_nobodys_help(lab, board):
    id = lab.admin.submit(models.relu(), {**QUICK, "on": "board"})
    board.held_runner()
    board.kill()
    (run,) = lab.admin.wait(id).runs
    assert (run.state, run.attempts) == ("succeeded", 2)
    checks = [run for job in lab.admin.jobs(name="doctor") for run in lab.admin.job(job.id).runs]
    assert checks and all(check.ok and check.ended_at <= run.started_at for check in checks)
    assert not lab.admin.devices()[0].awaits_doctor


@pytest.mark.extended
def test_a_board_that_comes_back_broken_stays_out_until_doctor_passes(lab, board):
    Path("python").write_text(
        f'#!/bin/sh\n[ "$2" = run -a -e {Path.cwd()}/broken ] && exit 9\nexec {sys.executable} "$@"'
    )
    Path("python").chmod(0o755)
    Path("broken").touch()
    (board.home / "sitecustomize.py").unlink()
    (board.home / "agent.toml").write_text(f'environments.default.python = "{Path.cwd()}/python"')
    board.kill()
    (problem,) = until(lambda: lab.admin.devices()[0].problems, 120)
    assert problem.startswith("power: doctor failed") and "status 9" in problem
    id = lab.admin.submit(models.relu(), {**QUICK, "on": "board"})
    assert "has not passed" in lab.admin.job(id).runs[0].waiting
    Path("broken").unlink()
    assert lab.admin.doctor("board").ok
    assert lab.admin.wait(id).ok
    assert lab.admin.devices()[0].problems == []
