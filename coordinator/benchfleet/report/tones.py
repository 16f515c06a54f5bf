"""Decides the tone of a result (good, bad, warn, live or quiet), which is a colour on the terminal and in HTML."""

from ..results import OPEN_STATES, Job
from ..results.comparison import CellComparison, Comparison
from ..results.status import CANCELLED, INCONCLUSIVE, OK

TERMINAL_COLOURS = {"good": "green", "bad": "red", "warn": "yellow"}
_STATUS_TONES = {OK: "good", INCONCLUSIVE: "warn", CANCELLED: "warn"}
_STATE_TONES = {
    **dict.fromkeys(("succeeded", "pass", "idle"), "good"),
    **dict.fromkeys(("failed", "over budget", "slower", "outputs differ", "offline", "quarantined"), "bad"),
    **dict.fromkeys(("cancelled", "inconclusive", "drained", "reserved"), "warn"),
    **dict.fromkeys(("running", "busy"), "live"),
    "queued": "quiet",
}


def status_tone(exit_status: int) -> str:
    return _STATUS_TONES.get(exit_status, "bad")


def state_tone(state: str) -> str:
    """Returns the tone of a state, or of a job's outcome. A state that only a newer coordinator knows has none."""
    return _STATE_TONES.get(state, "")


def job_tone(job: Job) -> str:
    """Returns the tone of a job's exit status. An unfinished job has that of its state, until it breaks a budget."""
    if job.state not in OPEN_STATES:
        return status_tone(job.exit_status)
    return state_tone(job.state) if all(check.ok for cell in job.cells for check in cell.checks) else "bad"


def cell_tone(comparison: Comparison, cell: CellComparison) -> str:
    """Returns the tone of the exit status that a cell gives.

    An inconclusive cell is a warning whatever it counts as, unless its outputs differ or its runs failed.
    """
    if cell.verdict == "inconclusive" and cell.outputs_agree is not False and not cell.errors:
        return "warn"
    return status_tone(comparison.cell_status(cell))


def comparison_tone(comparison: Comparison) -> str:
    """Returns the worst tone of a comparison's cells."""
    if comparison.outcome in OPEN_STATES:
        return state_tone(comparison.outcome)
    tones = {cell_tone(comparison, cell) for cell in comparison.cells}
    return min(tones, key=["bad", "warn", "good"].index, default="warn")
