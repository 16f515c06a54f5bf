"""Samples and inputs in any order of axes and bytes, among other files, and named for what they are given to."""

import os
import re
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import models
from benchfleet import BadInput
from benchfleet.formats import input_files
from benchfleet.formats.tidl import artifacts
from benchfleet.results.models import TensorSpec
from benchfleet_runner import npy, sample_files
from benchfleet_runner.faults import BadData
from parsers import plan

LITTER = [".DS_Store", "._a.npy", "Thumbs.db", "desktop.ini", "README.md", "a.npy:Zone.Identifier"]


def read(path, dtype, shape, **data):
    ports = {"x": {"dtype": dtype, "shape": list(shape)}}
    return list(sample_files.read([os.path.abspath(path)], ports, None, {"limit": None, "label_array": None, **data}))


@pytest.mark.parametrize("block", [1, 200, 1 << 20])
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_samples_have_their_values_in_any_order_of_axes_and_bytes(save, block, monkeypatch):
    monkeypatch.setattr(npy, "BLOCK", block)
    path = "x.npy" if save is np.save else "x.npz"
    for shape, count in ((5, 2, 3, 4), 5), ((2, 3, 4), 1), ((1, 2, 3, 4), 1), ((5, 1, 2, 3, 4), 5):
        for dtype in "<f4", ">f4", ">f2", ">i8", "u1", "?":
            values = np.random.default_rng(0).integers(0, 2 if dtype == "?" else 200, shape).astype(dtype)
            for order in "CF":
                save(path, np.asarray(values, order=order))
                actual = [bytes(sample.tensors["x"].data) for sample in read(path, values.dtype.name, (2, 3, 4))]
                assert actual == [row.astype(values.dtype.name).tobytes() for row in values.reshape(count, -1)]


@pytest.mark.parametrize("block", [8, 1 << 20])
def test_a_file_in_fortran_order_that_is_cut_short(block, monkeypatch):
    monkeypatch.setattr(npy, "BLOCK", block)
    np.save("x.npy", np.ones((3, 2), np.float32, order="F"))
    Path("x.npy").write_bytes(Path("x.npy").read_bytes()[:-1])
    with pytest.raises(BadData, match="cut short"):
        read("x.npy", "float32", [2])


def test_an_archive_that_macos_packed_again_with_big_endian_labels():
    np.savez("x.npz", x=np.ones((2, 2), np.float32), y=np.array([3, 300], ">i4"))
    with zipfile.ZipFile("x.npz", "a") as archive:
        archive.writestr("__MACOSX/._x.npy", b"\0\5\x16\7")
    assert [sample.label for sample in read("x.npz", "float32", [2], label_array="y")] == [3, 300]


def test_an_input_is_in_c_order_and_this_machines_byte_order():
    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    np.savez("x.npz", np.asfortranarray(values.astype(">f4")))
    actual = input_files.read(Path("x.npz"), TensorSpec("x", "float32", None))
    assert actual.tobytes("A") == values.tobytes()
    assert actual.shape == (2, 3)


@pytest.mark.parametrize("pattern", ["val", "val/*", "val/**"])
def test_other_files_in_a_folder_of_samples_are_passed_over(pattern):
    Path("val/__MACOSX").mkdir(parents=True)
    for name in *LITTER, "__MACOSX/._a.npy", "a.jpg", "labels.csv", "labels.npy", "a.npy", "b.NPZ":
        Path("val", name).touch()
    Path("link").symlink_to("val")
    assert [Path(path).name for path in sample_files.match([pattern], "link/labels.npy")] == ["a.npy", "b.NPZ"]


def test_a_folder_without_samples_says_what_it_has():
    Path("val").mkdir()
    Path("val/cat.jpg").touch()
    with pytest.raises(BadData, match=r"matches no file of samples .*only such as cat\.jpg"):
        sample_files.match(["val"], None)
    Path("all.npz").touch()
    with pytest.raises(BadData, match=r"named by data\.label_array"):
        sample_files.match(["all.npz"], "all.npz")
    Path("val/a.npy").symlink_to("gone.npy")
    with pytest.raises(BadData, match=r"a\.npy is a broken link"):
        sample_files.match(["val"], None)


def test_other_files_among_tis_artifacts_are_passed_over():
    Path("a/tempDir").mkdir(parents=True)
    ours = ["0_tidl_io_1.bin", "0_tidl_net.bin", "allowedNode.txt", "onnxrtMetaData.txt"]
    for name in *ours, *LITTER, "._0_tidl_net.bin", "tempDir/._0_tidl_net.layer_info.txt":
        Path("a", name).write_text("1")
    Path("a/tempDir/0_tidl_net.layer_info.txt").write_text("1 2 conv\n")
    assert [path.name for path in artifacts.files(Path("a"))] == ours
    assert artifacts.tensor_names(Path("a")) == {"0/2": "conv", "/2": "conv"}
    Path("a/0_tidl_net.bin").unlink()
    with pytest.raises(BadInput, match=r"has no \*_tidl_net\.bin"):
        artifacts.files(Path("a"))


def text_model():
    inputs = [models.port(name, shape=[1, 2]) for name in ("input_ids", "attention_mask")]
    return models.save(
        models.graph([models.node("Add", ["input_ids", "attention_mask"], ["y"])], inputs, [models.port("y")])
    )


@pytest.mark.parametrize(("key", "cause"), [("token_type_ids", "another input"), ("y", "an output of the model")])
def test_a_samples_array_that_is_named_for_something_else_is_refused(key, cause):
    np.savez("s.npz", **dict.fromkeys(["input_ids", key], np.ones(2, np.float32)))
    with pytest.raises(BadInput, match=f"lacks the input attention_mask; its array {key} is named for {cause}"):
        plan(text_model(), {"data.files": "s.npz"})


def test_a_samples_array_of_another_name_stands_in_with_a_warning():
    for key, codes in ("mask", ["array_renamed"]), ("attention_mask", []), ("arr_0", []):
        np.savez("s.npz", **dict.fromkeys(["input_ids", key], np.ones(2, np.float32)))
        (point,) = plan(text_model(), {"data.files": "s.npz"}).points
        assert [warning["code"] for warning in point.task.settings["warnings"]] == codes


@pytest.mark.parametrize("file", ["a.npz", "a.pb"])
def test_an_inputs_file_that_names_another_port_is_refused(file):
    def given(name):
        np.savez("a.npz", **{name: np.ones((1, 2), np.float32)})
        onnx.save_tensor(onnx.numpy_helper.from_array(np.ones((1, 2), np.float32), name), "a.pb")
        return plan(text_model(), {"inputs.attention_mask.file": file}).points[0].task.settings["inputs"]

    assert given("attention_mask") == given("any")
    assert "file" in given("any")["attention_mask"]
    for name, cause in ("input_ids", "holds the input input_ids"), ("y", "holds the output y"):
        with pytest.raises(BadInput, match=re.escape(f"was given for the input attention_mask, but {cause}")):
            given(name)
