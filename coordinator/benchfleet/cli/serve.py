"""The `serve` command."""

from typing import Annotated

import typer

from ..api import commands
from .flags import option

app = typer.Typer()


@app.command()
def serve(
    listen: Annotated[str, option("HOST:PORT", "Use 0.0.0.0 to admit other hosts.")] = "127.0.0.1:7733",
    advertise: Annotated[str | None, option("HOST:PORT", "The address to put in invitations.")] = None,
) -> None:
    """Run the coordinator of a fleet."""
    commands.serve(listen, advertise)
