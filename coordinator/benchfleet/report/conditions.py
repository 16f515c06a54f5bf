"""Formats the conditions that runs recorded, and the differences between them."""

import re
from collections.abc import Sequence
from typing import Any

from rich.console import RenderableType

from ..results.conditions import Difference
from . import text as t


def condition_rows(conditions: dict[str, Any]) -> list[tuple[str, str]]:
    """Returns the key and the full text of each condition that has a value."""

    def full_text(key: str, value: object) -> str:
        if isinstance(value, dict):
            return ", ".join(f"{name}={t.value(item, key)}" for name, item in value.items())
        return t.value(value)

    return [(key, full_text(key, value)) for key, value in conditions.items() if value not in (None, {}, [])]


def difference_row(difference: Difference) -> tuple[str, str, str]:
    """Returns a condition's key, and its short text in A and in B."""
    key = difference.key
    return key, _short_text(key, difference.a), _short_text(key, difference.b)


def _short_text(key: str, value: Any) -> str:
    """Formats a condition's value. A small float is cut to four digits, and a hash to twelve."""
    if value is None:
        return "(none)"
    if isinstance(value, float) and abs(value) < 1000:
        return f"{value:.4g}"
    text = t.value(value, "shape" if key.startswith("shapes.") else "")
    return text[:12] if re.fullmatch("[0-9a-f]{40,}", text) else text


def changes_table(changes: Sequence[Difference], indent: str = "") -> RenderableType:
    return t.table(["", "", ""], [(indent + key, a, f"-> {b}") for key, a, b in map(difference_row, changes)])
