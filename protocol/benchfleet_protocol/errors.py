"""Errors that a user is meant to read. Each has a code for programs, and the exit status that it gives a command.

A message names a parameter or a spec's key in backticks, as in `margin` or `collect.profile`. The CLI shows its flag.
"""

import re
from typing import Literal, TypeVar

E = TypeVar("E", bound="BenchfleetError")

# docs/python.md explains each. A code may be added, and never removed.
Code = Literal[
    "access_refused",
    "ambiguous",
    "bad_input",
    "cannot_write",
    "conflict",
    "damaged",
    "disk_full",
    "invalid_file",
    "invalid_value",
    "lab_fault",
    "missing_argument",
    "no_device",
    "no_effect",
    "no_result",
    "not_comparable",
    "not_found",
    "read_only",
    "run_failed",
    "timeout",
    "too_large",
    "unknown_name",
    "unreachable",
    "unsupported",
    "version_mismatch",
]


class BenchfleetError(Exception):
    """The base of every error that benchfleet raises. `code` names the cause, and outlasts the message's wording."""

    exit_status = 6
    code: Code = "lab_fault"

    def __init__(self, message: str = "", code: Code | None = None) -> None:
        super().__init__(message)
        if code:
            self.code = code

    @property
    def parameter(self) -> str | None:
        """The parameter that is at fault, if the message begins with one, or does after a file's name."""
        match = re.match(r"(?:[^`\n]*: )?`(?!benchfleet )([^`=]+)`", str(self))
        return match[1] if match else None

    def within(self: E, where: object) -> E:
        """Returns the same error, with the file or key that it arose in before its message."""
        return type(self)(f"{where}: {self}", self.code)


class BadInput(BenchfleetError):
    """The spec, an argument or a file is wrong. Nothing was run."""

    exit_status = 2
    code: Code = "bad_input"


class LabError(BenchfleetError):
    """The infrastructure is at fault and the job is not: there is no suitable device, or a disk is full."""


class Unreachable(LabError):
    """The coordinator does not reply. Trying again may help."""

    code: Code = "unreachable"


class AccessRefused(LabError):
    """The coordinator does not accept this key, or not for this request."""

    code: Code = "access_refused"


class RunFailed(BenchfleetError):
    """A run that an operation needs has failed by the job's fault."""

    exit_status = 1
    code: Code = "run_failed"


class WaitTimeout(BenchfleetError, TimeoutError):
    """A job did not end within the time allowed. `job` is its id."""

    code: Code = "timeout"
    job = ""


def require_utf8(arguments: list[str]) -> None:
    """Refuses arguments with undecodable bytes. Python lets them in, but neither the wire nor the store holds them."""
    for argument in arguments:
        if any("\ud800" <= character <= "\udfff" for character in argument):
            raise BadInput(f"the argument {argument!a} is not valid UTF-8", "invalid_value")
