"""A lab on loopback, when things go wrong. No result may be lost, and none counted twice."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest

import disks
import models
from benchfleet import LabError
from benchfleet_protocol import journal, transfer
from benchfleet_protocol.enrol import enrol
from benchfleet_protocol.requests import CheckStore
from benchfleet_protocol.util.files import hash_file
from helpers import QUICK, QUICK_FLAGS, alive, descendants, finish, pause, raises, runner_pid, start, until

ON = {**QUICK, "on": "a"}
VALUES = 4_000_000  # 16 MB of dump


def outcome(lab, job):
    lab.admin.wait(job)
    lab.assert_sound()
    (run,) = lab.admin.job(job).runs
    return run.state, [attempt.state for attempt in run.attempt_log]


def submit_dump(lab):
    return lab.admin.submit(models.swelling(values=VALUES), {**ON, "collect.layers": True})


def assert_dump_is_whole(lab, job):
    assert np.array_equal(lab.admin.tensors(job)["wide"], np.repeat(lab.admin.inputs(job)["x"], VALUES))


def test_a_run_under_way_while_the_coordinator_is_killed_finishes_in_its_first_attempt(lab):
    admin, agent = lab.serve(), lab.agent("a", holds=[1, 2])
    job = admin.submit(models.relu(), {**ON, "repeats": 2})
    pid = agent.held_runner()
    lab.server.kill()
    lab.server.start("serving")
    until(lambda: lab.state("a") == "busy")
    os.kill(pid, signal.SIGCONT)
    pid = agent.held_runner(2)
    lab.server.kill()
    os.kill(pid, signal.SIGCONT)
    until(lambda: len(agent.events("attempt ended")) == 2)  # with nobody to tell
    lab.server.start("serving")
    assert [(run.state, run.attempts) for run in admin.wait(job).runs] == [("succeeded", 1)] * 2
    lab.assert_sound()


def test_a_killed_agent_takes_its_runner_along_and_the_run_is_tried_again(lab):
    admin, agent = lab.serve(), lab.agent("a", holds=[1])
    job = admin.submit(models.relu(), ON)
    pid = agent.held_runner()
    agent.kill()
    until(lambda: not alive(pid))
    agent.start()
    assert outcome(lab, job) == ("succeeded", ["retried", "counted"])


@pytest.mark.parametrize("victim", ["coordinator", "agent", "link"])
@pytest.mark.extended
def test_transfers_resume_in_both_directions(lab, victim):
    admin, relay = lab.serve(), lab.relay()
    agent = lab.agent("a", relay=relay)

    def interrupt(direction):
        until(lambda: relay.stalled(direction))
        if victim == "coordinator":
            lab.server.kill()
            lab.server.start("serving")
        elif victim == "agent":
            agent.kill()
        relay.cut()
        relay.mend()
        if victim == "agent":
            agent.start()

    relay.limit["down"] = 12e6
    job = admin.submit(models.dense(width=2000), ON)
    interrupt("down")
    assert outcome(lab, job) == ("succeeded", ["retried", "counted"] if victim == "agent" else ["counted"])

    relay.limit["up"] = 12e6
    job = submit_dump(lab)
    until(lambda: relay.stalled("up"))
    until(lambda: any(b'"outcome"' in path.read_bytes()[-99:] for path in agent.home.glob("agent/spool/*/journal")))
    interrupt("up")
    assert outcome(lab, job) == ("succeeded", ["counted"])
    assert_dump_is_whole(lab, job)
    # With its framing the file is under 16.5 MB. At most a window was sent again, and not the 12 MB before the stall.
    assert max(relay.passed.values()) < 16.5e6 + transfer.WINDOW * transfer.MAX_CHUNK < 16e6 + 12e6


def test_a_runner_killed_while_its_journal_travels_fails_its_run_alone(lab):
    admin, relay = lab.serve(), lab.relay()
    agent = lab.agent("a", holds=[1], relay=relay)
    job = admin.submit(models.relu(), {**ON, "timing.warmup": "1s"})
    pid = agent.held_runner()
    until(lambda: list((lab.server.home / "incoming").iterdir()))
    os.kill(pid, signal.SIGKILL)
    assert outcome(lab, job) == ("failed", ["counted"])
    assert "SIGKILL" in admin.job(job).runs[0].error.message


@pytest.mark.extended
def test_a_stopped_coordinator_costs_no_lease(lab):
    admin, agent = lab.serve(lease="3s"), lab.agent("a", holds=[1])
    job = admin.submit(models.relu(), ON)
    pid = agent.held_runner()
    pause(lab.server.process.pid)
    until(lambda: "gone silent" in agent.log.read_text())  # which takes longer than the lease
    lab.server.process.send_signal(signal.SIGCONT)
    os.kill(pid, signal.SIGCONT)
    assert outcome(lab, job) == ("succeeded", ["counted"])
    assert not lab.server.events("attempt lost")


@pytest.mark.extended
def test_a_stopped_agents_late_result_is_kept_but_does_not_count(lab):
    admin, first = lab.serve(lease="3s"), lab.agent("a", holds=[1])
    lab.agent("b")
    job = admin.submit(models.relu(), {**QUICK, "on": "all", "pick": "any"})
    pid = first.held_runner()
    pause(first.process.pid)
    os.kill(pid, signal.SIGCONT)
    result = admin.wait(job).runs[0]
    first.process.send_signal(signal.SIGCONT)
    assert outcome(lab, job) == ("succeeded", ["superseded", "counted"])
    assert (result.device, admin.job(job).runs[0].summary) == ("b/cpu", result.summary)
    assert lab.ask(CheckStore())["journals"] == 2


@pytest.mark.extended
def test_a_result_behind_a_stalled_link_counts_when_it_comes_and_a_slow_link_is_only_slow(lab):
    admin, relay = lab.serve(lease="3s"), lab.relay()
    agent = lab.agent("a", holds=[1], relay=relay)
    job = admin.submit(models.swelling(values=100_000), {**ON, "collect.layers": True})
    pid = agent.held_runner()
    relay.stall()
    os.kill(pid, signal.SIGCONT)
    until(lambda: admin.job(job).state == "queued")
    relay.mend()
    relay.bytes_per_s = 100_000  # the journal takes longer than a lease
    assert outcome(lab, job) == ("succeeded", ["counted"])
    assert len(lab.server.events("attempt lost")) == 1


@pytest.mark.extended
@pytest.mark.parametrize(
    "damage", [lambda data: data[:-30], lambda data: data[:-4096] + bytes(8192)], ids=["torn", "zeroed"]
)
def test_a_power_cut_that_damages_a_finished_journal(lab, damage):
    admin, relay = lab.serve(), lab.relay()
    agent = lab.agent("a", holds=[1], relay=relay)
    job = admin.submit(models.swelling(values=9000), {**ON, "collect.layers": True})
    pid = agent.held_runner()
    relay.cut()
    os.kill(pid, signal.SIGCONT)
    (path,) = agent.home.glob("agent/spool/*/journal")
    until(lambda: b'"outcome"' in path.read_bytes()[-99:])
    agent.kill()
    first, *rest = journal.intact_records(path)
    path.write_bytes(
        damage(journal.encode({**first.header, "boot": "an earlier one"}) + b"".join(record.raw for record in rest))
    )
    relay.mend()
    agent.start()
    assert outcome(lab, job) == ("succeeded", ["retried", "counted"])
    assert "host rebooted" in admin.job(job).runs[0].attempt_log[0].error.message


@pytest.mark.extended
@pytest.mark.parametrize(
    ("side", "attempts"), [("home/incoming/*", ["counted"]), ("a/agent/spool/*/journal", ["retried", "counted"])]
)
def test_an_upload_that_fails_its_hash_is_fetched_once_more_and_then_is_a_lab_fault(lab, side, attempts):
    lab.serve()
    relay = lab.relay()
    agent = lab.agent("a", relay=relay)
    relay.limit["up"] = 8e6
    job = submit_dump(lab)
    until(lambda: relay.stalled("up") and agent.events("attempt ended"))
    with next(lab.folder.glob(side)).open("r+b") as file:
        file.write(b"rot")
    if "spool" in side:  # the coordinator's copy is still good, so make it ask again
        next(lab.folder.glob("home/incoming/*")).write_bytes(b"")
    relay.mend()
    assert outcome(lab, job) == ("succeeded", attempts)
    assert_dump_is_whole(lab, job)


def test_a_model_that_rots_in_the_store_is_not_the_devices_fault_and_is_restored_by_a_submit(lab):
    admin, agent = lab.serve(), lab.agent("a")
    agent.stop()
    job = admin.submit(models.dense(), {**ON, "repeats": 4})
    stored = lab.server.home / "blobs" / hash_file(Path("dense.onnx"))
    stored.write_bytes(stored.read_bytes()[::-1])
    agent.start()
    assert [(run.error.fault, run.attempts, "submit again" in run.error.message) for run in admin.wait(job).runs] == [
        ("lab", 1, True)
    ] * 4
    assert admin.run("dense.onnx", {**ON, "wait": "0"}).state == "succeeded"


@pytest.mark.extended
def test_a_clients_patience_starts_afresh_with_each_outage(lab, monkeypatch):
    lab.serve()
    lab.agent("a")
    relay = lab.relay()
    enrol(lab.invite("operator", relay), "laptop", False, lab.folder / "laptop/login")
    relay.limit["up"], relay.bytes_per_s = 1e6, 2e6  # the cuts are further apart than the patience
    command = start(
        "run", models.dense(width=1300), *QUICK_FLAGS, "--on", "a", BENCHFLEET_HOME="laptop", BENCHFLEET_PATIENCE="1s"
    )
    for limit in 5e6, float("inf"):
        until(lambda: relay.stalled("up"))
        relay.cut()
        relay.mend()
        relay.limit["up"], relay.bytes_per_s = limit, 2e6
    assert finish(command).stderr.count("trying again") == 2


def test_an_agents_clock_may_step_by_decades(lab):
    Path("clock").mkdir()
    Path("clock/sitecustomize.py").write_text(
        "import itertools, time\nreadings = itertools.cycle([0.0, 4e9, 1e5])\ntime.time = lambda: next(readings)\n"
    )
    admin = lab.serve()
    lab.agent("a", PYTHONPATH=str(Path("clock").absolute()))
    job = admin.submit(models.relu(), {"on": "a", "timing.duration": "300ms"})
    assert outcome(lab, job) == ("succeeded", ["counted"])
    assert 0.3 <= admin.job(job).runs[0].summary.walltime_s < 60
    assert abs(admin.devices()[0].clock_offset_s) > 1e8


@pytest.mark.extended
def test_a_coordinator_restored_from_a_backup_taken_in_mid_run(lab):
    admin, agent = lab.serve(), lab.agent("a", holds=[2])
    early = admin.run(models.dense(), ON)
    job = admin.submit(models.relu(), ON)
    pid = agent.held_runner(2)
    admin.store_backup("backup")
    os.kill(pid, signal.SIGCONT)
    admin.wait(job)
    admin.submit(models.loop(), ON)  # which the backup knows nothing of
    unknown = runner_pid(agent.log, 3)
    lab.server.kill()
    lab.server.home.rename("lost")
    Path("backup").rename(lab.server.home)
    lab.server.start("serving")
    assert outcome(lab, job) == ("succeeded", ["lost", "counted"])
    assert admin.job(early.id) == early
    assert len(admin.jobs()) == 2
    assert not alive(unknown)


def test_a_cancel_wins_over_a_result_that_is_still_on_its_agent(lab):
    admin, relay = lab.serve(), lab.relay()
    agent = lab.agent("a", holds=[1], relay=relay)
    job = admin.submit(models.relu(), ON)
    pid = agent.held_runner()
    relay.limit["up"] = 0
    os.kill(pid, signal.SIGCONT)
    until(lambda: agent.events("attempt ended"))
    admin.cancel(job)
    assert admin.job(job).state == "cancelled"
    relay.mend()
    assert outcome(lab, job) == ("cancelled", ["superseded"])
    assert admin.job(job).runs[0].summary is None


def test_a_cancel_wins_over_a_result_that_has_arrived_but_is_not_committed(lab):
    admin = lab.serve()
    lab.agent("a")
    admin.run(models.relu(), ON)  # which starts the worker
    (worker,) = descendants(lab.server.process.pid)
    pause(worker)
    try:
        job = admin.submit(models.swelling(values=50_000), {**ON, "collect.layers": True})
        until(lambda: list((lab.server.home / "journals").iterdir()))
        admin.cancel(job)
        assert admin.job(job).state == "cancelled"
    finally:
        os.kill(worker, signal.SIGCONT)
    assert outcome(lab, job) == ("cancelled", ["superseded"])
    assert admin.job(job).runs[0].summary is None


def test_a_committed_result_wins_over_a_cancel(lab):
    admin = lab.serve()
    lab.agent("a")
    job = admin.run(models.relu(), ON)
    admin.cancel(job.id)
    assert outcome(lab, job.id) == ("succeeded", ["counted"])
    assert job.runs[0].summary
    assert admin.job(job.id) == job


@pytest.mark.extended
@pytest.mark.parametrize("room", [0, 4 << 20])
def test_a_full_disk_on_the_agent_is_a_lab_fault(small_disk, lab, room):
    admin, disk = lab.serve(settings="quarantine_after = 9"), small_disk(lab.folder / "a", 40)
    lab.agent("a")
    ballast = disks.fill(disk, room)
    job = submit_dump(lab)
    assert outcome(lab, job) == ("failed", ["retried", "retried", "counted"])
    error = admin.job(job).runs[0].error
    assert error.fault == "lab"
    assert ("room for" if room else "No space") in error.message
    ballast.unlink()
    admin.retry(job)
    assert outcome(lab, job)[0] == "succeeded"


@pytest.mark.extended
@pytest.mark.parametrize("room", [0, 4 << 20])
def test_a_full_disk_on_the_coordinator_is_waited_out(small_disk, lab, room):
    disk = small_disk(lab.folder / "home", 40)
    lab.serve()
    agent, laptop = lab.agent("a", holds=[1]), lab.person("laptop", "operator")
    job = submit_dump(lab)
    pid = agent.held_runner()
    ballast = disks.fill(disk, room)
    os.kill(pid, signal.SIGCONT)
    until(lambda: "the coordinator's disk is full" in agent.log.read_text())
    assert laptop.job(job).state == "running"
    with raises("disk_full", LabError):
        laptop.submit(models.dense(width=1100), ON)
    ballast.unlink()
    assert outcome(lab, job) == ("succeeded", ["counted"])
    assert_dump_is_whole(lab, job)


@pytest.mark.extended
def test_a_commit_that_finds_the_disk_full_is_made_later(small_disk, lab):
    disk = small_disk(lab.folder / "home", 40)
    admin, relay = lab.serve(lease="3s"), lab.relay()
    agent = lab.agent("a", holds=[1], relay=relay)
    job = admin.submit(models.relu(), ON)
    pid = agent.held_runner()
    relay.cut()
    ballast = disks.fill(disk)
    until(lambda: lab.server.events("cannot write to the store; waiting for room"))
    os.kill(pid, signal.SIGCONT)
    relay.mend()
    ballast.unlink()
    assert outcome(lab, job) == ("succeeded", ["counted"])
