"""Shows a job's progress on stderr: a live display on a terminal, and plain lines anywhere else."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from ..results import OPEN_STATES, Activity, Progress
from . import text as t

PLAIN_EVERY_S = 2.0
PHASES = {
    "fetch": "fetching files",
    "cache": "waiting for room in the cache",
    "lock": "waiting for another process on the host",
    "build_wait": "waiting for another run's build",
    "environment": "installing or removing packages",
    "pilot": "pilot run",
    "upload": "sending results",
}


def finished_runs(counts: dict[str, int]) -> int:
    """Returns how many runs are neither queued nor running, given how many are in each state."""
    return sum(count for state, count in counts.items() if state not in OPEN_STATES)


def _headline(progress: Progress) -> str:
    done = f"{finished_runs(progress.counts)}/{t.count(sum(progress.counts.values()), 'run')} done"
    failed = progress.counts.get("failed")
    return f"{done}, {failed} failed" if failed else done


def activity_row(run: Activity) -> list[str]:
    """Returns the device, sweep point, phase and latest numbers of a run under way."""
    values = run.progress
    if "iterations" in values:
        numbers = f"{values['iterations']:,.0f} iterations, mean {t.number(values.get('mean_ms'))} ms"
    else:
        numbers = ", ".join(f"{value:,g} {name.removeprefix('temperature_')}" for name, value in values.items())
    return [run.device, t.point(run.case, run.params), PHASES.get(run.phase, run.phase), numbers]


@contextlib.contextmanager
def open_display() -> Iterator[Callable[[Progress], None]]:
    """Yields the function that shows each update of one job."""
    with _live_display() if sys.stderr.isatty() else _plain_display() as show:
        yield show


@contextlib.contextmanager
def _live_display() -> Iterator[Callable[[Progress], None]]:
    from rich.console import Group
    from rich.live import Live

    started = time.monotonic()
    # It is redrawn only on an update, since drawing competes for the CPU with a local run.
    with Live(console=t.console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False) as live:

        def show(progress: Progress) -> None:
            headline = t.text(f"{_headline(progress)}  {t.duration(time.monotonic() - started)}", "bold")
            active = t.table(["", "", "", ""], map(activity_row, progress.active[:12]))
            waiting = [t.text(f"waiting: {reason}", "yellow") for reason in progress.waiting[:6]]
            live.update(Group(headline, *([active] if progress.active else []), *waiting), refresh=True)

        yield show


@contextlib.contextmanager
def _plain_display() -> Iterator[Callable[[Progress], None]]:
    """Prints each reason for waiting once, and the headline when it changes, but no oftener than `PLAIN_EVERY_S`."""
    last_headline = ""
    printed_at = 0.0
    printed_reasons: set[str] = set()

    def show(progress: Progress) -> None:
        nonlocal last_headline, printed_at
        reasons = progress.waiting + [
            f"another process is measuring on the host of {run.device}"
            for run in progress.active
            if run.phase == "lock"
        ]
        lines = [f"waiting: {reason}" for reason in reasons if reason not in printed_reasons]
        printed_reasons.update(reasons)
        headline = _headline(progress)
        is_due = time.monotonic() - printed_at > PLAIN_EVERY_S or progress.state not in OPEN_STATES
        if headline != last_headline and is_due:
            last_headline = headline
            printed_at = time.monotonic()
            lines.append(headline)
        for line in lines:
            print(t.text(line).plain, file=sys.stderr, flush=True)

    yield show
