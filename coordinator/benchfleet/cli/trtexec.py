"""The `trtexec` command."""

import contextlib
import json
import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator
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
    Precision: --fp16 --bf16 --fp8 --int8 --int4 --best --noTF32 --stronglyTyped
               --precisionConstraints= --layerPrecisions= --layerOutputTypes=
               --inputIOFormats= --outputIOFormats= --directIO --sparsity=
               --calib= --calibProfile= --minShapesCalib= --optShapesCalib=
               --maxShapesCalib= --explicitPrecision
    Shapes:    --minShapes= --optShapes= --maxShapes= --profile= --explicitBatch
    Build:     --memPoolSize= (--workspace=) --timingCacheFile= --noBuilderCache
               --errorOnTimingCacheMiss --noCompilationCache --avgTiming=
               --builderOptimizationLevel= --tacticSources= --heuristic --preview=
               --maxAuxStreams= --refit --restricted --allowWeightStreaming
               --versionCompatible (--vc) --excludeLeanRuntime --runtimePlatform=
               --hardwareCompatibilityLevel= --pluginInstanceNorm (--pi)
               --markDebug= --profilingVerbosity= (--nvtxMode=)
    Device:    --device= --useDLACore= --allowGPUFallback --layerDeviceTypes=
               --plugins= (--staticPlugins=, --dynamicPlugins=): agent.toml's names
               --ignoreParsedPluginLibs --useRuntime= --tempfileControls=
    Inference: --shapes= --loadInputs= --useProfile= --warmUp= --duration=
               --iterations= --idleTime= --sleepTime= --infStreams= (--streams=)
               --threads --exposeDMA --noDataTransfers --includeDataTransfers
               --useSpinWait --noSpinWait --useCudaGraph --noCudaGraph
               --separateProfileRun --allocationStrategy= --persistentCacheRatio=
               --weightStreamingBudget= --timeDeserialize
    Report:    --verbose --avgRuns= --percentile= --dumpInput --dumpOutput
               --dumpProfile --dumpLayerInfo --dumpOptimizationProfile
               --dumpRawBindingsToFile --saveDebugTensors= --exportTimes=
               --exportOutput= --exportProfile= --exportLayerInfo=

    The defaults are those of trtexec 10: transfers on, no spin wait, no CUDA graph.
    """
    from ..api.importing import journal_of
    from ..formats.trtexec import flags, log_writer

    typed = shlex.join(["benchfleet", *sys.argv[1:]])
    with contextlib.ExitStack() as stack:
        try:
            command = flags.parse(arguments)
            for warning in command.warnings:
                notify(f"warning: {warning}")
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
    for what, name in [*command.files.items(), *(("tensor", each) for each in command.tensor_files.values())]:
        path = Path(name)
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise BadInput(f"cannot write {path}: it is a folder, or its folder is missing or closed to this user")
        if what == "timing_cache" and not path.exists():
            path.touch()  # an empty cache is a valid one


def _report(command: "Command", typed: str, job: Job, run: Run, journal: "Journal") -> "Report":
    from ..formats.trtexec.log_writer import Report
    from ..formats.trtexec.writing import described_layers
    from ..journal.readers import Tensors, read_trace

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
        profiles=json.loads(journal.file("profiles") or "[]") if "dumpOptimizationProfile" in printed else [],
    )


def _write_files(command: "Command", job: Job, run: Run, journal: "Journal") -> None:
    """With several runs, each file has its device's name before its suffix."""
    for name, pieces in _files(command, job, run, journal):
        path = Path(name)
        if job.runs[1:]:
            twins = sum(each.device == run.device for each in job.runs) > 1
            mark = re.sub(r"[^\w.-]", "-", f"{run.device}") + f"-{run.id[:8]}" * twins
            path = path.with_name(f"{path.stem}.{mark}{path.suffix}")
        write(path, pieces)
        notify(f"Wrote {path}")


def _files(command: "Command", job: Job, run: Run, journal: "Journal") -> Iterator[tuple[str, Iterable[str | bytes]]]:
    from ..formats.trtexec.writing import export, raw_files
    from ..journal.readers import Tensors

    for what, name in command.files.items():
        if what not in ("engine", "timing_cache"):
            yield name, export(what, run, journal, job.created_at)
        elif data := journal.file(what):  # an engine from the agent's cache leaves the timing cache as it was
            yield name, [data]
    tensors = Tensors(journal, ("layer", "output"))  # one that TensorRT cannot output has a warning
    yield from ((file, tensors.pieces(name)) for name, file in command.tensor_files.items() if name in tensors)
    if "dumpRawBindingsToFile" in command.printed:
        yield from raw_files(journal)
