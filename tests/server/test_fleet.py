"""A lab on loopback, when things go well."""

import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

import benchfleet
import models
from benchfleet import BadInput, LabError
from benchfleet.api import submission
from benchfleet.report.jobs import job_view
from benchfleet.report.text import render
from benchfleet.spec import document
from helpers import BIN, QUICK, alive, cli, finish, raises, runner_pid, start, until
from lab import Daemon


@pytest.mark.extended
def test_from_nothing_to_a_table_by_device_from_another_machine(lab):
    token = lab.serve().invite("agent", uses=3).token
    agents = [lab.agent(name, "--label", f"class={name[:-2]}", token=token) for name in ("orin-1", "orin-2", "big-1")]
    model, values = models.dense(), {**QUICK, "collect.layers": True}
    with benchfleet.connect("laptop") as laptop:
        laptop.login(lab.invite("operator"), name="laptop")
        first = laptop.devices()[0]
        assert (first.name, first.labels) == ("big-1/cpu", {"class": "big"})

        with raises("missing_argument", BadInput) as caught:
            laptop.run(model, values)
        assert "`on=SELECTOR`" in str(caught.value)
        job = laptop.watch(laptop.submit(model, {**values, "on": "all", "repeats": 2}))
        assert job.ok
        table = render(job_view(job))
        assert all(f"{name}/cpu" in table for name in ("orin-1", "orin-2", "big-1"))
        assert table.count("2 of 2") == 3
        grouped = laptop.show("last", group_by="class")
        assert {group.group: group.succeeded for group in grouped.groups} == {"big": 2, "orin": 4}
        laptop.export(grouped.runs[0], "npz", "out.npz")
        assert list(np.load("out.npz")) == ["product", "active", "y"]

    for home in "laptop", lab.server.home:  # logged in, and on the coordinator's own home
        with benchfleet.connect(home, local=True) as client:
            local = client.run(model, values)
        assert local.ok
        assert local.runs[0].device == "local/cpu"
        with benchfleet.connect(home) as client:
            assert client.show("last").to_dict() == local.to_dict()
        assert "on" not in local.spec
    with raises("no_device", BadInput):  # the agent that it ran on has gone with its client
        lab.admin.retry(local.id)
    assert len(lab.admin.devices()) == 3
    lab.assert_sound()
    for daemon in *agents, lab.server:
        daemon.stop()
    with benchfleet.connect("laptop") as laptop, raises("unreachable", LabError) as caught:
        laptop.jobs()
    assert "nothing is listening" in str(caught.value)


@pytest.mark.extended
def test_a_second_daemon_on_one_home_is_refused(lab):
    lab.serve()
    agent = lab.agent("a")
    assert "another coordinator is running" in cli("serve", "--listen", "127.0.0.1:0", status=6).stderr
    second = subprocess.run(
        [BIN / "benchfleet-agent", "--home", agent.home], capture_output=True, text=True, timeout=60
    )
    assert second.returncode == 6
    assert "another agent is running" in second.stderr


@pytest.mark.extended
def test_sigterm_cancels_a_waiting_run_but_a_closed_laptop_does_not(lab):
    admin, agent = lab.serve(), lab.agent("a")
    for number, how, status, state in (
        (1, signal.SIGTERM, 130, "cancelled"),
        (2, signal.SIGHUP, -signal.SIGHUP, "running"),
    ):
        command = start("run", models.loop(), "--on", "a")
        assert "0/1" in command.stderr.readline()
        pid = runner_pid(agent.log, number)
        command.send_signal(how)
        finish(command, status)
        assert admin.jobs()[0].state == state
    agent.stop()
    assert not alive(pid)
    assert "shut down" in admin.job("last").runs[0].attempt_log[0].error.message


@pytest.mark.extended
def test_a_dead_board_is_reported_and_retry_runs_only_its_runs(lab):
    admin = lab.serve()
    live, dead = lab.agent("live"), lab.agent("dead")
    dead.kill()
    until(lambda: lab.state("dead") == "offline")
    job = admin.run(models.relu(), {**QUICK, "on": "all", "wait": "100ms"})
    assert job.exit_status == 6
    assert "dead/cpu is offline" in " ".join(render(job_view(job)).split())
    dead.start("connected")
    assert admin.retry(job) == 1
    assert [run.state for run in admin.wait(job).runs] == ["succeeded"] * 2
    assert len(live.events("runner started")) == 1


@pytest.mark.extended
def test_drains_and_reservations_outlive_the_coordinator(lab):
    lab.serve()
    lab.agent("a")
    (held,) = lab.person("lender", "operator").reserve("a", "2h", "probe on")
    assert (held.state, held.hold.by) == ("reserved", "lender")
    lab.server.kill()
    lab.server.start("serving")
    (run,) = lab.admin.run(models.relu(), {"on": "a", "wait": "0"}).runs
    assert run.error.fault == "lab"
    assert "reserved by lender (probe on)" in run.error.message
    lab.admin.release("a")
    assert lab.admin.drain("a", "fan")[0].state == "drained"
    assert lab.admin.resume("a")[0].hold is None


