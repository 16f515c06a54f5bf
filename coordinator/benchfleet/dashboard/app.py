"""Serves the dashboard, and decides who may see it."""

import contextlib
import hmac
import ipaddress
import logging
import socket
import sys
from typing import Any
from urllib.parse import urlsplit

import flask
import waitress
from flask import Response, request

from benchfleet_protocol.errors import BadInput, LabError
from benchfleet_protocol.util.files import default_home
from benchfleet_protocol.util.logs import logger

from ..report.html.parts import asset
from ..server.coordinator import split_address
from ..transport.home import Home
from . import pages

SHORTEST_TOKEN = 16
DEFAULT_PORT = 7734
ASSETS = {"page.css": "text/css", "page.js": "text/javascript", "plotly.js": "text/javascript"}
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src data: blob:; "
    "frame-ancestors 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
}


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


def make_app(home: Home, local: bool, token: str | None) -> flask.Flask:
    """Returns the dashboard as a WSGI application. Without a token, it answers only to loopback host names."""
    app = flask.Flask(__name__, static_folder=None)
    app.before_request(lambda: _refusal(token))
    app.register_blueprint(pages.routes)
    app.config.update(HOME=home, LOCAL=local)

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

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
