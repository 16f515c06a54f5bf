"""The check of outputs: each kind is judged as what it is."""

from pathlib import Path

import numpy as np
import pytest

import models
import networks
from benchfleet import BadInput
from benchfleet.analysis import tensor_pairing
from benchfleet.analysis.agreement import OutputCheck, Rules
from benchfleet.analysis.diff_values import DEFAULTS
from benchfleet.analysis.sample_error import SampleError
from benchfleet.report.comparisons import comparison_view
from benchfleet.report.diffs import diff_view
from benchfleet.report.explanations import explanation_view
from benchfleet.report.text import render
from benchfleet.results.diff import Tolerance
from helpers import QUICK, raises
from models import T, graph, node, port

GATE = {"check_outputs": True, "pairs": 2, "margin": "1000000%", "inconclusive": "pass"}


def normal(*shape, seed=0):
    return np.random.RandomState(seed).randn(*shape).astype(np.float32)


def uniform(*shape, seed=0):
    return np.random.RandomState(seed).rand(*shape).astype(np.float32)


def judge(a, b, precision="int8", **rules):
    """True, None, or the reason why they differ. Lists are samples."""
    check = OutputCheck(Rules(precision, **{"tolerance": DEFAULTS[precision], **rules}))
    for number, sides in enumerate(zip(a, b, strict=True)) if isinstance(a, list) else [("", (a, b))]:
        check.add(str(number), *(each if isinstance(each, dict) else {"y": each} for each in sides))
    found = check.conclude()
    return next((each.reason for each in found if each.ok is False), all(each.ok for each in found) or None)


def changed(values, index, to):
    values = values.copy()
    values[index] = to
    return values


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)


@pytest.mark.parametrize("name", ["logits", "y"])
@pytest.mark.parametrize("offset", [-10, 1000])
def test_an_offset_is_no_agreement(name, offset):
    a = offset + 2 * normal(1, 1000)
    assert judge({name: a}, {name: a + 0.3 * normal(1, 1000, seed=1)}) is True
    assert "of their spread" in judge({name: a}, {name: a + 1.2 * normal(1, 1000, seed=1) * (a < a.max() - 4)})
    assert "shifted" in judge({name: a}, {name: a + (5 if name == "y" else 150)})


@pytest.mark.parametrize("form", [lambda logits: logits, softmax])
def test_a_near_tie_is_no_fault_and_a_clear_change_of_class_is(form):
    rest = 2 * normal(1, 1000)
    near, clear = (changed(rest, (0, [3, 7]), pair) for pair in ([9, 8.8], [12, 8.8]))
    assert judge(form(near), form(changed(rest, (0, [3, 7]), [8.8, 9]))) is True
    assert "its top class is 7, not 3" in judge(form(clear), form(changed(rest, (0, [3, 7]), [8.8, 12])))


def test_two_classes_that_are_level_may_swap():
    assert judge({"logits": np.float32([[0.05, -0.05]])}, {"logits": np.float32([[-0.05, 0.05]])}) is True
    assert "top class" in judge({"logits": np.float32([[-11, -9]])}, {"logits": np.float32([[-9, -11]])})
    clear = [np.float32([[3, -3]])] * 4
    assert judge([*clear, np.float32([[0.05, -0.05]])], [*clear, np.float32([[-0.05, 0.05]])]) is True


def test_an_index_follows_the_scores_that_it_ranks():
    a, b = np.float32([[5, 4.9, 0]]), np.float32([[4.9, 5, 0]])
    assert judge({"y": a, "top": np.array([0])}, {"y": b, "top": np.array([1])}) is True
    assert judge({"y": a, "top": np.array([0])}, {"y": b, "top": np.array([2])}) == "1 of 1 differ"


def test_a_finer_precision_is_held_to_more():
    a = normal(1, 20, 64)
    noisy = a + 0.1 * normal(1, 20, 64, seed=1)
    assert [judge(a, noisy, each) is True for each in ("int8", "bf16", "fp16", "fp32")] == [True, True, False, False]
    assert judge(1e-6 * a, -1e-6 * a) is not True  # however small it all is


def test_errors_that_one_sample_may_have_are_too_many_for_all():
    a = [{"logits": 2 * normal(1, 1000, seed=seed)} for seed in range(30)]
    b = [{"logits": each["logits"] + 0.75 * normal(1, 1000, seed=99) * (each["logits"] < 3)} for each in a]
    assert judge(a[:1], b[:1]) is True
    assert "on average" in judge(a, b)
    assert judge(*({"logits": np.concatenate([each["logits"] for each in side])} for side in (a, b))) is not True


