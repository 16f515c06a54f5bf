"""From what the probes of a host's environments found, to what its agent offers."""

import os
from collections.abc import Iterator
from typing import Any

from benchfleet_protocol.messages import Capabilities, DeviceCapabilities

from .config import Config

Probes = dict[str, dict[str, Any]]  # by environment


def compose(probes: Probes, facts: dict[str, str], config: Config, trusting: bool) -> Capabilities:
    capabilities = Capabilities([DeviceCapabilities("cpu", {}, facts)], config.labels)
    for name, path in config.programs.items():
        if os.path.isfile(path) and os.access(path, os.X_OK):
            capabilities.programs.append(name)
        else:
            capabilities.problems.append(f"no program {name}: {path} is missing, or cannot be executed")
    for name, path in config.datasets.items():
        if os.access(path, os.R_OK):
            capabilities.datasets.append(name)
        else:
            capabilities.problems.append(f"no dataset {name}: {path} is missing, or cannot be read")
    for name, probe in probes.items():
        if "problem" in probe:
            capabilities.problems.append(f"environment {name}: {probe['problem']}")
        engines = probe.get("engines", {})
        engines = {key: each for key, each in engines.items() if capabilities.programs or not each.get("runs_programs")}
        useful = any("version" in answer for answer in engines.values())
        for engine, answer in engines.items():
            lacks = f"environment {name} has no {engine}"
            if "version" not in answer:
                told = capabilities.notes if useful and "absent" in answer else capabilities.problems
                told.append(f"{lacks}: {answer.get('absent') or answer.get('problem')}")
            elif answer.get("runs_code") and not (trusting or engine in config.allow_code):
                capabilities.notes.append(
                    f'{lacks}: its models can run code, so agent.toml must say allow_code = ["{engine}"]'
                )
            else:
                _add(capabilities, name, engine, answer, facts)
    for reason, broken in dict(_missing_kinds(probes, capabilities)).items():
        (capabilities.problems if broken else capabilities.notes).insert(0, reason)
    return capabilities


def _add(
    capabilities: Capabilities, environment: str, engine: str, answer: dict[str, Any], facts: dict[str, str]
) -> None:
    capabilities.features.extend(each for each in answer.get("features", []) if each not in capabilities.features)
    if "note" in answer:
        capabilities.notes.append(f"in environment {environment}, {engine} {answer['note']}")
    for name, own in answer["devices"].items():
        if all(device.name != name for device in capabilities.devices):
            capabilities.devices.append(DeviceCapabilities(name, {}, {**facts, **own}))
        device = next(device for device in capabilities.devices if device.name == name)
        if device.facts.get("gpu_uuid") == own.get("gpu_uuid"):
            device.engines.setdefault(engine, {})[environment] = answer["version"]
        else:
            capabilities.problems.append(
                f"environment {environment} has no {engine} on {name}: it knows another GPU by that name; "
                "give all environments the same CUDA_VISIBLE_DEVICES"
            )


def _missing_kinds(probes: Probes, capabilities: Capabilities) -> Iterator[tuple[str, bool]]:
    """Why a kind of accelerator is not offered, and whether something is broken."""
    offered = {device.name.partition(":")[0] for device in capabilities.devices}
    for probe in probes.values():
        for kind, answer in probe.get("kinds", {}).items():
            if kind not in offered:
                why = answer.get("problem") or answer.get("absent") or "the host has a GPU, but no engine can use it"
                yield f"no {kind} device: {why}", "problem" in answer
