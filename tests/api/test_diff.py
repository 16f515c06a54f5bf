"""`diff`: the first layer that diverges, and the layers that account for a change in time."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import models
import networks
from benchfleet import BadInput
from benchfleet.analysis import diff_times, diff_values
from benchfleet.formats import squeezenet
from benchfleet.report.diffs import diff_view
from benchfleet.report.text import render
from benchfleet.results import LayerTime
from corpus import faults
from gpus import succeeded
from helpers import QUICK, raises
from models import T, graph, node, port

DUMPS = QUICK | {"collect.layers": True}
FP32 = diff_values.DEFAULTS["fp32"]


def shown(diff):
    return render(diff_view(diff, everything=False))


@pytest.mark.extended
def test_one_weight_changed_in_the_middle_of_a_network_names_that_layer(client):
    model = onnx.load_model_from_string(squeezenet.build())
    onnx.save(model, "a.onnx")
    convolutions = [each for each in model.graph.node if each.op_type == "Conv"]
    changed = convolutions[len(convolutions) // 2]
    weights = next(each for each in model.graph.initializer if each.name == changed.input[1])
    values = numpy_helper.to_array(weights).copy()
    values[0, 0, 0, 0] += 0.01
    weights.CopyFrom(numpy_helper.from_array(values, weights.name))
    onnx.save(model, "b.onnx")

    cases = [{"model": "a.onnx"}, {"model": "b.onnx"}, {"model": "a.onnx", "options": {"optimization": "none"}}]
    a, b, unfused = succeeded(client.run({"case": cases}, DUMPS))
    found = client.diff(a, b)
    assert found.exit_status == 4
    assert found.first_diverging == found.first_changed == changed.output[0]
    assert found.conditions[0].key == "model_sha256"
    assert f"first diverging: {changed.output[0]}" in shown(found)
    assert client.diff(a, b, rtol=0.5).first_diverging is None
    other_kernels = client.diff(a, unfused)
    assert other_kernels.first_diverging is None
    assert len(other_kernels.values) > 60


def test_an_output_in_the_middle_keeps_its_place_and_unlike_runs_are_an_error(client):
    def chain(path, factor, names=("middle", "late", "y")):
        nodes = [
            node("Mul", ["x", "k"], [names[0]]),
            node("Sin", [names[0]], [names[1]]),
            node("Cos", [names[1]], [names[2]]),
        ]
        return models.save(
            graph(nodes, [port("x", shape=[8])], [port(names[2]), port(names[0])], k=np.float32(factor)), path
        )

    cases = [{"model": chain("a.onnx", 1)}, {"model": chain("b.onnx", 1.01)}, {"model": chain("c.onnx", 1, "pqr")}]
    cases += [{"model": "a.onnx", "seed": 1}, {"model": "b.onnx", "tolerance": {"rtol": 0.02, "cosine": 0.99}}]
    a, b, renamed, seeded, lenient = succeeded(client.run({"case": cases}, DUMPS))
    assert client.diff(a, b).first_diverging == "middle"
    assert client.diff(a, lenient).first_diverging is None
    assert [(each.name_b, each.ok) for each in client.diff(a, renamed, maps=["y=r"]).values] == [
        ("p", True),
        ("r", True),
    ]
    assert client.diff(a, renamed).first_diverging is None
    assert client.diff(a, renamed, maps=["y=p"]).first_diverging
    assert client.diff(a, seeded, any_inputs=True).first_diverging == "middle"
    for other, options, code, fact in (
        (seeded, {}, "not_comparable", "different inputs"),
        (renamed, {"maps": ["y=s"]}, "unknown_name", "B has no tensor s"),
        (b, {"times": True}, "no_result", "`collect.profile`"),
    ):
        with raises(code, BadInput) as caught:
            client.diff(a, other, **options)
        caught.match(fact)


def test_layouts_and_scales_are_taken_into_account(client):
    image, scale = port("x", shape=[1, 3, 4, 5]), {"scale": np.float32(1 / 100), "zero": np.uint8(128)}
    plain = graph([node("Sin", ["x"], ["y"])], [image], [port("y")])
    steps = [
        node("Sin", ["x"], ["s"]),
        node("Transpose", ["s"], ["t"], perm=[0, 2, 3, 1]),
        node("QuantizeLinear", ["t", "scale", "zero"], ["y"]),
    ]
    bare = [
        node("Sin", ["x"], ["s"]),
        node("Div", ["s", "scale"], ["t"]),
        node("Transpose", ["t"], ["u"], perm=[3, 2, 1, 0]),
        node("Cast", ["u"], ["y"], to=T.INT8),
    ]
    made = (
        plain,
        graph(steps, [image], [port("y", T.UINT8)], **scale),
        graph(bare, [image], [port("y", T.INT8)], **scale),
    )
    a, quantised, integers = succeeded(
        client.run({"case": [{"model": models.save(each, f"{at}.onnx")} for at, each in enumerate(made)]}, QUICK)
    )
    found = client.diff(a, quantised)
    assert (found.precision, found.values[0].ok, found.values[0].note) == ("int8", True, "channels last in B")
    assert 0 < found.values[0].max_abs <= 0.0051
    Path("map.toml").write_text("y = { transpose = [3, 2, 1, 0] }")
    with raises("not_comparable", BadInput) as caught:
        client.diff(a, integers, maps=["map.toml"])
    caught.match("no tensor in common")
    Path("map.toml").write_text("y = { transpose = [3, 2, 1, 0], scale = 0.01 }")
    assert client.diff(a, integers, maps=["map.toml"], atol=0.011, cosine=0.999).values[0].ok


@pytest.mark.parametrize(
    ("a", "b", "ok", "nan"),
    [
        ([1, np.nan, np.inf], [1, np.nan, np.inf], True, 0),
        ([1, 2, np.inf], [1, np.nan, -np.inf], False, 2),
        ([0.0, 0.0], [0.0, 0.0], True, 0),
        ([1e-9, 0], [0, 1e-9], True, 0),
        ([-3e38, 1, 2], [-3e38, 1, 2.1], False, 0),  # a mask must not hide the rest
        ([-3e38, 1], [0.0, 1], False, 0),
        ([1e308, 1], [-1e308, 1], False, 0),
        ([100_000, 1], [100_001, 1], False, 0),
        ([1.0, 2], [1.0, 2, 3], False, 0),
        ([], [], True, 0),
    ],
)
def test_awkward_values(a, b, ok, nan, monkeypatch):
    monkeypatch.setattr(diff_values, "CHUNK", 2)
    found = diff_values.compare("t", np.array(a), np.array(b), FP32)
    assert (found.ok, found.nan) == (ok, nan)
    assert np.isfinite([found.max_abs or 0, found.cosine or 0]).all()


def test_layers_meet_across_fusions_by_their_nodes():
    def layer(name, ms, *nodes):
        return LayerTime(name, ms, ms, ms, 0, nodes=list(nodes) or None)

    a = [layer("conv1", 1), layer("relu1", 0.25), layer("conv2", 1), layer("add", 0.5), layer("pool", 1)]
    b = [
        layer("conv1 + relu1", 1, "conv1", "relu1"),
        layer("k0", 3, "conv2"),
        layer("k1", 1, "conv2", "add"),
        layer("copy", 0.5),
        layer("pool", 1),
    ]
    rows = [(each.name, each.delta_ms, each.matched) for each in diff_times.compare(a, b)]
    assert rows == [("conv2 + add", 2.5, True), ("copy", 0.5, False), ("conv1 + relu1", -0.25, True), ("pool", 0, True)]
    (row,) = diff_times.compare(
        [layer("fc", 2)], [layer("fc_quant", 0.5), layer("fc_output_0_output_quantized_cast", 0.25)]
    )
    assert (row.name, row.delta_ms, row.matched) == ("fc", -1.25, True)


def test_one_layer_made_heavier_comes_first(client):
    def network(path, kernel):
        nodes, weights = [], {}
        for at in range(5):
            size = kernel if at == 2 else 1
            weights[f"w{at}"] = np.full((16, 16, size, size), 0.01, np.float32)
            nodes.append(node("Conv", [f"t{at}", f"w{at}"], [f"t{at + 1}"], f"conv{at}", pads=[size // 2] * 4))
        return models.save(graph(nodes, [port("t0", shape=[1, 16, 48, 48])], [port("t5")], **weights), path)

    values = QUICK | {"collect.profile": True, "options.optimization": "basic", "timing.iterations": 9}
    a, b = succeeded(client.run({"case": [{"model": network("a.onnx", 1)}, {"model": network("b.onnx", 15)}]}, values))
    found = client.diff(a, b, times=True)
    assert (found.ok, len(found.times), found.times[0].name) == (True, 5, "conv2")
    assert re.match(r"largest changes of 5.*\nconv2 ", shown(found))


@pytest.mark.parametrize(("gain", "ok"), [(0.01, False), (0.5, False), (1.05, True), (1.9, False)])
def test_a_wrong_scale_is_outside_even_the_coarsest_tolerance(gain, ok):
    a = np.linspace(-3, 5, 50)
    found = diff_values.compare("y", a, a * gain, diff_values.DEFAULTS["int8"])
    assert (found.ok, found.note) == (ok, None if ok else f"B is {gain} times A")


def test_an_output_that_was_not_compared_is_no_agreement(client):
    def model(op, *outputs):
        nodes = [node("Sin", ["x"], ["middle"]), *(node(op, ["middle"], [each]) for each in outputs)]
        ports = [port(each, T.FLOAT, [4]) for each in outputs]
        return {"model": models.save(graph(nodes, [port("x", T.FLOAT, [4])], ports), f"{op}.onnx")}

    a, b, lone = succeeded(client.run({"case": [model("Relu", "y"), model("Neg", "p", "q"), model("Cos", "z")]}, DUMPS))
    found = client.diff(a, b)
    assert (found.exit_status, found.outputs_left) == (5, ["y"])
    assert "the output y was not compared" in shown(found)
    assert client.diff(a, b, maps=["y=q"]).first_diverging == client.diff(a, lone).first_diverging == "y"
    assert diff_values.compare("y", np.full(3, np.nan), np.full(3, np.nan), FP32).ok is None


@pytest.mark.extended
@pytest.mark.parametrize("weights", ["uint8", "int7"])
@pytest.mark.parametrize("form", ["qdq", "operator"])
def test_a_sound_quantised_model_does_not_diverge_and_its_layers_meet(client, form, weights):
    values = {**DUMPS, **networks.SAMPLE, "collect.profile": True}
    cases = [{"model": networks.residual()}, {"model": networks.quantised(form, weights)}]
    a, b = succeeded(client.run({"case": cases}, values))
    for found in client.diff(a, b), client.diff(b, a):
        assert found.first_diverging is None
        assert len(found.values) >= 6
        assert min(each.cosine for each in found.values) > 0.999
    found = client.diff(a, b)
    assert "relu0_out" in {each.name for each in found.values}
    assert "conv0_out" in found.only_a
    assert sorted(each.nodes for each in found.times if not each.conversion and each.matched) == [
        ["conv0", "relu0"],
        ["conv1", "relu1"],
        ["conv2", "sum", "relu2"],
        ["fc"],
        ["flatten"],
        ["pool"],
    ]
    assert {each.name for each in found.times if not each.conversion} >= {"conv0", "conv2", "fc"}
    inserted = [each for each in found.times if each.conversion]
    assert len(inserted) + 6 == len(found.times)
    assert "QuantizeLinear" in {each.type for each in inserted}


@pytest.mark.extended
@pytest.mark.parametrize("form", ["qdq", "operator"])
def test_layers_meet_when_no_node_has_a_name(client, form):
    paths = networks.quantised(form), "float.onnx"
    for path in paths:
        model = onnx.load(path)
        for each in model.graph.node:
            each.name = ""
        onnx.save(model, path)
    b, a = succeeded(
        client.run({"case": [{"model": path} for path in paths]}, {**DUMPS, **networks.SAMPLE, "collect.profile": True})
    )
    rows = [each.nodes for each in client.diff(a, b).times if each.matched]
    assert all(each in rows for each in (["conv0_out", "relu0_out"], ["conv2_out", "sum_out", "relu2_out"], ["logits"]))


def test_a_dump_of_chosen_layers_has_the_value_that_their_readers_see(client):
    cases = [{"model": networks.residual()}, {"model": networks.quantised("qdq")}]
    a, b = succeeded(client.run({"case": cases}, {**QUICK, **networks.SAMPLE, "collect.layers": "relu0_out"}))
    first, _ = client.diff(a, b).values
    assert (first.name, first.name_b, first.cosine > 0.999) == ("relu0_out", "relu0_out_DequantizeLinear_Output", True)


def test_a_damaged_quantised_model_is_left_to_explain(client):
    sound = networks.quantised("qdq")
    damaged = [faults.plant(sound, f"{at}.onnx", "wrong scale", "conv1", at) for at in (-2, 0.4)]
    cases = [{"model": each} for each in ("float.onnx", *damaged)]
    a, b, mild = succeeded(client.run({"case": cases}, DUMPS | networks.SAMPLE))
    found = client.diff(a, b)
    assert (found.exit_status, found.first_diverging) == (4, "relu1_out")
    said = " ".join(shown(found).split())
    assert said.startswith("the outputs differ")
    assert f"benchfleet explain {a.id[:8]} {b.id[:8]}" in said
    found = client.diff(a, mild)
    assert (found.first_diverging, found.first_jump) == (None, "relu1_out")


def test_a_change_has_an_interval_over_the_pairs():
    def profile(slow, drift):
        return [LayerTime(name, 0, 0, ms + drift, 0) for name, ms in (("same", 1), ("changed", 2 + slow))]

    a, b = ([profile(slow, drift) for drift in (0, 1, 2, 3)] for slow in (0, 0.5))
    paired, unpaired = (diff_times.changes(a, b, each, 0.95) for each in (True, False))
    assert [(each.name, each.low_ms, each.high_ms) for each in paired] == [
        ("changed", 0.499, 0.501),
        ("same", -0.001, 0.001),
    ]
    assert (unpaired[0].low_ms, unpaired[0].high_ms) == pytest.approx((-1.7337, 2.7337), abs=1e-3)
    assert diff_times.changes(a[:1], b[:1], True, 0.95)[0].low_ms is None


def test_fused_kernels_without_names_are_told_their_nodes(client):
    model = onnx.load(networks.residual())
    for each in model.graph.node:
        each.name = ""
    onnx.save(model, "unnamed.onnx")
    for level in "all", "extended", "none":
        run = succeeded(client.run("unnamed.onnx", {**QUICK, "collect.profile": True, "options.optimization": level}))
        told = [node for layer in run.profile for node in layer.nodes]
        assert sorted(told) == sorted(each.output[0] for each in model.graph.node)
        assert all(layer.type.endswith("Conv") == ("conv" in "".join(layer.nodes)) for layer in run.profile)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"trt_fp16_enable": "True"}, "fp16"),
        ({"trt_fp16_enable": "1", "trt_int8_enable": "1"}, "int8"),
        ({"trt_fp16_enable": "0", "trt_int8_use_native_calibration_table": "1"}, "tf32"),
        ({"precision": "FP16"}, "fp16"),
    ],
)
def test_the_tolerance_follows_a_providers_precision(options, expected):
    assert diff_values.precision(SimpleNamespace(conditions={"gpu": "any", "provider_options": options})) == expected
