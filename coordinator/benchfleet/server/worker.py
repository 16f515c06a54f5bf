"""The process in which journals are interpreted. They come as paths or as bytes, and each gets a line of JSON."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchfleet_protocol import typed
from benchfleet_protocol.journal import DamagedRecord, Journal

from .. import engines
from ..analysis import budgets
from ..engines import imported
from ..engines.passes import conditions
from ..formats.bodies import settings_of
from ..results import Result, RunError


def judge(source: Path | bytes, attempt: str) -> dict[str, Any]:
    """The journal's result, whose `error` decides the run's state, and what else tells whom to blame."""
    try:
        journal = Journal.open(source)
        # Every checksum but the dumps', which the seal has vouched for and which are checked whenever they are read.
        for _ in journal.records([each for each in journal.entries if each.header.get("role") != "layer"]):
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
            bad_input = any(each.get("bad_input") for each in journal.headers("error"))
            reported = replace(typed.load(RunError, last["error"]), bad_input=bad_input)
            name = first["task"]["engine"]
            explain = getattr(engines.load(name), "explain", None) if name in engines.NAMES else None
            result = Result(error=explain(reported, journal) if explain and not bad_input else reported)
        elif first.get("imported"):
            result = imported.interpret(journal)
        else:
            result = engines.load(first["task"]["engine"]).interpret(journal)
        result = replace(result, conditions={**conditions(journal), **result.conditions})
        if not result.error:
            result = replace(result, checks=budgets.check(result, settings_of(journal).get("expect", [])))
        typed.load(Result, plain := typed.dump(result))  # what no client could load is refused now
        return dict(plain)
    except (DamagedRecord, OSError) as error:
        failure = RunError("lab", f"the journal is damaged: {error}")
    except Exception as error:
        failure = RunError("job", f"the journal cannot be interpreted: {type(error).__name__}: {error}")
    return dict(typed.dump(Result(error=failure)))


def main() -> None:
    for name in engines.NAMES:  # now, so that it does not happen during someone's timing pass
        engines.load(name)
    for line in sys.stdin.buffer:
        # All are read first, or both sides could be left writing to a full pipe.
        asked = [
            (Path(each) if isinstance(each, str) else sys.stdin.buffer.read(each), attempt)
            for each, attempt in json.loads(line)
        ]
        for source, attempt in asked:
            print(json.dumps(judge(source, attempt)), flush=True)


if __name__ == "__main__":
    main()