def test_one_sample_in_a_hundred_may_stray_but_not_far():
    a = [normal(1, 4, 64, seed=seed) for seed in range(100)]
    assert judge(a, [1.3 * a[0], *a[1:]]) is True
    assert "in 1 of 100 samples; in 0," in judge(a, [-a[0], *a[1:]])
    assert judge(a, [1.3 * a[0], *a[1:]], samples=100) is not True


def test_one_token_or_the_small_channels_of_an_embedding_are_not_hidden():
    a = normal(1, 200, 64)
    assert "one of its rows" in judge({"hidden": a}, {"hidden": changed(a, (0, 7), 0)})
    a[..., [5, 20, 40]] *= 100
    b = np.where(np.abs(a).max(1) > 50, a, normal(1, 200, 64, seed=1))
    assert "outlier channels" in judge({"hidden": a}, {"hidden": b})
    dead = changed(normal(1, 12, 64), (..., 9), 1e-8)
    assert judge({"hidden": dead}, {"hidden": changed(dead, (..., 9), 0)}, "fp16") is True


@pytest.mark.parametrize("precision", ["int8", "fp16", "tf32"])
@pytest.mark.parametrize(("large", "small"), [(640, 1), (1, 1e-3), (1e6, 30)])
@pytest.mark.parametrize("order", [(0, 1), (1, 0), (0, 1, 0)])
@pytest.mark.parametrize("layout", [lambda x: x[None], lambda x: x.T[None], lambda x: x.reshape(1, -1)])
def test_no_part_hides_another(precision, large, small, order, layout):
    blocks = large * normal(4, 50), small * normal(3, 50, seed=1)
    a, zeroed, close = (
        layout(np.concatenate([(blocks[0], factor * blocks[1])[at] for at in order])) for factor in (1, 0, 1.005)
    )
    assert judge(a, close, precision) is True
    assert "all 0 in B" in judge(a, zeroed, precision)


def test_the_faint_background_of_a_mask_is_no_part():
    mask = changed(np.full((1, 1, 32, 32), 1e-4, np.float32), np.s_[..., 10:20, 10:20], 0.9)
    assert judge(mask, np.round(mask * 255) / 255) is True


@pytest.mark.parametrize("as_logits", [False, True])
def test_a_class_map_may_differ_at_edges_but_not_lose_a_class(as_logits):
    def output(classes):
        return 6 * np.eye(4, dtype=np.float32)[classes].transpose(0, 3, 1, 2) - 3 if as_logits else classes

    a = changed(changed(np.zeros((1, 128, 128), np.int64), np.s_[:, :50], 1), np.s_[:, 80:88, 80:88], 2)
    assert judge(output(a), output(changed(a, np.s_[:, 50, :60], 1))) is True
    assert "of class 2 is lost" in judge(output(a), output(a % 2))
    assert judge(output(a), output(changed(a, np.s_[:, 50:70], 1))) is not True


FOUND = np.float32([[10, 10, 60, 80, 0.9, 1], [200, 40, 260, 90, 0.8, 2], [300, 300, 330, 340, 0.26, 1]])


@pytest.mark.parametrize(
    "form",
    [
        lambda rows: rows[None],
        lambda rows: {"boxes": rows[:, :4], "labels": rows[:, 5].astype(np.int64), "scores": rows[:, 4]},
    ],
)
def test_detections_are_a_set(form):
    a, moved = form(FOUND), FOUND + np.float32([1, 1, -1, 1, 0.03, 0])
    assert judge(a, form(FOUND[::-1]), "fp32") is judge(a, form(moved[[1, 0]])) is True
    assert judge(a, form(moved), "fp32") is not True
    for wrong in FOUND[1:], FOUND[:0], changed(FOUND, (0, 5), 3), changed(FOUND, (0, [0, 2]), [50, 100]):
        assert "B lacks a detection: its score is 0.90" in judge(a, form(wrong))
    assert "B adds" in judge(form(FOUND[1:]), a)
    assert judge(form(FOUND[:0]), form(FOUND[:0])) is None
    assert judge([form(FOUND[:0]), a], [form(FOUND[:0]), a]) is True


def test_scores_beside_boxes_are_not_hidden():
    a = np.concatenate([640 * uniform(1, 4, 50), uniform(1, 3, 50, seed=1)], axis=1)
    steps = np.float32([640] * 4 + [1] * 3)[:, None] / 255
    assert judge(a, np.round(a / steps) * steps) is True
    assert judge(a, np.round(a / steps[0]) * steps[0]) == "every score of B is 0"


