"""The Python API as a notebook or a test suite uses it."""

import dataclasses
import json
import multiprocessing
import signal
import threading
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pandas
import pytest

import benchfleet
import models
from benchfleet.transport import embedded
from benchfleet.transport.connection import Connection
from benchfleet.transport.home import Home
from helpers import QUICK, cli, needed_package, raises, runner_pid, until

EVERYTHING = {**QUICK, "collect": {"profile": True, "layers": True}, "dims.batch": 1, "name": "detector"}
BUDGETED = {**QUICK, "expect.p99.max": 1000, "collect.profile": True, "tags.commit": "abc"}


def test_a_session_in_a_notebook(client):
    old, new = models.dense("old.onnx"), models.dense("new.onnx")
    result = client.compare(old, new, QUICK, margin="100000%", pairs=5, check_outputs=True)
    assert (result.ok, result.exit_status, result.verdict) == (True, 0, "pass")
    assert result.to_pandas()[["ratio", "outputs_agree"]].values.tolist() == [[result.cells[0].ratio, True]]

    job, other = client.run(old, EVERYTHING), client.run(models.dense("other.onnx", seed=1), EVERYTHING)
    a, b = job.runs[0], other.runs[0]
    assert client.diff(a, a).ok
    assert client.diff(a, b).to_pandas().set_index("name")["ok"].to_dict() == dict.fromkeys(client.tensors(a), False)
    assert client.explain(a, b).layers[0].nodes[0] == "matmul"
    assert client.history("detector").to_pandas()["job"].tolist() == [job.id, other.id]
    assert client.outliers(job).to_pandas()["verdict"].tolist() == ["not judged"]
    assert client.inspect(Path(old)).to_pandas()["role"].tolist() == ["input", "output", "layer", "layer", "layer"]
    assert client.graph(old, dims={"batch": 2}).whole.macs == 2 * 8 * 8
    assert client.pin(job, "release").job == client.job("release").id == job.id
    assert np.load(client.export(job, "npz", Path("layers.npz")).path)["y"].shape == (1, 8)
    client.export(job, "trtexec-times", "times.json")
    assert client.import_results("times.json", warmup=0).runs[0].summary.iterations == 3
    assert "Slowest layers" in Path(client.report(job.id, "job.html").path).read_text()
    assert [listed.id for listed in client.jobs(name="detect*")] == [other.id, job.id]
    assert client.jobs(until=date(2020, 1, 1)) == []
    assert client.job(job.id).to_pandas()["latency_ms.median"].tolist() == [a.summary.latency_ms.median]


def test_csv_has_the_same_table_as_a_dataframe(client):
    job = client.run(models.dense(), BUDGETED, sweep={"dims.batch": [1, 2]})
    client.export(job, "csv", "runs.csv")
    frame, csv = job.to_pandas(), pandas.read_csv("runs.csv", dtype={"job": str, "run": str})
    assert list(frame) == list(csv)
    for column in "run", "dims.batch", "latency_ms.p99", "peak_memory_mib":
        assert frame[column].tolist() == pytest.approx(csv[column].tolist())
    assert job.to_pandas("checks")["threshold"].tolist() == [1000, 1000]
    assert job.runs[1].to_pandas().iloc[0]["run"] == job.runs[1].id
    assert client.trace(job.runs[0]).to_pandas()["latency_ms"].median() == job.runs[0].summary.latency_ms.median
    with raises("unknown_name"):
        job.to_pandas("layer")


@pytest.mark.extended
def test_parquet_has_the_same_tables_as_dataframes(client):
    needed_package("pyarrow")
    job = client.run(models.dense(), BUDGETED, sweep={"dims.batch": [1, 2]})
    frame = job.to_pandas()
    client.export(job, "parquet", "tables")
    assert pandas.read_parquet("tables/runs.parquet")["latency_ms_p99"].tolist() == frame["latency_ms.p99"].tolist()
    for table in "attributes", "metrics", "checks", "layers":
        pandas.testing.assert_frame_equal(
            pandas.read_parquet(f"tables/{table}.parquet"), job.to_pandas(table), check_dtype=False
        )


