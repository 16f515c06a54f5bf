"""Sweeps whose keys move together."""

from pathlib import Path

import numpy as np
import pytest

import models
from benchfleet.cli import flags
from benchfleet.spec import checks, document, keys
from helpers import QUICK_FLAGS, cli, raises


def params(*arguments, **options):
    return [point[1] for point in document.read(*arguments, **options).points()]


def test_each_way_of_writing_it_gives_the_same_points():
    Path("spec.toml").write_text('[sweep]\n"dims.h, dims.w" = [[2, 3], [4, 6]]\nseed = [0, 1]\n')
    expected = [{"dims.h": h, "dims.w": w, "seed": seed} for h, w in ((2, 3), (4, 6)) for seed in (0, 1)]
    assert params("spec.toml") == expected
    assert params({}, sweep={("dims.h", "dims.w"): [(2, 3), (4, 6)], "seed": range(2)}) == expected
    assert params({}, sweep=flags.sweep(["dims.h,dims.w=[2,3], [4, 6]", "seed=0,1"])) == expected


def test_a_key_that_is_set_or_swept_again_leaves_its_group():
    spec = {"sweep": {"dims.h,dims.w,seed": [[2, 3, 0], [4, 3, 0], [5, 6, 1]]}}
    assert params(spec, {"dims.h": 9}) == [{"dims.w": 3, "seed": 0}, {"dims.w": 6, "seed": 1}]
    assert params(spec, {"seed": 0, "dims.w": 1}, {"dims.h": [7]}) == [{"dims.h": 7}]
    assert params({"sweep": {"seed": [1], "dims.h": [1]}}, sweep={"dims.h,seed": [[2, 3]]}) == [
        {"dims.h": 2, "seed": 3}
    ]


def test_a_comma_in_a_name_parts_nothing_and_every_key_can_follow_one():
    assert params({}, sweep={"dims.Min(a, 512)": [1]}) == [{'dims."Min(a, 512)"': 1}]
    assert keys.swept_keys('inputs."a,seed".shape') == ['inputs."a,seed".shape']
    assert keys.swept_keys(",".join(checks.PointKeys.model_fields)) == list(checks.PointKeys.model_fields)


@pytest.mark.parametrize(
    ("code", "sweep"),
    [
        ("invalid_value", ["dims.h,dims.w=[1,2],[3]"]),
        ("invalid_value", ["dims.h,dims.w=[1,2,3,4]"]),
        ("invalid_value", ["dims.h,dims.w=1,2"]),
        ("invalid_value", ["dims.h,dims.w=[1,2],[1,2]"]),
        ("conflict", ["dims.h,dims.w=[1,2]", "dims.w=3"]),
    ],
)
def test_what_is_refused(code, sweep):
    with raises(code):
        params({}, sweep=flags.sweep(sweep))


def test_a_model_moves_with_its_input_and_the_job_can_be_run_from_elsewhere(client, monkeypatch):
    for name, width in ("a", 2), ("b", 3):
        models.relu(f"{name}.onnx", shape=[width])
        np.save(name, np.full(width, width, np.float32))
    cli("run", "a.onnx", "--sweep", "model,inputs.x.file=[a.onnx,a.npy],[b.onnx,b.npy]", *QUICK_FLAGS)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    client.export("last", "spec", "again.toml")
    assert [client.tensors(run)["y"].tolist() for run in client.run("again.toml").runs] == [[2, 2], [3, 3, 3]]