def anchors(scores, *more, size=640):
    """A row for each of 200 anchors: a box, and then these columns."""
    return np.concatenate([size * (0.05 + 0.9 * uniform(1, 200, 4)), scores, *more], -1, dtype=np.float32)


def few_scores(classes):
    return changed(0.001 * uniform(1, 200, classes, seed=1), np.s_[0, :5, 0], 0.9)


@pytest.mark.parametrize("turn", [lambda rows: rows, lambda rows: rows.transpose(0, 2, 1)])
@pytest.mark.parametrize(
    ("a", "lost"),
    [
        (anchors(few_scores(1), uniform(1, 200, 51, seed=2) * np.tile([640, 640, 1], 17)), np.s_[..., 4]),
        (anchors(few_scores(1), uniform(1, 200, 51, seed=2) * np.tile([640, 640, 1], 17)), np.s_[..., 7::3]),
        (anchors(few_scores(1), changed(0.3 * uniform(1, 200, 20), (..., 7), 0.97)), np.s_[..., 4]),
        (anchors(few_scores(20), size=1), np.s_[..., 4:]),
        (anchors(few_scores(20), normal(1, 200, 32)), np.s_[..., 4:24]),
    ],
    ids=["pose", "keypoints", "objectness", "boxes in shares", "mask coefficients"],
)
def test_scores_are_not_hidden_in_any_usual_layout(a, lost, turn):
    assert judge(turn(a), turn(a * 1.01 - 0.01 * a.mean(1) * (a > 2))) is True
    assert " 0" in judge(turn(a), turn(changed(a, lost, 0)))


@pytest.mark.parametrize("size", [1, 640])
def test_the_error_that_ranks_layers_is_that_of_the_worst_part(size):
    a = anchors(few_scores(20), size=size)
    assert SampleError({"y": a})({"y": changed(a, np.s_[..., 4:], 0)}) == 1


def test_the_error_of_chosen_detections_does_not_depend_on_their_order():
    def form(rows):
        return {"boxes": rows[:, :4], "scores": rows[:, 4]}

    error = SampleError(form(FOUND))
    assert error(form(FOUND[::-1])) == 0
    assert error(form(FOUND[:0])) == 1
    assert error(form(FOUND[:2])) == pytest.approx(0.26 / np.linalg.norm(FOUND[:, 4]))


def test_four_values_that_are_no_box_are_judged_as_values():
    raw = {"loc": normal(1, 300, 4), "conf": normal(1, 300, 21, seed=1)}
    assert judge(raw, {name: each + 0.03 * normal(*each.shape, seed=2) for name, each in raw.items()}) is True
    for tags in normal(1, 32, 4), softmax(normal(1, 32, 4)):
        a = {"y": tags, "hidden": normal(1, 32, 64)}
        assert "off by" in judge(a, {**a, "hidden": a["hidden"] * (a["hidden"] > 1)})


def test_a_detection_at_the_score_threshold_is_a_near_tie():
    def found(*scores):
        return changed(FOUND[: len(scores)], np.s_[:, 4], scores)[None]

    assert (
        judge(found(0.9, 0.8, 0.51), found(0.9, 0.8)) is judge(found(0.9, 0.8, 0.2501), found(0.9, 0.8), "fp16") is True
    )
    assert "its score is 0.28" in judge(found(0.9, 0.8, 0.28), found(0.9, 0.8), "fp32")
    assert "lacks 67% of the detections" in judge(found(0.95, 0.37, 0.36), found(0.95))
    assert "its score is 0.51" in judge(found(0.51), found())  # nothing tells where the threshold is
    assert judge([found(0.9), found(0.51)], [found(0.9), found()]) is True
    assert "its score is 0.51" in judge([found(0.9, 0.1), found(0.51)], [found(0.9, 0.1), found()])


