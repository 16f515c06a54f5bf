"""Reads a spec as it was written: a file or a table, the values that override it, and its cases and sweeps."""

import itertools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.requests import MAX_RUNS
from benchfleet_protocol.util.files import read_toml
from benchfleet_protocol.util.nested import leaves

from ..formats import hub
from . import sweeps
from .keys import Key, assign, join_key, nested, split_key, with_whole_name
from .paths import map_paths

Table = dict[str, Any]
Source = str | os.PathLike[str] | Mapping[str, Any]

JOB_KEYS = ("spec_version", "name", "tags", "priority")


@dataclass(frozen=True)
class Spec:
    """A spec's table, with the overrides applied. Its keys are checked later, when it is planned."""

    table: Table
    base: Path  # what its paths are relative to
    origin: str = ""  # the file's name, for messages

    def cases(self) -> list[Table]:
        """Returns each case with all that it inherits. A spec without cases counts as one case."""
        shared = {key: value for key, value in self.table.items() if key not in (*JOB_KEYS, "case")}
        return [_overlay(shared, case) for case in self.table.get("case", [{}])]

    def points(self) -> Iterator[tuple[str | None, dict[str, Any], Table]]:
        """Yields the case's name, the swept values and the whole table of each point."""
        cases = self.cases()
        count = sum(prod(len(values) for values in case.get("sweep", {}).values()) for case in cases)
        if count > MAX_RUNS:
            raise BadInput(
                f"sweep: {count:,} points are past the limit of {MAX_RUNS:,} runs in a job; split it", "too_large"
            )
        for case in cases:
            name, sweep = case.pop("case", None), case.pop("sweep", {})
            keys = [nested(split_key(key)) for key in sweeps.keys_of(sweep)]
            for params in sweeps.points(sweep):
                yield name, params, assign(case, zip(keys, params.values(), strict=True))

    def job_keys(self) -> Table:
        return {key: self.table[key] for key in JOB_KEYS if key in self.table}

    def with_point(self, table: Table) -> "Spec":
        """Returns the spec with one point in place of its cases and sweeps."""
        return replace(self, table={**self.job_keys(), **table})

    def resolved(self, pinned: dict[str, str]) -> Table:
        """Returns the table with absolute paths and pinned hub revisions, so that it is the same job anywhere."""
        table = map_paths(self.table, lambda path: pinned.get(path) or _absolute(path, self.base), self.base)
        for case, inherited in zip(table.get("case", [table]), self.cases(), strict=True):
            if _ships_from_base(inherited):
                case["options"] = {**case.get("options", {}), "folder": str(self.base)}
        return {"spec_version": 1, **table}


def read(
    source: Source, values: Mapping[str, Any] | None = None, sweep: Mapping[Any, Sequence[Any]] | None = None
) -> Spec:
    """Reads a spec from a TOML file, a model's name or a table.

    `values` and `sweep` go by dotted key, and override every case.
    """
    here = Path.cwd()
    if isinstance(source, Mapping):
        spec = Spec(dict(source), here)
    elif str(source).lower().endswith(".toml"):
        spec = Spec(read_toml(Path(source)), Path(source).absolute().parent, str(source))
    else:
        spec = Spec({"model": os.fspath(source)}, here)
    try:
        overrides: Table = {"sweep": {_sweep_name(key): sweep[key] for key in sweep}} if sweep else {}
        given: Table = {"generate": {}} if (values or {}).get("generate") is True else {}  # other keys may fill it
        given |= {key: value for key, value in (values or {}).items() if key not in given}
        overrides = assign(overrides, ((with_whole_name(split_key(key)), value) for key, value in given.items()))
        overrides = _normalise(_plain(overrides))
        if both := {join_key(key) for key, _ in leaves(overrides)} & _swept(overrides):
            raise BadInput(f"{both.pop()} is both set and swept; drop one", "conflict")
        if spec.base != here:
            overrides = map_paths(
                overrides, lambda path: _absolute(path, here), spec.base, _normalise(_plain(spec.table))
            )
        table = _overlay(_normalise(_plain(spec.table)), overrides)
        if "case" in table:
            for_cases = {key: value for key, value in overrides.items() if key not in JOB_KEYS}
            table["case"] = [_overlay(case, for_cases) for case in _checked_cases(table["case"])]
    except BadInput as error:
        raise (error.within(spec.origin) if spec.origin else error) from None
    return replace(spec, table=table)


