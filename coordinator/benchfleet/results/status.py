"""Exit statuses. A result has the same one in Python as its command has in a shell."""

from collections.abc import Iterable

from benchfleet_protocol.errors import BadInput, LabError, RunFailed

OK = 0
JOB_FAULT = RunFailed.exit_status
BAD_INPUT = BadInput.exit_status
SLOWER = 3
DIFFERENT = 4
INCONCLUSIVE = 5
LAB_FAULT = LabError.exit_status
CANCELLED = 130

_PRECEDENCE = BAD_INPUT, JOB_FAULT, DIFFERENT, SLOWER, LAB_FAULT, INCONCLUSIVE, CANCELLED, OK


def worst(statuses: Iterable[int]) -> int:
    """Returns the status to report when several apply."""
    present = {*statuses, OK}
    return next(status for status in _PRECEDENCE if status in present)
