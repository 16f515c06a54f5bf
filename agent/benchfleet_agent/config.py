"""An agent's `agent.toml`."""

import itertools
import os
import re
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, TypeVar

from benchfleet_protocol import serde
from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.requirements import normalised
from benchfleet_protocol.util.files import read_toml
from benchfleet_protocol.util.suggest import suggest
from benchfleet_protocol.util.units import parse_duration, parse_size

from . import cpus

T = TypeVar("T")


@dataclass(frozen=True)
class Environment:
    """A Python in which runners are started, and the variables that they get."""

    # The portable archive's interpreter has no engines, so its launcher names the board's own.
    python: str = field(default_factory=lambda: os.environ.get("BENCHFLEET_PYTHON") or sys.executable)
    env: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Config:
    """The keys of `agent.toml`."""

    name: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    environments: dict[str, Environment] = field(default_factory=dict)
    plugins: dict[str, str] = field(default_factory=dict)
    programs: dict[str, str] = field(default_factory=dict)
    datasets: dict[str, str] = field(default_factory=dict)
    allow_code: list[str] = field(default_factory=list)  # engines whose models are programs
    allow_packages: list[str] = field(default_factory=list)  # what `env create` may ask for
    cpu_sets: list[str] = field(default_factory=list)
    cache_size: int | None = None
    spool_size: int = 32 << 30
    output_size: int = 16 << 20
    probe_timeout: float | None = None  # for each engine. The default is longer for those that are built in


def read_config(home: Path) -> Config:
    """Reads the home's `agent.toml`, if it has one, and makes its programs' and datasets' paths absolute."""
    path = home / "agent.toml"
    table = read_toml(path) if path.exists() else {}
    try:
        for key in "cache_size", "spool_size", "output_size":
            if key in table:
                table[key] = _parsed(key, table[key], _size)
        if "probe_timeout" in table:
            table["probe_timeout"] = _parsed("probe_timeout", table["probe_timeout"], parse_duration)
        if isinstance(table.get("labels"), dict):
            table["labels"] = {key: _label(value) for key, value in table["labels"].items()}
        if isinstance(table.get("cpu_sets"), list):
            table["cpu_sets"] = [str(item).strip("[]") for item in table["cpu_sets"]]  # also 3, or [0, 1]
        _refuse_unknown(table, Config, "")
        config = serde.load(Config, table)
        _check_cpu_sets(config.cpu_sets)
        packages = [_parsed("allow_packages", name, _package) for name in config.allow_packages]
        for name, environment in table.get("environments", {}).items():
            _refuse_unknown(environment, Environment, f"environments.{name}.")
    except serde.Malformed as error:
        raise BadInput(f"{path}: {error}", "invalid_file") from None
    return replace(
        config,
        allow_code=[engine.lower() for engine in config.allow_code],
        allow_packages=packages,
        environments={"default": Environment(), **config.environments},
        programs={name: _program(text, home) for name, text in config.programs.items()},
        datasets={name: _path(text, home) for name, text in config.datasets.items()},
    )


def _package(name: str) -> str:
    if not re.fullmatch(r"[\w.-]+", name.strip()):
        raise ValueError(f"expected a package's name alone, such as onnxruntime, got {name!r}")
    return normalised(name)


def _check_cpu_sets(texts: list[str]) -> None:
    sets = [(text, _parsed("cpu_sets", text, cpus.parse)) for text in texts]
    for text, cpu_set in sets:
        if absent := cpu_set - cpus.allowed():
            raise serde.Malformed(
                f'cpu_sets: "{text}" has {_cores(absent)}, but this agent can use only {_cores(cpus.allowed())}'
            )
    for (first, a), (second, b) in itertools.combinations(sets, 2):
        if a & b:
            raise serde.Malformed(f'cpu_sets: "{first}" and "{second}" overlap in {_cores(a & b)}')


def _cores(some: cpus.Cpus) -> str:
    return f"core{'s' if len(some) > 1 else ''} {cpus.to_text(some)}"


def _path(text: str, home: Path) -> str:
    return str(home.absolute() / os.path.expanduser(text))


def _program(text: str, home: Path) -> str:
    """Resolves a program's path now, so that no file which a spec ships can be found in its place."""
    return os.path.abspath(("/" not in text and shutil.which(text)) or _path(text, home))


def _label(value: object) -> object:
    return str(value).lower() if isinstance(value, int) else value  # rack = 3, fan = true


def _size(value: object) -> int:
    return value if type(value) is int and value >= 0 else parse_size(value)


def _parsed(key: str, value: Any, parse: Callable[[Any], T]) -> T:
    try:
        return parse(value)
    except ValueError as error:
        raise serde.Malformed(f"{key}: {error}") from None


def _refuse_unknown(table: dict[str, Any], kind: Any, prefix: str) -> None:
    names = [member.name for member in fields(kind)]
    for key in table:
        if key not in names:
            raise serde.Malformed(f"unknown key {prefix}{key}; {suggest(key, names, 0.6)}")
