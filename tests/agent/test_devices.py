"""What a host offers and what its sensors say, with stand-ins for the driver, NVML and a Jetson's sysfs."""

import json
import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pynvml
import pytest

import benchfleet
import gpus
import models
from benchfleet.analysis import telemetry
from benchfleet.analysis.summary import summarise
from benchfleet.results import Trace
from benchfleet_agent.sensors import host, nvml, sampler
from benchfleet_agent.sensors.board import Board
from helpers import QUICK, raises, until

TENSORRT = {"engine": "tensorrt", "timing.warmup": "0", "timing.iterations": 2}


def findings(level):
    with benchfleet.connect() as client:
        health = client.doctor()
    assert health.ok
    return {
        device.name: " | ".join(finding.message for finding in device.findings if finding.level == level)
        for device in health.devices
    }


@pytest.mark.extended
def test_without_a_gpu_the_agent_starts_and_doctor_says_why(monkeypatch):
    with monkeypatch.context() as masked:
        masked.setenv("CUDA_VISIBLE_DEVICES", "")
        notes = findings("note")
    assert list(notes) == ["local/cpu"]
    assert re.match("no cuda device: .*NVIDIA driver", notes["local/cpu"])
    gpus.configure(gpus.simulated(status=803))
    assert (
        "no cuda device: the NVIDIA driver does not work: cuInit gave CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"
        in findings("warning")["local/cpu"]
    )


@pytest.mark.extended
def test_doctor_checks_each_gpu_and_dla():
    gpus.configure(gpus.simulated(gpus="Orin"))
    checked = findings("ok")
    assert list(checked) == ["local/cpu", "local/cuda:0", "local/dla:0", "local/dla:1"]
    assert "tensorrt in default on cuda (10.16.1) gave the known output" in checked["local/cuda:0"]
    assert "tensorrt in default on dla" in checked["local/dla:1"]


@pytest.mark.extended
def test_a_run_never_goes_to_the_wrong_device():
    gpus.configure(
        gpus.simulated(gpus="A,B"), gpus.simulated("masked", gpus="B"), gpus.simulated("old", tensorrt="8.2.1")
    )
    with benchfleet.connect() as client:
        cpu, first, _ = client.devices()
        assert first.engines["tensorrt"] == {"default": "10.16.1"}
        assert first.facts["compute_capability"] == "8.7"
        assert "environment masked has no tensorrt on cuda:0: it knows another GPU by that name" in " ".join(
            cpu.problems
        )
        assert "environment old has no tensorrt: TensorRT 8.2.1 is older than 8.5" in cpu.notes
        runs = gpus.succeeded(client.run(models.relu(), TENSORRT))
        assert [(run.device, run.conditions["gpu"]) for run in runs] == [("local/cuda:0", "A"), ("local/cuda:1", "B")]
        for values, cause in (
            (QUICK | {"on": "kind=cuda", "options.provider": "cpu"}, "cuda:0 is no cpu device"),
            (QUICK | {"options.provider": "cuda"}, "cuda:0 has no onnxruntime"),
            (TENSORRT | {"on": "*/cpu"}, "cpu is no cuda or dla device"),
        ):
            with raises("no_device", benchfleet.LabError) as caught:
                client.run(models.relu(), values)
            assert cause in str(caught.value)
    with benchfleet.connect(local=True) as client:
        assert gpus.succeeded(client.run("relu.onnx", TENSORRT | {"on": "*/cuda:1"})).device == "local/cuda:1"


@pytest.mark.extended
def test_a_gpu_that_was_swapped_under_the_agent_is_the_labs_fault():
    Path("python").write_text('#!/bin/sh\n[ "$2" = run ] && export STANDIN_GPUS=New\nexec "$REAL_PYTHON" "$@"\n')
    Path("python").chmod(0o755)
    gpus.configure(
        f'[environments.default]\npython = "{Path("python").absolute()}"',
        gpus.simulated(),
        f'REAL_PYTHON = "{sys.executable}"',
    )
    with benchfleet.connect() as client:
        assert "no longer the GPU that this agent offered" in gpus.failure(client.run(models.relu(), TENSORRT), "lab")


