"""The dashboard's pages of jobs, in a real browser: outcomes, lists, comparisons, and jobs that have not ended."""

from pathlib import Path

import pytest

import benchfleet
import browser
import models
import small_decoder
import stored_jobs
from browser import ESCAPED, HOSTILE, fetch, start_dashboard
from helpers import QUICK, cli, cli_json, until

pytestmark = pytest.mark.extended
page = browser.page

ENDLESS = {"on": "a", "timing.duration": "1h", "timing.idle": "10ms"}


def row(page, id):
    return page.locator("tr", has_text=id[:8]).first


def answer(page):
    return page.locator(".answer").inner_text()


def test_each_job_shows_its_outcome_and_its_failures(page, lab, client, own_home):
    light, heavy = models.loop("light.onnx", trips=10), models.loop("heavy.onnx", trips=5000)
    lenient = {"pairs": 2, "margin": "1000000%", "inconclusive": "pass", "check_outputs": True}
    outcomes = {
        client.run(models.relu(), QUICK | {"expect.p99.max": 0}).id: "over budget",
        client.compare(light, heavy, QUICK | {"timing.iterations": 30}).id: "slower",
        client.compare(models.dense(), models.dense("b.onnx", seed=1), QUICK, **lenient).id: "outputs differ",
        (broken := client.compare("relu.onnx", models.swelling(), QUICK, pairs=2)).id: "failed",
        (failed := client.run("swelling.onnx", QUICK)).id: "failed",
    }
    for cached in own_home.glob("cache/outcomes/*"):  # as on another client
        cached.unlink()
    assert {job["id"]: job["outcome"] for job in cli_json("jobs")} == outcomes
    assert "outputs differ" in cli("jobs", COLUMNS=200).stdout
    page.goto((url := start_dashboard(lab)) + "jobs")
    assert {id: row(page, id).locator(".tag.bad").inner_text() for id in outcomes} == outcomes
    assert row(page, failed.id).get_by_role("link", name="history").count() == 0

    page.goto(f"{url}jobs/{broken.id}")
    assert answer(page).startswith("failed") and "inconclusive" not in page.locator("main").inner_text()
    page.goto(f"{url}jobs/{failed.id}")
    (run,) = failed.runs
    assert "running Expand node" in (log := page.locator("details pre").first.text_content())
    row(page, run.id).get_by_role("link", name="log").click()
    assert page.locator("pre").text_content() == log and "x1b" not in log


def test_a_run_keeps_its_own_figures_by_its_address_and_after_back(page, lab, client):
    job = client.run(models.relu(), {"timing.warmup": "0"}, sweep={"timing.iterations": [3, 4, 5]})
    url = start_dashboard(lab)
    client.report(job, "report.html")

    def assert_shown(number):
        page.locator("#view", has_text=f"{number + 3} iterations in").wait_for()
        assert page.locator("#run").input_value() == job.runs[number].id[:8]

    for address in f"{url}jobs/{job.id}", Path("report.html").absolute().as_uri():
        page.goto(address)
        page.select_option("#run", index=2)
        assert_shown(2)
        page.goto(url + "jobs")
        page.go_back()
        assert_shown(2)
    page.goto(f"{url}jobs/{job.runs[1].id}")
    assert_shown(1)


def test_an_open_job_is_followed_and_says_why_it_waits(page, lab):
    admin = lab.serve()
    lab.agent("a")
    admin.drain("a", HOSTILE[0])
    page.set_viewport_size({"width": 390, "height": 800})
    cancelled = admin.submit_comparison(models.relu(), models.dense(), QUICK | {"on": "a"})
    page.goto((url := start_dashboard(lab, BENCHFLEET_LOGIN=viewer(lab))) + f"jobs/{cancelled}")
    assert "queued" in answer(page) and HOSTILE[0] in row(page, "a/cpu").inner_text()
    admin.cancel(cancelled)
    page.locator(".answer", has_text="cancelled").wait_for()
    assert "inconclusive" not in page.locator("main").inner_text()

    job = admin.submit("relu.onnx", QUICK | {"on": "a"})
    page.goto(url)
    box = row(page, job).locator("td", has_text="drained").bounding_box()
    assert box["x"] + box["width"] <= 390
    page.goto(f"{url}jobs/{job}")
    admin.resume("a")
    page.locator(".answer", has_text="1 run succeeded").wait_for()
    page.locator(".cards").wait_for()


def viewer(lab):
    return lab.person("vic", "viewer")._connection.home.login_file.read_text()


