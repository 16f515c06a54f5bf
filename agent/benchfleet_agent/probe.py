"""Finds what an environment can run, by asking a runner in it. Vendor libraries stay out of the agent."""

import contextlib
import json
import os
import time
from pathlib import Path
from typing import Any

from benchfleet_protocol.journal import DamagedRecord, Decoder
from benchfleet_protocol.util.files import replacing
from benchfleet_runner.exits import describe_exit

from .config import Environment
from .process import ENTRY_POINT, RunnerProcess
from .sensors import host

# How long an engine's probe may take, unless the config says. NVIDIA's driver can take a minute to start.
BUILT_IN_S = 120.0
PLUG_IN_S = 20.0
SPARE_S = 10.0
INHERITED = "PYTHONPATH", "LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"


def time_limit_s(timeout_s: float | None) -> float:
    """Returns how long the probe of one environment may take, when each engine has `timeout_s`."""
    return (timeout_s or BUILT_IN_S) + SPARE_S


def probe(
    environment: Environment, folder: Path, timeout_s: float | None = None, known: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Returns what a runner reports in this environment, or the `problem` that kept it from reporting.

    The engines that have a report in `known` are not probed again.
    """
    started, limit_s = time.monotonic(), time_limit_s(timeout_s)
    options = {"known": known, "built_in_s": timeout_s or BUILT_IN_S, "plug_in_s": timeout_s or PLUG_IN_S}
    try:
        with contextlib.closing(
            RunnerProcess(environment, "probe", folder, arguments=[json.dumps(options)])
        ) as process:
            received, status = process.finish(limit_s), process.kill()
    except OSError as error:
        return {"problem": f"cannot start {environment.python}: {error.strerror}"}
    with contextlib.suppress(DamagedRecord):
        for record in Decoder().feed(received["records"]):
            return record.header
    if time.monotonic() - started >= limit_s:
        return {"problem": f"its probe did not end within {limit_s:.0f} s"}
    return {
        "problem": f"its probe {describe_exit(status)}: {received['output'][-300:].decode(errors='replace').strip()}"
    }


def cached_probe(environment: Environment, path: Path, timeout_s: float | None) -> dict[str, Any]:
    """Returns the probe saved at `path` if nothing has changed since. Otherwise it probes, and saves the result.

    What failed is probed again each time, unless it timed out, which every command would then wait for.
    """

    def fingerprint(result: dict[str, Any]) -> list[Any]:
        engines = sorted(str(path.parent) for path in ENTRY_POINT.parent.glob("engines/*/__init__.py"))
        modules = [report["file"] for report in result["engines"].values() if "file" in report]
        # Installing a package touches its folder.
        paths = [str(ENTRY_POINT.parent / "engines"), *engines, *modules, *result["path"]]
        stamps = [[path, os.stat(path).st_mtime_ns] for path in paths if os.path.exists(path)]
        inherited = [os.environ.get(name) for name in INHERITED]
        driver = host.read("/proc/driver/nvidia/version")
        return [environment.python, environment.env, timeout_s, inherited, host.boot_id(), driver, stamps]

    known = {}
    with contextlib.suppress(OSError, ValueError, KeyError):
        result: dict[str, Any] = json.loads(path.read_text())
        if result["fingerprint"] == fingerprint(result) and all(map(_is_lasting, result["kinds"].values())):
            known = {name: report for name, report in result["engines"].items() if _is_lasting(report)}
            if known == result["engines"]:
                return result
    result = probe(environment, path.parent, timeout_s, known)
    if "engines" in result:
        with contextlib.suppress(OSError), replacing(path) as file:
            file.write(json.dumps({**result, "fingerprint": fingerprint(result)}).encode())
    return result


def _is_lasting(report: dict[str, Any]) -> bool:
    return "problem" not in report or "timed_out" in report


def forget_probes(folder: Path) -> None:
    """Deletes an embedded agent's saved probes, so that its next start makes new ones."""
    for path in folder.glob("probe-*.json"):
        with contextlib.suppress(OSError):
            path.unlink()
