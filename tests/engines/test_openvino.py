"""OpenVINO, for real on the CPU. Its GPUs and NPU are only listed by a stand-in."""

import contextlib
import os
import re
import shutil
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace as Namespace

import numpy as np
import onnx
import pytest
from onnx import TensorProto as T

import benchfleet
import corpus
import gpus
import models
from benchfleet import Explanation
from benchfleet.analysis.diff_values import DEFAULTS
from benchfleet.api.attribution import DumpAnalysis
from benchfleet.api.explain import _with_caveats
from corpus import faults
from gpus import codes, failure, succeeded
from helpers import QUICK, ROOT, needed_package, raises
from models import node, port

pytestmark = pytest.mark.extended

OPENVINO = {**QUICK, "engine": "openvino"}
BOTH = {"engine": ["onnxruntime", "openvino"]}
EVERYTHING = {"collect.layers": True, "collect.profile": True}


@pytest.fixture(autouse=True)
def ov():
    needed_package("openvino")
    import openvino

    return openvino


@pytest.fixture
def as_ir(ov):
    def convert(model, path="ir/model.xml", half=False):
        ov.save_model(ov.Core().read_model(model), path, half)
        return path

    return convert


def with_site(folder, **variables):
    lines = (f'{name} = "{value}"' for name, value in {"PYTHONPATH": Path(folder).absolute(), **variables}.items())
    gpus.configure("[environments.default.env]", *lines)
    return benchfleet.connect()


def site_with(code):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(code)
    return with_site("site")


def test_it_computes_in_the_precision_that_is_asked_for_or_fails(client, ov):
    model, capabilities = models.dense(width=256), ov.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    cases = [{}, *({"options": {"precision": name}} for name in ("F32", "bf16", "fp16"))]
    default, named, *reduced = client.run({"model": model, "case": cases}, OPENVINO).runs
    exact = np.tanh((client.inputs(default)["x"].astype(float) @ models.dense_weights(0, 256)).clip(0))
    for run in default, named:
        assert (run.conditions["precision"], list(run.conditions["kernel_precisions"])) == ("fp32", ["f32"])
        assert np.abs(client.tensors(run)["y"] - exact).max() < 1e-4
    assert (default.conditions["execution_device"], default.conditions["threads"]) == ("CPU", 1)
    for run, precision in zip(reduced, ("bf16", "fp16"), strict=True):
        if precision.upper() in capabilities:
            assert precision.replace("fp", "f") in run.conditions["kernel_precisions"]
            assert np.abs(client.tensors(run)["y"] - exact).max() > 1e-4
            assert client.diff(default, run).precision == precision
        else:
            assert f"cannot compute in {precision}" in run.error.message


def test_what_it_computes_in_32_bits_is_warned_of_or_refused(client):
    wide = [node("Cast", ["x"], ["wide"], to=T.DOUBLE), node("Cast", ["wide"], ["y"], to=T.FLOAT)]
    double = models.save(models.graph(wide, [port("x", shape=[4])], [port("y")]), "double.onnx")
    integers = [port("x", T.INT64, [4])], [port("y", T.INT64)]
    large = models.save(models.graph([node("Mul", ["x", "k"], ["y"])], *integers, k=np.int64(3e9)), "large.onnx")
    ends = {"start": np.array([1]), "end": np.array([2**63 - 1])}
    sliced = models.save(models.graph([node("Slice", ["x", *ends], ["y"])], *integers, **ends), "sliced.onnx")
    runs = succeeded(client.run({"case": [{"model": path} for path in (double, large, sliced)]}, OPENVINO))
    assert ["precision_narrowed" in codes(run) for run in runs] == [True, True, False]
    assert "past 32 bits" in failure(client.run(sliced, {**OPENVINO, "inputs.x.range": [2**40, 2**41]}))


def test_rates_in_another_precision_are_not_kept_as_float32s(client, ov):
    capabilities = ov.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    values = {"engine": "openvino", "timing.duration": "1ms", "timing.warmup": "0", "options.precision": "bf16"}
    with raises("conflict") if "BF16" in capabilities else contextlib.nullcontext():
        assert not client.ceilings(values).devices
    run = succeeded(client.run(models.dense(), {**OPENVINO, "collect.profile": True}))
    with raises("not_found"):
        client.roofline(run, ceilings="local/cpu")
    with raises("unsupported"):
        client.ceilings({"engine": "litert"})


