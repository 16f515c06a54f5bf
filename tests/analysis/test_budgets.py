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
from benchfleet import BadInput, Run, Stats, Summary
from benchfleet.analysis import best_config, budgets
from benchfleet.analysis.cells import cells
from benchfleet.engines.base import METRICS
from benchfleet.results import RunWarning
from benchfleet.spec import expect
from helpers import QUICK, ROOT, cli, cli_json, until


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
    ("table", "message"),
    [
        ({"latency_ms.p98": {"max": 1}}, "there is no figure latency_ms.p98; did you mean latency_ms.p9"),
        ({"peak_memory": {"max": 1}}, "did you mean peak_memory_mib"),
        ({"latency_ms": {"max": 1}}, "say which figure"),
        ({"p99": 33}, "expected { min"),
        ({"p99": {"max": "33ms"}}, "without a unit"),
        ({"p99": {"maximum": 1}}, "there is no figure p99.maximum"),
        ({"p99": {}}, "give it a min or a max"),
        ({"p99": {"min": 2, "max": 1}}, "above its max"),
        ({"no_warnings": ["throttling"]}, "did you mean throttled"),
    ],
)
def test_a_misspelt_budget_is_refused(table, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        expect.budgets(table, METRICS)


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
def test_choosing_from_the_command_line(client):
    ids = [client.run(models.relu(), {**QUICK, "name": "one", "tags.gpu": "t4"}, sweep={"dims.batch": [1, 4096]}).id]
    ids += [client.run(models.relu(), {**QUICK, "name": "other"}).id]
    chosen = cli_json("show", ids[0], "--best", "samples_per_s", "--where", "latency_ms.p99<=1000")
    (best,) = chosen["best"]
    assert best["value"] == max(cell["samples_per_s"]["median"] for cell in chosen["cells"])
    assert best["candidates"] == 2
    assert re.search("local/cpu +none", cli("show", ids[0], "--best", "median", "--where", "p99<0").stdout)
    assert "did you mean samples_per_s" in cli("show", ids[0], "--best", "samples", status=2).stderr

    def listed(*flags):
        return [ids.index(job["id"]) for job in cli_json("jobs", *flags)]

    job = client.job(ids[0])
    assert listed("--name", "o*", "--owner", job.owner, "--since", "1h", "--until", "2999-01-01") == [1, 0]
    assert listed("--tag", "gpu=t*", "--until", job.created_at[:10]) == [0]
    assert listed("--name", "oth*") == [1]
    assert listed("--until", "1h") == listed("--owner", "nobody") == []


@pytest.mark.extended
def test_a_release_on_three_machines(lab):
    lab.serve()
    agents = [
        lab.agent(size, "--label", f"class={size}", config='datasets.a = "."' * (size != "small"))
        for size in ("large", "medium", "small")
    ]
    flags = "--set", f"model={models.dense()}", "--duration", "200ms", "--warmup", "0", "--junit", "r.xml"
    spec = shutil.copy(ROOT / "examples/release-cpu.toml", "release.toml")
    assert "9 checks passed" in cli("run", spec, *flags).stdout

    def outcomes():
        cases = ElementTree.parse("r.xml").iter("testcase")
        return {case.get("name"): (each.tag, each.get("message")) for case in cases for each in case if each.attrib}

    text = Path(spec).read_text()
    Path(spec).write_text(text.replace(".max = 1000", ".max = 1e-6"))
    job = cli_json("run", spec, *flags, "--markdown", "r.md", status=3)
    assert [[each["ok"] for each in cell["checks"]] for cell in job["cells"]] == [[True] * 3] * 2 + [
        [False, True, True]
    ]
    ((name, (tag, message)),) = outcomes().items()
    assert (name, tag) == ("detector-cpu small", "failure")
    assert message.startswith("latency_ms.p99 <= 1e-06: ")
    assert re.search(r"1 of 9 checks failed(.|\n)*--: \|\n\| FAIL \| small", Path("r.md").read_text())

    Path(spec).write_text(text)
    assert (
        "small/cpu has no dataset"
        in cli("run", spec, *flags, "--on", "all", "--set", "data.files={datasets.a}", status=6).stderr
    )
    agents[1].stop()
    until(lambda: lab.state("medium") == "offline")
    assert "runs are missing in 1 cell" in cli("run", spec, *flags, "--set", "wait=0", status=6).stdout
    assert {name: tag for name, (tag, _) in outcomes().items()} == {"detector-cpu medium": "error"}


@pytest.mark.extended
def test_the_release_example_passes_a_dry_run(lab):
    lab.serve()
    data = f'[datasets]\nvalidation = "{Path.cwd()}"\n'
    for name, config in (
        ("server", gpus.simulated()),
        ("orin-nx", gpus.simulated(gpus="Orin")),
        ("am57x", boards.am57x()),
    ):
        lab.agent(name, "--label", f"class={name}", config=data + config)
    models.dense("detector.onnx"), models.dense("detector-int8.onnx", seed=1)
    Path(boards.model()).rename("tidl_config_detector.txt")
    planned = cli_json("run", shutil.copy(ROOT / "examples/release.toml", "."), "--dry-run")["runs"]
    assert [(run["case"], run["engine"], *run["devices"]) for run in planned] == 3 * [
        ("server", "tensorrt", "server/cuda:0"),
        ("jetson", "tensorrt", "orin-nx/cuda:0"),
        ("board", "tidl", "am57x/tidl"),
    ]
