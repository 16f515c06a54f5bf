"""How a run fails. Runs on Python 3.5."""


class Fault(Exception):
    """An error that ends a run, in the runner or the agent, with a message for the user.

    `fault` is "job", which fails the run, or "lab", which has it tried again. A lab fault counts towards the device's
    quarantine only if `device_at_fault`. The agent decides that; the runner does not send it.
    """

    def __init__(self, message: str, fault: str = "job", device_at_fault: bool = True) -> None:
        super().__init__(message)
        self.fault = fault
        self.device_at_fault = device_at_fault


class BadData(Fault):
    """The job's samples or labels are wrong."""


class NoRoom(Fault):
    """The run needs more of the disk than is free. Another device may have the room, and this one is not broken."""

    def __init__(self, message: str) -> None:
        super().__init__(message, "lab", device_at_fault=False)


class Absent(Fault):
    """Something that a host need not have, such as an engine or a GPU, is not there."""


class Unchecked(Exception):
    """A health check has nothing to run on this host. The run succeeds, with this as a warning."""
