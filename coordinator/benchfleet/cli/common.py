"""What the commands share: options, the client, progress and printing.

The views are imported late, since `--json` needs none.
"""

import contextlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.util.text import escape_control_chars

from ..api.commands import CommandClient, connect_command
from ..results import OPEN_STATES, Job, Progress
from ..results.base import Result
from ..results.jobs import DryRun

if TYPE_CHECKING:
    from ..results.comparison import Comparison

Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Local = Annotated[bool, typer.Option("--local", help="Use this machine, even when there is a fleet.")]
Id = Annotated[str, typer.Argument(metavar="ID", help="A job's or run's id, the start of one, an alias, or `last`.")]


def notify(message: str) -> None:
    print(escape_control_chars(message, keep="\n"), file=sys.stderr, flush=True)


@contextlib.contextmanager
def connected(local: bool = False, arguments: list[str] | None = None) -> Iterator[CommandClient]:
    try:
        with connect_command(local, notify, arguments or []) as client:
            yield client
    except KeyboardInterrupt:
        raise typer.Abort from None  # typer would exit without a word, and --json promises a document


@contextlib.contextmanager
def progress_display() -> Iterator[Callable[[Progress], None]]:
    """Yields an `on_progress` that shows each job on stderr until it ends."""
    from ..report.progress import open_display  # now, and not during a timing pass on this machine

    with contextlib.ExitStack() as display:
        show: Callable[[Progress], None] | None = None

        def on_progress(progress: Progress) -> None:
            nonlocal show
            show = show or display.enter_context(open_display())
            show(progress)
            if progress.state not in OPEN_STATES:
                show = None
                display.close()

        yield on_progress


def emit(result: Result, as_json: bool, text: str | Callable[[], Iterable[Any]]) -> int:
    """Prints a result as JSON or as `text`, which is plain or gives rich's renderables. Returns its exit status."""
    if as_json:
        print(json.dumps(result.to_dict(), indent=2, allow_nan=False))
    elif isinstance(text, str):
        print(escape_control_chars(text, keep="\n\t"))
    else:
        from ..report.text import render

        print(render(text()))
    return result.exit_status


def emit_measured(
    client: CommandClient,
    result: "Job | Comparison",
    as_json: bool,
    markdown: Path | None = None,
    junit: Path | None = None,
) -> int:
    """Writes the documents that were asked for, and prints a job or a comparison."""
    from ..report.jobs import job_view

    if markdown:
        client.export(result, "markdown", markdown)
    if junit:
        client.export(result, "junit", junit)
    if isinstance(result, Job):
        return emit(result, as_json, lambda: job_view(result))
    from ..report.comparisons import comparison_view

    return emit(result, as_json, lambda: comparison_view(result))


def emit_dry_run(plan: DryRun, as_json: bool) -> int:
    from ..report.listings import dry_run_view

    return emit(plan, as_json, lambda: dry_run_view(plan))


def emit_detached(client: CommandClient, id: str, as_json: bool) -> int:
    """Prints a job that is left to the fleet. Nothing is known of its outcome, so the status is 0."""
    if as_json:
        emit(client.job(id), as_json, id)
    else:
        print(id)
    return 0


def refuse_documents(has_no_result: bool, *paths: Path | None) -> None:
    if has_no_result and any(paths):
        message = "--markdown and --junit need the result; after --detach, give them to `benchfleet watch`"
        raise BadInput(message, "no_effect")
