"""The `benchfleet` command. It turns flags into a call of the API, and the result into text and an exit status."""

import contextlib
import gc
import json
import os
import signal
import sys
from typing import Annotated

import typer

from benchfleet_protocol import __version__
from benchfleet_protocol.errors import BadInput, BenchfleetError, LabError, require_utf8
from benchfleet_protocol.util.text import escape_control_chars

from .errors import flags_of, with_flags
from .group import LazyGroup

INTERRUPTED = 128 + signal.SIGINT


def _root(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Benchmark neural networks on real devices. Start with: benchfleet demo"""
    if version or context.invoked_subcommand is None:
        print(__version__ if version else context.get_help())
        raise typer.Exit


def make_app() -> typer.Typer:
    app = typer.Typer(cls=LazyGroup, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]})
    app.callback(invoke_without_command=True)(_root)
    return app


def run_command(arguments: list[str]) -> int:
    """Runs a command line, prints any error, and returns the exit status."""
    app = make_app()
    try:
        require_utf8(arguments)
        return app(arguments, prog_name="benchfleet", standalone_mode=False, obj=arguments) or 0
    except BenchfleetError as error:
        message, code, status = with_flags(str(error), flags_of(app, arguments)), str(error.code), error.exit_status
    except typer.TyperException as error:
        message, code, status = f"{error.format_message()}\nSee --help.", BadInput.code, BadInput.exit_status
    except (KeyboardInterrupt, typer.Abort):
        message, code, status = "interrupted", "interrupted", INTERRUPTED
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        code, status = LabError.code, LabError.exit_status
    except Exception as error:
        if os.environ.get("BENCHFLEET_DEBUG"):
            raise
        message = f"a bug in benchfleet: {error!r}\nSet BENCHFLEET_DEBUG=1 for the traceback."
        code, status = "bug", LabError.exit_status
    if "--json" in arguments:
        print(json.dumps({"error": {"message": message, "code": code}}))
    print("error:", escape_control_chars(message, keep="\n"), file=sys.stderr)
    return int(status)


def main() -> None:
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, signal.default_int_handler)
    with contextlib.suppress(AttributeError):
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    gc.set_threshold(100_000)  # collecting while libraries load finds nothing, and slows the start
    status = run_command(sys.argv[1:])
    gc.freeze()  # and so would the last collection
    sys.exit(status)
