"""Matches devices against a selector, such as `orin-*,kind=cuda`."""

import re
from fnmatch import fnmatchcase

from benchfleet_protocol.errors import BadInput, LabError
from benchfleet_protocol.messages import DeviceId

from ..results import Device

MAX_TERM = 300


def _glob(value: str, pattern: str) -> bool:
    return fnmatchcase(value.lower(), pattern.strip().lower())


def _terms(selector: str) -> list[str]:
    terms = [term.strip() for term in selector.split(",")]
    if any(len(term) > MAX_TERM for term in terms):  # matching takes the square of its length
        raise BadInput(f"a term of the selector is past the limit of {MAX_TERM} characters", "too_large")
    if not all(terms) or any(term.startswith(("=", "!=")) for term in terms):
        raise BadInput(
            f"the selector {selector!r} has an empty term; write terms such as orin-* or class=orin-nx", "invalid_value"
        )
    return [term for term in terms if term.lower() != "all"]


def _key(term: str) -> str | None:
    """Returns the key of a term such as `class=orin` or `class!=orin`, and None for a pattern of names."""
    return term.partition("=")[0].removesuffix("!").strip() if "=" in term else None


def names_devices(selector: str) -> bool:
    """Tells whether a selector chooses among a host's devices by their names, as `*/cuda:1` does."""
    return any(_key(term) is None and "/" in term for term in _terms(selector))


def attribute(device: Device, key: str) -> str | None:
    """Returns the device's label of this name, or else its property."""
    return device.labels.get(key, device.facts.get(key))


def _holds(term: str, device: Device) -> bool:
    if (key := _key(term)) is None:
        return _glob(device.name, term) or _glob(DeviceId.parse(device.name).agent, term)
    value = attribute(device, key)
    left, _, pattern = term.partition("=")
    return (value is not None and _glob(value, pattern)) != left.endswith("!")


def list_some(names: list[str]) -> str:
    """Joins the first four names, and says how many more there are."""
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if names[4:] else "")


def reported_reason(devices: list[Device], lack: str) -> list[str]:
    """Returns the first problem or note of the devices' agents that mentions `lack`, in a list that may be empty."""
    lines = (
        (DeviceId.parse(device.name).agent, line) for device in devices for line in [*device.problems, *device.notes]
    )
    return [f"on {agent}, {line}" for agent, line in lines if lack in line][:1]


def select(selector: str, devices: list[Device], kind: str | None = None) -> list[Device]:
    """Returns the devices that match. Unless the selector names a kind of device, they are of `kind`.

    If none matches, the error says which term excluded what.
    """
    terms = _terms(selector)
    reasons = []
    if kind and not (names_devices(selector) or "kind" in map(_key, terms)):
        terms.append(f"kind={kind}")
    if not devices:
        raise LabError("no agent has joined yet; `benchfleet invite --role agent` makes a token for one", "no_device")
    for term in terms:
        if excluded := [device for device in devices if not _holds(term, device)]:
            key = _key(term)
            names = [
                f"{device.name} ({attribute(device, key) or f'no {key}'})" if key else device.name
                for device in excluded
            ]
            reasons.append(f"{term} excluded {list_some(names)}")
            devices = [device for device in devices if _holds(term, device)]
            if not devices and (missing := re.search(r"(?:^kind=|/)([a-z]+)", term)):
                reasons = reported_reason(excluded, f"no {missing[1]}") + reasons
    if not devices:
        raise LabError(
            f"no device matches {selector}: {'; '.join(reasons)}\n`benchfleet devices` lists them all.", "no_device"
        )
    return devices
