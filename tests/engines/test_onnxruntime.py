"""Real models through the embedded coordinator, agent and runner, by the Python API."""

import shutil

import numpy as np
import pytest
from onnx import helper
from onnxruntime.datasets import get_example

import benchfleet
import gpus
import models
from benchfleet import BadInput
from benchfleet.spec import plan
from helpers import QUICK, needed, raises
from models import T, node, port


def succeed(client, model, values=None):
    (run,) = client.run(model, {**QUICK, **(values or {})}).runs
    assert run.state == "succeeded", run.error
    return run


def test_the_three_passes(client):
    values = {
        "dims.batch": 4,
        "timing.warmup": "20ms",
        "timing.iterations": 50,
        "collect.profile": True,
        "collect.layers": True,
    }
    run = succeed(client, models.dense(), {**values, "options.optimization": "none"})
    trace, tensors = client.trace(run.id), client.tensors(run.id)
    assert (run.summary.iterations, run.summary.warmup_iterations) == (50, trace.warmup)
    assert trace.warmup > 0
    assert run.summary.latency_ms.median == pytest.approx(np.median(trace.latency_ms))
    assert run.summary.samples_per_s == 4 * run.summary.throughput_qps

    assert [(layer.name, layer.type) for layer in run.profile] == [
        ("matmul", "MatMul"),
        ("relu", "Relu"),
        ("tanh", "Tanh"),
    ]
    assert run.profile[0].total_ms == pytest.approx(50 * run.profile[0].mean_ms)
    assert 0 < run.metrics["profile_unaccounted_ms"].value < run.metrics["profile_latency_ms"].value

    product = client.inputs(run.id)["x"] @ models.dense_weights()
    assert list(tensors) == ["product", "active", "y"]
    for name, expected in ("product", product), ("active", product.clip(0)), ("y", np.tanh(product.clip(0))):
        np.testing.assert_allclose(tensors[name], expected, atol=1e-5)
    assert (
        run.conditions.items()
        >= {"threads": 1, "call": "run_with_iobinding", "provider": "CPUExecutionProvider"}.items()
    )
    assert {"kernel", "engine_version", "model_sha256", "inputs_sha256", "timing"} <= run.conditions.keys()


def test_outputs_are_always_kept_and_a_pattern_chooses_layers(client):
    job = client.run(models.dense(), QUICK, sweep={"collect.layers": [False, "act*"]})
    assert [list(client.tensors(run.id)) for run in job.runs] == [["y"], ["active", "y"]]
    assert job.runs[0].conditions["inputs_sha256"] == job.runs[1].conditions["inputs_sha256"]
    with raises("ambiguous", BadInput) as caught:
        client.tensors(job.id)
    assert "2 runs" in str(caught.value)


def test_a_tensor_of_many_pieces_arrives_whole(client):
    run = succeed(client, models.swelling(values=3_000_001), {"collect.layers": True})
    assert np.array_equal(client.tensors(run.id)["wide"], np.repeat(client.inputs(run.id)["x"], 3_000_001))


def test_indices_scalars_and_strings(client):
    nodes = [
        node("Gather", ["two", "index"], ["rows"]),
        node("Gather", ["one", "kind"], ["row"]),
        node("Not", ["flag"], ["not"]),
        node("Identity", ["text"], ["echo"]),
    ]
    ports = [
        port("index", T.INT64, [500]),
        port("kind", T.INT64, [500]),
        port("flag", T.BOOL, []),
        port("text", T.STRING, [3]),
    ]
    outputs = [port("rows"), port("row"), port("not", T.BOOL), port("echo", T.STRING)]
    model = models.save(models.graph(nodes, ports, outputs, two=np.float32([10, 20]), one=np.float32([7])))
    run = succeed(client, model)
    fed, got = client.inputs(run.id), client.tensors(run.id)
    assert set(got["rows"]) == {10, 20}
    assert set(got["row"]) == {7}
    assert got["not"].shape == ()
    assert got["not"] == ~fed["flag"]
    assert got["echo"].tolist() == fed["text"].tolist()
    assert run.summary.samples_per_s is None

    np.save("text.npy", np.array(["", "größe", "a\nb"]))
    assert client.tensors(succeed(client, model, {"inputs.text.file": "text.npy"}).id)["echo"].tolist() == [
        "",
        "größe",
        "a\nb",
    ]
    (failed,) = client.run(model, {**QUICK, "inputs.index.range": [0, 9]}).runs
    assert failed.error.fault == "job"
    assert "inputs.NAME.range" in failed.error.message


