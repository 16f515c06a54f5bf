"""Bundles: a job moves whole between homes, and a bad file changes nothing."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

import benchfleet
import models
from helpers import QUICK, cli, raises

RICH = QUICK | {"collect.profile": True, "collect.layers": True, "repeats": 2, "expect.p99.max": 0, "tags.by": "é"}


@pytest.fixture
def elsewhere(monkeypatch):
    """Goes to another home."""

    def connect(name="other"):
        monkeypatch.setenv("BENCHFLEET_HOME", str(Path(name).absolute()))
        return benchfleet.connect()

    return connect


def without_source(job):
    return {key: value for key, value in job.to_dict().items() if key != "imported_from"}


def test_a_job_arrives_whole_and_only_once(client, elsewhere):
    job = client.run({"case": [{"model": models.dense()}, {"model": models.swelling()}]}, RICH)
    assert job.counts == {"succeeded": 2, "failed": 2}
    cli("export", job.id, "--format", "bundle", "-o", "job.bundle")
    with elsewhere() as other:
        assert "Imported by" in cli("import", "job.bundle").stdout
        arrived = other.job(job.id)
        assert without_source(arrived) == without_source(job) and arrived.imported_from.file == "job.bundle"
        good, failed = job.runs[0].id, job.runs[-1].id
        np.testing.assert_array_equal(other.tensors(good)["product"], client.tensors(good)["product"])
        assert other.logs(failed) == client.logs(failed)
        assert "nothing was added" in cli("import", "job.bundle").stderr
        assert (len(other.jobs()), len(other.audit()), other.store_check().problems) == (1, 1, [])
        with raises("unsupported"):
            other.retry(job.id)
        other.export(job.id, "bundle", "again.bundle")
    with elsewhere("third") as third:
        assert third.import_results("again.bundle").imported_from.exported_at == arrived.imported_from.exported_at


@pytest.mark.extended
def test_models_comparisons_and_searches_travel_into_a_fleet(lab, elsewhere, own_home, monkeypatch):
    with elsewhere("laptop") as laptop:
        verdict = laptop.compare(models.dense(), models.dense("b.onnx", seed=1), QUICK, pairs=2, check_outputs=True)
        explained = laptop.explain("dense.onnx", "b.onnx")
        laptop.export(verdict.id, "bundle", "verdict.bundle")
        laptop.export(explained.id, "bundle", "explained.bundle", models=True)
        with raises("invalid_value"):
            laptop.export(verdict.cells[0].runs[0], "bundle", "run.bundle")
    monkeypatch.setenv("BENCHFLEET_HOME", str(own_home))
    lab.serve()
    operator, viewer = lab.person("ada", "operator"), lab.person("vic", "viewer")
    with raises("access_refused"):
        viewer.import_results("verdict.bundle")
    job = operator.import_results("verdict.bundle", "explained.bundle")
    assert (viewer.compare(verdict.id), viewer.show(explained.id)) == (verdict, explained)
    assert job.imported_from.imported_by == "ada"
    operator.export(job, "bundle", "with.bundle", models=True)
    assert Path("b.onnx").read_bytes() in Path("with.bundle").read_bytes()
    viewer.export(job, "bundle", "without.bundle")
    assert Path("b.onnx").read_bytes() not in Path("without.bundle").read_bytes()
    with raises("access_refused"):
        viewer.export(job, "bundle", "with.bundle", models=True)
    lab.assert_sound()


def repacked(change, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile("good.bundle") as good, zipfile.ZipFile("bad.bundle", "w", compression) as bad:
        members = {name: good.read(name) for name in good.namelist()}
        for name, data in (change(members) or members).items():
            bad.writestr(name, data)


def edited(change):
    def in_record(members):
        change(record := json.loads(members["job.json"]))
        return members | {"job.json": json.dumps(record)}

    return lambda: repacked(in_record)


def test_a_bad_bundle_changes_nothing(client, elsewhere):
    client.export(client.run(models.relu(), QUICK), "bundle", "good.bundle")
    good, bad = Path("good.bundle").read_bytes(), Path("bad.bundle")
    middle = len(good) - 1000
    damages = [
        ("damaged", lambda: bad.write_bytes(b"")),
        ("damaged", lambda: bad.write_bytes(good[:-30])),
        ("damaged", lambda: bad.write_bytes(good[:middle] + bytes([good[middle] ^ 1]) + good[middle + 1 :])),
        ("damaged", lambda: repacked(lambda members: members | {list(members)[-1]: b"other"})),
        ("damaged", lambda: repacked(lambda members: dict(list(members.items())[:-1]))),
        ("version_mismatch", lambda: repacked(lambda members: members | {"benchfleet-bundle": b"2"})),
        ("invalid_file", lambda: repacked(lambda members: members | {"../../outside": b"x"})),
        ("invalid_file", lambda: repacked(lambda members: members | {"0" * 64: bytes(10**7)}, zipfile.ZIP_DEFLATED)),
        ("invalid_file", edited(lambda record: record["attempts"][0].update(journal="../../store.db"))),
        ("invalid_file", edited(lambda record: record["runs"][0].update(point=7))),
        ("invalid_file", edited(lambda record: record["runs"][0].update(state="queued"))),
        ("invalid_file", edited(lambda record: record["runs"][0].update(result={"summary": 1}))),
        ("invalid_file", edited(lambda record: record["job"].update(created=1e99))),
        ("invalid_file", edited(lambda record: record["job"].update(gate={}))),
        ("conflict", edited(lambda record: record["runs"].append(record["runs"][0]))),
    ]
    with elsewhere() as other:
        for code, damage in damages:
            damage()
            with raises(code, benchfleet.BadInput):
                other.import_results(bad)
        assert (other.jobs(), other.audit(), list(Path("other/journals").iterdir())) == ([], [], [])
        shutil.copy("good.bundle", "renamed.zip")
        assert other.import_results("renamed.zip").ok
