"""What a command, runner or program leaves behind, killed or not, neither blocks the next one nor stays."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import models
from benchfleet.formats import exports
from benchfleet_protocol.util import scratch
from helpers import QUICK, QUICK_FLAGS, alive, cli, descendants, finish, start, until

SLEEPER = "sh -c 'echo $$ > {pid}; exec sleep 999'"
ESCAPES = {
    "own group": f"timeout 999 {SLEEPER} & wait",
    "own session": f"setsid {SLEEPER} & wait",
    "daemon": f"(setsid {SLEEPER} <&- >&- 2>&- &); sleep 999",
    "no variables": f"env -i setsid {SLEEPER} & wait",
    "daemon without variables": f"(env -i setsid {SLEEPER} &); sleep 999",
}


def program(script, home="home", timeout="1m"):
    Path(home).mkdir(exist_ok=True)
    Path(home, "agent.toml").write_text('programs.sh = "sh"')
    Path("script.sh").write_text(script.replace("{pid}", str(Path("pid").absolute())))
    arguments = f'["{Path("script.sh").absolute()}"]'
    Path("s.toml").write_text(
        f'engine="command"\ntiming.timeout="{timeout}"\noptions.program="sh"\noptions.args={arguments}'
    )
    return "s.toml"


def sleeper():
    return int(until(lambda: Path("pid").exists() and Path("pid").read_text()))


@pytest.mark.extended
@pytest.mark.parametrize("escape", ESCAPES)
def test_the_time_limit_ends_a_child_wherever_it_went(client, escape):
    job = client.run(program(ESCAPES[escape], timeout="2s"))
    assert job.exit_status == 1
    assert "time limit" in job.runs[0].error.message
    until(lambda: not alive(sleeper()))
    assert client.run(program("true")).ok


@pytest.mark.extended
def test_a_script_never_gets_past_the_child_that_the_time_limit_kills(client):
    runs = client.run(program("sleep 999; true", timeout="200ms"), {"repeats": 25}).runs
    assert all(run.error and "time limit" in run.error.message for run in runs)


@pytest.mark.extended
def test_a_daemon_ends_with_the_run_that_started_it(client):
    assert client.run(program(f"env -i setsid {SLEEPER} & until [ -s {{pid}} ]; do sleep 0.05; done")).ok
    until(lambda: not alive(sleeper()))


@pytest.mark.extended
@pytest.mark.parametrize("next_home", ["home", "other"])
def test_what_a_killed_command_left_is_cleared_by_the_next(next_home, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("TMPDIR", str(temporary := tmp_path_factory.mktemp("t")))
    command = start("run", program(ESCAPES["own session"]))
    pid = sleeper()
    command.kill(), command.communicate()
    assert alive(pid)
    cli("run", program("true", next_home), BENCHFLEET_HOME=next_home)
    assert not alive(pid)
    assert list(temporary.iterdir()) == []
    assert [*Path(next_home).glob("embedded-agent/spool/*"), *Path(next_home).glob("incoming/*")] == []


@pytest.mark.extended
def test_a_live_agents_program_is_not_taken_for_an_orphan():
    first = start("run", program(f"setsid {SLEEPER} & wait"))
    pid = sleeper()
    second = start("run", models.relu(), *QUICK_FLAGS, BENCHFLEET_HOME="other")
    until(lambda: "another process is measuring" in second.stderr.readline())
    assert alive(pid)
    os.kill(pid, signal.SIGKILL)
    finish(first), finish(second)


@pytest.mark.extended
def test_strangers_in_an_agents_folders_are_passed_over_and_deleted_folders_are_made_again(lab):
    admin, agent = lab.serve(), lab.agent("a")
    admin.run(models.relu(), {**QUICK, "on": "a"})
    agent.stop()
    for folder in agent.home / "agent/spool", agent.home / "agent/cache":
        for name in ".DS_Store", "a" * 16 + ".cpu", "notes.txt":
            (folder / name).write_text("x")
        for name in "lost+found", "old.bak", "b" * 16 + ".cpu copy", "c" * 16 + ".cpu":
            (folder / name).mkdir()
        (folder / "link.cpu").symlink_to("nowhere")
    agent.start("connected")
    assert admin.run(models.dense(), {**QUICK, "on": "a"}).runs[0].attempts == 1
    assert (agent.home / "agent/spool/notes.txt").exists()
    for folder in "a/agent/spool", "a/agent/cache", "home/incoming", "home/journals":
        until(lambda: lab.state("a") == "idle")
        scratch.remove(Path(folder))
    job = admin.run(models.dense(seed=1), {**QUICK, "on": "a", "dims.batch": 5000})
    assert (job.state, job.runs[0].attempts) == ("succeeded", 1)


@pytest.mark.extended
def test_ctrl_c_in_doctor_blames_no_device(lab):
    lab.serve()
    agent = lab.agent("a", holds=[1])
    command = start("doctor", "--on", "a")
    agent.held_runner()
    command.send_signal(signal.SIGINT)
    assert "failure" not in finish(command, 130).stdout
    until(lambda: lab.state("a") == "idle" and not descendants(agent.process.pid))


class Interrupted(dict):
    def items(self):
        yield "whole", [b"1"]
        raise KeyboardInterrupt


@pytest.mark.parametrize("existed", [False, True])
def test_an_interrupted_export_leaves_the_folder_as_it_was(existed):
    Path("out").mkdir() if existed else None
    with pytest.raises(KeyboardInterrupt):
        exports.write_files(Interrupted(), Path("out"))
    assert list(Path().rglob("*")) == [Path("out")] * existed


KILLED = """
import os, pathlib
from benchfleet_protocol.util import files, scratch
with scratch.folder(pathlib.Path("out")) as draft, files.replacing(pathlib.Path("one.npz")) as file:
    (draft / "half").write_text("x")
    print(flush=True)
    input()
"""


def test_a_killed_export_is_swept_by_the_next_and_a_live_one_is_not():
    Path("out").mkdir()
    with subprocess.Popen([sys.executable, "-c", KILLED], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        scratch.sweep(Path()), scratch.sweep(Path("out"))
        assert len(list(Path().rglob(f"{scratch.PREFIX}*"))) == 2
        writer.kill()
    exports.write_files({"a/b": [b"1"]}, Path("out"))
    with exports.destination(Path("one.npz")):
        pass
    assert sorted(map(str, Path().rglob("*"))) == ["one.npz", "out", "out/a", "out/a/b"]


@pytest.mark.extended
def test_a_folder_that_a_program_made_read_only_is_removed():
    Path("work/locked/inner").mkdir(parents=True)
    Path("work/locked/inner/file").touch()
    for folder in "work/locked/inner", "work/locked":
        os.chmod(folder, 0o500)
    remove = "import pathlib; from benchfleet_protocol.util import scratch; scratch.remove(pathlib.Path('work'))"
    as_user = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] * (os.getuid() == 0)  # root may delete anything
    subprocess.run([*as_user, sys.executable, "-c", remove], check=True)
    assert not Path("work").exists()
