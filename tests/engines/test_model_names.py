"""Dimensions that are expressions or 0, and names as exporters write them, in every flag and key that takes one."""

import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import models
from benchfleet import BadInput
from benchfleet.api.tensors import Match, read_map
from benchfleet.cli import flags
from benchfleet.engines.sources import FileResolver
from benchfleet.formats import expressions, graph_files
from benchfleet.formats.trtexec import flags as trtexec
from benchfleet.graph import split
from benchfleet.spec import document, plan
from helpers import QUICK, QUICK_FLAGS, cli_json, raises
from models import node, port

PLAIN = ["input:0", "/layer1/Conv_output_0", "past_key_values.0.key", "onnx::Gemm_5", "x.1", "495", "my input", "入力"]
ODD = ["a=b", "a,b", "a|b", "x[0]", "a*b", "x'", "Identity#1", "f(x, y)", "a.shape"]


def planned(model, values=None, sweep=None):
    sources = FileResolver(Path.cwd(), Path.cwd(), Path.cwd())
    return plan.make_plan(document.read(model, values, sweep), sources).points


def typed(model, **given):
    """The settings that these flags give."""
    return [point.task.settings for point in planned(model, flags.spec_values(given), flags.sweep(given.get("sweep")))]


def with_sizes(*sizes):
    """A model with an input of each size, called x0, x1, ..."""
    names = [f"x{at}" for at in range(len(sizes))]
    ports = [port(name, shape=[1, size]) for name, size in zip(names, sizes, strict=True)]
    return models.save(models.graph([node("Concat", names, ["y"], axis=1)], ports, [port("y")]))


def sizes_and_warnings(settings):
    return [each["shape"][1] for each in settings["inputs"].values()], [each["code"] for each in settings["warnings"]]


@pytest.mark.parametrize(
    ("expression", "size"),
    [
        ("a + 1", 10),
        ("a + b", 13),
        ("a*b", 36),
        ("a-1", 8),
        ("floor(a/2)", 4),
        ("floor(a/2 - 1/2) + 1", 5),
        ("ceiling(a/2)", 5),
        ("(((a - 1)//2)) + 1", 5),
        ("b / 2", 2),
        ("Min(a, 2*b)", 8),
        ("Max(1, a - 20)", 1),
        ("Mod(a, b)", 1),
        ("CeilToInt(IntTrueDiv(a, b))", 3),
        ("floor(0.5*a)", 4),
        ("b**2", 16),
    ],
)
def test_a_dimension_follows_from_its_symbols_in_a_run_and_in_a_graph(expression, size):
    model = with_sizes(expression, "a", "b")
    assert sizes_and_warnings(typed(model, dims=["a=9", "b=4"])[0]) == ([size, 9, 4], [])
    assert graph_files.read(Path(model), {"a": 9, "b": 4}, {}).graph.values["y"].shape == (1, size + 13)


@pytest.mark.parametrize(
    ("declared", "given", "sizes", "warnings"),
    [
        (["past", "past + 1"], {"shapes": ["x1=1x9"]}, [8, 9], []),
        (["past", "past + 1"], {"dims": ["past + 1=9"]}, [8, 9], []),
        (["past", "past + 1"], {"dims": ["past=0"]}, [0, 1], []),
        (["past", "past + 1"], {"shapes": ["x1=1x1"]}, [0, 1], []),
        (["past", "new", "past + new"], {"shapes": ["x2=1x12"], "dims": ["new=4"]}, [8, 4, 12], []),
        (["n", "10 - n"], {"shapes": ["x1=1x3"]}, [7, 3], []),
        (["floor(h/2)", "h"], {"shapes": ["x0=1x4", "x1=1x9"]}, [4, 9], []),
        (["height / 8"], {"dims": ["height=512"]}, [64], []),
        (["floor(h/2)", "h"], {}, [1, 2], ["dim_defaulted"]),
        (["a - b", "a", "b"], {}, [1, 2, 1], ["dim_defaulted"] * 2),
        (["past", "past + 1"], {"dims": ["past=8"], "shapes": ["x1=1x12"]}, [8, 12], ["dim_mismatch"]),
        (["s0", "2*s0+1"], {"shapes": ["x1=1x7"]}, [3, 7], []),
        (["dim-1", "batch-size", "N/A"], {"dims": ["dim-1=5", "batch-size=6", "N/A=7"]}, [5, 6, 7], []),
        (["p2o.Dim.0", "batch size"], {"values": ["dims.p2o.Dim.0=3"], "dims": ["'batch size'=2"]}, [3, 2], []),
    ],
)
def test_sizes_settle_each_other(declared, given, sizes, warnings):
    assert sizes_and_warnings(typed(with_sizes(*declared), **given)[0]) == (sizes, warnings)


