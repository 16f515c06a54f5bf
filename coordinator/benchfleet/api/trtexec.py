"""Takes trtexec's flags, and writes its report and its files for each device."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from benchfleet_protocol.errors import BadInput, BenchfleetError
from benchfleet_protocol.journal import Journal

from ..engines import registry
from ..formats.trtexec import flags, log_writer
from ..formats.trtexec.flags import Command
from ..formats.trtexec.log_writer import Report
from ..formats.trtexec.writing import described_layers, export, raw_files
from ..journal.readers import Tensors, read_trace
from ..results import Job, Run
from ..transport.connection import Connection
from .arguments import Values, listed
from .files import write_file
from .jobs import Waiter
from .journals import latest_journal
from .submission import submit_spec


def trtexec(waiter: Waiter, arguments: Sequence[str], values: Values, log: TextIO | None, command_line: str) -> Job:
    """Runs the flags as a job. Each run's report goes to `log`, and quotes `command_line` as trtexec does."""
    connection = waiter.connection
    try:
        command = flags.parse(list(arguments))
        for warning in command.warnings:
            connection.notify(f"warning: {warning}")
        _check_destinations(command)
        job = waiter.wait_or_cancel(_submit(connection, command, dict(values)))
    except BenchfleetError:
        if log:
            log.write(log_writer.banner("FAILED", command_line))
        raise
    connection.notify(f"job {job.id[:8]}")
    journals = [(run, latest_journal(connection, run.id)) for run in job.runs]
    if log:
        for run, journal in journals:
            log.writelines(log_writer.write(run, _report(command, command_line, job, run, journal)))
    for run, journal in journals:
        if run.state == "succeeded":
            for name, pieces in _files(command, job, run, journal):
                write_file(path := _path_for(Path(name), job, run), pieces)
                connection.notify(f"Wrote {path}")
    return job


def _submit(connection: Connection, command: Command, values: dict[str, Any]) -> str:
    engine = values.pop("engine", "tensorrt")
    declared = registry.load(engine)
    if not declared.describes_layers and ("layers" in command.files or "dumpLayerInfo" in command.printed):
        values["collect.profile"] = True  # which is all that another engine tells of its layers
    selectors = listed(values.get("on"))
    # On its own machine trtexec takes the first GPU. Across a fleet, every one is wanted.
    device = command.device or ("cuda:0" if declared.kinds[0] == "cuda" and not selectors else None)
    if hosts := selectors or (["all"] if connection.runs_locally else []):
        values["on"] = [f"{host},*/{device}" if device else host for host in hosts]
    try:
        return submit_spec(connection, {**command.spec, "engine": engine}, values)
    except BadInput as error:
        keys = [key for key in command.spec.get("options", {}) if f"options.{key}" in str(error)]
        if not keys or keys[0] in declared.options_type.model_fields:
            raise
        raise BadInput(
            f"{error}\nOne of trtexec's flags sets that, and the {engine} engine has nothing like it.", error.code
        ) from None


def _check_destinations(command: Command) -> None:
    """Refuses a path that cannot be written now, and not after a build of half an hour."""
    for what, name in [*command.files.items(), *(("tensor", name) for name in command.tensor_files.values())]:
        path = Path(name)
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            message = f"cannot write {path}: it is a folder, or its folder is missing or closed to this user"
            raise BadInput(message, "cannot_write")
        if what == "timing_cache" and not path.exists():
            path.touch()  # an empty cache is a valid one


def _report(command: Command, command_line: str, job: Job, run: Run, journal: Journal) -> Report:
    printed = command.printed
    if run.state != "succeeded":
        return Report(job.created_at, command_line)
    return Report(
        job.created_at,
        command_line,
        read_trace(journal),
        command.avg_runs,
        command.percentiles,
        verbose="verbose" in printed,
        summary="skipInference" not in printed,
        profile="dumpProfile" in printed,
        layers=described_layers(run, journal) if "dumpLayerInfo" in printed else None,
        tensors={role: Tensors(journal, (role.lower(),)) for role in ("Input", "Output") if f"dump{role}" in printed},
        profiles=json.loads(journal.file("profiles") or "[]") if "dumpOptimizationProfile" in printed else [],
    )


def _path_for(path: Path, job: Job, run: Run) -> Path:
    """Returns where a run's file goes. With several runs, the device's name comes before the suffix."""
    if len(job.runs) == 1:
        return path
    mark = re.sub(r"[^\w.-]", "-", str(run.device))
    if sum(other.device == run.device for other in job.runs) > 1:
        mark += f"-{run.id[:8]}"
    return path.with_name(f"{path.stem}.{mark}{path.suffix}")


def _files(command: Command, job: Job, run: Run, journal: Journal) -> Iterator[tuple[str, Iterable[str | bytes]]]:
    """Yields the name and content of each file that the flags ask for."""
    for what, name in command.files.items():
        if what not in ("engine", "timing_cache"):
            yield name, export(what, run, journal, job.created_at)
        elif data := journal.file(what):  # an engine from the agent's cache leaves the timing cache as it was
            yield name, [data]
    tensors = Tensors(journal, ("layer", "output"))  # one that TensorRT cannot output has a warning
    yield from ((file, tensors.pieces(name)) for name, file in command.tensor_files.items() if name in tensors)
    if "dumpRawBindingsToFile" in command.printed:
        yield from raw_files(journal)
