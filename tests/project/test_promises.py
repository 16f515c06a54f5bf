"""Programs that were written against a release keep working, and what it stored opens whole."""

import base64
import contextlib
import json
import tarfile
from pathlib import Path

import msgpack
import numpy as np
import pytest
import zmq

import models
import promises
from benchfleet.server.ingest import worker
from benchfleet_protocol import messages, serde
from benchfleet_protocol.journal import Journal
from helpers import cli_json

RELEASES = sorted((promises.HERE / "released").iterdir())
FREE_FORM = "conditions", "facts", "engines", "spec_keys", "spec", "metrics"  # their keys go by the machine or job


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    with tarfile.open(request.param / "home.tar.gz") as archive:
        for member in archive:
            Path(member.name).parent.mkdir(parents=True, exist_ok=True)
            Path(member.name).write_bytes(archive.extractfile(member).read())
    return request.param


def recorded(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def lost(old, new, values, at=""):
    """Where `new` lacks a key of `old`; and with `values`, where it has another value."""
    if isinstance(old, dict) and isinstance(new, dict):
        kept = {key: each for key, each in old.items() if key in new and (values or key not in FREE_FORM)}
        return [f"{at}.{key}" for key in old.keys() - new.keys()] + [
            place for key, each in kept.items() for place in lost(each, new[key], values, f"{at}.{key}")
        ]
    if isinstance(old, list) and isinstance(new, list) and (len(old) == len(new) or not values):
        return [place for a, b in zip(old, new, strict=False) for place in lost(a, b, values, f"{at}[]")]
    return [at] if old != new and (values or isinstance(old, dict | list)) else []


def test_the_comparison_of_documents_can_fail():
    old = {"a": [{"b": 1}], "c": 2}
    assert lost(old, {"a": [{"b": 1, "new": 0}], "c": 3}, False) == [] and lost(old, {"a": [{}], "c": 3}, True) == [
        ".a[].b",
        ".c",
    ]


def test_the_public_surface_changes_only_on_purpose():
    promised, present = set((promises.HERE / "surface.txt").read_text().splitlines()), set(promises.surface())
    assert promised - present == set(), "these were promised, and must keep working"
    assert present - promised == set(), "if these are meant to be public for ever: python tests/promises.py surface"


def test_a_released_store_opens_whole(release, client):
    for each in recorded(release / "stored.jsonl"):
        if each["words"][0] == "show":
            old = {key: value for key, value in each["json"].items() if key != "comparison"}
            assert lost(old, serde.dump(client.job(each["words"][1])), values=True) == []
    inputs, weights = client.inputs("float")["x"], models.dense_weights()
    np.testing.assert_allclose(client.tensors("float")["product"], inputs @ weights, atol=1e-6)
    np.testing.assert_allclose(
        [each.outputs["y"] for each in client.answers("float")], np.tanh(weights.clip(0)), atol=1e-6
    )
    assert np.median(client.trace("long").latency_ms) == client.job("long").runs[0].summary.latency_ms.median
    assert client.logs("program") == "7\n" and client.retry("failed") == 1
    assert "time limit of 0.1 s" in client.wait("failed").runs[0].error.message  # so its task can still be run
    assert cli_json("store", "check")["problems"] == []


@pytest.mark.parametrize(
    "folder", [each for each in RELEASES if (each / "float.bundle").exists()], ids=lambda f: f.name
)
def test_a_released_bundle_imports_whole(folder, client):
    job = client.import_results(folder / "float.bundle")
    old = next(each["json"] for each in recorded(folder / "stored.jsonl") if each["words"] == ["show", "float"])
    assert lost(old["runs"], serde.dump(job.runs), values=True) == []
    np.testing.assert_allclose(
        client.tensors(job)["product"], client.inputs(job)["x"] @ models.dense_weights(), atol=1e-6
    )
    assert client.store_check().blobs


def test_a_released_journal_gives_the_same_result(release):
    (run,) = next(each for each in recorded(release / "stored.jsonl") if each["words"] == ["show", "long"])["json"][
        "runs"
    ]
    parsed = worker.parse_journal(release / "journal", Journal.open(release / "journal").attempt.id)
    assert parsed.error is None
    assert lost(run["summary"], parsed.result["summary"], values=True) == []


@pytest.mark.extended
def test_commands_keep_their_json(release):
    for name in "stored", "derived":
        for old in recorded(release / f"{name}.jsonl"):
            new = promises.answer(*old["words"])
            assert (new["status"], lost(old["json"], new["json"], name == "stored")) == (old["status"], []), old[
                "words"
            ]


def test_a_released_peer_is_understood_and_answered(release, lab):
    said = [base64.b64decode(line) for line in (release / "conversation.txt").read_text().split()]
    by_type = {}
    for data in said:
        old = msgpack.unpackb(data)
        assert lost(old, msgpack.unpackb(messages.encode(*messages.decode(data))), values=True) == []
        by_type.setdefault(old["type"], []).append(data)

    lab.serve()
    with contextlib.closing(zmq.Context.instance().socket(zmq.DEALER)) as socket:
        socket.linger, socket.rcvtimeo = 0, 30_000
        socket.connect(json.loads(Path("home/serving.json").read_text())["endpoint"])
        asked = {"Status": "Orders", "Get": "Chunk", "Seal": "Have"}
        for kind in "Status", "Find", "GetJob", "ListJobs", "Watch", "Index", "Get", "Seal":
            socket.send(by_type[kind][-1 if kind == "Get" else 0])
            assert msgpack.unpackb(socket.recv())["type"] == asked.get(kind, "Reply"), kind
