"""The `trtexec` command."""

import sys
from typing import Annotated

import typer

from . import flags
from .common import Json, Local, connected, emit, progress_display

app = typer.Typer()


@app.command(context_settings={"ignore_unknown_options": True})
def trtexec(
    arguments: Annotated[list[str], typer.Argument(metavar="TRTEXEC-FLAGS")],
    context: typer.Context,
    on: flags.On = None,
    pick: flags.Pick = None,
    local: Local = False,
    engine: Annotated[str, flags.option("NAME", "Another engine, for the same report.")] = "tensorrt",
    name: flags.Name = None,
    tags: flags.Tags = None,
    values: flags.Values = None,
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
    with connected(local, context.obj) as client, progress_display() as on_progress:
        log = None if as_json else sys.stdout
        job = client.trtexec(arguments, flags.spec_values(context.params), log=log, on_progress=on_progress)
    return emit(job, as_json, "") if as_json else job.exit_status
