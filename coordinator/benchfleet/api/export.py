"""Writes stored results in other formats. `TEXT_FORMATS` and `BINARY_FORMATS` have a function for each."""

import hashlib
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TextIO

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.util.suggest import suggest

from ..formats import ck, exports, perfetto, text
from ..formats.trtexec import writing as trtexec
from ..journal.readers import Files
from ..report import documents
from ..report.text import point
from ..results import OPEN_STATES, Job
from ..results.comparison import Comparison
from ..results.details import Export
from ..results.jobs import has_verdict
from ..transport.connection import Connection
from . import job_bundles, jobs, journals, run_data
from .arguments import Id, id_of
from .files import write_file, writing


def export(
    connection: Connection, source: Id, format: str, target: Path | TextIO | None, inputs: bool, models: bool = False
) -> Export:
    """Writes a job or run to a path; or, in a text format, to an open file. `inputs` is for the formats of tensors."""
    formats = [*BINARY_FORMATS, *TEXT_FORMATS]
    if format not in formats:
        raise BadInput(f"`format`: there is no format called {format}; {suggest(format, formats)}", "unknown_name")
    if inputs and format not in ("npz", "raw"):
        raise BadInput("`inputs` goes with the formats npz and raw", "no_effect")
    if models and format != "bundle":
        raise BadInput("`models` goes with the format bundle", "no_effect")
    if isinstance(target, Path) and models:
        job_bundles.export(connection, id_of(source), target, models=True)
    elif isinstance(target, Path) and format in BINARY_FORMATS:
        write = partial(_write_tensors, format, inputs=True) if inputs else BINARY_FORMATS[format]
        write(connection, id_of(source), target)
    elif isinstance(target, Path):
        write_file(target, _text(connection, source, format))
    elif target and format in TEXT_FORMATS:
        target.writelines(_text(connection, source, format))
        return Export(format, str(getattr(target, "name", "")))
    else:
        raise BadInput(f"say where to write the {format} export, with `path=PATH`", "missing_argument")
    return Export(format, str(target))


def _text(connection: Connection, source: Id, format: str) -> Iterable[str]:
    is_at_hand = isinstance(source, Comparison) or (
        isinstance(source, Job) and source.runs and not has_verdict(source) and source.state not in OPEN_STATES
    )
    if format in _DOCUMENTS and is_at_hand:  # a comparison of two stored jobs has no id to fetch it by
        assert isinstance(source, Comparison | Job)
        return [_DOCUMENTS[format](source)]
    return TEXT_FORMATS[format](connection, id_of(source))


def _write_tensors(format: str, connection: Connection, id: str, path: Path, inputs: bool = False) -> None:
    tensors = run_data.inputs(connection, id) if inputs else run_data.tensors(connection, id)
    if not tensors:
        no_outputs = 'this run has no tensors; for a program\'s outputs, use `format="files"`'
        raise BadInput(_why_no_inputs(connection, id) if inputs else no_outputs, "no_result")
    with writing(path):
        (exports.write_npz if format == "npz" else exports.write_raw)(tensors, path)


def _why_no_inputs(connection: Connection, id: str) -> str:
    hashed = jobs.get_single_run(connection, id)[1].conditions.get("inputs_sha256")
    if hashed is None:
        return "this run has no input tensors: it was imported, or its program read its own"
    if hashed == hashlib.sha256().hexdigest():
        return "this run has no input tensors: its model takes none, or took only empty sequences and optionals"
    return "this run's inputs were not kept: they are kept up to 1 MiB, or with `collect.inputs=True`"


def _write_engine(connection: Connection, id: str, path: Path) -> None:
    if not (engine := journals.result_journal(connection, id).file("engine")):
        raise BadInput("this run has no TensorRT engine; run it with `options.keep_engine=True`", "no_result")
    write_file(path, [engine])


