"""A job's progress on stderr: a live display on a terminal, plain lines anywhere else."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from ..results import OPEN_STATES, Activity, Progress
from . import text as t

PLAIN_EVERY_S = 2.0
PHASES = {"fetch": "fetching files", "lock": "waiting for another process on the host", "upload": "sending results"}


def _headline(progress: Progress) -> str:
    total = sum(progress.counts.values())
    done = total - sum(progress.counts.get(state, 0) for state in OPEN_STATES)
    failed = progress.counts.get("failed")
    return f"{done}/{t.count(total, 'run')} done" + (f", {failed} failed" if failed else "")


def activity(run: Activity) -> list[str]:
    figures = run.progress
    running = (
        f"{figures['iterations']:,.0f} iterations, mean {t.number(figures.get('mean_ms'))} ms"
        if "iterations" in figures
        else ", ".join(f"{value:,g} {name.removeprefix('temperature_')}" for name, value in figures.items())
    )
    return [run.device, t.point(run.case, run.params), PHASES.get(run.phase, run.phase), running]


@contextlib.contextmanager
def open_display() -> Iterator[Callable[[Progress], None]]:
    """Yields the function that shows each update of one job."""
    with (_live if sys.stderr.isatty() else _plain)() as show:
        yield show


@contextlib.contextmanager
def _live() -> Iterator[Callable[[Progress], None]]:
    from rich.console import Group
    from rich.live import Live

    started = time.monotonic()
    # Drawn only when there is news: on this machine, drawing competes with the run that it shows.
    with Live(console=t.console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False) as live:

        def show(progress: Progress) -> None:
            headline = t.text(f"{_headline(progress)}  {t.duration(time.monotonic() - started)}", "bold")
            active = t.table(["", "", "", ""], map(activity, progress.active[:12]))
            waiting = [t.text(f"waiting: {why}", "yellow") for why in progress.waiting[:6]]
            live.update(Group(headline, *([active] if progress.active else []), *waiting), refresh=True)

        yield show


@contextlib.contextmanager
def _plain() -> Iterator[Callable[[Progress], None]]:
    last, when = "", 0.0
    told: set[str] = set()

    def show(progress: Progress) -> None:
        nonlocal last, when
        locked = [
            f"another process is measuring on the host of {run.device}"
            for run in progress.active
            if run.phase == "lock"
        ]
        lines = [f"waiting: {why}" for why in progress.waiting + locked if why not in told]
        told.update(progress.waiting + locked)
        if _headline(progress) != last and (
            time.monotonic() - when > PLAIN_EVERY_S or progress.state not in OPEN_STATES
        ):
            last, when = _headline(progress), time.monotonic()
            lines.append(last)
        for line in lines:
            print(t.text(line).plain, file=sys.stderr, flush=True)

    yield show
