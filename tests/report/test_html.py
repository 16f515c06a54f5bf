"""The report and the dashboard, in a real browser; and hostile names in everything that we write."""

import csv
import json
import re
import shutil
import urllib.error
import urllib.request
from itertools import pairwise
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import gpus
import models
from benchfleet import Trace
from benchfleet.analysis.downsample import downsample
from benchfleet.report.text import number
from helpers import BIN, QUICK, QUICK_FLAGS, cli, cli_json, needed_package, until
from lab import Daemon

HOSTILE = ["</script><img src=x onerror=alert(1)>", "=1+1", "[red]", "\x1b[31m<b>x</b>"]
SHOWN = [each.replace("\x1b", "\\x1b") for each in HOSTILE]


@pytest.fixture
def page():
    """Any error, dialogue or request beyond the page's own origin fails the test."""
    needed_package("playwright")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )
        made, faults, requests = browser.new_page(), [], []
        made.on("console", lambda message: faults.append(message.text) if message.type == "error" else None)
        for event in "pageerror", "dialog":
            made.on(event, lambda each: faults.append(each))
        made.on("request", lambda request: requests.append(request.url))
        yield made
        assert faults == [] and made.locator("img").count() == 0
        assert requests and all(re.match(r"file:|data:|http://127\.0\.0\.1:", url) for url in requests)


def open_report(page, id="last"):
    cli("report", id, "-o", "report.html")
    page.goto(Path("report.html").absolute().as_uri())
    assert page.locator(".chart").count() == page.locator(".chart:has(.main-svg)").count()
    return page.locator("h2, h3").all_text_contents()


def plotted(page, title):
    return page.locator(f'[aria-label="{title}"]').evaluate("chart => chart.data")


def dashboard(lab, *flags, **variables):
    daemon = Daemon(
        lab.folder / "home", [BIN / "benchfleet", "dashboard", "--listen", "127.0.0.1:0", *flags], **variables
    )
    daemon.log = lab.folder / "dashboard.log"
    lab.daemons.append(daemon)
    return daemon.start("serving").events("serving")[-1]["url"]


def fetch(url, method="GET", **headers):
    try:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(urllib.request.Request(url, headers=headers, method=method)) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


