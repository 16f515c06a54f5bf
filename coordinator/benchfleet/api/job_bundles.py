"""Moves a job between stores, as one file."""

import contextlib
import json
import platform
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchfleet_protocol import serde
from benchfleet_protocol.errors import AccessRefused, BadInput
from benchfleet_protocol.messages import Blob, Get
from benchfleet_protocol.requests import GetJobRecord, ImportBundle
from benchfleet_protocol.util.units import timestamp

from ..formats import bundle
from ..formats.bundle import recognises as is_bundle
from ..results import Job
from ..results.jobs import BundleSource
from ..server.access import home_owner
from ..store.job_records import JobRecord
from ..transport.connection import SLOW_S, Connection, Need
from . import jobs
from .files import writing

__all__ = ["export", "import_bundles", "is_bundle"]


def export(connection: Connection, id: str, path: Path, models: bool = False) -> None:
    """Writes a finished job with its journals. With `models`, also the files that it ran."""
    resolved = jobs.resolve(connection, id)
    record = connection.fetch(GetJobRecord(resolved.job), JobRecord, timeout_s=SLOW_S)
    if resolved.run and record.runs[1:]:
        raise BadInput(f"a bundle holds a whole job, and {id} is one run of job {resolved.job[:8]}", "invalid_value")
    files = dict(_fetchable(connection, record)) if models else {}
    source = record.job.source or BundleSource(platform.node(), home_owner().name, timestamp(time.time()))
    record = replace(record, job=replace(record.job, source=source), files=list(files))
    gets = {journal: Get("journal", journal.sha256, 0, journal.size) for journal in record.journals()} | files
    with writing(path):
        document = json.dumps(serde.dump(record)).encode()
        bundle.write(path, document, ((blob, connection.download(get)) for blob, get in gets.items()))


def _fetchable(connection: Connection, record: JobRecord) -> Iterator[tuple[Blob, Get]]:
    """Yields those of a job's files that this login may fetch. An operator may fetch only the models."""
    attempts = {run.point: run.attempt for run in record.runs if run.attempt}
    named = {blob: attempts[point] for point in attempts for blob in record.points[point].task.files.values()}
    refused = 0
    for blob in record.files:
        get = Get("blob", blob.sha256, 0, blob.size, named.get(blob))
        try:
            deque(connection.download(replace(get, length=min(blob.size, 1))), 0)
            yield blob, get
        except AccessRefused:
            refused += 1
    if record.files and refused == len(record.files):
        raise AccessRefused("`models` needs the role operator or admin")
    if lacking := len(named.keys() - set(record.files)) + refused:
        connection.notify(
            f"warning: {lacking} of the job's files are left out: only an admin may fetch inputs, "
            "and a job that was imported without its models has none"
        )


def import_bundles(connection: Connection, paths: list[Path]) -> Job:
    """Imports each bundle, and returns the job of the last. All are checked whole before anything is sent."""
    with contextlib.ExitStack() as stack:
        readers = [stack.enter_context(contextlib.closing(bundle.Reader(path))) for path in paths]
        records = [_checked(path, reader) for path, reader in zip(paths, readers, strict=True)]
        for path, reader, record in zip(paths, readers, records, strict=True):
            if stored := _stored(connection, record.job.id):
                connection.notify(f"Job {record.job.id[:8]} of {path.name} is here already, so nothing was added.")
                if stored.attempts != record.attempts or set(record.files) - set(stored.files):
                    connection.notify("warning: the bundle has other attempts or more files than the job that is here")
            else:
                _send(connection, path, reader, record)
    connection.home.remember(records[-1].job.id, connection.runs_locally)
    return jobs.get_job(connection, records[-1].job.id)


def _checked(path: Path, reader: bundle.Reader) -> JobRecord:
    try:
        record = serde.load(JobRecord, json.loads(reader.record()))
    except (ValueError, RecursionError) as error:
        raise BadInput(f"the job in {path} is malformed: {error}", "invalid_file") from None
    for blob in record.journals() + record.files:
        deque(reader.pieces(blob), 0)
    return record


def _stored(connection: Connection, job: str) -> JobRecord | None:
    try:
        return connection.fetch(GetJobRecord(job), JobRecord, timeout_s=SLOW_S)
    except BadInput as error:
        if error.code != "not_found":
            raise
    return None


def _send(connection: Connection, path: Path, reader: bundle.Reader, record: JobRecord) -> None:
    jobs.claim(connection, record.job.id, blobs := record.journals() + record.files)
    for blob in blobs:
        connection.upload_bytes(reader.pieces(blob))
    name = path.name.encode(errors="replace").decode()
    connection.call(ImportBundle(connection.upload_bytes([reader.record()]), name), Need.MEASURE, SLOW_S)
