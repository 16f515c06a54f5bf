"""`reduce`, on faults that a test engine plants and on those of the real ONNX Runtime."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import benchfleet
import models
import plugins
from helpers import cli, cli_json, raises
from models import T, graph, node, port

PLANTED = {"engine": "planted"}


@pytest.fixture(autouse=True)
def planted(monkeypatch):
    plugins.use_site(monkeypatch)
    plugins.install_standin("planted")


def attention(**options):
    """Three branches whose nodes take turns in the file, with a shape that is computed."""
    random = np.random.RandomState(0)
    nodes = [node("Tanh", ["x"], ["t"], "first"), node("Shape", ["t"], ["size"], "shape")]
    nodes += [node("MatMul", ["t", f"w{part}"], [f"{part}0"], f"{part}/MatMul") for part in "qkv"]
    nodes += [node("Constant", [], ["one"], "one", value=onnx.numpy_helper.from_array(np.float32(1)))]
    nodes += [node("Add", [f"{part}0", "one"], [part], f"{part}/Add") for part in "qkv"]
    nodes += [node("Mul", ["q", "k"], ["s"], "scores"), node("Reshape", ["s", "size"], ["r"], "reshape")]
    nodes += [node("Add", ["r", "v"], ["y"], "last")]
    weights = {f"w{part}": random.randn(24, 24).astype(np.float32) for part in "qkv"}
    made = graph(nodes, [port("x", shape=["batch", 24])], [port("y", shape=["batch", 24])], **weights)
    return models.save(made, **options)


def reduced(client, options, model=None, values=(), output="out"):
    return client.reduce(model or attention(), PLANTED | dict(values), set_b={"options": options}, output=output)


def test_a_wrong_node_is_left_alone_in_a_folder_that_reproduces_it(client):
    np.save("x.npy", x := np.random.RandomState(1).randn(3, 24).astype(np.float32))
    result = reduced(client, {"wrong": ["k/MatMul"]}, values={"inputs.x.file": "x.npy"})
    assert (result.nodes, result.folder, result.total_nodes, result.exit_status) == (["k/MatMul"], "out", 11, 0)
    assert result.checks == len(client.jobs(tags={"search": result.id})) <= 7
    assert client.show("last") == result
    Path("out").rename("sent")
    onnx.checker.check_model(model := onnx.load("sent/model.onnx"), full_check=True)
    ((kept,), (weights,)) = model.graph.node, model.graph.initializer
    assert (kept.name, weights.name) == ("k/MatMul", "wk")
    np.testing.assert_allclose(np.load("sent/inputs.npz")["t"], np.tanh(x), atol=1e-6)
    expected = np.load("sent/expected.npz")["k0"]
    np.testing.assert_allclose(expected, np.tanh(x) @ onnx.numpy_helper.to_array(weights), atol=1e-4)
    np.testing.assert_allclose(client.tensors(client.run("sent/spec.toml"))["k0"], 1.1 * expected, atol=1e-4)
    text = Path("sent/report.txt").read_text()
    assert text.startswith("planted 1.0 gives wrong values for MatMul") and "python: 3." in text
    client.report(result)
    assert "k/MatMul" in Path("report.html").read_text()


@pytest.mark.extended
@pytest.mark.parametrize(
    ("options", "nodes"),
    [
        ({"wrong": ["v/MatMul", "v/Add"]}, ["v/MatMul", "v/Add"]),
        ({"wrong": ["reshape"], "inexact": "first"}, ["reshape"]),
        ({"wrong": ["first"], "nan": "scores"}, ["scores"]),
        ({"refuse": ["scores", "q/MatMul"]}, ["scores"]),
    ],
    ids=["fused", "beside a small error", "NaN after an error", "after another refusal"],
)
def test_it_keeps_to_the_same_failure(client, monkeypatch, options, nodes):
    result = reduced(client, options, attention(save_as_external_data=True, location="w.bin", size_threshold=0))
    assert result.nodes == nodes
    assert not Path("out/w.bin").exists()
    onnx.checker.check_model("out/model.onnx", full_check=True)
    if "refuse" not in options:
        monkeypatch.chdir("out")
        cli(*Path("report.txt").read_text().split("benchfleet ")[-1].split(), status=4)


@pytest.mark.extended
def test_a_crash_needs_no_second_side_and_gets_real_values(client):
    result = cli_json("reduce", attention(), "--engine", "planted", "--set", "options.crash=q/Add", "-o", "a/b")
    assert (result["nodes"], "SIGSEGV" in result["failure"]) == (["q/Add"], True)
    assert np.load("a/b/inputs.npz")["q0"].std() > 1
    assert "SIGSEGV" in cli("run", "a/b/spec.toml", status=1).stdout


@pytest.mark.extended
def test_the_failures_of_onnx_runtime(client):
    chain = [node("Relu", ["x"], ["a"], "a"), node("SplitToSequence", ["a"], ["parts"], "split")]
    chain += [node("SequenceAt", ["parts", "nine"], ["b"], "pick"), node("Neg", ["b"], ["y"], "neg")]
    models.save(graph(chain, [port("x", shape=[4])], [port("y")], nine=np.int64(9)), "index.onnx")
    assert client.reduce("index.onnx", output="index").nodes == ["split", "pick"]

    casts = [node("Cast", ["x"], ["a"], "down", to=T.BFLOAT16), node("Cosh", ["a"], ["b"], "</td>\x1b[31m")]
    casts += [node("Cast", ["b"], ["y"], "up", to=T.FLOAT)]
    models.save(graph(casts, [port("x", shape=[4])], [port("y")]), "type.onnx", opset=22)
    assert "\x1b" not in cli("reduce", "type.onnx", "-o", "type").stdout + Path("type/report.txt").read_text()
    assert client.show("last").types == ["Cosh"]
    assert "Cosh" in client.run("type/spec.toml").runs[0].error.message


@pytest.mark.extended
def test_the_worst_sample_is_taken(client):
    Path("samples").mkdir()
    for name, value in ("a", 0), ("b", 2), ("c", 0):
        np.save(f"samples/{name}.npy", np.full(24, value, np.float32))
    assert reduced(client, {"wrong": ["first"]}, values={"data.files": "samples"}).nodes == ["first"]
    assert (np.load("out/inputs.npz")["x"] == 2).all()


@pytest.mark.extended
def test_where_there_is_nothing_to_reduce_it_says_so(client):
    noise = [node("RandomUniformLike", ["x"], ["a"], "noise"), node("Neg", ["a"], ["y"], "neg")]
    models.save(graph(noise, [port("x", shape=[64])], [port("y")]), "noise.onnx")
    for words, reason in (
        ([attention()], "runs without an error"),
        (["model.onnx", "--set-b", "options.threads=1"], "outputs agree"),
        (["model.onnx", "--set", "options.provider=NoSuchExecutionProvider"], "the cause is a setting"),
        (["noise.onnx", "--set-b", "options.threads=1"], "from one run to the next"),
    ):
        result = cli_json("reduce", *words, "-o", "out", status=5)
        assert (result["nodes"], result["folder"], reason in result["reason"]) == ([], None, True)
    assert not Path("out").exists()
    with pytest.raises(benchfleet.RunFailed, match="A fails and B does not"):
        client.reduce("model.onnx", PLANTED, set_a={"options.crash": "last"}, output="out")


def test_what_is_refused_before_anything_runs(client):
    Path("used").mkdir(), Path("used/notes").touch()
    for code, arguments in (
        ("cannot_write", {"output": "used"}),
        ("cannot_write", {"output": "used/notes/out"}),
        ("conflict", {"set_b": {"model": "other.onnx"}}),
        ("ambiguous", {"values": {"sweep": {"seed": [1, 2]}}}),
    ):
        with raises(code, benchfleet.BadInput):
            client.reduce(attention(), **{"output": "out", **arguments})
    assert client.jobs() == []


def chain(*ops, first="x", last="y"):
    names = [first, *(f"{last}{at}" for at in range(len(ops) - 1)), last]
    return [node(op, [names[at]], [names[at + 1]], names[at + 1]) for at, op in enumerate(ops)]


@pytest.mark.extended
def test_an_error_that_depends_on_an_open_size_is_cut_down(client):
    nodes = [*chain(*["Tanh"] * 4, last="t"), node("Reshape", ["t", "size"], ["y"], "reshape")]
    models.save(graph(nodes, [port("x", shape=["N", 4])], [port("y")], size=np.array([3, -1])))
    assert client.reduce("model.onnx", {"dims.N": 2}, output="out").nodes == ["reshape"]


@pytest.mark.extended
def test_rounding_that_does_no_harm_is_not_blamed(client):
    nodes = [node("Sigmoid", ["x"], ["a"], "rounded"), node("Mul", ["a", "large"], ["b"]), node("Floor", ["b"], ["c"])]
    nodes += [node("Sub", ["b", "c"], ["d"]), node("Add", ["c", "d"], ["e"])]
    nodes += chain("Abs", "Sqrt", "Abs", "Abs", first="e")
    model = models.save(graph(nodes, [port("x", shape=[256])], [port("y")], large=np.float32(500)))
    result = reduced(client, {"inexact": "rounded", "wrong": ["y1"]}, model)
    assert (result.nodes, result.notes) == (["y1"], [])
    assert "the rest of the model" in " ".join(job.name for job in client.jobs()[3:])  # it had found the Sub first


@pytest.mark.extended
def test_sequences_are_not_cut_and_unused_functions_are_left_out(client):
    nodes = [*chain("Tanh", "Neg", last="a"), node("SplitToSequence", ["a"], ["parts"], "split")]
    nodes += [node("ConcatFromSequence", ["parts"], ["b"], "join", axis=0), *chain("Exp", first="b", last="c")]
    nodes += [node("Secret", ["c"], ["y"], "call", domain="own")]
    model = onnx.load(models.save(graph(nodes, [port("x", shape=[8])], [port("y")])))
    model.functions.append(onnx.helper.make_function("own", "Secret", ["x"], ["y"], chain("Neg"), model.opset_import))
    model.opset_import.add(domain="own", version=1)
    onnx.save(model, "model.onnx")
    for wrong, nodes, functions in ("join", ["split", "join"], 0), ("call", ["call"], 1):
        assert reduced(client, {"wrong": [wrong]}, "model.onnx", output=wrong).nodes == nodes
        assert len(onnx.load(f"{wrong}/model.onnx").functions) == functions
