"""Finds what sets one set of runs apart from another, by the conditions that they recorded."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, Literal

from benchfleet_protocol.messages import DeviceId
from benchfleet_protocol.util.nested import leaves

from ..results import Run
from ..results.conditions import Difference
from ..results.runs import had_neighbours

Conditions = dict[str, Any]  # flat, with dotted keys


@dataclass(frozen=True)
class ConditionKey:
    """How the values of one condition are compared.

    - A `setting` differs whenever its values do.
    - An `identity` belongs to one device, so it is compared only between runs of the same device.
    - A `reading` always varies a little. It differs by more than `noise` in its unit, plus `relative_noise` of itself.
    - An `incidental` key is bookkeeping, or controls benchfleet's own analysis. It is never compared.

    Older agents do not record an `optional` key, so its absence is no difference. For a reading, `absent` is what
    that means.
    """

    kind: Literal["setting", "identity", "reading", "incidental"]
    unit: str = ""
    noise: float = 0
    relative_noise: float = 0
    optional: bool = False
    absent: float | None = None


# Any key that is not here is a setting.
KNOWN_KEYS = {
    "hostname": ConditionKey("identity"),
    "serial": ConditionKey("identity"),
    "gpu_uuid": ConditionKey("identity"),
    "gpu_serial": ConditionKey("identity"),
    "gpu_pci": ConditionKey("identity", optional=True),
    "cpus": ConditionKey("identity"),  # to which the run was pinned
    "engine_sha256": ConditionKey("identity"),  # each device builds its own engine
    "vnni": ConditionKey("setting", optional=True),
    "temperature_c": ConditionKey("reading", "C", noise=8),
    "gpu_temperature_c": ConditionKey("reading", "C", noise=8),
    "start_temperature_c": ConditionKey("reading", "C", noise=8),
    "cpu_mhz": ConditionKey("reading", "MHz", relative_noise=0.03),
    "gpu_mhz": ConditionKey("reading", "MHz", relative_noise=0.03),
    "gpu_memory_mhz": ConditionKey("reading", "MHz", relative_noise=0.03),
    "other_load_cores": ConditionKey("reading", "cores", noise=0.25),
    "neighbours": ConditionKey("reading", relative_noise=0.5, absent=0),
    "gpu_load_percent": ConditionKey("reading", "%", noise=10),
    "memory_mib": ConditionKey("reading", "MiB", relative_noise=0.02),
    "disk_free_mib": ConditionKey("incidental", "MiB"),
    "power_shared": ConditionKey("incidental"),
    "cooling_s": ConditionKey("incidental", "s"),
    "profile_iterations": ConditionKey("incidental"),
    "pair_limit": ConditionKey("incidental"),
    "engine_cached": ConditionKey("incidental"),
    "network_file": ConditionKey("incidental"),
    "parameters_file": ConditionKey("incidental"),
    "model_file": ConditionKey("incidental"),
    "command": ConditionKey("incidental"),
    "lead": ConditionKey("incidental"),  # names the primary metric
    "watched_for": ConditionKey("incidental"),  # the warnings that the run could have given
}
_SETTING = ConditionKey("setting")
_PACKAGE = ConditionKey("setting", optional=True)  # only a created environment lists its packages
_REQUEST_SIZES = "generate.prompt_tokens", "generate.new_tokens", "generate.batch"
WARNINGS_AS_CONDITIONS = "throttled", "gpu_shared"


def lookup(key: str) -> ConditionKey:
    return _PACKAGE if key.startswith("packages.") else KNOWN_KEYS.get(key, _SETTING)


def flat_conditions(run: Run) -> Conditions:
    """Returns the run's engine and conditions, flat and without the incidental ones."""
    flat = {"engine": run.engine} | {
        ".".join(path): value
        for path, value in leaves(run.conditions)
        if value is not None and lookup(path[-1]).kind != "incidental"
    }
    conditions: Conditions = flat | {
        warning.code: True for warning in run.warnings if warning.code in WARNINGS_AS_CONDITIONS
    }
    if str(conditions.get("memory_mib")).isdigit():  # a device's properties are text
        conditions["memory_mib"] = int(conditions["memory_mib"])
    return conditions


