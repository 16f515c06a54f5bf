"""The HTML report in a real browser, and hostile names in everything that we write."""

import csv
import itertools
import json
import os
import re
from pathlib import Path
from xml.etree import ElementTree

import pynvml
import pytest

import benchfleet
import browser
import gpus
import models
from benchfleet.analysis.telemetry import READINGS
from benchfleet.report.html import charts, frame
from benchfleet.report.html.parts import Badge, Section
from benchfleet.report.listings import devices_view
from benchfleet.report.show import show_view
from benchfleet.report.text import number, render
from benchfleet_agent.sensors import nvml, sampler
from benchfleet_agent.sensors.board import Board
from browser import ESCAPED, HOSTILE
from helpers import QUICK, ROOT, until

page = browser.page


def open_report(page, client):
    """Opens the last job's report, checks that all its charts were drawn, and returns the titles of its sections."""
    client.report("last", "report.html")
    page.goto(Path("report.html").absolute().as_uri())
    assert page.locator(".chart").count() == page.locator(".chart:has(.main-svg)").count()
    return page.locator("h2, h3").all_text_contents()


def plotted(page, title):
    return page.locator(f'[aria-label="{title}"]').evaluate("chart => chart.data")


@pytest.mark.extended
def test_a_report_shows_what_the_job_has(page, client):
    values = {"timing.duration": "100ms", "repeats": 2, "collect.profile": True, "expect.p99.max": 1e-9}
    job = client.run(models.dense(width=64), values, sweep={"dims.batch": [1, 64]})
    assert job.exit_status == 3
    sections = open_report(page, client)
    assert {"Budgets", "Devices by points", "Latency distributions", "Latency against throughput"} <= set(sections)
    assert {"Over time", "Slowest layers", "Roofline", "Conditions"} <= set(sections)
    assert "Failures" not in sections
    assert page.locator(".answer").inner_text() == "2 of 2 checks failed. 4 runs succeeded"
    medians = [cell.latency_ms.median for cell in job.cells]
    assert page.locator(".cards b").first.inner_text() == number(min(medians))
    assert plotted(page, "Devices by points")[0]["text"] == [[number(median)] for median in medians]
    rows = page.locator("section:has(> h2:text-is('Results')) tbody tr")
    for row, cell in zip(rows.all(), job.cells, strict=True):
        expected = [
            number(each.median) for each in (cell.latency_ms, cell.p99_ms, cell.throughput_qps, cell.samples_per_s)
        ]
        assert row.locator("td").all_inner_texts()[3:7] == expected

    last = job.runs[3]
    page.select_option("#run", index=3)
    page.locator("#view", has_text=f"{last.summary.iterations:,} iterations in").wait_for()
    assert max(plotted(page, "Over time")[0]["y"]) == pytest.approx(last.summary.latency_ms.max, rel=1e-4)
    assert plotted(page, "Slowest layers")[0]["x"][0] == pytest.approx(
        max(layer.mean_ms for layer in last.profile), rel=1e-4
    )

    Path("job.toml").write_text(page.locator("details pre").text_content())
    assert len(client.dry_run("job.toml").runs) == 4
    backgrounds = []
    for media in {"color_scheme": "light"}, {"color_scheme": "dark"}, {"media": "print"}:
        page.emulate_media(**media)
        backgrounds.append(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert backgrounds[0] == backgrounds[2] != backgrounds[1]
    page.emulate_media(media="screen")
    page.set_viewport_size({"width": 390, "height": 800})
    until(lambda: page.evaluate("document.documentElement.scrollWidth") == 390)


@pytest.mark.extended
def test_a_report_plots_the_sensors(page, client, monkeypatch):
    from benchfleet_agent.sensors import host

    monkeypatch.setattr(host, "telemetry", lambda **_: {"cpu_mhz": 1500, "temperature_c": 61})
    client.run(models.relu(), {"timing.duration": "1200ms", "timing.rate": 50})
    open_report(page, client)
    assert [(trace["name"], set(trace["y"])) for trace in plotted(page, "Over time")[2:]] == [
        ("clock MHz", {1500}),
        ("temperature C", {61}),
    ]


def stand_in_for_nvml(monkeypatch):
    def unsupported(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    answers = {"Init": None, "Shutdown": None, "DeviceGetHandleByUUID": "handle", "DeviceGetPowerUsage": 250_500}
    answers |= {"DeviceGetClockInfo": 1410, "DeviceGetTemperature": 66}
    for name in set(re.findall(r"pynvml\.nvml([A-Z]\w+)", Path(nvml.__file__).read_text())):
        if callable(getattr(pynvml, f"nvml{name}")):
            monkeypatch.setattr(
                pynvml, f"nvml{name}", (lambda *_, n=name: answers[n]) if name in answers else unsupported
            )


def stand_in_for_a_jetson(monkeypatch):
    files = {"hwmon/hwmon1/name": "ina3221", "hwmon/hwmon1/in1_label": "VDD_IN", "hwmon/hwmon1/in1_input": 5000}
    files |= {"hwmon/hwmon1/curr1_input": 3000, "devfreq/17000000.ga10b/cur_freq": 612_000_000}
    files |= {"thermal/thermal_zone1/type": "GPU-therm", "thermal/thermal_zone1/temp": 72500}
    for name, value in files.items():
        (path := Path("sys/class", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{value}\n")
    monkeypatch.setattr(sampler, "Board", lambda: Board(Path.cwd()))


@pytest.mark.extended
@pytest.mark.parametrize(
    ("stand_in", "values"), [(stand_in_for_nvml, [1410, 66, 250.5]), (stand_in_for_a_jetson, [612, 72.5, 15])]
)
def test_a_report_plots_the_sensors_of_a_gpu_and_of_a_board(page, monkeypatch, stand_in, values):
    stand_in(monkeypatch)
    standins = os.pathsep.join([str(ROOT / "tests/standins/ort_gpu"), gpus.STANDINS])
    gpus.configure("[environments.default.env]", f'PYTHONPATH = "{standins}"')
    with benchfleet.connect() as client:
        client.run(models.relu(), {"options.provider": "cuda", "timing.duration": "1200ms", "timing.rate": 50})
        open_report(page, client)
    charted = {trace["name"]: set(trace["y"]) for trace in plotted(page, "Over time")[2:]}
    assert charted == {name: {value} for name, value in zip(READINGS, values, strict=True)}


@pytest.mark.extended
@pytest.mark.parametrize("width", [390, 1200])
def test_no_labels_overlap_on_logarithmic_axes(page, width):
    figures = [
        charts._chart("log", [{"x": ends, "y": ends}], xaxis=charts._axis("ms", ends), yaxis=charts._axis("ms", ends))
        for ends in ([low, low * span] for low in (0.0011, 7) for span in (31, 49, 400, 1e5, 1e12))
    ]
    Path("page.html").write_text(frame.page("", "", [], Badge(""), [Section("Charts", figures)], None))
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(Path("page.html").absolute().as_uri())
    for chart in page.locator(".chart").all():
        for ticks, start, end in (".xtick text", "left", "right"), (".ytick text", "top", "bottom"):
            boxes = chart.locator(ticks).evaluate_all("all => all.map(each => each.getBoundingClientRect().toJSON())")
            spans = sorted((box[start], box[end]) for box in boxes)
            assert spans[1:] and all(before[1] <= after[0] for before, after in itertools.pairwise(spans))


@pytest.mark.extended
def test_the_report_of_one_run_says_what_became_of_its_job(page, client):
    job = client.run(
        {"case": [{"model": models.relu()}, {"model": models.swelling()}]}, QUICK | {"expect.p99.max": 1e6}
    )
    client.report(job.runs[0])
    page.goto(Path("report.html").absolute().as_uri())
    text = page.locator(".answer.warn").inner_text()
    assert text.startswith("This is 1 run of 2") and text.endswith("1 run failed, 1 run succeeded")


@pytest.mark.extended
def test_the_report_of_a_comparison(page, client):
    values = QUICK | {"collect.profile": True, "collect.layers": True}
    verdict = client.compare(models.dense(), models.dense("b.onnx", seed=1), values, pairs=2, check_outputs=True)
    assert verdict.exit_status == 4
    assert {"Intervals against the margin", "Layer time changes", "Error by depth"} <= set(open_report(page, client))
    assert plotted(page, "Intervals against the margin")[0]["x"] == pytest.approx([100 * (verdict.cells[0].ratio - 1)])
    assert "but outputs differ" in page.locator(".answer.bad").inner_text()


@pytest.mark.extended
def test_the_reports_of_a_failure_and_of_an_import(page, client):
    assert client.run(models.swelling(), QUICK).exit_status == 1
    assert open_report(page, client) == ["Failures", "To repeat it"]
    Path("p.json").write_text('{"per_layer_info": [{"name": "a", "time_ms": 2}]}')
    assert client.import_results("p.json").ok
    assert open_report(page, client) == [
        "Warnings",
        "The run",
        "Slowest layers",
        "Metrics",
        "Conditions",
        "To repeat it",
    ]


@pytest.mark.extended
def test_names_stay_text_in_reports_and_exports(page, lab, monkeypatch):
    job = browser.run_hostile_job(lab)
    assert lab.agent("x", "--name", HOSTILE[0], ready=None).process.wait() == 2  # a device cannot have such a name

    open_report(page, lab.admin)
    assert page.locator("h1").inner_text() == HOSTILE[0]
    assert page.locator("main b", has_text="x").count() == 0
    for chart in "Slowest layers", "Devices by points":
        ticks = page.locator(f'[aria-label="{chart}"] .ytick text').all_text_contents()
        assert sorted(ticks) == sorted(name if len(name) <= 34 else "…" + name[-33:] for name in ESCAPED)
    page.select_option("#run", index=3)

    def exported(format):
        return Path(lab.admin.export("last", format, "exported").path).read_text()

    def shown(id):
        return render(show_view(lab.admin.show(id), group_by=None, best=None, each_run=False))

    terminal = shown("last") + shown(job.runs[0])
    monkeypatch.setenv("COLUMNS", "300")
    terminal += render(devices_view(lab.admin.devices()))
    assert all(name in terminal for name in ESCAPED)
    assert "\x1b" not in terminal + exported("csv") + exported("markdown")
    assert [row["case"] for row in csv.DictReader(exported("csv").splitlines())][1] == "'=1+1"
    assert not re.search(r"<|\[red", exported("markdown"))
    names = [case.get("name") for case in ElementTree.fromstring(exported("junit")).iter("testcase")]
    assert names == [f"{HOSTILE[0]} {name}" for name in ESCAPED]
    assert set(HOSTILE) <= {event["name"] for event in json.loads(exported("perfetto"))["traceEvents"]}
