"""Adds the job of a bundle to the store, with its results as they were."""

import json
import os
import time
from dataclasses import replace
from pathlib import Path

from benchfleet_protocol import serde
from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.requests import ImportBundle
from benchfleet_protocol.util.files import read_range, sync
from benchfleet_protocol.util.units import timestamp

from ...store import audit, job_records, jobs, journals
from ...store.database import Store
from ...store.job_records import JobRecord
from ..access import Caller
from ..scheduling.durable import DurableScheduler


def import_bundle(store: Store, durable: DurableScheduler, caller: Caller, request: ImportBundle) -> None:
    """Adds the job in one transaction, unless it is here already. The caller holds `jobs_lock`."""
    try:
        record = serde.load(JobRecord, json.loads((store.blobs / request.record.sha256).read_bytes()))
    except (FileNotFoundError, ValueError, RecursionError) as error:
        raise BadInput(f"the bundle's job was not uploaded, or is malformed: {error}", "invalid_file") from None
    if jobs.exists(store, record.job.id):
        return
    uploads = [store.blobs / journal.sha256 for journal in record.journals()]
    files = [store.blobs / file.sha256 for file in record.files]
    if not (record.job.source and all(path.exists() for path in uploads + files)):
        raise BadInput("the bundle's files were not uploaded, or it does not say where it is from", "invalid_file")
    source = replace(record.job.source, file=request.file, imported_by=caller.name, imported_at=timestamp(time.time()))

    def add() -> None:
        job_records.add(store, replace(record, job=replace(record.job, source=source)))
        audit.record(store, caller.name, "import", record.job.id, f"{request.file}, from {source.host}")
        for upload in uploads:  # last, so that a job which is refused leaves no journal behind
            _keep_as_journal(store, upload)
        sync(store.journals)

    durable.write(add)
    for upload in uploads:
        if not jobs.uses_blob(store, upload.name):
            upload.unlink(missing_ok=True)


def _keep_as_journal(store: Store, upload: Path) -> None:
    try:
        os.link(upload, store.journals / upload.name)
    except OSError:  # it is there already, or the file system has no links
        journals.write(store.home, read_range(upload, 0, upload.stat().st_size))
