"""Builds the sections of the dashboard's pages."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from urllib.parse import urlencode

from benchfleet_protocol.requests import SearchJobs

from ..report import text as t
from ..report.conditions import difference_row
from ..report.data import ReportData
from ..report.history import UNCONFIRMED, series_summary, step_text, step_tone
from ..report.html import charts
from ..report.html import job as job_report
from ..report.html.parts import Badge, Field, Form, HtmlTable, Section, state_badge, table
from ..report.listings import owner_text
from ..report.progress import activity_row, finished_runs
from ..results import OPEN_STATES, Device, Job, Overview
from ..results.history import Series, Step
from ..results.jobs import has_verdict

DEVICES_SHOWN = 500
SMALL_FLEET = 50  # with more devices than this, the most urgent are listed first
DEVICE_STATES = ["quarantined", "offline", "busy", "drained", "reserved", "idle"]  # the most urgent first


def fleet_sections(overview: Overview, recent: Sequence[Job]) -> list[Section]:
    """Returns the front page: the devices, the queue, and the jobs that ended last."""
    finished = [job for job in recent if job.state not in OPEN_STATES]
    return [devices_section(overview, DEVICES_SHOWN), _queue_section(overview), finished_section(finished)]


def finished_section(jobs: Sequence[Job]) -> Section:
    parts = [jobs_table(jobs), Badge("All jobs", href="/jobs")] if jobs else []
    return Section("Finished", parts, f"The {t.count(len(jobs), 'job')} that ended last.")


def devices_section(overview: Overview, most: int) -> Section:
    jobs = {job.id: job for job in overview.queue}
    active = {run.device: run for run in overview.active}
    devices = sorted(overview.devices, key=_urgency) if len(overview.devices) > SMALL_FLEET else overview.devices
    rows = []
    for device in devices[:most]:
        link = None
        activity = ""
        if run := active.get(device.name):
            job = jobs.get(run.job)
            link = _job_link(run.job) if run.job else None
            activity = t.join(" · ", job.name if job else "", *activity_row(run)[1:])
        elif hold := device.hold:
            activity = t.join(": ", f"by {hold.by}", hold.reason)
        engines = ", ".join(device.engines)
        rows.append([device.name, state_badge(device.state), link, activity, t.labels(device.labels), engines])
    states = Counter(device.state for device in overview.devices)
    note = ", ".join(f"{count:,} {state}" for state, count in states.items())
    more = [Badge(f"These are the first {most}. All devices", href="/devices")] if devices[most:] else []
    headings = ["Device", "State", "Job", "Now", "Labels", "Engines"]
    return Section("Devices", [table(headings, rows, wraps=True) or "No agent has joined yet.", *more], note)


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
    more = Badge(f"These are the first {len(rows)} of {overview.open_jobs:,}. All open jobs", href="/jobs?open=on")
    listed = table(headings, rows, wraps=True) or "Nothing is queued."
    return Section("Queue", [listed, more if overview.open_jobs > len(rows) else None], note)


def _job_link(id: str) -> Badge:
    return Badge(id[:8], href=f"/jobs/{id}")


def _progress_badge(job: Job) -> Badge:
    done, total = finished_runs(job.counts), sum(job.counts.values())
    failed = f", {job.counts['failed']:,} failed" if "failed" in job.counts else ""
    return Badge(f"{done:,} of {total:,}{failed}", share=done / total)


def jobs_table(jobs: Sequence[Job], to_choose: bool = False) -> HtmlTable | None:
    """Returns a row for each job. With `to_choose`, each has a checkbox."""
    rows = [
        (
            replace(_job_link(job.id), checkbox=job.id if to_choose else ""),
            t.join(" ", job.name, *(f"[{alias}]" for alias in job.aliases)),
            state_badge(job.outcome or job.state),
            f"{job.counts.get('succeeded', 0):,} of {sum(job.counts.values()):,}",
            owner_text(job),
            t.timestamp(job.created_at),
            next((Badge(kind, href=f"/jobs/{id}") for id, kind in job.searches.items()), None),
            Badge("history", href="/history?" + urlencode({"name": job.name})) if _has_history(job) else None,
        )
        for job in jobs
    ]
    headings = ["Report", "Name", "Outcome", ">Succeeded", "Owner", "Created, UTC", "Search", ""]
    return table(headings, rows, wraps=True)


def _has_history(job: Job) -> bool:
    is_measurement = not has_verdict(job) and "requirements" not in job.spec  # which a change of environment has
    return is_measurement and bool(job.counts.get("succeeded"))


def job_list_sections(request: SearchJobs, jobs: Sequence[Job], has_more: bool) -> list[Section]:
    """Returns a page of the list of jobs, with its search and the links to other pages."""
    query = {key: value for key, value in {"q": request.text, "open": "on" * request.only_open}.items() if value}
    fields = Field("q", "Name, tag, alias or owner", request.text), Field("open", "Only open jobs", request.only_open)
    parts = [
        jobs_table(jobs, to_choose=True) or ("No job matches, by the start of its words." if query else "No jobs yet."),
        Badge("Older jobs", href="/jobs?" + urlencode({**query, "before": jobs[-1].id})) if has_more else None,
        Badge("The newest jobs", href="/jobs?" + urlencode(query)) if request.before else None,
        Form("/compare", "Compare the two that are ticked") if jobs else None,
    ]
    title = f"Before job {request.before[:8]}" if request.before else "The newest"
    return [Section("Search", [Form("/jobs", "Search", fields)]), Section(title, parts)]


def comparison_form(given: Mapping[str, str]) -> Section:
    labels = {"a": "A, the older job", "b": "B", "metric": "Metric", "margin": "Margin", "match": "Match by label"}
    fields = [Field(name, label, given.get(name, "")) for name, label in labels.items()]
    switches = {"check_outputs": "Check the outputs", "allow_unlike": "Allow unlike", "allow_missing": "Allow missing"}
    fields += [Field(name, label, name in given) for name, label in switches.items()]
    return Section("Two stored jobs", [Form("/compare", "Compare", fields)], "Give ids or aliases.")


def open_job_sections(data: ReportData, overview: Overview | None) -> list[Section]:
    """Returns what an unfinished job is doing, why it waits, and what it has so far."""
    job = data.job
    active = [activity_row(run) for run in overview.active if run.job == job.id] if overview else []
    so_far = job_report.results_table(job) if job.counts.get("succeeded") else None
    return [
        Section("Progress", [_progress_badge(job), table(["Device", "Point", "Phase", "Now"], active, wraps=True)]),
        *job_report.waiting_sections(job),
        *job_report.failure_sections(data, "/"),
        *job_report.budget_sections(job),
        Section("So far", [so_far, so_far and Badge("The report so far", href=f"/jobs/{job.id}?report=1")]),
    ]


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
