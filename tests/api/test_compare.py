"""`compare`, `outliers` and `history` as commands. The stand-in board has exact times, so each verdict is certain."""

import os
import re
import signal
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

import boards
import gpus
import models
from helpers import BIN, QUICK_FLAGS, ROOT, cli, cli_json, log_events, runner_pid, until

BRIEF = ["--warmup", "0", "--iterations", "4"]


def test_a_slowdown_fails_the_gate_and_is_exported():
    gpus.configure(boards.am57x())
    sides = "--set-a", "options.eves=4", "--set-b", "options.eves=2", "--set", "options.quant_history_1=0"
    done = cli(
        "compare",
        boards.model(),
        *sides,
        *BRIEF,
        "--metric",
        "throughput",
        "--junit",
        "j.xml",
        "--check-outputs",
        status=3,
    )
    assert re.search(r"eves +4 +2\n", done.stdout) and "+95.2% (+95.2% to +95.2%): slower  local/tidl" in done.stdout
    job = cli_json("show", "last")
    (cell,) = job["comparison"]["cells"]
    assert (cell["pairs"], cell["outputs_agree"], len(cell["runs"])) == (5, True, 10)
    assert cli_json("watch", "last", status=3) == job["comparison"] == cli_json("compare", job["id"], status=3)

    started = [each["run"] for each in log_events(Path("home/embedded.log"), "attempt started")]
    order = [next((run["repeat"], run["follows"]) for run in job["runs"] if run["id"] == id) for id in started]
    assert order == [(pair, second) for pair in range(5) for second in (False, True)]
    suite = ElementTree.parse("j.xml").find("testsuite")
    assert suite.get("failures") == "1" and suite.find("testcase/failure").get("message").endswith(": slower")
    assert "| local/tidl | +95.2% (+95.2% to +95.2%): slower |" in cli("export", "last", "--format", "markdown").stdout


def test_a_dry_run_lists_the_first_pairs_and_stores_nothing():
    found = cli_json("compare", models.relu(), "--set-b", "options.threads=1", "--dry-run")
    assert sorted((run["repeat"], run["params"]["side"]) for run in found["runs"]) == [
        (pair, side) for pair in range(5) for side in "AB"
    ]
    assert cli_json("jobs") == []


def test_outputs_that_differ_fail_whatever_the_times():
    a, b = models.dense("a.onnx"), models.dense("b.onnx", seed=1)
    found = cli_json(
        "compare", a, b, *QUICK_FLAGS, "--pairs", "2", "--check-outputs", "--inconclusive", "pass", status=4
    )
    assert found["cells"][0]["outputs_agree"] is False and "the output y differs" in found["cells"][0]["note"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("relu.onnx", "name a second model"),
        ("relu.onnx absent.onnx", "absent.onnx: no such file"),
        ("relu.onnx last", "cannot be paired with a stored job"),
        ("old new --warmup 1s", "taken for a stored job"),
        ("relu.onnx relu.onnx --metric medain", "did you mean median"),
        ("relu.onnx relu.onnx --margin 5", "such as 5%"),
        ("relu.onnx relu.onnx --rebuild", "neither side builds"),
        ("relu.onnx --set-b timing.idle=1ms", "measure different things: timing.idle_s is 0.0 in A and 0.001 in B"),
        ("relu.onnx --set-a options.provider=cpu --set-b engine=tensorrt", "a pair runs on one device"),
        ("relu.onnx swept.toml", "only [AB] has"),
    ],
)
def test_what_cannot_be_compared_is_refused_before_anything_runs(arguments, cause):
    Path("swept.toml").write_text(f'model = "{models.relu()}"\nsweep.dims.batch = [1, 2]')
    assert re.search(cause, cli("compare", *arguments.split(), status=2).stderr)


