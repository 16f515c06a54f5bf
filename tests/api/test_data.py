"""Samples, accuracy, and the agreement of two runs."""

import itertools
import json
import re
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import benchfleet
import boards
import gpus
import models
from benchfleet import Answer, BadInput
from benchfleet.analysis.samples import accuracy
from benchfleet.engines.sources import FileResolver
from benchfleet.report.diffs import diff_view
from benchfleet.report.jobs import job_view
from benchfleet.report.text import render
from benchfleet.spec import document, plan
from benchfleet_runner import sample_files
from benchfleet_runner.faults import BadData
from gpus import succeeded
from helpers import QUICK, needed, needed_package, raises

# To a Relu these are scores. Class 0 is the first in 6 of them, the third in 3, and the last in 1.
SCORES = np.array([[first, 7, 6, 5, 4, 3, 2, 1] for first in [9] * 6 + [5.5] * 3 + [0.5]], np.float32)


def classifier(path="relu.onnx"):
    return models.relu(path, ("batch", 8))


def write_samples(folder="samples"):
    Path(folder).mkdir()
    for number, row in enumerate(SCORES):
        np.save(f"{folder}/s{number}.npy", row)
    Path(f"{folder}/labels.txt").write_text("".join(f"s{number}.JPEG 0\n" for number in range(10)))
    return {"data.files": folder, "data.labels": f"{folder}/labels.txt"}


def percents(run):
    return [run.metrics[f"top{top}_percent"].value for top in (1, 5)]


def test_known_predictions_give_exactly_their_accuracy_however_they_come(client):
    sent = write_samples()
    np.savez_compressed("all.npz", x=SCORES, label=np.zeros(10, np.uint8))
    gpus.configure(f'[datasets]\nval = "{Path.cwd()}/samples"')
    cases = [
        {"data": {"files": "samples/*.npy", "labels": sent["data.labels"]}, "dims": {"batch": 4}},
        {"data": {"files": "all.npz", "label_array": "label"}},
        {"data": {"files": "{datasets.val}", "labels": "{datasets.val}/labels.txt"}},
    ]
    runs = succeeded(client.run({"model": classifier(), "case": cases}, QUICK))
    assert [percents(run) for run in runs] == [[60, 90]] * 3
    assert len({run.conditions["data_sha256"] for run in runs}) == 1
    answers = list(client.answers(runs[0].id))
    assert [each.name for each in answers] == [f"s{number}" for number in range(10)]
    np.testing.assert_array_equal([each.outputs["y"] for each in answers], SCORES)
    client.export(runs[1], "answers", "answers.npz")
    np.testing.assert_array_equal(np.load("answers.npz")["all[9]/y"], SCORES[9])
    assert "non_finite_output" not in gpus.codes(runs[0])


def test_samples_that_give_no_finite_output_are_pointed_out_and_agree_with_nothing(client):
    np.save("infinite.npy", SCORES * np.inf)
    run = succeeded(client.run(classifier(), {**QUICK, "data.files": "infinite.npy"}))
    assert "non_finite_output" in gpus.codes(run)
    assert client.diff(run, run).exit_status == 5


def test_a_bad_sample_on_the_agent_is_bad_input(client):
    write_samples()
    np.save("samples/s7.npy", SCORES[7, :5])
    gpus.configure(f'[datasets]\nval = "{Path.cwd()}/samples"')
    job = client.run(classifier(), {"timing.iterations": 1, "data.files": "{datasets.val}"})
    assert job.exit_status == 2
    assert "the sample s7.npy: x is 5, but a sample of it is 8" in render(job_view(job))


def test_ties_nans_and_labels_beyond_the_classes():
    def top(values, label):
        return [each.value for each in accuracy([Answer("s", label, "", {"y": np.array(values)})], None).values()]

    assert (top([1.0, 1], 0), top([1.0, 1], 1), top([np.nan, 0], 0), top([3], 3)) == (
        [100, 100],
        [0, 100],
        [0, 0],
        [100],
    )
    with pytest.raises(ValueError, match="the sample s has the label 2, but its output is 2"):
        top([1.0, 0.0], 2)
    with pytest.raises(ValueError, match="2 of int64"):
        top([1, 0], 0)


def refusal(values, code):
    with raises(code, BadInput) as caught:
        plan.make_plan(document.read(classifier(), values), FileResolver(Path.cwd(), Path.cwd(), Path.cwd()))
    return str(caught.value)


