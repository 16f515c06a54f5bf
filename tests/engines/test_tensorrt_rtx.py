"""The build path on the real TensorRT-RTX, which can parse and build without a GPU."""

from pathlib import Path

import numpy as np
import pytest

import models
from benchfleet.engines.sources import FileResolver
from benchfleet.formats import squeezenet
from benchfleet.formats.trtexec import flags
from benchfleet.spec import document, plan
from benchfleet_runner import inputs
from benchfleet_runner.build_cache import BuildCache
from benchfleet_runner.faults import Fault
from helpers import needed_package
from models import T, graph, node, port

pytestmark = pytest.mark.extended


@pytest.fixture
def build(tmp_path):
    """From a spec, through the coordinator's half of the engine, to a plan."""
    needed_package("tensorrt_rtx")
    from benchfleet_runner.engines.tensorrt import builder_config, building, library

    library.load_plugins([], {})

    def obtain(model, values=(), dump=False):
        sources = FileResolver(tmp_path, tmp_path, tmp_path)
        (point,) = plan.make_plan(document.read(model, {"engine": "tensorrt", **dict(values)}), sources).points
        for name, blob in point.task.files.items():
            Path(name).parent.mkdir(exist_ok=True)
            Path(name).write_bytes(sources.paths[blob].read_bytes())
        settings = point.task.settings
        feed = {name: inputs.make(name, described, 0) for name, described in settings["inputs"].items()}
        return building.obtain(
            settings, feed, builder_config.Target({}), BuildCache(str(tmp_path), None), building.build, dump
        )

    return obtain


def test_a_network_builds_with_a_profile_and_is_then_cached(build):
    Path("net.onnx").write_bytes(squeezenet.build())
    values = {
        "options.workspace": "256MiB",
        "options.optimization_level": 1,
        "options.sparsity": True,
    }
    values |= {
        f"options.{bound}_shapes.images": f"{batch}x3x224x224" for bound, batch in (("min", 1), ("opt", 2), ("max", 4))
    }
    first, second = build("net.onnx", values), build("net.onnx", values | {"dims.batch": 3})
    assert first.data[1:4] == b"trt"
    assert len(first.data) > 4 << 20
    assert first.build_s > 0
    assert (second.data, second.build_s) == (first.data, None)


def test_external_weights_and_shape_inputs_build(build):
    assert build(models.dense(external=True)).build_s
    np.save("to.npy", np.array([3, 4]))
    shaped = graph(
        [node("Reshape", ["x", "to"], ["y"])], [port("x", shape=[12]), port("to", T.INT64, [2])], [port("y")]
    )
    assert build(models.save(shaped), {"inputs.to.file": "to.npy"}).build_s


def test_dumped_layers_become_outputs_of_a_second_engine(build):
    from benchfleet_runner.engines.tensorrt import layer_options
    from benchfleet_runner.engines.tensorrt.library import LOG, trt

    plain, exposing = (build(models.dense(), {"collect.layers": "act*"}, dump) for dump in (False, True))
    assert exposing.build_s
    assert exposing.data != plain.data
    builder = trt.Builder(LOG)
    network = builder.create_network(0)
    assert (parser := trt.OnnxParser(network, LOG)).parse_from_file("dense.onnx")
    assert not parser.num_errors
    layer_options.expose(network, {"active", "y", "absent"})
    assert [network.get_output(index).name for index in range(network.num_outputs)] == ["y", "active"]


def test_an_input_that_gives_a_shape_is_built_for_the_values_that_are_given(build):
    resize = node("Resize", ["x", "", "", "sizes"], ["y"])
    model = models.save(graph([resize], [port("x", shape=[1, 3, 8, 8]), port("sizes", T.INT64, [4])], [port("y")]))
    plans = [build(model, values) for values in ({}, {"inputs.sizes.shape": "1x3x64x64"})]
    ranged = build(model, {"inputs.sizes.shape": "1x3x64x64", "options.max_shapes.sizes": "1x3x128x128"})
    assert all(each.build_s for each in [*plans, ranged])


def test_the_options_of_published_command_lines_build(build):
    Path("net.onnx").write_bytes(squeezenet.build())
    words = "--onnx=net.onnx --inputIOFormats=fp32:chw --outputIOFormats=fp32:chw --maxAuxStreams=2"
    words += " --tacticSources=-JIT_CONVOLUTIONS --memPoolSize=workspace:256,tacticSharedMem:0.05 --avgTiming=2"
    words += " --profile=0 --optShapes=im*:1x3x224x224 --profile=1 --maxShapes=im*:2x3x224x224"
    spec = flags.parse(words.split()).spec
    assert build("net.onnx", {key: spec[key] for key in ("options", "inputs")}).build_s
    with pytest.raises(Fault, match="the model's own types decide, and images is float32"):
        build("net.onnx", {"options.input_formats": "fp16:chw"})


def test_the_models_own_types_decide_the_precision(build):
    half = graph([node("Relu", ["x"], ["y"])], [port("x", T.FLOAT16, [4])], [port("y", T.FLOAT16)])
    assert build(models.save(half), {"options.precision": "fp16"}).build_s
    with pytest.raises(Fault, match="this one has fp16; export it as fp32"):
        build("model.onnx", {"options.precision": "fp32"})
    with pytest.raises(Fault, match=r"has no fp16. Convert it first.*modelopt"):
        build(models.dense(), {"options.precision": "fp16"})
    Path("scales").write_text("TRT-8601-EntropyCalibration2\n")
    with pytest.raises(Fault, match="has no int8"):
        build(models.dense(), {"options.precision": "int8", "options.calibration_cache": "scales"})


def test_the_parsers_and_the_builders_errors_name_the_cause(build):
    custom = graph([node("AddScalar", ["x"], ["y"], "odd")], [port("x", shape=[1])], [port("y", shape=[1])])
    with pytest.raises(Fault, match=r"cannot parse the model: .*odd.*AddScalar"):
        build(models.save(custom))
    pair = graph([node("Add", ["a", "b"], ["y"], "sum")], [port("a", shape=["n"]), port("b", shape=["m"])], [port("y")])
    with pytest.raises(Fault, match=r"cannot build the engine: .*sum"):
        build(models.save(pair), {"dims.n": 2, "dims.m": 3})
    with pytest.raises(Fault, match="has no timing cache"):
        build(models.dense(), {"options.timing_cache": True})
    with pytest.raises(Fault, match="cannot turn TF32 off"):
        build(models.dense(), {"options.tf32": False})
