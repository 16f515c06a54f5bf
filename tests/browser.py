"""A real browser, and a job with hostile names, for the tests of the report and the dashboard."""

import re
import shutil
import urllib.error
import urllib.request

import pytest

import models
from helpers import BIN, QUICK, needed_package
from lab import Daemon

HOSTILE = ["</script><img src=x onerror=alert(1)>", "=1+1", "[red]", "\x1b[31m<b>x</b>"]
ESCAPED = [name.replace("\x1b", "\\x1b") for name in HOSTILE]


@pytest.fixture
def page():
    """A page in Chromium. Any error, dialogue or request beyond the page's own origin fails the test."""
    needed_package("playwright")
    from playwright.sync_api import sync_playwright

    faults, requests = [], []
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )
        tab = chromium.new_page()
        tab.on("console", lambda message: faults.append(message.text) if message.type == "error" else None)
        for event in "pageerror", "dialog":
            tab.on(event, lambda fault: faults.append(fault))
        tab.on("request", lambda request: requests.append(request.url))
        yield tab
        assert faults == []
        assert tab.locator("img").count() == 0
        assert requests
        assert all(re.match(r"file:|data:|http://127\.0\.0\.1:", url) for url in requests)


def run_hostile_job(lab):
    """Starts a fleet and runs a job on it. Its name, cases, layers, tags and device labels are all hostile."""
    lab.serve()
    lab.agent("a", *(f"--label=k{index}={name}" for index, name in enumerate(HOSTILE)))
    nodes = [models.node("Sin", [f"t{index}"], [f"t{index + 1}"], name) for index, name in enumerate(HOSTILE)]
    model = models.save(models.graph(nodes, [models.port("t0", shape=[4])], [models.port("t4")]))
    spec = {"name": HOSTILE[0], "model": model, "on": "all", "case": [{"case": name} for name in HOSTILE]}
    return lab.admin.run(
        spec, {**QUICK, "collect.profile": True, "expect.p99.max": 0, "tags": {HOSTILE[0]: HOSTILE[3]}}
    )


def start_dashboard(lab, *flags, **variables):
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
