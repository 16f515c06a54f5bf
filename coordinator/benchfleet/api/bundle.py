"""One archive for a bug report: versions, probes, findings and logs, and no key, token or model."""

import importlib.metadata
import json
import platform
import re
import subprocess
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchfleet_protocol import __version__, serde
from benchfleet_protocol.keys import INVITATION, LOGIN
from benchfleet_protocol.requests import ListJobs
from benchfleet_protocol.util.files import read_toml

from ..formats.exports import destination
from ..results import Run
from ..transport import embedded
from ..transport.connection import Connection
from .fleet import list_devices
from .jobs import get_job, list_jobs
from .journals import runner_output

LOG_BYTES = 256 << 10
RECENT_JOBS = 20
FAILED_RUNS = 10
REMOVED = "[removed]"
_SECRET_NAME = r"(?i:[\w.-]*(?:token|secret|pass(?:word|wd)?|key(?:_id)?|signature|credentials?))"
_VALUE = r"""(?:"[^"]*"|'[^']*'|[^\s,&]+)"""
_SECRETS = (
    (rf"\b(?:{INVITATION}|{LOGIN}|hf_)[\w-]{{16,}}", REMOVED),
    (rf"""\b({_SECRET_NAME}\\?["']? *[=:] *){_VALUE}""", rf"\1{REMOVED}"),
    (rf"(--{_SECRET_NAME} +|\bBearer +|\bAuthorization: *Basic +){_VALUE}", rf"\1{REMOVED}"),
    (r"(?<=://)[^/\s@]+@", f"{REMOVED}@"),
)


def scrubbed(value: Any, key: str = "") -> Any:
    """Returns text or a JSON value without what may be a secret. Variables and a program's arguments go whole."""
    if key == "env" and isinstance(value, dict):
        return sorted(value)
    if key in ("env", "args") or re.fullmatch(_SECRET_NAME, key):
        return REMOVED
    if isinstance(value, dict):
        return {
            name: scrubbed(item, name.rpartition(".")[2] if ".env." not in name else "env")
            for name, item in value.items()
        }
    if isinstance(value, list):
        return list(map(scrubbed, value))
    for pattern, replacement in _SECRETS if isinstance(value, str) else ():
        value = re.sub(pattern, replacement, value)
    return value


class Bundle:
    """The archive's files. One that cannot be had leaves a line in problems.txt, since things may well be broken."""

    def __init__(self) -> None:
        self._files: dict[str, str] = {}
        self.add("versions.json", _versions)

    def add(self, name: str, gather: Callable[[], Any]) -> None:
        try:
            content = scrubbed(serde.dump(gather()))
            self._files[name] = content if isinstance(content, str) else json.dumps(content, indent=1)
        except Exception as error:
            self.note(name, error)

    def note(self, what: str, error: Exception) -> None:
        line = scrubbed(f"{what}: {type(error).__name__}: {error}\n")
        self._files["problems.txt"] = self._files.get("problems.txt", "") + line

    def add_this_machine(self, home: Path) -> None:
        self.add("probes.json", lambda: embedded.probes(home))
        self.add("agent.json", lambda: read_toml(path) if (path := home / "agent.toml").exists() else {})
        self.add("embedded.log", lambda: _tail(home / "embedded.log"))
        self.add(
            "nvidia-smi.txt", lambda: subprocess.run(["nvidia-smi"], capture_output=True, text=True, timeout=20).stdout
        )

    def add_devices(self, connection: Connection, selector: str, checks: list[Run]) -> None:
        """Adds the devices, with the results and logs of the `checks` and of the last runs that failed on them."""
        devices = list_devices(connection, selector)
        self.add("devices.json", lambda: devices)
        names = {device.name for device in devices}
        recent = list_jobs(connection, ListJobs(RECENT_JOBS))
        jobs = (get_job(connection, job.id) for job in recent if job.counts.get("failed"))
        failed = [run for job in jobs for run in job.runs if run.error and run.device in names][:FAILED_RUNS]
        for run in [*checks, *failed]:
            self._add_run(connection, run)

    def _add_run(self, connection: Connection, run: Run) -> None:
        self.add(f"runs/{run.id}.json", lambda: run)
        self.add(f"runs/{run.id}.log", lambda: runner_output(connection, run.id)[-LOG_BYTES:])

    def write(self, path: Path) -> None:
        with destination(path) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, text in self._files.items():
                archive.writestr(name, text.encode(errors="backslashreplace"))


def _versions() -> dict[str, Any]:
    packages = sorted(f"{package.name}=={package.version}" for package in importlib.metadata.distributions())
    return {"benchfleet": __version__, "python": sys.version, "platform": platform.platform(), "packages": packages}


def _tail(path: Path) -> str:
    return path.read_bytes()[-LOG_BYTES:].decode(errors="replace")
