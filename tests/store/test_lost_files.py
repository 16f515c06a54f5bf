"""What can be had of a store that has lost its index or a journal, or that cannot be written."""

import contextlib
import hashlib
import json
import os
import shutil
import signal
import sqlite3
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest
from fresh import backup, check, gc, jobs, rebuild, run, stored

import benchfleet
import disks
import models
from benchfleet import LabError
from benchfleet.report.history import history_view
from benchfleet.report.jobs import job_view
from benchfleet.report.listings import logs_text
from benchfleet.report.show import show_view
from benchfleet.report.text import render
from benchfleet.store.journals import EMPTY
from benchfleet_protocol import journal
from helpers import QUICK, ROOT, cli, needed, needed_package, raises, until
from helpers import journal_of as journal_of_attempt

pytestmark = pytest.mark.extended

HOME, INDEX = Path("home"), Path("home/store.db")
LARGE = {**QUICK, "collect.layers": True, "dims.batch": 500}  # too large for a row of the index


def journal_of(run):
    return next(path for path in HOME.glob("journals/[0-9a-f]*") if run.id.encode() in path.read_bytes())


def age_files():
    for path in HOME.glob("[bj]*s/*"):
        os.utime(path, (1e9, 1e9))


@pytest.mark.parametrize("loss", ["deleted", "emptied", "overwritten"])
def test_a_lost_index_is_noticed_spared_by_gc_and_rebuilt(loss):
    job = run(models.dense(), {**LARGE, "name": "nightly", "tags.v": "7", "repeats": 2}, sweep={"seed": [1, 2]})
    age_files()
    files = sorted(HOME.glob("[bj]*s/*"))
    if loss == "deleted":
        INDEX.unlink()
    else:
        INDEX.write_bytes(b"junk" * 999 if loss == "overwritten" else b"")
    if loss == "overwritten":
        with raises("damaged", LabError) as caught:
            check()
        assert "store rebuild" in str(caught.value)
    else:
        assert "store rebuild" in " ".join(check(status=6).problems)
        notes = []
        jobs(notes.append)
        assert "store check" in " ".join(notes)
        assert gc(older_than=0, delete=True).unknown_journals == 4
        assert backup("backup").files == len(files)
    assert sorted(HOME.glob("[bj]*s/*")) == files

    assert [(each.id, each.name, each.runs) for each in rebuild().jobs] == [(job.id, "nightly", 4)]
    rebuilt = stored(job.id)
    assert replace(rebuilt, tags=job.tags) == job
    assert rebuilt.tags == {"v": "7", "recovered": "4 of 4 runs"}
    assert check().ok
    assert rebuild().journals == 0
    with benchfleet.connect() as client:
        assert client.diff(job.runs[0], job.runs[1]).ok


def test_a_job_that_comes_back_in_part_says_so_and_takes_its_place_by_age():
    old = run(models.dense(), {**QUICK, "collect.layers": True}, sweep={"dims.batch": [1, 500, 600]})
    INDEX.unlink()
    new = run(models.relu(), QUICK)
    journal_of(old.runs[2]).rename("late")
    rebuild()
    assert [job.id for job in jobs()] == [new.id, old.id]
    assert [run for run in stored(old.id).runs if run.summary] == old.runs[1:2]
    assert stored(old.id).counts == {"succeeded": 1, "failed": 2}
    with benchfleet.connect() as client:
        assert "1 of 3 runs" in render(job_view(client.show(old)))
        client.retry(old)
        retried = client.wait(old)
        assert retried.exit_status == 6
        assert "lost with the index" in render(job_view(retried))
        client.report(old)
        client.export(old, "junit", "junit.xml")
        assert render(history_view(client.history("dense").series))
        assert logs_text(client.job_logs(old))
    Path("late").rename(HOME / "journals" / hashlib.sha256(Path("late").read_bytes()).hexdigest())
    rebuild()
    assert stored(old.id).runs[1:] == old.runs[1:]
    assert stored(old.id).counts == {"succeeded": 2, "failed": 1}


def test_a_comparison_an_import_and_a_trimmed_journal_are_rebuilt():
    Path("results.json").write_text('{"per_layer_info": [{"name": "conv", "index": 0, "time_ms": 1.5}]}')
    with benchfleet.connect() as client:
        values = {**QUICK, "dims.batch": 2000}
        compared = client.compare(models.dense(), "dense.onnx", values, pairs=2, margin="1000000%", inconclusive="pass")
        imported, dumped = client.import_results("results.json"), client.run("dense.onnx", LARGE)
    assert (compared.ok, imported.ok, dumped.ok) == (True, True, True)
    gc(dumps_older_than=0, delete=True)
    INDEX.unlink()
    rebuild()
    with benchfleet.connect() as client:
        assert client.compare(compared.id) == compared
    assert (stored(imported.id).runs, stored(dumped.id).runs) == (imported.runs, dumped.runs)

    journal_of(stored(compared.id).runs[0]).unlink()
    INDEX.unlink()
    rebuild()
    with benchfleet.connect() as client:
        assert client.compare(compared.id).exit_status == 6
        assert render(show_view(client.show(compared.id), group_by=None, best=None, each_run=False))
        client.report(compared.id)


