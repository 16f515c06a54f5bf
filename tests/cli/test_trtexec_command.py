"""`benchfleet trtexec`, on the stand-ins for TensorRT and the driver."""

import re
from pathlib import Path

import numpy as np
import pytest

import gpus
import models
from benchfleet import BadInput
from benchfleet.cli.trtexec import trtexec
from benchfleet.formats.trtexec import flags, known
from helpers import ROOT, cli, cli_json, strict_json

BRIEF = ["--warmUp=5", "--duration=0", "--iterations=20"]


@pytest.mark.extended
def test_the_report_has_trtexecs_labels_and_the_files_are_written():
    gpus.configure(gpus.simulated(gpus="First,Second"))
    np.arange(16, dtype=np.float32).tofile("x.bin")
    wishes = "--fp16 --shapes=x:2x8 --maxShapes=x:4x8 --loadInputs=x:x.bin --avgRuns=6 --percentile=50,99.9 --verbose"
    wishes += " --dumpInput --dumpOutput --dumpProfile --dumpLayerInfo --saveEngine=m.plan --timingCacheFile=cache"
    files = [f"--export{kind}={kind}.json" for kind in ("Times", "Profile", "Output", "LayerInfo")]
    log = cli("trtexec", f"--onnx={models.dense()}", *BRIEF, *wishes.split(), *files).stdout
    first, *lines, last = log.splitlines()
    assert first.startswith("&&&& RUNNING TensorRT.trtexec [TensorRT v101601] # benchfleet trtexec --onnx=dense.onnx")
    assert last == first.replace("RUNNING", "PASSED")
    said = [re.sub(r"^\[\d\d/\d\d/\d{4}-\d\d:\d\d:\d\d\] ", "", line) for line in lines]
    figures = "min = 2 ms, max = 2 ms, mean = 2 ms, median = 2 ms, percentile(50%) = 2 ms, percentile(99.9%) = 2 ms"
    for line in (
        "[I] Precision: FP32+FP16",
        "[I] Duration: 0s (+ 5ms warm up)",
        "[I] Selected Device: First",
        "[I] Warmup completed 3 queries over 5 ms",
        f"[I] GPU Compute Time: {figures}",
        "[I] Total GPU Compute Time: 0.04 s",
        "[I] x: (2x8)",
        "[I] " + " ".join(f"{value}.0" for value in range(16)),
        "Name: matmul + relu, LayerType: Simulated",
        "[I]       40.00       2.0000       2.0000     100.0   Total",
    ):
        assert line in said
    assert log.count("Average on 6 runs - GPU latency: 2 ms") == 3 and "[V] Throughput: " in log
    # The wall time starts with the first query's upload, which is a whole query before its compute.
    assert float(re.search(r"\[I\] Throughput: (\S+) qps", log)[1]) == pytest.approx(20 / 0.042, rel=0.001)
    assert all(strict_json(Path(each.partition("=")[2]).read_text()) for each in files)
    assert Path("cache").read_text() == "+"

    Path("log").write_text(log)
    (ran,), (imported,) = cli_json("show", "last")["runs"], cli_json("import", "log", *Path().glob("*.json"))["runs"]
    assert (imported["summary"], imported["profile"]) == (ran["summary"], ran["profile"])

    log = cli("trtexec", "--loadEngine=m.plan", "--device=1", "--streams=2", "--shapes=x:4x8", *BRIEF).stdout
    assert "Selected Device: Second" in log and "Timing trace has 40 queries" in log
    assert "[W] * Multiple inference streams" in log and "[V]" not in log


@pytest.mark.extended
def test_every_gpu_of_a_fleet_reports_and_one_that_fails_says_so(lab):
    lab.serve()
    lab.agent("old", config=gpus.simulated(tensorrt="8.6.1", gpus="A,B"))
    lab.agent("new", config=gpus.simulated(tensorrt="11.4.0"))
    arguments = f"--onnx={models.dense()}", "--fp16", "--exportTimes=t.json", *BRIEF
    assert "say where to run" in cli("trtexec", *arguments, status=2).stderr
    log = cli("trtexec", *arguments, "--on", "all", status=1).stdout
    verdicts = re.findall(r"&&&& ([PF]\w+) TensorRT.trtexec \[TensorRT (\w+)", log)
    assert verdicts == [("FAILED", "v110400"), ("PASSED", "v8601"), ("PASSED", "v8601")] and "[E] in TensorRT 11" in log
    assert sorted(path.name for path in Path().glob("t.*")) == ["t.old-cuda-0.json", "t.old-cuda-1.json"]


