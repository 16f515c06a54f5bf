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
from benchfleet_protocol.util.files import read_toml

from ..formats.exports import destination
from ..results import Job, Run
from ..transport import embedded
from .client import Client

LOG_BYTES, RECENT_JOBS, FAILED_RUNS = 256 << 10, 20, 10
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
    """Text or a JSON value, without what may be a secret. Variables and a program's arguments may hold anything."""
    if key == "env" and isinstance(value, dict):
        return sorted(value)
    if key in ("env", "args") or re.fullmatch(_SECRET_NAME, key):
        return REMOVED
    if isinstance(value, dict):
        return {
            name: scrubbed(each, name.rpartition(".")[2] if ".env." not in name else "env")
            for name, each in value.items()
        }
    if isinstance(value, list):
        return list(map(scrubbed, value))
    for pattern, replacement in _SECRETS if isinstance(value, str) else ():
        value = re.sub(pattern, replacement, value)
    return value


class Bundle:
    """A part that cannot be had leaves a line in problems.txt, since a bundle is wanted most when things are broken."""

    def __init__(self) -> None:
        self._files: dict[str, str] = {}
        self.add("versions.json", _versions)

    def add(self, name: str, gather: Callable[[], Any]) -> None:
        try:
            found = scrubbed(serde.dump(gather()))
            self._files[name] = found if isinstance(found, str) else json.dumps(found, indent=1)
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

    def add_devices(self, client: Client, selector: str, checks: Job | None) -> None:
        """With the logs of the doctor's own runs, and of the last that failed on these devices."""
        devices = client.devices(selector)
        self.add("devices.json", lambda: devices)
        names = {each.name for each in devices}
        jobs = (client.job(each.id) for each in client.jobs(RECENT_JOBS) if each.counts.get("failed"))
        failed = [run for job in jobs for run in job.runs if run.error and run.device in names][:FAILED_RUNS]
        for run in [*(checks.runs if checks else []), *failed]:
            self._add_run(client, run)

    def _add_run(self, client: Client, run: Run) -> None:
        self.add(f"runs/{run.id}.json", lambda: run)
        self.add(f"runs/{run.id}.log", lambda: client.logs(run.id)[-LOG_BYTES:])

    def write(self, path: Path) -> None:
        with destination(path) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, text in self._files.items():
                archive.writestr(name, text.encode(errors="backslashreplace"))


def _versions() -> dict[str, Any]:
    packages = sorted(f"{each.name}=={each.version}" for each in importlib.metadata.distributions())
    return {"benchfleet": __version__, "python": sys.version, "platform": platform.platform(), "packages": packages}


def _tail(path: Path) -> str:
    return path.read_bytes()[-LOG_BYTES:].decode(errors="replace")
