"""Names the cases of an import of several runs, so that only true repeats share a cell."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path

from .imported import Imported


def name(runs: list[Imported]) -> None:
    """Names each run by its settings that differ; where those are alike, by its file and then its circumstances."""
    _add_distinguishing_words(runs, lambda run: run.settings or [])
    _add_distinguishing_words(
        runs, lambda run: [f"{folder}/" for folder in Path(run.source).absolute().parts[:-1]] + [Path(run.source).name]
    )
    _add_distinguishing_words([run for run in runs if not run.reported.error], lambda run: run.circumstances)
    numbers: Counter[str] = Counter()
    cases = Counter(run.case for run in runs)
    for run in runs:
        numbers[run.source] += 1
        if run.settings is None and cases[run.case] > 1:  # nothing says that they are repeats
            run.case = f"{run.case or ''} run {numbers[run.source]}".strip()
    if any(run.case for run in runs):
        for run in runs:
            run.case = run.case or "default"


def _add_distinguishing_words(runs: list[Imported], words: Callable[[Imported], list[str]]) -> None:
    """Adds to each run's case those of its `words` that not all the runs of that case share.

    Runs with no words do not count.
    """
    cases: dict[str | None, list[Imported]] = {}
    for run in runs:
        cases.setdefault(run.case, []).append(run)
    for case, members in cases.items():
        word_sets = [set(run_words) for run in members if (run_words := words(run))] or [set()]
        shared = set.intersection(*word_sets)
        for run in members:
            run.case = " ".join([*filter(None, [case]), *(word for word in words(run) if word not in shared)]) or None