def test_journals_that_name_no_job_come_back_in_one_and_different_ones_are_not_repeats():
    job = run(models.dense(), {**LARGE, "repeats": 2}, sweep={"seed": [1, 2]})
    for path in list(HOME.glob("journals/*")):
        first, *rest = journal.intact_records(path)
        del first.header["origin"]
        data = journal.encode(first.header) + b"".join(record.raw for record in rest)
        path.unlink()
        path.with_name(hashlib.sha256(data).hexdigest()).write_bytes(data)
    INDEX.unlink()
    (listed,) = rebuild().jobs
    recovered = stored(listed.id)
    assert recovered.name == "recovered"
    assert [len(cell.runs) for cell in recovered.cells] == [2, 2]
    assert {run.summary for run in recovered.runs} == {run.summary for run in job.runs}


@pytest.fixture
def released_home():
    with tarfile.open(ROOT / "tests/released/1/home.tar.gz") as archive:
        for member in archive:
            Path(member.name).parent.mkdir(parents=True, exist_ok=True)
            Path(member.name).write_bytes(archive.extractfile(member).read())


def test_a_released_stores_journals_are_recovered(released_home):
    long, files = stored("long").runs[0], len(list(HOME.glob("journals/*")))
    INDEX.unlink()
    (listed,) = rebuild().jobs
    assert listed.runs == files
    assert long.summary in [run.summary for run in stored(listed.id).runs]


def test_an_index_that_is_damaged_is_kept_aside_and_gives_up_its_small_journals():
    small = run(models.relu(), QUICK)
    with contextlib.closing(sqlite3.connect(INDEX)) as db:
        (page,) = db.execute("SELECT rootpage FROM sqlite_master WHERE name = 'runs'").fetchone()
    with INDEX.open("r+b") as file:
        file.seek(4096 * (page - 1))
        file.write(bytes(4096))
    assert "store rebuild" in " ".join(check(status=6).problems)
    with benchfleet.connect() as client, raises("damaged", LabError) as caught:
        client.show(small.id)
    assert "store rebuild" in str(caught.value)
    assert Path(rebuild().damaged_index).exists()
    assert stored(small.id).runs == small.runs


def test_a_damaged_unknown_journal_is_named_and_left_and_other_peoples_files_are_no_concern():
    job = run(models.dense(), LARGE)
    strangers = [HOME / folder / name for folder in ("journals", "blobs", "incoming") for name in (".DS_Store", "x")]
    for path in strangers:
        path.mkdir() if path.name == "x" else path.write_text("not ours")
    age_files()
    assert check().ok
    gc(delete=True)
    os.truncate(cut := journal_of(job.runs[0]), 5000)
    INDEX.unlink()
    assert f"{cut.name} does not match its hash" in rebuild(status=6).problems[0]
    assert all(path.exists() for path in [cut, *strangers])


def test_an_index_that_is_deleted_under_a_coordinator_is_written_back(lab):
    admin = lab.serve()
    lab.agent("a")
    job = admin.run(models.relu(), {**QUICK, "on": "a"})
    INDEX.unlink()
    assert lab.server.process.wait(60) == 6
    lab.server.start("serving")
    assert admin.job(job.id) == job
    assert until(lambda: lab.state("a") == "idle")


def test_an_older_index_is_brought_up_to_date_while_it_serves(lab):
    first = run(models.dense(), LARGE)
    shutil.copy(INDEX, "older.db")
    second = run("dense.onnx", LARGE)
    shutil.copy("older.db", INDEX)
    admin = lab.serve()
    assert [job.id for job in rebuild().jobs] == [second.id]
    assert admin.job(first.id) == first
    assert admin.job(second.id).runs == second.runs


def test_an_index_from_before_a_gc_finds_its_trimmed_journal():
    job = run(models.dense(), LARGE)
    shutil.copy(INDEX, "older.db")
    gc(dumps_older_than=0, delete=True)
    shutil.copy("older.db", INDEX)
    gc(delete=True)
    rebuild()
    assert check().ok
    assert stored(job.id) == job


@pytest.mark.parametrize("committed", ["a row", "a file", "empty", "none"])
def test_a_journal_that_a_crash_left_uncommitted_goes_with_its_job(client, committed):
    job = client.run(models.dense(), LARGE if committed == "a file" else QUICK)
    first = journal_of_attempt(client, job.runs[0].id).entries[0].header
    data = journal.encode(first) + journal.encode({"kind": "outcome"})
    (HOME / "journals").mkdir(exist_ok=True)
    (left := HOME / "journals" / hashlib.sha256(data).hexdigest()).write_bytes(data)
    if committed in ("empty", "none"):
        with contextlib.closing(sqlite3.connect(INDEX)) as db, db:
            db.execute("UPDATE attempts SET journal = ?, size = 0", [EMPTY if committed == "empty" else None])
        client.store_gc(delete=True)
        assert left.exists()  # it is all that there is of the attempt
    client.store_gc(older_than="0", delete=True)
    assert list(HOME.glob("journals/*")) == []
    assert client.store_check().problems == []


