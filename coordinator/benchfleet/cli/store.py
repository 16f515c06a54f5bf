"""The commands under `benchfleet store`."""

from pathlib import Path
from typing import Annotated

import typer

from benchfleet_protocol import requests
from benchfleet_protocol.errors import LabError

from .common import Json, ask, connected, emit, say, seconds

app = typer.Typer(help="Check, back up, clean and rebuild the coordinator's store.")


@app.command()
def check(as_json: Json = False) -> int:
    """Verify the index, and the hash of every journal and blob."""
    found = ask(requests.CheckStore(), writes=False)
    verdict = "no problems" if found["ok"] else f"{len(found['problems'])} problems"
    say(
        as_json,
        found,
        "\n".join([*found["problems"], f"Checked {found['journals']} journals and {found['blobs']} blobs: {verdict}."]),
    )
    return 0 if found["ok"] else LabError.exit_status


@app.command()
def backup(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="New, or an earlier backup.")], as_json: Json = False
) -> None:
    """Copy the store, while it serves, to a folder that can be used as a home."""
    from ..api.backup import back_up
    from ..report.text import size

    with connected() as (_, connection):
        done = back_up(connection, folder)
    say(
        as_json,
        done,
        f"Backed up the index and {done['files']} files to {folder}; {size(done['copied_bytes'])} were copied.",
    )


@app.command()
def gc(
    dumps: Annotated[
        str, typer.Option("--dumps-older-than", metavar="AGE", help="Jobs this old lose their layer dumps.")
    ] = "30d",
    whole: Annotated[str | None, typer.Option("--older-than", metavar="AGE", help="Jobs this old go whole.")] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Delete. Without it, only say what would go.")] = False,
    as_json: Json = False,
) -> int:
    """Free space. Pinned and unfinished jobs are spared."""
    from ..api.store import collect
    from ..report.listings import garbage_view

    jobs_older_s = None if whole is None else seconds("--older-than", whole)
    request = requests.CollectGarbage(seconds("--dumps-older-than", dumps), jobs_older_s, yes)
    with connected() as (_, connection):
        garbage = collect(connection, request)
    emit(as_json, garbage, lambda: garbage_view(garbage))
    return LabError.exit_status if garbage.get("problems") else 0


@app.command()
def rebuild(as_json: Json = False) -> int:
    """Bring back, from their journals, the runs of an index that was lost or damaged."""
    from ..api.store import rebuild_index
    from ..report.listings import rebuild_view

    with connected() as (_, connection):
        rebuilt = rebuild_index(connection)
    emit(as_json, rebuilt, lambda: rebuild_view(rebuilt))
    return 0 if rebuilt["ok"] else LabError.exit_status
