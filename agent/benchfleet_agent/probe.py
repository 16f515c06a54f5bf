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

from .capabilities import from_probes
from .config import Config, Environment
from .process import ENTRY_POINT, RunnerProcess, describe_exit
from .sensors import host

PROBE_S = 120.0
INHERITED = "PYTHONPATH", "LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"


def probe_capabilities(config: Config, folder: Path, embedded: bool) -> Capabilities:
    """Probes every environment, and returns what the agent can run.

    An `embedded` agent belongs to one command: it may run its user's code, and it reuses earlier probes to start
    sooner.
    """
    probes = {
        name: _cached_probe(environment, folder / f"probe-{number}.json") if embedded else probe(environment, folder)
        for number, (name, environment) in enumerate(config.environments.items())
    }
    return from_probes(probes, {**host.facts(), "agent_version": __version__}, config, trusting=embedded)


def probe(environment: Environment, folder: Path) -> dict[str, Any]:
    """Returns what a runner reports in this environment, or the `problem` that kept it from reporting."""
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


def _cached_probe(environment: Environment, path: Path) -> dict[str, Any]:
    """Returns the probe saved at `path` if nothing has changed since. Otherwise probes, and saves a clean result."""

    def fingerprint(result: dict[str, Any]) -> list[Any]:
        engines = sorted(str(path.parent) for path in ENTRY_POINT.parent.glob("engines/*/__init__.py"))
        # Installing a package touches its folder.
        folders = [str(ENTRY_POINT.parent / "engines"), *engines, *result["path"]]
        stamps = [[folder, os.stat(folder).st_mtime_ns] for folder in folders if os.path.exists(folder)]
        inherited = [os.environ.get(name) for name in INHERITED]
        driver = host.read("/proc/driver/nvidia/version")
        return [environment.python, environment.env, inherited, host.boot_id(), driver, stamps]

    with contextlib.suppress(OSError, ValueError, KeyError):
        result: dict[str, Any] = json.loads(path.read_text())
        if result["fingerprint"] == fingerprint(result):
            return result
    result = probe(environment, path.parent)
    reports = [*result.get("engines", {}).values(), *result.get("kinds", {}).values()]
    if any("version" in report for report in reports) and not any("problem" in report for report in reports):
        with contextlib.suppress(OSError), replacing(path) as file:
            file.write(json.dumps({**result, "fingerprint": fingerprint(result)}).encode())
    return result
