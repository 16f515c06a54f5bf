"""Results on their way from and to other tools."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from benchfleet_protocol.errors import BadInput, LabError
from benchfleet_protocol.journal import DamagedRecord, Journal
from benchfleet_protocol.requests import GetJob, Import
from benchfleet_protocol.transfer import DamagedInTransfer
from benchfleet_protocol.util.files import new_id

from ..results import Job, Run
from ..transport.connection import SLOW_S, Connection, Need
from .client import Client, describe_damage

if TYPE_CHECKING:
    from ..formats.imported import Imported


def journal_of(client: Client, run: str) -> Journal:
    """Returns the journal of the run's latest attempt, even if that failed, as far as it can be read."""
    return client._journal(run).journal


def timeline_of(client: Client, run: str) -> tuple[Journal, str | None]:
    """Fetches a run's trace and sensor readings, and says what is wrong with them, for views of many runs."""
    journal, _, problem = client._journal(run)
    wanted = [entry for entry in journal.entries if entry.header["kind"] in ("trace", "samples", "program")]
    try:
        return Journal.open(b"".join(record.raw for record in journal.records(wanted))), problem
    except (DamagedRecord, DamagedInTransfer) as error:
        problem = describe_damage(run, f"is damaged ({error})")
        client._connection.notify(f"warning: {problem}")
        return Journal.open(b""), problem


def one_run(client: Client, id: str, may_have_failed: bool = False) -> tuple[Job, Run, Journal]:
    """A job of one run stands for that run."""
    run_id, job = client._run_id(id), client.job(id)
    run = next(each for each in job.runs if each.id == run_id)
    return job, run, journal_of(client, run_id) if may_have_failed and run.state == "failed" else client._result(id)


def succeeded_run(client: Client, id: str) -> Run:
    """Returns a run's figures, which need no journal."""
    run_id = client._run_id(id)
    run = next(each for each in client.job(id).runs if each.id == run_id)
    if run.state != "succeeded":
        raise BadInput(f"{id} has no complete result; `benchfleet show {id}` gives its state")
    return run


def why_no_inputs(client: Client, id: str) -> str:
    """Says why a run's journal holds no input tensors."""
    hashed = one_run(client, id)[1].conditions.get("inputs_sha256")
    if hashed is None:
        return "this run has no input tensors: it was imported, or its program read its own"
    if hashed == hashlib.sha256().hexdigest():
        return "this run has no input tensors: its model takes none, or took only empty sequences and optionals"
    return "this run's inputs were not kept: they are kept up to 1 MiB, or with --set collect.inputs=true"


def model_of(job: Job, run: Run) -> str:
    """As its spec names it."""
    spec = job.spec.get(str(run.params.get("side")).lower(), job.spec)
    case: dict[str, Any] = next((each for each in spec.get("case", []) if each["case"] == run.case), {})
    return str(run.params.get("model") or case.get("model") or spec.get("model", ""))


def read_by_spec(paths: Sequence[Path], spec: Path) -> "list[Imported]":
    """As the spec would read its program's results. The one file that it does not name is the program's output."""
    from ..engines.command.metrics import read_files
    from ..engines.command.options import Reading
    from ..spec import checks, document

    options = next(document.read(spec).points())[2].get("options")
    keys = {key: options[key] for key in Reading.model_fields if isinstance(options, dict) and key in options}
    if not (keys.get("parser") or keys.get("figures")):
        raise BadInput(f"{spec} has no options.parser or options.figures")
    return [read_files(checks.check(Reading, keys, ("options",)), paths)]


def import_files(
    connection: Connection, paths: Sequence[Path], runs: "Sequence[Imported]", name: str | None, tags: dict[str, str]
) -> str:
    """Stores the runs as a new job, and returns its id."""
    from ..formats import imported

    if name is not None and not 0 < len(name) <= 200:
        raise BadInput("--name: expected 1 to 200 characters")
    job, journals = new_id(), {}
    for run in runs:
        attempt = new_id()
        journals[attempt] = connection.upload_bytes(imported.records(run, attempt))
    origins, (first, *more) = [str(path.absolute()) for path in paths], journals.items()
    name = name or (paths[0].resolve().name if paths[0].is_dir() else paths[0].stem)
    request = Import(job, *first, runs[0].engine, name, origins, tags, dict(more))
    connection.call(request, Need.MEASURE, SLOW_S)
    connection.home.remember(job, connection.runs_locally)
    if more and len(connection.call(GetJob(job), Need.READ, SLOW_S)["runs"]) < len(runs):
        raise LabError(f"the coordinator is too old for an import of several runs: job {job[:8]} has only the first")
    return job