@pytest.mark.extended
def test_rebuilding_a_failed_side_and_a_metric_that_no_run_has():
    gpus.configure(gpus.simulated())
    flags = "--engine", "tensorrt", "--pairs", "2", *BRIEF
    found = cli_json("compare", models.relu(), models.dense(), *flags, "--rebuild", status=3)
    assert found["cells"][0]["ratio"] == pytest.approx(2, rel=0.03)
    assert [run["conditions"]["engine_cached"] for run in cli_json("show", "last")["runs"]] == [False] * 4
    assert (
        "no run has a power_w"
        in cli("compare", "relu.onnx", "relu.onnx", *flags, "--metric", "power_w", status=2).stderr
    )
    found = cli_json(
        "compare", "relu.onnx", *flags, "--set-b", "options.plugins=absent", "--inconclusive", "pass", status=1
    )
    assert found["verdict"] == "inconclusive" and "no plugin called absent" in found["cells"][0]["note"]
    assert ElementTree.fromstring(cli("export", "last", "--format", "junit").stdout).find("*/*/error") is not None


@pytest.mark.extended
def test_a_detached_comparison_survives_a_restart_and_a_lost_agent_and_keeps_its_pairs_together(lab):
    admin = lab.serve(lease="3s")
    # B is 4% and 6% slower in turn, which is never conclusive.
    agent = lab.agent("bbai", config=boards.am57x() + boards.am57x("new", alternate="1.04,1.06"))
    flags = "--set-b", "environment=new", "--on", "all", "--pairs", "12", "--detach", *BRIEF
    id = cli("compare", boards.model(), *flags).stdout.strip()
    runner_pid(agent.log, 4)  # the second of a pair
    agent.process.send_signal(signal.SIGKILL)
    agent.kill()
    others = admin.submit(boards.model(), {"on": "all", "repeats": 6, "timing.iterations": 1})
    agent.start("connected")
    until(lambda: admin.job(id).counts.get("succeeded", 0) >= 12)
    lab.server.kill()
    lab.server.start("serving")

    (cell,) = cli_json("watch", id, status=5)["cells"]
    runs = {run.id: run for run in admin.job(id).runs + admin.wait(others).runs}
    broken = {run.repeat for run in runs.values() if run.job == id and run.attempts > 1}
    assert (cell["verdict"], cell["pairs"], len(cell["runs"])) == ("inconclusive", 12, 2 * (12 + len(broken)))
    by_attempt = {attempt.id: run for run in runs.values() for attempt in run.attempt_log}
    order = [by_attempt[each["attempt"]] for each in log_events(agent.log, "runner started")]
    for before, run in zip(order, order[1:], strict=False):  # noqa: RUF007
        assert not run.follows or run.repeat in broken or (before.job, before.repeat) == (id, run.repeat)
    lab.assert_sound()


@pytest.mark.extended
@pytest.mark.parametrize(("choice", "status"), [("pass", 0), ("fail", 3)])
def test_a_change_too_near_the_margin_may_be_let_off_or_failed(choice, status):
    gpus.configure(boards.am57x() + boards.am57x("new", alternate="1.04,1.06"))
    flags = "--set-b", "environment=new", "--pairs", "2", "--inconclusive", choice, *BRIEF
    assert cli_json("compare", boards.model(), *flags, status=status)["verdict"] == "inconclusive"