@pytest.mark.parametrize(
    ("spoil", "values", "fact"),
    [
        (lambda: np.save("samples/s3.npy", SCORES[0].astype(float)), {}, "s3.npy: x is float64, but the model takes"),
        (lambda: np.save("samples/s3.npy", SCORES.T.copy()), {}, "s3.npy: x is 8x10, but a sample of it is 8"),
        (lambda: np.savez("samples/t.npz", a=SCORES, b=SCORES), {}, "t.npz: it lacks the input x; it has a, b"),
        (lambda: Path("samples/s3.npy").write_bytes(Path("samples/s3.npy").read_bytes()[:-1]), {}, "s3.npy: it is cut"),
        (lambda: Path("samples/s3.npy").unlink(), {}, "no sample s3.JPEG"),
        (lambda: np.save("samples/t.npy", SCORES[0]), {}, "sample t has no label"),
        (lambda: Path("samples/labels.txt").write_text("0\n" * 9), {}, "s9 has no label"),
        (lambda: Path("samples/labels.txt").write_text("0\n" * 11), {}, "11 labels"),
        (lambda: Path("samples/labels.txt").write_text("s0 0\ns1 cat"), {}, "s1 is 'cat'"),
        (
            lambda: (np.save("samples/s10.npy", SCORES[0]), Path("samples/labels.txt").write_text("0\n" * 11)),
            {},
            "whether 2 comes before 10",
        ),
        (lambda: Path("samples/labels.txt").write_text("0\n" * 11), {"data.limit": 3}, "cannot be counted"),
    ],
)
def test_bad_data_is_refused_by_name(spoil, values, fact):
    given = write_samples() | values
    spoil()
    assert fact in refusal(given, "invalid_file")


def test_two_files_of_one_stem_are_refused():
    given = write_samples()
    np.savez("samples/s1.npz", SCORES[0])
    assert re.search(r"s1\.npy and .*s1\.npz .*one sample", refusal(given, "not_found"))


@pytest.mark.parametrize(
    ("values", "code", "fact"),
    [
        ({"data.output": "z"}, "unknown_name", "data.output"),
        ({"data.files": "samples/*.npz"}, "not_found", "samples/*.npz"),
        ({"data.files": "{datasets.a}/../b"}, "invalid_value", "without .."),
    ],
)
def test_a_bad_data_key_is_refused(values, code, fact):
    assert fact in refusal(write_samples() | values, code)


def read(paths, labels=None):
    ports = {"x": {"dtype": "float32", "shape": [8]}}
    return sample_files.read(paths, ports, labels, {"limit": None, "label_array": None})


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", '\ufefffile,class\r\n"my a.png", 3\r\n\r\nb;4\r\n'),
        ("a.txt", "4\n3"),
        ("a.json", '{"b": 4, "my a": 3}'),
    ],
)
def test_labels_as_people_write_them(name, text):
    for each in "my a", "b":
        np.save(each, SCORES[0])
    Path(name).write_text(text)
    assert {each.name: each.label for each in read(sample_files.match(["*.npy"], None), name)} == {"my a": 3, "b": 4}


@given(st.integers(0, 400), st.binary(max_size=3), st.sampled_from(["npy", "npz"]))
def test_a_damaged_file_is_read_or_refused(at, junk, kind):
    (np.save if kind == "npy" else np.savez_compressed)("x", SCORES)
    whole = Path(f"x.{kind}").read_bytes()
    Path(f"x.{kind}").write_bytes(whole[:at] + junk + whole[at + len(junk) :] if junk else whole[:at])
    try:
        assert all(len(each.tensors["x"].data) == 32 for each in read([f"./x.{kind}"]))
    except BadData as error:
        assert f"x.{kind}" in str(error)


@pytest.mark.extended
def test_diff_judges_by_the_samples(client):
    values = {**QUICK, **write_samples()}
    cut = models.graph(
        [models.node("Min", ["x", "top"], ["z"])],
        [models.port("x", shape=["batch", 8])],
        [models.port("z")],
        top=np.array([6.5] + [9] * 7, np.float32),
    )
    a, same, b = (succeeded(client.run(each, values)).id for each in (classifier(), classifier(), models.save(cut)))
    plain = succeeded(client.run(classifier(), QUICK)).id
    agreeing = client.diff(a, same)
    assert agreeing.ok
    assert "the outputs agree over 10 samples" in render(diff_view(agreeing, everything=False))

    differing = client.diff(a, b)
    (found,) = differing.samples
    assert differing.exit_status == 4
    assert (found.count, found.within_percent, found.top1_percent, found.max_abs) == (10, 40, 40, 2.5)
    assert [(each.name, each.ok) for each in found.worst[5:7]] == [("s5", False), ("s6", True)]
    assert client.diff(a, b, samples="40%").ok
    by_class = client.diff(a, b, samples="40%", top1="41%")
    assert by_class.exit_status == 4
    assert "other top-1" in render(diff_view(by_class, everything=False))

    with raises("not_comparable", BadInput) as caught:
        client.diff(a, plain)
    caught.match(r"only A .*\[data\]")


