"""The process in which journals are interpreted. They come as paths or as bytes, and each gets a line of JSON."""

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

from ... import engines
from ...analysis import budgets
from ...engines import imported
from ...journal.passes import conditions, warnings
from ...journal.readers import settings_of
from ...results import RunError, RunResult


def parse_journal(source: Path | bytes, attempt: str) -> dict[str, Any]:
    """Gives the journal's result, whose `error` decides the run's state, and what else tells whom to blame.

    If the fault is in this code, there is only the key `bug`.
    """
    try:
        journal = Journal.open(source)
        # Every checksum but the dumps', which the seal has vouched for and which are checked whenever they are read.
        for _ in journal.records([each for each in journal.entries if each.header.get("role") != "layer"]):
            pass
        first, last = (journal.entries[index].header if journal.entries else {} for index in (0, -1))
        if last.get("kind") != "outcome":
            raise DamagedRecord("it has no outcome")
        if last["error"] and last["error"]["fault"] == "lab":
            blame = {
                "rebooted": bool(last.get("rebooted")),
                "device_at_fault": last.get("device_at_fault") is not False,
            }
            failed = _with_warnings(RunResult(error=serde.load(RunError, last["error"])), journal)
            return {**serde.dump(failed), **blame, "never_ran": len(journal.entries) == 2}
        if first.get("attempt") != attempt:
            raise DamagedRecord("it is another attempt's")
        if last["error"]:
            bad_input = any(each.get("bad_input") for each in journal.headers("error"))
            reported = replace(serde.load(RunError, last["error"]), fault="job", bad_input=bad_input)
            name = first["task"]["engine"]
            explain = getattr(engines.load(name), "explain", None) if name in engines.NAMES else None
            result = RunResult(error=explain(reported, journal) if explain and not bad_input else reported)
        elif first.get("imported"):
            result = imported.interpret(journal)
        else:
            result = engines.load(first["task"]["engine"]).interpret(journal)
        result = replace(result, conditions={**conditions(journal), **result.conditions})
        if result.error:
            result = _with_warnings(result, journal)
        else:
            result = replace(result, checks=budgets.check(result, settings_of(journal).get("expect", [])))
        serde.load(RunResult, plain := serde.dump(result))  # what no client could load is refused now
        return dict(plain)
    except DamagedRecord as error:
        return {"error": serde.dump(RunError("lab", f"the journal is damaged: {error}")), "damaged": True}
    except Exception as error:
        traceback.print_exc()
        return {"bug": f"{type(error).__name__}: {error}"[:1000]}


def _with_warnings(failed: RunResult, journal: Journal) -> RunResult:
    """Adds what was warned of before a run failed, which is often why it did."""
    with contextlib.suppress(LookupError, TypeError):  # an import has no settings, and a torn journal no start
        found = list(dict.fromkeys([*failed.warnings, *warnings(journal)]))
        return serde.load(RunResult, serde.dump(replace(failed, warnings=found)))
    return failed


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints goes to the log
    for name in engines.NAMES:  # now, so that it does not happen during someone's timing pass
        engines.load(name)
    print("ready", file=answers, flush=True)
    for line in sys.stdin.buffer:
        # All are read first, or both sides could be left writing to a full pipe.
        asked = [
            (Path(each) if isinstance(each, str) else sys.stdin.buffer.read(each), attempt)
            for each, attempt in json.loads(line)
        ]
        for source, attempt in asked:
            print(json.dumps(parse_journal(source, attempt)), file=answers, flush=True)


if __name__ == "__main__":
    main()
