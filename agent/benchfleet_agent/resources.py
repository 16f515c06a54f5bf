"""Gives a host's devices their resources and their CPUs, and adds a device for each of `cpu_sets`."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from benchfleet_protocol.messages import Capabilities, DeviceCapabilities

from . import cpus
from .cpus import Cpus
from .sensors import host


def with_resources(capabilities: Capabilities, cpu_sets: list[Cpus]) -> Capabilities:
    """Returns the capabilities with the CPU sets as devices, and with what each device holds."""
    cpu, *others = capabilities.devices
    sets = [
        DeviceCapabilities(
            f"cpu:{number}",
            cpu.engines,
            {**cpu.facts, "cores": str(host.cores(cpu_set)), "cpus": cpus.to_text(cpu_set)},
            [f"core:{core}" for core in sorted(cpu_set)],
        )
        for number, cpu_set in enumerate(cpu_sets)
    ]
    others = [replace(device, resources=_gpu_resources(device)) for device in others]
    devices = [cpu, *sets, *others]
    # Its CPU, GPU and DLAs have one memory and one power budget.
    if host.is_jetson() or any(device.facts.get("gpu_integrated") == "true" for device in others):
        devices = [replace(device, resources=["soc"]) for device in devices]
    notes = [*capabilities.notes, *_split_cores(cpu_sets), *_without_spare_cores(others, cpu_sets)]
    return replace(capabilities, devices=devices, notes=notes)


def _gpu_resources(device: DeviceCapabilities) -> list[str]:
    """Returns a GPU's UUID. Of any other accelerator we do not know what it uses, so it holds the whole host."""
    return [device.facts["gpu_uuid"]] if device.name.startswith("cuda:") and "gpu_uuid" in device.facts else []


def _split_cores(cpu_sets: list[Cpus]) -> Iterator[str]:
    """Yields a note for each two sets that have hardware threads of one physical core."""
    for (first, a), (second, b) in itertools.combinations(enumerate(cpu_sets), 2):
        if split := [core for core in cpus.physical_cores(a | b) if core & a and core & b]:
            yield (
                f"cpu:{first} and cpu:{second} will slow each other, since {cpus.to_text(split[0])} are threads of one "
                "physical core; `lscpu -e` shows which belong together"
            )


def _without_spare_cores(devices: list[DeviceCapabilities], cpu_sets: list[Cpus]) -> Iterator[str]:
    """Yields a note if some GPU's runs must use the cores of the sets."""
    gpus = [device for device in devices if "gpu_pci" in device.facts]
    if crowded := [gpu.name for gpu in gpus if not cpus.near(gpu.facts["gpu_pci"]).difference(*cpu_sets)]:
        yield f"cpu_sets leave no core for {', '.join(crowded)}, whose runs will disturb those on the sets"


def cpus_for(capabilities: Capabilities, device: DeviceCapabilities, shares_host: bool) -> Cpus | None:
    """Returns the CPUs to which a run on this device is pinned, or None if it may use all."""
    if "cpus" in device.facts:
        return cpus.parse(device.facts["cpus"])
    if "gpu_pci" not in device.facts:
        return None
    pinned = near = cpus.near(device.facts["gpu_pci"])
    if shares_host and device.resources:
        in_sets = (cpus.parse(other.facts["cpus"]) for other in capabilities.devices if "cpus" in other.facts)
        gpus = [other for other in capabilities.devices if other.resources and "gpu_pci" in other.facts]
        peers = [gpu.resources for gpu in gpus if cpus.near(gpu.facts["gpu_pci"]) == near]
        pinned = _share(near.difference(*in_sets), peers.index(device.resources), len(peers)) or near
    return None if pinned == cpus.allowed() else pinned


def _share(spare: Cpus, number: int, count: int) -> Cpus:
    """Returns one of `count` equal parts of the physical cores, or all of them if there are too few to divide."""
    cores = cpus.physical_cores(spare)
    size = len(cores) // count
    return frozenset().union(*cores[number * size : (number + 1) * size]) or spare


def most_at_once(capabilities: Capabilities) -> int:
    """Returns how many runs can share the host."""
    return len({tuple(device.resources) for device in capabilities.devices if device.resources})
