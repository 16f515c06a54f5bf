"""The `report` command."""

from pathlib import Path
from typing import Annotated

import typer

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
    """Write the report of a job or a search: one HTML file, which needs nothing else to be read."""
    with connected(local) as client:
        return emit(client.report(id, path), as_json, f"Wrote {path}")
