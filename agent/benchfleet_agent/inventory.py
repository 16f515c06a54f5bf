"""The environments that an agent has now, and the capabilities that follow from them."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchfleet_protocol import __version__, serde
from benchfleet_protocol.messages import Capabilities, CreatedEnvironment
from benchfleet_protocol.util import scratch

from . import cpus
from .capabilities import Probes, from_probes
from .config import Config, Environment
from .probe import cached_probe, probe
from .resources import with_resources
from .sensors import host, rapl

MANIFEST = "benchfleet.json"  # in a created environment's folder


class Inventory:
    """The environments of `agent.toml`, and those that `env create` has put in `folder`.

    Only an attempt that holds the whole host changes it, so it needs no lock.
    """

    def __init__(self, config: Config, agent_folder: Path, embedded: bool, transient: bool) -> None:
        """An `embedded` agent belongs to one command: it may run its user's code, and it reuses earlier probes."""
        self._config, self._embedded, self._transient = config, embedded, transient
        self.folder = agent_folder / "environments"
        scratch.sweep(self.folder)  # what a build left when its agent was killed
        self.created: dict[str, CreatedEnvironment] = {}
        self._problems: dict[str, str] = {}
        for path in sorted(self.folder.glob("[!.]*")):
            self._read(path)
        self._probes: Probes = {}
        self.capabilities = Capabilities([])

    def _read(self, path: Path) -> None:
        try:
            if path.name in self._config.environments:
                raise ValueError("agent.toml has an environment of that name")
            self.created[path.name] = serde.load(CreatedEnvironment, json.loads((path / MANIFEST).read_bytes()))
        except (OSError, ValueError) as error:
            self._problems[path.name] = f"the created environment {path.name} is not offered: {error}; remove it"

    @property
    def environments(self) -> dict[str, Environment]:
        return self._config.environments | {name: self.environment_in(self.folder / name) for name in self.created}

    def environment_in(self, path: Path) -> Environment:
        """Returns a virtual environment with the default one's variables, less those that would bring its packages."""
        variables = self._config.environments["default"].env
        kept = {name: value for name, value in variables.items() if name not in ("PYTHONPATH", "PYTHONHOME")}
        return Environment(str(path / "bin" / "python"), kept)

    def probe_all(self) -> None:
        folder, timeout_s = self.folder.parent, self._config.probe_timeout
        self._probes = {
            name: cached_probe(environment, folder / f"probe-{number}.json", timeout_s)
            if self._embedded
            else probe(environment, folder, timeout_s)
            for number, (name, environment) in enumerate(self.environments.items())
        }
        self._update()

    def add(self, name: str, created: CreatedEnvironment, report: dict[str, Any]) -> None:
        """Takes in a new environment, with what its probe reported."""
        self.created[name], self._probes[name] = created, report
        self._update()

    def remove(self, name: str) -> None:
        self._problems.pop(name, None)
        if self.created.pop(name, None):
            del self._probes[name]
        self._update()

    def _update(self) -> None:
        config, facts = self._config, {**host.facts(), "agent_version": __version__}
        found = from_probes(self._probes, facts, config, trusting=self._embedded)
        found.notes.extend(rapl.access_notes())
        found.problems.extend(self._problems.values())
        self.capabilities = replace(
            with_resources(found, [cpus.parse(text) for text in config.cpu_sets]),
            transient=self._transient,
            environments=dict(self.created),
            allow_packages=config.allow_packages,
        )
