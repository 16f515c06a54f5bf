"""Which devices a selector means, and which runs a plan comes to."""

import re
from collections.abc import Callable
from dataclasses import replace
from fnmatch import fnmatchcase

from benchfleet_protocol.errors import BadInput, LabError
from benchfleet_protocol.messages import choose_environment
from benchfleet_protocol.requests import MAX_RUNS, Plan, Point

from ..results import Device
from ..store.changes import Placed

Pools = list[frozenset[str]]
MAX_TERM = 300


def _glob(value: str, pattern: str) -> bool:
    return fnmatchcase(value.lower(), pattern.strip().lower())


def _terms(selector: str) -> list[str]:
    terms = [term.strip() for term in selector.split(",")]
    if any(len(term) > MAX_TERM for term in terms):  # matching takes the square of its length
        raise BadInput(f"a term of the selector is past the limit of {MAX_TERM} characters")
    if not all(terms) or any(term.startswith(("=", "!=")) for term in terms):
        raise BadInput(f"the selector {selector!r} has an empty term; write terms such as orin-* or class=orin-nx")
    return [term for term in terms if term.lower() != "all"]


def _key(term: str) -> str | None:
    return term.partition("=")[0].removesuffix("!").strip() if "=" in term else None


def _value(device: Device, key: str) -> str | None:
    return device.labels.get(key, device.facts.get(key))


def _holds(term: str, device: Device) -> bool:
    if (key := _key(term)) is None:
        return _glob(device.name, term) or _glob(device.name.partition("/")[0], term)
    value, (left, _, pattern) = _value(device, key), term.partition("=")
    return (value is not None and _glob(value, pattern)) != left.endswith("!")


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if names[4:] else "")


def _why(devices: list[Device], lack: str) -> list[str]:
    """The first reason that their agents give for a lack."""
    said = ((each.name.partition("/")[0], line) for each in devices for line in [*each.problems, *each.notes])
    return [f"on {agent}, {line}" for agent, line in said if lack in line][:1]


def select(selector: str, devices: list[Device], kind: str | None = None) -> list[Device]:
    """Unless the selector names a kind of device, it means `kind`. The error says which term excluded what."""
    terms, reasons = _terms(selector), []
    if kind and not any(_key(term) == "kind" or (_key(term) is None and "/" in term) for term in terms):
        terms.append(f"kind={kind}")
    if not devices:
        raise LabError("no agent has joined yet; `benchfleet invite --role agent` makes a token for one")
    for term in terms:
        if excluded := [device for device in devices if not _holds(term, device)]:
            key = _key(term)
            names = [f"{each.name} ({_value(each, key) or f'no {key}'})" if key else each.name for each in excluded]
            reasons.append(f"{term} excluded {_some(names)}")
            devices = [device for device in devices if _holds(term, device)]
            if not devices and (missing := re.search(r"(?:^kind=|/)([a-z]+)", term)):
                reasons = _why(excluded, f"no {missing[1]}") + reasons
    if not devices:
        raise LabError(f"no device matches {selector}: {'; '.join(reasons)}\n`benchfleet devices` lists them all.")
    return devices


def _unfit(device: Device, point: Point) -> str | None:
    engine, wanted = point.task.engine, point.task.environment
    offered = device.engines.get(engine, {})
    if point.kinds and device.facts["kind"] not in point.kinds:
        return f"{device.name} is no {' or '.join(point.kinds)} device, which {engine} needs with these settings"
    for what, needed, has in (
        ("program", point.task.programs, device.programs),
        ("dataset", point.task.datasets, device.datasets),
    ):
        for name in (each for each in needed if each not in has):
            why = _why([device], f"no {what} {name}:") or [f"[{what}s] in its agent.toml has {_some(has) or 'none'}"]
            return f"{device.name} has no {what} {name} ({why[0]})"
    if missing := sorted(set(point.task.features) - set(device.features)):
        return f"the agent of {device.name} is too old for these settings ({', '.join(missing)}); upgrade it"
    if choose_environment(offered, wanted):
        return None
    if not offered:
        why = _why([device], f" {engine}") or device.problems[:1]
        return f"{device.name} has no {engine}" + "".join(f" ({each})" for each in why)
    remedy = f", not in {wanted}" if wanted else "; choose one with the key `environment`"
    return f"{device.name} has {engine} in the environments {', '.join(offered)}{remedy}"


def _in_environment(device: Device, wanted: str | None) -> Device:
    """Gives the device with its engines' versions as a run that asks for this environment would find them."""
    chosen = {engine: choose_environment(offered, wanted) for engine, offered in device.engines.items()}
    facts = {key: value for key, value in device.facts.items() if key not in chosen}
    return replace(
        device, facts=facts | {engine: device.engines[engine][name] for engine, name in chosen.items() if name}
    )


def _pools(point: Point, devices: list[Device], notes: dict[str, None]) -> Pools:
    """Each pool gets the point's runs, and any device in it may take one."""
    matched: dict[str, Device] = {}
    misses, devices = [], [_in_environment(device, point.task.environment) for device in devices]
    for selector in point.on or ["all"]:
        try:
            matched.update({device.name: device for device in select(selector, devices, point.kind)})
        except LabError as error:
            misses.append(str(error))
    fit = [device for device in matched.values() if not _unfit(device, point)]
    unfit = [reason for device in matched.values() if (reason := _unfit(device, point))]
    if not fit:
        raise LabError(f"no suitable device: {_some(unfit)}" if unfit else misses[0])
    notes.update(
        dict.fromkeys([*(miss.partition("\n")[0] for miss in misses), *(f"left out: {each}" for each in unfit)])
    )

    rule, _, key = point.pick.partition(":")
    if point.pick not in ("all", "any") and not (rule == "one-per" and key):
        raise BadInput(f"pick: expected all, any or one-per:KEY, got {point.pick!r}")
    if key and all(_value(device, key) is None for device in fit):
        raise BadInput(f"pick: no matching device has a label or fact called {key}")
    pools: dict[str | None, list[str]] = {}
    for device in fit:
        pools.setdefault(device.name if rule == "all" else _value(device, key), []).append(device.name)
    unjudged = [
        reason
        for device in matched.values()
        if (reason := _unfit(device, point)) and (device.name if rule == "all" else _value(device, key)) not in pools
    ]
    if point.strict and (unjudged or misses):
        raise LabError(
            f"with budgets no device is left out, but {_some(unjudged) or misses[0]}\nMend it, or narrow `on`."
        )
    return [frozenset(names) for names in pools.values()]


def place(plan: Plan, devices: list[Device], new_id: Callable[[], str]) -> tuple[list[Placed], list[str]]:
    """The plan's runs, and notes on what was left out. Repeats go round the sweep, so drift spreads over its points."""
    known: dict[object, Pools] = {}
    notes: dict[str, None] = {}
    targets = []
    for point in plan.points:
        task = point.task
        needs = task.engine, task.environment, task.programs, task.datasets, task.features
        key = repr((point.on, point.kind, point.kinds, point.pick, point.strict, needs))
        if key not in known:
            known[key] = _pools(point, devices, notes)
        targets.append(known[key])
    count = sum(max(point.repeats, 0) * len(pools) for point, pools in zip(plan.points, targets, strict=True))
    if not 0 < count <= MAX_RUNS:
        raise BadInput(f"the job has {count:,} runs on its devices, and the limit is {MAX_RUNS:,}; split it")
    runs = [
        Placed(new_id(), number, pool, repeat)
        for number, point in enumerate(plan.points)
        for pool in targets[number]
        for repeat in range(point.repeats)
    ]
    return sorted(runs, key=lambda run: run.repeat), list(notes)