def test_trtexecs_precision_flags(client):
    flags = f"--onnx={models.dense()} --warmUp=0 --duration=0 --iterations=3"
    (run,) = client.trtexec(f"{flags} --bf16", {"engine": "openvino"}).runs
    assert run.conditions["options"]["precision"] == "bf16"
    with raises("unknown_name") as caught:
        client.trtexec(f"{flags} --noTF32", {"engine": "openvino"})
    assert "trtexec's flags" in str(caught.value)


def test_explain_says_when_a_dump_hides_an_int8_models_error():
    explanation = Explanation("", True, 0.05, [], "", "", None)
    analysis = DumpAnalysis([], {}, set(), timed_error=0.05, dumped_error=3e-7, right_when_dumped=True)
    rules = Namespace(tolerance=DEFAULTS["int8"])
    (note,) = _with_caveats(explanation, [analysis], rules, has_real_inputs=True).notes
    assert "much smaller without them" in note


def test_more_threads_than_it_would_use_are_refused(client):
    assert "options.threads" in failure(client.run(models.dense(), {**OPENVINO, "options.threads": 1000}))


@pytest.mark.parametrize(("fallback", "message"), [("", "cannot be loaded"), ("1", "would run on CPU")])
def test_an_accelerator_never_falls_back_to_the_cpu(fallback, message):
    values = {"engine": "openvino", "timing.iterations": 1}
    with with_site(ROOT / "tests/standins/intel", STANDIN_FALLBACK=fallback) as client:
        devices = {device.name: device for device in client.devices()}
        assert list(devices) == ["local/cpu", "local/gpu:0", "local/gpu:1", "local/npu:0"]
        assert devices["local/gpu:1"].facts["gpu"] == "Intel(R) Arc(TM) A770 (dGPU)"
        assert message in failure(client.run(models.dense(), {**values, "on": "*/gpu:1"}))
        assert "options.precision to fp16" in failure(client.run("dense.onnx", {**values, "on": "kind=npu"}))
        assert [run.devices for run in client.dry_run("dense.onnx", values).runs] == [["local/cpu"]]
        with raises("no_device"):
            client.run("dense.onnx", {**OPENVINO, "on": "kind=gpu"})  # whose threads would have no effect


def test_its_telemetry_is_off_and_never_imported(monkeypatch):
    monkeypatch.delenv("OPENVINO_TELEMETRY_OPTOUT")
    report = "print(os.environ['OPENVINO_TELEMETRY_OPTOUT'], [name for name in sys.modules if 'telemetry' in name])"
    with site_with(f"import atexit, os, sys\natexit.register(lambda: {report})") as client:
        assert client.logs(succeeded(client.run(models.dense(), OPENVINO))).strip() == "1 []"


def test_a_missing_extra_says_how_to_install_it():
    with site_with("import sys\nsys.modules['openvino'] = None") as client, raises("no_device") as caught:
        client.run(models.dense(), OPENVINO)
    assert "pip install 'benchfleet[openvino]'" in str(caught.value)


def test_a_model_that_it_cannot_take_gets_one_clear_message(client):
    odd = models.graph([node("Binarizer", ["x"], ["y"], domain="ai.onnx.ml")], [port("x", shape=[4])], [port("y")])
    message = failure(client.run(models.save(odd), OPENVINO))
    assert message == "OpenVINO does not support the operators ai.onnx.ml.Binarizer; run the model on onnxruntime"
    double = models.graph([node("Neg", ["x"], ["y"])], [port("x", T.DOUBLE, [4])], [port("y", T.DOUBLE)])
    listed = onnx.helper.make_tensor_sequence_value_info("y", T.FLOAT, None)
    sequence = models.graph([node("SequenceConstruct", ["x"], ["y"])], [port("x", shape=[4])], [listed])
    for graph, named in (double, "float64"), (sequence, "sequence"):
        with raises("unsupported") as caught:
            client.run(models.save(graph), OPENVINO)
        assert named in str(caught.value)