def test_gc_keeps_a_model_that_an_unknown_journal_needs():
    lost = run(models.dense(), LARGE)
    INDEX.unlink()
    run("dense.onnx", LARGE)
    assert gc(older_than=0, delete=True).files == []
    rebuild()
    assert (HOME / "blobs" / hashlib.sha256(Path("dense.onnx").read_bytes()).hexdigest()).exists()
    assert stored(lost.id)


def test_a_submit_replaces_a_model_or_plan_that_was_cut_short():
    run(models.dense(), QUICK)
    for path in HOME.glob("blobs/*"):
        os.truncate(path, 99)
    assert run("dense.onnx", QUICK).state == "succeeded"


def test_a_result_that_the_index_has_forgotten_is_kept_by_its_agent(lab):
    admin, agent = lab.serve(), lab.agent("a", holds=[1])
    admin.store_backup("backup")
    job = admin.submit(models.relu(), {**QUICK, "on": "a"})
    pid = agent.held_runner()
    lab.server.stop()
    os.kill(pid, signal.SIGCONT)
    until(lambda: agent.events("attempt ended"))
    shutil.copy("backup/store.db", INDEX)
    lab.server.start("serving")
    shutil.copy(until(lambda: agent.events("result refused and kept"))[0]["path"], HOME / "journals")
    rebuild()
    assert admin.job(job).state == "succeeded"


def overwrite(path):
    data = path.read_bytes()
    at = data.index(b"}", data.rindex(b'"kind":"trace"')) + 3
    path.write_bytes(data[:at] + b"rot" + data[at + 3 :])


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 2000), overwrite])
def test_every_view_of_a_job_shows_what_is_left_when_one_journal_is_damaged(client, damage):
    needed_package("pyarrow")
    import pyarrow.parquet as pq

    job = run(models.dense(), {**LARGE, "collect.profile": True, "repeats": 2})
    bad, good = job.runs
    damage(journal_of(bad))
    for write in (
        lambda client: client.report(job),
        lambda client: client.export(job, "perfetto", "t.json"),
        lambda client: client.export(job, "parquet", "p"),
    ):
        notes = []
        with benchfleet.connect(notify=notes.append) as told:
            write(told)
        assert f"the journal of run {bad.id[:8]}" in " ".join(notes)
    assert "Damaged journals" in Path("report.html").read_text()
    assert any(
        event["ph"] == "X" and event["pid"] == 2 for event in json.loads(Path("t.json").read_text())["traceEvents"]
    )
    assert set(pq.read_table("p/traces.parquet")["run"].to_pylist()) == {good.id}
    assert len(pq.read_table("p/runs.parquet")) == 2
    assert len(client.job_logs(job)) == 2
    assert stored(job.id) == job
    difference = client.diff(bad, good, times=True)
    assert difference.ok
    assert difference.times
    with raises("damaged", LabError) as caught:
        client.export(bad, "trtexec-times", "times.json")
    assert "store check" in str(caught.value)


def test_a_journal_cut_in_its_dump_gives_its_whole_passes_and_no_verdict():
    job = run(models.dense(), {**LARGE, "repeats": 2})
    path, notes = journal_of(job.runs[0]), []
    os.truncate(path, path.read_bytes().rindex(b'"role":"layer"'))
    with benchfleet.connect(notify=notes.append) as client:
        assert len(client.trace(job.runs[0].id).latency_ms) == 3
        assert list(client.tensors(job.runs[0].id)) == ["y"]
    assert len(notes) == 2
    assert "cut short" in notes[0]
    with benchfleet.connect() as client, raises("damaged", LabError) as caught:
        client.diff(*job.runs)
    assert "cut short" in str(caught.value)


@pytest.mark.parametrize("copy", ["backup", "of a live home", "released"])
def test_a_read_only_home_can_be_read_and_says_that_it_cannot_be_written(request, lab, copy):
    needed("BENCHFLEET_MAY_MOUNT")
    if copy == "released":
        request.getfixturevalue("released_home")
        job = "float"
    else:
        admin = lab.serve()
        lab.agent("a")
        job = admin.run(models.dense(), {**LARGE, "on": "a"}).id
    backup("copy") if copy == "backup" else shutil.copytree(HOME, "copy")
    with disks.read_only(Path("copy").absolute()):
        with benchfleet.connect("copy") as client:
            assert client.show(job).state == "succeeded"
        for read in (
            lambda client: client.jobs(),
            lambda client: client.report(job),
            lambda client: client.store_check(),
            lambda client: client.store_gc(),
            lambda client: client.store_backup("again"),
            lambda client: client.export(job, "npz", "out.npz"),
            lambda client: client.devices(),
            lambda client: client.job_logs(job),
        ):
            with benchfleet.connect("copy") as client:
                assert read(client).ok
        for write in (
            lambda client: client.pin(job, "v1"),
            lambda client: client.run("dense.onnx"),
            lambda client: client.store_gc(delete=True),
        ):
            with benchfleet.connect("copy") as client, raises("read_only", LabError):
                write(client)
        assert "read-only" in cli("serve", status=6, BENCHFLEET_HOME="copy").stderr
