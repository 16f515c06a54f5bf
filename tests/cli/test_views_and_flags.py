"""What the command line adds to the API: a flag for each parameter, and a view or a document of each result."""

import inspect
import json
from pathlib import Path

import pytest

import composites
import models
import parsers
from benchfleet import BadInput, Client
from benchfleet.api.commands import CommandClient
from benchfleet.report.comparisons import comparison_view
from benchfleet.report.diffs import diff_view
from benchfleet.report.graphs import graph_text
from benchfleet.report.history import history_view
from benchfleet.report.outliers import outliers_view
from benchfleet.report.show import show_view
from benchfleet.report.text import render
from helpers import QUICK, QUICK_FLAGS, cli

RUN_FLAGS = "--engine TensorRT --on all --warmup 0 --iterations 4 --duration 1s --input x=x.npy --set seed=1"
RUN_VALUES = {
    "engine": "tensorrt",
    "on": ["all"],
    "timing.warmup": "0",
    "timing.iterations": 4,
    "timing.duration": "1s",
    "inputs.x.file": "x.npy",
    "seed": 1,
}
SIDES = {"set_a": {"options.eves": 4}, "set_b": {"options.eves": 2}}
SIDE_FLAGS = "--set-a options.eves=4 --set-b options.eves=2"


@pytest.mark.parametrize(
    ("line", "method", "expected"),
    [
        (
            f"run m {RUN_FLAGS} --name n --tag a=b --repeats 3 --dim batch=2 --profile --sweep seed=1,2",
            "run",
            {
                "spec": "m",
                "values": RUN_VALUES
                | {"name": "n", "tags.a": "b", "repeats": 3, "dims.batch": 2, "collect.profile": True},
                "sweep": {"seed": [1, 2]},
            },
        ),
        (
            f"compare a b {RUN_FLAGS} {SIDE_FLAGS} --profile --dump-layers",
            "compare",
            {"a": "a", "b": "b", "values": RUN_VALUES | {"collect.profile": True, "collect.layers": True}, **SIDES},
        ),
        (
            "compare a --metric p99 --margin 9% --pairs 2 --inconclusive fail --check-outputs",
            "compare",
            {"a": "a", "metric": "p99", "margin": "9%", "pairs": 2, "inconclusive": "fail", "check_outputs": True},
        ),
        ("compare a --rebuild --controls c*", "compare", {"a": "a", "rebuild": True, "controls": "c*"}),
        ("compare a --allow-unlike", "compare", {"a": "a", "allow_unlike": True}),
        (
            "diff a b --cosine 0.9 --samples 40% --top1 41% --times",
            "diff",
            {"a": "a", "b": "b", "cosine": 0.9, "samples": "40%", "top1": "41%", "times": True},
        ),
        (
            f"explain a b {RUN_FLAGS} {SIDE_FLAGS} --repair out.onnx --worst 2",
            "explain",
            {"a": "a", "b": "b", "values": RUN_VALUES, **SIDES, "repair": Path("out.onnx"), "worst": 2},
        ),
        ("outliers j --confirm --group-by rack", "outliers", {"id": "j", "confirm": True, "group_by": "rack"}),
        ("show j --best median --where p99<1", "show", {"id": "j", "best": "median", "where": ["p99<1"]}),
        (
            "jobs --name o* --tag gpu=t* --owner ada --since 7d --until 1h",
            "jobs",
            {"name": "o*", "tags": {"gpu": "t*"}, "owner": "ada", "since": "7d", "until": "1h"},
        ),
        (
            f"graph m -s auto --measure --ceilings nominal {RUN_FLAGS}",
            "graph",
            {"model": "m", "values": RUN_VALUES, "split": "auto", "measure": True, "ceilings": "nominal"},
        ),
        ("roofline j --ceilings nominal", "roofline", {"id": "j", "ceilings": "nominal"}),
        ("doctor --on board --bundle r.zip", "doctor", {"on": "board", "bundle": Path("r.zip")}),
        ("report j -o r.html", "report", {"id": "j", "path": Path("r.html")}),
        (
            "import a b --spec s.toml --tag gpu=t4",
            "import_results",
            {"files": (Path("a"), Path("b")), "spec": Path("s.toml"), "tags": {"gpu": "t4"}},
        ),
        ("store gc --older-than 0 --yes", "store_gc", {"older_than": "0", "delete": True}),
    ],
)
def test_each_flag_reaches_its_parameter(monkeypatch, line, method, expected):
    signature, given = inspect.signature(getattr(Client, method)), {}

    def record(*arguments, **options):
        for name, value in signature.bind(*arguments, **options).arguments.items():
            if value and value != signature.parameters[name].default and name not in ("self", "on_progress"):
                given[name] = value
        raise BadInput("recorded")

    monkeypatch.setattr(CommandClient, method, record)
    cli(*line.split(), status=2)
    assert given == expected


