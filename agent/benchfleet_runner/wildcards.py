"""Names with one `*`, as trtexec takes them. The client matches an ONNX model's inputs by the same rule."""

from __future__ import annotations

import re
from typing import Any, Collection, Mapping, TypeVar

T = TypeVar("T")


def matching(name: str, patterns: Collection[str]) -> str | None:
    """The name itself if it is there, or else the longest pattern that it fits."""
    fitting = (
        each for each in patterns if re.fullmatch(".*".join(map(re.escape, each.split("*", 1))), name, re.DOTALL)
    )
    return name if name in patterns else max(fitting, key=len, default=None)


def open_to(name: str, table: Mapping[str, T], names: Collection[str]) -> dict[str, T]:
    """Leaves out the entries that are other `names`, whose `*` is no wildcard."""
    return {key: value for key, value in table.items() if key == name or key not in names}


def merged(name: str, table: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """The keys of every entry that fits the name. Where two have a key, the closer fit wins."""
    fitting = sorted((each for each in table if matching(name, [each])), key=lambda each: (each == name, len(each)))
    return {key: value for each in fitting for key, value in table[each].items()}