def _write_files(connection: Connection, id: str, path: Path) -> None:
    if not (files := Files(journals.run_with_journal(connection, id, may_have_failed=True)[2])):
        raise BadInput("this run kept no files; the command engine keeps its template and options.outputs", "no_result")
    with writing(path):
        exports.write_files(files, path)


def _write_answers(connection: Connection, id: str, path: Path) -> None:
    with writing(path):
        exports.write_sample_outputs(run_data.answers(connection, id), path)


def _write_parquet(connection: Connection, id: str, path: Path) -> None:
    try:
        from ..formats import parquet
    except ImportError:
        message = "the parquet format needs pyarrow: pip install pyarrow, or benchfleet's extra `parquet`"
        raise BadInput(message, "unsupported") from None
    job = jobs.get_selection(connection, id)
    with writing(path):
        parquet.write(job, lambda run: journals.timeline_journal(connection, run.id)[0], path)


def _csv(connection: Connection, id: str) -> Iterable[str]:
    return [exports.csv_text(jobs.get_selection(connection, id).runs)]


def _ck(connection: Connection, id: str) -> Iterable[str]:
    job, run, journal = journals.run_with_journal(connection, id)
    if not run.profile:
        raise BadInput(
            f"run {run.id[:8]} has no times per layer; ONNX Runtime, TensorRT and torch give them with "
            "`collect.profile`",
            "no_result",
        )
    is_from_program = journal.attempt.settings.get("reading", {}).get("parser") == "tensorrt-time"
    original = journal.file(f"folder/{ck.PROFILE}" if is_from_program else "ck")
    return [ck.write(run, jobs.model_of(job, run), text.decode(original) if original else None)]


def _perfetto(connection: Connection, id: str) -> Iterable[str]:
    job = jobs.get_selection(connection, id)
    if not (runs := [run for run in job.runs if run.state == "succeeded"]):
        raise BadInput(f"no run of job {job.id[:8]} has succeeded, so there is no timeline", "no_result")
    return perfetto.write(
        (
            " ".join(filter(None, [run.device, point(run.case, run.params), run.id[:8]])),
            run,
            journals.timeline_journal(connection, run.id)[0],
        )
        for run in runs
    )


def _spec(connection: Connection, id: str) -> Iterable[str]:
    job = jobs.get_job(connection, id)
    if "imported" in job.spec or job.gate:
        message = "an import has no spec, and a comparison has two: `benchfleet show ID --json` has what there is"
        raise BadInput(message, "unsupported")
    return [exports.spec_text(job)]


def _document(format: str, connection: Connection, id: str) -> Iterable[str]:
    job = jobs.get_selection(connection, id)
    if not has_verdict(job):
        return [_DOCUMENTS[format](job)]
    from .verdicts import verdict_of

    return [_DOCUMENTS[format](verdict_of(connection, job))]


def _trtexec(kind: str, connection: Connection, id: str) -> Iterable[str]:
    job, run, journal = journals.run_with_journal(connection, id, may_have_failed=kind == "log")
    return trtexec.export(kind, run, journal, job.created_at)


_DOCUMENTS = {"markdown": documents.markdown, "junit": documents.junit}

BINARY_FORMATS: dict[str, Callable[[Connection, str, Path], None]] = {
    "npz": partial(_write_tensors, "npz"),
    "raw": partial(_write_tensors, "raw"),
    "tensorrt-engine": _write_engine,
    "files": _write_files,
    "answers": _write_answers,
    "parquet": _write_parquet,
    "bundle": job_bundles.export,
}
TEXT_FORMATS: dict[str, Callable[[Connection, str], Iterable[str]]] = {
    "csv": _csv,
    "ck": _ck,
    "perfetto": _perfetto,
    "spec": _spec,
    **{format: partial(_document, format) for format in _DOCUMENTS},
    **{f"trtexec-{kind}": partial(_trtexec, kind) for kind in ("log", "times", "profile", "output", "layers")},
}
