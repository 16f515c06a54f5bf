"""Label files as datasets, pandas and spreadsheets write them, and labels that are off by one class."""

import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import models
from benchfleet import Answer
from benchfleet.analysis.samples import accuracy, shifted_labels
from benchfleet_runner import sample_files
from benchfleet_runner.faults import BadData
from benchfleet_runner.label_names import ByName
from helpers import QUICK, ROOT, needed
from parsers import PORTS

LABELS = [7, 0, 12]
NAMES = ["img_a", "img_b", "img_c"]


def read(text, name="labels.csv", names=NAMES, **data):
    """The labels of three samples: a file each, or stacked in one if there is one name."""
    for stem in names:
        Path("val", stem).parent.mkdir(parents=True, exist_ok=True)
        np.save(f"val/{stem}.npy", np.ones((3 // len(names), 2), np.float32))
    if text is not None:
        Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    found = sample_files.read(
        sample_files.match(["val/**"], name), PORTS, name, {"limit": None, "label_array": None, **data}
    )
    return [sample.label for sample in found]


def table(head, row, names=NAMES, order=(2, 0, 1)):
    """Out of order, so that only the names can give the right labels."""
    rows = [row.format(at=at, name=names[index], label=LABELS[index]) for at, index in enumerate(order)]
    return "\n".join([head, *rows] if head else rows) + "\n"


@pytest.mark.parametrize(
    ("head", "row"),
    [
        (",image,label", "{at},{name},{label}"),
        ("Unnamed: 0,Unnamed: 0.1,file,class_id", "{at},{at},{name}.jpg,{label}"),
        (",0,1", "{at},{name},{label}"),
        ("0,1", "{name},{label}"),
        ("", "{at},{name},{label}"),
        ("label,image", "{label},{name}"),
        ("", "{label},{name}"),
        ("", "{label} {name}.png"),
        ("image,label,note", '{name},{label},"seen, twice; ""sure""\nby 2"'),
        ("image,label,note", "{name},{label},"),
        ("image,width,Label,height,prediction", "{name},224,{label},224,3"),
        ("image,class,class index", "{name},cat,{label}"),
        ("id,path,synset,target", "{name},val/{name}.JPEG,n01440764,{label}"),
        ("image,label,class_id", "{name},{label},{label}"),
        ('"image";"label";"score"', '"{name}";"{label},0";0,5'),
        ("file name\ttrue class\tfold", "{name}.png\t{label}.0\t1"),
        ("image | label", "{name} | {label}"),
        ("Datei;Klasse", "{name};{label};;"),
        ("image label width", "{name}   {label}  224"),
        ('"image" "label"', '"1{at}" "{name}" {label}'),
        ("# label,image", "{label},{name}"),
        ("# one label per image", "{name} {label}"),
        ("#,image,label", "{at},{name},{label}"),
        ("Validation set,,\nExported,2024,\n,,\nimage,label,fold", "{name},{label},1\n,,"),
        ("```csv\nlabel,image,fold\n(class),(file),(of 5)", "{label},{name},1"),
        ("Validation set,", "{name},{label}"),
        ("image,label", "{name},{label}\nimage,label"),
        ("", "{name}.JPEG {label}"),
        ("", "{at}\tC:\\data\\val\\{name}.jpg\t{label}"),
        ("", "./images/{name}.jpg {label}.000000000000000000e+00"),
    ],
)
def test_a_table_gives_each_sample_its_own_label(head, row):
    text = table(head, row)
    assert read(text) == read(text.replace("\n", "\r\n").encode("utf-8-sig")) == read(text.encode("utf-16")) == LABELS


@pytest.mark.parametrize(
    ("names", "head", "row"),
    [
        (["a 1", "a 2", "b, c"], "", "{name}.png {label}"),
        (["a 1", "a 2", "a 3"], "", "{name} {label}"),
        (["a 1", "a 2", "a 3"], "", "{label} {name}"),
        (["a,1", "a,2", "a,3"], "image,label", "{name},{label}"),
        (["0", "1", "2"], ",id,label", "{at},{name},{label}"),
        (["0", "1", "2"], ",image,label", "{at},{name}.png,{label}"),
        (["0", "1", "2"], ",label", "{name},{label}"),
        (["0", "7", "12"], "", "{name} {label}"),
        (["0", "7", "12"], "label,id", "{label},{name}"),
        (["cat/1", "dog/1", "dog/2"], "", "/data/val/{name}.jpg {label}"),
    ],
)
def test_names_with_separators_numbers_and_folders(names, head, row):
    assert read(table(head, row, names), names=names) == LABELS


@pytest.mark.parametrize(
    "text", [",label\n0,7\n1,0\n2,12", ",0\n0,7\n1,0\n2,12", "ImageId,Label\n1,7\n2,0\n3,12", "7,0,12", "y\n7\n0\n12"]
)
def test_labels_in_order_for_a_stack(text):
    assert read(text, names=["all"]) == LABELS


@pytest.mark.parametrize(
    "document",
    [
        [{"image": name, "label": label, "fold": 1} for name, label in zip(NAMES, LABELS, strict=True)][::-1],
        {"image": {"0": "img_c", "1": "img_a", "2": "img_b"}, "label": {"0": 12, "1": 7, "2": 0}},
        {"columns": ["label", "image"], "index": [0, 1, 2], "data": [[12, "img_c"], [7, "img_a"], [0, "img_b"]]},
        {"file": NAMES[::-1], "label": LABELS[::-1]},
        {"labels": LABELS},
        [["img_c.png", 12], ["img_a.png", 7], ["img_b.png", 0]],
    ],
)
def test_json_as_pandas_writes_it(document):
    assert read(json.dumps(document), "labels.json") == LABELS
    if isinstance(document, list):
        assert read("\n".join(map(json.dumps, document)), "labels.jsonl") == LABELS


@pytest.mark.parametrize("dtype", [">i2", ">u8", "<f8", ">f4"])
def test_arrays_of_labels(dtype):
    column = np.array(LABELS, dtype)[:, None]
    np.save("labels.npy", np.asfortranarray(column))
    np.savez_compressed("labels.npz", ids=np.arange(3), labels=column)
    assert read(None, "labels.npy") == read(None, "labels.npz") == LABELS


@pytest.mark.parametrize(("values", "cause"), [(np.eye(3), "one-hot"), ([1, 2.5, 0], "label 2.5"), (NAMES, "of <U5")])
def test_arrays_that_are_no_labels(values, cause):
    np.save("labels.npy", values)
    with pytest.raises(BadData, match=cause):
        read(None, "labels.npy")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (table("image,coarse_label,fine_label", "{name},1,{label}"), "coarse_label and fine_label could each be"),
        (table("", "{name},{label},1"), "column 2 and column 3 could each be the labels; head only the right one"),
        (table("image,prediction", "{name},{label}"), "its numbers are headed prediction"),
        (table(",image,width", "{at},{name},224"), "its numbers are headed width"),
        (table("image,label,fold", "{name},cat,1"), "the label of img_c is 'cat', not a class's number"),
        (table("image,label,fold", "{name},,1"), "the label of img_c is ''"),
        ("image,label,note\nimg_a,n/a,ok\nimg_b,1,ok\nimg_c,2,ok", "the label of img_a is 'n/a'"),
        (table(",image", "{at},{name}"), "no column of labels"),
        (table("a,b,label", "{name},img_a,{label}") + "x,img_b,1\nx,img_c,1", "a and b could each name the samples"),
        (table("", "other_{name}.jpg {label}"), "none of its names is a sample's: it has other_img_c.jpg"),
        (table("", "train/{name}.jpg {label}"), "train/img_a.jpg is in another folder"),
        (table("", "a/{name}.jpg {label}\nb/{name}.jpg 1"), "both a/img_a.jpg and b/img_a.jpg could be"),
        (table("", "{name} {label}") + "img_d 1", "no sample img_d; remove the lines of absent samples (1)"),
        ("img_a;999\nimg_b;1.000\nimg_c;3", "'1.000', which may be 1 or 1000"),
        (",label\n2,12\n0,7\n1,0", "none of its names is a sample's"),
        ("0\n7\n0\n12", "header=False"),
        (table("ImageId,PredictionString", "{name},n01440764 85 1 499 {label} "), "LOC_synset_mapping.txt"),
        (table("", "{name} n01440764"), "is 'n01440764', not a class's number"),
        ("tench\ngreat white shark\nhen", "list of the classes' names"),
        ("n01440764 tench, Tinca tinca\nn01443537 goldfish\nn01514859 hen", "list of the classes' names"),
        ("0 tench\n1 goldfish\n2 hen", "list of the classes' names"),
        ("id,name\n0,tench\n1,goldfish\n2,hen", "list of the classes' names"),
        ("class_id,class_name\n0,tench\n1,goldfish\n2,hen", "list of the classes' names"),
        ("id,label\n0,tench\n1,goldfish\n2,hen", "list of the classes' names"),
        ("\n\n", "it has no labels"),
        ("image,label\n", "it has no labels"),
        ("café 3".encode("cp1252"), "save it as UTF-8"),
    ],
)
def test_a_table_that_is_ambiguous_or_for_something_else_is_refused(text, cause):
    with pytest.raises(BadData, match=re.escape(cause)):
        read(text)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.json", '["tench", "goldfish", "hen"]', "classes' names"),
        ("a.json", '{"0": ["n01440764", "tench"], "1": ["n01443537", "goldfish"], "2": ["n01", "hen"]}', "classes' n"),
        ("a.json", '{"tench": 0, "goldfish": 1, "hen": 2}', "classes' names"),
        ("a.json", '{"img_a": 1, "img_b": 1, "img_c": 1, "img_a": 2}', "img_a has two labels"),
        ("a.json", "[1, 2,]", "not valid JSON"),
        ("a.xlsx", "PK", "save the labels as CSV"),
    ],
)
def test_other_files_given_for_labels(name, text, cause):
    with pytest.raises(BadData, match=cause):
        read(text, name)


