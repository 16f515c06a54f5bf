"""The process in which journals are parsed. Each comes as a path or as bytes, and gets a line of JSON in reply."""

import contextlib
import json
import os
import sys
import traceback
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchfleet_protocol import serde
from benchfleet_protocol.journal import DamagedRecord, Journal

from ...analysis import budgets
from ...engines import imported, registry
from ...journal.passes import conditions, warnings
from ...journal.settings import TaskSettings
from ...results import RunError, RunResult
from .parsed import ParsedJournal


def parse_journal(source: Path | bytes, attempt: str) -> ParsedJournal:
    """Turns an attempt's journal into its result. It never raises: a bug in this code leaves the journal `unread`."""
    try:
        journal = Journal.open(source)
        return replace(_parse(journal, attempt), ended=_ended(journal))
    except DamagedRecord as error:
        return ParsedJournal(RunError("lab", f"the journal is damaged: {error}"), damaged=True)
    except Exception as error:
        traceback.print_exc()
        return ParsedJournal.unreadable(f"{type(error).__name__}: {error}"[:1000])


def _parse(journal: Journal, attempt: str) -> ParsedJournal:
    # Verifies every checksum but the dumps', which the upload's hash covers and which are checked whenever read.
    for _ in journal.records([entry for entry in journal.entries if entry.header.get("role") != "layer"]):
        pass
    outcome = journal.entries[-1].header if journal.entries else {}
    if outcome.get("kind") != "outcome":
        raise DamagedRecord("it has no outcome")
    if outcome["error"] and outcome["error"]["fault"] == "lab":
        failed = _with_warnings(RunResult(error=serde.load(RunError, outcome["error"])), journal)
        return ParsedJournal(
            failed.error,
            _without_error(serde.dump(failed)),
            rebooted=bool(outcome.get("rebooted")),
            device_at_fault=outcome.get("device_at_fault") is not False,
            never_ran=len(journal.entries) == 2,
        )
    if journal.attempt.id != attempt:
        raise DamagedRecord("it is another attempt's")
    if outcome["error"]:
        result = RunResult(error=_job_error(journal, serde.load(RunError, outcome["error"])))
    elif journal.headers("attempt")[0].get("task", {}).get("environment_task"):
        result = RunResult()  # its outcome is in its conditions
    elif journal.attempt.imported:
        result = imported.interpret(journal)
    else:
        result = registry.built_in(journal.attempt.engine).interpret(journal)
    result = replace(result, conditions={**conditions(journal), **result.conditions})
    if result.error:
        result = _with_warnings(result, journal)
    else:
        settings = TaskSettings.from_wire(journal.attempt.settings)
        result = replace(result, checks=budgets.check(result, settings.analysis.budgets))
    serde.load(RunResult, plain := serde.dump(result))  # what no client could load is refused now
    return ParsedJournal(result.error, _without_error(plain))


def _ended(journal: Journal) -> float | None:
    """Returns the time of the assignment plus what the attempt took, so that an agent's date does not matter."""
    with contextlib.suppress(LookupError, TypeError):  # an import, or an older agent's journal
        ended = journal.entries[0].header["origin"]["started"] + journal.entries[-1].header["elapsed_s"]
        return float(ended) if 0 < ended < 2**33 else None
    return None


def _without_error(result: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in result.items() if key != "error"}


def _job_error(journal: Journal, reported: RunError) -> RunError:
    """Returns the error of a run that failed by the job's fault, in its engine's words if that has better ones."""
    bad_input = any(header.get("bad_input") for header in journal.headers("error"))
    error = replace(reported, fault="job", bad_input=bad_input)
    return error if bad_input else registry.built_in(journal.attempt.engine).explain(error, journal)


def _with_warnings(failed: RunResult, journal: Journal) -> RunResult:
    """Adds what was warned of before a run failed, which is often why it did."""
    with contextlib.suppress(LookupError, TypeError):  # an import has no settings, and a torn journal no start
        distinct = list(dict.fromkeys([*failed.warnings, *warnings(journal)]))
        return serde.load(RunResult, serde.dump(replace(failed, warnings=distinct)))
    return failed


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints goes to the log
    for name in registry.BUILT_IN:  # now, so that it does not happen during someone's timing pass
        registry.built_in(name)
    print("ready", file=replies, flush=True)
    for line in sys.stdin.buffer:
        # All are read first, or both sides could be left writing to a full pipe.
        batch = [
            (
                Path(path_or_length) if isinstance(path_or_length, str) else sys.stdin.buffer.read(path_or_length),
                attempt,
            )
            for path_or_length, attempt in json.loads(line)
        ]
        for source, attempt in batch:
            print(parse_journal(source, attempt).to_json(), file=replies, flush=True)


if __name__ == "__main__":
    main()
