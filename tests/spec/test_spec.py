"""From what a user writes to a plan, or to an error that names the cause. Nothing here runs."""

import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st

import models
from benchfleet import BadInput
from benchfleet.engines.sources import FileResolver
from benchfleet.spec import document
from benchfleet.spec.keys import join_key, parse_values, split_key
from benchfleet.spec.plan import make_plan
from helpers import raises
from models import T, node, port


def plan(source, values=None, sweep=None):
    spec = document.read(source, values, sweep)
    return make_plan(spec, FileResolver(spec.base, Path("cache"), Path(tempfile.mkdtemp(dir="."))))


def settings(source, values=None):
    return plan(source, values).points[0].task.settings


def refusal(source, values=None, sweep=None):
    with pytest.raises(BadInput) as caught:
        plan(source, values, sweep)
    assert str(caught.value).count("\n") <= 1
    return str(caught.value)


SPEC = """
model = "relu.onnx"
repeats = 2
[timing]
duration = "2 s"
[sweep]
dims.batch = [1, 8]
"options.threads" = [1, 2]
[[case]]
case = "swept"
[[case]]
case = "fixed"
dims.batch = 3
timing.iterations = 7
"""


def write_spec(text=SPEC, encoding="utf-8"):
    models.relu("a földer/relu.onnx")
    Path("a földer/spec.toml").write_bytes(text.encode(encoding))
    return "a földer/spec.toml"


def test_cases_inherit_override_and_sweep():
    made = plan(write_spec())
    seen = [
        (each.case, each.task.settings["batch"], each.task.settings["threads"], each.repeats) for each in made.points
    ]
    assert seen == [
        ("swept", 1, 1, 2),
        ("swept", 1, 2, 2),
        ("swept", 8, 1, 2),
        ("swept", 8, 2, 2),
        ("fixed", 3, 1, 2),
        ("fixed", 3, 2, 2),
    ]
    assert (made.name, made.points[2].params) == ("spec", {"dims.batch": 8, "options.threads": 1})
    assert made.points[-1].task.settings["timing"] == {"warmup_s": 0.2, "duration_s": 2, "iterations": 7, "idle_s": 0}


def test_flags_win_over_cases_and_sweeps_and_their_paths_start_from_here():
    np.save("x.npy", np.ones((5, 16), np.float32))
    made = plan(write_spec(), {"dims.batch": 5, "inputs.x.file": "x.npy"}, {"options.threads": [4]})
    assert [(each.task.settings["batch"], each.params) for each in made.points] == [(5, {"options.threads": 4})] * 2


def test_the_resolved_spec_gives_the_same_plan_from_another_folder(monkeypatch):
    first = plan(write_spec(), sweep={"seed": [1, 2]})
    os.mkdir("elsewhere")
    monkeypatch.chdir("elsewhere")
    Path("again.toml").write_text(tomli_w.dumps(first.spec))
    assert plan("again.toml") == first


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_spec_saved_on_windows_means_the_same(encoding):
    assert plan(write_spec(SPEC.replace("\n", "\r\n"), encoding)) == plan(write_spec())


@pytest.mark.parametrize(
    ("given_keys", "expected"), [({}, (3, 10)), ({"iterations": 5}, (0, 5)), ({"duration": "1m"}, (60, 1))]
)
def test_duration_and_iterations(given_keys, expected):
    timing = settings({"model": models.relu(), "timing": given_keys})["timing"]
    assert (timing["duration_s"], timing["iterations"]) == expected


@pytest.mark.parametrize("shape", ["3x16", "3X16", "3,16", "[3, 16]", [3, 16]])
def test_shapes_as_people_type_them(shape):
    assert settings(models.relu(), {"inputs.x.shape": shape})["inputs"]["x"]["shape"] == [3, 16]


