"""Comparisons whose launches get their length from pilot runs."""

import os
import signal

import pytest

import benchfleet
import models
from helpers import log_events

ONE_THREAD = {"options.threads": 1, "timing.warmup": "0"}
ANY_VERDICT = {"pairs": 2, "inconclusive": "pass", "margin": "100000%"}


def slow():
    """A model that takes long enough to leave short traces."""
    return models.relu("slow.onnx", shape=(1, 200_000))


def lengths(job):
    return {(run.conditions["timing"]["duration_s"], run.conditions["timing"]["iterations"]) for run in job.runs}


def launches(log="home/embedded.log"):
    return len(log_events(log, "attempt started"))


def test_both_sides_get_one_short_length_and_the_pilots_stay_out_of_sight(client):
    seen = []
    found = client.compare(slow(), "slow.onnx", ONE_THREAD, on_progress=seen.append, **ANY_VERDICT)
    job = client.job(found.id)
    ((duration_s, iterations),) = lengths(job)
    assert (0.25 <= duration_s <= 1 or duration_s == 3) and iterations == 10  # 3 if this machine is very busy
    assert all(run.summary.walltime_s == pytest.approx(duration_s, abs=0.2) for run in job.runs)
    assert (launches(), len(job.runs), len(found.cells[0].runs), job.counts) == (6, 4, 4, {"succeeded": 4})
    assert all(progress.state == "running" for progress in seen if progress.active)
    assert {sum(progress.counts.values()) for progress in seen} == {4}
    assert not any("pair_limit" in run.conditions for run in job.runs)  # since `pairs` was given

    client.export(job, "bundle", "job.bundle")
    assert client.store_check().ok
    with benchfleet.connect("other") as other:
        assert [run.id for run in other.import_results("job.bundle").runs] == [run.id for run in job.runs]


@pytest.mark.parametrize(
    ("options", "has_pilots"),
    [
        ({}, True),
        ({"metric": "p99"}, True),
        ({"values": {"timing.duration": "3s"}}, False),
        ({"set_b": {"timing.iterations": 10, "timing.duration": "3s"}}, False),
        ({"values": {"timing.rate": 100}}, False),
        ({"values": {"expect.power_w.max": 10}}, False),
        ({"metric": "peak_memory_mib"}, False),
    ],
)
def test_a_length_that_was_set_or_that_matters_is_kept(client, options, has_pilots):
    plan = client.dry_run_comparison(models.relu(), "relu.onnx", **options)
    assert len(plan.runs) == 10
    assert (plan.estimate_s < 30) == has_pilots


def test_a_model_that_fails_in_its_pilot_is_reported_by_its_runs(client):
    found = client.compare(models.swelling(), "swelling.onnx", ONE_THREAD, pairs=2)
    assert found.exit_status == 1
    assert client.job(found.id).counts == {"failed": 4}


@pytest.mark.extended
def test_a_detached_comparison_keeps_its_length_through_a_restart(lab):
    admin = lab.serve()
    agent = lab.agent("a", holds=[1, 4])
    id = admin.submit_comparison(slow(), "slow.onnx", ONE_THREAD | {"on": "a"}, margin="100000%")
    pilot = agent.held_runner(1)  # the first pilot, so the submit did not wait for it
    assert admin.job(id).counts == {"queued": 10}
    os.kill(pilot, signal.SIGCONT)
    second = agent.held_runner(4)
    lab.server.kill()
    lab.server.start("serving")
    os.kill(second, signal.SIGCONT)
    job = admin.wait(id)
    ((duration_s, _),) = lengths(job)
    assert job.state == "succeeded"
    assert {run.conditions["pair_limit"] > 40 for run in job.runs} == {duration_s < 3}
