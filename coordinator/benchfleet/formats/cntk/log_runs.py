"""Splits a log into the runs of CNTK that were appended to it."""

import re
from dataclasses import replace

from ...results import RunError, RunResult, RunWarning
from . import log


def parse(text: str) -> list[tuple[str, RunResult]]:
    """Returns the text and the result of each run. Raises ValueError.

    Where there are several, a run that stops before its end counts as failed.
    """
    parts = _split(text)
    if not parts[1:]:
        return [(text, log.parse(text))]
    runs = []
    untrained = 0
    for number, part in enumerate(parts, 1):
        if not (re.search(log.END, part) or "EXCEPTION occurred" in part):
            last = part.strip().rpartition("\n")[2][:300]
            crash = RunError("job", f"CNTK crashed or was killed, or its log is cut short; the last line is: {last}")
            runs.append((part, RunResult(error=crash)))
        elif not ("Epoch[" in part or "EXCEPTION occurred" in part):
            untrained += 1
        else:
            try:
                runs.append((part, log.parse(part)))
            except ValueError as error:
                raise ValueError(f"its run {number}: {error}") from None
    if not runs:
        raise ValueError("none of its runs has a finished epoch or minibatch")
    if untrained:
        warning = RunWarning("log_cut", f"Left out: {untrained} of the log's runs, in which no training shows.")
        runs[0] = runs[0][0], replace(runs[0][1], warnings=[*runs[0][1].warnings, warning])
    return runs


def _split(text: str) -> list[str]:
    """Splits the text wherever a rank starts again. Ranks may print in turn, or repeat each other on one console."""
    parts: list[list[str]] = [[]]
    stages: dict[str | None, str] = {}  # by rank: window, epoch, trained, or ended
    for whole_line in text.split("\n"):
        line = whole_line[: log.MAX_LINE]
        rank = match[1] if (match := re.search(log.RANK, line)) else None
        stage = stages.get(rank)
        if re.search(log.BANNER, line):
            starts = bool(stage or (stages and rank is None))
        elif "Starting Epoch 1:" in line:
            starts = stage in ("epoch", "ended")
        else:
            starts = stage == "ended" and bool(re.search(r"Epoch\[ *1 of", line)) and "[Validate]" not in line
        if starts:
            parts.append([])
            stages = {}
        parts[-1].append(whole_line)
        if re.search(log.END, line) or "EXCEPTION occurred" in line:
            stages[rank] = "ended"
        elif 'Action "train" complete' in line:
            stages[rank] = "trained"
        elif "Epoch[" in line and stages.get(rank) in (None, "window"):
            stages[rank] = "epoch" if "Finished" in line else "window"
    return ["\n".join(part) for part in parts]
