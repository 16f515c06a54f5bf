"""The torch engine, for real: on the CPU and, with `make gpu`, through the CUDA loop."""

import re
import subprocess
import sys

import numpy as np
import pytest

import benchfleet
import gpus
from gpus import codes, failure, succeeded
from helpers import ROOT, needed_package, raises

BRIEF = {"timing.warmup": "0", "timing.iterations": 5, "options.threads": 1}
CPU = pytest.param({}, marks=pytest.mark.extended, id="cpu")


def on_gpu(name, **values):
    return pytest.param(
        {"options.tf32": False, **{key.replace("__", "."): value for key, value in values.items()}},
        marks=pytest.mark.gpu,
        id=name,
    )


@pytest.fixture(scope="session")
def archives(tmp_path_factory):
    needed_package("torch")
    folder = tmp_path_factory.mktemp("archives")
    subprocess.run([sys.executable, ROOT / "tests" / "torch_models.py", folder], check=True)
    return folder


def run_on(client, model, where, values):
    job = client.run(model, BRIEF | where | values)
    if job.runs[0].error and "which is not installed" in job.runs[0].error.message:
        pytest.skip(job.runs[0].error.message)
    return job


@pytest.mark.parametrize(
    "where",
    [
        CPU,
        on_gpu("defaults"),
        on_gpu("pycuda", options__driver="pycuda", timing__streams=2),
        on_gpu("graph", timing__cuda_graph=True, timing__streams=2),
        on_gpu("no-transfers", timing__transfers=False, timing__spin_wait=True, timing__in_flight=1),
    ],
)
def test_outputs_profile_and_dumps_equal_the_modules_own(archives, where):
    if where:
        gpus.real("torch")
    expected = np.load(archives / "net.npz")
    files = {f"inputs.{name}.file": str(archives / "net.npz") for name in ("image", "extra_bias")}
    with benchfleet.connect() as client:
        run = succeeded(
            run_on(client, archives / "net.pt2", where, files | {"collect.profile": True, "collect.layers": "stem.*"})
        )
        tensors, mask = dict(client.tensors(run.id)), client.inputs(run.id)["mask"]
    assert run.device == ("local/cuda:0" if where else "local/cpu")
    assert run.summary.iterations == 5
    assert list(tensors)[:2] == ["conv2d", "relu_"]
    assert len(tensors) == 6
    assert "layers_missing" not in codes(run)
    (batch,) = (value for name, value in tensors.items() if name.startswith("sym_size"))
    (half,) = (value for value in tensors.values() if value.dtype == mask.dtype)
    (best,) = (value for name, value in tensors.items() if name.startswith("getitem"))
    assert batch == 5
    assert (half == mask + mask.dtype.type(1)).all()
    assert (best == expected["best"]).all()
    np.testing.assert_allclose(tensors["t"], expected["scores"], atol=1e-5)
    np.testing.assert_allclose(tensors["conv2d"], expected["conv2d"], atol=1e-5)  # before the ReLU overwrote it
    assert {layer.type for layer in run.profile} >= {"conv2d", "relu_", "linear", "max"}
    assert all(layer.mean_ms > 0 for layer in run.profile)


@pytest.mark.parametrize("where", [CPU, on_gpu("gpu"), on_gpu("no-transfers", timing__transfers=False)])
def test_an_output_whose_shape_depends_on_an_input_that_the_model_overwrites(archives, where):
    if where:
        gpus.real("torch")
    with benchfleet.connect() as client:
        run = succeeded(run_on(client, archives / "positive.pt2", where, {}))
        np.testing.assert_array_equal(
            client.tensors(run.id)["nonzero"], np.argwhere(client.inputs(run.id)["x"] > -0.25)
        )
        if "timing.transfers" in where:
            assert "turn timing.cuda_graph off" in failure(
                run_on(client, archives / "positive.pt2", where, {"timing.cuda_graph": True})
            )


@pytest.mark.parametrize("where", [CPU, on_gpu("gpu")])
def test_layouts_derived_dimensions_state_and_repeated_outputs(archives, where):
    if where:
        gpus.real("torch")
    with benchfleet.connect() as client:
        run = succeeded(
            run_on(client, archives / "awkward.pt2", where, {"inputs.pairs.shape": [7], "collect.layers": True})
        )
        tensors, image = client.tensors(run.id), client.inputs(run.id)["image"]
        assert image.shape == (3, 3, 4, 4)
        assert tensors["add_"].tolist() == [1]
        np.testing.assert_array_equal(tensors["mul"], image.transpose(0, 2, 3, 1).ravel())
        with raises("invalid_value", benchfleet.BadInput) as caught:
            client.run(archives / "awkward.pt2", {"inputs.pairs.shape": [6]})
        assert re.search(r"pairs.* 6 .* 2\*s\d+\+1", str(caught.value))


@pytest.mark.extended
def test_an_archive_is_read_and_what_is_wrong_is_named(archives, client, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    image, bias, mask = client.inspect(archives / "net.pt2").inputs
    assert (image.shape[1:], image.shape[0], mask.dtype) == ([3, 8, 8], bias.shape[0], "bfloat16")
    (tmp_path / "cut.pt2").write_bytes((archives / "net.pt2").read_bytes()[:999])
    for model, fact in (archives / "weights.pt", "torch.export.save("), ("cut.pt2", "truncated"):
        with raises("invalid_file", benchfleet.BadInput) as caught:
            client.run(model)
        assert fact in str(caught.value)
    with raises("no_device", benchfleet.LabError) as caught:
        client.run(archives / "net.pt2", {"timing.streams": 2})
    assert "no cuda device" in str(caught.value)
    job = client.run(archives / "net.pt2", {f"dims.{image.shape[0]}": 65})
    assert job.exit_status == 1
    assert "64" in failure(job)


@pytest.mark.extended
def test_a_fleets_agent_runs_archives_only_if_its_config_allows(archives, lab):
    admin = lab.serve()
    lab.agent("careful")
    lab.agent("willing", config='allow_code = ["torch"]')
    assert succeeded(admin.run(archives / "positive.pt2", BRIEF | {"on": "all"})).device == "willing/cpu"
    with raises("no_device", benchfleet.LabError) as caught:
        admin.run(archives / "positive.pt2", BRIEF | {"on": "careful"})
    assert re.search(r'careful/cpu.* torch.* allow_code = \["torch"\]', str(caught.value))


@pytest.mark.extended
def test_doctor_checks_torch_too(archives, client):
    health = client.doctor()
    assert health.ok
    assert [each.level for each in health.devices[0].findings if each.message.startswith("torch in default")] == ["ok"]