@pytest.mark.extended
def test_memory_does_not_grow_with_the_samples(client):

    model, peaks = models.relu(shape=(1, 16384)), []
    gpus.configure(f'[environments.default.env]\nPYTHONPATH = "{Path.cwd()}"')
    Path("sitecustomize.py").write_text(
        "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))"
    )
    for count in 200, 2000:  # 13 and 131 MB
        np.savez("many.npz", x=np.ones((count, 16384), np.float32))
        run = succeeded(client.run(model, {**QUICK, "data.files": "many.npz"}))
        tracemalloc.start()
        assert client.diff(run, run).samples[0].count == count
        peaks.append(
            (tracemalloc.get_traced_memory()[1], 1024 * int(re.search(r"VmHWM:\s*(\d+)", client.logs(run.id))[1]))
        )
        tracemalloc.stop()
    assert all(large < small + 10e6 for small, large in zip(*peaks, strict=True))


@pytest.mark.extended
def test_the_cuda_loop_takes_samples_and_a_rate(client):
    gpus.configure(gpus.simulated())
    values = {"engine": "tensorrt", "dims.batch": 3, "timing": {"warmup": "10ms", "iterations": 5, "rate": 100}}
    run = succeeded(client.run(classifier(), values | write_samples()))
    assert percents(run) == [60, 90]
    assert run.summary.iterations == 5
    assert run.summary.response_ms
    assert run.summary.h2d_ms
    np.testing.assert_array_equal([each.outputs["y"] for each in client.answers(run.id)], SCORES)


@pytest.mark.extended
def test_tidl_takes_frame_files_and_a_rate_on_python_35(client):
    gpus.configure(boards.am57x(python=needed("BENCHFLEET_PYTHON35")))
    model = boards.model("quantHistoryParam1 = 0\nquantHistoryParam2 = 0\n")
    np.savez("one.npz", np.frombuffer(boards.frames()[0], np.uint8).reshape(3, 4, 6))
    outputs = [[255 * (at == sum(frame) % 10) for at in range(10)] for frame in boards.frames()]
    Path("labels.json").write_text(json.dumps([int(np.argmax(each)) for each in [*outputs, outputs[0]]]))
    values = {"data": {"files": ["frames.y", "one.npz"], "labels": "labels.json"}}
    run = succeeded(
        client.run(
            model,
            values | {"options.eves": 4, "timing": {"warmup": "0", "iterations": 8, "rate": 25, "deadline": "110ms"}},
        )
    )
    found = {each.name: each.outputs["output"].ravel().tolist() for each in client.answers(run.id)}
    assert found == {**{f"frames[{at}]": each for at, each in enumerate(outputs)}, "one": outputs[0]}
    assert percents(run) == [100, 100]
    assert [each.iterations for each in run.summary.cores.values()] == [2] * 4
    assert client.tensors(run.id)["output"].reshape(3, 10).tolist() == outputs


@pytest.mark.extended
def test_torch_takes_samples(client):
    needed_package("torch")
    import torch

    torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.ones(4, 8),)), "relu.pt2")
    assert percents(succeeded(client.run("relu.pt2", QUICK | write_samples()))) == [60, 90]


@pytest.mark.extended
def test_minilms_agreement_equals_a_plain_scripts(client):
    import onnxruntime
    from huggingface_hub import hf_hub_download

    repository = "Xenova/all-MiniLM-L6-v2"
    vocabulary = Path(hf_hub_download(repository, "vocab.txt")).read_text().splitlines()
    who = "the engineer", "a small robot", "my old camera", "every board in the lab", "nobody"
    does = "measures", "finds", "will never forget", "quietly counts", "likes"
    what = (
        "the heat",
        "red cars",
        "a slow layer",
        "three people on a bridge",
        "rain",
        "the last frame",
        "noise",
        "its fan",
    )
    Path("sentences").mkdir()
    feeds = []
    for number, parts in enumerate(itertools.product(who, does, what)):
        ids = np.array([[vocabulary.index(word) for word in f"[CLS] {' '.join(parts)} . [SEP]".split()]])
        feeds.append({"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0})
        np.savez(f"sentences/{number}.npz", **feeds[-1])

    outputs, runs = [], []
    for name in "onnx/model.onnx", "onnx/model_quantized.onnx":
        runs.append(succeeded(client.run(f"hf://{repository}/{name}", {**QUICK, "data.files": "sentences"})).id)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(hf_hub_download(repository, name), options)
        outputs.append([session.run(None, feed)[0].ravel().astype(float) for feed in feeds])
    cosines = [a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b in zip(*outputs, strict=True)]
    diff = client.diff(*runs, cosine=0.999)
    assert diff.exit_status == 4
    (found,) = diff.samples
    print(found, file=sys.stderr)
    assert (found.count, found.mean_cosine, found.min_cosine) == pytest.approx(
        (200, np.mean(cosines), min(cosines)), rel=1e-9
    )
    assert found.max_abs == max(np.abs(a - b).max() for a, b in zip(*outputs, strict=True))
    assert [each.name for each in found.worst] == [str(at) for at in np.argsort(cosines)[:10]]
    assert isinstance(next(client.answers(runs[0])), benchfleet.Answer)
