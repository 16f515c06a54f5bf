"""Stores other tools' results, or a bundle, as a job."""

from collections.abc import Sequence
from pathlib import Path

from benchfleet_protocol.errors import BadInput, LabError
from benchfleet_protocol.requests import Import
from benchfleet_protocol.util.files import new_id

from ..formats import imported, importing
from ..formats.imported import Imported
from ..results import Job
from ..transport.connection import SLOW_S, Connection, Need
from . import job_bundles
from .jobs import get_job


def import_results(
    connection: Connection,
    paths: Sequence[Path],
    warmup_s: float | None,
    spec: Path | None,
    name: str | None,
    tags: dict[str, str],
) -> Job:
    if not paths:
        raise BadInput("name a file or a folder to import", "missing_argument")
    if bundles := list(filter(job_bundles.is_bundle, paths)):
        if len(bundles) < len(paths):
            raise BadInput(f"{bundles[0]} is a bundle, which is imported without other tools' files", "conflict")
        if spec or name or tags or warmup_s is not None:
            raise BadInput("a bundle's job is kept as it is, without `name`, `tags`, `spec` or `warmup`", "no_effect")
        return job_bundles.import_bundles(connection, bundles)
    if spec and warmup_s is not None:
        raise BadInput("`warmup` would have no effect with `spec`", "no_effect")
    if name is not None and not 0 < len(name) <= 200:
        raise BadInput("`name`: expected 1 to 200 characters", "invalid_value")
    runs = [_read_by_spec(paths, spec)] if spec else importing.read(paths, warmup_s)
    journals = {}
    for run in runs:
        attempt = new_id()
        journals[attempt] = connection.upload_bytes(imported.records(run, attempt))
    (attempt, journal), *more = journals.items()
    request = Import(
        job=new_id(),
        attempt=attempt,
        journal=journal,
        engine=runs[0].engine,
        name=name or (paths[0].resolve().name if paths[0].is_dir() else paths[0].stem),
        origins=[str(path.absolute()) for path in paths],
        tags=tags,
        more=dict(more),
    )
    connection.call(request, Need.MEASURE, SLOW_S)
    connection.home.remember(request.job, connection.runs_locally)
    if len((job := get_job(connection, request.job)).runs) < len(runs):
        message = f"the coordinator is too old for an import of several runs: job {job.id[:8]} has only the first"
        raise LabError(message, "version_mismatch")
    return job


def _read_by_spec(paths: Sequence[Path], spec: Path) -> Imported:
    """Reads the files as the spec would read its program's results. The file that it does not name is the output."""
    from ..engines.command.metrics import read_files
    from ..engines.command.options import Reading
    from ..spec import checks, document

    options = next(document.read(spec).points())[2].get("options")
    keys = {key: options[key] for key in Reading.model_fields if isinstance(options, dict) and key in options}
    if not (keys.get("parser") or keys.get("figures")):
        raise BadInput(f"{spec} has no options.parser or options.figures", "missing_argument")
    return read_files(checks.check(Reading, keys, ("options",)), paths)
