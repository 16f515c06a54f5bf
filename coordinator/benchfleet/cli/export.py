"""The commands `import` and `export`."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.util.suggest import suggest

from ..results import Job
from .common import Id, Json, Local, connected, exit_status, explaining_writes, say, seconds, write
from .flags import Name, Tag, option, pairs
from .measure import report
from .show import named, narrowed

if TYPE_CHECKING:
    from ..api.client import Client

app = typer.Typer()

OF_TENSORS = ["npz", "raw"]
BINARY = [*OF_TENSORS, "tensorrt-engine", "files", "answers", "parquet"]
FORMATS = [
    *BINARY,
    "csv",
    "ck",
    "perfetto",
    "spec",
    "markdown",
    "junit",
    *(f"trtexec-{each}" for each in ("log", "times", "profile", "output", "layers")),
]


@app.command("import")
def import_files(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="What the runs wrote, in any order, or a folder of it.")
    ],
    warmup: Annotated[str | None, option("TIME", "Of trtexec's times. Default: the log's, else 200ms.")] = None,
    spec: Annotated[Path | None, option("SPEC", "Read the files by this spec's parser and figures.", "--spec")] = None,
    name: Name = None,
    tag: Tag = None,
    local: Local = False,
    as_json: Json = False,
) -> int:
    """Store as a job the files of trtexec, a CNTK log, or Collective Knowledge's results."""
    from ..api import importing as exchange
    from ..formats import importing

    if spec and warmup:
        raise BadInput("--warmup would have no effect with --spec")
    warmup_s = None if warmup is None else seconds("--warmup", warmup)
    runs = exchange.read_by_spec(files, spec) if spec else importing.read(files, warmup_s)
    with connected(local) as (client, connection):
        job = client.job(exchange.import_files(connection, files, runs, name, dict(pairs("--tag", tag))))
    report(job, as_json)
    return exit_status(job)


@app.command()
def export(
    id: Id,
    format: Annotated[str, typer.Option("--format", metavar="F", help=f"One of {', '.join(FORMATS)}.")],
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="PATH", help="Text can go to stdout.")
    ] = None,
    inputs: Annotated[
        bool, typer.Option("--inputs", help="With npz or raw: the inputs, not the outputs and dumps.")
    ] = False,
    local: Local = False,
    as_json: Json = False,
) -> None:
    """Write results in another format."""
    if format not in FORMATS:
        raise BadInput(f"--format: there is no format called {format}; {suggest(format, FORMATS)}")
    output = None if output == Path("-") else output
    if output is None and (format in BINARY or as_json):
        raise BadInput(f"say where to write the {format} export with -o PATH")
    if inputs and format not in OF_TENSORS:
        raise BadInput("--inputs goes with the formats npz and raw")
    with connected(local, id) as (client, _):
        if output is None:
            sys.stdout.writelines(_text(client, id, format))
            return
        if format in OF_TENSORS:
            _write_tensors(client, id, format, inputs, output)
        elif format == "answers":
            from ..formats.exports import write_answers

            with explaining_writes(output):
                write_answers(client.answers(id), output)
        elif format == "parquet":
            _write_parquet(client, id, output)
        elif format == "files":
            _write_files(client, id, output)
        else:
            write(output, [_engine(client, id)] if format in BINARY else _text(client, id, format))
    say(as_json, {"format": format, "path": str(output)}, f"Wrote {output}")


def _write_tensors(client: "Client", id: str, format: str, inputs: bool, output: Path) -> None:
    from ..formats import exports
    from ..journal.readers import Tensors

    tensors = client.inputs(id) if inputs else client.tensors(id)
    assert isinstance(tensors, Tensors)
    if inputs and not tensors:
        from ..api.importing import why_no_inputs

        raise BadInput(why_no_inputs(client, id))
    if not tensors:
        raise BadInput("this run has no tensors; for a program's outputs, use --format files")
    with explaining_writes(output):
        (exports.write_npz if format == "npz" else exports.write_raw)(tensors, output)


def _write_files(client: "Client", id: str, output: Path) -> None:
    from ..api.importing import one_run
    from ..formats import exports
    from ..journal.readers import Files

    if not (files := Files(one_run(client, id, may_have_failed=True)[2])):
        raise BadInput("this run kept no files; the command engine keeps its template and options.outputs")
    with explaining_writes(output):
        exports.write_files(files, output)


def _write_parquet(client: "Client", id: str, output: Path) -> None:
    from ..api.importing import timeline_of

    try:
        from ..formats import parquet
    except ImportError:
        raise BadInput(
            "the parquet format needs pyarrow: pip install pyarrow, or benchfleet's extra `parquet`"
        ) from None
    with explaining_writes(output):
        parquet.write(narrowed(*named(client, id)), lambda run: timeline_of(client, run.id)[0], output)


def _timeline(client: "Client", job: Job) -> Iterable[str]:
    from ..api.importing import timeline_of
    from ..formats import perfetto
    from ..report.text import point

    if not (runs := [run for run in job.runs if run.state == "succeeded"]):
        raise BadInput(f"no run of job {job.id[:8]} has succeeded, so there is no timeline")
    titles = (" ".join(filter(None, [run.device, point(run.case, run.params), run.id[:8]])) for run in runs)
    return perfetto.write((title, run, timeline_of(client, run.id)[0]) for title, run in zip(titles, runs, strict=True))


def _ck(client: "Client", id: str) -> str:
    from ..api.importing import model_of, one_run
    from ..formats import ck, text
    from ..journal.readers import settings_of

    job, run, journal = one_run(client, id)
    if not run.profile:
        raise BadInput(
            f"run {run.id[:8]} has no times per layer; ONNX Runtime, TensorRT and torch give them with --profile"
        )
    was_read = settings_of(journal).get("reading", {}).get("parser") == "tensorrt-time"
    original = journal.file(f"folder/{ck.PROFILE}" if was_read else "ck")
    return ck.write(run, model_of(job, run), text.decode(original) if original else None)


def _engine(client: "Client", id: str) -> bytes:
    from ..api.importing import one_run

    if engine := one_run(client, id)[2].file("engine"):
        return engine
    raise BadInput("this run has no TensorRT engine; run it with --set options.keep_engine=true")


def _text(client: "Client", id: str, format: str) -> Iterable[str]:
    from ..api.importing import one_run
    from ..formats import exports
    from ..formats.trtexec import writing as trtexec

    if format.startswith("trtexec-"):
        job, chosen, journal = one_run(client, id, may_have_failed=format == "trtexec-log")
        return trtexec.export(format.removeprefix("trtexec-"), chosen, journal, job.created_at)
    if format == "ck":
        return [_ck(client, id)]
    job, run = named(client, id)
    if format == "perfetto":
        return _timeline(client, narrowed(job, run))
    if format in ("markdown", "junit"):
        return [_document(client, narrowed(job, run), format)]
    if format == "spec" and ("imported" in job.spec or job.gate):
        raise BadInput("an import has no spec, and a comparison has two: `benchfleet show ID --json` has what there is")
    return [exports.spec_text(job) if format == "spec" else exports.csv_text([run] if run else job.runs)]


def _document(client: "Client", job: Job, format: str) -> str:
    from ..api.compare import of_job
    from ..report import documents

    if not job.gate:
        return documents.job_markdown(job) if format == "markdown" else documents.job_junit(job)
    verdict = of_job(client, job)
    return (
        documents.comparison_markdown(verdict)
        if format == "markdown"
        else documents.comparison_junit(verdict, job.gate)
    )
