"""The `benchfleet` command. Its modules import what they need late, so that `--help` is quick."""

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
from benchfleet_protocol.journal import DamagedRecord
from benchfleet_protocol.util.text import escape_control_chars

from . import compare, explain, export, fleet, graph, measure, report, show, store, trtexec
from .common import CANCELLED


def _root(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Benchmark neural networks on real devices. Start with: benchfleet demo"""
    if version or context.invoked_subcommand is None:
        print(__version__ if version else context.get_help())
        raise typer.Exit


def make_app(typed: str = "") -> typer.Typer:
    """If `typed` is a command, it alone is there: typer takes a millisecond to read each."""
    modules = measure, compare, explain, graph, trtexec, show, export, report, fleet
    commands = [each for module in modules for each in module.app.registered_commands]
    app = typer.Typer(rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]})
    app.callback(invoke_without_command=True)(_root)
    app.registered_commands = [
        each for each in commands if (each.name or getattr(each.callback, "__name__", "")) == typed
    ] or commands
    app.add_typer(store.app, name="store")
    return app


def _fail(message: str, status: int) -> int:
    if "--json" in sys.argv:
        print(json.dumps({"error": {"message": message}}))
    print(f"error: {escape_control_chars(message, keep=chr(10))}", file=sys.stderr)
    return status


def run_command(arguments: list[str]) -> int:
    sys.argv[1:] = arguments
    try:
        require_utf8(sys.argv[1:])
        return make_app(*sys.argv[1:2])(prog_name="benchfleet", standalone_mode=False) or 0
    except BenchfleetError as error:
        return _fail(str(error), error.exit_status)
    except typer.TyperException as error:
        return _fail(f"{error.format_message()}\nSee --help.", BadInput.exit_status)
    except DamagedRecord as error:
        return _fail(f"a stored journal cannot be read: {error}\nRun `benchfleet store check`.", LabError.exit_status)
    except (KeyboardInterrupt, typer.Abort):
        return _fail("interrupted", CANCELLED)
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), LabError.exit_status)
    except Exception as error:
        if os.environ.get("BENCHFLEET_DEBUG"):
            raise
        return _fail(f"a bug in benchfleet: {error!r}\nSet BENCHFLEET_DEBUG=1 for the traceback.", LabError.exit_status)


def main() -> None:
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, signal.default_int_handler)
    with contextlib.suppress(AttributeError):
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    gc.set_threshold(100_000)  # collecting while libraries load finds nothing, and slows the start
    status = run_command(sys.argv[1:])
    gc.freeze()  # and so would the last collection
    sys.exit(status)