@pytest.mark.extended
def test_a_model_crosses_the_link_once_unless_its_copy_is_corrupt_and_the_cache_keeps_its_cap(lab):
    admin, relay = lab.serve(), lab.relay()
    agent = lab.agent("a", relay=relay, config='cache_size = "6MB"\nspool_size = "1MB"')

    def megabytes_fetched(model, **keys):
        before = relay.passed["down"]
        assert admin.run(model, {**QUICK, "on": "a", **keys}).state == "succeeded"
        return round((relay.passed["down"] - before) / 1e6)

    first, second = (models.dense(f"{seed}.onnx", seed, width=1000) for seed in (0, 1))
    assert [megabytes_fetched(first, repeats=2), megabytes_fetched(first)] == [4, 0]
    (cached,) = (agent.home / "agent/cache").iterdir()
    cached.write_bytes(cached.read_bytes()[:-99] + bytes(99))
    assert [megabytes_fetched(first), megabytes_fetched(second)] == [4, 4]
    assert len(list(cached.parent.iterdir())) == 1

    job = admin.run(
        {"on": "a", "collect": {"layers": True}},
        QUICK,
        sweep={"model": [models.dense(width=1300), models.swelling(values=10**6)]},
    )
    assert [
        (run.error.fault, key in run.error.message)
        for run, key in zip(job.runs, ["cache_size", "spool_size"], strict=True)
    ] == [("job", True)] * 2


def test_no_bulk_data_moves_during_a_timing_pass_but_running_statistics_do(lab):
    admin, relay = lab.serve(), lab.relay()
    lab.agent("a", relay=relay)
    seen = []

    def note(progress):
        seen.extend((run.progress["iterations"], relay.passed["up"]) for run in progress.active if run.progress)

    job = admin.submit(models.relu(), {"on": "a", "timing.duration": "3s", "options.threads": 1})
    (run,) = admin.wait(job, note).runs
    early = [sent for iterations, sent in seen if iterations < 0.8 * run.summary.iterations]
    assert early
    assert max(early) < 100_000 < 16 * run.summary.iterations < relay.passed["up"]


def test_a_repeated_submit_makes_one_job(lab):
    admin = lab.serve()
    lab.agent("a")
    with submission.prepared(admin._connection, document.read(models.relu(), {**QUICK, "on": "a"})) as prepared:
        for _ in range(2):
            submission.send(admin._connection, "a" * 16, *prepared)
    assert [job.id for job in admin.jobs()] == ["a" * 16]
    assert len(admin.wait("a" * 16).runs) == 1


def test_two_agents_on_one_host_never_measure_at_once(lab):
    admin = lab.serve()
    first, second = (lab.agent(name, BENCHFLEET_LOCK_DIR=str(lab.folder / "locks")) for name in "ab")
    endless = admin.submit(models.loop(), {"on": "a"})
    runner_pid(first.log)

    def cancel_once_it_waits(progress):
        if [run.phase for run in progress.active] == ["lock"] and admin.job(endless).state == "running":
            assert not second.events("runner started")
            admin.cancel(endless)

    assert admin.wait(admin.submit(models.relu(), {**QUICK, "on": "b"}), cancel_once_it_waits).state == "succeeded"
    assert admin.job(endless).state == "cancelled"


@pytest.mark.extended
def test_a_cloned_board_is_noticed_and_a_reflashed_one_keeps_its_name_labels_and_history(lab):
    admin, board = lab.serve(), lab.agent("board", "--label", "class=orin")
    shutil.copytree(board.home, lab.folder / "clone")
    lab.daemons.append(clone := Daemon(lab.folder / "clone", board.command).start())
    until(lambda: any("two hosts" in problem for problem in admin.devices()[0].problems))
    before = admin.run(models.relu(), {**QUICK, "on": "all"})
    assert before.state == "succeeded"
    assert not clone.events("runner started")
    assert "was cloned" in clone.log.read_text()
    clone.kill()
    board.kill()

    lab.agent("fresh", token=admin.invite(replace="board").token)
    assert [(device.name, device.labels) for device in admin.devices()] == [("board/cpu", {"class": "orin"})]
    assert admin.run(models.relu(), {**QUICK, "on": "class=orin"}).runs[0].device == admin.job(before.id).runs[0].device
    board.start()
    until(lambda: "refused this key" in board.log.read_text())


@pytest.mark.extended
def test_a_revoked_agent_can_join_anew_with_a_journal_in_hand_or_be_replaced(lab):
    admin, agent = lab.serve(), lab.agent("old", "--label", "class=orin")
    admin.submit(models.loop(), {"on": "old"})
    runner_pid(agent.log)
    admin.revoke("old")
    agent.kill()
    agent.command[1:] = ["--join", lab.invite("agent"), "--name", "new"]
    agent.start("connected")
    assert admin.run(models.relu(), {**QUICK, "on": "new"}).state == "succeeded"
    lab.agent("fresh", token=lab.invite("agent", replace="old"))
    assert admin.devices("old")[0].labels == {"class": "orin"}


@pytest.mark.extended
def test_a_broken_environment_is_explained_and_a_quarantine_lasts_until_doctor_passes(lab):
    admin = lab.serve()
    agent = lab.agent("a", config='[environments.vendor]\npython = "/no/such/python"')
    assert "environment vendor: cannot start /no/such/python" in admin.devices()[0].problems[0]
    cache = agent.home / "agent/cache"
    cache.write_text("in the way")
    (run,) = admin.run(models.relu(), {**QUICK, "on": "a"}).runs
    assert (run.error.fault, run.attempts, lab.state("a")) == ("lab", 3, "quarantined")
    assert admin.doctor("a").exit_status == 6
    cache.unlink()
    assert admin.doctor("a").ok
    assert admin.devices()[0].hold is None


def test_a_reply_larger_than_a_message_arrives(lab):
    admin = lab.serve()
    lab.agent("a").stop()
    job = admin.run(models.relu(), {"on": "a", "repeats": 5000, "wait": "0"})
    assert job.counts == {"failed": 5000}
    assert len({run.id for run in job.runs}) == 5000
    assert not list(Path("home/incoming").iterdir())