def test_counts_masks_and_image_numbers_follow_their_detections():
    def padded(count, said):
        rows = np.pad(FOUND[:count], [(0, 10 - count), (0, 0)])[None]
        return {"num_dets": np.int32([[said]]), "boxes": rows[..., :4], "scores": rows[..., 4]}

    assert judge(padded(3, 3), padded(2, 2)) is True
    assert "B lacks" in judge(padded(3, 3), padded(3, 0))
    a = {"boxes": FOUND[:, :4], "scores": FOUND[:, 4], "masks": uniform(3, 1, 28, 28)}
    b = {name: each[[1, 0]] for name, each in a.items()}
    assert judge(a, b) is True
    assert "off by" in judge(a, {**b, "masks": a["masks"][:2]})
    for columns in [0, 1, 2, 3, 5, 4], [5, 4, 0, 1, 2, 3]:
        rows = np.pad(FOUND[:, columns], [(0, 0), (1, 0)])
        assert judge(rows, rows[::-1]) is True
        assert "B lacks" in judge(rows, rows[1:])


def test_a_class_map_may_have_an_ignore_label_or_many_classes():
    a = np.repeat(np.arange(64), 256).reshape(1, 128, 128)
    assert judge(a - 1, changed(a - 1, np.s_[0, 0, :20], 0)) is True
    for b in a - 1, a * 2**40:
        assert "another class" in judge(a, b)
    assert "another class" in judge(a.astype(np.uint8), a.astype(np.uint8) + 1)


def test_short_outputs_are_judged_by_what_they_say():
    assert "top class" in judge(np.float32([[0.8, 0.2]]), np.float32([[0.42, 0.58]]))
    assert judge({"logits": np.float32([[0.05]])}, {"logits": np.float32([[0.08]])}) is True
    assert judge({"logits": np.float32([[2]])}, {"logits": np.float32([[-2]])}) is not True
    assert "all 0" in judge(softmax(0.1 * normal(1, 1000)), np.zeros((1, 1000), np.float32))
    a, b = ({"embedding": changed(normal(1, 384, seed=seed), (0, 7), 300)} for seed in (0, 1))
    assert "outlier channels" in judge(a, b)


@pytest.mark.extended
@pytest.mark.parametrize("values", [{"data.files": "s.npz"}, {"inputs.attention_mask.file": "m.npy"}])
def test_padding_does_not_count(client, values):
    def model(path, on_padding):
        nodes = [
            node("Cast", ["attention_mask"], ["real"], to=T.FLOAT),
            node("Unsqueeze", ["real", "axis"], ["column"]),
            node("Mul", ["column", "w"], ["scaled"]),
            node("Add", ["scaled", "padding"], ["hidden"]),
        ]
        weights = {"w": np.arange(8, dtype="f") - on_padding, "padding": np.float32(on_padding), "axis": np.array([2])}
        return models.save(graph(nodes, [port("attention_mask", T.INT64, [1, 6])], [port("hidden")], **weights), path)

    np.savez("s.npz", attention_mask=np.array([[1, 1, 1, 1, 0, 0]]))
    np.save("m.npy", np.array([[1, 1, 1, 1, 0, 0]]))
    found = client.explain(model("a.onnx", 0), model("b.onnx", 4), values)
    assert found.ok
    assert found.output_error == 0


@pytest.mark.extended
def test_a_pairing_that_was_a_guess_is_named(client):
    def model(path, outputs):
        nodes = [node("Relu", ["x"], [min(outputs)]), node("Neg", ["x"], [max(outputs)])]
        return models.save(graph(nodes, [port("x", shape=[1, 8])], [port(each) for each in outputs]), path)

    found = client.explain(model("a.onnx", "ab"), model("b.onnx", "dc"))
    assert found.exit_status == 4
    said = render(explanation_view(found))
    assert "B's d was paired with it by their order" in " ".join(said.split())


def test_a_query_that_finds_nothing_may_put_its_box_anywhere():
    logits = changed(changed(normal(1, 20, 6), (..., 5), 12), (0, 3, 2), 20)
    a = {"logits": logits, "pred_boxes": 0.2 + 0.3 * uniform(1, 20, 4)}
    elsewhere = 0.2 + 0.3 * uniform(1, 20, 4, seed=1)
    assert judge(a, {**a, "pred_boxes": changed(elsewhere, (0, 3), a["pred_boxes"][0, 3])}) is True
    assert "B lacks" in judge(a, {**a, "pred_boxes": changed(a["pred_boxes"], (0, 3, 0), 0.9)})


def test_nothing_to_compare_is_no_agreement():
    values, empty, nan = normal(1, 8), np.zeros((1, 0)), np.full((1, 8), np.nan)
    assert judge(empty, empty) is judge(nan, nan) is judge({"y": values, "z": nan}, {"y": values, "z": nan}) is None
    assert judge({"y": empty, "count": np.array([0])}, {"y": empty, "count": np.array([0])}) is None
    assert judge({"y": values, "cache": empty}, {"y": values, "cache": empty}) is True
    assert "NaN or infinite on one side" in judge(values, nan)


