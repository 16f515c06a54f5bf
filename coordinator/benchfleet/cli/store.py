"""The commands under `benchfleet store`."""

from pathlib import Path
from typing import Annotated

import typer

from ..report.store import backup_text, check_text, garbage_view, rebuild_view
from .common import Json, connected, emit
from .flags import option, switch

app = typer.Typer()
store = typer.Typer(help="Check, back up, clean and rebuild the coordinator's store.")
app.add_typer(store, name="store")


@store.command()
def check(as_json: Json = False) -> int:
    """Verify the index, and the hash of every journal and blob."""
    with connected() as client:
        checked = client.store_check()
    return emit(checked, as_json, check_text(checked))


@store.command()
def backup(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="New, or an earlier backup.")], as_json: Json = False
) -> int:
    """Copy the store, while it serves, to a folder that can be used as a home."""
    with connected() as client:
        copied = client.store_backup(folder)
    return emit(copied, as_json, backup_text(copied))


@store.command()
def gc(
    dumps_older_than: Annotated[str, option("AGE", "Jobs this old lose their layer dumps.")] = "30d",
    older_than: Annotated[str | None, option("AGE", "Jobs this old go whole.")] = None,
    delete: Annotated[bool, switch("Delete. Without it, only say what would go.", "--yes")] = False,
    as_json: Json = False,
) -> int:
    """Free space. Pinned and unfinished jobs are spared."""
    with connected() as client:
        garbage = client.store_gc(dumps_older_than=dumps_older_than, older_than=older_than, delete=delete)
    return emit(garbage, as_json, lambda: garbage_view(garbage))


@store.command()
def rebuild(as_json: Json = False) -> int:
    """Bring back, from their journals, the runs of an index that was lost or damaged."""
    with connected() as client:
        rebuilt = client.store_rebuild()
    return emit(rebuilt, as_json, lambda: rebuild_view(rebuilt))
