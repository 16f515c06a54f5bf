"""Flattens nested mappings."""

from collections.abc import Iterator, Mapping
from typing import Any


def leaves(table: Mapping[str, Any], keep_empty: bool = False) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yields each value that is not a dict, with the keys that lead to it. `keep_empty` yields empty dicts too."""
    for key, value in table.items():
        if isinstance(value, dict) and (value or not keep_empty):
            yield from (((key, *path), leaf) for path, leaf in leaves(value, keep_empty))
        else:
            yield (key,), value


def flatten(table: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a flat dict whose keys are the nested ones, joined by dots."""
    return {".".join(path): value for path, value in leaves(table)}
