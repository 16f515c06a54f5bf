"""What a device's facts and a short run on it say of its fitness for measuring."""

from typing import Literal

from ..results import Device, Run
from ..results.doctor import Finding

LOW_DISK_MIB, CLOCK_OFFSET_S, OTHER_LOAD_CORES = 1024, 60, 0.25


def _judge(check: str, good: bool, message: str, remedy: str) -> Finding:
    return Finding(check, "ok", message) if good else Finding(check, "warning", message, remedy)


def _of_agent(level: Literal["note", "warning"], said: str) -> Finding:
    """A probe that knows the command to mend something ends with it."""
    message, _, command = said.partition("; run: ")
    remedy = f"Run this, and restart the agent: {command}" if command else "Mend it, and restart the agent."
    return Finding("agent", level, message, remedy if command or level == "warning" else None)


def findings(device: Device, runs: list[Run], host_is_useful: bool) -> list[Finding]:
    """A board's CPU need not have an engine, if another of its devices does."""
    if device.state == "offline":
        return [
            Finding("agent", "failure", "offline", "Start benchfleet-agent on it, and read its log if it stays away.")
        ]
    found = []
    if device.facts["kind"] == "cpu":  # what concerns the whole host is said once
        found += [_of_agent("warning", each) for each in device.problems]
        found += [_of_agent("note", each) for each in device.notes]
    if not runs and not host_is_useful:
        found.append(
            Finding("engine", "failure", "no engine", "Install one, or name a Python that has one in agent.toml.")
        )
    for run in runs:
        if run.state == "succeeded":
            known, engine = "known_output" in run.conditions, f"{run.case} ({run.conditions['engine_version']})"
            outcome = "gave the known output" if known else "loads, but the device has no model with a known output"
            found.append(_judge("engine", known, f"{engine} {outcome}", "Run a model of your own."))
        else:
            cause = run.error.message if run.error else run.state
            found.append(Finding("engine", "failure", f"{run.case}: {cause}", f"See `benchfleet logs {run.id[:8]}`."))

    seen = {key: value for run in runs for key, value in run.conditions.items()}
    if (free := seen.get("disk_free_mib")) is not None:
        found.append(
            _judge("disk", free >= LOW_DISK_MIB, f"{free:,} MiB free", "Free some, or lower cache_size in agent.toml.")
        )
    if (offset := device.clock_offset_s) is not None:
        remedy = "Results do not depend on it, but its logs will mislead: set up NTP."
        found.append(
            _judge("clock", abs(offset) <= CLOCK_OFFSET_S, f"{offset + 0:+.1f} s from the coordinator's", remedy)
        )
    if runs and seen:
        governor = seen.get("cpu_governor")
        remedy = "The clock will change under a run: sudo cpupower frequency-set -g performance"
        found.append(_judge("governor", governor in (None, "performance"), governor or "none exposed", remedy))
    if (load := seen.get("other_load_cores")) is not None:
        remedy = "Find it with top and stop it: it slows runs and makes them vary."
        found.append(_judge("load", load <= OTHER_LOAD_CORES, f"other processes used {load:.2f} cores", remedy))
    for code, check in ("gpu_shared", "gpu"), ("throttled", "throttling"):
        seen_once = [warning.message for run in runs for warning in run.warnings if warning.code == code][:1]
        found += [Finding(check, "warning", message) for message in seen_once]
    return found
