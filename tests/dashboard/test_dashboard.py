"""The dashboard as a process, fetched by a real browser and by plain requests."""

import re
from pathlib import Path

import pytest

import browser
import models
from benchfleet.report.text import number
from browser import ESCAPED, HOSTILE, fetch, start_dashboard
from helpers import QUICK, until

page = browser.page


@pytest.mark.extended
def test_the_dashboard_follows_a_job_a_killed_agent_and_an_absent_coordinator(page, lab):
    admin = lab.serve(lease="2s")
    lab.agent("steady")
    doomed = lab.agent("doomed")
    page.goto(url := start_dashboard(lab))

    def row(*texts):
        rows = page.locator("tr")
        for text in texts:
            rows = rows.filter(has_text=text)
        rows.first.wait_for()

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


@pytest.mark.extended
def test_names_stay_text_on_the_dashboard(page, lab):
    browser.run_hostile_job(lab)
    page.goto(url := start_dashboard(lab))
    assert all(name in page.locator("main").inner_text() for name in ESCAPED)
    page.get_by_role("link", name="history").click()
    assert page.locator("h1").inner_text() == f"{HOSTILE[0]}: median"
    assert not any(name in fetch(url + "metrics")[1] for name in HOSTILE)


def test_without_a_token_the_dashboard_checks_the_host(lab):
    lab.serve()
    viewer = lab.person("ada", "viewer")._connection.home.login_file.read_text()
    url = start_dashboard(lab, BENCHFLEET_LOGIN=viewer)
    hosts = "localhost:1", "[::1]", "evil.example", "127.0.0.1.example", "["
    assert [fetch(url, Host=host)[0] for host in hosts] == [200, 200, 403, 403, 403]
    assert [fetch(url + path)[0] for path in ("jobs", "jobs/nope", "history", "static/app.py")] == [200, 404, 404, 404]
    assert fetch(url, "POST")[0] == 405
    lab.server.stop()
    assert "The coordinator is away: nothing is listening" in fetch(url + "live")[1]
    assert fetch(url + "jobs")[0] == 503


def test_the_dashboard_checks_its_token_and_does_not_log_it(lab):
    token = "0123456789abcdef"
    Path("token").write_text(f"{token}\n")
    url = start_dashboard(lab, "--token-file", "token")
    statuses = [fetch(url + "metrics", Authorization=f"Bearer {bearer}")[0] for bearer in ("", "x", token)]
    assert statuses == [401, 401, 200]
    assert token not in Path("dashboard.log").read_text()
