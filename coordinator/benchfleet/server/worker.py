"""The process in which journals are interpreted. It reads a path to a line, and answers each with a line of JSON."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchfleet_protocol import typed
from benchfleet_protocol.journal import DamagedRecord, Journal

from .. import engines
from ..engines import imported
from ..engines.passes import conditions
from ..results import Result, RunError


def judge(path: Path, attempt: str) -> dict[str, Any]:
    """The journal's result, whose `error` decides the run's state, and what else tells whom to blame."""
    try:
        journal = Journal.open(path)
        for _ in journal.records(journal.entries):  # every checksum
            pass
        first, last = (journal.entries[index].header if journal.entries else {} for index in (0, -1))
        if last.get("kind") != "outcome":
            raise DamagedRecord("it has no outcome")
        if last["error"] and last["error"]["fault"] == "lab":
            fault = typed.dump(Result(error=typed.load(RunError, last["error"])))
            return {**fault, "rebooted": bool(last.get("rebooted")), "never_ran": len(journal.entries) == 2}
        if first.get("attempt") != attempt:
            raise DamagedRecord("it is another attempt's")
        if last["error"]:
            reported = typed.load(RunError, last["error"])
            name = first["task"]["engine"]
            explain = getattr(engines.load(name), "explain", None) if name in engines.NAMES else None
            result = Result(error=explain(reported, journal) if explain else reported)
        elif first.get("imported"):
            result = imported.interpret(journal)
        else:
            result = engines.load(first["task"]["engine"]).interpret(journal)
        return dict(
            typed.dump(
                typed.load(Result, typed.dump(replace(result, conditions={**conditions(journal), **result.conditions})))
            )
        )
    except (DamagedRecord, OSError) as error:
        failure = RunError("lab", f"the journal is damaged: {error}")
    except Exception as error:
        failure = RunError("job", f"the journal cannot be interpreted: {type(error).__name__}: {error}")
    return dict(typed.dump(Result(error=failure)))


def main() -> None:
    for name in engines.NAMES:  # now, so that it does not happen during someone's timing pass
        engines.load(name)
    for line in sys.stdin:
        path, attempt = json.loads(line)
        print(json.dumps(judge(Path(path), attempt)), flush=True)


if __name__ == "__main__":
    main()