def test_an_error_gives_its_remedy_as_a_flag():
    Path("tool.log").write_text("avg latency: 1.5 ms")
    assert "--spec" in cli("import", "tool.log", status=2).stderr
    assert "--allow-unlike" in cli("compare", models.relu(), "--set-b", "timing.idle=1ms", status=2).stderr


def test_beyond_loopback_the_dashboard_needs_a_token():
    assert "needs a token" in cli("dashboard", "--listen", "0.0.0.0:0", status=2).stderr


def test_an_export_without_a_path_is_all_of_stdout(client):
    Path("a.log").write_text(parsers.TRTEXEC_LOG)
    client.export(client.import_results("a.log"), "trtexec-profile", "profile.json")
    printed = cli("export", "last", "--format", "trtexec-profile").stdout
    assert json.loads(printed) == json.loads(Path("profile.json").read_text())


def test_graph_prints_its_costs_with_their_tabs(client):
    found = client.graph(composites.softmax(), split="y|top", estimate=True, naive=True)
    printed = cli("graph", composites.softmax(), "-s", "y|top", "-e", "-i").stdout
    assert printed == graph_text(found, with_costs=True) + "\n"


@pytest.mark.extended
def test_commands_on_stored_jobs_print_their_views(client):
    values = QUICK | {"name": "net", "collect.layers": True}
    a, b = (client.run(models.dense(f"{seed}.onnx", seed=seed), values).id for seed in (0, 1))
    best = client.show(a, best="median", where="p99<0")
    for arguments, status, view in (
        (["diff", a, b], 4, diff_view(client.diff(a, b), everything=False)),
        (["outliers", a], 5, outliers_view(client.outliers(a))),
        (["history", "net"], 0, history_view(client.history("net").series)),
        (["show", a, "--best", "median", "--where", "p99<0"], 0, show_view(best, None, "median", each_run=False)),
    ):
        assert cli(*arguments, status=status).stdout == render(view) + "\n", arguments[0]
    printed = cli("explain", a, b, status=4).stdout
    assert printed == render(show_view(client.show("last"), None, None, each_run=False)) + "\n"


DOCUMENTS = "--markdown", "given.markdown", "--junit", "given.junit"


def assert_documents_are_exports(client):
    for format in "markdown", "junit":
        client.export("last", format, "exported")
        assert Path(f"given.{format}").read_text() == Path("exported").read_text()


@pytest.mark.extended
def test_run_writes_its_documents_when_a_budget_is_broken(client):
    printed = cli("run", models.relu(), *QUICK_FLAGS, "--set", "expect.p99.max=1e-9", *DOCUMENTS, status=3).stdout
    assert "1 of 1 check failed" in printed
    assert_documents_are_exports(client)


@pytest.mark.extended
def test_compare_prints_its_verdict_and_writes_its_documents(client):
    sides = models.dense("a.onnx"), models.dense("b.onnx", seed=1)
    printed = cli("compare", *sides, *QUICK_FLAGS, "--pairs", "2", "--check-outputs", *DOCUMENTS, status=4).stdout
    assert printed == render(comparison_view(client.watch("last"))) + "\n"
    assert_documents_are_exports(client)


@pytest.mark.extended
def test_a_detached_comparison_prints_its_id(lab):
    admin = lab.serve()
    lab.agent("a")
    printed = cli("compare", models.relu(), "relu.onnx", "--on", "all", "--pairs", "12", "--detach").stdout
    job = admin.job(printed.strip())
    assert (printed, job.gate.pairs) == (f"{job.id}\n", 12)
    admin.cancel(job)