@pytest.mark.extended
def test_without_a_gpu_it_says_why_and_another_engine_can_stand_in():
    done = cli("trtexec", f"--onnx={models.relu()}", status=6, CUDA_VISIBLE_DEVICES="")
    assert done.stdout.startswith("&&&& FAILED") and re.search("no cuda device: .*NVIDIA driver", done.stderr)
    log = cli("trtexec", "--onnx=relu.onnx", "--engine", "onnxruntime", "--exportLayerInfo=l", *BRIEF).stdout
    assert (
        "Timing trace has 20 queries" in log
        and "Measured with: onnxruntime" in log
        and "H2D Latency: min = 0 ms" in log
    )


def test_spellings_from_8_to_11_mean_the_same():
    old = flags.parse(["--onnx=m", "--explicitBatch", "--workspace=2048", "--streams=2", "--plugins=a", "--plugins=b"])
    new = flags.parse(["--onnx=m", "--memPoolSize=workspace:2048", "--infStreams=2", "--staticPlugins=a,b"])
    assert old == new and old.spec["timing"]["iterations"] == 20
    assert flags.parse(["--onnx=m", "--memPoolSize=workspace:2G"]).spec["options"] == {"workspace": "2.000000GiB"}
    timing = flags.parse(["--onnx=m", "--noCudaGraph", "--noSpinWait", "--includeDataTransfers"]).spec["timing"]
    assert (timing["cuda_graph"], timing["spin_wait"], timing["transfers"]) == (False, False, True)
    inputs = flags.parse(["--onnx=m", "--optShapes=x:0:4x1,'a,b':2,s:scalar", "--shapes=x:0:8x1"]).spec["inputs"]
    assert inputs == {"x:0": {"shape": [8, 1]}, "a,b": {"shape": [2]}, "s": {"shape": []}}


@pytest.mark.parametrize(
    ("arguments", "ignored"),
    [
        ("--loadEngine=e --onnx=m --fp16 --timingCacheFile=c --workspace=1", "onnx timingCacheFile workspace fp16"),
        ("--onnx=m --allowGPUFallback --layerPrecisions=a:fp32", "allowGPUFallback layerPrecisions"),
        ("--onnx=m --buildOnly --exportTimes=t --calib=c", "exportTimes calib"),
        ("--onnx=m --calibProfile=0 --optShapesCalib=x:1", "calibProfile optShapesCalib"),
    ],
)
def test_a_flag_that_trtexec_ignores_there_gives_a_warning(arguments, ignored):
    command = flags.parse(arguments.split())
    assert [each.split()[0].lstrip("-") for each in command.warnings] == ignored.split()
    assert not command.files and not any(command.spec["options"].values())


@pytest.mark.parametrize(
    ("arguments", "batches"),
    [
        ("--minShapes=x:1x8 --maxShapes=x:16x8", (1, 16, 16, 16)),
        ("--minShapes=x:4x8", (4, 4, 4, 4)),
        ("--optShapes=x:4x8", (4, 4, 4, 4)),
        ("--minShapes=x:1x8 --shapes=x:4x8", (1, 4, 4, 4)),
        ("--maxShapes=x:8x8 --shapes=x:4x8", (4, 4, 8, 4)),
        ("--minShapes=x:1x8 --optShapes=x:4x8 --maxShapes=x:16x8 --shapes=x:2x8", (1, 4, 16, 2)),
    ],
)
def test_missing_shapes_are_filled_as_trtexec_fills_them(arguments, batches):
    spec = flags.parse(["--onnx=m", *arguments.split()]).spec
    profile = [spec["options"][f"{each}_shapes"]["x"][0] for each in ("min", "opt", "max")]
    assert (*profile, spec["inputs"]["x"]["shape"][0]) == batches


