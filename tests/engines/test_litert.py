"""The LiteRT engine, with the real library."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx import helper, numpy_helper

import benchfleet
import corpus
import models
import tflite_models as made
from benchfleet.formats import tflite, tflite_names
from benchfleet_runner.engines import load
from benchfleet_runner.session import Fault
from corpus import faults
from corpus.tflite import convert
from gpus import codes, configure, failure, succeeded
from helpers import QUICK, cli, cli_json, needed_package, raises
from tflite_models import Graph

pytestmark = pytest.mark.extended

X = np.random.default_rng(1).uniform(-1, 1, (1, 16)).astype("f")
GATE = {"check_outputs": True, "pairs": 2, "margin": "1000000%", "inconclusive": "pass"}
LAYERS = {"collect.layers": True}


@pytest.fixture(autouse=True)
def the_library():
    needed_package("ai_edge_litert")


def fed(values, name="x", path="x.npy"):
    np.save(path, values)
    return {f"inputs.{name}.file": path}


def run(client, model, *values, **keywords):
    settings = {key: value for each in (QUICK, *values) for key, value in each.items()}
    job = client.run(model, settings, **keywords)
    assert job.ok, [run.error for run in job.runs]
    return succeeded(job)


def warning(run, code):
    (message,) = (each.message for each in run.warnings if each.code == code)
    return message


def test_the_names_of_operators_and_types_are_the_schemas():
    from ai_edge_litert import schema_py_generated as schema

    for names, numbers in (tflite_names.OPERATORS, schema.BuiltinOperator), (tflite_names.TYPES, schema.TensorType):
        assert all(getattr(numbers, name.upper(), number) == number for number, name in enumerate(names))


def test_inspect_shows_scales_only_where_there_are_some():
    quantised, plain = (cli_json("inspect", made.dense(f"{form}.tflite", form)) for form in ("int8", "float32"))
    assert (quantised["inputs"][0]["dtype"], quantised["inputs"][0]["zero_point"]) == ("int8", 5)
    assert [layer["scale"] for layer in quantised["layers"]] == pytest.approx([0.02, 0.02, 0.025])
    assert [(layer["name"], layer["type"]) for layer in plain["layers"]][1] == ("relu", "RELU")
    assert "scale" not in str(plain) + cli("inspect", "float32.tflite").stdout
    assert "0.025" in cli("inspect", "int8.tflite").stdout


def test_the_client_needs_no_litert_and_the_runner_names_the_extra():
    hide = "import sys; sys.modules['ai_edge_litert'] = None; "
    scripts = [
        f"import benchfleet; print(benchfleet.connect().inspect({made.dense()!r}).outputs[0].name)",
        "import benchfleet_runner.cuda.driver as d; d.is_installed = lambda name: False\n"
        "import benchfleet_runner.engines.litert",
    ]
    read, ran = (
        subprocess.run([sys.executable, "-c", hide + each], capture_output=True, text=True) for each in scripts
    )
    assert read.stdout == "y\n"
    assert "pip install 'benchfleet[litert]'" in ran.stderr


def test_damaged_and_mistaken_files_are_refused(client):
    whole = Path(made.dense()).read_bytes()
    for size in 8, 100, len(whole) // 2, len(whole) - 40:
        Path("cut.tflite").write_bytes(whole[:size])
        with raises("damaged"):
            client.inspect("cut.tflite")
    for content in b"", b"not a model at all", Path(models.relu()).read_bytes():
        Path("other.tflite").write_bytes(content)
        with raises("invalid_file"):
            client.run("other.tflite")
    Path("named.onnx").write_bytes(whole)
    with raises("invalid_file") as caught:
        client.run("named.onnx")
    assert 'engine="litert"' in str(caught.value)
    run(client, "named.onnx", {"engine": "litert"})


@pytest.mark.parametrize(
    ("values", "code"),
    [
        ({"options.delegate": "/opt/libnpu.so"}, "unsupported"),
        ({"options.delegate": "libnpu.so.1"}, "unsupported"),
        ({"options.delegate": "npu", "options.delegate_options.cache": "../x"}, "unsupported"),
        ({"options.delegate": "npu", "options.delegate_options.cache_dir": "x"}, "unsupported"),
        ({"options.delegate": "npu", "collect.profile": True}, "unsupported"),
        ({"options.delegate_options.gain": 2}, "no_effect"),
    ],
)
def test_options_that_reach_into_the_agent_or_do_nothing_are_refused(client, values, code):
    with raises(code):
        client.run(made.dense(), values)


def test_what_it_cannot_run_says_why(client):
    with raises("unsupported"):
        client.run(made.single("RESHAPE", dtype="string"))
    assert "custom operator Mystery;" in failure(client.run(made.single("Mystery"), QUICK))


@pytest.mark.parametrize(("form", "precision", "error"), [("float32", "fp32", 1e-5), ("float16", "fp16", 5e-3)])
def test_outputs_and_dumps_are_right_with_and_without_xnnpack(client, form, precision, error):
    on, off = run(client, made.dense(form=form), fed(X), LAYERS, sweep={"options.xnnpack": [True, False]})
    for each, kernels in (on, "xnnpack"), (off, "builtin"):
        assert each.conditions["operators"] == {"delegate": 0, "xnnpack": 0, "builtin": 0, kernels: 3}
        assert (each.conditions["xnnpack"], each.conditions["model_precision"]) == (each is on, precision)
        assert not codes(each) & {"nodes_on_cpu", "xnnpack_unused", "layers_missing"}
        tensors = client.tensors(each.id)
        assert tensors.keys() == made.dense_values(X).keys()
        for name, right in made.dense_values(X).items():
            np.testing.assert_allclose(tensors[name], right, atol=error)


def test_a_long_chain_dumps_no_overwritten_values(client):
    graph = Graph()
    x = graph.input("x", [1, 16])
    for number in range(1, 7):
        x = graph.sum(x, x, f"doubled{number}")
    for each in run(client, graph.save("m.tflite", x), fed(X), LAYERS, sweep={"options.xnnpack": [True, False]}):
        dumped = client.tensors(each.id)
        assert all(np.array_equal(dumped[f"doubled{number}"], X * 2**number) for number in range(1, 6))


def test_it_says_what_xnnpack_left(client):
    some = run(client, made.mixed())
    assert "1 of 4 operators to LiteRT's own kernels (1 LOCAL_RESPONSE_NORMALIZATION)" in warning(some, "nodes_on_cpu")
    none = run(client, made.single("NEG", dtype="int32"))
    assert "xnnpack_unused" in codes(none)
    assert none.conditions["xnnpack"] is False


def test_float_against_int8_gives_a_true_verdict(client):
    forms = {"a": ("float32", 1), "sound": ("int8", 1), "broken": ("int8", -1)}
    cases = [{"model": made.dense(f"{name}.tflite", form, gain=gain)} for name, (form, gain) in forms.items()]
    a, sound, broken = run(client, {"case": cases}, LAYERS)
    assert (sound.conditions["model_precision"], client.tensors(sound.id)["y"].dtype) == ("int8", np.int8)
    assert "input_clipped" not in codes(sound)
    found = client.diff(a, sound)
    assert found.first_diverging is None
    assert [(value.name, value.error < 0.03) for value in found.values] == [
        ("hidden", True),
        ("relu", True),
        ("y", True),
    ]
    assert client.diff(a, broken).first_diverging == "hidden"

    np.save("samples.npy", np.random.default_rng(2).uniform(-1, 1, (20, 16)).astype("f"))
    values = {**QUICK, "data.files": "samples.npy"}
    verdicts = [client.compare("a.tflite", f"{name}.tflite", values, **GATE) for name in ("sound", "broken")]
    assert [verdict.cells[0].outputs_agree for verdict in verdicts] == [True, False]


def test_explain_finds_the_fault_of_an_int8_model_from_samples(client):
    nodes = [
        helper.make_node("Gemm", ["x", "w1"], ["hidden"], "first", transB=1),
        helper.make_node("Relu", ["hidden"], ["relu"]),
        helper.make_node("Gemm", ["relu", "w2"], ["y"], "second", transB=1),
    ]
    x, y = ([helper.make_tensor_value_info(name, 1, [1, size])] for name, size in (("x", 16), ("y", 10)))
    weights = [numpy_helper.from_array(made.W1, "w1"), numpy_helper.from_array(made.W2, "w2")]
    graph, opsets = helper.make_graph(nodes, "dense", x, y, weights), [helper.make_opsetid("", 13)]
    Path("a.onnx").write_bytes(helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString())
    np.save("samples.npy", np.random.default_rng(2).uniform(-1, 1, (4, 16)).astype("f"))
    found = client.explain("a.onnx", made.dense(form="int8", gain=0.4), {"data.files": "samples.npy"})
    assert (found.ok, found.layers[0].name) == (False, "first")


def test_integers_are_fed_as_they_are_and_real_values_are_quantised(client):
    model, integers = made.dense(form="int8"), (np.rint(X * 120) + 5).astype(np.int8)
    np.save("real.npy", X), np.save("integers.npy", integers), integers.tofile("integers.bin")
    cases = [
        {"inputs": {"x": {"file": file}}, "data": {"files": samples}}
        for file, samples in [("real.npy", "integers.npy"), ("integers.npy", "real.npy"), ("integers.bin", "real.npy")]
    ]
    for each in run(client, {"model": model, "case": cases}):
        (answer,), y = client.answers(each.id), client.tensors(each.id)["y"]
        np.testing.assert_allclose((y - 20.0) / 40, made.dense_values(X)["y"], atol=0.08)
        assert np.array_equal(answer.outputs["y"], y[0])
    with raises("invalid_file"):  # which could be either
        client.run(model, {"data.files": "integers.bin"})
    assert "-1.108 to 1.017" in warning(run(client, model, {"inputs.x.range": [0, 255]}), "input_clipped")
    assert "NaN" in failure(client.run(model, QUICK | fed(X * np.nan)))


def test_dynamic_sizes_follow_the_shape_and_each_sample(client):
    model = made.mixed(shape=(-1, -1, -1, 2))
    shaped = run(client, model, {"inputs.x.shape": "2x5x7x2", "collect.profile": True}, LAYERS)
    assert client.tensors(shaped.id)["y"].shape == (2, 5, 7, 5)
    assert client.tensors(shaped.id)["a"].shape == (2, 5, 7, 3)
    assert [layer.name for layer in shaped.profile] == ["a", "negated", "normalised", "y"]

    Path("samples").mkdir()
    samples = [np.random.default_rng(n).random(shape, "f") for n, shape in enumerate([(6, 3, 2), (9, 9, 2), (1, 2, 2)])]
    for number, sample in enumerate(samples):
        np.save(f"samples/{number}.npy", sample)
    sampled = run(client, made.single("NEG", shape=(-1, -1, -1, 2)), {"data.files": "samples"}, LAYERS)
    assert sampled.conditions["shapes"] == {"x": [1, 6, 3, 2]}
    for answer, sample in zip(client.answers(sampled.id), samples, strict=True):
        assert np.array_equal(answer.outputs["y"], -sample)


def test_tensors_without_a_name_of_their_own_stay_apart(client):
    named = made.mixed("named.tflite")
    unnamed = made.mixed("unnamed.tflite", ("", "same", "same", ""))
    a, b = run(client, {"case": [{"model": named}, {"model": unnamed}]}, LAYERS, {"collect.profile": True})
    assert [layer.name for layer in b.profile] == ["CONV_2D#1", "same#1", "same#2", "CONV_2D#2"]
    for first, second in zip(client.tensors(a.id).values(), client.tensors(b.id).values(), strict=True):
        assert np.array_equal(first, second)

    graph = Graph()
    x, y = graph.input("", [1, 16]), graph.input("", [1, 16])
    model = graph.save("twins.tflite", graph.add("SUB", [x, y], "out"), graph.add("NEG", [y], "out"))
    outputs = client.tensors(run(client, model, fed(3 * X, "input#1"), fed(X, "input#2", "y.npy")).id)
    np.testing.assert_allclose([outputs["out#1"], outputs["out#2"]], [2 * X, -X], rtol=1e-6)
    assert "share one" in failure(client.run(model, QUICK | {"collect.profile": True}))


def test_of_several_signatures_the_main_graphs_is_run_under_its_names(client):
    main, other = Graph(), Graph()
    x, y = main.input("call:0", [1, 16]), main.input("call:1", [1, 16])
    difference, negated = main.add("SUB", [x, y], "result:1"), main.add("NEG", [y], "result:0")
    doubled = other.sum(z := other.input("z", [2]), z, "doubled")
    signatures = [
        ("another", 1, {"z": z}, {"doubled": doubled}),
        ("serve", 0, {"right": y, "left": x}, {"output_0": difference, "output_1": negated}),
    ]
    model = main.save("m.tflite", negated, difference, signatures=signatures, others=[(other, [doubled])])
    ran = run(client, model, fed(3 * X, "left"), fed(X, "right", "y.npy"), {"collect.profile": True})
    np.testing.assert_allclose(list(client.tensors(ran.id).values()), [2 * X, -X], rtol=1e-6)
    assert ran.conditions["signature"] == "serve"
    assert "another" in warning(ran, "signatures_left")
    assert [(layer.name, layer.type) for layer in ran.profile] == [("output_0", "SUB"), ("output_1", "NEG")]


def test_a_state_starts_anew_for_the_outputs_and_each_sample(client):
    graph, ones = Graph(), np.eye(16, dtype="f")
    x, state = graph.input("x", [1, 16]), graph.tensor("state", [1, 16], isVariable=True)
    weights = [graph.constant(each) for each in (ones, ones, np.zeros(16, "f"))]
    model = graph.save("m.tflite", graph.add("RNN", [x, *weights, state], "y", options="RNNOptions"))
    np.save("samples.npy", np.concatenate([X, X]))
    ran = run(client, model, fed(X), {"data.files": "samples.npy"})
    for outputs in client.tensors(ran.id), *(answer.outputs for answer in client.answers(ran.id)):
        assert np.array_equal(outputs["y"].ravel(), X.ravel())


def branches():
    """Convolutions side by side and in two partitions, with the relative cost of each."""
    graph = Graph()
    x = graph.input("x", [1, 32, 32, 32])
    small, large, middle = graph.conv(x, "small", 32, 1), graph.conv(x, "large", 32, 9), graph.conv(x, "middle", 32, 3)
    x = graph.sum(graph.sum(graph.add("RELU", [large], "relu"), small, "sum"), middle, "total")
    x = graph.conv(graph.conv(graph.normalise(x, "normalised"), "largest", 32, 19), "last", 32, 5)
    return graph.save("branches.tflite", x), {"small": 1, "middle": 9, "last": 25, "large": 81, "largest": 361}


@pytest.mark.parametrize("xnnpack", [True, False])
def test_each_convolution_gets_its_own_time(client, xnnpack):
    model, costs = branches()
    ran = run(client, model, {"collect.profile": True, "timing.iterations": 21, "options.xnnpack": xnnpack})
    layers = {layer.name: layer for layer in ran.profile}
    assert sorted(costs, key=lambda name: layers[name].median_ms) == list(costs)
    assert layers["large"].nodes == (["large", "relu"] if xnnpack else ["large"])
    assert sorted(node for layer in ran.profile for node in layer.nodes) == sorted(tflite.read(Path(model)).operators)
    assert 0.4 < sum(layer.median_ms for layer in ran.profile) / ran.summary.latency_ms.median < 2.5


def test_the_profile_has_the_threads_of_the_timing(client):
    ran = run(client, made.mixed(), {"collect.profile": True, "options.threads": 3})  # or its own check would fail it
    assert (ran.conditions["threads"], len(ran.profile)) == (3, 4)


def test_kernels_that_cannot_be_matched_for_certain_are_refused():
    load("litert")
    from benchfleet_runner.engines.litert.kernels import Partition
    from benchfleet_runner.engines.litert.placement import Node, Placement

    def groups(second_reads, *kernels):
        nodes = [Node("CONV_2D", [0], [1]), Node("CONV_2D", [second_reads], [2])]
        found = Partition(Placement(nodes, [], [], [1, 2], []), [0, 1], list(kernels)).groups()
        return [(group.operators, sorted(group.kernels)) for group in found]

    conv, pack = "Convolution (NHWC, F32) IGEMM", "Pack LH (X32)"
    assert groups(0, conv, "Convert (NC, F32, QDU8)", conv) == [([0], [0]), ([1], [1, 2])]
    assert groups(1, conv, pack, conv) == [([0], [0]), ([1], [1, 2])]
    for kernels in [conv], [conv, conv, conv], [conv, "Deconvolution (NHWC, F32)"], [conv, pack, conv]:
        with pytest.raises(Fault, match="xnnpack=false"):
            groups(0, *kernels)


def test_a_named_delegate_runs_its_part_and_the_rest_is_told():
    configure("[plugins]", f'negate = "{made.delegate()}"', 'lost = "/nowhere/lib.so"')
    delegated = {"options.delegate": "negate", "options.delegate_options.gain": 2}
    with benchfleet.connect() as client:
        model, shape = made.mixed(shape=(1, -1, 4, 2)), {"inputs.x.shape": "1x6x4x2"}
        on, off = run(client, model, delegated, shape, LAYERS, sweep={"options.xnnpack": [True, False]})
        assert on.conditions["operators"] == {"delegate": 1, "xnnpack": 2, "builtin": 1}
        assert off.conditions["operators"] == {"delegate": 1, "xnnpack": 0, "builtin": 3}
        for each in on, off:
            assert "3 of 4 operators on the CPU (2 CONV_2D, 1 LOCAL_RESP" in warning(each, "nodes_on_cpu")
            assert (each.conditions["delegate"], len(each.conditions["delegate_sha256"])) == ("negate", 64)
            assert np.array_equal(client.tensors(each.id)["negated"], -2 * client.tensors(each.id)["a"])
        graph = Graph()
        inner = graph.add("NEG", [graph.input("x", [1, 16])], "inner")
        whole = run(client, graph.save("m.tflite", graph.add("NEG", [inner], "y")), delegated, fed(X), LAYERS)
        assert "nodes_on_cpu" not in codes(whole)
        assert np.array_equal(client.tensors(whole.id)["y"], 2 * X)
        assert "layers_missing" in codes(whole) or np.array_equal(client.tensors(whole.id)["inner"], -2 * X)

        def error(values):
            return failure(client.run(made.dense(), QUICK | values))

        assert "took none of the 3 operators" in error(delegated)
        assert "its only option is gain" in error({"options.delegate": "negate", "options.delegate_options.a": True})
        assert "lost cannot be loaded" in error({"options.delegate": "lost"})
        with pytest.raises(benchfleet.LabError, match="has no plugin absent"):
            error({"options.delegate": "absent"})


def test_the_health_check_gives_its_known_output(client):
    from benchfleet.engines.litert import ENGINE

    spec, expected = ENGINE.health_check(Path().absolute(), "cpu")
    assert client.tensors(run(client, spec).id)["y"].ravel().tolist() == expected["y"]


def test_resnet_agrees_with_onnx_runtime_and_a_planted_fault_comes_first(client):
    for name in "torch", "safetensors", "skimage":
        needed_package(name)
    onnx, conv = corpus.model("resnet18"), "/layer3/layer3.0/conv2/Conv"
    image = {"inputs.image.file": min(corpus.samples("resnet18").iterdir())}
    cases = [{"model": str(onnx)}, {"model": convert(onnx, "sound.tflite")}]
    a, b = run(client, {"case": cases}, image, LAYERS, {"collect.profile": True})
    found = client.diff(a, b)
    assert (found.precision, found.first_diverging, found.only_a) == ("fp32", None, [])
    assert len(found.values) == 49
    assert [layer.type for layer in b.profile].count("CONV_2D") == 20

    broken = convert(faults.plant(onnx, "broken.onnx", "coarse weights", conv), "broken.tflite")
    explained = client.explain(onnx, broken, image)
    assert (explained.ok, explained.layers[0].name) == (False, conv)
    assert all(layer.impact < explained.layers[0].impact / 100 for layer in explained.layers[1:])
