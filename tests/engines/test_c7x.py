"""TI's provider for ONNX Runtime, on the stand-in for a C7x board."""

import fcntl
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import benchfleet
import gpus
import models
from boards import c7x_artifacts as artifacts
from gpus import codes, failure, succeeded
from helpers import ROOT, raises, until

ACTIVE = {"id": 1, "dtype": "uint8", "shape": [1, 1, 1, 2, 4, 3]}
HALVES = np.arange(24, dtype=np.float32) / 2
DUMP = {"collect.layers": True}


def board(**variables):
    env = {"PYTHONPATH": ROOT / "tests/standins/c7x", "STANDIN_FIRMWARE": Path("firmware").absolute()}
    env |= {name if name.isupper() else f"STANDIN_{name.upper()}": value for name, value in variables.items()}
    gpus.configure("[environments.default.env]", *(f'{name} = "{value}"' for name, value in env.items()))
    return benchfleet.connect()


def firmware():
    return Path("firmware").read_text().split() if Path("firmware").exists() else []


@pytest.fixture
def traces():
    """Lists the traces in /tmp, which one test has to itself at a time."""
    with open(__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield lambda: list(Path("/tmp").glob("*tidl_trace*"))


def test_a_board_gives_its_own_stamps_its_ddr_traffic_and_this_runs_traces(traces):
    stale = Path("/tmp/tidl_trace0099_00001_00001_00001x00001.y")
    stale.write_bytes(b"\0")
    older = {"id": 72, "dtype": "uint16", "shape": [1, 1, 3, 2], "core": "", "subgraph": "", "floats": False}
    try:
        with board() as client:
            run = succeeded(client.run(models.dense(), artifacts(ACTIVE, older) | DUMP))
            tensors, summary = dict(client.tensors(run.id)), run.summary
        assert traces() == [stale]
    finally:
        stale.unlink()
    assert (run.device, run.conditions["subgraphs"], firmware()) == ("local/tidl", 2, ["created", "released"] * 2)
    assert [each.median for each in (summary.h2d_ms, summary.compute_ms, summary.d2h_ms)] == [4e-5, 1e-3, 2e-5]
    assert summary.latency_ms == summary.end_to_end_ms and summary.latency_ms.min > 1.06e-3  # the Arm cores' part too
    assert summary.walltime_s < summary.latency_ms.mean * 12 / 1000 + 0.1  # reading the stamps took 0.11 s or more
    assert (run.metrics["ddr_read_mb"].value, run.metrics["ddr_write_mb"].value) == (1500, 2)
    assert set(tensors) == {"tidl_trace0072_00001_00001_00002x00003", "active", "y"}
    assert "scale_unknown" in codes(run)
    np.testing.assert_array_equal(tensors["active"], HALVES.reshape(1, 2, 4, 3), strict=True)
    assert "(product)" in next(each.message for each in run.warnings if each.code == "layers_missing")


@pytest.mark.extended
def test_chosen_layers_and_artifacts_that_will_not_do(traces):
    with board() as client:
        chosen = succeeded(client.run(models.dense(), artifacts(ACTIVE) | {"collect.layers": ["active", "product"]}))
        assert list(client.tensors(chosen.id)) == ["active", "y"]
        assert "layers_missing" in codes(chosen)
        assert "offloaded nothing" in failure(client.run(models.dense(), artifacts(allowed="0")))
        Path("artifacts/allowedNode.txt").unlink()
        for values, code, fact in (
            ({"options.artifacts": "artifacts"}, "not_found", "allowedNode"),
            ({"options.provider": "tidl"}, "missing_argument", "options.artifacts"),
        ):
            with raises(code, benchfleet.BadInput) as caught:
                client.run(models.dense(), values)
            assert fact in str(caught.value)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        ({"dtype": "int32"}, np.arange(24, dtype=np.int32).reshape(1, 2, 4, 3)),
        ({"dtype": "float32"}, 2 * HALVES.reshape(1, 2, 4, 3)),
        ({"shape": [2, 1, 1, 2, 2, 3], "padding": 1}, HALVES.reshape(2, 2, 2, 3)),
        ({"subgraph": "_191_"}, HALVES.reshape(1, 2, 4, 3)),
    ],
    ids=["integers", "floats", "packed", "named"],
)
def test_a_trace_is_read_as_tidl_wrote_it(traces, layer, expected):
    values = artifacts(ACTIVE | {"core": ""} | layer, subgraph=layer.get("subgraph", "subgraph_0").strip("_"))
    with board() as client:
        run = succeeded(client.run(models.dense(), values | DUMP | {"dims.batch": 2}))
        np.testing.assert_array_equal(client.tensors(run.id)["active"], expected, strict=True)
    assert ("scale_unknown" in codes(run)) == (expected.dtype == np.int32)
    assert traces() == []


