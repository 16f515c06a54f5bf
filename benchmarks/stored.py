"""The dashboard's list in a large store, and the memory that a large bundle takes."""

import functools
import os
from collections.abc import Iterator
from pathlib import Path

import benchfleet
import models
import stored_jobs
from benchfleet.dashboard.app import make_app
from benchfleet.transport.home import Home
from common import Row, in_turns, ratio, seconds
from helpers import QUICK
from model_files import peak_mib

PAGES = {
    "the first page of jobs": "/jobs",
    "a page near the end": f"/jobs?before={f'{100:016x}'[::-1]}",
    "a search that matches every job": "/jobs?q=detector",
    "a search for one tag": "/jobs?q=commit%3Dc999e",
    "a search that matches none": "/jobs?q=resnet",
    "the fleet's page": "/live",
}


def job_pages() -> Iterator[Row]:
    """Times whole requests to the dashboard, which reads the store itself."""
    browsers = []
    for count in 100_000, 1000:
        with benchfleet.connect(home := Path(f"home{count}").absolute()) as client:
            job = client.run(models.relu(), QUICK)
        stored_jobs.copy_job(home, job.id, count)
        browsers.append(make_app(Home(home), True, None).test_client())

    def request_ms(browser: object, url: str) -> float:
        statuses = []
        taken = seconds(lambda: statuses.append(browser.get(url).status_code))
        assert statuses == [200]
        return 1000 * taken

    for name, url in PAGES.items():
        pairs = in_turns(*(functools.partial(request_ms, browser, url) for browser in browsers), 21)
        yield ratio(f"{name}, 100,000 stored / 1,000", pairs, "ms", most=2)


def bundle_memory() -> Iterator[Row]:
    with benchfleet.connect() as client:
        job = client.run(models.swelling(values=2**28), {"timing.iterations": 1, "collect.layers": True})
    writing = peak_mib("export", job.id, "--format", "bundle", "-o", "job.bundle")
    size = f"{Path('job.bundle').stat().st_size / 2**30:.2f} GiB"
    yield Row("writing a bundle: peak memory, MiB", writing, size, most=200)
    os.environ["BENCHFLEET_HOME"] += "-other"
    yield Row("importing it, with its coordinator: MiB", peak_mib("import", "job.bundle"), size, most=200)


BENCHMARKS = job_pages, bundle_memory
