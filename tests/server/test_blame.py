"""Only a device's own fault counts against it, and a journal that the coordinator cannot read is not lost."""

import os
import signal
from pathlib import Path

import pytest

import disks
import models
from benchfleet.report.jobs import job_view
from benchfleet.report.listings import logs_text
from benchfleet.report.show import show_view
from benchfleet.report.text import render
from helpers import QUICK, descendants, finish, start, until

pytestmark = pytest.mark.extended

ON = {**QUICK, "on": "a"}

# In a worker, does what the file `trouble` says to imports, and to the journals of jobs called "bad".
TROUBLE = """
import os, sys, time
if "benchfleet.server.ingest.worker" in open("/proc/self/cmdline").read():
    from benchfleet_protocol.journal import Journal
    whole = Journal.open
    def troubled(source):
        journal, order = whole(source), os.path.join(os.path.dirname(__file__), "trouble")
        first = journal.entries[0].header
        if os.path.exists(order) and (first.get("imported") or first["origin"]["job"]["name"] == "bad"):
            open(order + ".met", "w").close()
            exec(open(order).read())
        return journal
    Journal.open = staticmethod(troubled)
"""
DIE = "print('out of luck', file=sys.stderr); os._exit(9)"


@pytest.fixture
def trouble(monkeypatch):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(TROUBLE)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(Path("site").absolute()), os.environ.get("PYTHONPATH", "")]))
    return Path("site/trouble")


def runners_started(agent):
    return len(agent.events("runner started"))


def test_a_worker_that_is_killed_costs_nothing(lab, trouble):
    admin, agent = lab.serve(settings="quarantine_after = 1"), lab.agent("a")
    trouble.write_text("time.sleep(99)")
    job = admin.submit(models.relu(), {**ON, "name": "bad"})
    until(trouble.with_suffix(".met").exists)
    trouble.unlink()
    for pid in descendants(lab.server.process.pid):
        os.kill(pid, signal.SIGKILL)
    assert (admin.wait(job).state, runners_started(agent)) == ("succeeded", 1)
    until(lambda: lab.state("a") == "idle")


@pytest.mark.parametrize(
    ("order", "message", "logged"),
    [
        (DIE, "its worker died (it exited with 9)", "out of luck"),
        ("raise ZeroDivisionError('our bug')", "ZeroDivisionError: our bug", "in troubled"),
        ("raise OSError(24, 'Too many open files')", "Too many open files", "in troubled"),
        ("time.sleep(99)", "it took over 3 s", "worker failed"),
    ],
    ids=["death", "bug", "no descriptors", "time limit"],
)
def test_a_journal_that_cannot_be_read_is_kept_and_read_again(lab, trouble, order, message, logged):
    admin, agent = lab.serve(settings='quarantine_after = 1\ninterpret_timeout = "3s"'), lab.agent("a")
    trouble.write_text(order)
    first, second = (admin.run(models.relu(), {**ON, "name": "bad"}).runs[0] for _ in range(2))
    assert first.error.fault == "lab"
    assert message in first.error.message
    until(lambda: lab.state("a") == "idle" and logged in lab.server.log.read_text())
    trouble.unlink()
    admin.retry(first.job)
    retried = admin.wait(first.job)
    assert retried.ok
    assert retried.runs[0].summary.iterations == 3
    assert first.started_at < retried.runs[0].ended_at < first.ended_at  # the journal's, and not that of giving it up
    lab.server.stop()
    lab.server.start("serving")
    until(lambda: admin.job(second.job).state == "succeeded")
    assert runners_started(agent) == 2
    assert admin.store_check().ok


def test_a_slow_journal_holds_up_no_other_and_a_worker_may_print(lab, trouble):
    admin = lab.serve()
    lab.agent("a")
    lab.agent("b")
    trouble.write_text("print('noise')\nwhile os.path.exists(order): time.sleep(0.05)")
    slow = admin.submit(models.relu(), {**ON, "name": "bad"})
    until(trouble.with_suffix(".met").exists)
    assert admin.run(models.relu(), {**QUICK, "on": "b"}).state == "succeeded"
    assert admin.job(slow).state == "running"
    trouble.unlink()
    assert admin.wait(slow).runs[0].attempts == 1
    assert admin.job(slow).state == "succeeded"
    until(lambda: "noise" in lab.server.log.read_text())


def test_a_journal_whose_job_is_collected_while_it_is_read_is_not_left_behind(lab, trouble):
    admin, agent = lab.serve(), lab.agent("a")
    trouble.write_text("while os.path.exists(order): time.sleep(0.05)")
    job = admin.submit(models.dense(), {**ON, "name": "bad", "collect.layers": True, "dims.batch": 500})
    until(trouble.with_suffix(".met").exists)
    admin.cancel(job)
    assert [collected.id for collected in admin.store_gc(older_than="0", delete=True).jobs] == [job]
    trouble.unlink()
    until(lambda: agent.events("result refused and kept"))
    assert list(Path("home/journals").iterdir()) == []