def test_awkward_inputs_and_outputs_keep_their_names_and_values(client):
    nodes = [
        node("Greater", ["x", "zero"], ["positive"]),
        node("Identity", ["x"], ["same"]),
        node("Cast", ["ids"], ["half"], to=T.FLOAT16),
        node("ReduceSum", ["x"], ["total, of all"], keepdims=0),
        node("Neg", ["total, of all"], ["minus"]),
        node("Identity", ["minus"], ["again"]),
    ]
    inputs = [port("unused", shape=[2]), port("x", shape=["n", 3]), port("ids", T.INT64, [5])]
    outputs = [port("positive", T.BOOL), port("same"), port("half", T.FLOAT16), port("minus"), port("again")]
    model = models.save(models.graph(nodes, inputs, outputs, zero=np.float32(0)))
    a, b = succeeded(client.run(model, {**QUICK, **EVERYTHING, "dims.n": 4}, sweep=BOTH))
    expected, actual = (dict(client.tensors(run)) for run in (a, b))
    assert list(actual) == list(expected)
    for name, values in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (values.dtype, values.shape)
        np.testing.assert_allclose(actual[name], values, atol=1e-6)


def test_samples_of_other_sizes_than_the_one_timed(client):
    Path("samples").mkdir()
    samples = [np.random.default_rng(size).normal(size=(size, 2)).astype("f") for size in (3, 5, 3, 1)]
    for number, sample in enumerate(samples):
        np.save(f"samples/{number}.npy", sample)
    run = succeeded(client.run(models.relu(shape=["batch", "length", 2]), {**OPENVINO, "data.files": "samples"}))
    for answer, sample in zip(client.answers(run), samples, strict=True):
        np.testing.assert_array_equal(answer.outputs["y"], sample.clip(0))


def test_an_ir_model_by_its_file_or_folder_agrees_with_its_onnx(client, as_ir):
    as_ir(model := models.dense(width=64), "ir/dense net.xml")
    for suffix in "xml", "bin":
        Path(f"ir/openvino_tokenizer.{suffix}").write_text("not the model")
    shape = {**QUICK, **EVERYTHING, "inputs.x.shape": "2x64"}
    cases = [{"model": path} for path in (model, "ir", "ir/dense net.xml", as_ir(model, "half.xml", half=True))]
    a, folder, file, half = succeeded(client.run({"case": cases}, shape))
    assert (folder.engine, folder.conditions["model_sha256"]) == ("openvino", file.conditions["model_sha256"])
    assert [(value.name, value.ok) for value in client.diff(a, folder).values] == [
        (name, True) for name in ("product", "active", "y")
    ]
    assert (client.diff(a, half).precision, client.diff(a, half).ok) == ("fp16", True)
    assert list(half.conditions["kernel_precisions"]) == ["f32"]  # whatever its weights are stored in
    described = client.inspect("ir")
    assert (described.inputs[0].shape, [layer.type for layer in described.layers]) == (
        [None, 64],
        ["MatMul", "ReLU", "Tanh"],
    )


@pytest.mark.parametrize(
    ("damage", "code", "named"),
    [
        (lambda: os.remove("ir/model.bin"), "not_found", "model.bin"),
        (lambda: os.truncate("ir/model.bin", 9), "damaged", "truncated"),
        (lambda: os.truncate("ir/model.xml", 400), "invalid_file", "cut short"),
        (lambda: shutil.copy("dense.onnx", "ir/model.xml"), "invalid_file", "ONNX"),
        (lambda: Path("ir/model.xml").write_text("<testsuites/>"), "invalid_file", "no OpenVINO IR"),
        (lambda: Path("ir/model.xml").write_text('<net version="7"><layers/></net>'), "unsupported", "version 7"),
    ],
)
def test_a_damaged_ir_model_is_refused_with_the_cause(client, as_ir, damage, code, named):
    as_ir(models.dense())
    damage()
    with raises(code) as caught:
        client.dry_run("ir/model.xml")
    assert named in str(caught.value)


def test_a_folder_of_two_models_and_an_ir_on_another_engine_are_refused(client, as_ir):
    as_ir(models.dense(), "ir/encoder.xml")
    as_ir("dense.onnx", "ir/decoder.xml")
    with raises("ambiguous"):
        client.dry_run("ir")
    with raises("invalid_file") as caught:
        client.dry_run("ir/encoder.xml", {"engine": "onnxruntime"})
    assert 'engine="openvino"' in str(caught.value)


