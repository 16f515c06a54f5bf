"""The commands on one machine, as a user types them."""

import csv
import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import models
from benchfleet.api import jobs
from benchfleet_protocol.util.files import parse_toml
from helpers import (
    QUICK,
    QUICK_FLAGS,
    ROOT,
    alive,
    cli,
    cli_json,
    descendants,
    finish,
    log_events,
    pause,
    runner_pid,
    start,
    strict_json,
    until,
)
from models import node, port

LOG = "home/embedded.log"


@pytest.mark.extended
def test_the_demo_and_the_commands_that_it_suggests():
    report = cli("demo").stdout
    assert max(map(len, report.splitlines())) <= 80 and "\x1b" not in report
    assert all(words in report for words in ("batch=4", "median ms", "slowest layers", "█", "is in no layer"))
    suggested = [line.strip().split("  ")[0].split()[1:] for line in report.partition("Next:\n")[2].splitlines()]
    run, _, spec = (cli(*words).stdout for words in suggested[:3])
    assert run.startswith(f"run {suggested[0][1]}  succeeded  batch=1")
    assert parse_toml(spec)["sweep"] == {"dims.batch": [1, 2, 4]}
    dumps = np.load("layers.npz")
    assert dumps["fire9/concat"].shape == (1, 512, 13, 13) and dumps["fire9/concat"].std() > 0


@pytest.mark.extended
def test_a_job_can_be_listed_shown_exported_and_repeated():
    job = cli_json(
        "run",
        models.dense(),
        *QUICK_FLAGS,
        "--sweep",
        "dims.batch=1,4",
        "--repeats",
        "2",
        "--tag",
        "commit=1.10",
        "--name",
        "=1+1",
    )
    assert {"id", "name", "owner", "created_at", "tags", "spec", "state", "runs", "cells"} <= job.keys()
    assert [(run["params"], run["repeat"]) for run in job["runs"]] == [
        ({"dims.batch": n}, r) for n in (1, 4) for r in (0, 1)
    ]
    medians = [run["summary"]["latency_ms"]["median"] for run in job["runs"][:2]]
    assert (
        job["cells"][0]["latency_ms"].items()
        >= {"median": sum(medians) / 2, "min": min(medians), "max": max(medians)}.items()
    )
    assert job["tags"] == {"commit": "1.10"}
    assert cli_json("show", "last") == job
    assert cli_json("show", job["runs"][1]["id"][:7]) == job["runs"][1]
    assert [(each["id"], "runs" in each) for each in cli_json("jobs")] == [(job["id"], False)]

    rows = list(csv.DictReader(cli("export", "last", "--format", "csv").stdout.splitlines()))
    assert [(row["dims.batch"], float(row["latency_ms.median"])) for row in rows[:2]] == [
        ("1", median) for median in medians
    ]
    cli("export", "last", "--format", "spec", "-o", "elsewhere/again.toml")
    assert len(cli_json("run", "elsewhere/again.toml", "--dry-run")["runs"]) == 4


def test_an_older_job_does_not_pass_for_one_that_no_device_could_take():
    cli("run", models.relu(), *QUICK_FLAGS)
    cli("run", "relu.onnx", "--on", "class=missing", status=6)
    assert "could not be queued" in cli("retry", "last", "--junit", "release.xml", status=6).stderr
    assert not Path("release.xml").exists()


