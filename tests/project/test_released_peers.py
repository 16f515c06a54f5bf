"""The last release's own code against today's: its agent and client with our coordinator, and the other way round."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import models
from helpers import QUICK, QUICK_FLAGS, ROOT, cli_json, cli_process, raises, until

pytestmark = pytest.mark.extended

RELEASE = "2261c57"
EVERYTHING = {**QUICK, "on": "all", "collect": {"profile": True, "layers": True}, "dims.batch": 1, "name": "nightly"}
OLD_PROGRAM = """
import benchfleet
assert not hasattr(benchfleet.Client, "compare")
with benchfleet.connect() as client:
    job = client.run("dense.onnx", {"on": "all", "timing.iterations": 3, "collect.layers": True})
    assert [run.state for run in job.runs] == ["succeeded"] * 2
    run = job.runs[0].id
    assert len(client.trace(run).latency_ms) == 3 and "product" in client.tensors(run) and "x" in client.inputs(run)
    assert client.jobs()[0].id == job.id and len(client.devices()) == 2 and client.retry(job.id) == 0
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The variables with which a process runs the release, as pip installs it from this repository's history."""
    target = tmp_path_factory.mktemp("released")
    source = f"git+{ROOT.absolute().as_uri()}@{RELEASE}"
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", target, source], check=True)
    return {"PYTHONPATH": str(target)}


def test_a_released_agent_and_client_work_with_this_coordinator(released, lab, monkeypatch):
    admin = lab.serve()
    lab.agent("old", **released)
    lab.agent("new")
    job = admin.run(models.dense(), EVERYTHING)
    new, old = job.runs
    assert job.ok
    assert admin.diff(old, new).first_changed is None
    assert admin.doctor("all").ok

    def old_command(*words, status=0):
        return json.loads(cli_process(*words, "--json", status=status, **released).stdout)

    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", released["PYTHONPATH"])
        subprocess.run([sys.executable, "-c", OLD_PROGRAM], check=True)
    gate = "--on", "old", *QUICK_FLAGS, "--pairs", "2", "--margin", "1000000%", "--inconclusive", "pass"
    assert old_command("compare", "dense.onnx", "dense.onnx", *gate, "--check-outputs")["cells"][0]["outputs_agree"]
    assert old_command("show", old.id)["summary"] == old.to_dict()["summary"]
    assert old_command("history", "nightly")["series"][0]["entries"][0]["job"] == job.id
    assert old_command("diff", old.id, new.id)["first_diverging"] is None
    assert old_command("drain", "old")[0]["state"] == "drained"
    assert old_command("store", "check")["ok"]
    assert "abc" in old_command("show", "abc", status=2)["error"]["message"]
    for words in ["jobs"], ["keys"], ["invite", "--role", "viewer"], ["store", "gc"], ["store", "backup", "copy"]:
        cli_process(*words, **released)
    lab.assert_sound()


def test_this_client_works_with_a_released_coordinator(released, lab, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", released["PYTHONPATH"])
        client = lab.serve()
        lab.agent("old")
    with raises("version_mismatch"):  # so it is the old one
        client.store_rebuild()

    job, again = client.run(models.dense(), EVERYTHING), client.run(models.dense(), EVERYTHING)
    assert job.ok
    assert client.pin(job, "base").job == client.jobs(name="night*")[1].id
    assert [entry.job for entry in client.history("nightly").series[0].entries] == [job.id, again.id]
    assert client.diff("base", again).ok
    assert client.compare("base", again, check_outputs=True).cells[0].outputs_agree
    paired = client.compare("dense.onnx", None, {**QUICK, "on": "all"}, set_b={"seed": 1}, pairs=2)
    assert paired.cells[0].pairs == 2
    assert client.show(paired).comparison == paired
    assert client.outliers(job).groups[0].devices == ["old/cpu"]
    assert client.roofline(job).layers
    assert client.graph("dense.onnx", {**QUICK, "on": "all"}, dims={"batch": 1}, measure=True).ok
    assert len(client.dry_run("dense.onnx", {"on": "all"}).runs) == 1
    client.export(job, "trtexec-times", "times.json")
    assert client.import_results("times.json", warmup=0).ok
    assert Path(client.report(job).path).exists()
    assert client.job_logs(job)[0].state == "succeeded"
    assert client.doctor("all").ok

    failed = client.run(models.swelling(), {**QUICK, "on": "all"})
    assert (client.jobs()[0].exit_status, client.retry(failed), client.wait(failed).exit_status) == (1, 1, 1)
    client.cancel(endless := client.submit(models.loop(), {"on": "all"}))
    assert client.watch(endless).exit_status == 130
    until(lambda: lab.state("old") == "idle")
    states = [change("old")[0].state for change in (client.drain, client.resume, client.reserve, client.release)]
    assert states == ["drained", "idle", "reserved", "idle"]
    lab.person("ada", "viewer")
    client.revoke("ada")
    keys = client.keys()
    assert {key.name: key.state for key in keys} == {"ada": "revoked", "old": "active"}
    assert client.store_check().ok
    assert client.store_backup("copy").files
    assert client.store_gc(older_than=0, delete=True).jobs
    assert [listed["aliases"] for listed in cli_json("jobs")] == [["base"]]
