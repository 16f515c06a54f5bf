"""What a host's devices hold, the CPUs that their runs get, and RAPL's energy, on written trees of sysfs."""

import os
import subprocess
from pathlib import Path

import pytest

import benchfleet
import gpus
import models
from benchfleet.analysis.health import findings
from benchfleet_agent import cpus, resources
from benchfleet_agent.config import read_config
from benchfleet_agent.sensors import host, rapl
from benchfleet_protocol.messages import Capabilities, DeviceCapabilities
from helpers import raises
from lab import cpu_sets, two_cpus

RANGE_UJ = 262_143_328_850


def write(folder, **files):
    (folder := Path("sys", folder)).mkdir(parents=True, exist_ok=True)
    for name, value in files.items():
        (folder / "draft").write_text(f"{value}\n")
        (folder / "draft").replace(folder / name)


@pytest.fixture
def server(monkeypatch):
    """Two packages of four cores with two threads each, numbered as Linux does, and two GPUs on each."""
    monkeypatch.setattr(cpus, "SYS", Path("sys"))
    monkeypatch.setattr(rapl, "SYS", Path("sys"))
    monkeypatch.setattr(cpus, "allowed", lambda: frozenset(range(16)))
    monkeypatch.setattr(host, "is_jetson", lambda: False)
    for cpu in range(16):
        siblings = f"{cpu % 8},{cpu % 8 + 8}"
        write(f"devices/system/cpu/cpu{cpu}/topology", thread_siblings_list=siblings, physical_package_id=cpu % 8 // 4)
    for gpu in range(4):
        write(f"bus/pci/devices/{gpu}", local_cpulist=["0-3,8-11", "4-7,12-15"][gpu // 2])


def offered(sets=(), **gpu_facts):
    cards = [
        DeviceCapabilities(f"cuda:{gpu}", {}, {"gpu_uuid": f"GPU-{gpu}", "gpu_pci": str(gpu), **gpu_facts})
        for gpu in range(4)
    ]
    devices = [DeviceCapabilities("cpu", {"engine": {"default": "1"}}), *cards, DeviceCapabilities("npu:0", {})]
    return resources.with_resources(Capabilities(devices), [cpus.parse(text) for text in sets])


def pinned(capabilities, shares_host):
    chosen = {device.name: resources.cpus_for(capabilities, device, shares_host) for device in capabilities.devices}
    return {name: cpus.to_text(each) for name, each in chosen.items() if each}


def test_each_device_holds_its_resources(server):
    devices = {device.name: device for device in offered(["0,8", "1-2"]).devices}
    assert {name: device.resources for name, device in devices.items() if name[-1] not in "23"} == {
        "cpu": [],
        "cpu:0": ["core:0", "core:8"],
        "cpu:1": ["core:1", "core:2"],
        "cuda:0": ["GPU-0"],
        "cuda:1": ["GPU-1"],
        "npu:0": [],
    }
    assert devices["cpu:1"].engines == devices["cpu"].engines
    assert {tuple(device.resources) for device in offered(["0"], gpu_integrated="true").devices} == {("soc",)}


def test_a_gpus_run_gets_the_cores_near_it_and_its_own_part_of_them_if_it_shares(server):
    assert list(pinned(offered(), False).values()) == ["0-3,8-11"] * 2 + ["4-7,12-15"] * 2
    assert list(pinned(offered(), True).values()) == ["0-1,8-9", "2-3,10-11", "4-5,12-13", "6-7,14-15"]
    assert pinned(offered(["0-1,8-9", "4-6,12-14"]), True) == {
        "cpu:0": "0-1,8-9",
        "cpu:1": "4-6,12-14",
        "cuda:0": "2,10",
        "cuda:1": "3,11",
        "cuda:2": "7,15",  # too few to divide
        "cuda:3": "7,15",
    }


def test_another_accelerator_behind_a_gpu_keeps_all_the_cores_near_it(server):
    behind = DeviceCapabilities("dla:0", {}, {"gpu_uuid": "GPU-0", "gpu_pci": "0"})
    assert cpus.to_text(resources.cpus_for(offered(), behind, shares_host=True)) == "0-3,8-11"


def test_gpus_that_linux_does_not_place_divide_all_the_cores(server):
    assert pinned(offered(gpu_pci="unknown"), False) == {}
    assert pinned(offered(gpu_pci="unknown"), True)["cuda:3"] == "6-7,14-15"


def test_sets_that_leave_a_gpu_no_core_get_a_note(server):
    crowded = offered(["0-1,8-9", "2-3,10-11"])
    assert crowded.notes[0].startswith("cpu_sets leave no core for cuda:0, cuda:1,")
    assert pinned(crowded, True)["cuda:0"] == "0-3,8-11"


def test_sets_that_split_a_physical_core_get_a_note(server):
    assert offered(["0-1,8-9", "2"]).notes == []
    assert "cpu:0 and cpu:1 will slow each other, since 1,9 are" in offered(["0-1", "9-10"]).notes[0]


@pytest.mark.parametrize("typed", ['["0-3", "4"]', '[" 0 - 3 ", 4]', '["3,2, 0-1", "04"]', "[[0, 1, 2, 3], [4]]"])
def test_cpu_sets_as_people_type_them(server, typed):
    Path("agent.toml").write_text(f"cpu_sets = {typed}")
    assert [cpus.to_text(cpus.parse(text)) for text in read_config(Path.cwd()).cpu_sets] == ["0-3", "4"]


@pytest.mark.parametrize(
    ("typed", "named"),
    [
        ('["0-4", "8", "3-7"]', '"0-4" and "3-7" overlap in cores 3-4'),
        ('["0-3", "14-17"]', '"14-17" has cores 16-17, but this agent can use only cores 0-15'),
        ('["3-0"]', "got '3-0'"),
        ('[""]', "got ''"),
        ('"0-3"', "cpu_sets: expected list"),
    ],
)
def test_wrong_cpu_sets_are_named(server, typed, named):
    Path("agent.toml").write_text(f"cpu_sets = {typed}")
    with raises("invalid_file") as caught:
        read_config(Path.cwd())
    assert named in str(caught.value)


def test_load_counts_only_on_a_runs_own_cpus(monkeypatch):
    files = {"/proc/7/stat": "7 (a b) " + "0 " * 15}

    def tick(now, own, other):
        rows = {"cpu ": own + other, "cpu1": own, "cpu10": other}
        files["/proc/stat"] = "\n".join(f"{name} {ticks} 0 0 999 999 0 0 0" for name, ticks in rows.items())
        monkeypatch.setattr(host.time, "monotonic", lambda: now)

    monkeypatch.setattr(host, "read", files.get)
    tick(0, 0, 0)
    meters = host.OtherLoad(7, {1}), host.OtherLoad(7)
    tick(1, os.sysconf("SC_CLK_TCK") // 10, os.sysconf("SC_CLK_TCK"))
    assert [meter.cores() for meter in meters] == [0.1, 1.1]


def test_the_clock_and_governor_are_those_of_a_runs_own_cpus():
    for cpu, (governor, khz) in enumerate([("powersave", 3_000_000), ("performance", 1_000_000)]):
        write(f"devices/system/cpu/cpu{cpu}/cpufreq", scaling_governor=governor, scaling_cur_freq=khz)
    assert host.telemetry("sys", {1}) == {"cpu_governor": "performance", "cpu_mhz": 1000}


ZONES = {
    "intel-rapl:0": "package-0",
    "intel-rapl:0:0": "core",
    "intel-rapl:0:1": "uncore",
    "intel-rapl:0:2": "dram",
    "intel-rapl:1": "package-1",
    "intel-rapl:1:0": "dram",
    "intel-rapl:2": "psys",
    "intel-rapl-mmio:0": "package-0",
}


def count(energy_uj, zones=ZONES):
    for folder, name in zones.items():
        write(f"class/powercap/{folder}", name=name, energy_uj=energy_uj % RANGE_UJ, max_energy_range_uj=RANGE_UJ)


def test_rapl_adds_packages_and_their_memory_once_and_across_a_wrap(server):
    count(RANGE_UJ - 1000)
    whole, second = rapl.Rapl(), rapl.Rapl({5, 13})
    count(RANGE_UJ + 2000)
    assert [each.read_sensors()["energy_mj"] for each in (whole, second)] == [4 * 3, 2 * 3]
    assert second.settings() == {"power_source": "RAPL package-1 + dram"}
    assert cpus.to_text(second.cpus) == "4-7,12-15"


def test_rapl_gives_no_part_for_the_whole_and_no_guess_at_a_wrap(server):
    count(5000)
    meter = rapl.Rapl()
    count(1000)
    Path("sys/class/powercap/intel-rapl:1/max_energy_range_uj").unlink()
    assert meter.read_sensors() == {"energy_lost": True}
    Path("sys/class/powercap/intel-rapl:0:2/energy_uj").unlink()
    assert not rapl.Rapl().has_sensors()


def test_doctor_gives_a_udev_rule_where_only_root_may_read_rapl(server, monkeypatch):
    count(0)
    assert rapl.access_notes() == []
    monkeypatch.setattr(rapl.os, "access", lambda path, mode: False)
    device = benchfleet.Device("a/cpu", "idle", {}, {}, {"kind": "cpu"}, notes=rapl.access_notes())
    (finding,) = findings(device, [], host_is_useful=True)
    echo = finding.remedy.partition(": ")[2].partition(" | ")[0]
    rule = subprocess.run(echo, shell=True, check=True, capture_output=True, text=True).stdout
    assert rule.startswith('ACTION=="add", SUBSYSTEM=="powercap"') and 'RUN+="/bin/chmod g+r /sys%p/energy_uj"' in rule


@pytest.mark.extended
@pytest.mark.parametrize("packages", [1, 2])
def test_a_cpu_run_has_energy_unless_a_neighbour_is_on_its_package(monkeypatch, client, packages):
    monkeypatch.setattr(rapl, "SYS", Path("sys").absolute())
    for number, cpu in enumerate(two_cpus()):
        write(f"devices/system/cpu/cpu{cpu}/topology", physical_package_id=number % packages)
    count(0, {f"intel-rapl:{number}": f"package-{number}" for number in range(packages)})
    # Each package draws 20 W, and its counter wraps every five seconds.
    energy_uj = {"energy_uj": lambda: rapl.time.monotonic_ns() // 50 % 10**8, "max_energy_range_uj": lambda: 10**8}
    monkeypatch.setattr(rapl.Zone, "number", lambda zone, file: energy_uj[file]())
    gpus.configure(cpu_sets())
    values = {"timing.duration": "2500ms", "timing.idle": "1ms"}
    (lone,) = client.run(models.relu(), values).runs
    assert lone.metrics["power_w"].value == pytest.approx(20 * packages, rel=0.1)
    assert lone.metrics["energy_per_inference_mj"].value > 0
    for run in client.run(models.relu(), {**values, "isolation": "device"}).runs:
        assert run.conditions["neighbours"] == 1
        watts = run.metrics["power_w"].value if "power_w" in run.metrics else None
        assert watts == (pytest.approx(20, rel=0.1) if packages == 2 else None)
        assert ("energy_per_inference_mj" in run.metrics) == (packages == 2)
