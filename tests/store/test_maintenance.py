import contextlib
from pathlib import Path

import pytest

import benchfleet
import models
from benchfleet.report.store import garbage_view
from benchfleet.report.text import render
from benchfleet.server.gc import Collector
from benchfleet.store import maintenance
from benchfleet.store.database import Store
from benchfleet_protocol.requests import Backup, ClaimBlobs, CollectGarbage
from benchfleet_protocol.util.files import hash_file
from helpers import QUICK, raises

DUMP = {**QUICK, "on": "all", "collect.layers": True}


@pytest.mark.extended
def test_gc_says_what_it_will_delete_takes_dumps_first_and_spares_what_is_in_use(lab):
    admin = lab.serve()
    lab.agent("a")
    pinned, old, other = (admin.run(models.dense(f"{seed}.onnx", seed), DUMP) for seed in range(3))
    running = admin.submit(models.loop(), DUMP)
    admin.pin(pinned, "v1.0")
    nothing = admin.store_gc(delete=True)
    assert nothing.ok
    assert "Nothing is old enough" in render(garbage_view(nothing))
    planned = admin.store_gc(dumps_older_than=0)
    assert planned.ok
    assert [(job.id, job.what) for job in planned.jobs] == [(old.id, "dumps"), (other.id, "dumps")]
    with contextlib.closing(Store(Path("home"))) as store:  # neither needs a coordinator
        assert Collector.preview(store, CollectGarbage(0, None, False)) == planned
        assert maintenance.check(store).ok
    assert len(admin.tensors(old.id)) == 3

    lab.ask(Backup("b" * 16))
    with raises("conflict", benchfleet.LabError):
        lab.ask(CollectGarbage(0, None, True))
    lab.ask(Backup("b" * 16, done=True))
    assert admin.store_gc(dumps_older_than=0, delete=True).jobs == planned.jobs
    assert list(admin.tensors(old.id)) == ["y"]
    assert admin.job(old.id) == old
    assert len(admin.trace(old.id).latency_ms) == 3

    lab.ask(ClaimBlobs("c" * 16, [hash_file(Path("2.onnx"))]))  # a submit has begun with it
    assert admin.store_gc(older_than=0, delete=True).ok
    assert [job.id for job in admin.jobs()] == [running, pinned.id]
    assert len(admin.tensors("v1.0")) == 3
    assert [Path("home/blobs", hash_file(Path(f"{seed}.onnx"))).exists() for seed in range(3)] == [True, False, True]
    with contextlib.closing(Store(Path("home"))) as store:
        assert len(store.rows("SELECT * FROM small_journals")) == 1
    assert list(Path("home/journals").iterdir()) == []
    assert admin.store_check().ok


@pytest.mark.parametrize("iterations", [3, pytest.param(3000, marks=pytest.mark.extended)], ids=["row", "file"])
def test_check_finds_damage_and_a_backup_is_a_home(iterations):
    with benchfleet.connect() as client:
        job = client.run(models.dense(), {**DUMP, "timing.iterations": iterations})
        first, second = (client.store_backup("backup").copied_bytes for _ in range(2))
        assert second < first
        with raises("conflict", benchfleet.BadInput) as caught:
            client.store_backup(".")
        assert "nor a backup" in str(caught.value)
    for journal in Path("home/journals").iterdir():
        journal.write_bytes(journal.read_bytes().replace(b"product", b"produce"))
    with contextlib.closing(Store(Path("home"))) as store:
        for sha256, data in store.rows("SELECT * FROM small_journals"):
            store.rows(
                "UPDATE small_journals SET data = ? WHERE sha256 = ?", data.replace(b"product", b"produce"), sha256
            )
    Path("home/blobs", hash_file(Path("dense.onnx"))).unlink()
    with benchfleet.connect() as client:
        checked = client.store_check()
        assert checked.exit_status == 6
        assert len(checked.problems) == 2
        assert job.runs[0].id in checked.problems[0]
        assert "is missing" in checked.problems[1]
        with raises("damaged", benchfleet.LabError) as caught:
            client.export("last", "npz", "out.npz")
        assert "checksum" in str(caught.value)
    assert not Path("out.npz").exists()
    with benchfleet.connect("backup") as restored:
        assert restored.job(job.id) == job
        assert list(restored.tensors(job.id)) == ["product", "active", "y"]
