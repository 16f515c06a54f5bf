"""The dashboard's pages. Each request has a connection of its own, so an outage leaves nothing stale."""

import contextlib
from collections.abc import Iterator, Sequence
from urllib.parse import urlencode

from flask import Blueprint, Response, current_app, request

from benchfleet_protocol.errors import BadInput, BenchfleetError, LabError
from benchfleet_protocol.journal import DamagedRecord
from benchfleet_protocol.requests import ListEndedJobs, SearchJobs

from ..api import arguments, verdicts
from ..api.fleet import overview
from ..api.history import history
from ..api.jobs import get_job, get_job_and_run, get_selection, resolve, search_jobs, single_run_id
from ..api.outcomes import with_outcomes
from ..api.report import load, plain_log, search_page
from ..report.data import ReportData
from ..report.html import comparison as comparison_report
from ..report.html import frame
from ..report.html import job as job_report
from ..report.html.parts import Badge, Code, Section, render
from ..results import OPEN_STATES, ComparisonConfig, Job
from ..transport.connection import Connection
from . import prometheus, views

REPLY_TIMEOUT_S = 5.0
RECENT_JOBS = 15
JOBS_PER_PAGE = 50
UNSERVED = Badge("The coordinator is away: nothing serves this home. This shows only what is stored.", "warn")
AS_FILE = {"Content-Disposition": "attachment"}

Content = tuple[list[Section], Badge | None]  # with the banner above them

routes = Blueprint("pages", __name__)


@contextlib.contextmanager
def _connected() -> Iterator[Connection]:
    home, local = current_app.config["HOME"], current_app.config["LOCAL"]
    with contextlib.closing(Connection(home, local, lambda _: None, patience_s=0)) as connection, connection.in_use():
        yield connection


def _page(
    title: str,
    sections: Sequence[Section],
    banner: Badge | None = None,
    live: str = "",
    charts: bool = False,
    subtitles: Sequence[str] = (),
) -> str:
    """Renders a page. `live` is a URL from which it refreshes its content, and `charts` makes it load Plotly."""
    values = {"sections": sections, "banner": banner, "live": live, "charts": charts, "subtitles": subtitles}
    return render("page.html", root="/", title=title, **values)


def _content(content: Content) -> str:
    return render("content.html", sections=content[0], banner=content[1])


def _outage_banner(error: Exception) -> Badge:
    return Badge(f"The coordinator is away: {error}", "bad")


@routes.app_errorhandler(BenchfleetError)
@routes.app_errorhandler(DamagedRecord)
def error_page(error: Exception) -> tuple[str, int]:
    if isinstance(error, LabError):
        return _page("Not available", [], _outage_banner(error)), 503
    return _page("Not found", [], Badge(str(error), "warn")), 404


def _fleet_content() -> Content:
    try:
        with _connected() as connection:
            fleet = overview(connection, REPLY_TIMEOUT_S)
            recent = with_outcomes(connection, search_jobs(connection, ListEndedJobs(RECENT_JOBS)))
    except LabError as error:
        return [], _outage_banner(error)
    if fleet:
        return views.fleet_sections(fleet, recent), None
    return [views.finished_section(recent), Section("Queue", [Badge("Open jobs", href="/jobs?open=on")])], UNSERVED


@routes.get("/")
def fleet_page() -> str:
    return _page("Fleet", *_fleet_content(), live="/live")


@routes.get("/live")
def live_fleet() -> str:
    return _content(_fleet_content())


@routes.get("/devices")
def devices_page() -> str:
    with _connected() as connection:
        fleet = overview(connection, REPLY_TIMEOUT_S)
    sections = [views.devices_section(fleet, len(fleet.devices))] if fleet else []
    return _page("Fleet", sections, None if fleet else UNSERVED)


@routes.get("/jobs")
def jobs_page() -> str:
    with _connected() as connection:
        before = resolve(connection, request.args["before"]).job if request.args.get("before") else None
        wanted = SearchJobs(JOBS_PER_PAGE + 1, request.args.get("q", "").strip()[:500], "open" in request.args, before)
        found = search_jobs(connection, wanted)
        jobs = with_outcomes(connection, found[:JOBS_PER_PAGE])
    return _page("Jobs", views.job_list_sections(wanted, jobs, has_more=len(found) > len(jobs)))


