"""Checks whether a device is fit for measuring, from its properties and a short run on it."""

from typing import Literal

from ..results import Device, Run
from ..results.doctor import Finding, NeighbourCost
from .selector import list_some

LOW_DISK_MIB = 1024
CLOCK_OFFSET_S = 60
OTHER_LOAD_CORES = 0.25


def _ok_or_warning(check: str, good: bool, message: str, remedy: str) -> Finding:
    return Finding(check, "ok", message) if good else Finding(check, "warning", message, remedy)


def _agent_finding(level: Literal["note", "warning"], line: str) -> Finding:
    """Makes a finding of a line that the agent reported. A probe that knows a command to fix it ends with that."""
    if line.startswith("power: "):  # the coordinator's own
        return Finding("power", level, line.removeprefix("power: "))
    message, _, command = line.partition("; run: ")
    remedy = f"Run this, and restart the agent: {command}" if command else "Mend it, and restart the agent."
    return Finding("agent", level, message, remedy if command or level == "warning" else None)


def findings(device: Device, runs: list[Run], host_is_useful: bool) -> list[Finding]:
    """Returns the doctor's findings for a device, given its health-check runs.

    A board's CPU need not have an engine if another of its devices has one, which `host_is_useful` says.
    """
    if device.state == "offline":
        remedy = "Start benchfleet-agent on it, and read its log if it stays away."
        power = [_agent_finding("warning", line) for line in device.problems if line.startswith("power: ")]
        return [Finding("agent", "failure", "offline", remedy), *power]
    results = []
    if device.name.endswith("/cpu"):  # what concerns the whole host is said once
        results += [_agent_finding("warning", line) for line in device.problems]
        results += [_agent_finding("note", line) for line in device.notes]
    if not runs and not host_is_useful:
        results.append(
            Finding("engine", "failure", "no engine", "Install one, or name a Python that has one in agent.toml.")
        )
    for run in runs:
        if run.state == "succeeded":
            is_checked = "known_output" in run.conditions
            engine = f"{run.case} ({run.conditions['engine_version']})"
            outcome = (
                "gave the known output" if is_checked else "loads, but the device has no model with a known output"
            )
            results.append(_ok_or_warning("engine", is_checked, f"{engine} {outcome}", "Run a model of your own."))
        else:
            cause = run.error.message if run.error else run.state
            results.append(Finding("engine", "failure", f"{run.case}: {cause}", f"See `benchfleet logs {run.id[:8]}`."))

    conditions = {key: value for run in runs for key, value in run.conditions.items()}
    if (free := conditions.get("disk_free_mib")) is not None:
        results.append(
            _ok_or_warning(
                "disk", free >= LOW_DISK_MIB, f"{free:,} MiB free", "Free some, or lower cache_size in agent.toml."
            )
        )
    if (offset := device.clock_offset_s) is not None:
        remedy = "Results do not depend on it, but its logs will mislead: set up NTP."
        results.append(
            _ok_or_warning(
                "clock", abs(offset) <= CLOCK_OFFSET_S, f"{offset + 0:+.1f} s from the coordinator's", remedy
            )
        )
    if runs and conditions:
        governor = conditions.get("cpu_governor")
        remedy = "The clock will change under a run: sudo cpupower frequency-set -g performance"
        results.append(
            _ok_or_warning("governor", governor in (None, "performance"), governor or "none exposed", remedy)
        )
    if (load := conditions.get("other_load_cores")) is not None:
        remedy = "Find it with top and stop it: it slows runs and makes them vary."
        results.append(
            _ok_or_warning("load", load <= OTHER_LOAD_CORES, f"other processes used {load:.2f} cores", remedy)
        )
    for code, check in ("gpu_shared", "gpu"), ("throttled", "throttling"):
        messages = [warning.message for run in runs for warning in run.warnings if warning.code == code][:1]
        results += [Finding(check, "warning", message) for message in messages]
    return results


def neighbours_finding(cost: NeighbourCost) -> Finding:
    """Says what neighbours cost a device, and whether sharing its host is safe at the margin."""
    interval = "" if cost.low is None or cost.high is None else f" ({cost.low - 1:+.1%} to {cost.high - 1:+.1%})"
    change = f"{(cost.ratio or 1) - 1:+.1%}{interval}"
    message = f"{change} beside {list_some(cost.beside)}, in {cost.pairs} pairs"
    margin = f"a margin of {100 * cost.margin:g}%"
    if cost.verdict == "pass":
        return Finding("neighbours", "ok", f"{message}: sharing is safe at {margin}")
    if cost.verdict == "slower":
        remedy = 'Keep isolation = "host" wherever the times matter.'
        return Finding("neighbours", "warning", f"{message}: sharing is not safe at {margin}", remedy)
    remedy = 'Quieten the host or allow more pairs, and until then keep isolation = "host".'
    return Finding("neighbours", "warning", f"{message}: sharing cannot be shown to be safe at {margin}", remedy)
