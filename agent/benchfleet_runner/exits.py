"""Words for how a child process ended. Runs on Python 3.5."""

import os
import signal


def describe_exit(status: int) -> str:
    """Describes an exit status, or minus a signal's number, as `subprocess` gives them."""
    if status >= 0:
        return "exited with status {}".format(status)
    name = next((member.name for member in signal.Signals if member == -status), "signal {}".format(-status))
    return "was killed by " + name + (", which usually means that it ran out of memory" if name == "SIGKILL" else "")


def exit_status(wait_status: int) -> int:
    """Converts a status from `wait` to that form."""
    return -os.WTERMSIG(wait_status) if os.WIFSIGNALED(wait_status) else os.WEXITSTATUS(wait_status)