def test_layer_times_are_of_each_inference_and_not_running_means():
    from benchfleet_runner.engines.openvino import profiler
    from benchfleet_runner.kernel_nodes import Graph

    class Request:  # as the CPU's counters do: the mean of all so far, in whole microseconds
        times_us, done = (9000, 100, 100, 400, 100), 0

        def infer(self, share_outputs):
            self.done += 1
            mean = timedelta(microseconds=sum(self.times_us[: self.done]) // self.done)
            self.profiling_info = [
                Namespace(node_name="k", node_type="K", status=Namespace(name="EXECUTED"), real_time=mean)
            ]

    step = profiler.Profiler(Request(), Graph([], []), {}, averages=True)
    for time_us in Request.times_us:
        (layer,) = step()
        assert abs(layer.ns - 1000 * time_us) <= layer.error_ns <= 5000


def test_a_layer_too_short_for_the_counters_has_a_mean_and_no_median(client):
    values = {**OPENVINO, "collect.profile": True, "timing.iterations": 1000}
    (layer, *_) = succeeded(client.run(models.dense(width=512), values)).profile
    assert (layer.median_ms, layer.nodes[0]) == (None, "matmul")
    assert 0.001 < layer.mean_ms < 5


def test_compare_the_report_and_the_roofline_work_across_engines(client):
    values = {**QUICK, "collect.profile": True, "dims.batch": 64}
    result = client.compare(
        models.dense(width=256), None, values, set_b={"engine": "openvino"}, pairs=2, check_outputs=True
    )
    (cell,) = result.cells
    assert cell.outputs_agree
    assert sorted(node for layer in cell.layers for node in layer.nodes) == ["matmul", "relu", "tanh"]
    client.report(result.id, "report.html")
    assert "openvino" in Path("report.html").read_text()
    run = next(run for run in client.job(result.id).runs if run.engine == "openvino")
    assert client.roofline(run, ceilings="nominal").layers


def test_compare_works_against_a_program():
    gpus.configure('programs.sh = "sh"')
    program = {"engine": "command", "options": {"program": "sh", "args": ["-c", "test -s $0", "{model}"]}}
    with benchfleet.connect() as client:
        result = client.compare(models.dense(), set_a=OPENVINO, set_b=program, pairs=2, metric="peak_memory_mib")
    assert result.cells[0].ratio < 0.9


def one_sample(name):
    path = min(corpus.samples(name).iterdir())
    return {"inputs": {key: {"file": path} for key in np.load(path)}}


@pytest.mark.parametrize(
    ("name", "layer"),
    [("resnet50", "/layer3/layer3.2/conv2/Conv"), ("minilm", "/encoder/layer.4/intermediate/dense/MatMul")],
)
def test_a_published_model_agrees_with_onnx_runtime_and_a_planted_fault_comes_first(client, name, layer):
    for package in "torch", "safetensors", "tokenizers", "skimage":
        needed_package(package)
    model = corpus.model(name)
    a, b = succeeded(client.run(model, {**QUICK, **EVERYTHING, **one_sample(name)}, sweep=BOTH))
    diff = client.diff(a, b)
    assert (diff.precision, diff.ok, diff.only_a, diff.only_b, codes(b) & {"layers_missing"}) == (
        "fp32",
        True,
        [],
        [],
        set(),
    )
    assert [value.name for value in diff.values if not value.ok] == []
    products = list(faults.products(model))
    for row in diff.times:  # each product is matched, and apart from every other
        count = len(set(row.nodes) & set(products))
        assert count == 0 or (count == 1 and row.matched), row
    assert set(products) <= {node for row in diff.times for node in row.nodes}
    assert not [layer.name for layer in b.profile if re.search("WithoutBiases", layer.name) and layer.nodes]

    a, b = succeeded(client.run(model, {**QUICK, "data.files": corpus.samples(name), "data.limit": 8}, sweep=BOTH))
    assert client.diff(a, b).ok
    damaged = faults.plant(model, "damaged.onnx", "coarse weights", layer, strength=0.25)
    explanation = client.explain(model, damaged, one_sample(name), set_b={"engine": "openvino"})
    assert (explanation.ok, explanation.layers[0].name) == (False, layer)
    assert all(100 * other.impact < explanation.layers[0].impact for other in explanation.layers[1:])
