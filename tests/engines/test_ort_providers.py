"""ONNX Runtime's provider options, and its CUDA and TensorRT providers on their stand-ins."""

import io
import json
import os
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import benchfleet
import gpus
import models
import small_decoder
from benchfleet.engines import onnxruntime as engine
from benchfleet.engines.sources import FileResolver
from benchfleet.spec import document, plan
from benchfleet_protocol.journal import Journal
from benchfleet_runner.engines import onnxruntime as runner
from benchfleet_runner.engines.onnxruntime import profiler
from benchfleet_runner.recorder import Recorder
from gpus import codes, failure, succeeded
from helpers import QUICK, ROOT, journal_of, raises
from models import node, port

STANDIN = ROOT / "tests/standins/ort_gpu"
CUDA, TENSORRT = QUICK | {"options.provider": "cuda"}, QUICK | {"options.provider": "tensorrt"}
PROFILE = {"collect.profile": True}


def configure(wheel=True, cupti=""):
    folders = os.pathsep.join(map(str, [STANDIN, *[STANDIN / "wheel"] * wheel, gpus.STANDINS]))
    env = {"PYTHONPATH": folders, "STANDIN_EVENTS": Path("events").absolute(), "STANDIN_CUPTI": cupti}
    gpus.configure("[environments.default.env]", *(f'{name} = "{value}"' for name, value in env.items()))


def gpu(**how):
    configure(**how)
    return benchfleet.connect()


def settings(provider, **options):
    values = {"options.provider": provider, "options.provider_options": options}
    if provider == "tidl":
        Path("artifacts").mkdir(exist_ok=True)
        for name in "0_tidl_net.bin", "0_tidl_io_1.bin", "allowedNode.txt", "onnxrtMetaData.txt":
            Path("artifacts", name).write_text("1")
        values["options.artifacts"] = "artifacts"
    sources = FileResolver(Path.cwd(), Path.cwd(), Path.cwd())
    (point,) = plan.make_plan(document.read(models.relu(), values), sources).points
    return point.task.settings


@pytest.mark.parametrize(
    ("provider", "key", "value"),
    [
        ("tensorrt", "trt_profile_min_shapes", "serving/x:1x16"),
        ("tensorrt", "trt_int8_use_native_calibration_table", False),
        ("tensorrt", "trt_auxiliary_streams", 2),
        ("tensorrt", "trt_context_memory_sharing_enable", True),
        ("tensorrt", "trt_engine_cache_prefix", "mine"),
        ("tensorrt", "trt_cuda_graph_enable", False),
        ("cuda", "do_copy_in_default_stream", 0),
        ("cuda", "use_ep_level_unified_stream", 1),
        ("cuda", "enable_cuda_graph", 0),
        ("cuda", "of_a_later_release", 1),
        ("NvTensorRTRTX", "nv_profile_opt_shapes", "x:1x16"),
        ("openvino", "num_streams", 2),
        ("qnn", "qnn_context_priority", "high"),
        ("tidl", "core_number", 2),
        ("Another", "speed", "high"),
    ],
)
def test_an_option_that_is_a_plain_setting_is_passed_on(provider, key, value):
    assert settings(provider, **{key: value})["provider_options"][key] == str(value)


@pytest.mark.parametrize(
    ("provider", "key", "value", "code", "why"),
    [
        ("tensorrt", "trt_int8_calibration_table_name", "table", "unsupported", "a path"),
        ("tensorrt", "trt_extra_plugin_lib_paths", "plugin", "unsupported", "a path"),
        ("tensorrt", "trt_engine_cache_prefix", "../mine", "unsupported", "a path"),
        ("tensorrt", "trt_onnx_bytestream", 4096, "unsupported", "a path"),
        ("cuda", "gpu_external_alloc", 4096, "unsupported", "a path"),
        ("cuda", "a_later_cache_dir", "x", "unsupported", "a path"),
        ("dnnl", "threadpool_args", 4096, "unsupported", "a path"),
        ("migraphx", "migraphx_load_model_name", "x", "unsupported", "a path"),
        ("qnn", "op_packages", "Op:package:symbol", "unsupported", "a path"),
        ("webgpu", "dawnProcTable", 4096, "unsupported", "a path"),
        ("Another", "weights", "/etc/x", "unsupported", "a path"),
        ("cuda", "enable_cuda_graph", 1, "unsupported", 'engine="tensorrt"'),
        ("tensorrt", "trt_cuda_graph_enable", True, "unsupported", 'engine="tensorrt"'),
        ("tensorrt", "trt_dla_enable", "true", "unsupported", "kind=dla"),
        ("tensorrt", "device_id", 1, "unsupported", "`on`"),
        ("tidl", "tensor_bits", 16, "no_effect", "ignore"),
        ("tidl", "debug_level", 1, "unsupported", "distort"),
    ],
)
def test_an_option_that_names_a_path_or_would_give_a_wrong_result_is_refused(provider, key, value, code, why):
    with raises(code, benchfleet.BadInput) as caught:
        settings(provider, **{key: value})
    assert f"provider_options.{key}" in str(caught.value)
    assert why in str(caught.value)


def test_a_provider_has_one_name_however_it_is_typed():
    for name in onnxruntime.get_all_providers():
        assert engine.Options(provider=name.lower().removesuffix("executionprovider")).provider == name


