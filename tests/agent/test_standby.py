"""Runners that are started before their attempt."""

import contextlib
import json
import os
import sys
from pathlib import Path

import pytest

import models
from benchfleet_agent import standby
from benchfleet_agent.config import Environment
from benchfleet_protocol.util.files import try_lock
from helpers import QUICK, QUICK_FLAGS, alive, cli_process, descendants, log_events, until

NOTES = """
import atexit, json, os, sys, tempfile
if "benchfleet_runner" in sys.argv[0] and "run" in sys.argv:
    tempfile.gettempdir()
    note = lambda: ["standby" in sys.argv[-1], os.getpid(), os.getcwd(), tempfile.gettempdir()]
    atexit.register(lambda: print(json.dumps(note()), file=open({path!r}, "a")))
"""


@pytest.fixture
def kept():
    with contextlib.closing(standby.Standby()) as made:
        yield made


def started(kept, engine="command"):
    before = set(descendants(os.getpid()))
    kept.start(Environment(), engine)
    (pid,) = set(descendants(os.getpid())) - before
    return pid


def test_each_run_of_a_sweep_has_a_process_and_a_folder_of_its_own_and_none_is_left():
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(NOTES.format(path=str(Path("notes").absolute())))
    cli_process("run", models.relu(), *QUICK_FLAGS, "--repeats", 3, PYTHONPATH=Path("site").absolute())
    early, pids, folders, temporary = zip(*map(json.loads, Path("notes").read_text().splitlines()), strict=True)
    assert early == (True,) * 3
    assert list(pids) == [event["pid"] for event in log_events("home/embedded.log", "runner started")]
    assert len(set(pids)) == len(set(folders)) == 3 and folders == temporary
    assert all(folder.endswith("/work") for folder in folders)


def test_a_jobs_last_run_starts_no_standby(client):
    client.run(models.relu(), QUICK | {"repeats": 2})
    commands = [Path(f"/proc/{pid}/cmdline").read_text() for pid in descendants(os.getpid()) if alive(pid)]
    assert not any("standby" in command for command in commands)


@pytest.mark.parametrize(
    ("environment", "engine"), [(Environment(), "tidl"), (Environment(sys.executable, {"A": "1"}), "command")]
)
def test_one_of_another_engine_or_environment_is_ended(kept, environment, engine):
    pid = started(kept)
    assert kept.take(environment, engine, Path.cwd(), 0) is None
    assert not alive(pid)


def test_one_that_has_waited_or_died_is_not_used(kept, monkeypatch):
    os.kill(pid := started(kept), 9)
    until(lambda: not alive(pid))
    assert kept.take(Environment(), "command", Path.cwd(), 0) is None
    monkeypatch.setattr(standby, "KEPT_S", 0)
    pid = started(kept)
    assert kept.take(Environment(), "command", Path.cwd(), 0) is None
    assert not alive(pid)


def test_it_holds_the_hosts_lock_for_as_long_as_it_lives(kept):
    started(kept)
    with try_lock(Path("lock")) as lock:
        runner = kept.take(Environment(), "command", Path.cwd(), lock.fileno())
    with contextlib.closing(runner):
        assert try_lock(Path("lock")) is None
    until(lambda: try_lock(Path("lock"))).close()