def board(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{text}\n")
    return Board(Path.cwd())


def ina3221(chip, *rails):
    files = {f"sys/class/hwmon/{chip}/name": "ina3221"}
    for channel, (label, millivolts, milliamperes) in enumerate(rails, 1):
        values = {f"in{channel}_label": label, f"in{channel}_input": millivolts, f"curr{channel}_input": milliamperes}
        files |= {f"sys/class/hwmon/{chip}/{name}": value for name, value in values.items()}
    return files


def test_a_jetsons_sensors():
    orin = board(
        ina3221("hwmon1", ("VDD_IN", 5000, 3000), ("VDD_CPU_GPU_CV", 5000, 1000))
        | {
            f"sys/class/devfreq/17000000.ga10b/{name}": value
            for name, value in (("cur_freq", 612_000_000), ("device/load", 995), ("max_freq", 918_000_000))
        }
        | {
            "sys/class/devfreq/15340000.vic/cur_freq": 1,
            "sys/class/thermal/thermal_zone1/type": "GPU-therm",
            "sys/class/thermal/thermal_zone1/temp": 72500,
        }
        | {
            f"sys/class/thermal/cooling_device{number}/{name}": value
            for number, kind in enumerate(("pwm-fan", "devfreq-gpu"))
            for name, value in (("type", kind), ("cur_state", 2))
        }
        | {"var/lib/nvpmodel/status": "pmode:0002", "etc/nv_tegra_release": "# R35 (release), REVISION: 4.1, GCID: 1"}
    )
    assert orin.settings() == {"power_mode": 2, "l4t": "35.4.1", "power_source": "VDD_IN", "gpu_max_mhz": 918}
    assert orin.read_sensors() == {
        "power_w": 15,
        "gpu_mhz": 612,
        "gpu_load_percent": 99.5,
        "gpu_temperature_c": 72.5,
        "throttled_by": ["temperature (devfreq-gpu)"],
    }


def test_a_sensor_that_is_powered_down_reads_as_nothing():
    reading, _ = os.pipe()
    os.set_blocking(reading, False)  # so that it fails with EAGAIN
    assert host.read(reading) == ""


def test_rails_are_added_only_where_none_is_the_whole_and_never_in_part():
    assert not board({"sys/class/hwmon/hwmon0/name": "nvme", "sys/class/hwmon/hwmon0/power1_input": 9}).has_sensors()
    agx = board(
        ina3221("hwmon1", ("VDD_GPU_SOC", 20000, 500), ("VIN_SYS_5V0", 5000, 1000))
        | ina3221("hwmon2", ("VDDQ_VDD2_1V8AO", 5000, 400))
    )
    assert (agx.read_sensors()["power_w"], agx.settings()["power_source"]) == (15, "VDD_GPU_SOC + VIN_SYS_5V0")
    Path("sys/class/hwmon/hwmon1/curr2_input").unlink()
    assert "power_w" not in agx.read_sensors()
    old = "sys/bus/i2c/drivers/ina3221x/6-0040/iio:device0"
    assert board({f"{old}/rail_name_0": "POM_5V_IN", f"{old}/in_power0_input": 4500}).read_sensors()["power_w"] == 4.5


def test_nvml_is_sampled_for_what_the_gpu_supports_and_then_let_go(monkeypatch):
    def unsupported(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    calls = []
    processes = [SimpleNamespace(pid=pid, usedGpuMemory=memory) for pid, memory in ((7, 2**30), (8, None))]
    answers = {
        "nvmlInit": lambda: calls.append("open"),
        "nvmlShutdown": lambda: calls.append("close"),
        "nvmlDeviceGetHandleByUUID": {"GPU-1": "handle"}.__getitem__,
        "nvmlDeviceGetPowerUsage": lambda handle: 250_500,
        "nvmlDeviceGetCurrentClocksThrottleReasons": lambda handle: (
            pynvml.nvmlClocksThrottleReasonSwPowerCap | pynvml.nvmlClocksThrottleReasonGpuIdle
        ),
        "nvmlDeviceGetComputeRunningProcesses": lambda handle: calls.append("sample") or processes,
    }
    for name in set(re.findall(r"pynvml\.(nvml\w+)", Path(nvml.__file__).read_text())):
        monkeypatch.setattr(pynvml, name, answers.get(name, unsupported))
    monkeypatch.setattr(sampler, "Board", lambda: Board(Path.cwd()))
    notes = {}
    watching = sampler.Sampler(
        lambda kind, body=b"", **fields: notes.update({kind: body or fields}), sampler.Target(7, "GPU-1")
    )
    until(lambda: calls.count("sample") >= 2)
    watching.close()
    first, second, *_ = json.loads(notes["samples"])
    assert first.pop("time_ns") < second["time_ns"]
    assert (calls[0], calls[-1]) == ("open", "close")
    assert first == {
        "power_w": 250.5,
        "throttled_by": ["power cap"],
        "other_gpu_processes": 1,
        "own_gpu_memory_mib": 1024,
    }
    assert notes["telemetry"]["values"] == {"power_source": "GPU"}


def assess(sample_at, seconds=3):
    """A second of warm-up and then queries of 10 ms, sampled ten times a second until a second after the last."""
    starts = np.arange(100 * (1 + seconds)) * 10**7
    trace = Trace({"compute": starts}, {"compute": np.full_like(starts, 10**7)}, warmup=100)
    samples = [{"time_ns": tenth * 10**8, **sample_at(tenth / 10)} for tenth in range(int(10 * (2 + seconds)))]
    return telemetry.assess(
        samples, (trace.span_ns[0][trace.warmup], trace.span_ns[1][-1]), summarise(trace).throughput_qps
    )


def test_energy_is_that_of_the_measured_iterations_alone():
    sensed = assess(
        lambda at: {
            "power_w": 20 if 1 <= at <= 4 else 5,
            "gpu_mhz": 900 if at >= 1 else 300,
            "gpu_temperature_c": 10 * at,
        }
    )
    assert (sensed.metrics["power_w"].value, sensed.metrics["energy_per_inference_mj"].value) == pytest.approx(
        (20, 200)
    )
    assert sensed.conditions == {"watched_for": [], "gpu_mhz": 900, "gpu_temperature_c": 40}
    assert sensed.warnings == []
    # A counter that moves every 0.7 s, beside a power reading that trails.
    counted = assess(lambda at: {"energy_mj": round(10 * at) // 7 * 70_000, "power_w": 30})
    assert counted.metrics["power_w"].value == pytest.approx(100)
    assert assess(lambda at: {"power_w": 20}, seconds=0.5).metrics == {} == assess(lambda at: {"energy_mj": 5}).metrics


def test_throttling_and_other_processes_give_warnings():
    hot = assess(
        lambda at: {
            "throttled_by": ["temperature"] * (at > 2.5),
            "gpu_mhz": 600 if at > 2.5 else 900,
            "other_gpu_processes": 2 * (at == 2),
        }
    )
    throttled, shared = hot.warnings
    assert (throttled.code, shared.code) == ("throttled", "gpu_shared")
    assert "2 other processes" in shared.message
    assert "by temperature in 48% of the readings, with the GPU at 600 to 900 MHz" in throttled.message
    assert assess(lambda at: {"throttled_by": ["power cap"] * (at < 1), "other_gpu_processes": 0}).warnings == []


# Makes one call in four take 50 ms, however steady the real CPU is.
UNSTEADY = """
import itertools, sys, time
if "run" in sys.argv:
    import onnxruntime

    def run(self, binding, real=onnxruntime.InferenceSession.run_with_iobinding, calls=itertools.count()):
        time.sleep(0 if next(calls) % 4 else 0.05)
        real(self, binding)

    onnxruntime.InferenceSession.run_with_iobinding = run
"""
THREE_STREAMS = TENSORRT | {"timing.streams": 3}  # which wait for each other on the simulated GPU's clock


@pytest.mark.extended
@pytest.mark.parametrize(
    ("values", "limit"),
    [
        (QUICK | {"environment": "unsteady"}, "5%"),
        (THREE_STREAMS, "2.5%"),
        (THREE_STREAMS | {"timing.unstable_above": "1.5%"}, "1.5%"),
    ],
    ids=["cpu", "gpu", "set"],
)
def test_the_limit_for_instability_depends_on_the_device_and_is_a_setting(values, limit):
    Path("unsteady").mkdir()
    Path("unsteady/sitecustomize.py").write_text(UNSTEADY)
    gpus.configure(gpus.simulated(), f'[environments.unsteady.env]\nPYTHONPATH = "{Path("unsteady").absolute()}"')
    with benchfleet.connect() as client:
        run = gpus.succeeded(client.run(models.relu(), values | {"timing.iterations": 6, "timing.warmup": "0"}))
    messages = {warning.code: warning.message for warning in run.warnings}
    assert "unstable" in messages
    assert f"the limit is {limit}" in messages["unstable"]


@pytest.mark.parametrize(
    ("line", "vnni"),
    [
        ("flags\t\t: sse2 avx2 avx512f avx512bw", "false"),
        ("flags\t\t: sse2 avx2 avx512_vnni", "true"),
        ("flags\t\t: sse2 avx2 avx_vnni", "true"),
        ("Features\t: fp asimd asimddp", ""),
    ],
)
def test_only_an_x86_cpu_says_whether_it_has_vnni(tmp_path, line, vnni):
    (tmp_path / "cpuinfo").write_text(f"processor\t: 0\n{line}\n")
    assert host.vnni(str(tmp_path / "cpuinfo")) == vnni