def test_a_given_tolerance_decides():
    a = normal(1, 100)
    assert judge(a, 1.01 * a, tolerance=Tolerance(0, 1e-3, 0.98), given=True).startswith("it is out of tolerance")
    assert judge(a, -a, tolerance=Tolerance(100, 0, -1), given=True) is True


def test_ports_pair_by_name_then_by_shape_and_never_in_doubt():
    a = {"x": ("float32", [1, 8]), "y": ("float32", [1, 3]), "z": ("int64", [1, 3])}
    b = {"2": ("int32", [1, 3]), "1": ("float16", [3]), "x": ("float32", [5])}
    assert tensor_pairing.pair(a, b) == {"x": "x", "y": "1", "z": "2"}
    assert tensor_pairing.pair({"y": a["y"]}, {"p": a["y"], "q": a["y"]}) == {}


def export(path, names=("image", "heat", "score"), dtype=T.FLOAT, sign=1):
    image, heat, score = names
    nodes = [node("MatMul", [image, "w"], [heat]), node("ReduceMax", [heat], [score], axes=[1])]
    weights = sign * models.dense_weights().astype("e" if dtype == T.FLOAT16 else "f")
    outputs = [port(heat, dtype, [1, 8]), port(score, dtype, [1, 1])]
    return models.save(graph(nodes, [port(image, dtype, [1, 8])], outputs, w=weights), path)


@pytest.mark.parametrize(
    ("other", "values", "status"),
    [
        ({"names": ("input.1", "onnx::Mul_41", "57")}, {}, 0),
        pytest.param({"names": "xyz"}, {"inputs.image.file": "x.npy"}, 0, marks=pytest.mark.extended),
        pytest.param({"names": "xyz"}, {"data.files": "x.npy"}, 0, marks=pytest.mark.extended),
        pytest.param({"names": "xyz", "sign": -1}, {}, 4, marks=pytest.mark.extended),
    ],
)
def test_ports_that_were_renamed_or_cast_are_paired(client, other, values, status):
    np.save("x.npy", normal(1, 8))
    found = client.compare(export("a.onnx"), export("b.onnx", dtype=T.FLOAT16, **other), QUICK | values, **GATE)
    assert found.exit_status == status
    assert found.cells[0].outputs_agree is (status == 0)


def test_a_value_that_fp16_cannot_hold_is_refused(client):
    np.save("x.npy", 1e6 * normal(1, 8))
    model = export("half.onnx", dtype=T.FLOAT16)
    with raises("invalid_value", BadInput) as caught:
        client.run(model, {"inputs.image.file": "x.npy"})
    caught.match("past 65504")
    assert "past 65504" in client.run(model, {"data.files": "x.npy", "timing.iterations": 1}).runs[0].error.message


def test_a_check_that_had_nothing_to_compare_is_not_waived(client):
    nodes = [node("Abs", ["x"], ["size"]), node("Neg", ["size"], ["below"]), node("Sqrt", ["below"], ["y"])]
    model = models.save(graph(nodes, [port("x", shape=[1, 8])], [port("y")]))
    found = client.compare(model, model, QUICK, **GATE)
    (cell,) = found.cells
    assert (found.exit_status, cell.outputs_agree, cell.outputs_inconclusive) == (5, None, True)
    assert "all NaN" in cell.note
    client.export(found, "junit", "j.xml")
    assert 'failures="1"' in Path("j.xml").read_text()
    diff = client.diff(*cell.runs[:2])
    assert diff.exit_status == 5
    assert "all NaN" in render(diff_view(diff, everything=False))


@pytest.mark.extended
def test_a_comparison_gives_each_layers_change(client):
    values = QUICK | {"collect.profile": True, "data.files": "samples"}
    found = client.compare(networks.residual(), networks.quantised("qdq"), values, **GATE)
    assert found.ok
    said = render(comparison_view(found))
    assert "outputs agree" in said
    assert "largest changes of" in said
    client.export(found, "markdown", "m.md")
    assert "| interval |" in Path("m.md").read_text()

    layers = client.compare("last").cells[0].layers
    assert all(each.low_ms < each.delta_ms < each.high_ms for each in layers)
    sizes = [abs(each.delta_ms) for each in layers]
    assert sizes == sorted(sizes, reverse=True)
    assert ["conv2", "sum", "relu2"] in [each.nodes for each in layers]
