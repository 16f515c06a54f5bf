"""Comparisons in pairs. The stand-in board has exact times, so each verdict is certain."""

import os
import re
import signal
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

import benchfleet
import boards
import gpus
import models
from benchfleet import BadInput, LabError
from benchfleet.report.comparisons import comparison_view
from benchfleet.report.text import render
from helpers import BIN, QUICK, ROOT, log_events, raises, runner_pid, until

BRIEF = {"timing.warmup": "0", "timing.iterations": 4}
UPGRADED = {"environment": "new"}


def exported(client, id, format):
    return Path(client.export(id, format, "exported").path).read_text()


def test_a_slowdown_fails_the_gate_and_is_exported(client):
    gpus.configure(boards.am57x())
    found = client.compare(
        boards.model(),
        values=BRIEF | {"options.quant_history_1": 0},
        set_a={"options.eves": 4},
        set_b={"options.eves": 2},
        metric="throughput",
        check_outputs=True,
    )
    (cell,) = found.cells
    assert (found.exit_status, cell.pairs, cell.outputs_agree, len(cell.runs)) == (3, 5, True, 10)
    shown = render(comparison_view(found))
    assert re.search(r"eves +4 +2\n", shown)
    assert "+95.2% (+95.2% to +95.2%): slower  local/tidl" in shown
    job = client.show("last")
    assert found == job.comparison == client.watch("last") == client.compare(job.id)

    started = [each["run"] for each in log_events(Path("home/embedded.log"), "attempt started")]
    order = [next((run.repeat, run.follows) for run in job.runs if run.id == id) for id in started]
    assert order == [(pair, second) for pair in range(5) for second in (False, True)]
    suite = ElementTree.fromstring(exported(client, found, "junit")).find("testsuite")
    assert suite.get("failures") == "1"
    assert suite.find("testcase/failure").get("message").endswith(": slower")
    assert "| local/tidl | +95.2% (+95.2% to +95.2%): slower |" in exported(client, "last", "markdown")


def test_a_dry_run_lists_the_first_pairs_and_stores_nothing(client):
    found = client.dry_run_comparison(models.relu(), set_b={"options.threads": 1})
    assert sorted((run.repeat, run.params["side"]) for run in found.runs) == [
        (pair, side) for pair in range(5) for side in "AB"
    ]
    assert client.jobs() == []


def test_outputs_that_differ_fail_whatever_the_times(client):
    a, b = models.dense("a.onnx"), models.dense("b.onnx", seed=1)
    found = client.compare(a, b, QUICK, pairs=2, check_outputs=True, inconclusive="pass")
    assert found.exit_status == 4
    assert found.cells[0].outputs_agree is False
    assert "the output y differs" in found.cells[0].note


@pytest.mark.parametrize(
    ("sides", "options", "code", "fact"),
    [
        ("relu.onnx", {}, "missing_argument", "second model"),
        ("relu.onnx absent.onnx", {}, "not_found", "absent.onnx: no such file"),
        ("relu.onnx last", {}, "not_found", "paired with a stored job"),
        ("old new", {"values": {"timing.warmup": "1s"}}, "no_effect", "old .* stored job"),
        ("relu.onnx relu.onnx", {"metric": "medain"}, "unknown_name", "did you mean median"),
        ("relu.onnx relu.onnx", {"margin": "5"}, "invalid_value", "such as 5%"),
        ("relu.onnx relu.onnx", {"rebuild": True}, "no_effect", "`rebuild`.*neither side"),
        ("relu.onnx", {"set_b": {"timing.idle": "1ms"}}, "not_comparable", "timing.idle_s is 0.0 in A and 0.001 in B"),
        (
            "relu.onnx",
            {"set_a": {"options.provider": "cpu"}, "set_b": {"engine": "tensorrt"}},
            "not_comparable",
            "one device",
        ),
        ("relu.onnx swept.toml", {}, "not_comparable", "only [AB] has"),
    ],
)
def test_what_cannot_be_compared_is_refused_before_anything_runs(client, sides, options, code, fact):
    Path("swept.toml").write_text(f'model = "{models.relu()}"\nsweep.dims.batch = [1, 2]')
    with raises(code, BadInput) as caught:
        client.compare(*sides.split(), **options)
    caught.match(fact)


ON_TENSORRT = BRIEF | {"engine": "tensorrt"}


@pytest.mark.extended
def test_rebuilding_uses_no_cached_engine(client):
    gpus.configure(gpus.simulated())
    found = client.compare(models.relu(), models.dense(), ON_TENSORRT, pairs=2, rebuild=True)
    assert (found.exit_status, found.cells[0].ratio) == (3, pytest.approx(2, rel=0.03))
    assert [run.conditions["engine_cached"] for run in client.job(found.id).runs] == [False] * 4