def told(arguments, **variables):
    """The run, and all that the stand-in's builder was told."""
    gpus.configure(gpus.simulated(**variables))
    (run,) = cli_json("trtexec", *BRIEF, *arguments.split())["runs"]
    said = re.findall("stand-in (?:built|was also told) (.*)", cli("logs", run["id"]).stdout)
    return run, strict_json(said[0]) | strict_json(said[1])


@pytest.mark.extended
def test_build_flags_reach_the_builder():
    _, built = told(
        f"--onnx={models.dense()} --fp16 --precisionConstraints=obey --layerPrecisions=*:fp16,mat*:fp32 --refit "
        "--layerOutputTypes=tanh:fp32 --tacticSources=+CUDNN,-JIT_CONVOLUTIONS --maxAuxStreams=0 --avgTiming=4 "
        "--memPoolSize=workspace:64,dlaSRAM:0.6 --minShapes=*:1x8 --maxShapes=*:16x8 --markDebug=active"
    )
    assert built["debug"] == ["active"]
    assert built["flags"] == ["FP16", "OBEY_PRECISION_CONSTRAINTS", "REFIT", "TF32"]
    assert built["precisions"] == {"matmul": "FLOAT", "relu": "HALF", "tanh": "HALF"}
    assert (built["output_types"], built["tactics"]) == ({"tanh": "FLOAT"}, ["CUDNN", "EDGE_MASK_CONVOLUTIONS"])
    assert (built["workspace"], built["pools"]) == (64 << 20, {"DLA_MANAGED_SRAM": 512 << 10})
    assert (built["max_aux_streams"], built["avg_timing_iterations"]) == (0, 4)
    assert built["profiles"] == [{"x": [[1, 8], [16, 8], [16, 8]]}]


@pytest.mark.extended
@pytest.mark.parametrize(
    ("flag", "capability", "precisions"),
    [("--int8", 8, "INT8"), ("--best", 8, "BF16 FP16 INT8"), ("--best", 7, "FP16 INT8")],
)
def test_int8_without_scales_measures_speed_and_its_outputs_are_never_compared(flag, capability, precisions):
    run, built = told(f"--onnx={models.dense()} {flag} --saveEngine=m.plan", capability=capability)
    assert built["flags"] == [*precisions.split(), "TF32"] and (built["ranges"]["x"], built["ranges"]["y"]) == (2, 4)
    for each in run, *cli_json("trtexec", "--loadEngine=m.plan", *BRIEF)["runs"]:
        assert "speed_only" in [warning["code"] for warning in each["warnings"]]
        assert "made-up int8 scales" in cli("diff", each["id"], each["id"], status=2).stderr


@pytest.mark.extended
@pytest.mark.parametrize(
    "arguments",
    [
        "--onnx=dense.onnx --shapes=x:2x8 --loadInputs=*:x.bin --saveEngine=m.plan;"
        "--loadEngine=m.plan --shapes=*:2x8 --loadInputs=x:x.bin",
        "--onnx=dense.onnx --shapes=*:2x8 --minShapes=x:1x8 --optShapes=x:4x8 --maxShapes=x:8x8 --loadInputs=x:x.bin",
        "--onnx=dense.onnx --minShapes=x:1x8 --maxShapes=x:8x8 --loadInputs=x:x.npy --workspace=1e3",
    ],
)
def test_a_shape_and_a_file_both_reach_their_input(arguments):
    gpus.configure(gpus.simulated())
    models.dense()
    np.save("x.npy", x := np.arange(16, dtype=np.float32).reshape(2, 8))
    x.tofile("x.bin")
    for line in arguments.split(";"):
        assert (
            " ".join(f"{value}.0" for value in range(16)) in cli("trtexec", *BRIEF, "--dumpInput", *line.split()).stdout
        )


@pytest.mark.extended
def test_an_int8_input_takes_its_scale_from_the_calibration_cache():
    arguments = f"--onnx={models.relu()} --int8 --calib=scales --inputIOFormats=int8:chw"
    Path("scales").write_bytes(b"TRT-8601-EntropyCalibration2\r\nx: 3f000000\r\n\r\n")
    assert told(arguments)[1]["ranges"] == {"x": 127 * 0.5}
    Path("scales").write_bytes(b"TRT-8601-EntropyCalibration2\ny: 3f000000\n")
    assert "has no scale for x" in cli("trtexec", *BRIEF, *arguments.split(), status=1).stdout