def test_the_first_call_on_a_gpu_is_part_of_loading():
    with gpu() as client:
        run = succeeded(client.run(models.dense(), CUDA | {"options.provider_options.do_copy_in_default_stream": 1}))
        expected = np.tanh((client.inputs(run.id)["x"] @ models.dense_weights()).clip(0))
        np.testing.assert_allclose(client.tensors(run.id)["y"], expected, atol=1e-5)
    assert run.summary.latency_ms.max < 300 <= 1000 * run.metrics["load_s"].value
    assert (run.device, run.conditions["provider"]) == ("local/cuda:0", "CUDAExecutionProvider")


@pytest.mark.extended
def test_tensorrt_from_a_wheel_builds_once_and_again_only_for_dumps():
    with gpu() as client:
        run = succeeded(client.run(models.dense(), TENSORRT | PROFILE | {"collect.layers": True}))
        assert list(client.tensors(run.id)) == ["product", "active", "y"]
    assert Path("events").read_text().split() == ["built"] * 2
    assert run.metrics["load_s"].value >= 0.3


@pytest.mark.extended
def test_tensorrt_that_cannot_be_loaded_says_what_to_install():
    with gpu(wheel=False) as client:
        assert "libnvinfer" in failure(client.run(models.dense(), TENSORRT))


@pytest.mark.extended
def test_nodes_that_tensorrt_leaves_are_warned_of_wherever_they_go():
    nodes = [node("Relu", ["x"], ["a"]), node("Tanh", ["a"], ["b"]), node("Det", ["b"], ["y"])]
    model = models.save(models.graph(nodes, [port("x", shape=[3, 3])], [port("y")]))
    with gpu() as client:
        warnings = {each.code: each.message for each in succeeded(client.run(model, TENSORRT)).warnings}
    assert "(1 Tanh)" in warnings["nodes_on_cuda"]
    assert "(1 Det)" in warnings["nodes_on_cpu"]


@pytest.mark.extended
def test_a_profile_has_the_gpus_times_or_none():
    values = CUDA | PROFILE | {"options.optimization": "none"}
    with gpu() as client:
        run = succeeded(client.run(models.dense(), values))
    assert not run.profile
    assert "no_gpu_profile" in codes(run)
    assert "profile_unaccounted_ms" not in run.metrics
    with gpu(cupti="yes") as client:
        run = succeeded(client.run(models.dense(), values))
    assert [(layer.nodes, layer.mean_ms) for layer in run.profile] == [
        ([name], pytest.approx(ms)) for name, ms in (("matmul", 0.5), ("relu", 0.02), ("tanh", 0.02))
    ]
    assert "no_gpu_profile" not in codes(run)


def test_the_launch_times_of_an_older_agent_are_not_shown(client):
    run = succeeded(client.run(models.dense(), QUICK | PROFILE))
    journal = journal_of(client, run.id)
    for each in journal.headers("conditions"):
        each["values"]["provider"] = "cudaExecutionProvider"
    result = engine.ENGINE.interpret(journal)
    assert run.profile
    assert not result.profile
    assert "no_gpu_profile" in codes(result)
    assert not any(name.startswith("profile") for name in result.metrics)


def test_a_loop_on_a_gpu_takes_the_time_of_its_body():
    def launch(name, ts):
        args = {"op_name": name, "provider": "CUDAExecutionProvider"}
        return {"cat": "Node", "name": f"{name}_kernel_time", "ts": ts, "dur": 5, "args": args}

    def work(duration, **args):
        return {"cat": "Kernel", "name": "k", "ts": 99, "dur": duration, "args": args}

    events = [launch("Cos", 1), work(30, parent_name="Cos_kernel_time"), work(1000)]
    for ts in 11, 12:
        events += launch("Sin", ts), work(100, parent_name="Sin_kernel_time")
        events.append({"cat": "Session", "name": "SequentialExecutor::Execute", "ts": ts, "dur": 1})
    events += launch("Loop", 10), {"cat": "Session", "name": "model_run", "ts": 0, "dur": 2000}
    Path("profile.json").write_text("[\n" + ",\n".join(map(json.dumps, events)) + "\n]\n")
    with open("journal", "wb") as pipe:
        profiler.record("profile.json", 0, "model.onnx", [], Recorder(pipe, io.BytesIO()))
    journal = Journal.open(Path("journal"))
    (record,) = journal.records(journal.find("profile"))
    assert np.frombuffer(record.body, "<i8").tolist() == [30_000, 200_000]


def test_a_gpu_package_that_the_cpus_has_overwritten_is_noticed(monkeypatch):
    assert "note" not in runner.probe()
    Path("onnxruntime_gpu-1.32.0.dist-info").mkdir()
    monkeypatch.setattr(onnxruntime, "__file__", str(Path("onnxruntime/__init__.py").absolute()))
    assert "pip uninstall -y onnxruntime onnxruntime-gpu" in runner.probe()["note"]


def test_generating_on_a_gpu_checks_where_nodes_run_and_binds_the_cache_there():
    with gpu() as client:
        values = CUDA | {"generate": {"prompt": [3, 1], "new_tokens": 6}}
        run = succeeded(client.run(small_decoder.decoder(layout="two files"), values))
    assert (run.device, run.generation.tokens) == ("local/cuda:0", small_decoder.greedy([3, 1], 6))
    assert run.generation.ttft_ms.max < 300 <= run.metrics["load_s"].value * 1000  # the stand-in's first call
    assert set(Path("events").read_text().split()) == {"present:cuda:0"}