def test_a_slow_import_holds_up_no_submit_or_cancel(lab, trouble):
    admin = lab.serve()
    lab.agent("a")
    trouble.write_text("while os.path.exists(order): time.sleep(0.05)")
    Path("bad.json").write_text('{"per_layer_info": [{"name": "conv", "index": 0, "time_ms": 1.5}]}')
    importing = start("import", "bad.json")
    until(trouble.with_suffix(".met").exists)
    admin.cancel(job := admin.submit(models.loop(), ON))
    assert admin.job(job).state == "cancelled"
    trouble.unlink()
    finish(importing)


def test_a_journal_that_the_coordinator_loses_before_it_is_read_is_sent_again(lab, trouble):
    admin, agent = lab.serve(settings="quarantine_after = 1"), lab.agent("a")
    trouble.write_text("os.remove(order); os.truncate(source, 999)")
    job = admin.run(models.swelling(values=50_000), {**ON, "name": "bad", "collect.layers": True})
    assert (job.state, runners_started(agent), admin.tensors(job.id)["wide"].size) == ("succeeded", 1, 50_000)


@pytest.mark.parametrize("what", ["model", "dump", "program"])
def test_a_job_too_large_for_an_agents_disk_fails_alone_or_goes_elsewhere(small_disk, lab, what):
    admin = lab.serve(settings="quarantine_after = 1")
    small_disk(lab.folder / "a", 10)
    lab.agent("a", config='programs.sh = "sh"')
    model, values = {
        "model": (models.dense(width=1900), QUICK),
        "dump": (models.swelling(values=4_000_000), {**QUICK, "collect.layers": True}),
        "program": (
            {"engine": "command"},
            {"options": {"program": "sh", "args": ["-c", "head -c 7000000 /dev/zero > out"], "outputs": ["out"]}},
        ),
    }[what]
    error = admin.run(model, {**values, "on": "a"}).runs[0].error
    assert error.fault == "lab"
    assert "room for" in error.message or "No space" in error.message
    assert admin.run(models.relu(), {**ON, "wait": "0"}).state == "succeeded"
    assert disks.free(lab.folder / "a") > 9 << 20
    assert sum(path.stat().st_size for path in Path("home/journals").iterdir()) < 1 << 20

    lab.agent("b", config='programs.sh = "sh"')
    assert admin.run(model, {**values, "on": "all", "pick": "any"}).runs[0].device == "b/cpu"


def test_a_disk_too_full_for_any_job_is_the_devices_fault(small_disk, lab):
    admin = lab.serve()
    small_disk(lab.folder / "a", 10)
    lab.agent("a")
    disks.fill(lab.folder / "a", but=100_000)
    assert "the agent's disk is full" in admin.run(models.dense(width=500), ON).runs[0].error.message
    assert lab.state("a") == "quarantined"


def test_an_agent_that_is_shut_down_is_not_blamed(lab):
    admin, agent = lab.serve(settings="quarantine_after = 1"), lab.agent("a", holds=[1])
    job = admin.submit(models.relu(), {**ON, "wait": "30s"})
    agent.held_runner()
    agent.stop()
    agent.start()
    assert [attempt.state for attempt in admin.wait(job).runs[0].attempt_log] == ["retried", "counted"]


def test_a_model_cut_short_under_the_runner_is_not_the_jobs_fault(lab):
    admin, agent = lab.serve(), lab.agent("a", holds=[1])
    job = admin.submit(models.dense(), ON)
    pid = agent.held_runner()
    os.truncate(next(agent.home.glob("agent/cache/*")), 99)
    os.kill(pid, signal.SIGCONT)
    (run,) = admin.wait(job).runs
    assert run.state == "succeeded"
    assert "cut short on the agent" in run.attempt_log[0].error.message


def test_a_failed_run_shows_its_lost_attempt_everywhere(lab):
    admin, agent = lab.serve(lease="2s"), lab.agent("a", holds=[1])
    job = admin.submit(models.relu(), {**ON, "wait": "0"})
    agent.held_runner()
    agent.kill()
    run = admin.wait(job).runs[0].id
    outputs = [render(show_view(admin.show(id), group_by=None, best=None, each_run=False)) for id in (run, job)]
    outputs.append(logs_text(admin.job_logs(job)))
    files = admin.report(job), admin.export(job, "markdown", "job.md"), admin.export(job, "junit", "job.xml")
    for text in [*outputs, *(Path(file.path).read_text() for file in files)]:
        assert "was not heard from" in " ".join(text.split())


def test_a_failed_run_shows_its_warnings(client):
    nodes = [models.node("Concat", ["x", "z"], ["y"], axis=0)]
    tensors = [models.port("x", shape=[1, 4]), models.port("z", shape=[1, "width"])], [models.port("y")]
    job = client.run(models.save(models.graph(nodes, *tensors)), QUICK)
    assert job.exit_status == 1
    shown = render(job_view(job))
    assert "job fault" in shown
    assert "dim_defaulted" in shown
