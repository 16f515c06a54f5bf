"""Budgets, and choosing among configurations and jobs."""

import re
import shutil
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

import boards
import gpus
import models
from benchfleet import BadInput, LabError, Run, Stats, Summary
from benchfleet.analysis import best_config, budgets
from benchfleet.analysis.cells import cells
from benchfleet.engines.prepared import METRICS
from benchfleet.report.jobs import job_view
from benchfleet.report.show import show_view
from benchfleet.report.text import render
from benchfleet.results import RunWarning
from benchfleet.spec import expect
from helpers import QUICK, ROOT, raises, until


def run(name, latency, samples, device="a/cpu", **more):
    stats = Stats(latency, 2 * latency, latency, latency, None, None, 2 * latency, 0)
    summary = Summary(9, 0, 1, 1, samples, None, None, stats, *[None] * 6)
    about = {"job": "j", "state": "succeeded", "case": name, "engine": "e", "environment": None, "params": {}}
    return Run(id=f"{name}{latency}{device}", device=device, repeat=0, attempts=1, summary=summary, **about, **more)


def test_checks_come_worst_first_and_what_was_not_measured_fails():
    table = {
        "latency_ms.p99": {"max": 33},
        "latency_ms": {"p99": {"max": 19}, "median": {"max": 10}},  # as --set gives it, and it wins
        "samples_per_s": {"min": 200},
        "power_w": {"max": 5},
        "no_warnings": ["unstable", "throttled", "gpu_shared", "nodes_on_cpu"],
    }
    limits = expect.budgets(table, METRICS)
    slow = run("x", 10, 100, warnings=[RunWarning("unstable", "")], conditions={"watched_for": ["gpu_shared"]})
    checks = budgets.check(slow, limits)
    assert [(each.metric, each.value, each.ok) for each in checks] == [
        ("power_w", None, False),
        ("warnings.throttled", None, False),
        ("warnings.unstable", 1, False),
        ("samples_per_s", 100, False),
        ("latency_ms.p99", 20, False),
        ("latency_ms.median", 10, True),
        ("warnings.gpu_shared", 0, True),
        ("warnings.nodes_on_cpu", 0, True),
    ]
    quick = replace(slow, id="quick", summary=run("x", 1, 900).summary)
    (cell,) = cells([replace(quick, checks=budgets.check(quick, limits)), replace(slow, checks=checks)])
    assert cell.checks == checks
    assert expect.budgets({"power_w": False, "latency_ms.max": False, "no_warnings": False}, METRICS) == []


@pytest.mark.parametrize(
    ("table", "code", "fact"),
    [
        ({"latency_ms.p98": {"max": 1}}, "unknown_name", "latency_ms.p98; did you mean latency_ms.p9"),
        ({"peak_memory": {"max": 1}}, "unknown_name", "did you mean peak_memory_mib"),
        ({"latency_ms": {"max": 1}}, "ambiguous", "expect.latency_ms:"),
        ({"p99": 33}, "invalid_value", "expected { min"),
        ({"p99": {"max": "33ms"}}, "invalid_value", "without a unit"),
        ({"p99": {"maximum": 1}}, "unknown_name", "p99.maximum"),
        ({"p99": {}}, "missing_argument", "a min or a max"),
        ({"p99": {"min": 2, "max": 1}}, "conflict", "above its max"),
        ({"no_warnings": ["throttling"]}, "unknown_name", "did you mean throttled"),
    ],
)
def test_a_misspelt_budget_is_refused(table, code, fact):
    with raises(code, BadInput) as caught:
        expect.budgets(table, METRICS)
    assert fact in str(caught.value)


def test_the_best_point_of_each_device_and_the_pareto_optimal_ones():
    runs = [run("b1", 2, 500), run("b8", 8, 1000), run("bad", 9, 900), run("b64", 40, 1600), run("b1", 30, 9, "b/cpu")]
    folded = cells(runs)
    assert [cell.pareto_optimal for cell in folded] == [True, True, False, True, True]

    def best(metric, *where):
        found = best_config.best(folded, runs, metric, [best_config.Where.parse(each) for each in where])
        return [(each.cell and each.cell.case, each.value) for each in found]

    assert best("samples_per_s", "latency_ms.p99<=20") == [("b8", 1000), (None, None)]
    assert best("median") == [("b1", 2), ("b1", 30)]
    assert best("p99", "samples_per_s > 1e3") == [
        ("b64", 80),
        (None, None),
    ]
    swept = [replace(each, params={"batch": 1}) for each in runs[:3]]
    assert [each.case for each in best_config.best(cells(swept), swept, "median", [])] == ["b1", "b8", "bad"]


