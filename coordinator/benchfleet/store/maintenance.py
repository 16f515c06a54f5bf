"""Checks the store, and takes a snapshot of it."""

import contextlib
import sqlite3
from pathlib import Path
from typing import Any, Literal

from benchfleet_protocol.journal import first_header

from ..results.store import StoreCheck
from . import journals
from .database import Store, explain
from .files import damage, own_files


def unreferenced_journals(store: Store) -> dict[Path, Any]:
    """Finds the journal files that no attempt refers to. Each comes with its attempt's row, if the index has one."""
    files = own_files(store.journals)  # first, so that a journal committed meanwhile is not taken for unknown
    referred = {row[0] for row in store.rows("SELECT journal FROM attempts UNION ALL SELECT name FROM trash")}
    attempts = {}
    for path in (file for file in files if file.name not in referred):
        with contextlib.suppress(FileNotFoundError):
            if path.stat().st_size:
                attempt = str(first_header(path).get("attempt"))
                attempts[path] = store.row("SELECT * FROM attempts WHERE id = ?", attempt)
    return attempts


def unknown_journals(store: Store) -> list[Path]:
    """Finds the journals of attempts that the index has never heard of, as after its loss."""
    return [path for path, attempt in unreferenced_journals(store).items() if attempt is None]


def check(store: Store) -> StoreCheck:
    """Verifies the index, and every journal and blob against its hash. It only reads."""
    try:
        with store.transaction(write=False):
            problems = _index_problems(store)
            attempts = store.rows("SELECT journal, run FROM attempts WHERE journal IS NOT NULL")
            blobs = store.rows("SELECT DISTINCT blob FROM job_blobs")
        for row in attempts:
            if problem := journals.get(store, row["journal"]).damage():
                remedy = "copy it from a backup's journals/, or if it is not there, restore the whole store"
                problems.append(f"journal {row['journal']} of run {row['run']} {problem}; {remedy}")
        unknown = unknown_journals(store)
    except sqlite3.DatabaseError as error:
        return StoreCheck(journals=0, blobs=0, problems=[explain(error)])
    if unknown:
        problems.append(
            f"the index does not know {len(unknown):,} of the files in journals/, such as {unknown[0].name[:12]}, "
            "so it was lost or is older than they are; restore a backup, or run `benchfleet store rebuild`"
        )
    for row in blobs:
        if problem := damage(store.blobs / row["blob"]):
            problems.append(f"blobs/{row['blob']} {problem}; once it is gone, submitting the file again restores it")
    return StoreCheck(journals=len(attempts), blobs=len(blobs), problems=problems)


def _index_problems(store: Store) -> list[str]:
    problems = [f"index: {row[0]}" for row in store.rows("PRAGMA integrity_check") if row[0] != "ok"]
    if problems:
        problems.append("the index is damaged; restore a backup, or run `benchfleet store rebuild`")
    problems += [f"index: a row of {row[0]} has lost its {row[2]}" for row in store.rows("PRAGMA foreign_key_check")]
    counted = "SELECT count(*) FROM attempts WHERE run = runs.id AND state = 'counted' AND journal IS NOT NULL"
    for row in store.rows(f"SELECT id, state, ({counted}) AS counted FROM runs"):
        if row["counted"] not in {"succeeded": (1,), "failed": (0, 1)}.get(row["state"], (0,)):
            problems.append(f"run {row['id']} is {row['state']} with {row['counted']} counted attempts")
    return problems


def snapshot(store: Store, path: Path) -> dict[Literal["journal", "blob"], list[Path]]:
    """Copies the index to `path`, and lists the files to go with it: its own, and any that it has lost track of."""
    with contextlib.closing(sqlite3.connect(path)) as copy:
        store.db.backup(copy)
        in_files = "size > 0 AND journal NOT IN (SELECT sha256 FROM small_journals)"
        journal_files = [
            store.journals / row[0] for row in copy.execute(f"SELECT journal FROM attempts WHERE {in_files}")
        ]
        blobs = [store.blobs / row[0] for row in copy.execute("SELECT blob FROM job_blobs")]
    if unknown := unknown_journals(store):
        journal_files += unknown
        blobs += own_files(store.blobs)
    return {"journal": list(dict.fromkeys(journal_files)), "blob": list(dict.fromkeys(blobs))}