def typical(tables: Sequence[Conditions]) -> Conditions:
    """Merges conditions into one table: the median of each reading, and the commonest value of everything else."""
    merged = {}
    for key in dict.fromkeys(key for table in tables for key in table):
        values = [table.get(key) for table in tables]
        numbers = [value for value in values if isinstance(value, int | float)]
        if lookup(key).kind == "reading" and numbers:
            merged[key] = median(numbers)
        elif (commonest := json.loads(Counter(map(json.dumps, values)).most_common(1)[0][0])) is not None:
            merged[key] = commonest
    return merged


def typical_conditions(runs: Sequence[Run]) -> Conditions:
    """Returns the typical conditions of the runs that succeeded."""
    return typical([flat_conditions(run) for run in runs if run.state == "succeeded"])


def differences(a: Conditions, b: Conditions, same_device: bool = True) -> list[Difference]:
    """Returns the conditions that differ. Between two devices, their names and serials are left out."""

    def differs(key: str) -> bool:
        rule = lookup(key)
        if rule.kind == "reading":
            before, after = a.get(key, rule.absent), b.get(key, rule.absent)
            if not (isinstance(before, int | float) and isinstance(after, int | float)):
                return False
            return abs(before - after) > rule.noise + rule.relative_noise * abs(before)
        if rule.optional and not (key in a and key in b):
            return False
        return a.get(key) != b.get(key) and (same_device or rule.kind != "identity")

    return [Difference(key, a.get(key), b.get(key)) for key in {**a, **b} if differs(key)]


def run_differences(a: Run, b: Run) -> list[Difference]:
    """Returns the conditions in which two runs differ."""
    return differences(flat_conditions(a), flat_conditions(b), same_device=a.device == b.device)


def not_comparable(a: Conditions, b: Conditions, shapes: bool = True) -> list[Difference]:
    """Returns the differences that make two measurements not comparable, since they are of different quantities."""

    def matters(difference: Difference) -> bool:
        if difference.key in ("timing.idle_s", "timing.rate"):
            return bool(difference.a or difference.b)
        if difference.key in _REQUEST_SIZES:  # which a run of one step lacks
            return shapes or None in (difference.a, difference.b)
        is_shape = shapes and difference.key.startswith("shapes.")
        return (is_shape or difference.key in ("timing.transfers", "timing.streams")) and None not in (
            difference.a,
            difference.b,
        )

    return [difference for difference in differences(a, b) if matters(difference)]


def _kind(run: Run) -> str:
    """Returns the kind of the run's device in brackets, with the size of a CPU set."""
    device = DeviceId.parse(run.device or "")
    if device.is_cpu_set:
        return f"(cpu set of {run.conditions.get('cores')})"
    return device.kind and f"({device.kind})"


def hardware(run: Run) -> str:
    """Names the run's hardware, in words that are equal for devices of the same model."""
    conditions = run.conditions
    on_board = conditions.get("gpu_integrated") == "true" or "gpu" not in conditions
    parts = [
        conditions.get("board") if on_board else None,
        conditions.get("gpu") or conditions.get("npu") or conditions.get("cpu"),
    ]
    return " ".join(str(part) for part in [*parts, _kind(run)] if part) or "unknown hardware"


def device_class(run: Run, by: str | None = None) -> str:
    """Returns the device's label `class` if it has one, and else its hardware. `by` names another label or condition.

    Runs that shared their host are a class of their own.
    """
    name = labelled_hardware(run, by)
    return f"{name}, with neighbours" if had_neighbours(run) else name


def labelled_hardware(run: Run, by: str | None = None) -> str:
    """Returns the same as `device_class`, whether or not the run shared its host."""
    value = run.labels.get(by or "class", run.conditions.get(by) if by else None)
    return hardware(run) if value is None else f"{value} {_kind(run)}".rstrip()


def unit(run: Run) -> tuple[object, ...]:
    """Returns what tells one physical device from another. A name alone does not, since every home has local/cpu."""
    return run.device, run.conditions.get("hostname")


def sharing_note(a: Sequence[Run], b: Sequence[Run]) -> str | None:
    """Says how many runs of each side shared their host, if some runs did and others did not."""
    shared = [sum(map(had_neighbours, side)) for side in (a, b)]
    if sum(shared) in (0, len(a) + len(b)):
        return None
    return f"{shared[0]} of A's {len(a)} runs and {shared[1]} of B's {len(b)} had neighbours, and the others ran alone"
