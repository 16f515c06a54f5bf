"""`explain`: which layer is to blame, and the repair."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import benchfleet
import boards
import gpus
import models
import networks
from benchfleet import BadInput, RunFailed
from benchfleet.analysis import repair
from benchfleet.analysis.conditions import differences
from benchfleet.analysis.diff_values import INFINITE
from benchfleet.formats.onnx_quantised import can_saturate
from benchfleet.report.show import show_view
from benchfleet.report.text import render
from benchfleet.results.diff import TimeDiff
from benchfleet_agent.sensors import host
from corpus import faults
from gpus import succeeded
from helpers import QUICK, needed_package, raises
from models import T, graph, node, port
from networks import DATA, SAMPLE

extended = pytest.mark.extended


def damaged(form, kind="swapped channels", at="conv1", strength=4):
    return faults.plant(networks.quantised(form), "damaged.onnx", kind, at, strength, networks.feeds()[0])


def outputs_of(model, feed):
    return onnxruntime.InferenceSession(model).run(None, feed)[0]


def relative_error(model, feed):
    a = outputs_of("float.onnx", feed)
    return np.linalg.norm(outputs_of(model, feed) - a) / np.linalg.norm(a)


def shown(client, id):
    return render(show_view(client.show(id), group_by=None, best=None, each_run=False))


def chain(path, *nodes, shape=(1, 8), **weights):
    """From x to y. Each node is a type, its inputs and its output, for which it is named."""
    made = [node(op, inputs.split(), [output], output, **dict(*more)) for op, inputs, output, *more in nodes]
    return models.save(graph(made, [port("x", shape=shape)], [port("y")], **weights), path)


@pytest.mark.parametrize(
    ("form", "kind"),
    [
        ("qdq", "wrong scale"),
        ("operator", "clipped range"),
        ("dynamic", "wrong scale"),
        ("fp16", "fp16 overflow"),
    ],
)
def test_the_damaged_layer_comes_first(client, form, kind):
    values = DATA if form == "qdq" else SAMPLE  # whose ranges clip most of this fault, so one sample is too few
    found = client.explain(networks.residual(), damaged(form, kind), values)
    assert (found.ok, found.exit_status, found.fusion, found.notes) == (False, 4, False, [])
    assert found.layers[0].name == "conv1"
    assert found.layers[0].impact > 5 * max(
        (each.impact for each in found.layers[1:] if each.name < "conv1"), default=0
    )
    assert found.layers[0].impact == pytest.approx(found.output_error, rel=0.5)


def test_a_lone_faults_impact_is_the_whole_error_and_the_result_is_stored(client):
    a, b = networks.residual(), faults.plant("float.onnx", "b.onnx", "wrong scale", "conv1", 0.5)
    found = client.explain(a, b, {"inputs.x.file": "samples/s0.npy"})
    (layer,) = found.layers
    error = relative_error(b, networks.feeds()[0])
    assert (found.ok, found.exit_status) == (False, 4)
    assert (layer.nodes, layer.tensor, layer.type) == (["conv1"], "conv1_out", "Conv")
    assert (layer.own_error, layer.impact, found.output_error) == pytest.approx((0.5, error, error), rel=1e-4)
    assert client.show("last") == found == client.explain(found.id[:8])
    assert "conv1 (Conv) is to blame" in shown(client, found.id)
    client.report(found.id)
    assert "conv1 (Conv) is to blame" in Path("report.html").read_text()
    assert [job.explanations for job in client.jobs()] == [[found.id]]


def test_impact_and_not_own_error_decides(client):
    def model(path, loud, quiet):
        steps = ("Mul", "x loud", "p"), ("Mul", "p small", "faint"), ("Mul", "x quiet", "q"), ("Add", "faint q", "y")
        return chain(path, *steps, loud=np.float32(loud), quiet=np.float32(quiet), small=np.float32(0.01))

    found = client.explain(model("a.onnx", 1, 1), model("b.onnx", 2, 1.1))
    assert [(each.name, round(each.own_error, 3)) for each in found.layers] == [("q", 0.1), ("p", 1)]
    assert "generated" in found.notes[0]
    assert "ok=False" in repr(found)
    assert found.to_dict()["layers"][0]["name"] == "q"


def test_a_tiny_own_error_that_is_amplified_is_found(client):
    def model(path, factor):
        steps = ("Add", "x large", "p"), ("Mul", "p factor", "q"), ("Sub", "q large", "y")
        return chain(path, *steps, large=np.float32(1000), factor=np.float32(factor))

    assert client.explain(model("a.onnx", 1), model("b.onnx", 1.0005)).layers[0].name == "q"


def test_a_tensor_that_b_scales_and_scales_back_is_not_blamed(client):
    def model(path, scale, fault):
        steps = ("MatMul", "x u", "p"), ("Relu", "p", "r"), ("MatMul", "r v", "q"), ("Mul", "q fault", "y")
        u, v = models.dense_weights(), models.dense_weights(1)
        return chain(path, *steps, u=u / scale, v=v * scale, fault=np.float32(fault))

    found = client.explain(model("a.onnx", 1, 1), model("b.onnx", 4, 1.01))
    assert [each.name for each in found.layers] == ["y"]
    assert "B scales 2 tensors" in found.notes[0]


def test_names_that_stand_for_other_tensors_are_doubted(client):
    def model(path, first, gain):
        names = ["x", *map(str, range(first, first + 6)), "y"]
        steps = [("Tanh", names[at], names[at + 1]) for at in range(7)]
        steps[::2] = [("MatMul", f"{names[at]} w{at}", names[at + 1]) for at in (0, 2, 4, 6)]
        weights = {f"w{at}": models.dense_weights(at) / 3 * (gain if at == 6 else 1) for at in (0, 2, 4, 6)}
        return chain(path, *steps, **weights)

    found = client.explain(model("a.onnx", 10, 1), model("b.onnx", 11, 1.5))
    assert any("Do not trust this ranking" in each for each in found.notes)


@extended
@pytest.mark.parametrize(("dtype", "gain", "status"), [(np.int8, 1.1, 0), (np.int16, 1.1, 4), (np.int16, 1, 0)])
def test_sixteen_bit_integers_are_held_to_more_than_eight(client, dtype, gain, status):
    steps = ("QuantizeLinear", "x s z", "q"), ("DequantizeLinear", "q t z", "d"), ("Relu", "d", "y")
    b = onnx.load(chain("b.onnx", *steps, s=np.float32(0.01), t=np.float32(0.01 * gain), z=dtype(0)))
    b.opset_import[0].version = 21
    onnx.save(b, "b.onnx")
    a = chain("a.onnx", ("Identity", "x", "d"), ("Relu", "d", "y"))
    np.save("x.npy", np.linspace(0.1, 1, 8, dtype="f")[None])
    assert client.explain(a, "b.onnx", {"inputs.x.file": "x.npy"}).exit_status == status


def test_an_index_that_differs_is_put_in_place_and_a_loop_is_one_layer(client):
    def model(path, op):
        body = graph(
            [node("Identity", ["go"], ["on"]), node("Add", ["v", "picked"], ["w"])], [], [port("on", T.BOOL), port("w")]
        )
        body.input.extend([port("i", T.INT64, []), port("go", T.BOOL, []), port("v")])
        steps = (op, "x", "at", {"axis": 1}), ("GatherElements", "x at", "picked", {"axis": 1})
        return chain(path, *steps, ("Loop", "trips yes x", "y", {"body": body}), trips=np.int64(2), yes=np.True_)

    found = client.explain(model("a.onnx", "ArgMax"), model("b.onnx", "ArgMin"))
    assert [(each.name, each.impact) for each in found.layers] == [("at", pytest.approx(found.output_error))]


def test_a_fault_in_a_fusion_is_called_that(client):
    """ONNX Runtime folds a factor into the weights of the Conv before it, and here they overflow."""
    steps = ("Mul", "x small", "p"), ("Conv", "p w", "q"), ("Mul", "q large", "y")
    weights = {"small": np.float32(1e-30), "w": np.full((2, 2, 1, 1), 1e20, "f"), "large": np.float32(1e20)}
    model = chain("m.onnx", *steps, shape=(1, 2, 4, 4), **weights)
    found = client.explain(model, set_a={"options.optimization": "none"})
    assert (found.ok, found.fusion, found.layers) == (False, True, [])
    assert found.dumped_error < 1e-6
    assert "The fault is in a fusion" in shown(client, found.id)


@pytest.mark.parametrize("files", ["samples", pytest.param("{datasets.val}", marks=extended)])
def test_the_samples_that_differ_most_are_dumped(client, files):
    a, b = networks.residual(), damaged("qdq")
    gpus.configure(f'[datasets]\nval = "{Path.cwd()}/samples"')
    errors = {f"s{number}": relative_error(b, feed) for number, feed in enumerate(networks.feeds())}
    found = client.explain(a, b, {"data.files": files, "dims.batch": 2}, worst=2)
    assert found.samples == sorted(errors, key=errors.get, reverse=True)[:2]
    assert found.layers[0].name == "conv1"
    assert found.output_error == pytest.approx(
        np.sqrt(np.mean([errors[each] ** 2 for each in found.samples])), rel=1e-3
    )


def test_stored_runs_need_no_file_but_do_need_a_dump(client):
    b, a = (
        damaged("qdq"),
        networks.residual("large/a.onnx", save_as_external_data=True, location="w.bin", size_threshold=0),
    )
    cases = [{"model": a}, {"model": b, "collect": {"layers": True}}, {"model": b}]
    first, dumped, plain = succeeded(client.run({"case": cases}, QUICK | SAMPLE))
    for path in a, b, "large/w.bin":
        Path(path).unlink()
    assert client.explain(first.id, dumped.id).layers[0].name == "conv1"
    with raises("no_result", BadInput) as caught:
        client.explain(first.id, plain.id)
    caught.match(rf"(?s){plain.id[:8]} .*layer dumps.*`collect.layers`.*benchfleet explain .*a\.onnx")


def test_a_model_that_cannot_be_matched_says_what_to_do(client):
    a = chain("a.onnx", ("Sin", "x", "p"), ("Cos", "p", "y"))
    b = chain("b.onnx", ("Tan", "x", "other"), ("Cos", "other", "y"))
    with raises("not_comparable", BadInput) as caught:
        client.explain(a, b)
    caught.match(r"(?s)no layer of B.*`maps=")
    assert client.explain(a, b, maps=["p=other"]).layers[0].name == "p"


@pytest.mark.extended
@pytest.mark.parametrize(
    ("b", "options", "code", "fact"),
    [
        (None, {}, "missing_argument", "second model"),
        ("abcdef", {}, "not_found", "abcdef.*stored job"),
        ({"model": "float.onnx", "sweep": {"seed": [1, 2]}}, {}, "ambiguous", "2 cases or sweep points"),
        ("float.onnx", {"set_b": DATA}, "not_comparable", "only B has"),
        ("float.onnx", {"repair": "nowhere/out.onnx"}, "cannot_write", "nowhere/out.onnx.*folder"),
        ("float.onnx", {"repair": "out.onnx"}, "unsupported", "quantised or fp16 ONNX"),
        ("float.onnx", {"repair": "float.onnx"}, "conflict", "float.onnx is one of the two"),
    ],
)
def test_what_cannot_be_explained_is_refused(client, b, options, code, fact):
    with raises(code, BadInput) as caught:
        client.explain(networks.residual(), b, **options)
    caught.match(fact)


def test_a_run_that_fails_is_the_jobs_fault(client):
    with raises("run_failed", RunFailed) as caught:
        client.explain(chain("a.onnx", ("Sin", "x", "y")), chain("b.onnx", ("NoSuchOp", "x", "y")))
    caught.match("run of B")
    assert caught.value.exit_status == 1


@pytest.mark.parametrize(
    ("form", "kind", "layers"),
    [
        ("qdq", "clipped range", ["conv1"]),
        pytest.param("operator", "swapped channels", ["conv1"], marks=extended),
        pytest.param("dynamic", "wrong scale", ["conv1"], marks=extended),
        pytest.param("fp16", "fp16 overflow", ["conv1"], marks=extended),
    ],
)
def test_a_repair_puts_back_the_damaged_layer_alone(client, form, kind, layers):
    brief = {"timing.warmup": "0", "timing.iterations": 3}
    found = client.explain(networks.residual(), damaged(form, kind), DATA | brief, repair="out.onnx", worst=1)
    assert (found.ok, found.repair.layers, found.repair.file) == (False, layers, "out.onnx")
    assert found.repair.output_error < min(found.output_error / 5, 0.02)
    assert found.repair.latency_ratio > 0
    onnx.checker.check_model("out.onnx")
    weights = [numpy_helper.to_array(each) for each in onnx.load("out.onnx").graph.initializer if len(each.dims) == 4]
    assert sorted(each.dtype == np.float32 for each in weights) == [False, False, True]
    assert client.explain(found.id) == found


@extended
@pytest.mark.parametrize("form", ["qdq", "operator"])
def test_signed_weights_are_blamed_and_repaired_too(client, form):
    b = faults.plant(networks.quantised(form, "int7"), "b.onnx", "swapped channels", "conv1", 4)
    found = client.explain("float.onnx", b, DATA | QUICK, repair="out.onnx", worst=1)
    assert (found.ok, found.layers[0].name, found.repair.layers, found.notes) == (False, "conv1", ["conv1"], [])
    assert found.repair.output_error < min(found.output_error / 5, 0.02)


@pytest.mark.parametrize("form", ["qdq", "operator"])
def test_only_full_range_signed_weights_can_saturate(form):
    found = [can_saturate(Path(networks.quantised(form, each))) for each in ("int8", "int7", "uint8")]
    assert found == [True, False, False]


def test_weights_that_meet_floats_cannot_saturate():
    steps = ("DequantizeLinear", "w s", "d"), ("MatMul", "x d", "y")
    assert not can_saturate(Path(chain("m.onnx", *steps, w=np.full((8, 8), 127, np.int8), s=np.float32(1))))


def test_saturation_is_named_on_a_cpu_without_vnni_alone(client):
    found = client.explain(networks.residual(), networks.quantised("operator", "int8"), SAMPLE)
    assert any("reduce_range" in each for each in found.notes) == (host.vnni() == "false")


def test_a_run_that_did_not_record_vnni_does_not_differ_in_it():
    assert differences({}, {"vnni": "true"}) == differences({"vnni": "false"}, {}) == []
    assert [each.key for each in differences({"vnni": "false"}, {"vnni": "true"})] == ["vnni"]


@extended
def test_an_explanation_is_a_table(client):
    needed_package("pandas")
    table = client.explain(networks.residual(), damaged("dynamic"), SAMPLE).to_pandas()
    assert table.loc[table.impact.idxmax(), ["name", "tensor"]].tolist() == ["conv1", "conv1_out"]


@extended
def test_a_range_that_integer_operators_share_takes_its_reader_along(client):
    model = onnx.load(networks.quantised("operator"))
    for each in model.graph.initializer:
        if each.name == "conv1_out_scale":
            each.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(each) / 20, each.name))
    onnx.save(model, "narrow.onnx")
    found = client.explain("float.onnx", "narrow.onnx", SAMPLE, repair="out.onnx")
    assert found.repair.nodes == ["conv1", "relu1", "conv2"]
    assert relative_error("out.onnx", networks.feeds()[0]) == pytest.approx(found.repair.output_error, rel=1e-3)


def test_a_sound_model_is_not_repaired(client):
    found = client.explain(networks.residual(), networks.quantised("qdq"), SAMPLE, repair="out.onnx")
    assert (found.ok, found.exit_status, found.repair) == (True, 0, None)
    assert not Path("out.onnx").exists()
    assert found.notes == ["No repaired model was written: the outputs do not differ."]


def test_the_fewest_layers_are_chosen_and_of_those_the_cheapest():
    def row(name, a_ms):
        return TimeDiff(name, a_ms, 1, 1 - a_ms, True, [], [], None, [name], False)

    impacts = {"slow": 0.3, "quick": 0.25, "free": 0.01, "last": 0.02}
    costs = repair.added_ms(
        {name: [name] for name in impacts}, [row("slow", 9), row("quick", 2), row("free", 1), row("last", 9)]
    )
    order = repair.ranked(impacts, costs, {})
    assert order == ["quick", "slow", "free", "last"]
    assert repair.fewest(order, "slow", lambda chosen: bool(chosen & {"slow", "quick"})) == {"quick"}
    assert repair.fewest(order, "slow", lambda chosen: chosen >= {"slow", "last"}) == {"slow", "last"}
    assert repair.fewest(order, "last", lambda chosen: "last" in chosen or len(chosen) > 1) == {"last"}
    assert repair.fewest(order, "slow", lambda chosen: False) is None
    assert repair.ranked({"a": INFINITE, "b": 1}, {}, {"a": ["c"]}) == ["a", "c", "b"]


@extended
def test_an_operator_explains_and_repairs_on_a_fleet(lab):
    admin = lab.serve()
    lab.agent("board")
    values = {"on": "all", "data.files": "samples", "timing.iterations": 3}
    with benchfleet.connect("theirs") as operator:
        assert operator.login(lab.invite("operator"), name="someone").role == "operator"
        found = operator.explain(networks.residual(), damaged("qdq"), values, repair="out.onnx")
    assert (found.exit_status, found.device, found.repair.layers) == (4, "board/cpu", ["conv1"])
    assert admin.explain(found.id) == found

    assert admin.store_gc(older_than=0, delete=True).ok
    assert admin.store_check().ok
    with raises("not_found", BadInput) as caught:
        admin.show(found.id)
    caught.match(found.id)


@extended
def test_b_may_run_on_tensorrt(client):
    gpus.configure(gpus.simulated())
    a, b = networks.residual(), faults.plant("float.onnx", "b.onnx", "wrong scale", "conv2")
    found = client.explain(a, b, DATA, set_b={"engine": "tensorrt"}, worst=1)
    assert (found.device, found.layers[0].name, found.notes) == ("local/cuda:0", "conv2", [])


@extended
def test_b_may_run_on_torch(client):
    needed_package("torch")
    import torch

    class Network(torch.nn.Module):
        def forward(self, x):
            return (1.5 * x.sin()).tanh()

    torch.export.save(torch.export.export(Network(), (torch.ones(1, 8),)), "b.pt2")
    a = chain("a.onnx", ("Sin", "x", "sin"), ("Mul", "sin k", "mul"), ("Tanh", "mul", "y"), k=np.float32(1))
    found = client.explain(a, "b.pt2")
    assert [each.name for each in found.layers] == ["mul"]
    assert found.dumped_error == pytest.approx(found.output_error)


@extended
def test_b_may_run_on_a_ti_board_with_a_map(client):
    gpus.configure(boards.am57x())
    frame = np.frombuffer(boards.frames()[0], np.uint8).reshape(1, 3, 4, 6)
    np.save("frame.npy", frame), np.save("x.npy", frame / np.float32(255))
    steps = ("Relu", "x", "norm"), ("Flatten", "norm", "flat"), ("MatMul", "flat w", "y")
    a = chain("a.onnx", *steps, shape=frame.shape, w=np.ones((72, 10), np.float32))
    sides = {"set_a": {"inputs.x.file": "x.npy"}, "set_b": {"inputs.input.file": "frame.npy"}}
    Path("map.toml").write_text('norm = "batchnorm_1"\ny = { name = "output", scale = 0.004 }')
    found = client.explain(a, boards.model(), **sides, maps=["map.toml"], any_inputs=True)
    assert found.layers[0].nodes[-1] == "y"
    assert found.device == "local/tidl"
    assert "kept no outputs" in found.notes[0]
