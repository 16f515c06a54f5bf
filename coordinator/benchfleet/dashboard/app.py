"""Serves the dashboard's pages. Each request has a connection of its own, so an outage leaves nothing stale."""

import contextlib
import hmac
import ipaddress
import logging
import socket
import sys
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

import flask
import waitress
from flask import Response, request

from benchfleet_protocol.errors import BadInput, BenchfleetError, LabError
from benchfleet_protocol.journal import DamagedRecord
from benchfleet_protocol.requests import ListJobs
from benchfleet_protocol.util.files import default_home
from benchfleet_protocol.util.logs import logger

from ..api.fleet import overview
from ..api.history import history
from ..api.jobs import get_job, list_jobs
from ..api.report import load
from ..report.html import job as job_report
from ..report.html.parts import Badge, Section, asset, render
from ..server.coordinator import split_address
from ..transport.connection import Connection
from ..transport.home import Home
from . import prometheus, views

REPLY_TIMEOUT_S = 5.0
SHORTEST_TOKEN = 16
DEFAULT_PORT = 7734
RECENT_JOBS = 15
LISTED_JOBS = 500
ASSETS = {"page.css": "text/css", "page.js": "text/javascript", "plotly.js": "text/javascript"}
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src data: blob:; "
    "frame-ancestors 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
}
UNSERVED_BANNER = Badge("The coordinator is away: nothing serves this home. This shows only what is stored.", "warn")


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _refusal(token: str | None) -> Response | None:
    """Returns the response that turns the current request away, or None to let it in."""
    if token is None:
        # Checking the Host header stops DNS rebinding, in which another site makes its own name resolve to loopback.
        with contextlib.suppress(ValueError):
            if _is_loopback(urlsplit(f"//{request.headers.get('Host', '')}").hostname or ""):
                return None
        return Response("Use http://localhost, or give the dashboard a token.\n", 403, mimetype="text/plain")
    credentials = request.authorization
    if credentials and hmac.compare_digest((credentials.token or credentials.password or "").encode(), token.encode()):
        return None
    challenge = {"WWW-Authenticate": 'Basic realm="benchfleet"'}
    return Response("Give the dashboard's token as the password.\n", 401, challenge, mimetype="text/plain")


def _page(
    title: str, sections: Sequence[Section], banner: Badge | None = None, live: str = "", charts: bool = False
) -> str:
    """Renders a page. `live` is a URL from which it refreshes its content, and `charts` makes it load Plotly."""
    return render("page.html", root="/", title=title, sections=sections, banner=banner, live=live, charts=charts)


def _outage_banner(error: Exception) -> Badge:
    return Badge(f"The coordinator is away: {error}", "bad")


def make_app(home: Home, local: bool, token: str | None) -> flask.Flask:
    """Returns the dashboard as a WSGI application. Without a token, it answers only to loopback host names."""
    app = flask.Flask(__name__, static_folder=None)
    app.before_request(lambda: _refusal(token))

    @contextlib.contextmanager
    def connected() -> Iterator[Connection]:
        with (
            contextlib.closing(Connection(home, local, lambda _: None, patience_s=0)) as connection,
            connection.in_use(),
        ):
            yield connection

    def fleet_content() -> tuple[list[Section], Badge | None]:
        """Returns the sections of the front page, and a banner if the coordinator is away."""
        try:
            with connected() as connection:
                fleet = overview(connection, REPLY_TIMEOUT_S)
                recent = list_jobs(connection, ListJobs(RECENT_JOBS))
        except LabError as error:
            return [], _outage_banner(error)
        if fleet:
            return views.fleet_sections(fleet, recent), None
        return [Section("Jobs", [views.jobs_table(recent)])], UNSERVED_BANNER

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    @app.errorhandler(BenchfleetError)
    @app.errorhandler(DamagedRecord)
    def error_page(error: Exception) -> tuple[str, int]:
        if isinstance(error, LabError):
            return _page("Not available", [], _outage_banner(error)), 503
        return _page("Not found", [], Badge(str(error), "warn")), 404

    @app.get("/")
    def fleet_page() -> str:
        return _page("Fleet", *fleet_content(), live="/live")

    @app.get("/live")
    def live_content() -> str:
        sections, banner = fleet_content()
        return render("content.html", sections=sections, banner=banner)

    @app.get("/jobs")
    def jobs_page() -> str:
        with connected() as connection:
            jobs = list_jobs(connection, ListJobs(LISTED_JOBS))
        return _page("Jobs", [Section("The newest", [views.jobs_table(jobs) or "No jobs yet."])])

    @app.get("/jobs/<id>")
    def report_page(id: str) -> Response:
        with connected() as connection:
            data = load(connection, get_job(connection, id))
        if "file" not in request.args:
            return Response(job_report.page(data, root="/"))
        return Response(job_report.page(data), headers={"Content-Disposition": "attachment"})

    @app.get("/history")
    def history_page() -> str:
        with connected() as connection:
            result = history(connection, request.args.get("name", ""), request.args.get("metric"))
        return _page(f"{result.name}: {result.metric}", list(views.history_sections(result.series)), charts=True)

    @app.get("/metrics")
    def metrics() -> Response:
        fleet = None
        with contextlib.suppress(LabError), connected() as connection:
            fleet = overview(connection, REPLY_TIMEOUT_S)
        return Response(prometheus.metrics_text(fleet), content_type="text/plain; version=0.0.4; charset=utf-8")

    @app.get("/static/<name>")
    def static(name: str) -> Any:
        if name not in ASSETS:
            flask.abort(404)
        response = Response(asset(name), mimetype=ASSETS[name])
        response.add_etag()
        response.headers["Cache-Control"] = "private, no-cache"
        return response.make_conditional(request)

    return app


def serve(listen: str, token: str | None, local: bool) -> None:
    """Serves the dashboard at HOST:PORT until it is interrupted."""
    host, port = split_address(listen, DEFAULT_PORT)
    host = host.strip("[]")
    home = Home(default_home())
    if token is None and not _is_loopback(host):
        raise BadInput(
            "beyond loopback the dashboard needs a token: `token_file=FILE`, or BENCHFLEET_DASHBOARD_TOKEN",
            "missing_argument",
        )
    if token is not None and len(token) < SHORTEST_TOKEN:
        raise BadInput(
            f"the token needs {SHORTEST_TOKEN} characters or more; `openssl rand -hex 16` makes one", "invalid_value"
        )
    is_ipv6 = ":" in host
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET)
    except OSError as error:
        raise LabError(f"cannot listen on {host}:{port}: {error.strerror}; choose another with `listen`") from None
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    url_host = f"[{host}]" if is_ipv6 else host
    logger(sys.stderr).info("serving", url=f"http://{url_host}:{listener.getsockname()[1]}/")
    waitress.serve(
        make_app(home, local, token), sockets=[listener], threads=8, max_request_body_size=1024, ident="benchfleet"
    )
