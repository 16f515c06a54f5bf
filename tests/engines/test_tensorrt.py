"""The TensorRT engine from spec to result: on stand-ins for each version and, with `make gpu`, on the real one."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import benchfleet
import gpus
import models
from gpus import codes, failure, succeeded
from helpers import journal_of, raises
from models import T, graph, node, port

BRIEF = {"engine": "tensorrt", "timing.warmup": "0", "timing.iterations": 4}
BUILT = {"timing.warmup": "0", "timing.iterations": 4}
REAL = pytest.param("real", marks=pytest.mark.gpu)


def connect(version="10.16.1", config="", **variables):
    if version == "real":
        gpus.real("tensorrt")
    else:
        gpus.configure(config, gpus.simulated(tensorrt=version, **variables))
    return benchfleet.connect()


def finest(version):
    """The options for this version's most exact products, and the error that those leave. RTX has only TF32."""
    if version == "real" and gpus.real("tensorrt").startswith("rtx"):
        return {}, 5e-3
    return {"options.tf32": False}, 1e-4


def built(client, run):
    """What the stand-in's builder was told."""
    return json.loads(re.search("stand-in built (.*)", client.logs(run.id))[1])


def dense_values(x):
    active = np.maximum(x @ models.dense_weights(), 0)
    return {"product": x @ models.dense_weights(), "active": active, "y": np.tanh(active)}


@pytest.mark.parametrize("version", ["8.5.2", "11.4.0", REAL])
def test_a_model_is_built_timed_profiled_and_dumped(version):
    exact, atol = finest(version)
    asked = {"dims.batch": 4, "timing.streams": 2, "collect.profile": True, "collect.layers": True}
    with connect(version) as client:
        run = succeeded(client.run(models.dense(), BRIEF | asked | exact))
        tensors, expected = client.tensors(run.id), dense_values(client.inputs(run.id)["x"])
        assert list(tensors) == list(expected)
        for name, values in expected.items():
            np.testing.assert_allclose(tensors[name], values, atol=atol)
    assert (run.device, run.summary.iterations, run.conditions["timing"]["streams"]) == ("local/cuda:0", 4, 2)
    assert run.summary.samples_per_s == 4 * run.summary.throughput_qps
    assert run.summary.h2d_ms.min > 0
    assert {name for layer in run.profile for name in layer.nodes} >= {"matmul", "tanh"}
    assert all(layer.type and layer.mean_ms > 0 for layer in run.profile)
    assert "multiple_streams" in codes(run)
    assert run.metrics.keys() >= {"build_s", "load_s", "engine_size_mib", "context_memory_mib"}


@pytest.mark.parametrize("version", ["10.16.1", REAL])
@pytest.mark.extended
def test_an_engine_is_built_once_for_its_content_and_options(version, own_home):
    values = BRIEF | {"options.min_shapes.x": "1x8", "options.opt_shapes.x": "2x8", "options.max_shapes.x": "8x8"}
    with connect(version) as client:
        first, second = succeeded(client.run(models.dense(), values, sweep={"dims.batch": [1, 8]}))
        assert (first.conditions["engine_cached"], second.conditions["engine_cached"]) == (False, True)
        assert first.conditions["engine_sha256"] == second.conditions["engine_sha256"]
        assert "build_s" not in second.metrics
        assert client.tensors(second.id)["y"].shape == (8, 8)

        (cached,) = own_home.glob("*/cache/*.built")
        cached.write_bytes(cached.read_bytes()[:-1])
        cases = [{}, {"options": {"workspace": "64MiB"}}, {"model": models.dense("other.onnx", seed=1)}]
        runs = succeeded(client.run({"model": models.dense(), "case": cases}, values))
        assert [run.conditions["engine_cached"] for run in runs] == [False] * 3


@pytest.mark.extended
def test_an_upgrade_builds_anew_from_the_timing_cache_of_its_own():
    def build(model, version, **variables):
        with connect(version, **variables) as client:
            return built(client, succeeded(client.run(model, BRIEF | {"options.timing_cache": True})))["timings"]

    assert [build(models.dense(), "10.3.0"), build(models.relu(), "10.3.0")] == ["+", "++"]
    assert [build(models.dense(), "10.3.0", cuda=13010), build(models.dense(), "10.4.0")] == ["+", "+"]