@pytest.mark.parametrize(
    ("declared", "given", "code", "facts"),
    [
        (["h / 8"], {"dims": ["h=12"]}, "invalid_value", "h is 12.* h / 8 is 3/2"),
        (["n - 3", "n"], {"dims": ["n=1"]}, "invalid_value", "n is 1.* n - 3 is -2"),
        (["a // b"], {"dims": ["a=1", "b=0"]}, "invalid_value", "a // b is undefined"),
        (["s0", "2*s0"], {"shapes": ["x1=1x7"]}, "invalid_value", r"x1.* 7 .* 2\*s0"),
        (["s0", "2*s0"], {"shapes": ["x1=1x8"], "dims": ["s0=3"]}, "conflict", r"2\*s0 8.* dims\.s0.* 6"),
        (["n"], {"dims": ["n=0"]}, "invalid_value", r"dims\.n.* empty"),
        (["n"], {"dims": ["n=-1"]}, "invalid_value", r"dims\.n.* 0\b.* -1"),
    ],
)
def test_a_size_that_cannot_be_is_refused(declared, given, code, facts):
    with raises(code, BadInput) as caught:
        typed(with_sizes(*declared), **given)
    assert re.search(facts, str(caught.value))


def test_a_graph_asks_for_the_symbol_of_an_expression():
    with raises("missing_argument", BadInput) as caught:
        graph_files.read(Path(with_sizes("past + 1")), {}, {})
    assert re.search(r"past \+ 1.* x0.* `dims\.past=N`", str(caught.value))


def test_samples_settle_an_expression_and_may_vary_in_it():
    np.savez("sample.npz", x0=np.ones(5, "f"), x1=np.ones(4, "f"))
    (settings,) = typed(with_sizes("past + 1", "past"), values=["data.files=sample.npz"])
    assert sizes_and_warnings(settings) == ([5, 4], [])
    assert [each["free"] for each in settings["data"]["ports"].values()] == [[0], [0]]


@pytest.mark.extended
@given(st.lists(st.sampled_from([*"ab019+-*/%(),. ", "**", "//", "floor(", "Min(", "1e999", "\0"])).map("".join))
def test_any_text_is_a_name_or_can_be_solved(text):
    if (parsed := expressions.parse(text)) and (size := parsed.size(sizes := dict.fromkeys(parsed.symbols, 3))):
        found = parsed.solve(parsed.symbols[0], size, sizes)
        assert found is None or parsed.size(sizes | {parsed.symbols[0]: found}) == size


@pytest.mark.parametrize("name", PLAIN + ODD)
def test_an_input_and_a_dimension_of_any_name(name):
    model = models.relu(shape=[f"{name} size", 2], name=name)
    Path("lr=0.1").mkdir()
    np.save("lr=0.1/x.npy", np.ones((3, 2), "f"))
    np.savez("x.npz", **{name: np.ones((3, 2), "f"), "other": 0})
    ways = [
        {"shapes": [f"{name}=3x2"]},
        {"shapes": [f'"{name}"=3,2']},
        {"dims": [f"{name} size=3"]},
        {"inputs": [f"{name}=lr=0.1/x.npy"]},
        {"inputs": [f"{name}=x.npz"]},
        {"values": [f'inputs."{name}".shape=3x2']},
        {"sweep": [f'dims."{name} size"=3']},
    ]
    if name in PLAIN:
        ways += [{"values": [f"inputs.{name}.shape=3x2"]}, {"sweep": [f"inputs.{name}.file=x.npz"]}]
        ways += [{"sweep": [f"dims.{name} size=3"]}]
    assert [typed(model, **way)[0]["inputs"][name]["shape"] for way in ways] == [[3, 2]] * len(ways)


@pytest.mark.parametrize("name", PLAIN + ODD)
def test_trtexecs_flags_take_any_name(name):
    spelt = f'"{name}"' if "," in name else name
    line = [f"--onnx={models.relu(name=name)}", f"--shapes={spelt}:3x16", f"--maxShapes={spelt}:8x16"]
    line += ["--precisionConstraints=obey", f"--layerPrecisions={spelt}:fp16,b:fp32", f"--markDebug={spelt},b"]
    build = planned(trtexec.parse(line).spec, {"engine": "tensorrt"})[0].task.settings["build"]
    assert build["shapes"] == {name: [[3, 16], [3, 16], [8, 16]]}
    assert (build["layer_precisions"], build["debug_tensors"]) == ({name: "fp16", "b": "fp32"}, [name, "b"])


