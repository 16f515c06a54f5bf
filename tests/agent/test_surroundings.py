"""What benchfleet meets on other people's machines: a Jetson's counters, NFS, Slurm, the hub and CI servers."""

import errno
import fcntl
import json
import os
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import huggingface_hub
import pytest

import models
from benchfleet.analysis import telemetry
from benchfleet.formats import hub
from benchfleet.report.documents import junit
from benchfleet_agent.sensors import sampler
from benchfleet_agent.sensors.board import Board
from benchfleet_protocol.util.files import try_lock
from helpers import QUICK, ROOT

COUNTERS = "sys/class/hwmon/hwmon2"


def write(folder, **files):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        Path(folder, name).write_text(f"{text}\n")


def test_over_current_counts_as_throttling_while_its_counter_climbs():
    write(COUNTERS, name="soctherm_oc", oc1_event_cnt=0, oc1_throt_en=0, oc3_event_cnt=379, oc3_throt_en=1)
    board = Board(Path.cwd())
    assert board.has_sensors()
    assert board.read_sensors() == {"throttled_by": []}
    write(COUNTERS, oc1_event_cnt=5, oc3_event_cnt=380)
    assert [board.read_sensors()["throttled_by"] for _ in range(2)] == [["over-current (oc3)"], []]


def test_over_current_in_a_run_shorter_than_the_time_between_samples(monkeypatch):
    write(COUNTERS, name="soctherm_oc", oc3_event_cnt=0)
    monkeypatch.setattr(sampler, "Board", lambda: Board(Path.cwd()))
    monkeypatch.setattr(sampler, "PERIOD_S", 3600)
    notes = {}
    watching = sampler.Sampler(lambda kind, body=b"", **_: notes.update({kind: body}), sampler.Target(0))
    write(COUNTERS, oc3_event_cnt=1)
    watching.close()
    (warning,) = telemetry.assess(json.loads(notes["samples"]), (0, 1)).warnings
    assert warning.code == "throttled"
    assert "over-current" in warning.message


def test_thors_whole_power_is_not_added_to_its_parts_though_it_has_no_label():
    write("sys/class/hwmon/hwmon4", name="ina3221", in2_label="VDD_CPU_SOC_MSS", in2_input=20000, curr2_input=500)
    write("sys/class/hwmon/hwmon5", name="ina238", power1_input=40_000_000)
    board = Board(Path.cwd())
    assert (board.read_sensors()["power_w"], board.settings()["power_source"]) == (40, "VIN")


def test_a_lock_on_nfs_which_needs_a_file_that_is_open_for_writing(monkeypatch):
    def as_on_nfs(descriptor, how, flock=fcntl.flock):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        flock(descriptor, how)

    monkeypatch.setattr(fcntl, "flock", as_on_nfs)
    for _ in "made", "found":
        with try_lock(Path("lock")):
            assert try_lock(Path("lock")) is None


def test_a_disk_without_locks_is_named(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", refuse)
    with pytest.raises(OSError, match=r"local disk.*home/lock"):
        try_lock(Path("home/lock"))


@pytest.mark.parametrize(
    ("typed", "revision"),
    [
        ("refs/pr/12", "refs/pr/12"),
        ("refs%2Fpr%2F12", "refs/pr/12"),
        ("refs/convert/x", "refs/convert/x"),
        ("v1", "v1"),
    ],
)
def test_a_revision_on_the_hub_may_be_a_pull_requests(monkeypatch, typed, revision):
    asked = []

    def download(repository, name, revision):
        asked.append((repository, name, revision))
        return f"/snapshots/abc123/{name}"

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert hub.fetch(f"hf://ada/net@{typed}/onnx/m.onnx")[1] == "hf://ada/net@abc123/onnx/m.onnx"
    assert asked == [("ada/net", "onnx/m.onnx", revision)]


def test_a_junit_failure_has_its_text_where_gitlab_looks(client):
    job = client.run(models.relu(), QUICK | {"options.provider": "NoSuch"})
    assert "has no NoSuchExecutionProvider" in ElementTree.fromstring(junit(job)).find("*/*/failure").text


# A node of four cores, whose second threads Linux numbers after all the first. The array's last task has its id.
SLURM_TOOLS = {
    "nproc": "echo 8",
    "lscpu": "echo '# Socket,Core,CPU'; for cpu in 0 1 2 3 4 5 6 7; do echo 0,$((cpu % 4)),$cpu; done",
    "scontrol": """
        [ "$4" = 70 ] && echo '  Nodes=node1 CPU_IDs=4-5 Mem=0'
        case "$4" in 70 | 70_8) echo '  Nodes=node1 CPU_IDs=0-1,6 Mem=0' ;; 71) echo '  Nodes=node1 CPU_IDs=2-3' ;; esac
    """,
    "taskset": 'echo "$3" > pinned',
    "benchfleet-agent": "true",
}


@pytest.mark.parametrize(
    ("job", "cpus"),
    [({"JOB_ID": "70", "ARRAY_JOB_ID": "70", "ARRAY_TASK_ID": "8"}, "0,4,3"), ({"JOB_ID": "71"}, "1,5")],
    ids=["array", "plain"],
)
def test_a_slurm_job_is_pinned_to_its_own_cpus_as_linux_numbers_them(job, cpus):
    write("bin", **{name: f"#!/bin/sh\n{text}" for name, text in SLURM_TOOLS.items()})
    for tool in Path("bin").iterdir():
        tool.chmod(0o755)
    env = {f"SLURM_{name}": value for name, value in (job | {"CPUS_ON_NODE": "2", "JOB_PARTITION": "p"}).items()}
    env |= {"SLURMD_NODENAME": "node1", "PATH": f"{Path('bin').absolute()}:{os.environ['PATH']}", "TMPDIR": "."}
    subprocess.run(["bash", ROOT / "deploy/slurm/agent.sbatch"], env=env, check=True)
    assert Path("pinned").read_text().split() == [cpus]
