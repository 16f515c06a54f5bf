"""A full disk loses no result, and can always be cleaned."""

import os
import signal
import sqlite3
from pathlib import Path

import numpy as np
import pytest
from fresh import check, gc, jobs, run

import disks
import models
from benchfleet import LabError
from helpers import QUICK, raises, until

pytestmark = pytest.mark.extended

HOME = Path("home")
ON = {**QUICK, "on": "a"}
DUMP = {**ON, "collect.layers": True}
LOCAL_DUMP = {**QUICK, "collect.layers": True}


def dump(mebibytes):
    return models.swelling(f"{mebibytes}.onnx", mebibytes << 18)


def waiting(client, job):
    """Waits until the job has a reason to wait."""

    def stop(progress):
        if progress.waiting:
            raise StopIteration(" ".join(progress.waiting))

    with pytest.raises(StopIteration) as stopped:
        client.wait(job, stop)
    return stopped.value.value


def size_of_home():
    return sum(path.stat().st_size for path in HOME.rglob("*") if path.is_file())


def test_a_journal_that_does_not_fit_waits_says_why_holds_up_no_other_and_comes_after_gc(small_disk, lab):
    small_disk(HOME.absolute(), 20)
    admin = lab.serve()
    lab.agent("a")
    lab.agent("b")
    old, new = admin.run(dump(10), DUMP), admin.submit(dump(10), DUMP)
    assert "a/cpu has its result, but the coordinator's disk is full" in waiting(admin, new)
    assert admin.run(dump(1), {**DUMP, "on": "b"}).state == "succeeded"
    assert disks.free(HOME) > 1 << 20
    assert gc(dumps_older_than=0, delete=True).bytes > 10 << 20
    assert admin.wait(new).runs[0].attempts == 1
    assert admin.tensors(new)["wide"].size == 10 << 18
    assert list(admin.tensors(old.id)) == ["y"]
    lab.assert_sound()


def test_a_journal_that_can_never_fit_or_is_cancelled_does_not_keep_its_device(small_disk, lab):
    small_disk(HOME.absolute(), 20)
    admin = lab.serve(settings="quarantine_after = 1")
    lab.agent("a")
    assert "more than the coordinator's whole disk" in admin.run(dump(25), DUMP).runs[0].error.message
    disks.fill(HOME, but=5 << 20)
    waiting(admin, job := admin.submit(dump(10), DUMP))
    admin.cancel(job)
    assert admin.run(models.relu(), ON).state == "succeeded"
    lab.assert_sound()


def test_a_model_that_does_not_fit_is_refused_before_it_is_sent(small_disk, lab):
    small_disk(HOME.absolute(), 10)
    admin = lab.serve()
    lab.agent("a")
    with raises("disk_full", LabError) as caught:
        admin.submit(models.dense(width=1900), ON)
    assert "13.8 MiB more" in str(caught.value)
    assert list((HOME / "incoming").iterdir()) == []


@pytest.mark.parametrize("age", ["dumps_older_than", "older_than"])
@pytest.mark.parametrize("coordinator", ["stuck", "restarted", "none"])
def test_gc_works_on_a_disk_that_something_else_has_filled(small_disk, lab, coordinator, age):
    small_disk(HOME.absolute(), 40)
    admin, agent = lab.serve(), lab.agent("a", holds=[2])
    admin.run(dump(10), DUMP)
    job = admin.submit(models.relu(), ON)
    pid = agent.held_runner(2)
    if coordinator != "stuck":
        lab.server.stop()
    disks.fill(HOME)
    if coordinator == "restarted":
        lab.server.start("serving")
    os.kill(pid, signal.SIGCONT)
    if coordinator == "stuck":
        assert "cannot write to its store" in waiting(admin, job)
    assert len(jobs()) == 2
    assert gc(**{age: 0}).bytes > 10 << 20
    assert gc(**{age: 0}, delete=True).bytes > 10 << 20
    assert disks.free(HOME) > 7 << 20
    assert (HOME / "reserve").stat().st_size > 1 << 20
    if coordinator == "none":
        lab.server.start("serving")
    until(lambda: len(agent.events("attempt ended")) == 2)
    lab.assert_sound()


def test_reading_leaves_gc_its_share_of_the_reserve(small_disk):
    small_disk(HOME.absolute(), 40)
    run(dump(10), LOCAL_DUMP)
    for _ in range(4):
        disks.fill(HOME)
        jobs()
    disks.fill(HOME)
    with raises("disk_full", LabError) as caught:
        jobs()
    assert "its disk is full" in str(caught.value)
    assert gc(dumps_older_than=0, delete=True).bytes > 9 << 20


