"""`bisect` from its arguments to its report, on an engine whose cost follows from its version. Also resuming."""

import signal
from pathlib import Path

import pytest

import benchfleet
import gpus
import models
import plugins
from helpers import cli, cli_json, finish, raises, start, until
from wheels import Index

BRIEF = {"engine": "versioned", "timing.warmup": "0", "timing.iterations": 1}
FLAGS = ["--engine", "versioned", "--warmup", "0", "--iterations", "1", "--metric", "cost", "--pairs", "2"]


@pytest.fixture(autouse=True)
def versioned(monkeypatch):
    plugins.use_site(monkeypatch)
    plugins.install_standin("versioned")
    models.relu()


def over(client, count, options, values=(), **others):
    others = others if others.get("check_outputs") else {"metric": "cost", "pairs": 2, **others}
    values = BRIEF | {"options": options} | dict(values)
    return client.bisect("relu.onnx", values, over={"options.version": range(1, count + 1)}, **others)


def test_the_version_and_its_layer_are_found_and_stored(client):
    found = over(client, 4, {"slow_from": 3, "broken": [1]})
    assert (found.verdict, found.last_good, found.first_bad, found.exit_status) == ("found", 2, 3, 3)
    assert (found.ratio, found.low, found.high) == pytest.approx((1.2, 1.2, 1.2))
    assert (found.skipped, "no such operator" in found.skip_reasons[0]) == ([1], True)
    assert [(step.a, step.b) for step in found.steps] == [(2, 4), (2, 3), (2, 3)]
    assert len({step.job for step in found.steps}) == found.comparisons == 3
    assert (found.layers[0].name, found.layers[0].delta_ms) == ("changing", pytest.approx(0.2))
    assert len(client.jobs(tags={"search": found.id})) == 4
    assert client.show("last") == client.show(found.id[:8]) == found
    assert "found: options.version 3 is slower than 2, by +20.0%" in cli("show", "last").stdout
    client.report(found)
    assert "changing" in Path("report.html").read_text()


@pytest.mark.extended
def test_none_and_inconclusive_are_said_when_they_are_true(client):
    flat = over(client, 8, {})
    assert (flat.verdict, flat.exit_status, flat.comparisons, flat.first_bad) == ("none", 0, 1, None)
    assert over(client, 8, {}).id != flat.id  # a finished search is not replayed
    for count, options, words in (
        (4, {"creep": 0.03}, "creep"),
        (3, {"broken": [3]}, "after it cannot run"),
        (3, {"broken": [1], "slow_from": 2}, "before 2 cannot run"),
        (2, {"broken": [1, 2]}, "Fewer than two"),
    ):
        result = over(client, count, options)
        assert (result.verdict, result.exit_status, result.first_bad) == ("inconclusive", 5, None)
        assert words in cli("show", result.id, COLUMNS=300).stdout
    gap = over(client, 3, {"slow_from": 2, "broken": [2]})
    assert (gap.last_good, gap.first_bad, gap.notes) == (1, 3, ["The change may have come in 2, which could not run."])


@pytest.mark.extended
def test_outputs_are_checked_and_noise_is_not_blamed(client):
    found = over(client, 6, {"wrong_from": 5, "slow_from": 2}, check_outputs=True)
    assert (found.last_good, found.first_bad, found.exit_status, found.ratio) == (4, 5, 4, None)
    assert over(client, 6, {"slow_from": 2}, check_outputs=True).verdict == "none"
    noisy = over(client, 3, {"random": True}, check_outputs=True)
    assert (noisy.verdict, noisy.notes) == ("inconclusive", ["The outputs of 1 differ from one run to the next."])


@pytest.mark.extended
def test_over_models_on_onnx_runtime(client):
    names = [Path(models.dense(f"v{number}.onnx", seed=int(number >= 4))) for number in range(1, 6)]
    names[1].write_bytes(names[1].read_bytes()[:50])
    found = client.bisect(over={"model": names}, check_outputs=True)
    assert (found.last_good, found.first_bad, found.skipped) == ("v3.onnx", "v4.onnx", ["v2.onnx"])


@pytest.mark.parametrize(
    ("code", "arguments"),
    [
        ("missing_argument", {}),
        ("missing_argument", {"over": {"seed": [1, 2]}, "package": "x"}),
        ("missing_argument", {"package": "x"}),
        ("invalid_value", {"package": "x==1", "first": "1"}),
        ("invalid_value", {"package": "x", "first": "1 --pre"}),
        ("invalid_value", {"package": "x", "first": "1", "last": "2.*.1"}),
        ("not_found", {"over": {"environment": ["default", "defualt"]}}),
        ("invalid_value", {"over": {"seed": [1]}}),
        ("invalid_value", {"over": {"seed": [0, 1, 0]}}),
        ("invalid_value", {"over": {"options.threads": [1, "two"]}}),
        ("not_found", {"over": {"model": ["relu.onnx", "missing.onnx"]}}),
        ("no_effect", {"over": {"on": ["a", "b"]}}),
        ("no_effect", {"over": {"seed": [1, 2]}, "first": "1"}),
        ("no_effect", {"over": {"seed": [1, 2]}, "check_outputs": True, "margin": 0.1}),
        ("conflict", {"over": {"seed": [1, 2], "dims.batch": [1, 2]}}),
        ("conflict", {"over": {"timing.iterations": [1, 2]}}),
    ],
)
def test_what_is_refused_before_anything_runs(client, code, arguments):
    with raises(code, benchfleet.BadInput):
        client.bisect("relu.onnx", {"timing.iterations": 3}, **arguments)
    assert client.jobs() == []


