"""The `trtexec` command."""

import contextlib
import os
import re
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from benchfleet_protocol.errors import BadInput, BenchfleetError

from ..results import Job, Run
from .common import Json, Local, connected, emit, exit_status, notify, write
from .flags import Name, On, Pick, Sets, Tag, option
from .flags import read as read_flags
from .measure import follow

if TYPE_CHECKING:
    from benchfleet_protocol.journal import Journal

    from ..formats.trtexec.flags import Command
    from ..formats.trtexec.log_writer import Report

app = typer.Typer()


@app.command(context_settings={"ignore_unknown_options": True})
def trtexec(
    arguments: Annotated[list[str], typer.Argument(metavar="TRTEXEC-FLAGS")],
    on: On = None,
    pick: Pick = None,
    local: Local = False,
    engine: Annotated[str, option("NAME", "Another engine, for the same report.")] = "tensorrt",
    name: Name = None,
    tag: Tag = None,
    sets: Sets = None,
    as_json: Json = False,
) -> int:
    """Take trtexec's flags and print its report, for each device.

    \b
    Model:     --onnx= --loadEngine= --saveEngine= --skipInference (--buildOnly)
    Build:     --fp16 --bf16 --fp8 --int8 --best --noTF32 --stronglyTyped
               --calib= --sparsity= --minShapes= --optShapes= --maxShapes=
               --memPoolSize=workspace: (--workspace=) --timingCacheFile=
               --builderOptimizationLevel= --profilingVerbosity= --explicitBatch
    Device:    --device= --useDLACore= --allowGPUFallback
               --plugins= (--staticPlugins=, --dynamicPlugins=): agent.toml's names
    Inference: --shapes= --loadInputs= --useProfile= --warmUp= --duration=
               --iterations= --idleTime= --infStreams= (--streams=) --exposeDMA
               --noDataTransfers --includeDataTransfers --useSpinWait
               --noSpinWait --useCudaGraph --noCudaGraph --separateProfileRun
    Report:    --verbose --avgRuns= --percentile= --dumpInput --dumpOutput
               --dumpProfile --dumpLayerInfo --exportTimes= --exportOutput=
               --exportProfile= --exportLayerInfo=

    The defaults are those of trtexec 10: transfers on, no spin wait, no CUDA graph.
    """
    from ..api.exchange import journal_of
    from ..formats.trtexec import flags, log_writer

    typed = shlex.join(["benchfleet", *sys.argv[1:]])
    with contextlib.ExitStack() as stack:
        try:
            command = flags.parse(arguments)
            values, _ = read_flags({"local": local, "on": on, "pick": pick, "name": name, "tag": tag, "sets": sets})
            _check_destinations(command)
            if engine != "tensorrt" and ("layers" in command.files or "dumpLayerInfo" in command.printed):
                values["collect.profile"] = True  # which is all that another engine tells of its layers
            client, connection = stack.enter_context(connected(local))
            # On its own machine trtexec takes the first GPU. Across a fleet, every one is wanted.
            device = command.device or ("cuda:0" if engine == "tensorrt" and not on else None)
            hosts = on or (["all"] if connection.runs_locally else [])
            values |= {"on": [f"{each},*/{device}" if device else each for each in hosts]} if hosts else {}
            job = follow(client, client.submit({**command.spec, "engine": engine}, values))
        except BenchfleetError:
            if not as_json:
                sys.stdout.write(log_writer.banner("FAILED", typed))
            raise
        notify(f"job {job.id[:8]}")
        journals = [(run, journal_of(client, run.id)) for run in job.runs]
        for run, journal in [] if as_json else journals:
            sys.stdout.writelines(log_writer.write(run, _report(command, typed, job, run, journal)))
        for run, journal in journals:
            if run.state == "succeeded":
                _write_files(command, job, run, journal)
    if as_json:
        emit(as_json, job, list)
    return exit_status(job)


def _check_destinations(command: "Command") -> None:
    """Now, not after a build of half an hour."""
    for what, name in command.files.items():
        path = Path(name)
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise BadInput(f"cannot write {path}: it is a folder, or its folder is missing or closed to this user")
        if what == "timing_cache" and not path.exists():
            path.touch()  # an empty cache is a valid one


def _report(command: "Command", typed: str, job: Job, run: Run, journal: "Journal") -> "Report":
    from ..formats.bodies import Tensors, read_trace
    from ..formats.trtexec.log_writer import Report
    from ..formats.trtexec.writing import described_layers

    printed = command.printed
    if run.state != "succeeded":
        return Report(job.created_at, typed)
    return Report(
        job.created_at,
        typed,
        read_trace(journal),
        command.avg_runs,
        command.percentiles,
        verbose="verbose" in printed,
        summary="skipInference" not in printed,
        profile="dumpProfile" in printed,
        layers=described_layers(run, journal) if "dumpLayerInfo" in printed else None,
        tensors={role: Tensors(journal, (role.lower(),)) for role in ("Input", "Output") if f"dump{role}" in printed},
    )


def _write_files(command: "Command", job: Job, run: Run, journal: "Journal") -> None:
    """With several runs, each file has its device's name before its suffix."""
    from ..formats.trtexec.writing import export

    for what, name in command.files.items():
        path = Path(name)
        if job.runs[1:]:
            twins = sum(each.device == run.device for each in job.runs) > 1
            mark = re.sub(r"[^\w.-]", "-", f"{run.device}") + f"-{run.id[:8]}" * twins
            path = path.with_name(f"{path.stem}.{mark}{path.suffix}")
        if what not in ("engine", "timing_cache"):
            write(path, export(what, run, journal, job.created_at))
        elif data := journal.file(what):
            write(path, [data])
        else:  # an engine from the agent's cache leaves the timing cache as it was
            continue
        notify(f"Wrote {path}")
