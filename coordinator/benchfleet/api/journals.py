"""Fetches runs' journals, and reads their traces, tensors and logs."""

from collections.abc import Iterator
from typing import NamedTuple

from benchfleet_protocol import requests
from benchfleet_protocol.errors import Code, LabError
from benchfleet_protocol.journal import DamagedRecord, Journal
from benchfleet_protocol.messages import Get
from benchfleet_protocol.transfer import DamagedInTransfer

from ..results import Job, Run
from ..server.replies import JournalIndex
from ..transport.connection import Connection
from . import jobs


class DamagedJournal(LabError):
    """A run's journal is missing from the store, or is not whole."""

    code: Code = "damaged"


class _Stored(NamedTuple):
    journal: Journal
    succeeded: bool
    problem: str | None


def _describe_damage(run: str, problem: str) -> str:
    return f"the journal of run {run[:8]} {problem}; run `benchfleet store check`"


def _fetch(connection: Connection, run: str, warn: bool = True) -> _Stored:
    index = connection.fetch(requests.GetJournalIndex(run), JournalIndex)

    def read(start: int, end: int) -> Iterator[bytes]:
        return connection.download(Get("journal", str(index.id), start, end - start))

    problem = index.problem and _describe_damage(run, index.problem)
    if problem and warn:
        connection.notify(f"warning: {problem}")
    return _Stored(Journal(index.entries, read), index.succeeded, problem)


def latest_journal(connection: Connection, run: str) -> Journal:
    """Returns the journal of the run's latest attempt, even if it failed, as far as it can be read."""
    return _fetch(connection, run).journal


def result_journal(connection: Connection, id: str, enough: str = "") -> Journal:
    """Returns the journal of a run that succeeded. A damaged one will do if it still has records of kind `enough`."""
    journal, succeeded, problem = _fetch(connection, jobs.single_run_id(connection, id), warn=False)
    if not succeeded:
        raise jobs.no_result(id)
    if problem and not journal.find(enough):
        raise DamagedJournal(f"{problem}\n`benchfleet show {id}` still has its figures.")
    if problem:
        connection.notify(f"warning: {problem}. This is only what is left of it.")
    if journal.find("trimmed"):
        connection.notify("This run's layer dumps were removed by `benchfleet store gc`.")
    return journal


def run_with_journal(connection: Connection, id: str, may_have_failed: bool = False) -> tuple[Job, Run, Journal]:
    """Returns the run that an id names, with its job and its journal."""
    job, run = jobs.get_single_run(connection, id)
    failed = may_have_failed and run.state == "failed"
    return job, run, latest_journal(connection, run.id) if failed else result_journal(connection, run.id)


def timeline_journal(connection: Connection, run: str) -> tuple[Journal, str | None]:
    """Fetches only a run's trace and sensor readings, with any damage. Views of many runs then go on past a bad one."""
    journal, _, problem = _fetch(connection, run)
    wanted = [entry for entry in journal.entries if entry.header["kind"] in ("trace", "tokens", "samples", "program")]
    try:
        return Journal.open(b"".join(record.raw for record in journal.records(wanted))), problem
    except (DamagedRecord, DamagedInTransfer) as error:
        problem = _describe_damage(run, f"is damaged ({error})")
        connection.notify(f"warning: {problem}")
        return Journal.open(b""), problem


def runner_output(connection: Connection, run: str) -> str:
    """Returns what the runner of a run's latest attempt printed."""
    journal = latest_journal(connection, run)
    try:
        return journal.output()
    except DamagedRecord as error:
        connection.notify("warning: " + _describe_damage(run, f"is damaged ({error})"))
        return ""