def test_a_heading_may_be_the_name_of_a_file():
    assert read(table("image,label", "image[{name}],{label}", "012"), names=["image"]) == LABELS


def test_a_name_as_an_ascii_locale_spells_it():
    assert ByName({"café.jpg": 3}, "val").take("café".encode().decode("ascii", "surrogateescape")) == 3


def test_a_heading_may_name_an_output():
    outputs = {"output": "gender", "outputs": ["age", "gender"]}
    assert read(table("image,gender,age", "{name},{label},40"), **outputs) == LABELS
    with pytest.raises(BadData, match="its numbers are headed age"):
        read(table("image,age", "{name},{label}"), **outputs)


def warned(tops, labels, classes):
    scores = np.eye(classes, dtype=np.float32)
    answers = [Answer("s", int(label), "", {"y": scores[top]}) for top, label in zip(tops, labels, strict=True)]
    return " ".join(warning.message for warning in shifted_labels(answers, None))


def test_labels_that_are_off_by_one_are_pointed_out():
    random = np.random.default_rng(0)
    labels = random.integers(0, 999, 200)
    fair = np.where(random.random(200) < 0.3, labels, random.integers(0, 999, 200))
    assert "plus 1 for 200 of 200 samples, and the label itself for 0" in warned(labels + 1, labels, 1001)
    assert "add 1" in warned(fair + 1, labels, 1001)
    assert "subtract 1" in warned(fair, labels + 1, 1000)
    assert "add 1" in warned(labels[:3] + 1, labels[:3], 1001)
    assert "subtract 1" in warned(np.arange(8), np.arange(8) + 1, 10)
    assert shifted_labels([Answer("s", label, "", {"y": np.array([label + 1])}) for label in range(9)], None)
    with pytest.raises(ValueError, match="If the labels count from 1, subtract 1"):
        accuracy([Answer("s", 3, "", {"y": np.ones(3)})], None)


