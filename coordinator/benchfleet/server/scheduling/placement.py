"""Places a plan's points on devices, which gives the job's runs."""

import re
from collections.abc import Callable
from dataclasses import replace

from benchfleet_protocol.errors import BadInput, LabError
from benchfleet_protocol.messages import DeviceId, Task, choose_environment
from benchfleet_protocol.requests import MAX_RUNS, Plan, Point

from ...analysis.selector import attribute, list_some, names_devices, reported_reason, select
from ...results import Device
from ...store.changes import Placed

Pools = list[frozenset[str]]


def unfit_reason(device: Device, point: Point) -> str | None:
    """Says why the device cannot run the point. Returns None if it can."""
    engine, wanted = point.task.engine, point.task.environment
    offered = device.engines.get(engine, {})
    if point.kinds and device.facts["kind"] not in point.kinds:
        return f"{device.name} is no {' or '.join(point.kinds)} device, which {engine} needs with these settings"
    for what, needed, available in (
        ("program", point.task.programs, device.programs),
        ("dataset", point.task.datasets, device.datasets),
        ("plugin", point.task.plugins, device.plugins),
    ):
        if lacking := [name for name in needed if name not in available]:
            name = lacking[0]
            why = reported_reason([device], f"no {what} {name}:") or [
                f"[{what}s] in its agent.toml has {list_some(available) or 'none'}"
            ]
            return f"{device.name} has no {what} {name} ({why[0]})"
    if missing := sorted(set(point.task.features) - set(device.features)):
        return f"the agent of {device.name} is too old for these settings ({', '.join(missing)}); upgrade it"
    if environment := choose_environment(offered, wanted):
        known = device.spec_keys.get(engine, {}).get(environment, [])
        if unknown := [key for key in point.task.spec_keys if key not in known]:
            return f"the {engine} engine of {device.name} does not know {', '.join(unknown)}; upgrade its package there"
        return None
    if not offered:
        broken = [problem for problem in device.problems if re.match(r"environment \S+: ", problem)]
        why = reported_reason([device], f" has no {engine}") or broken or ["install it there, or upgrade the agent"]
        return f"{device.name} has no {engine} ({why[0]})"
    remedy = f", not in {wanted}" if wanted else "; choose one with the key `environment`"
    return f"{device.name} has {engine} in the environments {', '.join(offered)}{remedy}"


def _in_environment(device: Device, task: Task) -> Device:
    """Returns the device with the versions of its engines and packages as the task would find them."""
    environments = {engine: choose_environment(offered, task.environment) for engine, offered in device.engines.items()}
    created = device.environments.get(environments.get(task.engine) or "")
    facts = {key: value for key, value in device.facts.items() if key not in environments}
    versions = {engine: device.engines[engine][name] for engine, name in environments.items() if name}
    return replace(device, facts=(created.packages if created else {}) | facts | versions)


def _select(selector: str, devices: list[Device], point: Point) -> list[Device]:
    """Returns the devices that match. A host's CPU counts once: as its sets for a run that shares, and else whole."""
    matched = select(selector, devices, point.kind)
    if names_devices(selector):
        return matched
    ids = {DeviceId.parse(device.name) for device in matched}
    sets = {id for id in ids if id.is_cpu_set and DeviceId(id.agent, "cpu") in ids}
    left_out = {DeviceId(id.agent, "cpu") for id in sets} if point.task.shares_host else sets
    return [device for device in matched if DeviceId.parse(device.name) not in left_out]


def matching(point: Point, devices: list[Device]) -> tuple[dict[str, Device], list[str]]:
    """Returns the devices that the point's selectors match, by name, and why any selector matched none."""
    matched: dict[str, Device] = {}
    misses = []
    devices = [_in_environment(device, point.task) for device in devices]
    for selector in point.on or ["all"]:
        try:
            matched.update({device.name: device for device in _select(selector, devices, point)})
        except LabError as error:
            misses.append(str(error))
    return matched, misses


def _pools(point: Point, devices: list[Device], notes: dict[str, None]) -> Pools:
    """Groups the point's devices into pools, and adds to `notes`.

    Each pool gets the point's runs, and any device in it may take one.
    """
    matched, misses = matching(point, devices)
    fit = [device for device in matched.values() if not unfit_reason(device, point)]
    unfit = [reason for device in matched.values() if (reason := unfit_reason(device, point))]
    if not fit:
        raise LabError(f"no suitable device: {list_some(unfit)}" if unfit else misses[0], "no_device")
    notes.update(
        dict.fromkeys([*(miss.partition("\n")[0] for miss in misses), *(f"left out: {reason}" for reason in unfit)])
    )

    rule, _, key = point.pick.partition(":")
    if point.pick not in ("all", "any") and not (rule == "one-per" and key):
        raise BadInput(f"pick: expected all, any or one-per:KEY, got {point.pick!r}", "invalid_value")
    if key and all(attribute(device, key) is None for device in fit):
        raise BadInput(f"pick: no matching device has a label or fact called {key}", "unknown_name")
    pools: dict[str | None, list[str]] = {}
    for device in fit:
        pools.setdefault(device.name if rule == "all" else attribute(device, key), []).append(device.name)
    uncovered = [
        reason
        for device in matched.values()
        if (reason := unfit_reason(device, point))
        and (device.name if rule == "all" else attribute(device, key)) not in pools
    ]
    if point.strict and (uncovered or misses):
        raise LabError(
            f"with budgets no device is left out, but {list_some(uncovered) or misses[0]}\nFix it, or narrow `on`.",
            "no_device",
        )
    return [frozenset(names) for names in pools.values()]


def place(plan: Plan, devices: list[Device], new_id: Callable[[], str]) -> tuple[list[Placed], list[str]]:
    """Returns the plan's runs, and notes on what was left out.

    Repeats go round the sweep, so that drift spreads over its points.
    """
    pools_by_needs: dict[object, Pools] = {}
    notes: dict[str, None] = {}
    targets = []
    for point in plan.points:
        task = point.task
        needs = task.engine, task.environment, task.programs, task.datasets, task.plugins, task.features, task.spec_keys
        key = repr((point.on, point.kind, point.kinds, point.pick, point.strict, task.shares_host, needs))
        if key not in pools_by_needs:
            pools_by_needs[key] = _pools(point, devices, notes)
        targets.append(pools_by_needs[key])
    count = sum(max(point.repeats, 0) * len(pools) for point, pools in zip(plan.points, targets, strict=True))
    if not 0 < count <= MAX_RUNS:
        raise BadInput(
            f"the job has {count:,} runs on its devices, and the limit is {MAX_RUNS:,}; split it", "too_large"
        )
    runs = [
        Placed(new_id(), number, pool, repeat)
        for number, point in enumerate(plan.points)
        for pool in targets[number]
        for repeat in range(point.repeats)
    ]
    return sorted(runs, key=lambda run: run.repeat), list(notes)