@routes.get("/jobs/<id>")
def report_page(id: str) -> Response:
    """Shows a search, or a job with the run that the id names. A job that has not ended is followed."""
    root = None if "file" in request.args else "/"
    with _connected() as connection:
        if not (page := search_page(connection, id, root)):
            job, run = get_job_and_run(connection, id)
            if root and job.state in OPEN_STATES and not (run or "report" in request.args):
                content = _open_job_content(connection, job)
                return Response(_page(job.name, *content, f"/jobs/{job.id}/live", subtitles=frame.about(job)))
            page = job_report.page(load(connection, job, run), root)
    return Response(page, headers=None if root else AS_FILE)


@routes.get("/jobs/<id>/live")
def live_job(id: str) -> str | tuple[str, int]:
    """Gives what an open job's page shows, and no content once the job has ended."""
    try:
        with _connected() as connection:
            job = get_job(connection, id)
            return _content(_open_job_content(connection, job)) if job.state in OPEN_STATES else ("", 204)
    except LabError as error:
        return _content(([], _outage_banner(error)))


def _open_job_content(connection: Connection, job: Job) -> Content:
    data = ReportData(job, [])
    return views.open_job_sections(data, overview(connection, REPLY_TIMEOUT_S)), job_report.verdict(data)


@routes.get("/jobs/<id>/log")
def log_page(id: str) -> str:
    with _connected() as connection:
        text = plain_log(connection, run := single_run_id(connection, id))
    parts = [Code(text) if text.strip() else "It printed nothing.", Badge("Its job", href=f"/jobs/{run}")]
    return _page(f"Run {run[:8]}", [Section("Log", parts)])


@routes.get("/compare")
def comparison_page() -> Response:
    """Compares two stored jobs, which are named or were ticked in a list. Until it can, it asks for them."""
    given = {name: value for name, value in request.args.items() if value and name not in ("job", "file")}
    root, problem = None if "file" in request.args else "/", None
    try:
        with _connected() as connection:
            if (ticked := request.args.getlist("job"))[2:]:
                raise BadInput(f"{len(ticked)} jobs were ticked, and a comparison takes two")
            by_age = sorted((get_job(connection, id) for id in ticked[::-1]), key=lambda job: job.created_at)
            given |= {side: job.id for side, job in zip("ab", by_age, strict=False)}
            if "a" in given and "b" in given:
                return Response(_comparison(connection, given, root), headers=None if root else AS_FILE)
    except BadInput as error:
        problem = Badge(str(error), "warn")
    return Response(_page("Compare", [views.comparison_form(given)], problem))


def _comparison(connection: Connection, given: dict[str, str], root: str | None) -> str:
    a, b = (get_selection(connection, given[side].strip()) for side in "ab")
    margin = arguments.margin(given.get("margin"))
    config = ComparisonConfig(given.get("metric", "").strip(), margin, check_outputs="check_outputs" in given)
    how = verdicts.Matching(given.get("match"), None, "allow_unlike" in given, "allow_missing" in given)
    result = verdicts.unpaired_verdict(connection, None, a, b, config, how)
    form = [views.comparison_form(given)] if root else []
    return comparison_report.page(result, a, b, root, form, "/compare?" + urlencode({**given, "file": 1}))


@routes.get("/history")
def history_page() -> str:
    with _connected() as connection:
        result = history(connection, request.args.get("name", ""), request.args.get("metric"))
    return _page(f"{result.name}: {result.metric}", list(views.history_sections(result.series)), charts=True)


@routes.get("/metrics")
def metrics() -> Response:
    fleet = None
    with contextlib.suppress(LabError), _connected() as connection:
        fleet = overview(connection, REPLY_TIMEOUT_S)
    return Response(prometheus.metrics_text(fleet), content_type="text/plain; version=0.0.4; charset=utf-8")