def test_names_are_data():
    long, escape = "n" * 300, "\x1b[31m[red]=1"
    nodes = [
        node("Add", ["input:0", "onnx::Conv_1"], [long]),
        node("Mul", [long, "input.1"], ["../a/b"], escape),
        node("Neg", ["../a/b"], ["/y"]),
    ]
    model = models.save(
        models.graph(nodes, [port(name, shape=[None]) for name in ("input:0", "onnx::Conv_1", "input.1")], [port("/y")])
    )
    np.save("a.npy", np.float32([1, 2]))
    flags = [
        "--input",
        "input:0=a.npy",
        "--input",
        "onnx::Conv_1=a.npy",
        "--shape",
        "input.1=2",
        "--set",
        'inputs."input.1".range=[3,3]',
    ]
    report = cli("run", model, *QUICK_FLAGS, *flags, "--dump-layers", "--profile").stdout
    assert "\x1b" not in report and "\\x1b[31m[red]=1" in report and max(map(len, report.splitlines())) <= 80

    expected = {long: [2, 4], "../a/b": [6, 12], "/y": [-6, -12]}
    cli("export", "last", "--format", "npz", "-o", "out/all.npz")
    assert {name: array.tolist() for name, array in np.load("out/all.npz").items()} == expected
    cli("export", "last", "--format", "raw", "-o", "out/raw")
    index = json.loads(Path("out/raw/index.json").read_text())
    assert {
        each["name"]: np.fromfile(Path("out/raw", each["file"]), each["dtype"]).tolist() for each in index
    } == expected
    assert sorted(os.listdir("out")) == ["all.npz", "raw"]


def test_inspect():
    found = cli_json("inspect", models.dense())
    assert found["inputs"][0].items() >= {"name": "x", "dtype": "float32", "shape": ["batch", 8]}.items()
    assert [(layer["name"], layer["type"], layer["shape"]) for layer in found["layers"]][1] == (
        "relu",
        "Relu",
        ["batch", 8],
    )


def test_bad_input_is_exit_2_with_one_json_document_and_no_job():
    for arguments, words in [
        (["run", "gone.onnx"], "gone.onnx: no such file"),
        (["run", models.relu(), "--iteration", "3"], "--iterations"),
        (["run", "relu.onnx", "--dim", "batch"], "expected NAME=VALUE"),
        (["run", "relu.onnx", "--detach"], "--detach needs a fleet"),
        (["run", "relu.onnx", "--pick", "some"], "expected all, any or one-per:KEY"),
        (["show", "caf\udce9"], "not valid UTF-8"),
        (["show", "abc"], "no job, run or alias abc"),
    ]:
        assert words in cli_json(*arguments, status=2)["error"]["message"]
    assert "gpu-* excluded local/cpu" in cli("run", "relu.onnx", "--on", "gpu-*", status=6).stderr
    assert cli_json("jobs") == []


@pytest.mark.extended
def test_a_crash_a_hang_and_lack_of_memory_fail_only_their_own_runs():
    cases = {
        "crash": models.loop(),
        "killed": "loop.onnx",
        "hang": "loop.onnx",
        "memory": models.swelling(),
        "fine": models.relu(),
    }
    limits = {"hang": 'timing = {timeout = "1s", build_timeout = "1m"}'}
    Path("spec.toml").write_text(
        "".join(
            f'[[case]]\ncase = "{case}"\nmodel = "{model}"\n{limits.get(case, "")}\n' for case, model in cases.items()
        )
    )
    command = start("run", "spec.toml", *QUICK_FLAGS, "--json")
    for number, how in enumerate([signal.SIGSEGV, signal.SIGKILL], 1):
        pid = runner_pid(LOG, number)
        until(
            lambda: any(
                b'"timing"' in path.read_bytes().partition(b'"kind":"pass"')[2]
                for path in Path("home").glob("*/spool/*/journal")
            )
        )
        os.kill(pid, how)
    runs = strict_json(finish(command, status=1).stdout)["runs"]
    assert [(run["state"], run["attempts"]) for run in runs] == [("failed", 1)] * 4 + [("succeeded", 1)]
    for run, words in zip(
        runs,
        [
            "SIGSEGV in the timing pass; its last output: Fatal",
            "SIGKILL",
            "time limit of 1 s (timing.timeout)",
            "out of memory",
        ],
        strict=False,
    ):
        assert run["error"]["fault"] == "job" and words in run["error"]["message"]
    assert "Segmentation fault" in cli("logs", runs[0]["id"]).stdout
    assert not any(alive(each["pid"]) for each in log_events(LOG, "runner started"))