def test_a_job_is_ok_by_the_same_rule_alone_and_in_a_list(client):
    jobs = [
        client.run(models.relu(), QUICK),
        client.run(models.relu(), {**QUICK, "expect.p99.max": 1e-9}),
        client.run(models.swelling(), QUICK),
    ]
    assert [(job.ok, job.exit_status, job.runs[0].exit_status) for job in jobs] == [
        (True, 0, 0),
        (False, 3, 3),
        (False, 1, 1),
    ]
    listed = client.jobs()
    assert [job.exit_status for job in reversed(listed)] == [0, 3, 1]
    assert listed.to_pandas()["ok"].tolist() == [False, False, True]
    assert isinstance(listed, list)
    with raises("no_result"):
        listed[0].to_pandas()


def test_results_show_briefly_and_names_stay_text_in_jupyter(client):
    name = "<script>alert(1)</script>"
    job = client.run({"name": name * 5, "case": [{"case": name, "model": models.relu()}]}, QUICK)
    for result in job, job.runs[0], client.jobs(), client.history(job.name), client.outliers(job), client.show(job):
        assert len(repr(result)) < 200
        assert "&lt;script&gt;" in result._repr_html_()
        assert "<script" not in result._repr_html_()
        assert json.loads(json.dumps(result.to_dict(), allow_nan=False)) == result.to_dict()
    assert {"gate", "cells"} <= dataclasses.asdict(job).keys()


def test_a_timeout_leaves_a_waited_job_running_and_cancels_a_run(client):
    id, updates = client.submit(models.loop()), []
    with raises("timeout", TimeoutError) as caught:
        client.wait(id, updates.append, timeout=0)
    assert caught.value.job == id
    assert updates[-1].state in ("queued", "running")
    assert client.job(id).exit_status == 5
    client.cancel(id)

    with raises("timeout", benchfleet.WaitTimeout) as caught:
        client.run(models.loop(), timeout=timedelta(milliseconds=1))
    assert client.job(caught.value.job).state == "cancelled"

    assert client.run(models.relu(), QUICK, timeout="5m", on_progress=updates.append).ok
    assert updates[-1].counts == {"succeeded": 1}


def test_an_idle_client_blocks_nobody_and_a_busy_one_does(client, own_home):
    assert client.run(models.relu(), QUICK).ok
    with benchfleet.connect() as other:
        assert other.run(models.relu(), QUICK).ok  # which would wait for ever
    assert client.devices()[0].state == "idle"
    until(lambda: client.jobs() and not Home(own_home).announced())  # reading does not keep the machine

    endless = client.submit(models.loop())
    with benchfleet.connect() as other:
        with raises("timeout"):
            other.run(models.relu(), QUICK, timeout=1.5)
        assert client.job(endless).state == "running"
        other.cancel(endless)
        assert other.run(models.relu(), QUICK).ok


def test_a_job_that_nobody_waits_for_ends_before_its_client_lets_go(client, own_home):
    id = client.submit(models.relu(), {**QUICK, "repeats": 4})
    until(lambda: not Home(own_home).announced())
    assert client.job(id).counts == {"succeeded": 4}


def test_reading_starts_no_coordinator(monkeypatch):
    with benchfleet.connect() as client:
        job = client.run(models.dense(), EVERYTHING)
    monkeypatch.setattr(embedded, "coordinator", lambda *_: pytest.fail("a coordinator was started"))
    threads = set(threading.enumerate())
    with benchfleet.connect() as client:
        assert client.wait("last") == client.job(job) == job
        assert client.jobs()[0].id == client.history("detector").series[0].entries[0].job == job.id
        assert client.diff(job, job).ok
        assert len(client.trace(job).latency_ms) == 3
        assert client.store_check().ok
        assert not client.store_gc(older_than=0).deleted
        assert client.keys() == []
        client.report(job)
        assert set(threading.enumerate()) <= threads


def test_history_makes_one_request(client, monkeypatch):
    for _ in range(3):
        client.run(models.relu(), {**QUICK, "name": "nightly"})
    requests, call = [], Connection.call
    monkeypatch.setattr(
        Connection, "call", lambda self, request, *more: requests.append(request) or call(self, request, *more)
    )
    assert len(client.history("nightly").series[0].entries) == 3
    assert len(requests) == 1


