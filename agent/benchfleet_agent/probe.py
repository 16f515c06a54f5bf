"""Finds what this host can offer, by asking a runner in each environment. Vendor libraries stay out of the agent."""

import contextlib
import json
import os
import time
from pathlib import Path
from typing import Any

from benchfleet_protocol import __version__
from benchfleet_protocol.journal import DamagedRecord, Decoder
from benchfleet_protocol.messages import Capabilities
from benchfleet_protocol.util.files import replacing

from . import host
from .capabilities import compose
from .config import Config, Environment
from .process import ENTRY_POINT, RunnerProcess, describe_exit

PROBE_S = 120.0
INHERITED = "PYTHONPATH", "LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"


def make_offer(config: Config, folder: Path, embedded: bool) -> Capabilities:
    """A command's own agent runs its user's code, and probes again only what has changed, to save the start-up."""
    found = {
        name: _remembered(environment, folder / f"probe-{number}.json") if embedded else probe(environment, folder)
        for number, (name, environment) in enumerate(config.environments.items())
    }
    return compose(found, {**host.facts(), "agent_version": __version__}, config, trusting=embedded)


def probe(environment: Environment, folder: Path) -> dict[str, Any]:
    started = time.monotonic()
    try:
        with contextlib.closing(RunnerProcess(environment, "probe", folder)) as process:
            received, status = process.finish(PROBE_S), process.kill()
    except OSError as error:
        return {"problem": f"cannot start {environment.python}: {error.strerror}"}
    with contextlib.suppress(DamagedRecord):
        for record in Decoder().feed(received["records"]):
            return record.header
    if time.monotonic() - started >= PROBE_S:
        return {"problem": f"its probe did not end within {PROBE_S:.0f} s"}
    return {
        "problem": f"its probe {describe_exit(status)}: {received['output'][-300:].decode(errors='replace').strip()}"
    }


def _remembered(environment: Environment, path: Path) -> dict[str, Any]:
    def fingerprint(found: dict[str, Any]) -> list[Any]:
        folders = [str(ENTRY_POINT.parent / "engines"), *found["path"]]  # installing a package touches its folder
        stamps = [[each, os.stat(each).st_mtime_ns] for each in folders if os.path.exists(each)]
        inherited = [os.environ.get(name) for name in INHERITED]
        driver = host.read("/proc/driver/nvidia/version")
        return [environment.python, environment.env, inherited, host.boot_id(), driver, stamps]

    with contextlib.suppress(OSError, ValueError, KeyError):
        found: dict[str, Any] = json.loads(path.read_text())
        if found["fingerprint"] == fingerprint(found):
            return found
    found = probe(environment, path.parent)
    answers = [*found.get("engines", {}).values(), *found.get("kinds", {}).values()]
    if any("version" in answer for answer in answers) and not any("problem" in answer for answer in answers):
        with contextlib.suppress(OSError), replacing(path) as file:
            file.write(json.dumps({**found, "fingerprint": fingerprint(found)}).encode())
    return found