def finished_runs(client):
    runs = (run for job in client.jobs() for run in client.job(job).runs)
    return {run.id: run.attempt_log for run in runs if run.state == "succeeded"}


@pytest.mark.extended
@pytest.mark.parametrize(("ending", "on_a_fleet"), [("SIGINT", False), ("SIGKILL", False), ("SIGKILL", True)])
def test_it_resumes_without_measuring_again(lab, ending, on_a_fleet):
    words = ["bisect", "relu.onnx", "--over", "options.version=1,2,3,4", "--set", "options.slow_from=2", *FLAGS]
    if on_a_fleet:
        lab.serve()
        lab.agent("a"), lab.agent("b")
        words += ["--on", "all"]
    with benchfleet.connect() as client:
        process = start(*words)
        until(lambda: len(finished_runs(client)) >= 5)
        process.send_signal(signal.Signals[ending])
        finish(process, 130 if ending == "SIGINT" else -9)
        before, id = finished_runs(client), client.jobs()[0].tags["search"]
        assert "has not finished" in cli("show", id, status=2).stderr
        found = cli_json(*words, status=3)
        assert (found["id"], found["first_bad"], len(client.jobs())) == (id, 2, found["comparisons"])
        assert before.items() <= finished_runs(client).items()
        assert len({run.device for job in client.jobs() for run in client.job(job).runs}) == 1


@pytest.mark.extended
def test_a_search_that_is_given_up_starts_anew(client):
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        over(client, 2, {}, on_progress=interrupt)
    id = client.jobs()[0].tags["search"]
    assert "gave up" in cli("cancel", id[:8]).stdout
    assert over(client, 2, {}).id != id


@pytest.mark.extended
def test_a_packages_releases_are_listed_installed_and_removed(monkeypatch):
    index = Index("index")
    for name, value in index.variables.items():
        monkeypatch.setenv(name, value)
    index.add("versioned", "10.5.dev1")
    index.add("helper", "1")
    index.add("helper", "2")
    for version in 1, 2, 9, 10, 11, 13:
        index.add_engine(version, requires=["absent"] if version == 2 else [])
    index.add_engine(12, tag="cp27-cp27m-win32")
    gpus.configure('allow_packages = ["versioned", "helper"]')
    words = ["bisect", "relu.onnx", *FLAGS, "--set", "options.slow_from=10"]
    found = cli_json(*words, "--package", "versioned", "--from", "2", "--with", "helper==1", status=3)
    assert found["versions"] == ["2.0", "9.0", "10.0", "11.0", "13.0"]
    assert (found["last_good"], found["first_bad"], found["skipped"]) == ("9.0", "10.0", ["2.0"])
    assert {"key": "packages.versioned", "a": "9.0", "b": "10.0"} in found["conditions"]
    kept = {each["name"]: each["packages"] for each in cli_json("env", "list") if each["packages"]}
    assert kept == {name: {"helper": "1", "versioned": name.split("-")[1]} for name in found["environments"]}

    assert "no release" in cli(*words, "--package", "versioned", "--from", "11", "--to", "9", status=2).stderr
    assert "--with" in cli(*words, "--package", "helper", "--from", "1", status=2).stderr
    assert "allow_packages" in cli(*words, "--package", "numpy", "--from", "1", status=2).stderr
    assert len(cli_json("env", "list")) == 3


@pytest.mark.extended
def test_a_search_resumes_with_the_environments_as_they_are_now(monkeypatch):
    index = Index("index")
    for name, value in index.variables.items():
        monkeypatch.setenv(name, value)
    for version in 1, 2, 3, 4:
        index.add_engine(version)
    gpus.configure('allow_packages = ["versioned"]')

    def search(client, stop_after=None, **where):
        def on_progress(_):
            if stop_after and any(stop_after in job.name for job in client.jobs()[1:]):
                raise KeyboardInterrupt

        values = BRIEF | {"options.slow_from": 3}
        return client.bisect("relu.onnx", values, metric="cost", pairs=2, on_progress=on_progress, **where)

    with benchfleet.connect() as client:
        for name, version in zip("abc", (1, 2, 4), strict=True):
            client.env_create(name, [f"versioned=={version}"])
        with pytest.raises(KeyboardInterrupt):
            search(client, "b against a", over={"environment": list("abc")})
        client.env_remove("b")
        assert [entry.action for entry in client.audit(subject="b")] == ["env remove", "env create"]
        client.env_create("b", ["versioned==3"])
        assert search(client, over={"environment": list("abc")}).first_bad == "b"

        with pytest.raises(KeyboardInterrupt):
            search(client, "4.0 against 1.0", package="versioned", first="1.x", last="4")
        client.env_remove(next(each.name for each in client.env_list() if each.name.startswith("versioned-1.0")))
        assert search(client, package="versioned", first="1.x", last="4").first_bad == "3.0"