@pytest.mark.parametrize("count", [1, 99, 100, 101, 10_007])
def test_an_outline_keeps_every_spike(count):
    durations = np.full(count, 10**6)
    durations[[0, count // 3, -1]] = 5e6, 7e6, 9e6
    found = downsample(Trace({"compute": np.arange(count) * 10**7}, {"compute": durations}), [], 1, 100)
    assert len(found.max_ms) <= 100 and sum(found.counts) + found.above == count
    spikes = [(time, value) for time, value in zip(found.time_s, found.max_ms, strict=True) if value > 1]
    assert spikes == [(at / 100, durations[at] / 1e6) for at in np.flatnonzero(durations > 1e6)]


@pytest.mark.extended
def test_a_report_shows_what_the_json_gives(page):
    flags = "--sweep", "dims.batch=1,64", "--repeats", "2", "--profile", "--set", "expect.p99.max=1e-9"
    job = cli_json("run", models.dense(width=64), "--duration", "100ms", *flags, status=3)
    sections = open_report(page)
    assert {"Budgets", "Devices by points", "Latency distributions", "Latency against throughput"} <= set(sections)
    assert {"Over time", "Slowest layers", "Roofline", "Conditions"} <= set(sections) and "Failures" not in sections
    assert page.locator(".answer").inner_text() == "2 of 2 checks failed. 4 runs succeeded"
    medians = [cell["latency_ms"]["median"] for cell in job["cells"]]
    assert page.locator(".cards b").first.inner_text() == number(min(medians))
    assert plotted(page, "Devices by points")[0]["text"] == [[number(each)] for each in medians]
    rows = page.locator("section:has(> h2:text-is('Results')) tbody tr")
    for row, cell in zip(rows.all(), job["cells"], strict=True):
        figures = [number(cell[key]["median"]) for key in ("latency_ms", "p99_ms", "throughput_qps", "samples_per_s")]
        assert row.locator("td").all_inner_texts()[3:7] == figures

    last = job["runs"][3]
    page.select_option("#run", index=3)
    page.locator("#view", has_text=f"{last['summary']['iterations']:,} iterations in").wait_for()
    assert max(plotted(page, "Over time")[0]["y"]) == pytest.approx(last["summary"]["latency_ms"]["max"], rel=1e-4)
    assert plotted(page, "Slowest layers")[0]["x"][0] == pytest.approx(
        max(each["mean_ms"] for each in last["profile"]), rel=1e-4
    )

    Path("job.toml").write_text(page.locator("details pre").text_content())
    assert len(cli_json("run", "job.toml", "--dry-run")["runs"]) == 4
    backgrounds = []
    for media in {"color_scheme": "light"}, {"color_scheme": "dark"}, {"media": "print"}:
        page.emulate_media(**media)
        backgrounds.append(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert backgrounds[0] == backgrounds[2] != backgrounds[1]
    page.emulate_media(media="screen")
    page.set_viewport_size({"width": 390, "height": 800})
    until(lambda: page.evaluate("document.documentElement.scrollWidth") == 390)


@pytest.mark.extended
def test_reports_of_a_comparison_a_failure_an_import_and_sensors(page, client, monkeypatch):
    from benchfleet_agent.sensors import host

    monkeypatch.setattr(host, "telemetry", lambda: {"cpu_mhz": 1500, "temperature_c": 61})
    client.run(models.relu(), {"timing.duration": "1200ms", "timing.rate": 50})
    client.close()
    open_report(page)
    assert [(each["name"], set(each["y"])) for each in plotted(page, "Over time")[2:]] == [
        ("clock MHz", {1500}),
        ("temperature C", {61}),
    ]

    flags = *QUICK_FLAGS, "--pairs", "2", "--profile", "--dump-layers", "--check-outputs"
    verdict = cli_json("compare", models.dense(), models.dense("b.onnx", seed=1), *flags, status=4)
    assert {"Intervals against the margin", "Layer time changes", "Error by depth"} <= set(open_report(page))
    assert plotted(page, "Intervals against the margin")[0]["x"] == pytest.approx(
        [100 * (verdict["cells"][0]["ratio"] - 1)]
    )
    assert "but outputs differ" in page.locator(".answer.bad").inner_text()

    cli("run", models.swelling(), *QUICK_FLAGS, status=1)
    assert open_report(page) == ["Failures", "To repeat it"]
    Path("p.json").write_text('{"per_layer_info": [{"name": "a", "time_ms": 2}]}')
    cli("import", "p.json")
    assert open_report(page) == ["Warnings", "The run", "Slowest layers", "Metrics", "Conditions", "To repeat it"]


@pytest.mark.extended
def test_names_stay_text_everywhere(page, lab):
    lab.serve()
    lab.agent("a", *(f"--label=k{at}={name}" for at, name in enumerate(HOSTILE)))
    assert lab.agent("x", "--name", HOSTILE[0], ready=None).process.wait() == 2  # a device cannot be called so
    nodes = [models.node("Sin", [f"t{at}"], [f"t{at + 1}"], name) for at, name in enumerate(HOSTILE)]
    model = models.save(models.graph(nodes, [models.port("t0", shape=[4])], [models.port("t4")]))
    spec = {"name": HOSTILE[0], "model": model, "on": "all", "case": [{"case": name} for name in HOSTILE]}
    job = lab.admin.run(spec, {**QUICK, "collect.profile": True, "expect.p99.max": 0, "tags": {HOSTILE[0]: HOSTILE[3]}})

    open_report(page)
    assert page.locator("h1").inner_text() == HOSTILE[0] and page.locator("main b", has_text="x").count() == 0
    for chart in "Slowest layers", "Devices by points":
        ticks = page.locator(f'[aria-label="{chart}"] .ytick text').all_text_contents()
        assert sorted(ticks) == sorted(name if len(name) <= 34 else "…" + name[-33:] for name in SHOWN)
    page.select_option("#run", index=3)

    url = dashboard(lab)
    page.goto(url)
    assert all(name in page.locator("main").inner_text() for name in SHOWN)
    page.get_by_role("link", name="history").click()
    assert page.locator("h1").inner_text() == f"{HOSTILE[0]}: median"
    assert not any(name in fetch(url + "metrics")[1] for name in HOSTILE)

    def exported(format):
        return cli("export", "last", "--format", format).stdout

    terminal = cli("show", "last").stdout + cli("show", job.runs[0].id).stdout + cli("devices", COLUMNS=300).stdout
    assert all(name in terminal for name in SHOWN) and "\x1b" not in terminal + exported("csv") + exported("markdown")
    assert [row["case"] for row in csv.DictReader(exported("csv").splitlines())][1] == "'=1+1"
    assert not re.search(r"<|\[red", exported("markdown"))
    names = [case.get("name") for case in ElementTree.fromstring(exported("junit")).iter("testcase")]
    assert names == [f"{HOSTILE[0]} {name}" for name in SHOWN]
    assert set(HOSTILE) <= {each["name"] for each in json.loads(exported("perfetto"))["traceEvents"]}


@pytest.mark.extended
def test_the_dashboard_follows_a_job_a_killed_agent_and_an_absent_coordinator(page, lab):
    admin = lab.serve(lease="2s")
    lab.agent("steady")
    doomed = lab.agent("doomed")
    page.goto(url := dashboard(lab))

    def row(*texts):
        found = page.locator("tr")
        for text in texts:
            found = found.filter(has_text=text)
        found.first.wait_for()

    row("doomed/cpu", "idle")
    endless = admin.submit(
        models.relu(), {"on": "doomed", "timing.duration": "1h", "timing.idle": "10ms", "repeats": 3}
    )
    row("doomed/cpu", "busy", re.compile(r"timing · \d+ iterations"))
    row(endless[:8], "running", "0 of 3")
    doomed.kill()
    row("doomed/cpu", "offline")
    row(endless[:8], "doomed/cpu is offline")
    until(lambda: 'benchfleet_faults_total{fault="lab"} 1.0' in fetch(url + "metrics")[1])
    metrics = dict(re.findall(r"(?m)^benchfleet_(\S+) (\S+)", fetch(url + "metrics")[1]))
    assert (metrics['devices{state="offline"}'], metrics["queued_runs"]) == ("1.0", "3.0")
    assert float(metrics['moved_bytes_total{direction="out"}']) == Path("relu.onnx").stat().st_size

    lab.server.kill()
    page.get_by_text("The coordinator is away").wait_for()
    assert re.findall(r"(?m)^benchfleet_.*", fetch(url + "metrics")[1]) == ["benchfleet_coordinator_up 0.0"]
    lab.server.start("serving")
    row("steady/cpu", "idle")
    assert page.get_by_text("The coordinator is away").count() == 0

    for idle in "1ms", "1ms", "30ms", "30ms":
        job = admin.run("relu.onnx", {**QUICK, "on": "steady", "name": "nightly", "timing.idle": idle})
    row(job.id[:8], "succeeded")  # until then it is also in the queue, and beside its device
    page.get_by_role("link", name=job.id[:8]).click()
    assert page.locator(".cards b").first.inner_text() == number(job.runs[0].summary.latency_ms.median)
    page.goto(url + "history?name=nightly&metric=throughput_qps")
    row("worse", "timing.idle_s: 0.001 to 0.03")
    assert "Content-Security-Policy" in fetch(f"{url}jobs/{job.id}?file=1")[1]


def test_the_dashboard_checks_the_host_or_a_token(lab):
    lab.serve()
    viewer = lab.person("ada", "viewer")._connection.home.login_file.read_text()
    url = dashboard(lab, BENCHFLEET_LOGIN=viewer)
    assert [
        fetch(url, Host=host)[0] for host in ("localhost:1", "[::1]", "evil.example", "127.0.0.1.example", "[")
    ] == [200, 200, 403, 403, 403]
    assert [fetch(url + path)[0] for path in ("jobs", "jobs/nope", "history", "static/app.py")] == [200, 404, 404, 404]
    assert fetch(url, "POST")[0] == 405
    lab.server.stop()
    assert "The coordinator is away: nothing is listening" in fetch(url + "live")[1] and fetch(url + "jobs")[0] == 503

    assert "needs a token" in cli("dashboard", "--listen", "0.0.0.0:0", status=2).stderr
    Path("token").write_text("0123456789abcdef\n")
    url = dashboard(lab, "--token-file", "token")
    assert [fetch(url + "metrics", Authorization=f"Bearer {each}")[0] for each in ("", "x", "0123456789abcdef")] == [
        401,
        401,
        200,
    ]
    assert "0123456789abcdef" not in Path("dashboard.log").read_text()


def tracks_of(id):
    events = json.loads(cli("export", id, "--format", "perfetto").stdout)["traceEvents"]
    assert all({"ph", "pid", "tid", "name"} <= each.keys() and each["ph"] in "MXC" for each in events)
    names = {each["tid"]: each["args"]["name"] for each in events if each["name"] == "thread_name"}
    tracks = {
        name: [each for each in events if each["ph"] == "X" and each["tid"] == tid] for tid, name in names.items()
    }
    for slices in tracks.values():
        assert slices[0]["ts"] >= 0 and all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(slices))
    return tracks, [each for each in events if each["ph"] == "C"]


def test_a_timeline_has_a_track_for_each_phase_of_each_stream(client, monkeypatch):
    from benchfleet_agent.sensors import host

    monkeypatch.setattr(host, "telemetry", lambda: {"temperature_c": 61})
    gpus.configure(gpus.simulated())
    values = {"engine": "tensorrt", "timing": {"warmup": "0", "iterations": 20, "streams": 2}, "collect.profile": True}
    run = gpus.succeeded(client.run(models.dense(), values))
    tracks, counters = tracks_of(run.id)
    layers = tracks.pop("layers: means of a separate pass")
    assert [each["name"] for each in layers] == [each.name for each in run.profile]
    assert {name: len(slices) for name, slices in tracks.items()} == {
        f"stream {number} {phase}": 10 for number in (0, 1) for phase in ("enqueue", "H2D", "compute", "D2H")
    }
    computes = [each["dur"] / 1000 for name in tracks if "compute" in name for each in tracks[name]]
    assert np.median(computes) == pytest.approx(run.summary.compute_ms.median, abs=2e-6)
    assert {(each["name"], each["args"]["value"]) for each in counters} == {("temperature_c", 61)}


@pytest.mark.extended
def test_frames_that_share_a_core_get_tracks_of_their_own(client):
    import boards

    gpus.configure(boards.am57x())
    values = {"options": {"eves": 2, "double_buffer": True}, "timing": {"warmup": "0", "iterations": 8}}
    tracks, _ = tracks_of(gpus.succeeded(client.run(boards.model(), values)).id)
    assert sorted(tracks) == ["EVE0 host", "EVE0 host (2)", "EVE1 host", "EVE1 host (2)"]


@pytest.mark.extended
def test_duckdbs_medians_equal_the_summarys(client):
    needed_package("duckdb")
    import duckdb

    values = {"timing.duration": "100ms", "collect.profile": True, "expect.p99.max": 9}
    job = client.run(
        {"case": [{"model": models.dense()}, {"model": models.swelling()}]}, values, sweep={"seed": [1, 2]}
    )
    cli("export", job.id, "--format", "parquet", "-o", "tables")
    found = duckdb.sql(
        """SELECT run, median(latency_ms), any_value(latency_ms_median), count(*), any_value(number)
           FROM 'tables/traces.parquet' JOIN 'tables/runs.parquet' USING (run)
           JOIN 'tables/attributes.parquet' USING (run)
           WHERE NOT warmup AND name = 'seed' AND kind = 'param' GROUP BY run ORDER BY 5"""
    ).fetchall()
    assert found == [
        (
            run.id,
            pytest.approx(median := run.summary.latency_ms.median, rel=1e-12),
            median,
            run.summary.iterations,
            seed,
        )
        for seed, run in enumerate(job.runs[:2], 1)
    ]
    counts = [
        duckdb.sql(f"SELECT count(*) FROM 'tables/{name}.parquet'").fetchall()[0][0]
        for name in ("runs", "layers", "checks")
    ]
    assert counts == [4, 2 * len(job.runs[0].profile), 2]
