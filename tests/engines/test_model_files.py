"""Models as people have them: large, in the hub's cache, in ORT format, under the wrong name, or with odd insides."""

import io
import re
import tracemalloc
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from test_model_names import planned

import models
from benchfleet import BadInput
from benchfleet.api.inspection import inspect_model
from benchfleet.engines import onnxruntime as ort_engine
from benchfleet.formats import graph_files, onnx_file, onnx_graph
from benchfleet.results import RunResult
from benchfleet_protocol.journal import Journal
from benchfleet_runner.engines.onnxruntime import profiler
from benchfleet_runner.engines.onnxruntime import session as runner
from benchfleet_runner.recorder import Recorder
from helpers import QUICK, QUICK_FLAGS, cli, cli_json, raises
from models import T, node, port
from runner.test_runner import write_profile

EXTERNAL = {"save_as_external_data": True, "location": "w.bin"}


def read(path, **dims):
    return graph_files.read(Path(path), dims, {})


def inspect(path, engine=None):
    return inspect_model(str(path), engine, Path())


def constant(name, values):
    return node("Constant", [], [name], value=numpy_helper.from_array(np.asarray(values)))


def with_weights(form, size):
    """y = x @ w, with w stored in one of ONNX's ways."""
    values, product = models.dense_weights(width=size), node("MatMul", ["x", "w"], ["y"])
    made = models.graph([product], [port("x", shape=[1, size])], [port("y")])
    if form == "constant":
        made.node.insert(0, constant("w", values))
    elif form == "subgraph":
        branch = models.graph([node("MatMul", ["x", "w"], ["z"])], [], [port("z", shape=[1, size])], w=values)
        made.node[0].CopyFrom(node("If", ["yes"], ["y"], then_branch=branch, else_branch=branch))
        made.initializer.append(numpy_helper.from_array(np.array(True), "yes"))
    else:
        stored = values.tobytes() if form != "floats" else values.ravel()
        made.initializer.append(helper.make_tensor("w", T.FLOAT, values.shape, stored, raw=form != "floats"))
    return models.save(made, **(EXTERNAL if form == "external" else {})), values


@pytest.mark.parametrize("form", ["raw", "floats", "constant", "subgraph", "external"])
def test_weights_are_read_only_when_a_part_is_run(form):
    path, weights = with_weights(form, 512)
    read(path)  # so that what it imports is not counted
    tracemalloc.start()
    source, described = read(path), inspect(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < weights.nbytes / 4
    assert source.model.ByteSize() < 1000
    assert described.outputs[0].shape == [1, 512] == list(source.graph.values["y"].shape)
    x = np.eye(1, 512, dtype="f")
    np.testing.assert_array_equal(onnx_graph.run(source.to_onnx(source.graph.whole), {"x": x}, "it")["y"], weights[:1])


def test_a_file_that_is_cut_anywhere_is_called_truncated():
    whole = Path(with_weights("raw", 32)[0]).read_bytes()
    for size in 1, 30, 2000, len(whole) - 60:
        Path("cut.onnx").write_bytes(whole[:size])
        with raises("invalid_file", BadInput) as caught:
            inspect("cut.onnx")
        assert "truncated" in str(caught.value)


def computed_shape(**options):
    """Neither its Reshape, whose shape comes through Where, nor its vendor's op is known to shape inference."""
    nodes = [
        node("Gelu", ["x"], ["g"], domain="com.microsoft"),
        node("MatMul", ["g", "w"], ["p"]),
        node("Shape", ["p"], ["s"]),
        node("Where", ["first", "s", "rest"], ["to"]),
        node("Expand", ["b", "to"], ["wide"]),
        node("Add", ["p", "wide"], ["y"]),
    ]
    constants = {"w": np.ones((32, 64), "f"), "first": [True, False], "rest": [1, 1], "b": np.ones(1, "f")}
    made = models.graph(nodes, [port("x", shape=["n", 32])], [port("y")], **constants)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(made, opset_imports=opsets, ir_version=9), "model.onnx", **options)
    return "model.onnx"


