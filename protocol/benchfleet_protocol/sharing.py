"""Decides which attempts may overlap on one host. The scheduler and the agent apply the same rule."""

from collections.abc import Collection

from .messages import AttemptStatus, Capabilities


def resources_of(host: Capabilities, attempt: AttemptStatus) -> set[str]:
    """Returns the resources that an attempt holds. It is empty if the attempt holds the whole host."""
    devices = host.devices if attempt.shares_host else []
    return {resource for device in devices if device.name == attempt.device for resource in device.resources}


def conflicts(host: Capabilities, wanted: AttemptStatus, held: Collection[AttemptStatus]) -> list[AttemptStatus]:
    """Returns those of the `held` attempts that keep `wanted` from starting."""
    if len(held) < host.slots and not any(device.resources for device in host.devices):
        return [other for other in held if other.device == wanted.device]
    needed = resources_of(host, wanted)
    return [other for other in held if not (needed and (taken := resources_of(host, other)) and not needed & taken)]
