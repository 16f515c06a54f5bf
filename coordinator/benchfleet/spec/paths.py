"""Finds the values of a spec that are paths on the client. An engine marks those among its options by their type."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchfleet_protocol.errors import BadInput

from ..engines import registry
from ..engines.setup import path_keys
from .keys import Key, split_key, swept_keys

Table = dict[str, Any]


def map_paths(table: Table, change: Callable[[str], str], base: Path, rest: Table | None = None) -> Table:
    """Applies `change` to every path in a table. `rest` is the spec that it overrides, which may name the engine."""
    option_keys = functools.cache(lambda: _option_keys([table, rest or {}], base))

    def changed(key: Key, text: str) -> str:
        is_input = len(key) == 3 and (key[0], key[2]) == ("inputs", "file")
        is_option = key[0] == "options" and any(key[1 : 1 + len(path)] == path for path in option_keys())
        is_path = is_input or is_option or key in (("model",), ("data", "files"), ("data", "labels"))
        return change(text) if is_path else text

    return dict(_map_texts(table, changed))


def _option_keys(tables: list[Table], base: Path) -> set[Key]:
    """Returns the options that are paths for an engine that the tables name, or for a model's default engine."""
    named: dict[Key, set[str]] = {("engine",): set(), ("model",): set()}
    _map_texts(tables, lambda key, text: named.get(key, set()).add(text))
    engines = []
    for name in named["engine",]:
        with contextlib.suppress(BadInput):  # which planning reports
            engines.append(registry.load(name.strip()))
    for model in named["model",]:
        with contextlib.suppress(BadInput):
            engines.append(registry.choose(None, base / model, model)[1])
    return {key for engine in engines for key in path_keys(engine.options_type)}


def _map_texts(value: Any, change: Callable[[Key, str], Any], key: Key = ()) -> Any:
    """Applies `change` to every text and its key, in cases and sweeps too."""
    if isinstance(value, list):
        return [_map_texts(item, change, () if key == ("case",) else key) for item in value]
    if isinstance(value, dict):
        if key == ("sweep",):
            return {name: _map_steps(name, steps, change) for name, steps in value.items()}
        return {name: _map_texts(item, change, (*key, name)) for name, item in value.items()}
    return change(key, value) if key and isinstance(value, str) else value


def _map_steps(name: str, steps: Any, change: Callable[[Key, str], Any]) -> Any:
    first, *others = keys = list(map(split_key, swept_keys(name)))
    if not others:
        return _map_texts(steps, change, first)
    return [[_map_texts(value, change, key) for value, key in zip(row, keys, strict=True)] for row in steps]