@pytest.mark.parametrize("version", ["8.6.1", REAL])
@pytest.mark.extended
def test_graphs_and_both_back_ends_give_the_same_values(version):
    exact, atol = finest(version)
    cases = [{"timing": {"cuda_graph": True, "transfers": False}}, {"timing": {"cuda_graph": True}}]
    with connect(version) as client:
        job = client.run({"model": models.dense(), "case": [*cases, {"options": {"driver": "pycuda"}}]}, BRIEF | exact)
        for run in job.runs:
            if not (version == "real" and run.error and "not installed" in run.error.message):
                assert run.error is None
                np.testing.assert_allclose(
                    client.tensors(run.id)["y"], dense_values(client.inputs(run.id)["x"])["y"], atol=atol
                )
    assert version == "real" or [run.conditions["driver"] for run in job.runs] == ["cuda-bindings"] * 2 + ["pycuda"]


@pytest.mark.parametrize("version", ["8.6.1", REAL])
@pytest.mark.extended
def test_an_output_whose_shape_depends_on_the_data(version):
    if version == "real" and gpus.real("tensorrt").startswith("rtx"):
        pytest.skip("TensorRT-RTX has no NonZero")
    found = graph([node("NonZero", ["x"], ["y"])], [port("x", T.INT64, [32])], [port("y", T.INT64)])
    with connect(version) as client:
        run = succeeded(client.run(models.save(found), BRIEF))
        np.testing.assert_array_equal(client.tensors(run.id)["y"], np.nonzero(client.inputs(run.id)["x"]))
        assert "y depends on the data" in failure(client.run("model.onnx", BRIEF | {"timing.cuda_graph": True}))


@pytest.mark.parametrize("version", ["8.6.1", REAL])
@pytest.mark.extended
def test_an_input_that_gives_a_shape(version):
    shaped = graph(
        [node("Reshape", ["x", "to"], ["y"])], [port("x", shape=[12]), port("to", T.INT64, [2])], [port("y")]
    )
    np.save("to.npy", np.array([3, 4]))
    with connect(version) as client:
        run = succeeded(client.run(models.save(shaped), BRIEF | {"inputs.to.file": "to.npy"}))
        np.testing.assert_array_equal(client.tensors(run.id)["y"], client.inputs(run.id)["x"].reshape(3, 4))


@pytest.mark.parametrize("version", ["10.16.1", REAL])
@pytest.mark.extended
def test_a_built_engine_runs_with_the_inputs_that_it_declares(version):
    exact, atol = finest(version)
    x = np.random.RandomState(0).randn(3, 8).astype(np.float32)
    x.tofile("x.bin")
    Path("foreign.plan").write_bytes(b"no engine" * 9)
    with connect(version) as client:
        kept = {"options.keep_engine": True, "options.max_shapes.x": "4x8"}
        Path("m.engine").write_bytes(
            journal_of(client, succeeded(client.run(models.dense(), BRIEF | kept | exact)).id).file("engine")
        )
        run = succeeded(client.run("m.engine", BUILT | {"inputs.x.shape": "3x8", "inputs.x.file": "x.bin"}))
        np.testing.assert_allclose(client.tensors(run.id)["y"], dense_values(x)["y"], atol=atol)
        assert run.summary.samples_per_s == 3 * run.summary.throughput_qps
        run = succeeded(client.run("m.engine", BUILT))
        assert run.conditions["shapes"] == {"x": [1, 8]}
        assert "dim_defaulted" in codes(run)
        for values, cause in (
            ({"inputs.x.shape": "9x8"}, "does not take the shape 9x8 for x"),
            ({"inputs.x.file": "x.bin"}, "has 96 bytes, but 1x8 of float32 is 32"),
            ({"inputs.z.shape": "1"}, "no such input; it has x"),
            ({"model": "foreign.plan"}, "must be built by this version on this GPU"),
        ):
            assert cause in failure(client.run({"model": "m.engine"}, BUILT | values))


@pytest.mark.extended
def test_precision_is_honoured_or_refused():
    Path("scales").write_text(scales := "TRT-8601-EntropyCalibration2\nx: 3c010a14\n")
    int8 = {"options.precision": "int8+fp16", "options.calibration_cache": "scales", "options.workspace": "1GiB"}
    with connect("8.6.1") as client:
        run = succeeded(client.run(models.dense(), BRIEF | int8 | {"options.tf32": False}))
        assert built(client, run) | {"dla": 0} == {
            "flags": ["FP16", "INT8"],
            "workspace": 2**30,
            "scales": scales,
            "dla": 0,
            "timings": None,
        }
        assert "precision_unused" not in codes(run)
        assert "precision_unused" in codes(succeeded(client.run(models.relu(), BRIEF | {"options.precision": "fp16"})))
        assert "need TensorRT 10" in failure(client.run(models.dense(), BRIEF | {"options.precision": "bf16"}))
        half = models.save(graph([node("Relu", ["x"], ["y"])], [port("x", T.FLOAT16, [4])], [port("y", T.FLOAT16)]))
        assert "precision_widened" in codes(succeeded(client.run(half, BRIEF)))
    with connect("11.4.0") as client:
        assert "precision_widened" not in codes(succeeded(client.run(half, BRIEF)))
        assert "modelopt.onnx.autocast" in failure(client.run(models.dense(), BRIEF | {"options.precision": "fp16"}))


