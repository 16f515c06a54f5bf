"""`benchfleet trtexec`, on the stand-ins for TensorRT and the driver."""

import re
from pathlib import Path

import numpy as np
import pytest

import gpus
import models
from benchfleet import BadInput
from benchfleet.cli.trtexec import trtexec
from benchfleet.formats.trtexec import flags
from helpers import cli, cli_json, strict_json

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


def test_the_help_lists_every_flag():
    taken = [*flags.SWITCHES, *flags.PRECISIONS, *flags.PRINTED, *flags.ALWAYS_SO, *flags.VALUED, *flags.OLDER]
    assert set(re.findall(r"--(\w+)", trtexec.__doc__)) == set(taken)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--refit", "does not take trtexec's --refit"),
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
        ("--memPoolSize=dlaSRAM:1", "only the workspace"),
        ("--sparsity=force", "never alters weights"),
        ("--allowGPUFallback", "without --useDLACore"),
        ("--buildOnly --exportTimes=t", "no effect with --skipInference"),
        ("--loadEngine=e", "either --onnx"),
    ],
)
def test_other_flags_are_refused_by_name(arguments, cause):
    with pytest.raises(BadInput, match=cause):
        flags.parse(["--onnx=m", *arguments.split()])
