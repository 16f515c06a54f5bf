"""Real runs that share a host: on two CPU sets, and on stand-in GPUs."""

import csv
import os
import signal
from pathlib import Path

import numpy as np
import pytest

import benchfleet
import gpus
import models
from benchfleet.api import neighbours
from benchfleet_agent.spool import JournalWriter
from benchfleet_protocol.messages import AttemptStatus
from benchfleet_protocol.requests import GetOverview
from benchfleet_runner.faults import NoRoom
from helpers import QUICK, cli, raises, until
from lab import cpu_sets, two_cpus

SHARED = {**QUICK, "isolation": "device"}
TENSORRT = {"engine": "tensorrt", "timing.warmup": "0", "timing.iterations": 2, "isolation": "device", "on": "a"}


def held_runners(agent, count):
    """Waits for the agent's first runners, and returns their process ids by device."""
    pids = [agent.held_runner(number) for number in range(1, count + 1)]
    return {event["device"]: event["pid"] for event in agent.events("runner started") if event["pid"] in pids}


def test_two_runs_overlap_on_their_own_cores_and_a_lone_run_waits_and_says_why(lab):
    admin, agent = lab.serve(), lab.agent("a", config=cpu_sets(), holds=[1, 2])
    shared = admin.submit(models.dense(), {"timing.iterations": 3, "isolation": "device", "on": "a"})
    pids = held_runners(agent, 2)
    assert [os.sched_getaffinity(pids[name]) for name in ("cpu:0", "cpu:1")] == [{cpu} for cpu in two_cpus()]
    assert [device.state for device in admin.devices()] == ["idle", "busy", "busy"]

    bob = lab.person("bob", "operator")
    lone = bob.submit(models.dense(), {**QUICK, "on": "a", "repeats": 2})
    reason = f"a/cpu needs the whole host, and cpu:0 is held by {admin.job(shared).owner}'s job {shared[:8]}"
    queued = bob.job(lone).runs
    assert [run.waiting for run in queued] == [reason, f"{reason}; behind 1 queued run"]
    assert {(run.started_at, run.ended_at) for run in queued} == {(None, None)}
    assert reason in " ".join(cli("show", lone).stdout.split())

    def resume(progress):
        if progress.waiting == [reason]:
            for pid in pids.values():
                os.kill(pid, signal.SIGCONT)
            pids.clear()

    first, second = bob.wait(lone, on_progress=resume).runs
    x, y = gpus.succeeded(admin.job(shared))
    assert max(x.started_at, y.started_at) < min(x.ended_at, y.ended_at)
    assert max(x.ended_at, y.ended_at) <= first.started_at < first.ended_at <= second.started_at
    assert [(run.conditions["neighbours"], run.waiting) for run in (x, y, first)] == [(1, None), (1, None), (0, None)]
    assert [(run.conditions["cpus"], run.conditions["threads"]) for run in (x, y)] == [
        (str(cpu), 1) for cpu in two_cpus()
    ]
    assert "shared with up to 1 other run" in " ".join(cli("show", shared).stdout.split())
    admin.export(shared, "csv", "runs.csv")
    assert [row["neighbours"] for row in csv.DictReader(Path("runs.csv").read_text().splitlines())] == ["1", "1"]
    assert "shared with up to 1 other run" in Path(admin.report(shared).path).read_text()
    lab.assert_sound()


def test_a_selector_means_the_sets_only_for_a_run_that_shares(client):
    gpus.configure(cpu_sets())

    def devices(**values):
        return [name for run in client.dry_run(models.relu(), values).runs for name in run.devices]

    assert devices() == devices(on="kind=cpu") == devices(on="*/cpu", isolation="device") == ["local/cpu"]
    assert devices(isolation="Device") == devices(on="*/cpu:*") == ["local/cpu:0", "local/cpu:1"]
    with raises("invalid_value"):
        devices(isolation="none")
    pairs = client.dry_run_comparison("relu.onnx", None, set_b={"isolation": "device"})
    assert {name for run in pairs.runs for name in run.devices} == {"local/cpu:0", "local/cpu:1"}


@pytest.mark.extended
@pytest.mark.parametrize("mishap", ["crash", "cancel", "dump"])
def test_one_runs_mishap_leaves_its_neighbours_result_whole(lab, mishap):
    admin, agent = lab.serve(), lab.agent("a", config=cpu_sets() + 'spool_size = "8MB"', holds=[1, 2])
    sound = admin.submit(models.dense(), {**SHARED, "on": "a/cpu:0", "collect.layers": True})
    model = models.swelling(values=4_000_000) if mishap == "dump" else "dense.onnx"
    other = admin.submit(model, {**SHARED, "on": "a/cpu:1", "collect.layers": True})
    pids = held_runners(agent, 2)
    if mishap == "cancel":
        admin.cancel(other)
    else:
        os.kill(pids["cpu:1"], signal.SIGKILL if mishap == "crash" else signal.SIGCONT)
    assert not admin.wait(other).ok
    until(lambda: admin.devices("a/cpu:1")[0].state == "idle")
    os.kill(pids["cpu:0"], signal.SIGCONT)
    run = gpus.succeeded(admin.wait(sound))
    assert run.attempts == 1
    product = admin.inputs(run.id)["x"] @ models.dense_weights()
    np.testing.assert_allclose(admin.tensors(run.id)["y"], np.tanh(product.clip(0)), atol=1e-5)
    lab.assert_sound()