@pytest.mark.extended
def test_a_metric_that_no_run_has_is_refused(client):
    gpus.configure(gpus.simulated())
    with raises("unknown_name", BadInput) as caught:
        client.compare(models.relu(), "relu.onnx", ON_TENSORRT, pairs=2, metric="power_w")
    caught.match("no run has a power_w")


@pytest.mark.extended
def test_a_side_that_failed_is_not_let_off(client):
    gpus.configure(gpus.simulated())
    broken = {"options.plugins": "absent"}
    found = client.compare(models.relu(), values=ON_TENSORRT, set_b=broken, pairs=2, inconclusive="pass")
    assert (found.exit_status, found.verdict) == (1, "inconclusive")
    assert "no plugin called absent" in found.cells[0].note
    assert ElementTree.fromstring(exported(client, "last", "junit")).find("*/*/error") is not None


@pytest.mark.extended
def test_a_detached_comparison_survives_a_restart_and_a_lost_agent_and_keeps_its_pairs_together(lab):
    admin = lab.serve(lease="3s")
    # B is 4% and 6% slower in turn, which is never conclusive.
    agent = lab.agent("bbai", config=boards.am57x() + boards.am57x("new", alternate="1.04,1.06"))
    with benchfleet.connect() as submitter:
        id = submitter.submit_comparison(boards.model(), values=BRIEF | {"on": "all"}, set_b=UPGRADED, pairs=12)
    runner_pid(agent.log, 4)  # the second of a pair
    agent.process.send_signal(signal.SIGKILL)
    agent.kill()
    others = admin.submit(boards.model(), {"on": "all", "repeats": 6, "timing.iterations": 1})
    agent.start("connected")
    until(lambda: admin.job(id).counts.get("succeeded", 0) >= 12)
    lab.server.kill()
    lab.server.start("serving")

    found = admin.watch(id)
    (cell,) = found.cells
    runs = {run.id: run for run in admin.job(id).runs + admin.wait(others).runs}
    broken = {run.repeat for run in runs.values() if run.job == id and run.attempts > 1}
    assert found.exit_status == 5
    assert (cell.verdict, cell.pairs, len(cell.runs)) == ("inconclusive", 12, 2 * (12 + len(broken)))
    by_attempt = {attempt.id: run for run in runs.values() for attempt in run.attempt_log}
    order = [by_attempt[each["attempt"]] for each in log_events(agent.log, "runner started")]
    for before, run in zip(order, order[1:], strict=False):  # noqa: RUF007
        assert not run.follows or run.repeat in broken or (before.job, before.repeat) == (id, run.repeat)
    lab.assert_sound()


@pytest.mark.extended
@pytest.mark.parametrize(("choice", "status"), [("pass", 0), ("fail", 3)])
def test_a_change_too_near_the_margin_may_be_let_off_or_failed(client, choice, status):
    gpus.configure(boards.am57x() + boards.am57x("new", alternate="1.04,1.06"))
    found = client.compare(boards.model(), values=BRIEF, set_b=UPGRADED, pairs=2, inconclusive=choice)
    assert (found.verdict, found.exit_status) == ("inconclusive", status)


@pytest.mark.extended
def test_the_example_gate(lab):
    lab.serve()
    for name in "b1", "b2":
        lab.agent(name, "--label", "class=bbai", config=boards.am57x(heap=Path(f"{name}.heap").absolute()))
    variables = {**os.environ, "PATH": f"{BIN}:{os.environ['PATH']}", "GITHUB_STEP_SUMMARY": "summary"}
    flags = "--warmup", "0", "--iterations", "4"
    subprocess.run([ROOT / "examples/gate.sh", boards.model(), boards.model(), *flags], env=variables, check=True)
    assert Path("summary").read_text().startswith("### pass")
    assert len(ElementTree.parse("verdict.xml").findall("*/testcase")) == 1


def test_a_jobs_documents_treat_names_as_data(client):
    name = "<b>|*x*@me\x1b"
    job = client.run(
        {"name": name, "case": [{"case": name, "model": models.relu()}, {"model": models.swelling()}]},
        {"timing.iterations": 2},
    )
    markdown = exported(client, job.id, "markdown")
    assert not re.search("[<*@\x1b]", markdown)
    assert {line.count("|") for line in markdown.splitlines() if "1 of 1" in line} == {9}
    suite = ElementTree.fromstring(exported(client, job.id, "junit")).find("testsuite")
    assert (suite.get("tests"), suite.get("failures"), suite.get("name")) == ("2", "1", "<b>|*x*@me\\x1b")


@pytest.mark.extended
def test_a_device_that_can_run_only_a_is_not_left_out_of_the_verdict(lab):
    admin = lab.serve()
    lab.agent("both", config=boards.am57x() + boards.am57x("new"))
    lab.agent("old", config=boards.am57x())
    with raises("no_device", LabError) as caught:
        admin.compare(boards.model(), values=BRIEF | {"on": "all"}, set_b=UPGRADED)
    caught.match("old/tidl can run A but not B")