@pytest.mark.extended
def test_a_part_of_a_tensor_or_a_trace_of_another_size_never_gets_the_tensors_name(traces):
    odd = {"id": 2, "dtype": "uint8", "shape": [3, 1, 1, 1, 2, 2], "padding": 1}
    with board() as client:
        run = succeeded(client.run(models.dense(), artifacts(ACTIVE, ACTIVE | {"core": "C7x_2_"}, odd) | DUMP))
        names = sorted(name[:32] for name in client.tensors(run.id))
    assert names == [f"C7x_{core}_tidl_trace_subgraph_0_000{id}" for core, id in ((1, 1), (1, 2), (2, 1))] + ["y"]
    assert {"dumps_unmatched", "layers_missing"} <= codes(run)


@pytest.mark.extended
def test_nothing_is_traced_while_the_program_that_writes_traces_is_not_running(traces):
    reader = Path("vx_app_arm_remote_log.out").absolute()
    with board(log_reader=reader) as client:
        run = succeeded(client.run(models.dense(), artifacts(ACTIVE) | DUMP))
        assert any("vision_apps_init.sh" in each.message for each in run.warnings if each.code == "layers_missing")
        with subprocess.Popen([shutil.copy("/bin/cat", reader)], stdin=subprocess.PIPE):
            assert "active" in client.tensors(succeeded(client.run(models.dense(), artifacts(ACTIVE) | DUMP)).id)


@pytest.mark.extended
def test_the_network_is_released_however_a_run_ends():
    endless = artifacts() | {"timing.iterations": 10**9}
    with board() as client:
        succeeded(client.run(models.dense(), artifacts() | {"collect.profile": True}))
        assert firmware() == ["created", "released"] * 2
        assert "offloaded nothing" in failure(client.run(models.dense(), artifacts(allowed="0")))
        assert firmware() == ["created", "released"] * 3
        artifacts()
        limits = {"timing.timeout": "1s", "timing.build_timeout": "1m"}
        assert "time limit of 1 s" in failure(client.run(models.dense(), endless | limits))
        assert firmware() == ["created", "released"] * 4
        job = client.submit(models.dense(), endless)
        until(lambda: firmware()[8:] == ["created"])
        client.cancel(job)
        until(lambda: firmware() == ["created", "released"] * 5, 20)


def test_an_error_that_ti_only_prints_fails_the_run():
    with board() as client:
        assert "Verify OpenVX graph failed" in failure(client.run(models.dense(), artifacts(verifies=False)))


@pytest.mark.extended
def test_the_conditions_say_what_is_known_of_precision_and_of_the_counters_cost():
    for variables, counting in ({}, True), ({"TIDL_RT_DDR_STATS": 0}, False):
        with board(**variables) as client:
            run = succeeded(client.run(models.dense(), artifacts()))
        assert (run.conditions["ddr_counters"], "ddr_read_mb" in run.metrics) == (counting, counting)
        assert (run.conditions["model_precision"], run.metrics["ti_latency_ms"].value) == ("int8 or int16", 0.005)


@pytest.mark.extended
@pytest.mark.parametrize(("machine", "is_warned"), [("x86_64", True), ("aarch64", False)])
def test_a_run_that_is_not_on_a_board_is_marked_as_emulated(machine, is_warned):
    with board(machine=machine, compiler="absent") as client:
        run = succeeded(client.run(models.dense(), artifacts()))
    assert (run.device, "emulated" in codes(run)) == ("local/tidl", is_warned)


@pytest.mark.parametrize(
    ("variables", "why"), [({"machine": "x86_64"}, "emulates"), ({"version": "1.7.0"}, "SDK 9.1")], ids=["pc", "old"]
)
def test_a_pc_or_an_old_sdk_offers_no_c7x(variables, why):
    with board(**variables) as client:
        (cpu,) = client.devices()
    assert cpu.name == "local/cpu"
    assert why in " ".join(cpu.notes + cpu.problems)