def test_a_star_in_an_inputs_own_name_is_no_wildcard():
    ports = [port("a*b", shape=["n"]), port("axb", shape=["m"])]
    model = models.save(models.graph([node("Add", ["a*b", "axb"], ["y"])], ports, [port("y")]))
    (settings,) = typed(model, engine="tensorrt", shapes=["a*b=4"], values=['options.max_shapes."a*b"=8'])
    assert settings["build"]["shapes"] == {"a*b": [[4], [4], [8]], "axb": [[1], [1], [1]]}


def chain(*names):
    nodes = [node("Neg", [a], [b]) for a, b in zip(("in", *names), (*names, "out"), strict=True)]
    return models.save(models.graph(nodes, [port("in", shape=[2])], [port("out")]))


@pytest.mark.parametrize("name", PLAIN + ODD)
def test_a_layer_of_any_name(name):
    model = chain(name, "x0", "axb")  # which the name matches if it is taken for a glob
    assert typed(model, engine="tensorrt", values=[f"collect.layers={name}"])[0]["dump"] == [name]
    graph = graph_files.read(Path(model), {}, {}).graph
    for spelt in name, f'"{name}"':
        assert split.by_names(graph, f"{spelt}, x0|axb") == [[0, 1], [2], [3]]
    assert read_map([f'"{name}"={name}']) == {name: Match(name)}


def test_brackets_in_a_glob_are_a_names_if_one_has_them():
    model = chain("/block[0]/a", "/block0/a", "/block1/a")
    chosen = [
        typed(model, engine="tensorrt", values=[f"collect.layers={pattern}"])[0]["dump"]
        for pattern in ("block[0]/*", "block[01]/*")
    ]
    assert chosen == [["/block[0]/a"], ["/block0/a", "/block1/a"]]


def test_a_spec_needs_no_quotes_around_dots_and_numbers():
    Path("a.toml").write_text(
        f'model = "{models.relu(name="x.1")}"\nengine = "tensorrt"\n'
        'options.max_shapes.x.1 = "4x16"\n[inputs.x.1]\nshape = "2x16"'
    )
    assert planned("a.toml")[0].task.settings["build"]["shapes"] == {"x.1": [[2, 16], [2, 16], [4, 16]]}
    np.savez("s.npz", x=np.ones((2, 4), "f"), label=[0, 1])
    model = models.save(models.graph([node("Neg", ["x"], ["495"])], [port("x", shape=[1, 4])], [port("495")]))
    (settings,) = typed(model, values=["data.files=s.npz", "data.label_array=label", "data.output=495"])
    assert settings["data"]["output"] == "495"


@pytest.mark.extended
def test_a_decoders_first_step_runs_and_is_split_and_exported(client):
    past, mask = "past_key_values.0.key", "mask=[0]"
    ports = [port("x", shape=[1, "new"]), port(past, shape=[1, "past"]), port(mask, shape=[1, "past + new"])]
    nodes = [node("Neg", [past], ["old,0"]), node("Concat", ["old,0", "x"], ["all"], axis=1)]
    model = models.save(models.graph([*nodes, node("Mul", ["all", mask], ["y"])], ports, [port("y")]))
    dims = {"past": 0, "new": 3}
    (run,) = client.run(model, {**QUICK, "dims": dims, "collect.profile": True, "collect.layers": True}).runs
    assert run.ok, run.error
    assert run.conditions["shapes"] == {"x": [1, 3], past: [1, 0], mask: [1, 3]}
    client.export(run, "npz", "in.npz", inputs=True)
    client.export(run, "npz", "out.npz")
    np.testing.assert_array_equal(np.load("out.npz")["y"], np.load("in.npz")["x"] * np.load("in.npz")[mask])
    assert "Mul" in [each.type for each in client.roofline(run).layers]
    named = "--dim", "past=0", "--dim", "new=3", "-s", "old,0|all", "--input", f"{mask}=in.npz"
    found = cli_json("graph", model, *named, "--measure", *QUICK_FLAGS)  # since its flags must take these names too
    assert [each["cost"]["bytes"] for each in found["parts"]] == [0, 24, 36]
    assert client.graph(model, dims=dims, split="auto").whole.bytes == 36
