"""Keeps comparisons' outcomes in the home's cache, since to check outputs again would mean fetching them."""

import contextlib
import hashlib
from pathlib import Path

from benchfleet_protocol import __version__
from benchfleet_protocol.util.files import replacing

from ..results import Job
from ..results.comparison import Comparison
from ..transport.home import Home


def read(home: Home, job: Job) -> str | None:
    with contextlib.suppress(OSError, ValueError):
        return _file(home, job).read_text()
    return None


def write(home: Home, job: Job, comparison: Comparison) -> None:
    is_final = not any(cell.outputs_inconclusive for cell in comparison.cells)  # a later try may check them
    if is_final and read(home, job) != comparison.outcome:
        with contextlib.suppress(OSError), replacing(_file(home, job)) as file:
            file.write(comparison.outcome.encode())


def _file(home: Home, job: Job) -> Path:
    """Returns a file whose name changes if the job is retried, or if another release might judge it otherwise."""
    key = repr([job.id, sorted(job.counts.items()), __version__])
    return home.path / "cache" / "outcomes" / hashlib.sha256(key.encode()).hexdigest()[:16]