def test_shapes_need_no_weight_file_however_large():
    model = onnx.load(computed_shape(**EXTERNAL), load_external_data=False)
    weights = model.graph.initializer[0]
    weights.dims[1] = 1 << 25
    next(each for each in weights.external_data if each.key == "length").value = str(4 << 30)
    Path("model.onnx").write_bytes(model.SerializeToString())
    Path("w.bin").unlink()
    source = read("model.onnx", n=3)
    assert (source.graph.values["wide"].shape, source.graph.values["y"].shape) == ((3, 1), (3, 1 << 25))
    assert inspect("model.onnx").inputs[0].shape == ["n", 32]
    with raises("too_large", BadInput) as caught:
        source.write(source.graph.whole, "part")
    assert "2 GiB" in str(caught.value)


def test_a_shape_that_is_stored_with_the_weights_is_read_or_asked_for():
    path = computed_shape(**EXTERNAL, size_threshold=0)
    assert read(path, n=3).graph.values["wide"].shape == (3, 1)
    Path("w.bin").write_bytes(bytes(10))
    with raises("damaged", BadInput) as caught:
        read(path, n=3)
    assert re.search(r"w\.bin.* truncated", str(caught.value))
    Path("w.bin").unlink()
    with raises("not_found", BadInput) as caught:
        read(path, n=3)
    assert "weight file w.bin" in str(caught.value)


