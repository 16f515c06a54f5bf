import contextlib
from pathlib import Path

import pytest

import benchfleet
import models
from benchfleet.server.gc import Collector
from benchfleet.store import maintenance
from benchfleet.store.database import Store
from benchfleet_protocol.requests import Backup, ClaimBlobs, CollectGarbage
from benchfleet_protocol.util.files import hash_file
from helpers import QUICK, cli, cli_json, raises

DUMP = {**QUICK, "on": "all", "collect.layers": True}


@pytest.mark.extended
def test_gc_says_what_it_will_delete_takes_dumps_first_and_spares_what_is_in_use(lab):
    admin = lab.serve()
    lab.agent("a")
    pinned, old, other = (admin.run(models.dense(f"{seed}.onnx", seed), DUMP) for seed in range(3))
    running = admin.submit(models.loop(), DUMP)
    cli("pin", pinned.id, "v1.0")
    assert "Nothing is old enough" in cli("store", "gc", "--yes").stdout
    planned = cli_json("store", "gc", "--dumps-older-than", "0")
    assert [(job["id"], job["what"]) for job in planned["jobs"]] == [(old.id, "dumps"), (other.id, "dumps")]
    with contextlib.closing(Store(Path("home"))) as store:  # neither needs a coordinator
        assert Collector.preview(store, CollectGarbage(0, None, False)).to_dict() == planned
        assert maintenance.check(store).ok
    assert len(admin.tensors(old.id)) == 3

    lab.ask(Backup("b" * 16))
    with raises("conflict", benchfleet.LabError):
        lab.ask(CollectGarbage(0, None, True))
    lab.ask(Backup("b" * 16, done=True))
    assert lab.ask(CollectGarbage(0, None, True))["jobs"] == planned["jobs"]
    assert list(admin.tensors(old.id)) == ["y"]
    assert admin.job(old.id) == old
    assert len(admin.trace(old.id).latency_ms) == 3

    lab.ask(ClaimBlobs("c" * 16, [hash_file(Path("2.onnx"))]))  # a submit has begun with it
    cli("store", "gc", "--older-than", "0", "--yes")
    assert [job.id for job in admin.jobs()] == [running, pinned.id]
    assert len(admin.tensors("v1.0")) == 3
    assert [Path("home/blobs", hash_file(Path(f"{seed}.onnx"))).exists() for seed in range(3)] == [True, False, True]
    with contextlib.closing(Store(Path("home"))) as store:
        assert len(store.rows("SELECT * FROM small_journals")) == 1
    assert list(Path("home/journals").iterdir()) == []
    assert cli_json("store", "check")["ok"]


@pytest.mark.parametrize("iterations", [3, pytest.param(3000, marks=pytest.mark.extended)], ids=["row", "file"])
def test_check_finds_damage_and_a_backup_is_a_home(iterations):
    with benchfleet.connect() as client:
        job = client.run(models.dense(), {**DUMP, "timing.iterations": iterations})
    first, second = (cli_json("store", "backup", "backup")["copied_bytes"] for _ in range(2))
    assert second < first
    assert "neither empty nor a backup" in cli("store", "backup", ".", status=2).stderr
    for journal in Path("home/journals").iterdir():
        journal.write_bytes(journal.read_bytes().replace(b"product", b"produce"))
    with contextlib.closing(Store(Path("home"))) as store:
        for sha256, data in store.rows("SELECT * FROM small_journals"):
            store.rows(
                "UPDATE small_journals SET data = ? WHERE sha256 = ?", data.replace(b"product", b"produce"), sha256
            )
    Path("home/blobs", hash_file(Path("dense.onnx"))).unlink()
    problems = cli_json("store", "check", status=6)["problems"]
    assert len(problems) == 2
    assert job.runs[0].id in problems[0]
    assert "is missing" in problems[1]
    assert "checksum" in cli("export", "last", "--format", "npz", "-o", "out.npz", status=6).stderr
    assert not Path("out.npz").exists()
    with benchfleet.connect("backup") as restored:
        assert restored.job(job.id) == job
        assert list(restored.tensors(job.id)) == ["product", "active", "y"]
