"""A spec's `[sweep]`. Each name is one key with its values, or several keys with a row of values for each step."""

import itertools
import json
from collections.abc import Container, Iterator
from typing import Any

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.util.nested import leaves

from .keys import join_key, nested, split_key, swept_keys, with_whole_name

Sweep = dict[str, list[Any]]


def spelling(key: str) -> str:
    """Returns the one spelling of a swept key, however it was quoted."""
    return join_key(nested(split_key(key)))


def keys_of(sweep: Sweep) -> list[str]:
    return [key for name in sweep for key in swept_keys(name)]


def _steps(name: str, values: list[Any]) -> list[dict[str, Any]]:
    keys = swept_keys(name)
    return [dict(zip(keys, value if keys[1:] else [value], strict=True)) for value in values]


def points(sweep: Sweep) -> Iterator[dict[str, Any]]:
    """Yields each combination of the sweep's steps, as values by key."""
    for steps in itertools.product(*itertools.starmap(_steps, sweep.items())):
        yield {key: value for step in steps for key, value in step.items()}


def without(sweep: Sweep, spellings: Container[str]) -> Sweep:
    """Returns the sweep without some keys. Those that moved with them go on."""
    rest: Sweep = {}
    for name, values in sweep.items():
        if keys := [key for key in swept_keys(name) if spelling(key) not in spellings]:
            rows = ([step[key] for key in keys] for step in _steps(name, values))
            rest[",".join(keys)] = list({json.dumps(row): row if keys[1:] else row[0] for row in rows}.values())
    return rest


def normalised(table: Any, unsweepable: Container[str]) -> Sweep:
    """Checks a sweep, and flattens it: TOML gives nested tables unless its keys are quoted."""
    if not isinstance(table, dict):
        raise BadInput("sweep: expected a table of keys and their lists of values", "invalid_value")
    sweep: Sweep = {}
    seen = set()
    for path, values in leaves(table):
        paths = [with_whole_name(split_key(key) + path[1:]) for key in swept_keys(path[0])]
        name = ",".join(map(join_key, paths))
        for key in paths:
            if key[0] in unsweepable:
                raise BadInput(f"sweep: {join_key(key)} belongs to the whole job and cannot be swept", "invalid_value")
            if spelling(join_key(key)) in seen:
                raise BadInput(f"sweep: {join_key(key)} is there twice", "conflict")
            seen.add(spelling(join_key(key)))
        _check_values(name, values, len(paths))
        sweep[name] = values
    return sweep


def _check_values(name: str, values: Any, width: int) -> None:
    if not isinstance(values, list) or not values:
        raise BadInput(f"sweep: {name} needs a list of one value or more", "invalid_value")
    for row in values if width > 1 else []:
        if not isinstance(row, list) or len(row) != width:
            message = f"each step of {name} needs {width} values in brackets, and {json.dumps(row)} is not that"
            raise BadInput(f"sweep: {message}", "invalid_value")
    if len({json.dumps(value) for value in values}) < len(values):
        raise BadInput(f"sweep: {name} lists a value twice; use repeats to measure it again", "invalid_value")