@pytest.mark.extended
def test_a_dla_is_a_device_that_must_be_asked_for():
    with connect(gpus="Orin") as client:
        assert [device.name for device in client.devices()] == [
            f"local/{each}" for each in ("cpu", "cuda:0", "dla:0", "dla:1")
        ]
        assert succeeded(client.run(models.dense(), BRIEF)).device == "local/cuda:0"
        assert "fp16 or int8 only" in failure(client.run(models.dense(), BRIEF | {"on": "*/dla:1"}))
        run = succeeded(
            client.run(
                models.dense(), BRIEF | {"on": "*/dla:1", "options.precision": "fp16", "options.gpu_fallback": True}
            )
        )
        assert (built(client, run)["dla"], built(client, run)["flags"]) == (1, ["FP16", "GPU_FALLBACK", "TF32"])


@pytest.mark.extended
def test_plugins_are_named_by_the_agent():
    custom = models.save(graph([node("AddScalar", ["x"], ["y"])], [port("x", shape=[1])], [port("y", shape=[1])]))
    with connect(config='[plugins]\nmaths = "libm.so.6"\nlost = "/nowhere/lib.so"') as client:
        succeeded(client.run(models.relu(), BRIEF | {"options.plugins": "maths"}))
        assert "it has maths, lost" in failure(client.run(custom, BRIEF | {"options.plugins": "nms"}))
        assert "lost cannot be loaded" in failure(client.run(custom, BRIEF | {"options.plugins": "lost"}))
        assert "name its library in options.plugins" in failure(client.run(custom, BRIEF))


@pytest.mark.extended
def test_a_sick_gpu_is_the_labs_fault_and_is_tried_again():
    with connect(allocation="CUDA_ERROR_ECC_UNCORRECTABLE") as client:
        job = client.run(models.relu(), BRIEF)
    assert "ECC_UNCORRECTABLE" in failure(job, "lab")
    assert job.runs[0].attempts == 3


@pytest.mark.parametrize(
    ("model", "values", "code", "facts"),
    [
        ("dense.onnx", {"options.precision": "int8"}, "missing_argument", "no Q/DQ nodes.* Quantise"),
        ("dense.onnx", {"options.precision": "fp8"}, "unsupported", "fp8.* Q/DQ"),
        ("dense.onnx", {"options.precision": "fp32+fp16"}, "conflict", "fp32 alone"),
        ("dense.onnx", {"options.precision": "half"}, "invalid_value", r"options\.precision"),
        ("dense.onnx", {"options.calibration_cache": "m.plan"}, "no_effect", r"options\.calibration_cache"),
        (
            "dense.onnx",
            {"options.calibration_cache": "m.plan", "options.precision": "int8"},
            "invalid_file",
            r"m\.plan.* calibration cache",
        ),
        ("dense.onnx", {"options.workspace": 1024}, "invalid_value", r"options\.workspace.* unit"),
        ("dense.onnx", {"options.plugins": "/tmp/evil.so"}, "unsupported", r"evil\.so.* \[plugins\]"),
        ("dense.onnx", {"options.max_shapes.x": "4x8", "dims.batch": 5}, "invalid_value", "5x8.* 5x8 to 4x8"),
        ("dense.onnx", {"options.max_shapes.x": "4x9"}, "invalid_value", "4x9.* batchx8"),
        ("dense.onnx", {"options.min_shapes.y": "1"}, "unknown_name", r"options\.min_shapes\.y.* input"),
        ("dense.onnx", {"options.driver": "pycuda", "timing.cuda_graph": True}, "unsupported", "cuda_graph.* PyCUDA"),
        ("m.plan", {"options.precision": "fp16"}, "no_effect", r"options\.precision.* built"),
        ("m.plan", {"collect.layers": True}, "unsupported", "layers.* ONNX model"),
        ("m.plan", {"dims.batch": 2}, "no_effect", "dims.* `shapes`"),
    ],
)
def test_what_no_tensorrt_could_honour_is_refused_before_anything_runs(tmp_path, model, values, code, facts):
    from benchfleet.engines.sources import FileResolver
    from benchfleet.spec import document, plan

    models.dense()
    Path("m.plan").write_bytes(b"ftrt")
    with raises(code, benchfleet.BadInput) as caught:
        plan.make_plan(
            document.read(model, {"engine": "tensorrt", **values}), FileResolver(tmp_path, tmp_path, tmp_path)
        )
    assert re.search(facts, str(caught.value))
