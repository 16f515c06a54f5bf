"""Gives a test's agent a GPU: a stand-in, or the machine's own."""

import json
import os
from pathlib import Path

import pytest

import benchfleet
from helpers import ROOT

STANDINS = os.pathsep.join(str(ROOT / "tests" / each) for each in ("standins/site", "standins"))


def simulated(environment="default", **variables):
    """The lines of agent.toml for an environment with stand-ins for the driver and TensorRT."""
    env = {"PYTHONPATH": STANDINS, **{f"STANDIN_{name.upper()}": str(value) for name, value in variables.items()}}
    return f"[environments.{environment}.env]\n" + "".join(
        f"{name} = {json.dumps(text)}\n" for name, text in env.items()
    )


def configure(*lines):
    home = Path(os.environ["BENCHFLEET_HOME"])
    home.mkdir(exist_ok=True)
    (home / "agent.toml").write_text("\n".join(lines))


def real(engine):
    """The version of an engine on this machine's first GPU. Skips if that is not installed."""
    with benchfleet.connect() as client:
        devices = {device.name: device for device in client.devices()}
    if engine not in getattr(devices.get("local/cuda:0"), "engines", {}):
        pytest.skip(f"no {engine} on a GPU here")
    return devices["local/cuda:0"].engines[engine]["default"]


def succeeded(job):
    assert [run.error for run in job.runs if run.error] == []
    return job.runs if job.runs[1:] else job.runs[0]


def failure(job, fault="job"):
    (run,) = job.runs
    assert run.error and run.error.fault == fault, run.error
    return run.error.message


def codes(run):
    return {warning.code for warning in run.warnings}
