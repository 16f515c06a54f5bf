"""Views of made-up results: their tones, and values that only a newer coordinator knows."""

import pytest

from benchfleet.analysis.cells import cells
from benchfleet.report import documents, listings
from benchfleet.report.comparisons import comparison_view
from benchfleet.report.data import ReportData
from benchfleet.report.html.job import page
from benchfleet.report.jobs import job_view
from benchfleet.report.text import render
from benchfleet.report.tones import comparison_tone, job_tone
from benchfleet.results import Check, Device, Job, Run, RunError
from benchfleet.results.comparison import CellComparison, Comparison
from benchfleet.results.doctor import DeviceHealth, Finding, HealthReport

BROKEN_BUDGET = Check("p99", limit=1, value=2, ok=False, bound="max")


def job_of(state, **run_fields):
    """Returns a job of one run, both in that state."""
    place = {"case": None, "params": {}, "device": "a/cpu", "engine": "onnxruntime", "environment": None}
    runs = [Run(id="r", job="j", state=state, repeat=0, attempts=1, **place, **run_fields)]
    header = {"id": "j", "name": "job", "owner": "ada", "created_at": "2026-01-01T00:00:00Z", "tags": {}, "spec": {}}
    return Job(**header, state=state, counts={state: 1}, runs=runs, cells=cells(runs))


def comparison_of(verdict, inconclusive=None, **cell_fields):
    cell = CellComparison(None, "a/cpu", {}, verdict=verdict, ratio=1.1, complete=True, **cell_fields)
    return Comparison("j", "median", 0.05, verdict, [cell], inconclusive=inconclusive)


@pytest.mark.parametrize(
    ("job", "tone"),
    [
        (job_of("succeeded"), "good"),
        (job_of("succeeded", checks=[BROKEN_BUDGET]), "bad"),
        (job_of("failed", error=RunError("lab", "lost")), "bad"),
        (job_of("cancelled"), "warn"),
        (job_of("running"), "live"),
        (job_of("queued"), "quiet"),
    ],
)
def test_the_tone_of_a_job(job, tone):
    assert job_tone(job) == tone


@pytest.mark.parametrize(
    ("comparison", "tone"),
    [
        (comparison_of("pass"), "good"),
        (comparison_of("pass", outputs_agree=False), "bad"),
        (comparison_of("pass", outputs_inconclusive=True), "warn"),
        (comparison_of("slower"), "bad"),
        (comparison_of("inconclusive"), "warn"),
        (comparison_of("inconclusive", inconclusive="pass"), "warn"),
        (comparison_of("inconclusive", outputs_agree=False), "bad"),
    ],
)
def test_the_tone_of_a_comparison(comparison, tone):
    assert comparison_tone(comparison) == tone


def test_an_unknown_verdict_is_shown_and_does_not_look_like_a_pass():
    comparison = comparison_of("erratic")
    assert "+10.0%: erratic" in render(comparison_view(comparison))
    assert "+10.0%: erratic" in documents.markdown(comparison)
    assert 'failures="1"' in documents.junit(comparison)
    assert '<p class="answer bad">erratic:' in page(ReportData(job_of("succeeded"), [], comparison=comparison), "/")


def test_an_unknown_state_of_a_job_is_shown_and_does_not_look_like_a_success():
    job = job_of("paused")
    assert "paused" in render(job_view(job))
    assert "paused" in render(listings.jobs_view([job], is_filtered=False))
    assert "paused" in documents.markdown(job)
    assert 'skipped="1"' in documents.junit(job)
    assert '<p class="answer warn">1 run paused</p>' in page(ReportData(job, []), "/")


def test_an_unknown_state_of_a_device_is_shown():
    assert "rebooting" in render(listings.devices_view([Device("a/cpu", "rebooting", {}, {}, {})]))


def test_an_unknown_level_of_a_finding_is_shown():
    health = HealthReport([DeviceHealth("a/cpu", [Finding("fan", "critical", "It has stopped")])])
    assert "critical" in render(listings.doctor_view(health))
