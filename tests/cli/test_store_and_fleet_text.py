"""The flags of the commands for a store and a fleet, and what they print."""

from pathlib import Path

import pytest

import benchfleet
import models
from helpers import QUICK, QUICK_FLAGS, cli, cli_json

pytestmark = pytest.mark.extended

LARGE = {**QUICK, "collect.layers": True, "dims.batch": 500}  # too large for a row of the index


def test_the_stores_commands_say_what_they_did_and_gc_deletes_only_with_yes():
    with benchfleet.connect() as client:
        job = client.run(models.dense(), LARGE)
    assert "no problems" in cli("store", "check").stdout
    assert "to copy;" in cli("store", "backup", "copy").stdout

    Path("home/store.db").unlink()
    assert "store rebuild" in cli("store", "check", status=6).stdout
    assert "store check" in cli("jobs").stderr
    assert job.id[:8] in cli("store", "rebuild").stdout

    assert "--yes" in cli("store", "gc", "--older-than", "0").stdout
    for flag, what, left in ("--dumps-older-than", "its layer dumps", 1), ("--older-than", "the whole job", 0):
        assert what in cli("store", "gc", flag, "0", "--yes").stdout
        assert len(cli_json("jobs")) == left


def test_local_refuses_another_hosts_device():
    assert "--local means this machine" in cli("run", models.relu(), "--local", "--on", "orin/cuda:1", status=2).stderr


def test_tokens_and_ids_are_printed_alone_for_the_next_command(lab, monkeypatch):
    admin = lab.serve()
    token = cli("invite", "--role", "agent", "--uses", "3").stdout
    assert [(key.role, key.uses) for key in list(admin.keys())] == [("agent", 3)]
    lab.agent("a", token=token.strip()).kill()
    lab.agent("fresh", token=cli("invite", "--replace", "a").stdout)

    monkeypatch.setenv("BENCHFLEET_HOME", str(lab.folder / "ci"))
    login = cli("login", lab.invite("operator"), "--name", "ci", "--print").stdout
    assert not Path("ci/login").exists()
    monkeypatch.setenv("BENCHFLEET_LOGIN", login.strip())

    run = ["run", models.relu(), *QUICK_FLAGS]
    assert "--on SELECTOR" in cli(*run, status=2).stderr
    job = cli(*run, "--on", "all", "--detach").stdout.strip()
    assert "a/cpu" in cli("watch", job).stdout
    local = cli_json(*run, "--local")
    assert local["runs"][0]["device"] == "local/cpu"
    assert cli_json("show", "last") == local
    hold = cli_json("reserve", "a", "--for", "2h", "--reason", "probe on")[0]["hold"]
    assert (hold["by"], hold["reason"]) == ("ci", "probe on")
