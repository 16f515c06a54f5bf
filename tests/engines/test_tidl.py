"""The TIDL engine on the stand-in for an AM57x."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import benchfleet
import boards
import gpus
import models
from benchfleet.report.jobs import job_view
from benchfleet.report.text import render
from benchfleet_agent.sensors import host
from gpus import codes, failure, succeeded
from helpers import QUICK, ROOT, needed, raises

SPLIT = "layerIndex2LayerGroupId = { {5, 2} }"


def board(**variables):
    gpus.configure(boards.am57x(**variables))
    return benchfleet.connect()


def test_cores_pipelines_and_their_figures():
    """The stand-in takes 100 ms on an EVE and 300 ms on a DSP; the last of five layers is a fifth of that."""
    expected = {  # frames a second, the host's and the device's milliseconds on each core
        "default": ({}, 1000 / 101, {"EVE0": (101, 100)}),
        "four": ({"eves": "all"}, 4000 / 101, {f"EVE{at}": (101, 100) for at in range(4)}),
        "dsp": ({"dsps": 1}, 1000 / 301, {"DSP0": (301, 300)}),
        "both": ({"eves": 1, "dsps": 1}, 2000 / 301, {"EVE0": (None, 100), "DSP0": (301, 300)}),
        "double": ({"double_buffer": True}, 10, {"EVE0": (200, None)}),
        "pipeline": ({"dsp_layers": 5, "double_buffer": False}, 1000 / 141, {"EVE0+DSP0": (141, 140)}),
        "overlap": ({"dsp_layers": "5"}, 1000 / 80, {"EVE0+DSP0": (160, None)}),
        "shared": (
            {"dsp_layers": [5], "eves": 2, "double_buffer": False},
            None,
            {"EVE0+DSP0": (None, None), "EVE1+DSP0": (None, None)},
        ),
    }
    cases = [{"case": name, "options": options} for name, (options, _, _) in expected.items()]
    with board(TIDL_NETWORK_HEAP_SIZE_EVE=1) as client:
        runs = succeeded(client.run({"model": boards.model(), "case": cases}))
        trace, outputs = client.trace(runs[1].id), client.tensors(runs[1].id)["output"]
    for run, (_, rate, cores) in zip(runs, expected.values(), strict=True):
        summary = run.summary
        assert rate is None or summary.samples_per_s == summary.throughput_qps == pytest.approx(rate, rel=1e-3), (
            run.case
        )
        assert list(summary.cores) == list(cores), run.case
        assert codes(run) == {
            "few_iterations",
            *["unlike_cores"] * (run.case == "both"),
        }, run.case
        for core, (host_ms, device_ms) in zip(summary.cores.values(), cores.values(), strict=True):
            assert host_ms is None or core.latency_ms.median == pytest.approx(host_ms), run.case
            assert (core.compute_ms and core.compute_ms.median) == pytest.approx(device_ms), run.case
            assert core.throughput_qps == pytest.approx(summary.throughput_qps / len(cores))
    assert runs[4].summary.compute_ms is runs[4].summary.total_compute_s is None
    assert trace.cores[:5].tolist() == ["EVE0", "EVE1", "EVE2", "EVE3", "EVE0"]
    assert list(trace.start_ns) == [
        "host",
        "compute",
    ]
    assert outputs.reshape(3, 10).argmax(1).tolist() == [sum(frame) % 10 for frame in boards.frames()]
    assert [run.conditions["network_heap"] >> 20 for run in runs[:2]] == [64, 36]  # four of 64 MiB would not fit


def test_the_defaults_follow_the_board_and_the_configuration():
    with board(eves=0, dsps=1) as client:
        assert list(succeeded(client.run(boards.model(SPLIT))).summary.cores) == ["DSP0"]
        assert "this board has 0 EVEs and 1 DSPs" in failure(client.run(boards.model(), {"options.eves": 1}))
    with board() as client:
        whole, piped = succeeded(client.run(boards.model(SPLIT), sweep={"options.dsps": [0, 1]}))
        assert (whole.summary.compute_ms.median, list(piped.summary.cores)) == (100, ["EVE0+DSP0"])
        assert "groups_unused" in codes(whole)
        assert (whole.conditions["dsp_layers"], piped.conditions["dsp_layers"]) == (
            [],
            [5],
        )
        assert "needs an EVE and a DSP" in failure(
            client.run(boards.model(), {"options.dsp_layers": 5, "options.dsps": 0})
        )
        run = succeeded(client.run(boards.model(), {"options.eves": 4, "timing.iterations": 10, "timing.warmup": "0"}))
        assert (run.summary.iterations, run.summary.warmup_iterations) == (10, 0)
        assert "partial_round" in codes(run)
        assert "EVE3" in render(job_view(client.show("last")))
        for format, text in ("csv", "cores.EVE3.latency_ms.median"), ("trtexec-log", "Latency: min = 101 ms"):
            client.export("last", format, "exported")
            assert text in Path("exported").read_text()
    with board(eves=0, dsps=0) as client, raises("no_device", benchfleet.LabError) as caught:
        client.run(boards.model())
    assert "neither an EVE nor a DSP" in str(caught.value)


def test_pauses_and_partial_rounds_give_no_false_figures():
    cases = [
        {"options": {"eves": 4}, "timing": {"idle": "200ms"}},
        {"options": {"eves": 4, "dsps": 2}, "timing": {"iterations": 4}},
        {"timing": {"iterations": 2, "warmup": "0"}},
    ]
    with board() as client:
        paused, partial, short = succeeded(client.run({"model": boards.model(), "case": cases}))
    assert (paused.summary.latency_ms.max, paused.summary.throughput_qps) == pytest.approx((101, 4 / 0.304), rel=0.07)
    assert partial.summary.throughput_qps == pytest.approx(4 / 0.104)
    assert "frames_left" in codes(short)


@pytest.mark.extended
def test_an_agent_that_is_not_root_says_so_and_keeps_its_other_engines():
    with board(probe_fault="root") as client:
        with raises("no_device", benchfleet.LabError) as caught:
            client.run(boards.model())
        assert re.search(r"be root.*/dev/mem", str(caught.value))
        succeeded(client.run(models.relu(), QUICK))
    with board(cmem=64) as client:
        assert "the dump pass must hold every layer" in failure(client.run(boards.model("enableTrace = true")))
        succeeded(client.run(boards.model("enableTrace = true"), {"collect.layers": False}))


def assert_dumps_intact(client, run):
    tensors, frame = client.tensors(run.id), boards.frames()[0]
    assert list(tensors) == ["batchnorm_1", "slice_2", "slice_3", "concat_5", "innerproduct_6", "softmax_7", "output"]
    for name, id, dtype, shape in ("batchnorm_1", 1, np.int8, (3, 4, 6)), ("slice_3", 3, np.uint8, (2, 4, 6)):
        integers = np.frombuffer(boards.layer_bytes(frame, id, np.prod(shape)), dtype).reshape(shape)
        np.testing.assert_array_equal(tensors[name], (integers * (256 / (64 * id))).astype(np.float32), strict=True)
    assert tensors["batchnorm_1"].min() < 0
    assert tensors["softmax_7"].sum() == 1


def test_dumps_have_shape_sign_and_scale_and_keep_tis_names():
    with board() as client:
        run = succeeded(client.run(boards.model(SPLIT + "\nenableTrace = true"), {"options.eves": 4}))
        assert_dumps_intact(client, run)
        assert run.conditions["dump_core"] == "EVE0"
        assert codes(run) <= {"few_iterations"}
        run = succeeded(client.run(boards.model(), {"collect.layers": ["2", "soft*"]}))
        assert list(client.tensors(run.id)) == ["slice_2", "slice_3", "softmax_7", "output"]
        client.export("last", "raw", "raw")
        client.export("last", "npz", "all.npz")
    assert Path("raw/trace_dump_3_6x4.bin").read_bytes() == boards.layer_bytes(boards.frames()[0], 3, 48)
    assert Path("raw/trace_dump_3_6x4.info").read_text().startswith("dataQ: 192\n")
    described = json.loads(Path("raw/index.json").read_text())[1]
    assert (described["dtype"], described["shape"], described["scale"]) == ("uint8", [2, 4, 6], 256 / 192)
    assert np.load("all.npz")["softmax_7"].max() == 1


def test_what_is_not_known_of_a_dump_is_not_made_up():
    with board(version="01.02.02") as client:
        assert "the format of TIDL 1.3, and this board has 01.02.02" in failure(client.run(boards.model()))
        run = succeeded(client.run(boards.model(old=True), {"collect.layers": True}))
        assert "scale_unknown" in codes(run)
        assert client.tensors(run.id)["batchnorm_1"].dtype == np.int8
    with board(fault="numbers") as client:
        run = succeeded(client.run(boards.model(), {"collect.layers": True}))
        assert {"dumps_unmatched", "layers_missing"} <= codes(run)
        assert client.tensors(run.id)["trace_dump_103_6x4"].shape == (2, 4, 6)


PIPELINE = {"options.dsp_layers": 5}
FAULTS = [
    ("", {"options.network_heap": "19MiB"}, "job", 'at least 20061184 bytes; set options.network_heap = "20061184B"'),
    ("", {"options.param_heap": "1KiB"}, "job", "a heap is too small"),
    (
        "",
        {"options.network_heap": "64MiB", "options.eves": 4},
        "job",
        "need 265 MiB of shared memory, and this board has 160",
    ),
    ("frame", {}, "job", "a frame failed on the device"),
    ("frame", PIPELINE, "job", "a frame failed on the device"),
    ("init", {}, "job", "cannot set the network up"),
    ("headers", {}, "lab", "install both from one SDK"),
    ("gone", {}, "lab", "no longer finds an EVE"),
    ("size", {}, "job", "cannot read the network's format"),
    ("cmem", {}, "job", "shared memory ran out"),
    ("abort", {}, "job", "TIDL aborted: the runner exited with status 6 in the load pass; its last output:"),
    ("segfault", {}, "job", "TIDL crashed: the runner was killed by SIGSEGV in the timing pass"),
    ("opencl", {}, "lab", "an OpenCL call failed with CL_OUT_OF_RESOURCES"),
    ("daemon", {}, "lab", "systemctl start ti-mct-daemon"),
    ("root", {}, "lab", "run the agent as root"),
    ("dsp", {}, "lab", "a DSP has crashed"),
    ("hang", PIPELINE | {"timing.timeout": "1s", "timing.build_timeout": "1m"}, "job", "met its time limit of 1 s"),
    ("config", {}, "job", "refuses the configuration"),
    ("silent", {"collect.layers": True}, "job", "wrote no layer dumps"),
]


@pytest.mark.extended
@pytest.mark.parametrize(("fault", "values", "whose", "message"), FAULTS)
def test_each_failure_has_a_clear_message_the_right_blame_and_leaves_the_heaps_clean(fault, values, whose, message):
    with board(python=needed("BENCHFLEET_PYTHON35"), fault=fault) as client:
        job = client.run(boards.model(), values)
    assert message in failure(job, whose)
    assert job.runs[0].attempts == (3 if whose == "lab" else 1)
    assert Path("heap").read_text() == ""


def test_shared_memory_that_the_dead_hold_is_freed_and_that_the_living_hold_is_the_labs_fault():
    with board() as client:
        Path("heap").write_text(f"999999999 {150 << 20}\n")
        succeeded(client.run(boards.model()))
        Path("heap").write_text(f"{os.getpid()} {150 << 20}\n")
        assert "only 10 are free" in failure(client.run(boards.model()), "lab")
    Path("heap").unlink()
    with board(cmem_told="no") as client:
        assert "shared memory ran out" in failure(client.run(boards.model(), {"options.eves": 4}))


def test_a_boards_temperature_is_recorded():
    Path("sys/class/thermal/thermal_zone0").mkdir(parents=True)
    Path("sys/class/thermal/thermal_zone0/temp").write_text("61400\n")
    assert host.telemetry("sys") == {"temperature_c": 61.4}


@pytest.mark.extended
def test_doctor_runs_tis_example_where_the_board_has_it():
    def verdict(status=0):
        with benchfleet.connect() as client:
            health = client.doctor()
        assert health.exit_status == status
        devices = {each.name: each.findings for each in health.devices}
        return next((each.level, each.message) for each in devices["local/tidl"] if each.check == "engine")

    gpus.configure(boards.am57x(python=needed("BENCHFLEET_PYTHON35"), TIDL_EXAMPLES=Path.cwd()))
    assert verdict()[0] == "warning"
    layers = [("Data", [], [(0, 0, 3, 224, 224)]), ("SoftMax", [0], [(1, 0, 1, 1, 1000)]), ("Data", [1], [])]
    for name, content in {
        "config/tidl_models/tidl_net_imagenet_jacintonet11v2.bin": boards.network(layers),
        "config/tidl_models/tidl_param_imagenet_jacintonet11v2.bin": b"weights",
        "input/preproc_0_224x224.y": bytes(3 * 224 * 224),
        "reference/j11_v2_ref.bin": b"\xff" + bytes(999),
    }.items():
        (path := Path("test/testvecs", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    assert verdict() == ("ok", "tidl in default on tidl (01.05.01) gave the known output")
    path.write_bytes(bytes(1000))
    assert "does not give its known output" in verdict(6)[1]


@pytest.mark.extended
def test_a_fleet_with_python_35_and_the_check_of_what_is_inferred(lab):
    admin = lab.serve()
    lab.agent("bbai", config=boards.am57x(python=needed("BENCHFLEET_PYTHON35")))
    lab.agent("odd", config=boards.am57x(python=needed("BENCHFLEET_PYTHON35"), fault="numbers"))
    one, four = succeeded(
        admin.run(boards.model(), {"on": "bbai", "collect.layers": True}, sweep={"options.eves": [1, 4]})
    )
    assert (one.device, one.conditions["python"][:4], admin.devices("bbai/tidl")[0].facts["eves"]) == (
        "bbai/tidl",
        "3.5.",
        "4",
    )
    assert four.summary.throughput_qps / one.summary.throughput_qps == pytest.approx(4, rel=0.01)
    assert_dumps_intact(admin, four)

    good, bad = (
        subprocess.run(
            [sys.executable, ROOT / "deploy/check_board.py", boards.model(), name], capture_output=True, text=True
        )
        for name in ("bbai", "odd")
    )
    assert "NO  " not in good.stdout.replace("NO   The board's temperature", ""), good.stderr
    assert good.stdout.count("yes  ") >= 7, good.stderr
    assert bad.returncode == 1
    assert "NO   A dump's number" in bad.stdout
    lab.assert_sound()


@pytest.mark.extended
@pytest.mark.parametrize(("architecture", "qemu"), [("armhf", "qemu-arm-static"), ("arm64", "qemu-aarch64-static")])
def test_the_archive_joins_a_fleet_from_any_folder_and_runs_the_boards_own_python(lab, architecture, qemu):
    archive = Path(needed("BENCHFLEET_ARCHIVES"), f"benchfleet-agent-{architecture}.tar.gz")
    assert archive.stat().st_size <= 40e6
    Path("some where").mkdir()
    subprocess.run(["tar", "xzf", archive, "-C", "some where"], check=True)
    (folder,) = Path("some where").absolute().iterdir()
    # What a board's kernel does by itself. An empty root shows that the archive needs nothing of the system's.
    loader = (folder / "lib/ld.so").rename(folder / "lib/real-ld.so")
    (folder / "lib/ld.so").write_text(f'#!/bin/sh\nexec {qemu} -L /nonexistent "{loader}" "$@"\n')
    (folder / "lib/ld.so").chmod(0o755)

    admin, old = lab.serve(), Path(needed("BENCHFLEET_PYTHON35")).parent
    lab.agent(
        "board",
        config=boards.am57x(python=None),
        program=folder / "benchfleet-agent",
        PATH=f"{old}:{os.environ['PATH']}",
    )
    run = succeeded(admin.run(boards.model(), {"on": "board", "collect.layers": True}))
    assert run.conditions["python"][:4] == "3.5."
    assert run.conditions["arch"] == {"armhf": "armv7l", "arm64": "aarch64"}[architecture]
    assert_dumps_intact(admin, run)
    lab.assert_sound()
