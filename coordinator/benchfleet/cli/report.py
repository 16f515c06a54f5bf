"""The commands `report` and `dashboard`."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from benchfleet_protocol.util.files import default_home, read_secret

from .common import Id, Json, Local, connected, say, write
from .flags import option
from .show import named, narrowed

app = typer.Typer()


@app.command()
def report(
    id: Id,
    output: Annotated[Path, option("FILE", "Where to write it.", "-o", "--output")] = Path("report.html"),
    local: Local = False,
    as_json: Json = False,
) -> None:
    """Write the report of a job or an explanation: one HTML file, which needs nothing else to be read."""
    from ..api import report as evidence
    from ..report.html import explanation, job

    with connected(local, id) as (client, _):
        if found := client._explanation(id):
            page = explanation.page(found, client.job(id), evidence.changes(client, found.a, found.b))
        else:
            page = job.page(evidence.gather(client, narrowed(*named(client, id))))
    write(output, [page])
    say(as_json, {"format": "html", "path": str(output)}, f"Wrote {output}")


@app.command()
def dashboard(
    listen: Annotated[str, option("HOST:PORT", "Beyond loopback it needs a token.")] = "127.0.0.1:7734",
    token_file: Annotated[Path | None, option("FILE", "Default: the variable BENCHFLEET_DASHBOARD_TOKEN.")] = None,
    local: Local = False,
) -> None:
    """Serve a read-only web page of the fleet, and /metrics for Prometheus."""
    from benchfleet_protocol.util.logs import logger

    from ..dashboard.app import serve
    from ..server.coordinator import split_address
    from ..transport.home import Home

    host, port = split_address(listen, 7734)
    token = read_secret(token_file) if token_file else os.environ.get("BENCHFLEET_DASHBOARD_TOKEN") or None
    log = logger(sys.stderr)
    serve(Home(default_home()), local, host.strip("[]"), port, token, lambda url: log.info("serving", url=url))
