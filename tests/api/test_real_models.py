"""The product's answers about published models whose faults are known."""

import numpy as np
import pytest

import corpus
from corpus import answers, faults
from gpus import succeeded
from helpers import QUICK, needed_package

pytestmark = pytest.mark.extended

CONV, MATMUL = "/layer3/layer3.0/conv2/Conv", "/encoder/layer.4/intermediate/dense/MatMul"


@pytest.fixture(autouse=True)
def the_tools_that_convert():
    for name in "torch", "safetensors", "tokenizers", "skimage":
        needed_package(name)


def run_all(client, name, models, **values):
    return succeeded(client.run({"case": [{"model": each} for each in models]}, {**QUICK, **values}))


def one_sample(name):
    path = min(corpus.samples(name).iterdir())
    return {"inputs": {key: {"file": path} for key in np.load(path)}}


@pytest.mark.parametrize(("name", "broken"), [("resnet18", "dynamic"), ("minilm", "operator")])
def test_a_form_passes_unless_its_answers_change(client, name, broken):
    models = [corpus.model(name, form) for form in ("fp32", *corpus.FORMS)]
    a, *others = run_all(client, name, models, data={"files": corpus.samples(name)})
    outputs = [
        [{key: each[None] for key, each in one.outputs.items()} for one in client.answers(run.id)]
        for run in (a, *others)
    ]
    changes = [answers.changed(name, outputs[0], each)[0] > 0 for each in outputs[1:]]
    fails = [bool(client.diff(a, b).first_diverging) for b in others]
    assert fails == changes == [form == broken for form in corpus.FORMS]


@pytest.mark.parametrize(("name", "form"), [("resnet18", "qdq"), ("resnet18", "operator"), ("minilm", "dynamic")])
def test_a_sound_int8_model_does_not_diverge_and_its_times_match(client, name, form):
    models = corpus.model(name), corpus.model(name, form)
    a, b = run_all(client, name, models, collect={"layers": True, "profile": True}, **one_sample(name))
    found = client.diff(a, b)
    assert found.first_diverging is found.first_jump is None
    assert len(found.values) >= 32
    assert [each.name for each in found.times if not (each.matched or each.conversion)] == []
    assert name == "minilm" or max(len(each.nodes) for each in found.times) <= 4


def test_one_damaged_conv_fails_the_check_is_blamed_and_is_repaired(client):
    a, b = corpus.model("resnet18"), faults.plant(corpus.model("resnet18", "qdq"), "b.onnx", "coarse weights", CONV)
    values = {"data.files": corpus.samples("resnet18"), "timing.iterations": 2, "timing.warmup": "0"}
    gate = {"check_outputs": True, "pairs": 2, "margin": "1000000%", "inconclusive": "pass"}
    damaged = client.compare(a, b, values, **gate)
    assert damaged.exit_status == 4
    assert "the output logits differs" in damaged.cells[0].note
    found = client.explain(a, b, values, repair="out.onnx")
    assert found.exit_status == 4
    assert found.layers[0].nodes == found.repair.nodes == [CONV]
    assert found.repair.size_bytes < 0.6 * a.stat().st_size
    repaired = client.compare(a, "out.onnx", values, **gate)
    assert (repaired.ok, repaired.cells[0].outputs_agree) == (True, True)


def test_minilms_damaged_block_is_told_from_its_sound_one(client):
    a, sound = corpus.model("minilm"), corpus.model("minilm", "dynamic")
    before = client.explain(a, sound, one_sample("minilm"))
    after = client.explain(a, faults.plant(sound, "b.onnx", "coarse weights", MATMUL), one_sample("minilm"))
    assert (before.ok, before.layers[0].name) == (True, "/encoder/layer.0/output/dense/MatMul")
    assert (after.ok, after.layers[0].name) == (False, MATMUL)
    assert after.layers[0].impact > 3 * after.layers[1].impact
