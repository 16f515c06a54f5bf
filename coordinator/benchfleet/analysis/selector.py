"""Matches devices against a selector, such as `orin-*,kind=cuda`."""

import re
from fnmatch import fnmatchcase

from benchfleet_protocol.errors import BadInput, LabError

from ..results import Device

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


def attribute(device: Device, key: str) -> str | None:
    return device.labels.get(key, device.facts.get(key))


def _holds(term: str, device: Device) -> bool:
    if (key := _key(term)) is None:
        return _glob(device.name, term) or _glob(device.name.partition("/")[0], term)
    value, (left, _, pattern) = attribute(device, key), term.partition("=")
    return (value is not None and _glob(value, pattern)) != left.endswith("!")


def list_some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if names[4:] else "")


def reported_reason(devices: list[Device], lack: str) -> list[str]:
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
            names = [f"{each.name} ({attribute(each, key) or f'no {key}'})" if key else each.name for each in excluded]
            reasons.append(f"{term} excluded {list_some(names)}")
            devices = [device for device in devices if _holds(term, device)]
            if not devices and (missing := re.search(r"(?:^kind=|/)([a-z]+)", term)):
                reasons = reported_reason(excluded, f"no {missing[1]}") + reasons
    if not devices:
        raise LabError(f"no device matches {selector}: {'; '.join(reasons)}\n`benchfleet devices` lists them all.")
    return devices
