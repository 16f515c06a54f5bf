"""The commands `report` and `dashboard`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from benchfleet_protocol.util.files import read_secret

from .common import Id, Json, Local, connected, emit
from .flags import option

app = typer.Typer()


@app.command()
def report(
    id: Id,
    path: Annotated[Path, option("FILE", "Where to write it.", "-o", "--output")] = Path("report.html"),
    local: Local = False,
    as_json: Json = False,
) -> int:
    """Write the report of a job or an explanation: one HTML file, which needs nothing else to be read."""
    with connected(local) as client:
        return emit(client.report(id, path), as_json, f"Wrote {path}")


@app.command()
def dashboard(
    listen: Annotated[str, option("HOST:PORT", "Beyond loopback it needs a token.")] = "127.0.0.1:7734",
    token_file: Annotated[Path | None, option("FILE", "Default: the variable BENCHFLEET_DASHBOARD_TOKEN.")] = None,
    local: Local = False,
) -> None:
    """Serve a read-only web page of the fleet, and /metrics for Prometheus."""
    from ..dashboard.app import serve

    serve(
        listen, read_secret(token_file) if token_file else os.environ.get("BENCHFLEET_DASHBOARD_TOKEN") or None, local
    )
