"""TensorRT on the hosts that users have: drivers, DLAs, layouts and kept files. All on stand-ins."""

import platform
import re
import shlex
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from test_tensorrt import BRIEF, BUILT, built, connect

import benchfleet
import gpus
import models
from benchfleet.analysis.diff_values import precision
from benchfleet.engines.sources import FileResolver
from benchfleet.formats import onnx_model
from benchfleet.results import Device
from benchfleet.server.scheduling import placement
from benchfleet.spec import document, plan
from benchfleet_runner.cuda.driver import fault
from gpus import codes, failure, succeeded
from helpers import ROOT, journal_of, raises
from models import T, graph, node, port

extended = pytest.mark.extended
ON_DLA = BRIEF | {"on": "*/dla:0", "options.precision": "fp16", "options.gpu_fallback": True}


def with_wheels(*names, **variables):
    """An environment in which pip has installed these."""
    for name in names:
        folder = Path("wheels", f"{name.replace('-', '_')}-1.dist-info")
        folder.mkdir(parents=True)
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    gpus.configure(gpus.simulated(**variables).replace(gpus.STANDINS, f"{gpus.STANDINS}:{Path('wheels').resolve()}"))


def with_torch(built_for, **variables):
    """As much of torch as its probe reads."""
    Path("wheels/torch").mkdir(parents=True)
    Path("wheels/torch/__init__.py").touch()
    Path("wheels/torch/version.py").write_text(f"__version__ = '2.13.0'\ncuda = '{built_for}'\n")
    with_wheels(**variables)


def engines_on_gpu(devices):
    return {engine for each in devices if "cuda" in each.name for engine in each.engines}


@extended
@pytest.mark.parametrize(
    ("host", "wheels", "remedy"),
    [
        ({}, ["tensorrt", "tensorrt_cu13"], "uninstall -y tensorrt tensorrt-cu13 && PIP install tensorrt-cu12"),
        ({"gpus": "Orin"}, ["tensorrt-cu13"], "PIP uninstall -y tensorrt-cu13"),
        ({"tensorrt_cuda": 12, "bindings": "13.5.1"}, ["tensorrt-cu12"], "PIP install 'cuda-bindings==12.*'"),
        ({}, [], "cannot start on this driver: CUDA initialization failure"),
    ],
)
def test_a_gpu_that_cannot_work_is_not_offered_and_doctor_gives_the_remedy(client, host, wheels, remedy):
    with_wheels(*wheels, **{"cuda": 12060, "tensorrt_cuda": 13, "pycuda": "absent", **host})
    assert "tensorrt" not in engines_on_gpu(client.devices())
    health = client.doctor()
    assert health.ok
    said = "\n".join(f"{each.message} {each.remedy}" for device in health.devices for each in device.findings)
    assert remedy.replace("PIP", f"{shlex.quote(sys.executable)} -m pip") in said


@extended
@pytest.mark.parametrize(("built_for", "driver", "has_command"), [("13.0", 12060, True), ("12.8", 11080, False)])
def test_a_torch_for_a_newer_driver_gets_no_gpu_and_its_note_gives_the_remedy(client, built_for, driver, has_command):
    with_torch(built_for, cuda=driver)
    devices = client.devices()
    assert "torch" not in engines_on_gpu(devices)
    said = "\n".join(line for each in devices for line in [*each.notes, *each.problems])
    assert f"torch 2.13.0 is for CUDA {built_for[:2]}, and the driver has" in said
    command = f"{shlex.quote(sys.executable)} -m pip install 'torch<2.11'"
    assert (command in said) == (has_command and platform.machine() == "x86_64")


@extended
@pytest.mark.parametrize("driver", [12060, 13000])
def test_a_torch_for_the_drivers_major_version_or_an_older_one_gets_the_gpu(client, driver):
    with_torch("12.8", cuda=driver)
    assert "torch" in engines_on_gpu(client.devices())


@extended
def test_pycuda_serves_where_the_bindings_do_not_suit_the_driver():
    with connect(cuda=12060, bindings="13.5.1") as client:
        assert succeeded(client.run(models.relu(), BRIEF)).conditions["driver"] == "pycuda"
        assert "is for CUDA 13" in failure(client.run(models.relu(), BRIEF | {"options.driver": "cuda-bindings"}))


@extended
def test_slices_of_one_card_are_told_apart():
    with connect(gpus="A100,A100", mig=1) as client:
        ids = {each.facts["gpu_uuid"] for each in client.devices("kind=cuda")}
    assert len(ids) == 2
    assert all(each.startswith("MIG-") for each in ids)


