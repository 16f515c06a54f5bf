"""Names with one `*`, as trtexec takes them. The client matches an ONNX model's inputs by the same rule."""

from __future__ import annotations

import re
from typing import Any, Collection, Mapping, TypeVar

T = TypeVar("T")


def matching(name: str, patterns: Collection[str]) -> str | None:
    """Returns the name itself if it is among the patterns, or else the longest pattern that it fits, or None."""
    fitting = (
        pattern
        for pattern in patterns
        if re.fullmatch(".*".join(map(re.escape, pattern.split("*", 1))), name, re.DOTALL)
    )
    return name if name in patterns else max(fitting, key=len, default=None)


def open_to(name: str, table: Mapping[str, T], names: Collection[str]) -> dict[str, T]:
    """Returns the entries that may apply to `name`.

    An entry for another of `names` is left out, since a `*` in it is no wildcard.
    """
    return {key: value for key, value in table.items() if key == name or key not in names}


def merged(name: str, table: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Returns the keys of every entry that fits the name. Where two have a key, the closer fit wins."""
    fitting = sorted(
        (pattern for pattern in table if matching(name, [pattern])), key=lambda pattern: (pattern == name, len(pattern))
    )
    return {key: value for pattern in fitting for key, value in table[pattern].items()}
