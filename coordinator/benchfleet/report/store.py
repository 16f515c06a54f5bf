"""Shows the results of the commands under `store` on the terminal."""

from ..results.store import GarbageReport, StoreBackup, StoreCheck, StoreRebuild
from . import text as t
from .text import Lines

DELETED_PARTS = {"dumps": "its layer dumps", "job": "the whole job"}


def check_text(check: StoreCheck) -> str:
    verdict = "no problems" if check.ok else f"{len(check.problems)} problems"
    return "\n".join([*check.problems, f"Checked {check.journals} journals and {check.blobs} blobs: {verdict}."])


def backup_text(backup: StoreBackup) -> str:
    return f"Backed up the index and {backup.files} files to {backup.path}; {t.size(backup.copied_bytes)} were copied."


def garbage_view(garbage: GarbageReport) -> Lines:
    """Shows what was deleted, or what would be."""
    if garbage.jobs:
        rows = [
            (job.id[:8], job.name, DELETED_PARTS.get(job.what, job.what), t.size(job.bytes)) for job in garbage.jobs
        ]
        yield t.table(["job", "name", "what goes", ">size"], rows)
    if garbage.jobs or garbage.blobs:
        total = f"{t.size(garbage.bytes)} in all, with {t.count(garbage.blobs, 'file')} that no job needs"
        total += " (--json names them)" if garbage.blobs else ""
        yield f"Freed {total}." if garbage.deleted else f"Would delete {total}. Add --yes to do it."
    elif not garbage.problems:
        yield "Nothing is old enough to collect."
    yield from map(t.text, garbage.problems)
    if garbage.unknown_journals:
        yield (
            f"The index does not know {garbage.unknown_journals:,} of the files in journals/. They are kept, and so "
            "are the models that they may need. `benchfleet store rebuild` brings their runs back."
        )


def rebuild_view(rebuilt: StoreRebuild) -> Lines:
    if rebuilt.damaged_index:
        yield t.text(f"The damaged index is now {rebuilt.damaged_index}.")
    if rebuilt.jobs:
        yield t.table(["job", "name", ">runs"], [(job.id[:8], job.name, f"{job.runs:,}") for job in rebuilt.jobs])
    yield from map(t.text, rebuilt.problems)
    if not rebuilt.journals:
        yield "There is no journal to add to the index."
        return
    yield (
        f"Added {t.count(rebuilt.journals, 'journal')} to the index. Pins, keys, searches' results and the runs whose "
        "journals are under 32 KiB live in store.db alone: if it was lost, only a backup has them."
    )
