"""What the commands share: options, the connection, printing and exit statuses."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from benchfleet_protocol import serde
from benchfleet_protocol.errors import BadInput, LabError
from benchfleet_protocol.messages import Message
from benchfleet_protocol.util.files import default_home
from benchfleet_protocol.util.text import escape_control_chars
from benchfleet_protocol.util.units import parse_duration

from ..results import Job, RunError

if TYPE_CHECKING:
    from ..api.client import Client
    from ..transport.connection import Connection

JOB_FAULT, SLOWER, DIFFERENT, INCONCLUSIVE, CANCELLED = 1, 3, 4, 5, 130

Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Local = Annotated[bool, typer.Option("--local", help="Use this machine, even when there is a fleet.")]
Id = Annotated[str, typer.Argument(metavar="ID", help="A job's or run's id, the start of one, an alias, or `last`.")]


def notify(message: str) -> None:
    print(escape_control_chars(message, keep="\n"), file=sys.stderr, flush=True)


@contextlib.contextmanager
def connected(local: bool = False, id: str | None = None) -> Iterator[tuple["Client", "Connection"]]:
    from ..api.client import Client
    from ..transport.connection import Connection
    from ..transport.home import Home

    home = Home(default_home())
    last = home.last() if id == "last" else None
    with contextlib.closing(Connection(home, local or bool(last and last[1]), notify)) as connection:
        try:
            yield Client(connection), connection
        except KeyboardInterrupt:
            raise typer.Abort from None  # typer would exit without a word, and --json promises a document


def emit(as_json: bool, document: Any, view: Callable[[], Iterable[Any]]) -> None:
    if as_json:
        print(json.dumps(serde.dump(document), indent=2, allow_nan=False))
        return
    from ..report.text import console

    terminal = console()
    with terminal.capture() as captured:
        for each in view():
            terminal.print(each)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def say(as_json: bool, document: Any, line: str) -> None:
    print(json.dumps(serde.dump(document), indent=2) if as_json else escape_control_chars(line, keep="\n"))


def first_status(*statuses: int) -> int:
    order = BadInput.exit_status, JOB_FAULT, DIFFERENT, SLOWER, LabError.exit_status, INCONCLUSIVE, CANCELLED
    return next((status for status in order if status in statuses), 0)


def error_status(error: RunError) -> int:
    return BadInput.exit_status if error.bad_input else JOB_FAULT if error.fault == "job" else LabError.exit_status


def fault_status(job: Job) -> int:
    faults = (error_status(run.error) for run in job.runs if run.error)
    return first_status(*faults, CANCELLED * (job.state == "cancelled"))


def exit_status(job: Job) -> int:
    over_budget = any(not check.ok for run in job.runs for check in run.checks)
    return first_status(fault_status(job), SLOWER * over_budget)


@contextlib.contextmanager
def explaining_writes(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}") from None


def write(path: Path, pieces: Iterable[str | bytes]) -> None:
    from ..formats.exports import destination

    with explaining_writes(path), destination(path) as file:
        file.writelines(each.encode(errors="backslashreplace") if isinstance(each, str) else each for each in pieces)


def seconds(flag: str, text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise BadInput(f"{flag}: {error}") from None


def ask(request: Message, writes: bool = True) -> Any:
    from ..transport.connection import SLOW_S, Need

    with connected() as (_, connection):
        return connection.call(request, Need.CONTROL if writes else Need.READ, SLOW_S)
