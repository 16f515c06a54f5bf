"""`--exportProfile`: the count of passes, then a JSON object to each layer."""

import json
import math
import re
from typing import Any

from ...results import LayerTime


def loads(text: str, key_after_name: str) -> Any:
    """Parses trtexec's JSON, which is invalid if a name has a quote or a backslash, since names are not escaped."""
    try:
        return json.loads(text, strict=False)
    except ValueError:
        name = rf'("name"\s*:\s*)"((?:(?!"name"\s*:).)*?)"(?=\s*,\s*"{key_after_name}")'
        return json.loads(re.sub(name, lambda match: match[1] + json.dumps(match[2]), text), strict=False)


def parse(text: str) -> tuple[list[LayerTime], int]:
    """Returns the layers and the count of passes. Raises ValueError."""
    first, *rows = loads(re.sub(r'("percentage"\s*:\s*)-?nan', r"\g<1>0", text), "timeMs")  # nan if the total is 0
    if not rows:
        raise ValueError("it has no layers")
    try:
        if not all(isinstance(row["name"], str) for row in rows):
            raise ValueError("a layer has no name")
        layers = [
            LayerTime(
                name=row["name"],
                total_ms=_number(row["timeMs"]),
                mean_ms=_number(row["averageMs"]),
                median_ms=_number(row["medianMs"]) if "medianMs" in row else None,
                percent=_number(row["percentage"]),
            )
            for row in rows
        ]
        return layers, int(_number(first["count"]))
    except (KeyError, TypeError, OverflowError) as error:
        raise ValueError(f"a layer has no {error}" if isinstance(error, KeyError) else "a layer is malformed") from None


def _number(value: Any) -> float:
    if isinstance(value, str | bool) or not (math.isfinite(value) and 0 <= value < 1e15):
        raise ValueError(f"{value!r} is not a time")
    return float(value)


def write(layers: list[LayerTime], count: int) -> str:
    rows = [
        {"name": layer.name, "timeMs": layer.total_ms, "averageMs": layer.mean_ms}
        | ({} if layer.median_ms is None else {"medianMs": layer.median_ms})
        | {"percentage": layer.percent}
        for layer in layers
    ]
    return (
        "[\n  " + "\n, ".join(json.dumps(row, separators=(", ", " : ")) for row in [{"count": count}, *rows]) + "\n]\n"
    )