def test_every_tensor_type_is_generated_fed_and_read_back(client):
    names = "FLOAT DOUBLE FLOAT16 BFLOAT16 BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64 INT4 UINT4 INT2 UINT2"
    types = {
        name: getattr(T, name)
        for name in [*names.split(), "FLOAT8E4M3FN", "FLOAT8E4M3FNUZ", "FLOAT8E5M2", "FLOAT8E5M2FNUZ"]
    }
    nodes = [node("Cast", [name], [f"{name} as float"], to=T.FLOAT) for name in types]
    ports = [port(name, dtype, [7, 9]) for name, dtype in types.items()]
    run = succeed(
        client, models.save(models.graph(nodes, ports, ports + [port(f"{name} as float") for name in types]), opset=25)
    )
    fed, got = client.inputs(run.id), client.tensors(run.id)
    for name, dtype in types.items():
        assert got[name].dtype == helper.tensor_dtype_to_np_dtype(dtype)
        assert got[name].tobytes() == fed[name].tobytes()
        assert np.array_equal(got[f"{name} as float"], fed[name].astype(np.float32))
        assert got[f"{name} as float"].std() > 0.2


def test_output_shapes_that_depend_on_the_data_or_on_chance(client):
    positive = [node("Relu", ["x"], ["kept"]), node("NonZero", ["kept"], ["y"])]
    ports = [port("x", shape=[99])], [port("y", T.INT64)]
    run = succeed(client, models.save(models.graph(positive, *ports)))
    assert np.array_equal(client.tensors(run.id)["y"], np.nonzero(client.inputs(run.id)["x"] > 0))
    chance = [node("RandomNormalLike", ["x"], ["noise"]), node("Relu", ["noise"], ["kept"]), positive[1]]
    assert (
        succeed(client, models.save(models.graph(chance, *ports)), {"timing.iterations": 30}).summary.iterations == 30
    )


def test_an_output_that_is_a_sequence_of_maps(client):
    tensors = client.tensors(
        succeed(client, shutil.copy(get_example("logreg_iris.onnx"), "iris.onnx"), {"collect.layers": True}).id
    )
    assert tensors["probabilities[0].keys"].tolist() == [0, 1, 2]
    assert tensors["probabilities[2].values"].sum() == pytest.approx(1)


def test_models_that_differ_only_in_their_external_weights(client):
    paths = [models.dense(f"{seed}/dense.onnx", seed, external=True) for seed in (0, 1)]
    job = client.run({"collect": {"layers": True}}, QUICK, sweep={"model": paths})
    for seed, run in enumerate(job.runs):
        np.testing.assert_allclose(
            client.tensors(run.id)["product"], client.inputs(run.id)["x"] @ models.dense_weights(seed), atol=1e-5
        )
    assert job.runs[0].conditions["model_sha256"] != job.runs[1].conditions["model_sha256"]


@pytest.mark.extended
def test_only_a_time_limit_that_was_asked_for_ends_a_run_that_is_making_progress(client, monkeypatch):
    monkeypatch.setattr(plan, "SPARE_TIME_S", 3)

    def cancel_when_long_past_the_limit(progress):
        if any(run.progress for run in progress.active):
            reports.add(progress.active[0].progress["iterations"])
        if len(reports) > 8:  # they are half a second apart
            client.cancel("last")

    endless, reports = {**QUICK, "timing.iterations": 10**12}, set()
    model = models.loop(trips=1000)
    assert client.wait(client.submit(model, endless), cancel_when_long_past_the_limit).state == "cancelled"
    (run,) = client.run(model, {**endless, "timing.timeout": "1s", "timing.build_timeout": "1m"}).runs
    assert "time limit of 1 s" in run.error.message


def test_a_loops_body_is_not_counted_twice(client):
    run = succeed(client, models.loop(trips=50), {"collect.profile": True})
    assert [layer.name for layer in run.profile] == ["before", "loop"]
    assert run.metrics["profile_unaccounted_ms"].value >= 0


