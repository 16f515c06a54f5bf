"""Builds the sections of the dashboard's pages."""

from collections import Counter
from collections.abc import Iterator, Sequence
from urllib.parse import urlencode

from ..report import text as t
from ..report.conditions import difference_row
from ..report.history import UNCONFIRMED, series_summary, step_text, step_tone
from ..report.html import charts
from ..report.html.parts import Badge, HtmlTable, Section, state_badge, table
from ..report.progress import activity_row, finished_runs
from ..results import OPEN_STATES, Device, Job, Overview
from ..results.history import Series, Step

DEVICES_SHOWN = 500
SMALL_FLEET = 50  # with more devices than this, the most urgent are listed first
DEVICE_STATES = ["quarantined", "offline", "busy", "drained", "reserved", "idle"]  # the most urgent first


def fleet_sections(overview: Overview, recent: Sequence[Job]) -> list[Section]:
    """Returns the front page: the devices, the queue, and those of the recent jobs that have finished."""
    finished = [job for job in recent if job.state not in OPEN_STATES]
    return [_devices_section(overview), _queue_section(overview), Section("Finished", [jobs_table(finished)])]


def _devices_section(overview: Overview) -> Section:
    jobs = {job.id: job for job in overview.queue}
    active = {run.device: run for run in overview.active}
    devices = sorted(overview.devices, key=_urgency) if len(overview.devices) > SMALL_FLEET else overview.devices
    rows = []
    for device in devices[:DEVICES_SHOWN]:
        link = None
        activity = ""
        if run := active.get(device.name):
            job = jobs.get(run.job)
            link = _job_link(job.id) if job else None
            activity = t.join(" · ", job.name if job else "", *activity_row(run)[1:])
        elif hold := device.hold:
            activity = t.join(": ", f"by {hold.by}", hold.reason)
        engines = ", ".join(device.engines)
        rows.append([device.name, state_badge(device.state), link, activity, t.labels(device.labels), engines])
    states = Counter(device.state for device in overview.devices)
    note = ", ".join(f"{count:,} {state}" for state, count in states.items())
    if len(devices) > DEVICES_SHOWN:
        note += f"; the first {DEVICES_SHOWN} are shown"
    headings = ["Device", "State", "Job", "Now", "Labels", "Engines"]
    return Section("Devices", [table(headings, rows) or "No agent has joined yet."], note)


def _urgency(device: Device) -> int:
    """Returns a device's rank in a long list. A state that only a newer coordinator knows comes first."""
    return DEVICE_STATES.index(device.state) if device.state in DEVICE_STATES else -1


def _queue_section(overview: Overview) -> Section:
    rows = [
        (
            _job_link(job.id),
            job.name,
            state_badge(job.state),
            _progress_badge(job),
            job.owner,
            "; ".join(overview.waiting.get(job.id, [])),
        )
        for job in overview.queue
    ]
    headings = ["Job", "Name", "State", "Runs done", "Owner", "Waiting"]
    note = f"{t.count(overview.queued_runs, 'run')} waiting" if rows else ""
    return Section("Queue", [table(headings, rows) or "Nothing is queued."], note)


def _job_link(id: str) -> Badge:
    return Badge(id[:8], href=f"/jobs/{id}")


def _progress_badge(job: Job) -> Badge:
    done, total = finished_runs(job.counts), sum(job.counts.values())
    failed = f", {job.counts['failed']:,} failed" if "failed" in job.counts else ""
    return Badge(f"{done:,} of {total:,}{failed}", share=done / total)


def jobs_table(jobs: Sequence[Job]) -> HtmlTable | None:
    rows = [
        (
            _job_link(job.id),
            job.name,
            state_badge(job.state),
            f"{job.counts.get('succeeded', 0):,} of {sum(job.counts.values()):,}",
            job.owner,
            t.timestamp(job.created_at),
            None if job.gate else Badge("history", href="/history?" + urlencode({"name": job.name})),
        )
        for job in jobs
    ]
    return table(["Report", "Name", "State", ">Succeeded", "Owner", "Created, UTC", ""], rows)


def history_sections(all_series: Sequence[Series]) -> Iterator[Section]:
    """Yields a section for each series, with its chart and a table of its steps."""
    for series in all_series:
        title = f"{series.device_class} {t.point(series.case, series.params)}"
        steps = table(["Step", "Since job", "UTC", "", "What changed"], map(_step_row, series.steps))
        yield Section(title, [charts.history(series), steps], series_summary(series))


def _step_row(step: Step) -> list[object]:
    changes = "; ".join(f"{key}: {a} to {b}" for key, a, b in map(difference_row, step.changes))
    return [
        Badge(step_text(step), step_tone(step)),
        _job_link(step.job),
        t.timestamp(step.created_at),
        "" if step.confirmed else UNCONFIRMED,
        changes or "no recorded condition",
    ]