def test_focus_and_selection_outlast_the_fleets_refreshes(page, lab):
    admin = lab.serve()
    lab.agent("a", "--label", "rack=seven")
    job = admin.submit(models.relu(), ENDLESS)
    page.goto(start_dashboard(lab))
    now = page.locator("td", has_text="iterations")
    page.locator('section[data-key="Queue"] a').focus()
    page.get_by_text("rack=seven").evaluate("cell => getSelection().selectAllChildren(cell)")
    before = now.inner_text()
    until(lambda: now.inner_text() != before)
    kept = "[document.activeElement.textContent, String(getSelection()).trim()]"
    assert page.evaluate(kept) == [job[:8], "rack=seven"]
    admin.cancel(job)
    page.locator('section[data-key="Finished"] a', has_text=job[:8]).wait_for()
    assert page.evaluate(kept)[0] == job[:8]


def test_every_job_can_be_reached_and_found(page, lab, own_home):
    with benchfleet.connect() as client:
        first = client.run(models.relu(), QUICK | {"name": HOSTILE[0], "tags.city": "Zürich"})
        client.pin(first, "last-release")
    stored_jobs.copy_job(own_home, first.id, 120)
    admin = lab.serve()
    lab.agent("a")
    admin.drain("a")
    doomed = admin.submit(models.swelling(), QUICK | {"on": "a", "priority": 1})
    queued = {admin.submit("relu.onnx", ENDLESS) for _ in range(52)}
    page.goto(url := start_dashboard(lab))

    def listed():
        ids = []
        while True:
            ids += page.locator("input[name=job]").evaluate_all("boxes => boxes.map(box => box.value)")
            if not (older := page.get_by_role("link", name="Older jobs")).count():
                return ids
            with page.expect_navigation():
                older.click()

    with page.expect_navigation():
        page.get_by_role("link", name="These are the first 50 of 53").click()
    assert sorted(listed()) == sorted([*queued, doomed])
    page.goto(url + "jobs")
    assert listed() == [job.id for job in admin.jobs(1000)]
    for text, count in {
        "detector": 120,
        "DETECTOR-11": 11,
        "commit=c77e": 1,
        "zur": 1,
        "release": 1,
        '" OR *': 0,
    }.items():
        page.goto(url + "jobs")
        page.get_by_label("Name, tag, alias or owner").fill(text)
        with page.expect_navigation():
            page.keyboard.press("Enter")
        assert len(set(listed())) == count, text
    page.get_by_label("Name, tag, alias or owner").fill(HOSTILE[0])
    with page.expect_navigation():
        page.keyboard.press("Enter")
    assert ESCAPED[0] in row(page, first.id).inner_text()

    page.goto(url)
    admin.resume("a")
    page.locator('section[data-key="Finished"] tr', has_text=doomed[:8]).get_by_text("failed").wait_for()


def test_two_stored_jobs_are_compared_and_saved(page, lab, client):
    values = QUICK | {"repeats": 3, "timing.iterations": 20}
    old = client.run(models.loop("a.onnx", trips=10), values | {"name": HOSTILE[0]})
    new = client.run(models.loop("b.onnx", trips=5000), values | {"name": HOSTILE[3]})
    page.goto((url := start_dashboard(lab)) + "jobs")
    for job in old, new:
        row(page, job.id).get_by_role("checkbox").check()
    page.get_by_role("button", name="Compare the two").click()
    assert answer(page).startswith("slower")
    assert page.locator("h1").inner_text() == f"{ESCAPED[3]} against {ESCAPED[0]}"
    with page.expect_download() as download:
        page.get_by_role("link", name="Save as a file").click()
    download.value.save_as("saved.html")
    page.goto(Path("saved.html").absolute().as_uri())
    ratio = page.locator(".chart").first.evaluate("chart => chart.data[0].x[0]") / 100 + 1
    assert ratio == pytest.approx(client.compare(old, new).cells[0].ratio, rel=1e-3)
    page.goto(f"{url}compare?a={HOSTILE[0]}&b=last")
    assert f"there is no job, run or alias {HOSTILE[0]}" in answer(page)
    assert all(fetch(url + path, "POST")[0] == 405 for path in ("compare", "jobs", f"jobs/{old.id}"))


def test_searches_and_generation_have_their_pages(page, lab):
    a, b = models.dense(), models.dense("b.onnx", seed=1)
    with benchfleet.connect() as client:
        searches = {
            "explain": (client.explain(a, b), "Layers by impact"),
            "bisect": (client.bisect(over={"model": [a, b]}, check_outputs=True), "Comparisons"),
            "reduce": (client.reduce(models.swelling(), output="out"), "Nodes"),
        }
        tokens = client.run(small_decoder.decoder(), QUICK | {"generate": {"prompt": [1, 2, 3], "new_tokens": 5}})
    url = start_dashboard(lab)
    for kind, (result, heading) in searches.items():
        page.goto(url + "jobs")
        page.get_by_role("link", name=kind, exact=True).click()
        page.get_by_role("heading", name=heading).wait_for()
        assert page.url.endswith(result.id)
    page.goto(f"{url}jobs/{tokens.id}")
    assert page.locator('[aria-label="Time for each token"]').evaluate("chart => chart.data[0].x") == [3, 4, 5, 6]
