"""The dashboard's pages, as sections."""

from collections import Counter
from collections.abc import Iterator, Sequence
from urllib.parse import urlencode

from ..report import comparisons, progress
from ..report import text as t
from ..report.html import charts
from ..report.html.parts import Badge, HtmlTable, Section, state, table
from ..results import OPEN_STATES, Job, Overview
from ..results.history import Series

DEVICES_SHOWN = 500
URGENCY = ["quarantined", "offline", "busy", "drained", "reserved", "idle"]


def _link(job: Job) -> Badge:
    return Badge(job.id[:8], href=f"/jobs/{job.id}")


def _done(job: Job) -> Badge:
    total = sum(job.counts.values())
    done = total - sum(job.counts.get(each, 0) for each in OPEN_STATES)
    failed = f", {job.counts['failed']:,} failed" if "failed" in job.counts else ""
    return Badge(f"{done:,} of {total:,}{failed}", share=done / total)


def fleet(overview: Overview, recent: Sequence[Job]) -> Iterator[Section]:
    jobs, active = {job.id: job for job in overview.queue}, {each.device: each for each in overview.active}
    rows: list[list[object]] = []
    for device in sorted(overview.devices, key=lambda each: URGENCY.index(each.state) * (len(overview.devices) > 50)):
        doing, job = "", None
        if run := active.get(device.name):
            job = jobs.get(run.job)
            doing = " · ".join(filter(None, [job.name if job else "", *progress.activity(run)[1:]]))
        elif hold := device.hold:
            doing = ": ".join(filter(None, [f"by {hold.by}", hold.reason]))
        labels = " ".join(f"{key}={value}" for key, value in device.labels.items())
        rows.append([device.name, state(device.state), job and _link(job), doing, labels, ", ".join(device.engines)])
    counts = ", ".join(f"{count:,} {name}" for name, count in Counter(each.state for each in overview.devices).items())
    counts += f"; the first {DEVICES_SHOWN} are shown" * (len(rows) > DEVICES_SHOWN)
    listed = table(["Device", "State", "Job", "Now", "Labels", "Engines"], rows[:DEVICES_SHOWN])
    yield Section("Devices", [listed or "No agent has joined yet."], counts)

    queue = [
        (_link(job), job.name, state(job.state), _done(job), job.owner, "; ".join(overview.waiting.get(job.id, [])))
        for job in overview.queue
    ]
    listed = table(["Job", "Name", "State", "Runs done", "Owner", "Waiting"], queue)
    yield Section(
        "Queue", [listed or "Nothing is queued."], f"{t.count(overview.queued_runs, 'run')} waiting" * bool(queue)
    )
    yield Section("Finished", [jobs_table([job for job in recent if job.state not in OPEN_STATES])])


def jobs_table(jobs: Sequence[Job]) -> HtmlTable | None:
    rows = [
        (
            _link(job),
            job.name,
            state(job.state),
            f"{job.counts.get('succeeded', 0):,} of {sum(job.counts.values()):,}",
            job.owner,
            job.created_at[:16].replace("T", " "),
            None if job.gate else Badge("history", href="/history?" + urlencode({"name": job.name})),
        )
        for job in jobs
    ]
    return table(["Report", "Name", "State", ">Succeeded", "Owner", "Created, UTC", ""], rows)


def history(found: Sequence[Series]) -> Iterator[Section]:
    for series in found:
        steps = [
            (
                Badge(
                    f"{comparisons.percent(step.ratio)} {'worse' if step.ratio > 1 else 'better'}",
                    "bad" if step.ratio > 1 else "good",
                ),
                Badge(step.job[:8], href=f"/jobs/{step.job}"),
                step.created_at[:16].replace("T", " "),
                "" if step.confirmed else "in that job alone so far",
                "; ".join(
                    f"{each.key}: {comparisons.shown(each.a, each.key)} to {comparisons.shown(each.b, each.key)}"
                    for each in step.changes
                )
                or "no recorded condition",
            )
            for step in series.steps
        ]
        note = f"{t.count(len(series.entries), 'job')}, now {t.number(series.entries[-1].value)} {series.unit}"
        parts = [charts.history(series), table(["Step", "Since job", "UTC", "", "What changed"], steps)]
        yield Section(f"{series.device_class} {t.point(series.case, series.params)}", parts, note)