@pytest.mark.extended
def test_an_upgrade_an_outlier_and_a_history_on_a_fleet(lab):
    admin = lab.serve()

    def config(name, slowdown, version="01.05.01"):
        return boards.am57x(alternate=slowdown, version=version, heap=Path(f"{name}.heap").absolute())

    agents = {name: lab.agent(name, config=config(name, 1)) for name in ("b1", "b2", "c1", "c2")}

    def measure(commit, *more):
        return cli_json(
            "run", boards.model(), "--on", "all", "--name", "net", "--tag", f"commit={commit}", *BRIEF, *more
        )["id"]

    def upgrade(name, *settings):
        agents[name].kill()
        (agents[name].home / "agent.toml").write_text(config(name, *settings))
        agents[name].start("connected")

    first, before = measure("a"), measure("b", "--repeats", "3")
    assert "No outlier among 4 devices" in cli("outliers", before).stdout
    upgrade("b1", 1.3, "01.06.00")
    one = measure("c")
    (suspect,) = cli_json("outliers", one, status=5)["outliers"]
    assert (suspect["device"], suspect["confirmed"]) == ("b1/tidl", False)
    assert suspect["differences"] == [{"key": "engine_version", "value": "01.06.00", "peers": "01.05.01"}]
    Path("net.bin").unlink()  # the coordinator has it
    assert "confirmed  b1/tidl" in cli("outliers", one, "--confirm", status=3).stdout
    assert "too small to judge" in cli("outliers", one, "--group-by", "engine_version", status=5).stdout

    for name, *settings in ("b2", 1.3, "01.06.00"), ("c1", 1.1), ("c2", 1.1):
        upgrade(name, *settings)
    after = measure("d", "--repeats", "3")
    shown = cli("compare", before, after, status=3).stdout
    assert (
        re.match(r"what differs.*\nengine_version +01.05.01 +01.06.00 +b[12]/tidl, b", shown)
        and shown.count("%): slower") == 4
    )
    (cell,) = cli_json("compare", before, after, "--controls", "c*", status=3)["cells"]
    assert (cell["device"], cell["ratio"]) == ("b1/tidl, b2/tidl", pytest.approx(131 / 111))
    assert [each["needed"] for each in cli_json("compare", first, after, status=5)["cells"]] == [5] * 4
    cli("compare", first, before, "--inconclusive", "pass", status=5)  # one launch is no evidence to let off
    assert "matches every device" in cli("compare", before, after, "--controls", "all", status=2).stderr

    (series,) = cli_json("history", "net")["series"]
    (step,) = series["steps"]
    assert (len(series["entries"]), step["job"], step["confirmed"]) == (4, after, False)
    assert {"key": "tags.commit", "a": "c", "b": "d"} in step["changes"] and "worse since" in cli(
        "history", "net"
    ).stdout
    assert "did you mean net" in cli("history", "nett", status=2).stderr
    paced = measure("e", "--set", "timing.idle=1s")
    assert "--allow-unlike" in cli("compare", after, paced, status=2).stderr
    cli("compare", after, paced, "--allow-unlike", status=5)
    assert len(admin.jobs()) == 6


@pytest.mark.extended
def test_the_example_gate(lab):
    lab.serve()
    for name in "b1", "b2":
        lab.agent(name, "--label", "class=bbai", config=boards.am57x(heap=Path(f"{name}.heap").absolute()))
    variables = {**os.environ, "PATH": f"{BIN}:{os.environ['PATH']}", "GITHUB_STEP_SUMMARY": "summary"}
    subprocess.run([ROOT / "examples/gate.sh", boards.model(), boards.model(), *BRIEF], env=variables, check=True)
    assert (
        Path("summary").read_text().startswith("### pass")
        and len(ElementTree.parse("verdict.xml").findall("*/testcase")) == 1
    )


def test_a_jobs_documents_treat_names_as_data(client):
    name = "<b>|*x*@me\x1b"
    job = client.run(
        {"name": name, "case": [{"case": name, "model": models.relu()}, {"model": models.swelling()}]},
        {"timing.iterations": 2},
    )
    markdown = cli("export", job.id, "--format", "markdown").stdout
    assert not re.search("[<*@\x1b]", markdown) and {
        line.count("|") for line in markdown.splitlines() if "1 of 1" in line
    } == {9}
    suite = ElementTree.fromstring(cli("export", job.id, "--format", "junit").stdout).find("testsuite")
    assert (suite.get("tests"), suite.get("failures"), suite.get("name")) == ("2", "1", "<b>|*x*@me\\x1b")


@pytest.mark.extended
def test_a_device_that_can_run_only_a_is_not_left_out_of_the_verdict(lab):
    lab.serve()
    lab.agent("both", config=boards.am57x() + boards.am57x("new"))
    lab.agent("old", config=boards.am57x())
    done = cli("compare", boards.model(), "--set-b", "environment=new", "--on", "all", *BRIEF, status=6)
    assert "old/tidl can run A but not B" in done.stderr