@pytest.mark.extended
@pytest.mark.parametrize(
    ("arguments", "batch"),
    [
        ("", 2),
        ("--calibProfile=1", 4),
        ("--optShapesCalib=*:5x8", 5),
        ("--minShapesCalib=x:1x8 --optShapesCalib=x:6x8 --maxShapesCalib=x:9x8 --calibProfile=1", 6),
    ],
)
def test_calibration_has_the_opt_shape_of_its_own_flags_or_of_its_profile(arguments, batch):
    Path("scales").write_text("TRT-8601-EntropyCalibration2\n")
    profiles = "--profile=0 --minShapes=x:1x8 --optShapes=x:2x8 --maxShapes=x:3x8 --profile=1 --optShapes=x:4x8"
    _, built = told(f"--onnx={models.dense()} --int8 --calib=scales {profiles} {arguments}")
    assert built["calibration"] == {"x": [batch, 8]}
    assert built["profiles"] == [{"x": [[1, 8], [2, 8], [3, 8]]}, {"x": [[4, 8]] * 3}]


def test_a_calibration_profile_beside_calibration_shapes_gives_a_warning():
    command = flags.parse(["--onnx=m", "--int8", "--calib=c", "--calibProfile=0", "--optShapesCalib=x:1"])
    assert command.warnings == ["--calibProfile has no effect with --optShapesCalib, in trtexec or here"]


@pytest.mark.extended
def test_a_layer_runs_on_the_device_that_it_is_given():
    on_dla = f"--onnx={models.dense()} --useDLACore=0 --allowGPUFallback --exportLayerInfo=layers.json"
    for devices, expected in ("", "relu...tanh"), ("--layerDeviceTypes=*:GPU,tanh:DLA", "tanh...tanh"):
        told(f"{on_dla} {devices}", gpus="Orin")
        layers = strict_json(Path("layers.json").read_text())["Layers"]
        assert [each["Name"] for each in layers if each["LayerType"] == "DLA"] == [f"{{ForeignNode[{expected}]}}"]
    for devices, cause in ("relu:DLA", "the run needs one"), ("rule:GPU", "no layer matches rule"):
        assert cause in cli("trtexec", "--onnx=dense.onnx", f"--layerDeviceTypes={devices}", *BRIEF, status=1).stdout


@pytest.mark.extended
@pytest.mark.parametrize(
    ("version", "flag", "is_native"),
    [
        ("10.3.0", "", True),
        ("10.3.0", "--pluginInstanceNorm", False),
        ("8.6.1", "--pi", False),
        ("8.6.1", "--vc", True),
    ],
)
def test_instance_norm_is_the_plugins_when_that_is_asked_for(version, flag, is_native):
    _, built = told(f"--onnx={models.relu()} {flag}", tensorrt=version)
    assert built["parser_flags"] == ["NATIVE_INSTANCENORM"] * is_native


@pytest.mark.extended
@pytest.mark.parametrize("flag", ["--vc", "--hardwareCompatibilityLevel=ampere+"])
def test_the_plugin_for_instance_norm_is_refused_in_a_compatible_engine(flag):
    gpus.configure(gpus.simulated(tensorrt="8.6.1"))
    assert "plugin_instance_norm" in cli("trtexec", f"--onnx={models.relu()}", "--pi", flag, *BRIEF, status=2).stderr


@pytest.mark.extended
@pytest.mark.parametrize(
    ("controls", "bits"),
    [("in_memory:deny", "10"), ("in_memory:allow,temporary:deny", "01"), ("temporary:deny,in_memory:deny", "00")],
)
def test_tempfile_controls_reach_the_runtime_before_it_loads(controls, bits):
    run, _ = told(f"--onnx={models.relu()} --tempfileControls={controls}")
    assert re.findall("tempfile controls (.*)", cli("logs", run["id"]).stdout) == [bits]


