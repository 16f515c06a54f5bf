"""What sets one set of runs apart from another, by the conditions that they recorded."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import median
from typing import Any

from ..results import Run
from ..results.conditions import Difference

Folded = dict[str, Any]

IDENTITY = {"hostname", "serial", "gpu_uuid", "gpu_serial"}
INCIDENTAL = {
    "disk_free_mib",
    "profile_iterations",
    "engine_cached",
    "network_file",
    "parameters_file",
    "model_file",
    "lead",
    "watched_for",
    "cooling_s",
    "command",
}
OPTIONAL = {"vnni"}  # older agents do not record these, so their absence is no difference
WARNINGS = ["throttled", "gpu_shared"]
# Readings always differ a little. These are the least differences that mean something: absolute, and relative.
READINGS = {
    **dict.fromkeys(("temperature_c", "gpu_temperature_c", "start_temperature_c"), (8, 0)),
    **dict.fromkeys(("cpu_mhz", "gpu_mhz", "gpu_memory_mhz"), (0, 0.03)),
    "other_load_cores": (0.25, 0),
    "gpu_load_percent": (10, 0),
    "memory_mib": (0, 0.02),
}


def _flat(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        elif value is not None and key not in INCIDENTAL:
            yield prefix + key, value


def of_run(run: Run) -> Folded:
    found = {"engine": run.engine, **dict(_flat(run.conditions))}
    if str(found.get("memory_mib")).isdigit():
        found["memory_mib"] = int(found["memory_mib"])
    return found | {warning.code: True for warning in run.warnings if warning.code in WARNINGS}


def fold(tables: Sequence[Folded]) -> Folded:
    """The median of each reading, and the commonest value of everything else."""
    folded = {}
    for key in dict.fromkeys(key for table in tables for key in table):
        values = [table.get(key) for table in tables]
        numbers = [value for value in values if isinstance(value, int | float)]
        if key in READINGS and numbers:
            folded[key] = median(numbers)
        elif (commonest := json.loads(Counter(map(json.dumps, values)).most_common(1)[0][0])) is not None:
            folded[key] = commonest
    return folded


def of_runs(runs: Sequence[Run]) -> Folded:
    return fold([of_run(run) for run in runs if run.state == "succeeded"])


def differences(a: Folded, b: Folded, same_unit: bool = True) -> list[Difference]:
    """Between two units, their names and serials are no news."""

    def differs(key: str) -> bool:
        if key in READINGS:
            absolute, relative = READINGS[key]
            both = isinstance(a.get(key), int | float) and isinstance(b.get(key), int | float)
            return both and bool(abs(a[key] - b[key]) > absolute + relative * abs(a[key]))
        if key in OPTIONAL and not (key in a and key in b):
            return False
        return a.get(key) != b.get(key) and (same_unit or key not in {*IDENTITY, "engine_sha256"})

    return [Difference(key, a.get(key), b.get(key)) for key in {**a, **b} if differs(key)]


def between(a: Run, b: Run) -> list[Difference]:
    return differences(of_run(a), of_run(b), same_unit=a.device == b.device)


def unlike(a: Folded, b: Folded, shapes: bool = True) -> list[Difference]:
    """The differences that make two measurements different quantities."""

    def matters(each: Difference) -> bool:
        if each.key in ("timing.idle_s", "timing.rate"):
            return bool(each.a or each.b)
        is_shape = shapes and each.key.startswith("shapes.")
        return (is_shape or each.key in ("timing.transfers", "timing.streams")) and None not in (each.a, each.b)

    return [each for each in differences(a, b) if matters(each)]


def hardware(run: Run) -> str:
    """What like devices have in common."""
    kind, known = (run.device or "").partition("/")[2].partition(":")[0], run.conditions
    on_board = known.get("gpu_integrated") == "true" or "gpu" not in known
    parts = [known.get("board") if on_board else None, known.get("gpu") or known.get("cpu")]
    return " ".join(str(part) for part in [*parts, kind and f"({kind})"] if part) or "unknown hardware"


def device_class(run: Run, by: str | None = None) -> str:
    """The label `class` where a lab has set it, else the hardware. `by` names another label or condition."""
    value = run.labels.get(by or "class", run.conditions.get(by) if by else None)
    kind = (run.device or "").partition("/")[2].partition(":")[0]
    return hardware(run) if value is None else f"{value} ({kind})" if kind else str(value)
