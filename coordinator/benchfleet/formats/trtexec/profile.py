"""`--exportProfile`: the count of passes, then a JSON object to each layer."""

import json
import math
import re
from typing import Any

from ...results import LayerTime


def loads(text: str, key_after_name: str) -> Any:
    """trtexec does not escape names, so one with a quote or a backslash makes its JSON invalid."""
    try:
        return json.loads(text, strict=False)
    except ValueError:
        name = rf'("name"\s*:\s*)"((?:(?!"name"\s*:).)*?)"(?=\s*,\s*"{key_after_name}")'
        return json.loads(re.sub(name, lambda match: match[1] + json.dumps(match[2]), text), strict=False)


def parse(text: str) -> tuple[list[LayerTime], int]:
    """The layers and the count of passes. Raises ValueError."""
    first, *rows = loads(re.sub(r'("percentage"\s*:\s*)-?nan', r"\g<1>0", text), "timeMs")  # of a total of 0
    if not rows:
        raise ValueError("it has no layers")
    try:
        if not all(isinstance(row["name"], str) for row in rows):
            raise ValueError("a layer has no name")
        layers = [
            LayerTime(
                row["name"],
                _figure(row["timeMs"]),
                _figure(row["averageMs"]),
                _figure(row["medianMs"]) if "medianMs" in row else None,
                _figure(row["percentage"]),
            )
            for row in rows
        ]
        return layers, int(_figure(first["count"]))
    except (KeyError, TypeError, OverflowError) as error:
        raise ValueError(f"a layer has no {error}" if isinstance(error, KeyError) else "a layer is malformed") from None


def _figure(value: Any) -> float:
    if isinstance(value, str | bool) or not (math.isfinite(value) and 0 <= value < 1e15):
        raise ValueError(f"{value!r} is not a time")
    return float(value)


def write(layers: list[LayerTime], count: int) -> str:
    rows = [
        {"name": each.name, "timeMs": each.total_ms, "averageMs": each.mean_ms}
        | ({} if each.median_ms is None else {"medianMs": each.median_ms})
        | {"percentage": each.percent}
        for each in layers
    ]
    return (
        "[\n  " + "\n, ".join(json.dumps(row, separators=(", ", " : ")) for row in [{"count": count}, *rows]) + "\n]\n"
    )
