"""Names the cases of an import of several runs, so that only true repeats share a cell."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path

from .imported import Imported


def name(runs: list[Imported]) -> None:
    """Names each run by its settings that differ; where those are alike, by its file and then its circumstances."""
    _part(runs, lambda run: run.settings or [])
    _part(runs, lambda run: [f"{each}/" for each in Path(run.source).absolute().parts[:-1]] + [Path(run.source).name])
    _part([run for run in runs if not run.reported.error], lambda run: run.circumstances)
    numbers: Counter[str] = Counter()
    cases = Counter(run.case for run in runs)
    for run in runs:
        numbers[run.source] += 1
        if run.settings is None and cases[run.case] > 1:  # nothing says that they are repeats
            run.case = f"{run.case or ''} run {numbers[run.source]}".strip()
    if any(run.case for run in runs):
        for run in runs:
            run.case = run.case or "default"


def _part(runs: list[Imported], words: Callable[[Imported], list[str]]) -> None:
    """Adds to the runs of each case those of their words that are not common to all that have any."""
    cases: dict[str | None, list[Imported]] = {}
    for run in runs:
        cases.setdefault(run.case, []).append(run)
    for case, members in cases.items():
        known = [set(own) for run in members if (own := words(run))] or [set()]
        shared = set.intersection(*known)
        for run in members:
            run.case = " ".join([*filter(None, [case]), *(word for word in words(run) if word not in shared)]) or None