@pytest.mark.parametrize(
    ("method", "arguments", "options", "code", "parameter", "flags", "flag"),
    [
        (
            "compare",
            ["relu.onnx", "relu.onnx"],
            {"metric": "medain"},
            "unknown_name",
            "metric",
            ["--metric", "medain"],
            "--metric",
        ),
        (
            "compare",
            ["relu.onnx", "relu.onnx"],
            {"margin": "5"},
            "invalid_value",
            "margin",
            ["--margin", "5"],
            "--margin",
        ),
        ("compare", ["relu.onnx", "relu.onnx"], {"pairs": 1}, "invalid_value", "pairs", ["--pairs", "1"], "--pairs"),
        ("compare", ["relu.onnx", "relu.onnx"], {"rebuild": True}, "no_effect", "rebuild", ["--rebuild"], "--rebuild"),
        ("diff", ["a", "b"], {"atol": float("nan")}, "invalid_value", "atol", ["--atol", "nan"], "--atol"),
        ("jobs", [], {"since": "soon"}, "invalid_value", "since", ["--since", "soon"], "--since"),
        ("graph", ["relu.onnx"], {"dims": {"n": 1}}, "unknown_name", "dims.n", ["--dim", "n=1"], "--dim n"),
        ("reserve", ["all"], {"period": "long"}, "invalid_value", "period", ["--for", "long"], "--for"),
    ],
)
def test_an_error_names_a_parameter_and_its_command_the_flag(
    client, method, arguments, options, code, parameter, flags, flag
):
    models.relu()
    with raises(code, benchfleet.BadInput) as caught:
        getattr(client, method)(*arguments, **options)
    assert caught.value.parameter == parameter
    assert "--" not in str(caught.value)
    client.close()
    error = json.loads(cli(method, *arguments, *flags, "--json", status=2).stdout)["error"]
    assert error == {"code": code, "message": str(caught.value).replace(f"`{parameter}`", flag)}


def test_a_margin_that_is_meant_as_a_percentage_is_pointed_out(client):
    with pytest.warns(UserWarning, match="5 is 500%"), raises("not_found"):
        client.history("absent", margin=5)


def test_an_error_keeps_its_code_across_the_wire_and_last_may_be_local(lab):
    lab.serve()
    operator = lab.person("ada", "operator")
    with raises("not_found", benchfleet.BadInput):
        operator.job("abc")
    with raises("access_refused", benchfleet.LabError):
        operator.keys()
    with benchfleet.connect(lab.folder / "ada", local=True) as local:
        job = local.run(models.relu(), QUICK)
    assert operator.job("last") == job
    assert len(operator.trace(job.runs[0]).latency_ms) == 3
    assert operator.jobs() == []


@pytest.mark.extended
def test_a_comparisons_job_does_not_pass_for_its_verdict(client):
    fast, slow = models.loop("fast.onnx", trips=1), models.loop("slow.onnx", trips=50_000)
    job = client.wait(client.submit_comparison(fast, slow, QUICK, pairs=5))
    assert (job.state, job.ok, job.exit_status, client.jobs()[0].ok) == ("succeeded", None, 5, None)
    assert (client.watch(job).ok, client.show(job).ok, client.show(job).exit_status) == (False, False, 3)


def test_a_failing_callback_cancels_the_job(client):
    with pytest.raises(ZeroDivisionError):
        client.run(models.loop(), on_progress=lambda progress: 1 / 0)
    assert client.job("last").state == "cancelled"


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_keep_the_machine(client, own_home):
    id = client.submit(models.loop())
    runner_pid(own_home / "embedded.log")
    child = multiprocessing.get_context("fork").Process(target=signal.pause)
    child.start()
    try:
        client.cancel(id)
        until(lambda: not Home(own_home).announced())
        assert client.run(models.relu(), QUICK, timeout=60).ok
    finally:
        child.kill()
        child.join()


def test_an_export_of_a_job_that_was_running_shows_how_it_ended(client):
    early = client.job(client.submit(models.loop()))
    client.cancel(early)
    assert "loop: cancelled" in Path(client.export(early, "markdown", "job.md").path).read_text()


def test_arguments_as_notebooks_give_them(client):
    assert list(client.jobs(np.int64(3), since=timedelta(days=1)).to_pandas()["ok"]) == []
    assert client.graph(models.dense(), {"dims.batch": 2}).whole.macs == 2 * 8 * 8
    with raises("invalid_value", benchfleet.BadInput):
        client.drain(["a", "b"])
    job = client.run(models.relu(), QUICK)
    assert list(job.to_pandas("checks")["ok"]) == list(job.to_pandas("layers")["mean_ms"]) == []
    assert repr(client.trace(job)).startswith("Trace(iterations=3, ")