@pytest.mark.parametrize(("layers", "status"), [(8, 0), (2, 6)], ids=["room in the dumps", "not even there"])
def test_a_journal_whose_rest_is_larger_than_the_reserve(small_disk, client, layers, status):
    small_disk(HOME.absolute(), 40)
    nodes = [models.node("Neg", [f"t{at}"], [f"t{at + 1}"]) for at in range(layers)]
    model = models.save(models.graph(nodes, [models.port("t0", shape=[1 << 19])], [models.port(f"t{layers}")]))
    run(model, LOCAL_DUMP)
    disks.fill(HOME)
    gc(dumps_older_than=0, delete=True, status=status)
    left = client.tensors("last")
    assert len(left) == (layers if status else 1)
    assert np.array_equal(left[f"t{layers}"], client.inputs("last")["t0"])
    assert client.store_check().ok


def test_a_gc_that_frees_nothing_takes_the_reserve_back_for_the_next(small_disk):
    small_disk(HOME.absolute(), 40)
    run(dump(10), LOCAL_DUMP)
    for _ in range(2):
        disks.fill(HOME)
        assert gc(delete=True).jobs == []
    disks.fill(HOME)
    assert gc(dumps_older_than=0, delete=True).bytes > 9 << 20


def test_without_a_reserve_gc_says_so_and_a_deleted_index_is_saved_elsewhere(small_disk, lab, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(Path().absolute()))
    small_disk(HOME.absolute(), 40)
    admin, agent = lab.serve(), lab.agent("a", holds=[1])
    job = admin.submit(models.relu(), ON)
    pid = agent.held_runner()
    (HOME / "reserve").unlink()
    disks.fill(HOME)
    os.kill(pid, signal.SIGCONT)
    until(lambda: disks.fill(HOME) and lab.server.events("cannot write to the store; waiting for room"))
    with raises("disk_full", LabError) as caught:
        gc(delete=True)
    assert "by hand" in str(caught.value)
    (HOME / "store.db").unlink()
    assert lab.server.process.wait(60) == 6
    assert "there is a copy at" in lab.server.log.read_text()
    assert sqlite3.connect(next(Path().glob("benchfleet-index-*/store.db"))).execute(
        "SELECT id FROM jobs"
    ).fetchall() == [(job,)]


def test_what_came_of_a_lost_attempt_goes_with_the_dumps(lab):
    admin, agent = lab.serve(lease="2s"), lab.agent("a", holds=[1])
    job = admin.submit(models.relu(), {**ON, "wait": "0"})
    until(lambda: list((HOME / "incoming").iterdir()))
    agent.kill()
    attempt = admin.wait(job).runs[0].attempt_log[0].id
    assert gc(delete=True).files == []
    assert gc(dumps_older_than=0, delete=True).files == [f"incoming/{attempt}"]


def test_a_local_dump_needs_room_only_once_and_one_that_does_not_fit_leaves_nothing(small_disk, client):
    small_disk(HOME.absolute(), 40)
    assert "room for" in run(dump(50), LOCAL_DUMP, status=6).runs[0].error.message
    assert disks.free(HOME) > 36 << 20
    run(dump(26), LOCAL_DUMP)
    assert np.array_equal(client.tensors("last")["wide"], np.repeat(client.inputs("last")["x"], 26 << 18))
    run(models.relu(), QUICK)
    disks.fill(HOME)
    with raises("disk_full", LabError) as caught:
        run(models.dense(), QUICK)
    assert "store gc" in str(caught.value)
    assert check().ok


@pytest.mark.parametrize("index", ["new", "without auto_vacuum"])
def test_gc_reports_what_the_disk_gained_from_small_journals(index):
    HOME.mkdir()
    if index != "new":
        sqlite3.connect(HOME / "store.db").executescript("CREATE TABLE t (x); DROP TABLE t").connection.close()
    (HOME / "agent.toml").write_text('programs.head = "head"')
    Path("s.toml").write_text(
        'engine="command"\nrepeats=20\n[options]\nprogram="head"\nargs=["-c","25000","/dev/zero"]'
    )
    run("s.toml")
    before, claimed = size_of_home(), gc(older_than=0, delete=True).bytes
    assert claimed > 20 * 25_000
    assert before - size_of_home() == pytest.approx(claimed, abs=8192)


def test_gc_counts_no_file_that_is_gone_or_has_another_name_and_names_a_job_that_it_had_to_leave(client):
    dumped = [client.run(dump(size), LOCAL_DUMP) for size in (1, 2, 3)]
    client.close()
    gone, linked, cut = sorted((HOME / "journals").iterdir(), key=lambda path: path.stat().st_size)
    gone.unlink()
    os.link(linked, "snapshot")
    os.truncate(cut, 5 << 19)
    trimmed = gc(dumps_older_than=0, delete=True, status=6)
    assert [job.id for job in trimmed.jobs] == [dumped[1].id]
    assert trimmed.bytes < 1 << 16
    assert f"job {dumped[2].id[:8]} was left" in trimmed.problems[0]
    assert gc(older_than=0, delete=True).bytes == pytest.approx(5 << 19, abs=1 << 16)
