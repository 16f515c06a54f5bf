"""Comparing with a stored job: a new model against it, and other units of its class."""

import json
import os
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

import benchfleet
import models
from benchfleet.analysis import conditions, unpaired
from benchfleet.results import ComparisonConfig, Metric, Run, RunError
from helpers import BIN, QUICK, ROOT, cli, cli_json, needed_package, raises

BASELINE = QUICK | {"repeats": 3, "name": "release", "tags.commit": "old", "timing.iterations": 20}


def light():
    return models.loop("light.onnx", trips=10)


def heavy():
    return models.loop("heavy.onnx", trips=2000)


@pytest.mark.extended
def test_a_bundle_gates_a_heavier_model_in_another_home(client):
    job = client.run(light(), BASELINE)
    client.export(job, "bundle", "release.bundle")
    Path("light.onnx").unlink()
    variables = {**os.environ, "PATH": f"{BIN}:{os.environ['PATH']}", "BENCHFLEET_HOME": str(Path("ci").absolute())}
    gate = subprocess.run([ROOT / "examples/gate.sh", "release.bundle", heavy()], env=variables, capture_output=True)
    assert gate.returncode == 4, gate.stderr  # more trips give other outputs
    assert re.match(r"### slower, but outputs differ(?s:.*)not in pairs", Path("verdict.md").read_text())
    home = {"BENCHFLEET_HOME": variables["BENCHFLEET_HOME"]}
    again = cli_json("compare", job.id, "last", status=3, **home)
    candidate = cli_json("show", again["jobs"][1], **home)
    assert cli_json("watch", "last", status=4, **home) == candidate["comparison"]
    assert cli_json("jobs", **home)[0]["outcome"] == "outputs differ"
    assert (candidate["name"], candidate["spec"]["timing"]) == ("heavy against release", job.spec["timing"])
    assert candidate["tags"]["commit"] != "old" and len(candidate["runs"]) == 3


@pytest.mark.extended
def test_what_cannot_be_a_baseline_is_refused_before_anything_runs(client):
    two = client.run(light(), QUICK, sweep={"model": [light(), heavy()]})
    paired = client.compare(light(), heavy(), QUICK, pairs=2)
    for code, a, options in (
        ("ambiguous", two, {}),
        ("unsupported", paired.id, {}),
        ("no_effect", two.runs[0], {"pairs": 4}),
        ("unknown_name", two.runs[0], {"metric": "nope"}),
        ("not_found", "nothing", {}),
    ):
        with raises(code, benchfleet.BadInput):
            client.compare(a, heavy(), **options)
    assert len(client.jobs()) == 2
    one = client.run(light(), QUICK)
    assert "has 1 of the 3 launches" in cli("compare", one.id, heavy(), status=5).stderr


@pytest.mark.extended
def test_other_units_of_the_class_stand_in(lab):
    admin = lab.serve()
    for name, kind in ("old", "nx"), ("new", "nx"), ("other", "agx"):
        lab.agent(name, "--label", f"class={kind}")
    admin.pin(admin.run(light(), BASELINE | {"on": "old"}), "release")
    (same,) = admin.compare("release", heavy()).cells
    assert (same.device, same.verdict, same.note) == ("old/cpu", "slower", None)

    Path("release").mkdir()
    lenient = admin.submit_comparison("release", heavy(), {"tags.a": "b"}, margin="10000000%")
    assert (admin.watch(lenient).verdict, admin.jobs()[1].outcome) == ("pass", "slower")

    admin.drain("old")
    found = admin.compare("release", heavy(), check_outputs=True)
    (cell,) = found.cells
    assert (cell.device, cell.verdict, cell.outputs_agree) == ("class nx (cpu)", "slower", False)
    plain = admin.run(heavy(), BASELINE | {"on": "new"})
    with raises("not_comparable"):
        admin.compare("release", plain)
    assert "A ran on old/cpu and B on new/cpu" in admin.compare("release", plain, match="class").cells[0].note
    with raises("unknown_name"):
        admin.compare("release", plain, match="clas")
    with raises("no_device"):
        admin.compare("release", heavy(), {"on": "other"})
    assert admin.compare("release", heavy(), {"on": "other"}, allow_unlike=True).exit_status == 3


def runs_of(**costs):
    return [
        Run(
            id=f"{name}{cost}{repeat}",
            job="",
            state="succeeded",
            device=f"{name}/cpu",
            case=None,
            params={},
            repeat=repeat,
            engine="",
            environment=None,
            attempts=1,
            labels={"class": "nx"},
            conditions={"hostname": name},
            metrics={"cost": Metric(cost * (1 + repeat / 1000), "ms", "lower")},
        )
        for name, cost in costs.items()
        for repeat in range(5)
    ]


@pytest.mark.parametrize(
    ("b", "verdict"),
    [({"d": 110}, "inconclusive"), ({"d": 200}, "slower"), ({"d": 70, "e": 72, "f": 74}, "pass")],
)
def test_the_spread_of_units_is_not_taken_for_a_change(b, verdict):
    a = runs_of(a=90, b=100, c=110)
    found = unpaired.compare_unpaired(a, runs_of(**b), ComparisonConfig("cost"), class_of=conditions.labelled_hardware)
    assert [cell.verdict for cell in found.cells] == [verdict]


@pytest.mark.parametrize("labels", [{}, {"class": "relabelled"}])
@pytest.mark.parametrize("name", ["b", "stand-in"])
def test_a_device_whose_runs_never_started_fails_the_verdict(labels, name):
    a = runs_of(a=100) + [replace(run, labels={"class": "agx"}) for run in runs_of(b=100)]
    lost = {"state": "failed", "error": RunError("lab", "offline"), "conditions": {}, "metrics": {}, "labels": labels}
    b = runs_of(a=100.1) + [replace(run, **lost) for run in runs_of(**{name: 1})]
    found = unpaired.compare_unpaired(a, b, ComparisonConfig("cost"), class_of=conditions.labelled_hardware)
    assert (found.verdict, found.unmatched) == ("inconclusive", [])
    assert [cell.device for cell in found.cells if cell.failed] == [f"{name}/cpu"]


@pytest.mark.extended
@pytest.mark.parametrize("name", ["github-actions.yml", "gitlab-ci.yml"])
def test_the_ci_examples_call_the_gate_and_keep_what_it_writes(name):
    needed_package("yaml")
    import yaml

    text = json.dumps(yaml.safe_load((ROOT / "examples" / name).read_text()))
    assert "ci/gate.sh release models/model.onnx" in text and "verdict." in text
