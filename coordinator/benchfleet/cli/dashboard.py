"""The `dashboard` command."""

import os
from pathlib import Path
from typing import Annotated

import typer

from benchfleet_protocol.util.files import read_secret

from ..dashboard.app import serve
from .common import Local
from .flags import option

app = typer.Typer()


@app.command()
def dashboard(
    listen: Annotated[str, option("HOST:PORT", "Beyond loopback it needs a token.")] = "127.0.0.1:7734",
    token_file: Annotated[Path | None, option("FILE", "Default: the variable BENCHFLEET_DASHBOARD_TOKEN.")] = None,
    local: Local = False,
) -> None:
    """Serve a read-only web page of the fleet, and /metrics for Prometheus."""
    serve(
        listen, read_secret(token_file) if token_file else os.environ.get("BENCHFLEET_DASHBOARD_TOKEN") or None, local
    )
