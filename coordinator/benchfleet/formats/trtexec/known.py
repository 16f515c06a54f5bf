"""trtexec's flags, in their spellings from 8 to 11: those that are taken, and why the others are not."""

from typing import Any

# Flags without a value, each with the table, key and value that it sets in a spec.
SWITCHES: dict[str, tuple[str, str, Any]] = {
    "noTF32": ("options", "tf32", False),
    "stronglyTyped": ("options", "strongly_typed", True),
    "allowGPUFallback": ("options", "gpu_fallback", True),
    "pluginInstanceNorm": ("options", "plugin_instance_norm", True),
    "exposeDMA": ("timing", "in_flight", 1),
    "noDataTransfers": ("timing", "transfers", False),
    "includeDataTransfers": ("timing", "transfers", True),
    "useSpinWait": ("timing", "spin_wait", True),
    "noSpinWait": ("timing", "spin_wait", False),
    "useCudaGraph": ("timing", "cuda_graph", True),
    "noCudaGraph": ("timing", "cuda_graph", False),
}
BUILDER_FLAGS = {
    "allowWeightStreaming": "weight_streaming",
    "directIO": "direct_io",
    "errorOnTimingCacheMiss": "error_on_timing_cache_miss",
    "excludeLeanRuntime": "exclude_lean_runtime",
    "heuristic": "enable_tactic_heuristic",
    "noBuilderCache": "disable_timing_cache",
    "noCompilationCache": "disable_compilation_cache",
    "refit": "refit",
    "restricted": "safety_scope",
    "versionCompatible": "version_compatible",
}
PRECISIONS = {**{name: [name] for name in ("fp16", "bf16", "fp8", "int8", "int4")}, "best": ["fp16", "int8"]}
# Flags that decide what is printed or written.
PRINTED = [
    *("verbose", "dumpProfile", "dumpLayerInfo", "dumpInput", "dumpOutput", "skipInference"),
    *("dumpOptimizationProfile", "dumpRawBindingsToFile", "timeDeserialize"),
]
# Flags that ask for what benchfleet always does.
ALWAYS_SO = ["explicitBatch", "explicitPrecision", "separateProfileRun", "ignoreParsedPluginLibs"]
EXPORTS = {"exportTimes": "times", "exportProfile": "profile", "exportOutput": "output", "exportLayerInfo": "layers"}
SHAPES = ["minShapes", "optShapes", "maxShapes"]
FOR_BUILDING = """
    timingCacheFile calib calibProfile minShapesCalib optShapesCalib maxShapesCalib workspace memPoolSize sparsity
    builderOptimizationLevel inputIOFormats outputIOFormats precisionConstraints layerPrecisions layerOutputTypes
    layerDeviceTypes tacticSources preview hardwareCompatibilityLevel maxAuxStreams avgTiming markDebug runtimePlatform
""".split()  # noqa: SIM905
FOR_RUNNING = """
    onnx loadEngine saveEngine shapes profile useProfile loadInputs plugins device useDLACore profilingVerbosity warmUp
    duration iterations idleTime sleepTime infStreams avgRuns percentile allocationStrategy weightStreamingBudget
    persistentCacheRatio tempfileControls useRuntime saveDebugTensors
""".split()  # noqa: SIM905
VALUED = [*FOR_BUILDING, *FOR_RUNNING, *SHAPES, *EXPORTS]
BARE = [*SWITCHES, *BUILDER_FLAGS, *PRECISIONS, *PRINTED, *ALWAYS_SO, "threads"]
SYNONYMS = {
    "streams": "infStreams",
    "buildOnly": "skipInference",
    "staticPlugins": "plugins",
    "dynamicPlugins": "plugins",
    "nvtxMode": "profilingVerbosity",
    "pi": "pluginInstanceNorm",
    "vc": "versionCompatible",
}

_REFUSED = {
    "batch": "implicit batch is gone; give the batch in --shapes",
    "maxBatch": "implicit batch is gone; give the batch in --maxShapes",
    "deploy model output uff uffInput uffNHWC": "Caffe and UFF models are gone; convert it to ONNX",
    "minTiming": "TensorRT no longer has it; see --avgTiming",
    "safe consistency serialized std buildDLAStandalone": "the safety runtime and cuDLA are not hosted",
    "stripWeights stripAllWeights weightless": "an engine without its weights cannot be measured",
    "timeRefit dumpRefit": "benchfleet does not refit engines",
    "leanDLLPath tempdir": "a spec cannot name a path or a library on an agent",
    "setPluginsToSerialize": "an engine that carries a library runs host code; name the plugin in --plugins",
    "getPlanVersionOnly": "it measures nothing",
    "useManagedMemory": "the CUDA loop copies between pinned and device memory only",
}
REFUSED = {flag: reason for flags, reason in _REFUSED.items() for flag in flags.split()}