def test_a_runners_children_end_with_it_and_its_output_is_capped(own_home):
    Path("noisy").mkdir()
    Path("noisy/sitecustomize.py").write_text(
        "import subprocess, sys\n"
        "if 'run' in sys.argv:\n"
        "    print('x' * 3_000_000, 'child', subprocess.Popen(['sleep', '300']).pid)\n"
    )
    own_home.mkdir()
    (own_home / "agent.toml").write_text(
        f'name = "desk"\noutput_size = "1KiB"\n[environments.default]\nenv = {{PYTHONPATH = "{Path.cwd()}/noisy"}}\n'
    )
    assert cli_json("run", models.relu(), *QUICK_FLAGS)["runs"][0]["device"] == "desk/cpu"
    output = cli("logs", "last").stdout
    assert len(output) < 20_000 and "output_size were cut" in output
    until(lambda: not alive(int(output.split()[-1])))


def test_ctrl_c_cancels_and_keeps_what_finished():
    command = start(
        "run", models.relu(), *QUICK_FLAGS, "--sweep", f"model=relu.onnx,{models.loop()},{models.dense()}", "--json"
    )
    runner_pid(LOG, 2)
    family = descendants(command.pid)
    command.send_signal(signal.SIGINT)
    job = strict_json(finish(command, status=130).stdout)
    assert (job["state"], [run["state"] for run in job["runs"]]) == (
        "cancelled",
        ["succeeded", "cancelled", "cancelled"],
    )
    assert len(family) == 2 and not any(map(alive, family))


@pytest.mark.extended
def test_a_killed_command_leaves_nothing_running_a_reader_never_waits_and_a_measurer_does():
    first = start("run", models.loop(), "--repeats", "2")
    runner_pid(LOG)
    family = descendants(first.pid)
    pause(first.pid)
    assert cli_json("jobs")[0]["state"] == "running"
    second = start("run", models.relu(), *QUICK_FLAGS)
    assert "waiting for it to end" in second.stderr.readline()
    finish(first.kill() or first, status=-signal.SIGKILL)
    finish(second)
    assert not any(map(alive, family))
    assert [job["state"] for job in cli_json("jobs")] == ["succeeded", "cancelled"]


@pytest.mark.extended
def test_one_command_can_cancel_anothers_job():
    command = start("run", models.loop())
    runner_pid(LOG)
    assert cli_json("cancel", cli_json("jobs")[0]["id"])["state"] == "cancelled"
    finish(command, status=130)


@pytest.mark.extended
def test_doctor_on_this_machine():
    (device, *_) = cli_json("doctor")["devices"]
    levels = {each["check"]: each["level"] for each in device["findings"] if each["level"] != "note"}
    assert levels.keys() == {"engine", "disk", "clock", "governor", "load"}
    assert (device["name"], levels["engine"], levels["clock"]) == ("local/cpu", "ok", "ok")
    messages = [finding["message"] for finding in device["findings"]]
    assert f"onnxruntime in default ({onnxruntime.__version__}) gave the known output" in messages
    free_mib = int(next(message for message in messages if message.endswith("MiB free")).split()[0].replace(",", ""))
    assert free_mib == pytest.approx(shutil.disk_usage(".").free / 2**20, rel=0.2)


def test_the_example_spec_is_valid():
    models.dense("model.onnx")
    assert len(cli_json("run", ROOT / "examples/sweep.toml", "--set", "model=model.onnx", "--dry-run")["runs"]) == 18


def test_retry_keeps_to_the_job_that_last_meant_when_it_began(client, monkeypatch):
    good = client.run(models.relu(), QUICK)
    failed = client.run(models.swelling(), QUICK)
    retry = jobs.retry

    def retry_while_another_client_submits(connection, id):
        connection.home.remember(good.id, True)
        return retry(connection, id)

    monkeypatch.setattr(jobs, "retry", retry_while_another_client_submits)
    job = cli_json("retry", "last", status=1)
    assert (job["id"], job["runs"][0]["attempts"]) == (failed.id, 2)


def test_inspect_needs_no_home(own_home):
    cli("inspect", models.relu())
    assert not own_home.exists()