def test_a_shape_settles_its_symbol_for_the_other_inputs_and_an_unset_one_warns():
    ports = [port("a", shape=["n", "m"]), port("b", shape=["n", 1])]
    model = models.save(models.graph([node("Add", ["a", "b"], ["y"])], ports, [port("y")]))
    found = settings(model, {"inputs.b.shape": "4x1"})
    assert (found["inputs"]["a"]["shape"], found["batch"]) == ([4, 1], 4)
    assert [(each["code"], "--dim m=N" in each["message"]) for each in found["warnings"]] == [("dim_defaulted", True)]
    assert "makes n 4, but input a makes it 2" in refusal(model, {"inputs.a.shape": "2x2", "inputs.b.shape": "4x1"})


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"timing.durration": "1s"}, "unknown key timing.durration; did you mean duration?"),
        ({"duration": "1s"}, "did you mean timing.duration?"),
        ({"repeat": 2}, "did you mean repeats?"),
        ({"options.thread": 2}, "unknown key options.thread; did you mean threads?"),
        ({"inputs.x.shap": "1x16"}, "did you mean shape?"),
        ({"inputs.z.shape": "1"}, "inputs.z: relu.onnx has no such input; there are: x"),
        ({"dims.bach": 2}, "dims.bach: the model has no such symbolic dimension; did you mean batch?"),
        ({"dims.batch": 0}, "dims.batch: should be greater than or equal to 1"),
        ({"dims.batch": 2**40}, "past the limit of 64 GiB"),
        ({"repeats": True}, "repeats: should be a valid integer"),
        ({"repeats": 100_001}, "past the limit of 100,000 runs"),
        ({"timing.warmup": 200}, "timing.warmup: expected a time with its unit"),
        ({"timing": 3}, "timing: should be a table"),
        ({"timing.cuda_graph": True}, "timing.cuda_graph would have no effect"),
        ({"options.provider_options.a": 1}, "the CPU provider takes no options"),
        ({"options.provider": "qnn", "options.provider_options.backend_path": "x"}, "cannot name a path"),
        ({"inputs.x.shape": "1x17"}, "input x of relu.onnx: its shape is 1x17, but the model takes batchx16"),
        ({"inputs.x.shape": "2x16", "dims.batch": 3}, "makes batch 2, but dims.batch makes it 3"),
        ({"inputs.x.range": [1, 0]}, "must run from low to high"),
        ({"inputs.x.file": "none.npy"}, "none.npy: no such file"),
        ({"collect.layers": "head/*"}, "no tensor of relu.onnx matches head/*"),
        ({"engine": "onnx-runtime"}, "did you mean onnxruntime?"),
        ({"spec_version": 2}, "spec_version: should be 1"),
    ],
)
def test_a_bad_key_is_named(values, words):
    assert words in refusal(models.relu(), values)


@pytest.mark.parametrize(
    ("values", "code"),
    [
        ({"timing.durration": "1s"}, "unknown_name"),
        ({"inputs.x.shape": "1x17"}, "invalid_value"),
        ({"inputs.x.file": "none.npy"}, "not_found"),
        ({"dims.batch": 2**40}, "too_large"),
        ({"timing.cuda_graph": True}, "no_effect"),
    ],
)
def test_an_error_keeps_its_code_behind_the_names_of_its_file_and_case(values, code):
    with raises(code, BadInput) as caught:
        plan(write_spec(), values)
    assert str(caught.value).startswith("a földer/spec.toml: case swept: ")


@pytest.mark.parametrize("engine", ["onnxruntime", "tensorrt"])
def test_an_input_that_the_model_lacks_is_an_unknown_name(engine):
    with raises("unknown_name", BadInput) as caught:
        plan(models.relu(), {"engine": engine, "inputs.z.shape": "1"})
    assert "has no such input" in str(caught.value)


def test_a_dimension_that_only_another_case_has_is_warned_of():
    cases = [{"model": models.relu()}, {"model": models.relu("fixed.onnx", [1, 16])}]
    points = plan({"dims": {"batch": 8}, "case": cases}).points
    assert [[each["code"] for each in point.task.settings["warnings"]] for point in points] == [[], ["dim_ignored"]]


def test_a_sweep_flag_reaches_a_case_that_has_a_sweep_of_its_own():
    spec = {"case": [{"model": models.relu(), "sweep": {"seed": [1]}, "dims": {"batch": 4}}]}
    assert [point.task.settings["batch"] for point in plan(spec, sweep={"dims.batch": [1, 2]}).points] == [1, 2]


def test_bad_sweeps():
    model = models.relu()
    assert "1,000,000 points are past the limit of 100,000" in refusal(
        model, sweep={"seed": range(1000), "dims.batch": range(1, 1001)}
    )
    assert "both set and swept" in refusal(model, {"seed": 1}, {"seed": [1, 2]})
    assert "needs a list" in refusal(model, sweep={"seed": []})
    assert "no such symbolic dimension" in refusal(
        {"case": [{"model": model}, {"model": models.relu("b.onnx", [2])}]}, sweep={"dims.batch": [1, 2]}
    )