@extended
def test_a_gpus_work_is_never_a_dlas():
    product = graph([node("MatMul", ["x", "x"], ["y"])], [port("x", shape=[2, 2])], [port("y")])
    with connect(gpus="Orin") as client:
        assert "no layer of the engine runs on the DLA" in failure(client.run(models.save(product), ON_DLA))
        mixed = succeeded(client.run(models.dense(), ON_DLA))
        assert any("The GPU ran 1 of the engine's layers, such as matmul" in each.message for each in mixed.warnings)
        for built_on, run_on, cause in ("cuda", "dla", "would be the GPU's"), ("dla", "cuda", "built for a DLA"):
            values = BRIEF | {"on": f"*/{built_on}:0", "options.precision": "fp16", "options.keep_engine": True}
            run = succeeded(client.run(models.relu(), values))
            Path("m.engine").write_bytes(journal_of(client, run.id).file("engine"))
            assert "layers_on_gpu" not in codes(run)
            assert cause in failure(client.run("m.engine", BUILT | {"on": f"*/{run_on}:0"}))


@extended
@pytest.mark.parametrize("version", ["8.5.2", "11.4.1"])
def test_doctor_passes_a_dla_by_work_that_ran_on_it(client, version):
    gpus.configure(gpus.simulated(tensorrt=version, gpus="Orin"))
    health = client.doctor()
    dlas = [each.findings for each in health.devices if "dla" in each.name]
    assert len(dlas) == 2
    assert [each for own in dlas for each in own if each.level == "failure"] == []
    assert health.ok


@extended
@pytest.mark.parametrize("version", ["8.6.1", "10.16.1"])
def test_an_input_that_gives_a_shape_is_never_noise(version):
    ports = [port("x", shape=[1, 1]), port("to", T.INT64, [2])]
    model = models.save(graph([node("Expand", ["x", "to"], ["y"])], ports, [port("y")]))
    with connect(version) as client:
        run = succeeded(client.run(model, BRIEF))
        assert client.tensors(run.id)["y"].shape == (1, 1)
        assert "dim_defaulted" in codes(run)
        given = {"inputs.to.shape": "3x5", "options.max_shapes.to": "8x8", "options.keep_engine": True}
        run = succeeded(client.run(model, BRIEF | given | {"timing.streams": 2}))
        assert client.tensors(run.id)["y"].shape == (3, 5)
        assert "dim_defaulted" not in codes(run)
        Path("m.engine").write_bytes(journal_of(client, run.id).file("engine"))
        run, bare = (client.run("m.engine", BUILT | values) for values in ({"inputs.to.shape": "4x6"}, {}))
        assert client.tensors(succeeded(run).id)["y"].shape == (4, 6)
        if version == "8.6.1":
            assert "pass --shape to=" in failure(bare)
        else:
            assert client.tensors(succeeded(bare).id)["y"].shape == (3, 5)
        assert "outside its profile" in failure(client.run("m.engine", BUILT | {"inputs.to.shape": "9x9"}))


@extended
def test_the_builders_memory_is_not_the_runs():
    with connect(builder_mib=300) as client:
        first, second = succeeded(client.run(models.relu(), BRIEF | {"repeats": 2}))
    assert not first.conditions["engine_cached"]
    assert abs(first.metrics["peak_memory_mib"].value - second.metrics["peak_memory_mib"].value) < 100


@extended
def test_an_error_that_the_bindings_raise_has_the_loggers_reason():
    with connect("8.6.1") as client:
        run = succeeded(client.run(models.dense(), BRIEF | {"options.keep_engine": True}))
        Path("m.engine").write_bytes(journal_of(client, run.id).file("engine"))
        said = failure(client.run("m.engine", BUILT | {"timing.streams": 2}))
    assert "each stream needs its own" in said
    assert "is in use" in said


def test_tensorrts_word_for_a_full_gpu_is_known():
    assert "ran out of memory" in str(fault("building failed", "Error Code 2: OutOfMemory (no further information)"))


@extended
def test_files_from_elsewhere_do_not_fail_a_run():
    Path("timings").write_bytes(b"of another GPU")
    with connect(inspector='{"Layers": ["a\\q') as client:
        run = succeeded(
            client.run(models.relu(), BRIEF | {"options.timing_cache": "timings", "options.keep_engine": True})
        )
        assert codes(run) >= {"timing_cache_ignored", "layers_unknown"}
        metadata, engine = b'{"task": "detect"}', journal_of(client, run.id).file("engine")
        Path("yolo.engine").write_bytes(len(metadata).to_bytes(4, "little") + metadata + engine)
        succeeded(client.run("yolo.engine", BUILT))


@extended
@pytest.mark.parametrize(
    ("given", "taken"), [("fp16:chw4", "fp16:hwc8"), ("fp16:hwc8", "fp32:chw4"), ("fp16:chw", "fp32:chw")]
)
def test_inputs_and_outputs_may_have_other_types_and_layouts(given, taken):
    model = models.save(
        graph([node("Neg", ["x"], ["y"])], [port("x", shape=[2, 5, 3, 2])], [port("y", shape=[2, 5, 3, 2])])
    )
    np.save("x.npy", x := np.arange(60, dtype=np.float32).reshape(2, 5, 3, 2))
    values = {"options.input_formats": given, "options.output_formats": taken, "inputs.x.file": "x.npy"}
    with connect() as client:
        y = client.tensors(succeeded(client.run(model, BRIEF | values | {"options.precision": "fp16"})).id)["y"]
    assert y.dtype.itemsize == (2 if "fp16" in taken else 4)
    assert np.array_equal(y, -x)


