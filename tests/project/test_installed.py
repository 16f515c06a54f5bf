"""What needs more than the development install: wheels, old Pythons and a downloaded model."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import benchfleet
import models
import networks
from benchfleet_agent.process import ENTRY_POINT
from benchfleet_protocol.journal import Decoder
from helpers import QUICK, QUICK_FLAGS, ROOT, cli, cli_json, needed, needed_package

pytestmark = [pytest.mark.extended, pytest.mark.timeout(900)]


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(source, folder, python):
    """Into a new environment, from a repository that holds the working tree as it stands."""
    for name in call("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            Path("checkout", name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, Path("checkout", name))
    for arguments in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "."],
    ):
        call("git", *arguments, cwd="checkout")
    requirement = f"git+{Path('checkout').absolute().as_uri()}" + (f"#subdirectory={folder}" if folder else "")
    if source == "wheel":
        call(sys.executable, "-m", "build", "--outdir", "dist", Path("checkout", folder))  # by way of the sdist
        (requirement,) = Path("dist").glob("*.whl")
    call(python, "-m", "venv", "venv")
    call("venv/bin/pip", "install", "--quiet", "--no-compile", requirement)
    shutil.rmtree("checkout")
    return Path("venv/bin").absolute()


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_from_an_install(source):
    python = needed("BENCHFLEET_PYTHON310") if source == "wheel" else sys.executable
    job = json.loads(call(install(source, "", python) / "benchfleet", "demo", "--json"))
    assert [bool(run["summary"] and run["profile"]) for run in job["runs"]] == [True] * 3


def test_the_oldest_versions_that_are_declared_do_the_main_job():
    needed_package("uv")
    call(needed("BENCHFLEET_PYTHON310"), "-m", "venv", "--without-pip", "venv")
    lowest = "--resolution", "lowest-direct", "--requirements", ROOT / "pyproject.toml", "--editable", ROOT
    call(sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", "venv/bin/python", *lowest)
    assert call("venv/bin/python", "-c", "import numpy; print(numpy.__version__)").startswith("1.24.")

    def old(*words):
        return call("venv/bin/benchfleet", *words)

    assert all(run["summary"] and run["profile"] for run in json.loads(old("demo", "--json"))["runs"])
    old("report", "last", "--output", "report.html")
    pair = networks.residual(), networks.quantised("qdq"), "--set", "data.files=samples"
    gate = "--check-outputs", "--profile", "--pairs", 2, "--margin", "1000000%", "--inconclusive", "pass", *QUICK_FLAGS
    assert "outputs agree" in old("compare", *pair, *gate) and "the outputs agree" in old("explain", *pair)
    assert json.loads(old("doctor", "--json"))["ok"]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_slim_agent_needs_no_numpy_and_serves_through_python_38(source, lab):
    installed = install(source, "agent", needed("BENCHFLEET_PYTHON310") if source == "wheel" else sys.executable)
    packages = {each["name"]: each["version"] for each in json.loads(call(installed / "pip", "list", "--format=json"))}
    assert packages["benchfleet-agent"] == benchfleet.__version__ and not packages.keys() & {"numpy", "onnxruntime"}

    admin = lab.serve()
    vendor = f'[environments.vendor]\npython = "{needed("BENCHFLEET_PYTHON38")}"'
    lab.agent("slim", config=vendor, program=installed / "benchfleet-agent")
    lab.agent("whole")
    job = admin.run(models.dense(), {**QUICK, "on": "all", "collect.layers": True, "collect.profile": True})
    slim, whole = job.runs
    assert (job.state, slim.environment, slim.conditions["python"][:4], len(slim.profile) > 1) == (
        "succeeded",
        "vendor",
        "3.8.",
        True,
    )
    assert slim.conditions["inputs_sha256"] == whole.conditions["inputs_sha256"]  # under another numpy
    np.testing.assert_allclose(admin.tensors(slim.id)["active"], admin.tensors(whole.id)["active"], atol=1e-5)


@pytest.mark.parametrize(("version", "finding"), [("35", "needs Python 3.8"), ("38", "'devices': {'cpu': {}}")])
def test_the_runners_entry_point_starts_under_old_pythons(version, finding):
    def records(action, request=b""):
        command = [needed(f"BENCHFLEET_PYTHON{version}"), ENTRY_POINT, action, "1"]
        return [
            each.header
            for each in Decoder().feed(subprocess.run(command, input=request, stdout=subprocess.PIPE).stdout)
        ]

    (probe,) = records("probe")
    assert probe["python"].startswith(f"3.{version[1]}.") and finding in str(probe["engines"])
    assert "no engine called other" in records("run", b'{"engine": "other"}\n')[-1]["message"]


def test_minilms_dumps_equal_a_plain_scripts():
    import onnx
    import onnxruntime
    from huggingface_hub import hf_hub_download

    command = "run hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx --dim sequence_length=128 --sweep dims.batch_size=1,4"
    job = cli_json(*command.split(), "--profile", "--dump-layers")
    assert job["spec"]["model"].startswith("hf://Xenova/all-MiniLM-L6-v2@")

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    model = onnx.load(path)
    names = [name for node in model.graph.node if node.op_type != "Constant" for name in node.output]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name != "last_hidden_state")
    plain, exposed = onnxruntime.InferenceSession(path), onnxruntime.InferenceSession(model.SerializeToString())
    for run, batch in zip(job["runs"], (1, 4), strict=True):
        cli("export", run["id"], "--format", "npz", "-o", "out.npz")
        cli("export", run["id"], "--format", "npz", "--inputs", "-o", "in.npz")
        ours, feed = np.load("out.npz"), dict(np.load("in.npz"))
        expected = dict(zip(names, exposed.run(names, feed), strict=True)) | {
            "last_hidden_state": plain.run(None, feed)[0]
        }
        assert (
            list(ours) == names and ours["last_hidden_state"].shape == (batch, 128, 384) and len(run["profile"]) > 100
        )
        for name in names:
            np.testing.assert_array_equal(ours[name], expected[name], name, strict=True)
    os.remove("out.npz")