def test_bad_model_files():
    whole = Path(models.dense()).read_bytes()
    lfs = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
    for data, words in [(b"", "is empty"), (b"<html>403</html>", "not an ONNX model"), (lfs, "Git LFS pointer")]:
        Path("bad.onnx").write_bytes(data)
        assert "bad.onnx" in refusal("bad.onnx")
        assert words in refusal("bad.onnx")
    for length in range(1, len(whole) - 20, 7):
        Path("bad.onnx").write_bytes(whole[:length])
        assert "truncated" in refusal("bad.onnx")
    assert "gone.onnx: no such file" in refusal("gone.onnx")
    assert "spec.toml: not valid TOML" in refusal(write_spec("model = "))
    assert "line 1" in refusal(write_spec("model = \n"))


def test_bad_weight_files_are_found_even_when_the_model_is_cached():
    model = models.dense(external=True)
    plan(model)
    Path("w.bin").write_bytes(b"1234")
    assert "w.bin is truncated" in refusal(model)
    Path("w.bin").unlink()
    assert "dense.onnx needs the weight file w.bin" in refusal(model)


def test_input_files_that_do_not_fit():
    np.save("wide.npy", np.ones((1, 17), np.float32))
    np.save("double.npy", np.ones((1, 16)))
    np.save("objects.npy", np.array([{}]))
    np.savez("others.npz", a=1, b=2)
    np.save("records.npy", np.zeros(2, "i4,f4"))
    np.save("latin.npy", np.array([b"caf\xe9"]))
    Path("short.raw").write_bytes(bytes(60))
    Path("cut.npy").write_bytes(Path("wide.npy").read_bytes()[:-9])
    Path("text.pb").write_text("hello")
    expected = {
        "wide.npy": "is 1x17",
        "double.npy": "holds float64 but the model takes float32",
        "objects.npy": "cannot read",
    }
    expected |= {
        "others.npz": "no array called x",
        "short.raw": "has 60 bytes",
        "cut.npy": "cannot read",
        "text.pb": "cannot read",
    }
    expected |= {"records.npy": "not float32", "latin.npy": "cannot read"}
    for name, words in expected.items():
        message = refusal(models.relu(), {"inputs.x.file": name})
        assert "input x" in message
        assert name in message
        assert words in message


def test_every_kind_of_input_file_gives_the_same_bytes():
    values = np.arange(32, dtype=np.float32).reshape(2, 16)
    np.save("a.npy", np.asfortranarray(values).astype(">f4"))
    np.savez("a.npz", other=0, x=values)
    Path("a.pb").write_bytes(models.numpy_helper.from_array(values).SerializeToString())
    values.tofile("a.raw")
    tasks = [
        plan(models.relu(), {"inputs.x.file": f"a.{kind}", "dims.batch": 2}).points[0].task
        for kind in ("npy", "npz", "pb", "raw")
    ]
    assert all(task == tasks[0] for task in tasks)


def test_a_float64_input_takes_a_range():
    model = models.save(models.graph([node("Abs", ["x"], ["y"])], [port("x", T.DOUBLE, [2])], [port("y", T.DOUBLE)]))
    assert settings(model, {"inputs.x.range": [0, 1e300]})["inputs"]["x"]["range"] == [0, 1e300]


def test_values_on_a_command_line():
    assert parse_values('1, 2.5,true,fp16,1x3,0x3,[1,2],"a,b"') == [1, 2.5, True, "fp16", "1x3", "0x3", [1, 2], "a,b"]


@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\x7f"), min_size=1), min_size=1, max_size=4))
def test_any_name_can_be_part_of_a_key(parts):
    assert split_key(join_key(tuple(parts))) == tuple(parts)


KEYS = st.sampled_from(
    [
        "timing",
        "dims",
        "inputs",
        "options",
        "collect",
        "sweep",
        "case",
        "x",
        "batch",
        "shape",
        "range",
        "layers",
        "on",
        "tags",
        "model",
        "a.b",
        '"',
        "",
    ]
)
VALUES = st.recursive(
    st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=5,
)


@given(st.dictionaries(KEYS, VALUES, max_size=3))
def test_any_table_is_a_plan_or_a_clear_error(table):
    try:
        assert plan({"model": models.relu(), **table}).points
    except BadInput as error:
        assert str(error)