@pytest.mark.extended
def test_choosing_the_best_point_of_a_job(client):
    job = client.run(models.relu(), QUICK, sweep={"dims.batch": [1, 4096]})
    chosen = client.show(job, best="samples_per_s", where="latency_ms.p99<=1000")
    (best,) = chosen.best
    assert best.value == max(cell.samples_per_s.median for cell in chosen.cells)
    assert best.candidates == 2

    unmet = client.show(job, best="median", where="p99<0")
    assert unmet.best[0].cell is None
    assert re.search("local/cpu +none", render(show_view(unmet, group_by=None, best="median", each_run=False)))
    with raises("unknown_name", BadInput) as caught:
        client.show(job, best="samples")
    caught.match("did you mean samples_per_s")


@pytest.mark.extended
def test_choosing_among_jobs(client):
    one = client.run(models.relu(), {**QUICK, "name": "one", "tags.gpu": "t4"})
    other = client.run(models.relu(), {**QUICK, "name": "other"})

    def listed(**filters):
        return [job.id for job in client.jobs(**filters)]

    assert listed(name="o*", owner=one.owner, since="1h", until="2999-01-01") == [other.id, one.id]
    assert listed(tags={"gpu": "t*"}, until=one.created_at[:10]) == [one.id]
    assert listed(name="oth*") == [other.id]
    assert listed(until="1h") == listed(owner="nobody") == []


@pytest.mark.extended
def test_a_release_on_three_machines(lab):
    admin = lab.serve()
    agents = [
        lab.agent(size, "--label", f"class={size}", config='datasets.a = "."' * (size != "small"))
        for size in ("large", "medium", "small")
    ]
    values = {"model": models.dense(), "timing.duration": "200ms", "timing.warmup": "0"}
    spec = shutil.copy(ROOT / "examples/release-cpu.toml", "release.toml")
    job = admin.run(spec, values)
    assert job.ok
    assert "9 checks passed" in render(job_view(job))

    def outcomes(job):
        cases = ElementTree.parse(admin.export(job, "junit", "r.xml").path).iter("testcase")
        return {case.get("name"): (each.tag, each.get("message")) for case in cases for each in case if each.attrib}

    Path("strict.toml").write_text(Path(spec).read_text().replace(".max = 1000", ".max = 1e-6"))
    job = admin.run("strict.toml", values)
    assert job.exit_status == 3
    assert [[each.ok for each in cell.checks] for cell in job.cells] == [[True] * 3] * 2 + [[False, True, True]]
    ((name, (tag, message)),) = outcomes(job).items()
    assert (name, tag) == ("detector-cpu small", "failure")
    assert message.startswith("latency_ms.p99 <= 1e-06: ")
    admin.export(job, "markdown", "r.md")
    assert re.search(r"1 of 9 checks failed(.|\n)*--: \|\n\| FAIL \| small", Path("r.md").read_text())

    with raises("no_device", LabError) as caught:
        admin.run(spec, values | {"on": "all", "data.files": "{datasets.a}"})
    caught.match("small/cpu has no dataset")

    agents[1].stop()
    until(lambda: lab.state("medium") == "offline")
    job = admin.run(spec, values | {"wait": 0})
    assert job.exit_status == 6
    assert "runs are missing in 1 cell" in render(job_view(job))
    assert {name: tag for name, (tag, _) in outcomes(job).items()} == {"detector-cpu medium": "error"}


@pytest.mark.extended
def test_the_release_example_passes_a_dry_run(lab):
    admin = lab.serve()
    data = f'[datasets]\nvalidation = "{Path.cwd()}"\n'
    for name, config in (
        ("server", gpus.simulated()),
        ("orin-nx", gpus.simulated(gpus="Orin")),
        ("am57x", boards.am57x()),
    ):
        lab.agent(name, "--label", f"class={name}", config=data + config)
    models.dense("detector.onnx"), models.dense("detector-int8.onnx", seed=1)
    Path(boards.model()).rename("tidl_config_detector.txt")
    planned = admin.dry_run(shutil.copy(ROOT / "examples/release.toml", ".")).runs
    assert [(run.case, run.engine, *run.devices) for run in planned] == 3 * [
        ("server", "tensorrt", "server/cuda:0"),
        ("jetson", "tensorrt", "orin-nx/cuda:0"),
        ("board", "tidl", "am57x/tidl"),
    ]
