"""How an attempt ends, other than by finishing."""


class Failure(Exception):
    """Ends an attempt. `fault` is the "job"'s, which fails its run, or the "lab"'s, which has it tried again.

    A lab fault counts towards the device's quarantine only if `device_at_fault`.
    """

    def __init__(self, fault: str, message: str, device_at_fault: bool = True) -> None:
        super().__init__(message)
        self.fault, self.device_at_fault = fault, device_at_fault


class NoRoom(Failure):
    """The run needs more of the disk than is free. Another device may have the room, and this one is not broken."""

    def __init__(self, message: str) -> None:
        super().__init__("lab", message, device_at_fault=False)


def mebibytes(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"
