"""Turns the probes of a host's environments into the capabilities that its agent reports."""

import os
import re
from collections.abc import Iterator
from typing import Any

from benchfleet_protocol.messages import DEVICE_PATTERN, Capabilities, DeviceCapabilities

from .config import Config

Probes = dict[str, dict[str, Any]]  # by environment


def from_probes(probes: Probes, facts: dict[str, str], config: Config, trusting: bool) -> Capabilities:
    """Returns what the host can run, and why not the rest. `trusting` allows engines whose models can run code."""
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
    capabilities.plugins.extend(config.plugins)
    for name, probe in probes.items():
        if "problem" in probe:
            capabilities.problems.append(f"environment {name}: {probe['problem']}")
        engines = probe.get("engines", {})
        engines = {key: report for key, report in engines.items() if _has_its_programs(report, capabilities.programs)}
        has_engine = any("version" in report for report in engines.values())
        for engine, report in engines.items():
            prefix = f"environment {name} has no {engine}"
            if "version" not in report:
                messages = capabilities.notes if has_engine and "absent" in report else capabilities.problems
                messages.append(f"{prefix}: {report.get('absent') or report.get('problem')}")
            elif misnamed := [device for device in report["devices"] if not re.fullmatch(DEVICE_PATTERN, device)]:
                capabilities.problems.append(f"{prefix}: {misnamed[0]!r} is no device's name, such as cpu or npu:0")
            elif report.get("runs_code") and not (trusting or engine in config.allow_code):
                capabilities.notes.append(
                    f'{prefix}: its models can run code, so agent.toml must say allow_code = ["{engine}"]'
                )
            else:
                _add_engine(capabilities, name, engine, report, facts)
    for reason, broken in dict(_missing_kinds(probes, capabilities)).items():
        (capabilities.problems if broken else capabilities.notes).insert(0, reason)
    return capabilities


def _has_its_programs(report: dict[str, Any], programs: list[str]) -> bool:
    if "program" in report:
        return report["program"] in programs
    return bool(programs) or not report.get("runs_programs")


def _add_engine(
    capabilities: Capabilities, environment: str, engine: str, report: dict[str, Any], facts: dict[str, str]
) -> None:
    """Adds an engine of one environment to each device that it can use."""
    capabilities.features.extend(
        feature for feature in report.get("features", []) if feature not in capabilities.features
    )
    if report.get("spec_keys"):
        capabilities.spec_keys.setdefault(engine, {})[environment] = report["spec_keys"]
    if "note" in report:
        capabilities.notes.append(f"in environment {environment}, {engine} {report['note']}")
    for name, device_facts in report["devices"].items():
        if all(device.name != name for device in capabilities.devices):
            capabilities.devices.append(DeviceCapabilities(name, {}, {**facts, **device_facts}))
        device = next(device for device in capabilities.devices if device.name == name)
        if device.facts.get("gpu_uuid") == device_facts.get("gpu_uuid"):
            device.engines.setdefault(engine, {})[environment] = report["version"]
        else:
            capabilities.problems.append(
                f"environment {environment} has no {engine} on {name}: it knows another GPU by that name; "
                "give all environments the same CUDA_VISIBLE_DEVICES"
            )


def _missing_kinds(probes: Probes, capabilities: Capabilities) -> Iterator[tuple[str, bool]]:
    """Yields why a kind of accelerator is not offered, and whether that is because something is broken."""
    offered = {device.name.partition(":")[0] for device in capabilities.devices}
    for probe in probes.values():
        for kind, report in probe.get("kinds", {}).items():
            if kind not in offered:
                reason = report.get("problem") or report.get("absent") or "the host has a GPU, but no engine can use it"
                yield f"no {kind} device: {reason}", "problem" in report