def test_nan_outputs_and_defaulted_dimensions_are_warned_of(client):
    model = models.save(models.graph([node("Log", ["x"], ["y"])], [port("x", shape=["n", 8])], [port("y")]))
    warnings = {each.code: each.message for each in succeed(client, model, {"inputs.x.range": [-2, -1]}).warnings}
    assert "8 NaN or infinite values of 8" in warnings["non_finite_output"]
    assert {"dim_defaulted", "few_iterations"} <= warnings.keys()


def test_a_provider_that_is_absent_or_takes_no_node_never_gives_cpu_figures(client):
    job = client.run(
        models.relu(), QUICK, sweep={"options.provider": ["openvino", "NoSuchExecutionProvider", "azure", "cpu"]}
    )
    assert [(run.state, run.attempts, bool(run.summary)) for run in job.runs] == [("failed", 1, False)] * 3 + [
        ("succeeded", 1, True)
    ]
    assert "has no openvinoExecutionProvider".lower() in job.runs[0].error.message.lower()
    assert "took none of the model's 1 nodes" in job.runs[2].error.message
    with raises("no_result", BadInput) as caught:
        client.trace(job.runs[2].id)
    assert job.runs[2].id[:8] in str(caught.value)


def halved(*more, inputs=(), outputs=()):
    """Its tensor `h` is of bfloat16, which numpy lacks."""
    nodes = [*more, node("Cast", ["x"], ["h"], to=T.BFLOAT16), node("Cast", ["h"], ["y"], to=T.FLOAT)]
    return models.save(models.graph(nodes, [port("x", shape=[2, 3]), *inputs], [port("y"), *outputs]))


def test_a_sequence_and_a_type_that_numpy_lacks_are_dumped_together(client):
    run = succeed(client, halved(node("SplitToSequence", ["x"], ["rows"])), {"collect.layers": True})
    x, got = client.inputs(run.id)["x"], client.tensors(run.id)
    assert np.array_equal(got["rows[1]"], x[1:])
    assert np.array_equal(got["h"].astype(np.float32), got["y"])


def test_a_type_that_numpy_lacks_is_left_out_of_the_dump_of_a_model_that_takes_text(client):
    echo = node("Identity", ["text"], ["echo"])
    model = halved(echo, inputs=[port("text", T.STRING, [1])], outputs=[port("echo", T.STRING)])
    run = succeed(client, model, {"collect.layers": True})
    assert set(client.tensors(run.id)) == {"y", "echo"}
    assert "(h)" in next(each.message for each in run.warnings if each.code == "layers_missing")


def test_dropout_in_training_mode_is_random(client):
    nodes = [node("Dropout", ["x", "half", "training"], ["kept"]), node("NonZero", ["kept"], ["y"])]
    made = models.graph(nodes, [port("x", shape=[99])], [port("y", T.INT64)], half=np.float32(0.5), training=True)
    assert succeed(client, models.save(made), {"timing.iterations": 30}).summary.iterations == 30


@pytest.mark.extended
def test_an_old_release_takes_raw_types_and_any_name_for_a_node():
    """Python 3.8 has ONNX Runtime 1.19 at most, which can give such a type but not take one."""
    gpus.configure(f'[environments.default]\npython = "{needed("BENCHFLEET_PYTHON38")}"')
    names = ['say "hi"', "back\\slash", "two\nlines"]
    odd = [node("Sin", ["x"], [f"t{number}"], name) for number, name in enumerate(names)]
    model = halved(*odd, outputs=[port(f"t{number}") for number in range(3)])
    values = {"collect.layers": True, "collect.profile": True, "options.optimization": "none"}
    with benchfleet.connect() as client:
        run = succeed(client, model, values)
        halves = client.tensors(run.id)["h"].astype(np.float32)
        np.testing.assert_allclose(halves, client.inputs(run.id)["x"], rtol=2**-7)  # it has seven bits of fraction
        assert {layer.name for layer in run.profile} > set(names)

        widen = models.graph([node("Cast", ["x"], ["y"], to=T.FLOAT)], [port("x", T.BFLOAT16, [5])], [port("y")])
        job = client.run(models.save(widen), QUICK)
        if int(run.conditions["engine_version"].split(".")[1]) < 20:
            assert "needs ONNX Runtime 1.20" in gpus.failure(job)
        else:
            assert np.array_equal(client.tensors(job.id)["y"], client.inputs(job.id)["x"].astype(np.float32))