def test_a_model_that_is_merely_bad_is_not():
    random = np.random.default_rng(1)
    for classes, count in [(2, 10), (3, 6), (4, 4), (10, 20), (10, 100), (300, 50)] * 30:
        assert not warned(*random.integers(0, classes, (2, count)), classes)
    labels, skewed = random.integers(1, 9, 300), (random.random(300) < 0.1).astype(int)
    assert not warned(labels + random.choice([-1, 1], 300), labels, 10)  # near misses, as of ages or grades
    assert not warned(labels + (random.random(300) < 0.5), labels, 10)
    assert not warned([4] * 300, 3 + skewed, 10)
    assert not warned([4] * 300, [3] * 300, 1000)
    assert not warned(1 - skewed, skewed, 2)


@pytest.mark.extended
def test_a_run_warns_of_its_labels_and_keeps_their_figure(client):
    labels = np.arange(2, 12)
    np.save("all.npy", np.eye(16, dtype=np.float32)[labels])
    cases = []
    for by in -1, 0, 1:
        Path(f"{by}.csv").write_text(",label\n" + "".join(f"{at},{label + by}\n" for at, label in enumerate(labels)))
        cases.append({"data": {"files": "all.npy", "labels": f"{by}.csv"}})
    runs = client.run({"model": models.relu(shape=(1, 16)), "case": cases}, QUICK).runs
    assert [run.metrics["top1_percent"].value for run in runs] == [0, 100, 0]
    assert ["labels_shifted" in [warning.code for warning in run.warnings] for run in runs] == [True, False, True]


@pytest.mark.extended
def test_python_35_reads_such_files_without_numpy():
    values = np.arange(6, dtype=">f4").reshape(3, 2)
    np.savez_compressed("all.npz", x=np.asfortranarray(values))
    Path("a.csv").write_text(table("Title\n,label,image", "{at},{label}.0,all[{name}]", "012"))
    script = f"""
import sys; sys.path.insert(0, {str(ROOT / "agent")!r})
from benchfleet_runner import npy, sample_files
for npy.BLOCK in 8, 1000:
    found = sample_files.read(["./all.npz"], {PORTS!r}, "a.csv", dict(limit=None, label_array=None))
    print([(each.label, each.tensors["x"].data.cast("f").tolist()) for each in found])
"""
    output = subprocess.check_output([needed("BENCHFLEET_PYTHON35"), "-B", "-c", script], text=True)
    assert output.splitlines() == [str(list(zip(LABELS, values.tolist(), strict=True)))] * 2
