"""What only a real GPU can show, beside the cases of test_tensorrt.py and test_torch.py that are marked `gpu`."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import benchfleet
import gpus
import models
from benchfleet.engines import registry
from benchfleet.journal.readers import Tensors, read_trace
from benchfleet_protocol.journal import Journal
from benchfleet_runner.cuda import devices, driver
from helpers import ROOT

pytestmark = pytest.mark.gpu

HOLD_THE_GPU = """
import ctypes, sys
cuda = ctypes.CDLL("libcuda.so.1")
print(cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0), flush=True)
sys.stdin.read()
"""


def test_there_is_a_gpu_and_every_engine_on_it_passes_its_health_check():
    assert devices.devices()
    doctor = subprocess.run([sys.executable, "-m", "benchfleet", "doctor"], capture_output=True, text=True)
    assert doctor.returncode == 0, doctor.stdout + doctor.stderr
    assert "local/cuda:0" in doctor.stdout, doctor.stdout + doctor.stderr


@pytest.mark.parametrize("back_end", driver.BACK_ENDS)
@pytest.mark.parametrize(
    "timing",
    [
        {},
        {"in_flight": 1, "spin_wait": True, "idle": "1ms"},
        {"transfers": False},
        {"streams": 3},
        {"cuda_graph": True},
    ],
    ids=json.dumps,
)
def test_the_loop_keeps_order_around_a_kernel_of_known_length(back_end, timing):
    if back_end not in driver.installed() or (back_end == "pycuda" and "cuda_graph" in timing):
        pytest.skip(f"{back_end} is not installed, or cannot do this")
    arguments = back_end, "2000", json.dumps({"warmup": "20ms", "iterations": 100, **timing}), "journal"
    subprocess.run([sys.executable, ROOT / "tests" / "known_kernel.py", *arguments], check=True)
    journal = Journal.open(Path("journal"))
    np.testing.assert_array_equal(Tensors(journal, ("output",))["y"], np.arange(1, 257))

    trace, slack_ns = read_trace(journal), 100
    starts = trace.start_ns
    ends = {phase: starts[phase] + trace.duration_ns[phase] for phase in starts}
    assert len(trace.latency_ms) == 100
    assert trace.duration_ns["compute"].min() >= 1.95e6
    if timing.get("transfers", True):
        assert (ends["h2d"] <= starts["compute"] + slack_ns).all()
        assert (ends["compute"] <= starts["d2h"] + slack_ns).all()
        assert (starts["h2d"][1:] < ends["compute"][:-1]).any() == (timing.get("in_flight") != 1)
    assert (starts["compute"][1:] + slack_ns < ends["compute"][:-1]).any() == ("streams" in timing)


@pytest.mark.parametrize("provider", ["cuda", "tensorrt"])
def test_onnxruntime_gives_the_cpus_outputs(provider):
    gpus.real("onnxruntime")
    with benchfleet.connect() as client:
        cpu, gpu = client.run(
            models.dense(), {"timing.iterations": 5}, sweep={"options.provider": ["cpu", provider]}
        ).runs
        if provider == "tensorrt" and gpu.error and "failed to start" in gpu.error.message:
            pytest.skip(gpu.error.message)
        assert (gpu.error, gpu.device) == (None, "local/cuda:0")
        np.testing.assert_allclose(client.tensors(gpu.id)["y"], client.tensors(cpu.id)["y"], atol=5e-3)


def test_nvml_gives_conditions_energy_and_other_processes(tmp_path):
    pynvml = pytest.importorskip("pynvml")
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        pytest.skip("this host has no NVML")
    with benchfleet.connect() as client:
        gpu = next(device for device in client.devices() if device.name == "local/cuda:0")
        engine = min(gpu.engines)
        spec, _ = registry.load(engine).health_check(tmp_path, "cuda")
        with subprocess.Popen(
            [sys.executable, "-c", HOLD_THE_GPU], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as other:
            assert other.stdout.readline() == b"0 0\n"
            run = gpus.succeeded(client.run({**spec, "engine": engine, "on": "*/cuda:0", "timing": {"duration": "3s"}}))
    assert "gpu_shared" in gpus.codes(run)
    assert run.conditions["nvidia_driver"] == pynvml.nvmlSystemGetDriverVersion()
    assert 0 < run.conditions["gpu_mhz"] <= run.conditions["gpu_max_mhz"]
    assert 0 < run.conditions["gpu_temperature_c"] < 120
    assert 1 < run.metrics["power_w"].value < run.conditions["gpu_power_limit_w"]
    assert run.metrics["energy_per_inference_mj"].value > 0