def test_a_file_may_have_a_colon_in_its_path_if_the_inputs_name_is_quoted():
    inputs = flags.parse(["--onnx=m", "--loadInputs='x:0':at-12:30/x.bin,y:0:y.bin"]).spec["inputs"]
    assert inputs == {"x:0": {"file": "at-12:30/x.bin"}, "y:0": {"file": "y.bin"}}


def test_preview_features_get_tensorrts_names():
    given = "+profileSharing0806,-aliasedPluginIO1003,+runtimeActivationResize"
    assert flags.parse(["--onnx=m", f"--preview={given}"]).spec["options"]["preview_features"] == {
        "profile_sharing_0806": True,
        "aliased_plugin_io_10_03": False,
        "runtime_activation_resize_10_10": True,
    }


@pytest.mark.extended
def test_a_dla_gets_trtexecs_defaults():
    run, built = told(f"--onnx={models.relu()} --useDLACore=1", gpus="Orin")
    assert run["conditions"]["build"]["precision"] == ["fp16"]  # which sets the limits on its outputs
    assert (run["device"], built["flags"]) == (
        "local/dla:1",
        ["DIRECT_IO", "FP16", "PREFER_PRECISION_CONSTRAINTS", "TF32"],
    )


@pytest.mark.extended
def test_profiles_and_tensors_are_printed_and_written():
    gpus.configure(gpus.simulated())
    wishes = "--profile=0 --optShapes=x:1x8 --profile=1 --optShapes=x:4x8 --useProfile=1 --dumpOptimizationProfile"
    wishes += " --dumpRawBindingsToFile --saveDebugTensors=active:a.raw --allocationStrategy=runtime"
    log = cli("trtexec", f"--onnx={models.dense()}", *BRIEF, *wishes.split()).stdout
    x, y = (np.fromfile(f"{each}.4.8.fp32.raw", "f4").reshape(4, 8) for each in ("x.input", "y.output"))
    np.testing.assert_allclose(np.fromfile("a.raw", "f4").reshape(4, 8), np.maximum(x @ models.dense_weights(), 0))
    np.testing.assert_allclose(y.ravel(), np.tanh(np.fromfile("a.raw", "f4")), atol=1e-6)
    assert "4x8" in log and cli_json("show", "last")["runs"][0]["metrics"]["context_memory_mib"]["value"] == 0.5


def test_the_manual_gives_the_reason_for_each_refusal():
    assert set(re.findall(r"--(\w+)", (ROOT / "docs/trtexec.md").read_text())) >= set(known.REFUSED)


def test_the_help_lists_every_flag():
    taken = [*known.BARE, *known.VALUED, *known.SYNONYMS]
    assert set(re.findall(r"--(\w+)", trtexec.__doc__)) == set(taken)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--timeRefit", "does not take trtexec's --timeRefit; benchfleet does not refit"),
        ("--batch=8", "--batch; implicit batch is gone"),
        ("--warmup=5", "did you mean --warmUp"),
        ("--fp16=1", "takes no value"),
        ("--shapes x:1", "needs a value"),
        ("m.onnx", "is no flag"),
        ("--shapes=1x3", "expected NAME:VALUE"),
        ("--duration=-1", "from 0"),
        ("--percentile=101", "from 0 to 100"),
        ("--avgRuns=0", "from 1"),
        ("--iterations=1.5", "whole number"),
        ("--useCudaGraph --noCudaGraph", "contradict"),
        ("--streams=1 --infStreams=2", "twice"),
        ("--memPoolSize=heap:1", "is not one of workspace"),
        ("--sparsity=force", "never alters weights"),
        ("--tacticSources=CUDNN", r"needs a \+ or a -"),
        ("--threads --streams=2", "one thread serves all streams"),
        ("--profile=1", "numbered from 0"),
        ("--int8 --calib=c --calibProfile=1", "no such --profile"),
        ("--int8 --calib=c --minShapesCalib=x:1", "need --optShapesCalib"),
        ("--tempfileControls=on_disk:deny", "expected in_memory or temporary"),
    ],
)
def test_other_flags_are_refused_by_name(arguments, cause):
    with pytest.raises(BadInput, match=cause):
        flags.parse(["--onnx=m", *arguments.split()])
