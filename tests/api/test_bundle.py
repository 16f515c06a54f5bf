"""`doctor --bundle`: an archive for a bug report."""

import json
import re
import zipfile
from pathlib import Path

import pytest

import gpus
import models
from benchfleet import BadInput
from benchfleet.api.bundle import scrubbed
from helpers import raises

SECRET = "s3cr3tS3cr3tS3cr3tS3cr3t"


def files(path="report.zip"):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name).decode() for name in archive.namelist()}


@pytest.mark.parametrize(
    "text",
    [
        *("hf_S", "HF_TOKEN=S", "DB_PASS=S", '"secret_key": "a S"', "token  = 'S'", "--api-key S"),
        *("Authorization: Bearer S", "https://me:S@example.org/x", "https://example.org/x?X-Amz-Signature=S"),
    ],
)
def test_what_looks_like_a_secret_is_removed(text):
    text = re.sub(r"(?<![A-Z-])S(?![a-zA-Z])", SECRET, text)
    assert SECRET in text
    assert SECRET not in scrubbed(f"before {text} after")
    assert scrubbed(f"before {text} after").endswith(" after")


def test_variables_and_arguments_are_left_out_wherever_they_are():
    table = {
        "misspelt": {"default": {"env": {"A": SECRET}}},
        "runs": [{"args": ["-t", SECRET], "options.env.B": SECRET}],
    }
    assert SECRET not in str(scrubbed(table))
    assert scrubbed(table)["misspelt"]["default"]["env"] == ["A"]


@pytest.mark.extended
def test_a_bundle_has_versions_probes_findings_and_runs_but_no_secret(client):
    gpus.configure(gpus.simulated() + f'ANYTHING = "{SECRET}"\n')
    values = {"engine": "tensorrt", "options.precision": "fp16+bf16", "options.plugins": "x"}
    assert client.run(models.dense(), values).exit_status == 1
    assert client.doctor(bundle="report.zip").ok
    found = files()
    assert any(each.startswith("numpy==") for each in json.loads(found["versions.json"])["packages"])
    assert json.loads(found["probes.json"])["default"]["engines"]["tensorrt"]["version"] == "10.16.1"
    assert json.loads(found["findings.json"])["ok"]
    assert "ANYTHING" in found["agent.json"]
    runs = [json.loads(text) for name, text in found.items() if name.startswith("runs/") and name.endswith(".json")]
    assert {(each["engine"], each["state"]) for each in runs} >= {
        ("tensorrt", "succeeded"),
        ("onnxruntime", "succeeded"),
        ("tensorrt", "failed"),
    }
    assert all(SECRET not in text and not name.endswith(".onnx") for name, text in found.items())


@pytest.mark.extended
def test_a_bundle_is_written_for_a_fleet_and_has_none_of_its_keys(lab):
    admin = lab.serve()
    lab.agent("board")
    assert admin.doctor("board", bundle="report.zip").ok
    found = files()
    assert [each["name"] for each in json.loads(found["devices.json"])] == ["board/cpu"]
    assert any(name.endswith(".log") for name in found)
    assert not any("key" in name for name in found)


@pytest.mark.extended
def test_a_bundle_is_written_when_nothing_else_works(client, own_home):
    own_home.mkdir(exist_ok=True)
    (own_home / "agent.toml").write_text("[environments")
    with raises("invalid_file", BadInput):
        client.doctor(bundle="report.zip")
    assert "agent.toml" in files()["problems.txt"]
    assert "python" in json.loads(files()["versions.json"])
    Path("folder").mkdir()
    with raises("cannot_write", BadInput) as caught:
        client.doctor(bundle="folder")
    caught.match("folder")