def test_runs_that_share_a_host_share_its_disk(monkeypatch):
    journal = JournalWriter(Path("spool"), AttemptStatus("0" * 8, "cpu:0"), 1 << 30)
    journal.create()
    monkeypatch.setattr("shutil.disk_usage", lambda _: type("Usage", (), {"free": 10_000}))
    journal.measure_room(shares=3)
    journal.append(bytes(3000))
    with pytest.raises(NoRoom, match="each of 3 runs"):
        journal.append(b"1")


def slow_builds(count):
    """Returns the config of an agent with like GPUs, whose builds last until the file `built` exists."""
    return gpus.simulated(gpus=",".join(["A"] * count), mig=1, build_until=Path("built").absolute())


def phases(lab):
    return sorted(run["phase"] for run in lab.ask(GetOverview())["active"])


@pytest.mark.extended
def test_four_gpus_fetch_a_model_once_and_build_its_engine_once(lab):
    admin, _ = lab.serve(), lab.agent("a", config=slow_builds(4))
    id = admin.submit(models.dense(width=512), TENSORRT)
    until(lambda: phases(lab) == ["build_wait"] * 3 + ["load"])
    Path("built").touch()
    runs = gpus.succeeded(admin.wait(id))
    assert sum("build_s" in run.metrics for run in runs) == 1
    assert {(run.attempts, run.conditions["neighbours"]) for run in runs} == {(1, 3)}
    assert 1 <= lab.ask(GetOverview())["moved_bytes"]["out"] / Path("dense.onnx").stat().st_size < 1.5


@pytest.mark.extended
def test_waiting_for_a_build_that_is_cancelled_costs_a_run_none_of_its_time_limit(lab):
    admin, _ = lab.serve(), lab.agent("a", config=slow_builds(2))
    first = admin.submit(models.dense(), {**TENSORRT, "on": "a/cuda:0"})
    until(lambda: Path("built.begun").exists())
    second = admin.submit("dense.onnx", {**TENSORRT, "on": "a/cuda:1", "timing.build_timeout": "8s"})
    until(lambda: "build_wait" in phases(lab))
    with pytest.raises(benchfleet.WaitTimeout):  # longer than its limit
        admin.wait(second, timeout="8s")
    admin.cancel(first)
    Path("built").touch()
    assert gpus.succeeded(admin.wait(second)).attempts == 1


@pytest.mark.extended
def test_doctor_measures_what_neighbours_cost(client):
    gpus.configure(cpu_sets())
    health = client.doctor(neighbours=True, pairs=2, margin="50%")
    (cost,) = health.neighbours
    assert (cost.device, cost.beside, cost.pairs, cost.margin) == ("local/cpu:0", ["cpu:1"], 2, 0.5)
    jobs = [client.job(job.id) for job in client.jobs(name="doctor")]
    timed = [run for job in jobs if "isolation" in job.spec for run in job.runs if run.summary]
    alone, beside = (
        [run.summary.latency_ms.median for run in timed if run.conditions["neighbours"] == n] for n in (0, 1)
    )
    assert cost.ratio == pytest.approx((np.prod(beside) / np.prod(alone)) ** (1 / 2))
    assert not [job for job in jobs if job.state in ("queued", "running")]
    (finding,) = [finding for finding in health.devices[1].findings if finding.check == "neighbours"]
    assert (finding.level == "ok") == (cost.verdict == "pass") == ("is safe" in finding.message)


@pytest.mark.extended
def test_doctor_gives_way_to_a_run_that_waits_for_its_load(lab, monkeypatch):
    admin, _ = lab.serve(), lab.agent("a", config=cpu_sets())
    bob, submit, urgent = lab.person("bob", "operator"), neighbours._Experiment._submit, []

    def submit_after_bob(experiment, devices, timing, isolation):
        if (timing, isolation) == (neighbours.TIMED, "device"):
            urgent.append(bob.submit(models.relu(), {**QUICK, "on": "a", "priority": 200}))
        return submit(experiment, devices, timing, isolation)

    monkeypatch.setattr(neighbours._Experiment, "_submit", submit_after_bob)
    monkeypatch.setattr(neighbours, "PATIENCE_S", 0)
    with raises("conflict") as caught:
        admin.doctor("a", neighbours=True)
    assert "kept free for bob's job" in str(caught.value)
    assert bob.wait(urgent[0], timeout="1m").ok


def test_neighbours_cannot_be_measured_on_one_device(client):
    with raises("no_effect"):
        client.doctor(margin="5%")
    with raises("not_found"):
        client.doctor(neighbours=True, model="missing.onnx")
    assert not client.jobs()
    with raises("no_device"):
        client.doctor(neighbours=True)