def test_weights_outside_the_models_folder_are_not_read():
    model = onnx.load(models.dense(external=True), load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../w.bin"
    with raises("invalid_file", BadInput) as caught:
        onnx_file.Weights(Path("inner/model.onnx")).fill(model)
    assert re.search(r"\.\./w\.bin.* outside", str(caught.value))


def branch(*nodes):
    return models.graph(nodes, [], [port(nodes[-1].output[0])])


def growing(trips, condition):
    """A loop that doubles x's length. `condition` makes go_on."""
    inputs = [port("i", T.INT64, []), port("go", T.BOOL, []), port("v")]
    body = models.graph(
        [*condition, node("Concat", ["v", "v"], ["w"], axis=0)], inputs, [port("go_on", T.BOOL), port("w")]
    )
    return [constant("yes", True), node("Loop", [trips, "yes", "x"], ["y"], body=body)]


GO_ON = [node("Identity", ["go"], ["go_on"])]
SMALL = [node("ReduceMax", ["v"], ["top"], keepdims=0), constant("limit", np.float32(9))]
BRANCHES = {
    "then_branch": branch(node("Neg", ["x"], ["a"])),
    "else_branch": branch(node("Concat", ["x", "x"], ["b"], axis=0)),
}


def over(nodes):
    inputs = [port("x", shape=[4]), port("n", T.INT64, [1]), port("count", T.INT64, []), port("flag", T.BOOL, [])]
    return models.save(models.graph(nodes, inputs, [onnx.ValueInfoProto(name="y")], one=[1], two=np.int64(2)))


@pytest.mark.parametrize(
    ("nodes", "decider"),
    [
        ([node("Tile", ["x", "n"], ["y"])], "n"),
        ([node("Slice", ["x", "one", "n"], ["y"])], "n"),
        ([node("TopK", ["x", "n"], ["y", "at"])], "n"),
        ([node("Abs", ["n"], ["m"]), node("ConstantOfShape", ["m"], ["y"])], "m"),
        ([node("Range", ["two", "count", "two"], ["y"])], "count"),
        ([node("NonZero", ["x"], ["y"])], "x"),
        ([node("If", ["flag"], ["y"], **BRANCHES)], "flag"),
        (growing("count", GO_ON), "count"),
        (growing("two", [*SMALL, node("Less", ["top", "limit"], ["go_on"])]), "go_on"),
        (growing("two", [*GO_ON, node("Tile", ["v", "n"], ["unused"])]), "n"),
    ],
)
def test_a_shape_that_depends_on_values_is_refused(nodes, decider):
    with raises("unsupported", BadInput) as caught:
        read(over(nodes))
    assert re.search(rf"shape of y\b.* values of {decider}\b", str(caught.value))


@pytest.mark.parametrize(
    ("nodes", "shape"),
    [
        (growing("two", GO_ON), (16,)),
        ([node("Size", ["x"], ["s"]), node("Less", ["s", "two"], ["c"]), node("If", ["c"], ["y"], **BRANCHES)], (8,)),
        ([node("If", ["flag"], ["y"], **dict.fromkeys(BRANCHES, BRANCHES["then_branch"]))], (4,)),
        ([constant("mask", [1, 0, 1]), node("NonZero", ["mask"], ["at"]), node("Gather", ["x", "at"], ["y"])], (1, 2)),
    ],
)
def test_a_shape_that_only_looks_as_if_it_did(nodes, shape):
    assert read(over(nodes)).graph.values["y"].shape == shape


def test_a_vendors_op_whose_shape_depends_on_values_is_refused():
    made = models.graph(
        [node("Unique", ["x"], ["y", "at", "counts"], domain="com.microsoft")], [port("x", shape=[4])], [port("y")]
    )
    onnx.save(helper.make_model(made, opset_imports=[helper.make_opsetid("com.microsoft", 1)], ir_version=9), "a.onnx")
    with raises("unsupported", BadInput) as caught:
        read("a.onnx")
    assert re.search(r"shape of y\b.* values of x\b", str(caught.value))


def in_hub(*files):
    """Moves the files into a hub cache, where each is a link to a blob."""
    repository, commit = Path("hub/models--someone--tiny"), "1" * 40
    for folder in "blobs", "refs", f"snapshots/{commit}/onnx":
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    for at, name in enumerate(files):
        Path(name).rename(repository / f"blobs/{at}")
        (repository / f"snapshots/{commit}/onnx/{name}").symlink_to(f"../../../blobs/{at}")
    return {"HF_HUB_CACHE": Path("hub").absolute(), "HF_HUB_OFFLINE": "1"}


@pytest.mark.extended
def test_every_command_follows_the_hub_caches_links():
    models.dense("a.onnx", external=True)
    models.dense("b.onnx", seed=1)
    onnx.save(onnx.load("b.onnx"), "b.onnx", save_as_external_data=True, location="b.bin", size_threshold=0)
    hub, (a, b) = in_hub("a.onnx", "w.bin", "b.onnx", "b.bin"), (f"hf://someone/tiny/onnx/{each}.onnx" for each in "ab")
    assert len(cli_json("inspect", a, **hub)["layers"]) == 3
    cli("graph", a, "--dim", "batch=1", "-s", "product", "-o", "part", "--measure", *QUICK_FLAGS, **hub)
    np.testing.assert_array_equal(
        numpy_helper.to_array(onnx.load("part_a_0.onnx").graph.initializer[0]), models.dense_weights()
    )
    runs = [cli_json("run", each, "--profile", "--dump-layers", *QUICK_FLAGS, **hub)["id"] for each in (a, b)]
    assert cli_json("roofline", runs[0], **hub)["layers"]
    assert "product" in cli("diff", *runs, status=4, **hub).stdout
    found = cli_json("explain", a, b, "--repair", "mended.onnx", *QUICK_FLAGS, status=4, **hub)
    assert found["layers"][0]["name"] == "matmul"
    assert found["repair"]["output_error"] < 1e-6


def in_ort_format(model, path="model.ort"):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = path, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    onnxruntime.InferenceSession(model, options)
    return path


@pytest.mark.extended
def test_an_ort_format_model_runs_under_any_name(client):
    described = inspect(path := in_ort_format(models.dense()))
    assert described.inputs == inspect("dense.onnx").inputs
    assert [(layer.name, layer.shape) for layer in described.layers] == [
        (name, ["batch", 8]) for name in ("matmul", "relu", "tanh")
    ]
    Path("renamed.onnx").write_bytes(Path(path).read_bytes())
    for each in path, "renamed.onnx", in_ort_format(models.loop(trips=3), "loop.ort"):
        (run,) = client.run(each, {**QUICK, "collect.profile": True, "name": each}).runs
        assert run.state == "succeeded", run.error
        assert run.profile, run.error
        if each != "loop.ort":
            expected = np.tanh((client.inputs(run.id)["x"] @ models.dense_weights()).clip(0))
            np.testing.assert_allclose(client.tensors(run.id)["y"], expected, atol=1e-5)
    with raises("unsupported", BadInput) as caught:
        client.roofline(run)
    assert "ORT-format" in str(caught.value)
    with raises("unsupported", BadInput) as caught:
        client.explain(path, "dense.onnx", QUICK)
    assert re.search(r"\bA\b.* ONNX.* ORT format", str(caught.value))


@pytest.mark.extended
def test_what_an_ort_format_model_cannot_do():
    path = in_ort_format(models.dense(width=64))
    for values, code in (
        ({"collect.layers": True}, "unsupported"),
        ({"options.optimization": "none"}, "unsupported"),
        ({"engine": "tensorrt"}, "invalid_file"),
    ):
        with raises(code, BadInput) as caught:
            planned(path, values)
        assert re.search(r"ORT.format.* \.onnx file", str(caught.value))
    with raises("invalid_file", BadInput) as caught:
        read(path, batch=1)
    assert re.search("ORT-format.* ONNX", str(caught.value))
    assert [planned(path, {"collect.profile": each})[0].task.features for each in (False, True)] == [[], ["ort_format"]]
    whole = Path(path).read_bytes()
    for size in 8, 100, len(whole) // 2:
        Path(path).write_bytes(whole[:size])
        with raises("damaged", BadInput) as caught:
            inspect(path)
        assert path in str(caught.value)


def zipped(name):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr(name, "{}")
    return data.getvalue()


@pytest.mark.parametrize(
    ("name", "data", "kinds"),
    [
        ("m.onnx", b"ftrt" + bytes(99), r"TensorRT engine.* ONNX model.* \.engine"),
        ("m.onnx", zipped("model/data/weights/weight_0"), "PyTorch file.* ONNX model"),
        ("m.onnx", zipped("model.onnx"), "zip archive"),
        ("m.onnx", b"\x1c\0\0\0TFL3" + bytes(99), "TensorFlow Lite model"),
        ("m.onnx", b'\x02\0\0\0\0\0\0\0{"a"', "safetensors file"),
        ("m.onnx", b"\n<!DOCTYPE html>", "web page"),
        ("m.engine", None, "ONNX model.* TensorRT engine"),
        ("m.engine", zipped("archive/data.pkl"), "PyTorch file.* TensorRT engine"),
        ("m.pt2", None, "ONNX model.* PyTorch file"),
        ("m.pt2", b"ftrt" + bytes(99), "TensorRT engine.* PyTorch file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_under_the_wrong_suffix_is_told_by_its_start(name, data, kinds):
    Path(name).write_bytes(data or Path(models.relu()).read_bytes())
    for use in planned, inspect:
        with raises("invalid_file", BadInput) as caught:
            use(name)
        assert re.search(kinds, str(caught.value))


def test_a_file_that_names_another_input_is_refused():
    ports = [port(name, shape=[2]) for name in "ab"]
    model, values = models.save(models.graph([node("Sub", ["a", "b"], ["y"])], ports, [port("y")])), np.ones(2, "f")
    np.savez("b.npz", b=values)
    Path("b.pb").write_bytes(numpy_helper.from_array(values, "b").SerializeToString())
    for file in "b.npz", "b.pb":
        assert "file" in planned(model, {"inputs.b.file": file})[0].task.settings["inputs"]["b"]
        with raises("conflict", BadInput) as caught:
            planned(model, {"inputs.a.file": file})
        assert re.search(rf"{file}.* input a\b.* input b\b", str(caught.value))


def test_another_models_calibration_cache_is_refused():
    Path("scales").write_text("TRT-8601-EntropyCalibration2\nimages:0: 3c010a14\n")
    values = {"engine": "tensorrt", "options.precision": "int8", "options.calibration_cache": "scales"}
    assert planned(models.relu(name="images:0"), values)
    with raises("invalid_file", BadInput) as caught:
        planned(models.dense(), values)
    assert re.search(r"another model.* dense\.onnx.* images:0", str(caught.value))


@pytest.mark.extended
def test_another_devices_ceilings_are_pointed_out(client, monkeypatch):
    from benchfleet.api import device_peaks

    (run,), told = client.run(models.relu(), QUICK).runs, []
    monkeypatch.setattr(device_peaks, "stored", lambda *_: replace(device_peaks.NOMINAL, source="measured elsewhere"))
    monkeypatch.setattr(client._connection, "notify", told.append)
    for device in run.device, "orin-1/cuda:0":
        device_peaks.named(client._connection, device, [run])
    assert told == ["These ceilings are not those of local/cpu with onnxruntime: they were measured elsewhere."]


@pytest.mark.extended
@pytest.mark.parametrize("input_type", [T.FLOAT, T.BFLOAT16])
def test_a_dump_of_sequences_optionals_text_and_bfloat16(client, input_type):
    nodes = [
        node("Cast", ["x"], ["wide"], to=T.FLOAT),
        node("SplitToSequence", ["wide"], ["rows"]),
        node("ConcatFromSequence", ["rows"], ["joined"], axis=0),
        node("Optional", ["joined"], ["maybe"]),
        node("OptionalGetElement", ["maybe"], ["surely"]),
        node("Optional", [], ["nothing"], type=helper.make_tensor_type_proto(T.FLOAT, [1])),
        node("OptionalHasElement", ["nothing"], ["has"]),
        node("Cast", ["surely"], ["text"], to=T.STRING),
        node("Cast", ["surely"], ["half"], to=T.BFLOAT16),
        node("Cast", ["half"], ["y"], to=T.FLOAT),
    ]
    made = models.graph(nodes, [port("x", input_type, [2, 3])], [port("y"), port("has", T.BOOL)])
    (run,) = client.run(models.save(made), {**QUICK, "collect.layers": True}).runs
    assert run.state == "succeeded", run.error
    x, tensors = client.inputs(run.id)["x"].astype("f"), client.tensors(run.id)
    for name, expected in ("rows[1]", x[1:]), ("maybe", x), ("text", x), ("half", tensors["y"]):
        np.testing.assert_allclose(tensors[name].astype("f"), expected, 1e-6)
    assert tensors["half"].dtype.name == "bfloat16"
    assert "nothing" not in tensors


@pytest.mark.extended
def test_export_says_why_there_are_no_inputs(client):
    none = models.save(models.graph([constant("y", np.ones(2, "f"))], [], [port("y")]))
    for model, cause in (none, "takes none"), (models.relu(shape=[1 << 19]), "not kept"):
        job = client.run(model, QUICK)
        assert job.ok
        with raises("no_result", BadInput) as caught:
            client.export(job, "raw", "out", inputs=True)
        assert cause in str(caught.value)


def recorded(work):
    with open("journal", "wb") as pipe:
        work(Recorder(pipe, io.BytesIO(b"\n" * 2)))  # the agent's answers, that the host is quiet
    return Journal.open(Path("journal"))


def cut_short(path):
    """Drops the end of the last inference, as the profiler does when it is full."""
    Path(path).write_text("".join(Path(path).read_text().splitlines(keepends=True)[:-2]) + "]\n")
    return path


@pytest.mark.parametrize(
    ("whole", "words", "latencies"), [(3, "is of 2 of 5 inferences", [0.015]), (1, "no profile", [])]
)
def test_only_whole_inferences_of_a_cut_profile_count(whole, words, latencies):
    path = cut_short(write_profile(*[[("conv", "A", 10)]] * whole, [("conv", "A", 9000)]))
    journal = recorded(lambda recorder: profiler.record(path, 1, "model.onnx", [], recorder, 5))
    assert [(each["code"], words in each["message"]) for each in journal.headers("warning")] == [
        ("profile_truncated", True)
    ]
    assert [each["value"] for each in journal.headers("metric")] == latencies


def test_placement_is_checked_as_far_as_a_cut_profile_goes():
    path = cut_short(write_profile([("conv", "CUDAExecutionProvider", 1), ("shape", "CPUExecutionProvider", 1)]))
    journal = recorded(lambda recorder: profiler.check_placement(path, "CUDAExecutionProvider", recorder))
    assert [each["code"] for each in journal.headers("warning")] == ["profile_truncated", "nodes_on_cpu"]


@pytest.mark.parametrize(("trips", "rows", "warnings"), [(3, 20, 0), (200, 3, 0), (600, 1, 1)])
def test_a_loops_events_decide_how_many_inferences_are_profiled(trips, rows, warnings, monkeypatch):
    monkeypatch.setattr(profiler, "USUAL_EVENTS", 1000)
    settings = planned(models.loop(trips=trips), QUICK)[0].task.settings | {
        "model": "loop.onnx",
        "provider": runner.CPU,
    }
    journal = recorded(lambda recorder: runner.profile(settings, {"x": np.ones(4, "f")}, 20, recorder))
    assert ([each["rows"] for each in journal.headers("profile")], len(journal.headers("warning"))) == (
        [rows],
        warnings,
    )


def test_a_cut_profile_is_flagged_whichever_agent_made_it(monkeypatch):
    journal = recorded(lambda recorder: None)
    monkeypatch.setattr(Journal, "output", lambda _: "[E] Maximum number of events reached, could not record")
    flagged = ort_engine._with_cut_profile(RunResult(profile=[]), journal)
    assert [each.code for each in flagged.warnings] == ["profile_truncated"]
    assert ort_engine._with_cut_profile(flagged, journal) == replace(flagged, profile=None)