def _plain(table: Table) -> Table:
    """Returns the table in plain values, without its Nones.

    A spec is stored as JSON and exported as TOML, so it may hold only what both can.
    """

    def convert(value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        return value.tolist() if hasattr(value, "tolist") else list(value) if isinstance(value, range) else str(value)

    def without_nones(inner: Table) -> Table:
        return {key: value for key, value in inner.items() if value is not None}

    try:
        text = json.dumps(table, default=convert, allow_nan=False, ensure_ascii=False).encode()
        return dict(json.loads(text, object_hook=without_nones))
    except UnicodeError:
        raise BadInput("a name or path is not valid UTF-8", "invalid_value") from None
    except (ValueError, TypeError, RecursionError):
        raise BadInput("a value is nan, infinite or nested too deeply", "invalid_value") from None


def _sweep_name(key: str | tuple[str, ...]) -> str:
    return ",".join(key) if isinstance(key, tuple) else key


def _swept(table: Table) -> set[str]:
    """Returns the keys that a table sweeps, each in its one spelling."""
    return set(map(sweeps.spelling, sweeps.keys_of(table.get("sweep", {}))))


def _nest(table: Table) -> Table:
    """Returns the table with each key in the one form that `nested` gives it."""
    values: dict[Key, Any] = {}
    for key, value in leaves(table, keep_empty=True):
        if nested(key) in values:
            raise BadInput(f"{join_key(nested(key))} is given twice, with quotes and without", "conflict")
        values[nested(key)] = value
    return assign({}, values.items())


def _normalise(table: Table) -> Table:
    """Returns the table with each key in its one form, and with its sweep checked."""
    table = _nest({**table, "generate": {}} if table.get("generate") is True else table)
    if "sweep" not in table:
        return table
    return {**table, "sweep": sweeps.normalised(table["sweep"], (*JOB_KEYS, "case", "sweep"))}


def _checked_cases(cases: Any) -> list[Table]:
    """Returns the cases, normalised and each with a name. A case without one is called by its number."""
    if not isinstance(cases, list) or not cases or not all(isinstance(case, dict) for case in cases):
        raise BadInput("case: write each case as a [[case]] table", "invalid_value")
    named = [{**case, "case": str(case.get("case", number))} for number, case in enumerate(cases, 1)]
    seen = set()
    for case in named:
        if case["case"] in seen:
            raise BadInput(f"case: two cases are called {case['case']}", "conflict")
        seen.add(case["case"])
        for key in JOB_KEYS:
            if key in case:
                raise BadInput(
                    f"case {case['case']}: {key} belongs to the whole job; a case's name is its key `case`",
                    "invalid_value",
                )
    return [_normalise(case) for case in named]


def _overlay(under: Table, over: Table) -> Table:
    """Merges two tables. `over` wins key by key, and a key that it sets is no longer swept."""
    table = assign(under, leaves(over))
    if over.get("generate") == {}:  # which chooses the workload, even without a key
        table["generate"] = table.get("generate") or {}
    overridden = {join_key(key) for key, _ in leaves(over)} | _swept(over)
    for given, other in itertools.permutations(("prompt", "prompt_tokens")):  # either takes the place of the other
        if f"generate.{given}" in overridden and f"generate.{other}" not in overridden:
            overridden.add(f"generate.{other}")
            if isinstance(generate := table.get("generate"), dict):
                table["generate"] = {key: value for key, value in generate.items() if key != other}
    if "sweep" in under and overridden:
        swept_again = over.get("sweep", {})  # those that were swept before keep their places
        ended = overridden - _swept({"sweep": under["sweep"].keys() & swept_again.keys()})
        table["sweep"] = sweeps.without(under["sweep"], ended) | swept_again
    return table


def _ships_from_base(case: Table) -> bool:
    """Tells whether a case has patterns in `options.files`, and nothing but the spec's place says where they lie."""
    keys = [*(key for key, _ in leaves(case)), *map(split_key, _swept(case))]
    options = {key[1] for key in keys if key[0] == "options" and key[1:]}
    return "files" in options and not options & {"template", "folder"}


def _absolute(path: str, base: Path) -> str:
    return path if path.startswith((hub.PREFIX, "{datasets.")) else str(base / os.path.expanduser(path))