def with_weights(*types):
    """Adds to its input a quantised weight of each type."""
    nodes = [node("DequantizeLinear", [f"q{each}", "scale"], [f"w{each}"]) for each in types]
    nodes.append(node("Sum", ["x", *(f"w{each}" for each in types)], ["y"]))
    made = graph(nodes, [port("x", shape=[4])], [port("y")], scale=np.float32(0.5))
    made.initializer.extend(onnx.helper.make_tensor(f"q{each}", each, [4], [0, 1, 2, 4]) for each in types)
    return models.save(made, opset=23)


@extended
@pytest.mark.parametrize(("dtype", "name", "too_old"), [(T.INT4, "int4", "8.6.1"), (T.FLOAT4E2M1, "fp4", "10.3.0")])
def test_four_bit_weights_get_their_flag_and_the_widest_tolerance(dtype, name, too_old):
    with connect() as client:
        run = succeeded(client.run(with_weights(dtype), BRIEF))
        assert built(client, run)["flags"] == [name.upper(), "TF32"]
    assert (run.conditions["model_precision"], precision(run)) == (name, "int8")
    with connect(too_old) as client:
        assert re.search(f"{name} needs? TensorRT 10", failure(client.run("model.onnx", BRIEF)))


def test_a_quantiser_without_a_zero_point_has_the_type_that_it_names():
    nodes = [
        node("QuantizeLinear", ["x", "scale"], ["q"], output_dtype=T.FLOAT4E2M1),
        node("DequantizeLinear", ["q", "scale"], ["y"]),
    ]
    model = models.save(graph(nodes, [port("x", shape=[4])], [port("y")], scale=np.float32(0.5)), opset=23)
    assert onnx_model.declare(Path(model)).precisions == ["fp4"]


@extended
def test_int8_with_fp8_needs_strong_typing_and_says_so():
    model = with_weights(T.INT8, T.FLOAT8E4M3FN)
    with connect() as client:
        assert "set options.strongly_typed" in failure(client.run(model, BRIEF))
        run = succeeded(client.run(model, BRIEF | {"options.strongly_typed": True}))
        assert built(client, run)["flags"] == ["TF32"]


@extended
def test_a_gpu_that_the_host_cannot_feed_is_named():
    values = BRIEF | {"timing.iterations": 30}
    with connect(call_ns=200_000) as client:
        (warning,) = [
            each for each in succeeded(client.run(models.relu(), values)).warnings if each.code == "host_bound"
        ]
        assert "host_bound" not in codes(succeeded(client.run(models.relu(), values | {"timing.idle": "1ms"})))
    # Each query takes the host 17 calls, or 3.4 ms. Its phases take 1 ms, and up to 5 calls that fall inside them.
    assert 41 <= int(re.search(r"idle for (\d+)%", warning.message)[1]) <= 70
    assert "timing.cuda_graph" in warning.message
    with connect() as client:
        assert "host_bound" not in codes(succeeded(client.run(models.relu(), values)))


def test_an_agent_that_would_pass_over_an_option_is_not_given_it(tmp_path):
    def placed(device, **options):
        spec = document.read(models.dense(), {"engine": "tensorrt", "on": "all", "options": options})
        return placement.place(
            plan.make_plan(spec, FileResolver(tmp_path, tmp_path, tmp_path)), [device], lambda: "0" * 16
        )

    old = Device("old/cuda:0", "idle", {"tensorrt": {"default": "10.3"}}, {}, {"kind": "cuda"})
    assert placed(old, precision="fp16")
    assert placed(replace(old, features=["tensorrt_options"]), aux_streams=0)
    with raises("no_device", benchfleet.LabError) as caught:
        placed(old, aux_streams=0)
    assert re.search("old/cuda:0.* too old.*tensorrt_options", str(caught.value))


@extended
def test_the_example_for_nvidias_own_trtexec_works_with_flags_that_11_has(client, samples):
    """The stand-in replays a real log."""
    Path("trtexec").write_text(f"""#!{sys.executable}
import argparse, pathlib
parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--onnx", type=open, required=True)
parser.add_argument("--exportTimes", type=pathlib.Path)
parser.parse_args().exportTimes.write_text("[]")
print(pathlib.Path({str(log := samples / "trtexec/logs/v10.16.1_build_and_run.log")!r}).read_text())
""")
    Path("trtexec").chmod(0o755)
    models.relu("model.onnx")
    shutil.copy(ROOT / "examples/trtexec.toml", ".")
    gpus.configure(gpus.simulated(), f'[programs]\ntrtexec = "{Path("trtexec").absolute()}"')
    run, imported = gpus.succeeded(client.run("trtexec.toml")), gpus.succeeded(client.import_results(log))
    assert run.device == "local/cuda:0"
    assert run.summary == imported.summary
