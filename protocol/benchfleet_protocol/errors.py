"""Errors that a user is meant to read, each with the exit status that it gives a command."""


class BenchfleetError(Exception):
    exit_status = 6


class BadInput(BenchfleetError):
    """The spec, a flag or a file is wrong. Nothing was run."""

    exit_status = 2


class LabError(BenchfleetError):
    """No suitable device, a full disk, or another fault that is not the job's."""


class Unreachable(LabError):
    """The coordinator does not answer. Trying again may help."""


class AccessRefused(LabError):
    """The coordinator does not accept this key, or not for this request."""


def require_utf8(arguments: list[str]) -> None:
    """Python lets undecodable bytes into arguments, but neither the wire nor the store can hold them."""
    for argument in arguments:
        if any("\ud800" <= character <= "\udfff" for character in argument):
            raise BadInput(f"the argument {argument!a} is not valid UTF-8")
